"""Tells whether a file that has its original's size and time has its content too, for `orch copy` and `orch fetch`.

Archives, images and `cp -p` give different contents the same time. So a copy leaves a **receipt** for each file in
`$ORCH_HOME/receipts/`: the versions that the original and the copy had when they were equal. While both still have
them, neither is read. Otherwise both are hashed, each on its own machine.
"""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from orchestrator import files
from orchestrator.errors import NodeError, OrchError
from orchestrator.node.files import fetch, trees, versions
from orchestrator.node.protocol.files import Folder, HashFiles, ReadVersions
from orchestrator.node.threads import Worker
from orchestrator.remote.session import Session


@dataclass(frozen=True)
class Location:
    """A folder on a node, or with no node on this machine. Relative places start there."""

    node: Session | None
    folder: Folder = ()

    def versions(self, places: list[str]) -> list[str]:
        if not self.node or not places:
            return versions.of_files(trees.absolute(*self.folder), places)
        found = self.node.ask(ReadVersions(places, self.folder))
        if len(found) != len(places):
            raise NodeError(self.node.name, "it did not look at all of its files")
        return found

    def digests(self, places: list[str]) -> list[str | None]:
        """Return the digest of each file, or None for one that cannot be read."""
        if not self.node or not places:
            return [fetch.digest_if_readable(trees.absolute(*self.folder), place) for place in places]
        found = self.node.ask(HashFiles(places, self.folder))
        if len(found) != len(places):
            raise NodeError(self.node.name, "it did not hash all of its files")
        return found


class Originals:
    """The files that are to be copied, with their versions from before any is read. `places` has them by path."""

    def __init__(self, node: Session | None, places: Mapping[str, str]) -> None:
        self.node = node
        self._places = places
        self.versions = dict(zip(places, Location(node).versions(list(places.values())), strict=True))
        self._digests: dict[str, str | None] = {}
        self._lock = threading.Lock()

    def digests(self, paths: Sequence[str]) -> list[str | None]:
        """Return the digest of each file. It is read only once, however many copies are compared with it."""
        with self._lock:
            unread = [path for path in paths if path not in self._digests]
            found = Location(self.node).digests([self._places[path] for path in unread])
            self._digests.update(zip(unread, found, strict=True))
            return [self._digests[path] for path in paths]


class Receipts:
    """The receipts for one folder of copies. `owner` tells it from the other folders that have the same path."""

    def __init__(self, originals: Originals, copies: Location, owner: str) -> None:
        self._originals = originals
        self._copies = copies
        name = hashlib.sha256(ascii((owner, copies.folder)).encode()).hexdigest()
        self._record = files.home() / "receipts" / f"{name}.json"

    def stale(self, paths: list[str]) -> set[str]:
        """Return those of the paths at which the copy's content is not the original's."""
        if not paths:
            return set()
        receipts = self._load()
        copy_versions = dict(zip(paths, self._copies.versions(paths), strict=True))
        unproven = [path for path in paths if not self._is_proven(path, copy_versions[path], receipts.get(path))]
        if not unproven:
            return set()

        worker = Worker()  # both machines read at the same time
        worker.give(self._originals.digests, unproven)
        of_copies = self._copies.digests(unproven)
        compared = zip(unproven, worker.next_result(), of_copies, strict=True)
        equal = {path for path, original, copy in compared if original and original == copy}
        self._add({path: copy_versions[path] for path in equal})
        return set(unproven) - equal

    def note_written(self, paths: list[str]) -> None:
        """Keep receipts for these copies, which have just been made or given their mode."""
        with suppress(NodeError):  # the files have arrived, and a receipt only saves time
            self._add(dict(zip(paths, self._copies.versions(paths), strict=True)))

    def _is_proven(self, path: str, copy_version: str, receipt: str | None) -> bool:
        original_version = self._originals.versions[path]
        if not original_version or not copy_version:
            return False
        is_same_file = self._copies.node is self._originals.node and copy_version == original_version
        return is_same_file or receipt == self._receipt(path, copy_version)

    def _receipt(self, path: str, copy_version: str) -> str:
        source = self._originals.node.name if self._originals.node else ""
        return f"{source} {self._originals.versions[path]} {copy_version}"

    def _load(self) -> dict[str, str]:
        with suppress(OrchError, OSError):
            receipts = (files.read_record(self._record) or {}).get("files")
            if isinstance(receipts, dict):
                return receipts
        return {}

    def _add(self, copy_versions: Mapping[str, str]) -> None:
        if not copy_versions:
            return
        receipts = self._load()
        receipts |= {path: self._receipt(path, version) for path, version in copy_versions.items()}
        with suppress(OSError):
            files.write_record(self._record, {"files": receipts})
