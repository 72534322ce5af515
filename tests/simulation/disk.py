"""A node's disk, and a stand-in for `os` on top of it. A loss of power undoes all that had no fsync."""

from __future__ import annotations

import errno
import io
import os as real_os
import posixpath
from types import SimpleNamespace
from typing import Any

from tests.simulation.world import Condition, Running


class File:
    def __init__(self) -> None:
        self.data = b""
        self._synced = b""

    def sync(self) -> None:
        self._synced = self.data

    def lose_power(self) -> None:
        self.data = self._synced

    def close(self) -> None:
        pass


class Folder:
    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}
        self._synced: dict[str, Any] = {}

    def sync(self) -> None:
        self._synced = dict(self.entries)

    def lose_power(self) -> None:
        self.entries = dict(self._synced)
        for entry in self.entries.values():
            entry.lose_power()

    def close(self) -> None:
        pass


class Disk:
    def __init__(self) -> None:
        self.root = Folder()
        self.fills = 0  # how many faults keep it full
        self.stalls = 0
        self.recovered = Condition()

    def find(self, path: str) -> Any:
        found = self.root
        try:
            for name in path.split("/"):
                if name:
                    found = found.entries[name]
        except KeyError:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path) from None
        return found

    def folder_of(self, path: str) -> tuple[dict[str, Any], str]:
        """Return the entries of the folder that holds this path, and its name there."""
        folder, _, name = path.rpartition("/")
        return self.find(folder).entries, name

    def require_room(self) -> None:
        if self.fills:
            raise OSError(errno.ENOSPC, "No space left on device")


class _Writer(io.BytesIO):
    """Overwrites a file from its start. That needs no room unless the file grows."""

    def __init__(self, file: File) -> None:
        super().__init__()
        self._file = file

    def write(self, data: Any) -> int:
        if len(data) > len(self._file.data):
            _disk().require_room()
        self._file.data = data
        return len(data)

    def fileno(self) -> Any:
        return self._file


def _disk() -> Disk:
    return Running.process.machine.disk


def open_file(target: str | File, mode: str) -> io.BytesIO:
    if isinstance(target, File):
        return _Writer(target)
    if mode == "rb":
        return io.BytesIO(_disk().find(target).data)
    return _Writer(_open(target, real_os.O_CREAT))


def _open(path: str, flags: int, mode: int = 0) -> Any:
    if not flags & real_os.O_CREAT:
        return _disk().find(path)
    entries, name = _disk().folder_of(path)
    return entries.setdefault(name, File())


def _mkdir(path: str, mode: int) -> None:
    _disk().require_room()
    entries, name = _disk().folder_of(path)
    entries[name] = Folder()


def _unlink(path: str) -> Any:
    entry = _disk().find(path)
    entries, name = _disk().folder_of(path)
    del entries[name]
    return entry


def _rename(source: str, target: str) -> None:
    entries, name = _disk().folder_of(target)
    entries[name] = _unlink(source)


def _is_folder(path: str) -> bool:
    try:
        return isinstance(_disk().find(path), Folder)
    except FileNotFoundError:
        return False


def _remove_tree(path: str, ignore_errors: bool) -> None:
    if _is_folder(path):
        _unlink(path)


os = SimpleNamespace(
    O_RDONLY=real_os.O_RDONLY,
    O_WRONLY=real_os.O_WRONLY,
    O_CREAT=real_os.O_CREAT,
    path=SimpleNamespace(join=lambda *parts: "/".join(parts), dirname=posixpath.dirname, isdir=_is_folder),
    open=_open,
    close=lambda file: file.close(),
    fsync=lambda file: file.sync(),
    mkdir=_mkdir,
    rmdir=lambda path: None,
    unlink=_unlink,
    rename=_rename,
    listdir=lambda path: list(_disk().find(path).entries),
    getpid=lambda: Running.process.pid,
    urandom=bytes,  # zeros, so the run's id is known beforehand
)
shutil = SimpleNamespace(rmtree=_remove_tree)
