"""The controller's store of contents, each kept once under its SHA-256 in `$ORCH_HOME/code/contents/`."""

import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator import files
from orchestrator.errors import OrchError
from orchestrator.node.files import trees
from orchestrator.node.files.outlines import Outlines
from orchestrator.node.files.removal import remove_all
from orchestrator.node.files.versions import version_of

DIGEST = re.compile(r"[0-9a-f]{64}")
_LOCK_WAIT = 30.0  # seconds
_COLLECT_LOCK_WAIT = 2.0


def folder() -> Path:
    return files.home() / "code" / "contents"


def outlines() -> Outlines:
    return Outlines(str(folder().parent / "outlines"))


def place(digest: str) -> str:
    return f"{folder()}/{digest}"


def digests() -> set[str]:
    """Return the digests of all stored contents."""
    with suppress(FileNotFoundError):
        return set(os.listdir(folder()))
    return set()


def put(data: bytes) -> str:
    """Store a content, and return its digest."""
    digest = hashlib.sha256(data).hexdigest()
    if not has(digest):
        write_whole(files.make_private_dir(folder()) / digest, [data])
    return digest


def put_parts(parts: Iterable[bytes]) -> str:
    """Store a content that is too large to hold at once, and return its digest."""
    draft = files.make_private_dir(folder()) / f"draft-{os.urandom(8).hex()}"
    write_whole(draft, parts)
    digest = trees.digest(str(draft))
    if has(digest):
        draft.unlink()
    else:
        draft.replace(place(digest))
    return digest


def write_whole(path: Path, parts: Iterable[bytes]) -> None:
    """Write a private file, which appears whole or not at all."""
    draft = path.with_name(f"draft-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(parts)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def has(digest: str) -> bool:
    """True if the content is stored, and not damaged."""
    with suppress(FileNotFoundError):
        return trees.digest(place(digest)) == digest
    return False


def get(digest: str) -> bytes | None:
    """Return a content, or None if it is missing or damaged."""
    with suppress(FileNotFoundError), open(place(digest), "rb") as file:
        data = file.read()
        return data if hashlib.sha256(data).hexdigest() == digest else None
    return None


def remove_damaged(wanted: Iterable[str]) -> bool:
    """Delete those of these contents that are damaged, so that they get stored again. True if there was one."""
    damaged = [place(digest) for digest in wanted if not has(digest)]
    remove_all(damaged)
    return bool(damaged)


@contextmanager
def in_use() -> Iterator[None]:
    """Keep `collect` away. Hold this from storing contents until a record says who needs them."""
    with _locked(fcntl.LOCK_SH, _LOCK_WAIT) as held:
        if not held:
            raise OrchError(f"{folder()} is locked by an `orch clean`", "Resume or end that command.")
        yield


def collect(needed: Callable[[], set[str]]) -> int:
    """Delete the contents that are not needed, and return their bytes. While the store is in use, it does nothing."""
    if not folder().is_dir():
        return 0
    with _locked(fcntl.LOCK_EX, _COLLECT_LOCK_WAIT) as held:
        if not held:
            return 0
        store = folder()
        kept = needed()
        outlines().keep_only(kept)
        return remove_all([f"{store}/{digest}" for digest in digests() - kept])


@contextmanager
def _locked(kind: int, patience: float) -> Iterator[bool]:
    """Try for `patience` seconds to lock the store, and yield whether that worked."""
    with open(files.make_private_dir(folder().parent) / "lock", "a+b") as lock:
        deadline = time.monotonic() + patience
        held = False
        while not held and time.monotonic() < deadline:
            try:
                fcntl.flock(lock, kind | fcntl.LOCK_NB)
                held = True
            except BlockingIOError:
                time.sleep(0.05)
        yield held


class Digests:
    """The digests of one project's files, remembered for as long as the file system says that a file is untouched."""

    def __init__(self, project: str) -> None:
        self._path = folder().parent / "digests" / f"{project}.json"
        self._known: dict[str, list[str]] = {}  # by place: the file's version and digest
        with suppress(OrchError, OSError):
            self._known = files.read_record(self._path) or {}
        self._changed = False

    def of(self, place: str) -> str:
        """Return the file's digest, reading the file only if need be."""
        version = version_of(os.stat(place))
        known = self._known.get(place)
        if isinstance(known, list) and len(known) == 2 and known[0] == version:
            return known[1]
        digest = trees.digest(place)
        if version:  # a change while it was read has made this version void
            self._known[place] = [version, digest]
            self._changed = True
        return digest

    def save(self) -> None:
        with suppress(OSError):  # it only saves time
            if self._changed:
                files.write_record(self._path, {key: row for key, row in self._known.items() if os.path.lexists(key)})
