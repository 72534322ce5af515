"""Lists folders, and checks the paths in a listing. The controller uses this too, and `batches` and `writer`."""

from __future__ import annotations

import hashlib
import os
import stat
from typing import Callable, Iterator, NamedTuple

from ..protocol import Refusal
from ..protocol.files import Entry, EntryKind
from .drafts import OURS

FILE = EntryKind.FILE
FOLDER = EntryKind.FOLDER
LINK = EntryKind.LINK
MAX_ENTRIES = 200_000
BOOKS = ".orch-workdir"  # in a folder that orch writes: its marks, and what it has moved aside
NOT_CODE = f"{BOOKS}/not-code"  # an empty folder, which makes `sync` leave out the folder that has it
PLAIN_MARSHAL = 2  # the last version of `marshal` that gives equal bytes for equal values, to be hashed
_LEADING_ELSEWHERE = {"", ".", ".."}


class Status(NamedTuple):
    """What orch needs of an `os.stat_result`, which takes three times the memory."""

    st_mode: int
    st_ino: int
    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int


def absolute(*parts: str | None) -> str:
    """Join the parts into an absolute path. Each starts at the one before, and the first at the home."""
    return os.path.join(os.path.expanduser("~"), *(os.path.expanduser(part) for part in parts if part))


def is_written_by_orch(folder: str) -> bool:
    """True for a run's own folder, and for one that `orch fetch` made."""
    marks = (NOT_CODE, OURS + "never")  # folders that earlier releases made have the second
    return any(os.path.isdir(os.path.join(folder, mark)) for mark in marks)


def describe(source: str, path: str, follow: bool = False) -> Entry | None:
    """Return an entry named `path` for what is at `source`; None for sockets, pipes and devices."""
    return entry_of(os.stat(source, follow_symlinks=follow), source, path)


def entry_of(status: os.stat_result | Status, source: str, path: str) -> Entry | None:
    """Do what `describe` does, for a caller that has the status already."""
    if stat.S_ISREG(status.st_mode):
        return Entry(path, FILE, status.st_mode & 0o777, status.st_size, status.st_mtime_ns)
    if stat.S_ISLNK(status.st_mode):
        return Entry(path, LINK, link=os.readlink(source))
    if stat.S_ISDIR(status.st_mode):
        return Entry(path, FOLDER, status.st_mode & 0o777 | 0o700)
    return None


def walk(source: str, prefix: str, wanted: Callable[[str, Entry], bool]) -> Iterator[tuple[str, Entry]]:
    """Yield the place and entry of all that is inside `source`, parents first. No link is followed."""
    folders = [(source, prefix)]
    while folders:
        folder, prefix = folders.pop()
        place_start = os.path.join(folder, "")
        path_start = os.path.join(prefix, "")
        for name, status in look_in(folder).items():
            place = place_start + name
            try:
                entry = entry_of(status, place, path_start + name)
            except FileNotFoundError:
                continue
            if entry and wanted(place, entry):
                yield place, entry
                if entry.kind == FOLDER:
                    folders.append((place, entry.path))


def look_in(folder: str) -> dict[str, os.stat_result]:
    """Return the status of all that is in a folder, in the order of the names. orch's own files are left out."""
    try:
        names = sorted(os.listdir(folder))
    except FileNotFoundError:
        return {}
    start = os.path.join(folder, "")
    statuses = {}
    for name in names:
        if not name.startswith(OURS) and name != BOOKS:
            try:
                statuses[name] = os.lstat(start + name)
            except FileNotFoundError:
                continue
    return statuses


def digest(path: str, algorithm: str = "sha256") -> str:
    """Return the hash of a file's content, in hexadecimal."""
    total = hashlib.new(algorithm)
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            total.update(block)
    return total.hexdigest()


def split(path: str) -> list[str]:
    """Return the parts of a relative path. Raises Refusal if it would not stay below where it starts."""
    parts = path.split("/")
    if "\0" in path or not _LEADING_ELSEWHERE.isdisjoint(parts):
        raise Refusal(f"the path {path!r} would lead out of its folder")
    return parts


def stays_inside(link: Entry) -> bool:
    """True if a link points within its listing. `..` may only come first: after a link it could lead anywhere."""
    parts = [part for part in link.link.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    return not link.link.startswith("/") and parts[:ups] == [".."] * ups and ups <= link.path.count("/")
