"""The ledger of a workdir: what orch has put there. Each line of its file is a record with some of the files."""

from __future__ import annotations

import itertools
import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Dict, Iterable, Iterator, NamedTuple

from ..convert import dumps, from_json
from ..protocol.files import Entry
from ..protocol.snapshots import Item
from . import trees

_FILES_ON_A_LINE = 5000  # all at once, as JSON, would take several times the memory of the ledger itself


class Put(NamedTuple):
    """A ledger's record of one file that orch has put in a workdir."""

    entry: Entry  # as it was on the node
    digest: str
    origin: str
    project: str

    def matches(self, there: Entry | None) -> bool:
        """True if the file is still as orch put it, its mode aside."""
        return there is not None and there._replace(mode=0) == self.entry._replace(mode=0)


@dataclass(frozen=True)
class _Line:
    workdir: str
    files: Dict[str, Put]  # noqa: UP006
    format: int = 1
    checked_ns: int = 0  # on the workdir's clock: a file whose ctime is no later still has its digest


def read(path: str, items: Iterable[Item] = ()) -> dict[str, Put]:
    """Return the files of the ledger at `path`. One that is missing or damaged has none.

    What it has in common with a snapshot's `items`, which is nearly all, takes no memory a second time.
    """
    items_by_path = {item.entry.path: item for item in items}
    files = {}
    try:
        for line in _lines(path):
            for entry, digest, origin, project in line.files.values():
                item = items_by_path.get(entry.path)
                if item and item.entry == entry:
                    entry = item.entry
                if item and item.digest == digest:
                    digest = item.digest
                files[entry.path] = Put(entry, digest, sys.intern(origin), sys.intern(project))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return files


def workdir_of(path: str) -> str | None:
    with suppress(FileNotFoundError, ValueError, StopIteration):
        return next(_lines(path)).workdir
    return None


def checked_at(path: str) -> int:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, StopIteration):
        return next(_lines(path)).checked_ns
    return 0


def recheck(files: dict[str, Put], workdir: str, checked_ns: int) -> bool:
    """Forget the files that have another content behind the same size and time. True if any had to be hashed.

    `cp -p` and archives can bring that about, and only the ctime gives it away.
    """
    start = os.path.join(workdir, "")
    intact_by_path = {}
    for path, put in files.items():
        with suppress(OSError):
            status = os.lstat(start + path)
            is_doubtful = put.entry.kind == trees.FILE and status.st_ctime_ns > checked_ns
            if is_doubtful and put.matches(trees.entry_of(status, start + path, path)):
                intact_by_path[path] = trees.digest(start + path) == put.digest
    for path, is_intact in intact_by_path.items():
        if not is_intact:
            del files[path]
    return bool(intact_by_path)


def write(path: str, workdir: str, files: dict[str, Put], checked_ns: int) -> None:
    """Replace the ledger at `path` in one step."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(4).hex()}"
    rest = iter(files.items())
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            for _ in range(len(files) // _FILES_ON_A_LINE + 1):
                some = dict(itertools.islice(rest, _FILES_ON_A_LINE))
                file.write(dumps(_Line(workdir, some, checked_ns=checked_ns)) + b"\n")
        os.rename(draft, path)
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        raise


def _lines(path: str) -> Iterator[_Line]:
    with open(path, "rb") as file:
        for line in file:
            yield from_json(_Line, json.loads(line))
