"""Stores the files of a snapshot: each by itself, many to a pack, or, for large data, only its digest.

A pack holds only files of the snapshot at hand, so nothing that the user has since deleted or ignored travels in one.
Where a pack ends depends on the files' paths alone, so an edit or a new file changes one pack and leaves the others.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress

from orchestrator import files
from orchestrator.errors import InputError, OrchError
from orchestrator.events import Reporter
from orchestrator.node import private
from orchestrator.node.files import batches, trees
from orchestrator.node.protocol.snapshots import Item, Pack
from orchestrator.text import size
from orchestrator.transfer import contents
from orchestrator.transfer.screened import Screened
from orchestrator.transfer.sync import Found, Tree

_SMALL = 64 << 10  # a file up to this may go into a pack
_WORTH_PACKING = 1000  # small files
_FILES_IN_A_PACK = 128  # on average
_BYTES_IN_A_PACK = 2 << 20  # no file is added beyond this


class Storing:
    """Stores one project's files. It reads only those that have changed since its last snapshot.

    A file that turns out to be private is left out, unless the tree says that it may go.
    """

    def __init__(self, project: str, tree: Tree, screened: Screened, reporter: Reporter) -> None:
        self._tree = tree
        self._screened = screened
        self._project = project
        self._reporter = reporter
        self._in_store = contents.digests()
        self._packs_record = contents.folder().parent / "digests" / f"{project}-packs.json"
        self._earlier_packs: dict[str, str] = {}  # the digest of each, by `_key`
        with suppress(OrchError, OSError):
            self._earlier_packs = files.read_record(self._packs_record) or {}

    def store(self, large: set[str]) -> tuple[list[Item], list[Pack]]:
        """Store the files, but only hash those at the paths in `large`. Returns the snapshot's items and packs."""
        all_found = list(self._tree.found.values())
        to_pack = []
        others = []
        for found in all_found:
            if found.entry.kind == trees.FILE and found.entry.size <= _SMALL and found.entry.path not in large:
                to_pack.append(found)
            else:
                others.append(found)
        if len(to_pack) < _WORTH_PACKING:
            to_pack = []
            others = all_found

        items = self._store_singly(others, large)
        packs = []
        for group in _groups(to_pack):
            self._reporter.progress(f"{len(items):,} of {len(all_found):,} files")
            digest, members = self._pack(group)
            packs.append(Pack(digest, start=len(items), stop=len(items) + len(members)))
            items += members
        self._screened.save()
        self._remember_packs({_key(items[pack.start : pack.stop]): pack.digest for pack in packs})
        return items, packs

    def _store_singly(self, all_found: list[Found], large: set[str]) -> list[Item]:
        data_digests = contents.Digests(self._project)
        items = []
        for found in all_found:
            with suppress(FileNotFoundError):  # it has gone since the scan, as an editor's swap file does
                if found.entry.kind != trees.FILE:
                    items.append(Item(found.entry, found.origin))
                elif found.entry.path in large:
                    self._reporter.progress(f"{found.entry.path} ({size(found.entry.size)})")
                    if found.digest or self._may_go(found, private.read_if_small(found.place)):
                        items.append(Item(found.entry, found.origin, data_digests.of(found.place)))
                elif found.digest in self._in_store:
                    items.append(Item(found.entry, found.origin, found.digest, stored=True))
                else:
                    self._reporter.progress(found.entry.path)
                    item, data = self._read(found)
                    if item:
                        contents.put(data)
                        items.append(item)
        data_digests.save()
        return items

    def _pack(self, group: list[Found]) -> tuple[str, list[Item]]:
        """Store these files as one pack, unless that is there already. Returns its digest and its items."""
        items = [Item(found.entry, found.origin, found.digest, True) for found in group]
        is_all_screened = all(item.digest for item in items)
        earlier = self._earlier_packs.get(_key(items))
        if is_all_screened and isinstance(earlier, str) and earlier in self._in_store:
            return earlier, items
        items = []
        parts = []
        for found in group:
            with suppress(FileNotFoundError):
                item, data = self._read(found)
                if item:
                    items.append(item)
                    parts.append(data)
        return contents.put(b"".join(parts)), items

    def _read(self, found: Found) -> tuple[Item | None, bytes]:
        """Return a file's item and content as they are now. There is no item for a file that stays here."""
        data = _read_at_one_go(found) if found.entry.size <= _SMALL else None
        if data is None:
            data = _read_whole(found.place)
        if not self._may_go(found, private.if_small(data)):
            return None, b""
        digest = hashlib.sha256(data).hexdigest()
        if found.entry.path not in self._tree.private_files:
            self._screened.remember(found.key, digest)
        entry = found.entry if len(data) == found.entry.size else found.entry._replace(size=len(data))
        return Item(entry, found.origin, digest, stored=True), data

    def _may_go(self, found: Found, content: bytes) -> bool:
        return not private.looks_private(found.place, content) or not self._tree.holds_back(found, content)

    def _remember_packs(self, packs: dict[str, str]) -> None:
        with suppress(OSError):  # it only saves time
            if packs != self._earlier_packs:
                files.write_record(self._packs_record, packs)


def _key(items: list[Item]) -> str:
    """Return a name for these contents in this order, which can be worked out without reading them."""
    return hashlib.sha256(",".join([item.digest for item in items]).encode()).hexdigest()


def _groups(small: list[Found]) -> Iterator[list[Found]]:
    """Yield the files of each pack."""
    group = []
    nbytes = 0
    for found in small:
        group.append(found)
        nbytes += found.entry.size
        if zlib.crc32(os.fsencode(found.entry.path)) % _FILES_IN_A_PACK == 0 or nbytes >= _BYTES_IN_A_PACK:
            yield group
            group = []
            nbytes = 0
    if group:
        yield group


def _read_at_one_go(found: Found) -> bytes | None:
    """Return a small file's content, or None unless it has its size still, and reads the same twice."""
    try:
        descriptor = os.open(found.place, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.pread(descriptor, found.entry.size + 1, 0)
            is_at_rest = len(data) == found.entry.size and data == os.pread(descriptor, found.entry.size + 1, 0)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return data if is_at_rest else None


def _read_whole(place: str) -> bytes:
    """Return a file's content, reading it again if it changes meanwhile."""
    parts: list[bytes] = []
    for block, is_last, _ in batches.blocks(place):
        if block is None:
            parts.clear()
        elif is_last:
            return b"".join(parts)
        else:
            parts.append(block)
    os.stat(place)  # raises FileNotFoundError if that is the reason
    raise InputError(f"job.sync: {place} keeps changing", "Try again, or list it in .gitignore.")
