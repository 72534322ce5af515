"""The summary of a workdir that matches a large snapshot. With it, a node sees that a sync has nothing to do.

It takes one `stat` for each file. To read the listing and the ledger, and compare them, takes many times as long.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import stat
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Iterator, List, Mapping

from ..protocol.files import Entry
from ..protocol.runs import Code
from ..protocol.snapshots import Item, Snapshot
from . import trees
from .ledger import Put
from .trees import FILE

_VERSIONS_AT_ONCE = 2000
_version = attrgetter("st_mode", "st_size", "st_mtime_ns")


@dataclass(frozen=True)
class Summary:
    listing: str
    project: str
    files: List[str]  # noqa: UP006  # the paths of the snapshot's files
    files_digest: str  # of the modes, sizes and times that the ledger has for those
    others: List[Entry]  # noqa: UP006  # folders and links
    checked_ns: int = 0  # as in the ledger

    def holds(self, code: Code, root: str) -> bool:
        """True if it is of this code, and every file is still as orch put it."""
        if (self.listing, self.project) != (code.listing, code.project):
            return False
        start = os.path.join(root, "")
        try:
            if any(trees.describe(start + entry.path, entry.path) != entry for entry in self.others):
                return False
            statuses = (os.lstat(start + path) for path in self.files)
            untouched = (status for status in statuses if status.st_ctime_ns <= self.checked_ns)
            return _digest(map(_version, untouched)) == self.files_digest
        except (FileNotFoundError, NotADirectoryError):
            return False


def of(snapshot: Snapshot, code: Code, ledger: Mapping[str, Put], checked_ns: int) -> Summary | None:
    """Return the summary, or None if the snapshot is small, holds data, or is not all in the ledger."""
    if not snapshot.packs or not all(_is_put(item, ledger.get(item.entry.path)) for item in snapshot.items):
        return None
    entries = [ledger[item.entry.path].entry for item in snapshot.items]
    files = [entry for entry in entries if entry.kind == FILE]
    return Summary(
        listing=code.listing,
        project=code.project,
        files=[entry.path for entry in files],
        files_digest=_digest((stat.S_IFREG | entry.mode, entry.size, entry.mtime_ns) for entry in files),
        others=[entry for entry in entries if entry.kind != FILE],
        checked_ns=checked_ns,
    )


def _digest(versions: Iterator[tuple[int, int, int]]) -> str:
    total = hashlib.sha256()
    while some := list(islice(versions, _VERSIONS_AT_ONCE)):
        total.update(marshal.dumps(some, trees.PLAIN_MARSHAL))
    return total.hexdigest()


def _is_put(item: Item, put: Put | None) -> bool:
    if not put or put.digest != item.digest or (item.entry.kind == FILE and not item.stored):
        return False
    return (put.entry.kind, put.entry.mode, put.entry.link) == (item.entry.kind, item.entry.mode, item.entry.link)
