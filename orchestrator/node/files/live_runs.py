"""Which live runs use a workdir.

Each holds a lock on a mark in the folder, so nodes and logins that share it see each other. A run locks its own mark
before it looks for others: of two that start at once, at least one sees the other.
"""

from __future__ import annotations

import fcntl
import os
import time
from contextlib import suppress
from typing import BinaryIO, Iterator, NamedTuple

from ..runtime import processes
from ..supervise import store
from .trees import BOOKS

_SIGNATURE = 16  # bytes
_LOCKED_WITHIN = 60.0  # seconds from a mark's creation; it is signed only once it is locked


class User(NamedTuple):
    """A live run that has a mark in the workdir."""

    run: str
    digest: str  # of its code
    settled: bool  # it has written all its files


def mark_path(root: str, run: str, digest: str, token: str) -> str:
    return os.path.join(root, BOOKS, "live", f"{run}.{digest[:16]}.{token}")


def mark(path: str) -> tuple[BinaryIO | None, str]:
    """Lock the mark, and return it with its signature if this node made it. A read-only folder gets no mark."""
    file = None
    signature = os.urandom(_SIGNATURE // 2).hex()
    with suppress(OSError):
        try:
            file = open(path, "x+b", buffering=0)
            with suppress(OSError):  # a file system without locks
                fcntl.flock(file, fcntl.LOCK_SH)
            file.write(signature.encode())
            os.close(os.dup(file.fileno()))  # NFS sends it at a close
            os.chmod(path, 0o666)  # NFS lets another login test the lock only if it may write
        except FileExistsError:
            signature = ""
            file = open(path, "r+b", buffering=0)
            fcntl.flock(file, fcntl.LOCK_SH)
    return file, signature


def settle(path: str) -> None:
    """Note in the mark that its run has written all its files."""
    with suppress(OSError), open(path, "r+b") as file:
        file.seek(_SIGNATURE)
        file.write(b" settled")


def time_at(path: str) -> int:
    """Return the time on the file system that holds the mark, in nanoseconds; 0 if there is no mark."""
    with suppress(OSError):
        os.utime(path)
        return os.stat(path).st_ctime_ns
    return 0


def by_mark(own: str) -> Iterator[User]:
    """Yield the runs that hold a mark beside the mark `own`. Also removes the marks of runs that have ended."""
    folder = os.path.dirname(own)
    for name in set(store.names(folder)) - {os.path.basename(own)}:
        with suppress(OSError, ValueError), open(os.path.join(folder, name), "r+b") as file:
            run, digest, _ = name.split(".")
            status = os.fstat(file.fileno())
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield User(run, digest, status.st_size > _SIGNATURE)
            else:
                if status.st_size or time.time() - status.st_mtime > _LOCKED_WITHIN:
                    os.unlink(file.name)


def by_process(root: str) -> Iterator[str]:
    """Yield the runs that have a process in the folder. A run without `sync` leaves no mark."""
    folder = os.path.realpath(root)
    for marker in set(processes.markers()):
        run, attempt, _ = [*marker.split("/", 2), "", ""][:3]
        for pid in processes.marked(marker) if attempt.isdigit() else ():
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/cwd") == folder:
                    yield run
