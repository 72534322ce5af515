"""Remembers a project's last snapshot, so that an unchanged project costs only a walk."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from orchestrator import files
from orchestrator.errors import OrchError
from orchestrator.inventory.model import Node
from orchestrator.node import private
from orchestrator.node.convert import from_json, to_json
from orchestrator.transfer import held_back, screened
from orchestrator.transfer.sync import LOGIN_KEY, PrivateFile


@dataclass(frozen=True)
class Stored:
    """A snapshot that is in the store, and the private files that were met while it was taken."""

    fingerprint: str  # of its walk; empty if an equal walk could give another snapshot
    digest: str
    listing: str
    private_files: list[PrivateFile]


class LastSnapshot:
    """The record of the last snapshot that had these paths in `sync`."""

    def __init__(self, project: str, paths: Sequence[str]) -> None:
        self._path = screened.record_path(project, paths, kind="last")

    def recall(self, fingerprint: str, nodes: Sequence[Node]) -> Stored | None:
        """Return the last snapshot, if a new one would be the same."""
        try:
            last = from_json(Stored, files.read_record(self._path))
        except (OrchError, OSError, ValueError):
            return None
        if not fingerprint or last.fingerprint != fingerprint:
            return None
        login_keys = held_back.LoginKeys(nodes)  # these depend on the inventory, and not on the files
        for file in last.private_files:
            if login_keys.are_in(private.read_if_small(file.place)) != (file.why == LOGIN_KEY):
                return None
        return last

    def remember(self, stored: Stored) -> None:
        with suppress(OSError):  # it only saves time
            if stored.fingerprint:
                files.write_record(self._path, to_json(stored))
