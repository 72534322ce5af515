"""What a node keeps of runs, in `<state_dir>/runs/<run>/<node>/`: stop marks, the record, and each attempt."""

from __future__ import annotations

import json
import os
import socket
import struct
import zlib
from contextlib import suppress
from typing import TypeVar

from ..convert import dumps, from_json, to_json
from ..protocol import Refusal
from ..protocol.pool import StoredState
from ..protocol.runs import FINAL, Manifest, Report, Where

T = TypeVar("T")
FORMAT = 1
MAX_MESSAGE = 1 << 17
DISK_PATIENCE = 10.0
_RESERVED_BYTES = 1 << 14
_MARK = "stop-"


def read(path: str, kind: type[T]) -> T | None:
    """None where the file is missing or damaged."""
    try:
        with open(path, "rb") as file:
            record = json.load(file)
        if record["format"] > FORMAT:
            raise Refusal(f"{path} was written by a newer orch", "Upgrade orch.")
        return from_json(kind, record)
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
        return None


def write(path: str, record: object, draft: str | None = None, durable: bool = False) -> None:
    """Write a record atomically. Only one that is `durable` is sure to outlast a loss of power.

    A `draft` that exists is overwritten in place, which works on a full disk.
    """
    draft = draft or f"{path}.{os.urandom(4).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(dumps({**to_json(record), "format": FORMAT}))
            file.truncate()
            if durable:
                os.fsync(file.fileno())
        os.rename(draft, path)
        if durable:
            sync_folder(os.path.dirname(path))
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        raise


def sync_folder(folder: str) -> None:
    """Make the folder's entries outlast a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot, and need not
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: str) -> None:
    """Make a private folder, and those above it, so that they outlast a loss of power."""
    if not os.path.isdir(folder):
        make_folder(os.path.dirname(folder))
        with suppress(FileExistsError):  # other nodes may share this home
            os.mkdir(folder, 0o700)
        sync_folder(os.path.dirname(folder))


def names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def run_folder(state_dir: str, run: str, node: str) -> str:
    return os.path.join(state_dir, "runs", run, node)


def stored_attempts(state_dir: str, node: str, run: str | None = None) -> list[Where]:
    runs = [run] if run else names(os.path.join(state_dir, "runs"))
    folders = [(run, name) for run in runs for name in names(run_folder(state_dir, run, node))]
    return [Where(run, node, int(name)) for run, name in folders if name.isdigit()]


def mark(state_dir: str, run: str, node: str) -> int:
    """A mark is an empty file with its generation in its name, so it needs no lock, and no room for data."""
    found = [name[len(_MARK) :] for name in names(run_folder(state_dir, run, node)) if name.startswith(_MARK)]
    return max(map(int, filter(str.isdigit, found)), default=0)


def leave_mark(state_dir: str, where: Where, generation: int) -> None:
    folder = run_folder(state_dir, where.run, where.node)
    make_folder(folder)
    os.close(os.open(os.path.join(folder, f"{_MARK}{generation}"), os.O_WRONLY | os.O_CREAT, 0o600))
    sync_folder(folder)


def same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.getuid())


def abstract_sockets(prefix: str) -> list[tuple[str, str]]:
    """The rest of each name that starts so, with its socket's inode. They need no disk, and go with their holders."""
    with open("/proc/net/unix", errors="replace") as table:
        rows = [line.rstrip("\n").partition(f" @{prefix}") for line in table]
    return [(rest, columns.split()[-1]) for columns, found, rest in rows if found]


def _short_name(node: str) -> str:
    """Return a node's name in a form that fits into a socket's address."""
    return f"{node[:40]}/{zlib.crc32(node.encode()):x}"


class RunFiles:
    """A run on this node: its stored state, and the name under which its supervisor lives."""

    SOCKETS = "orch/supervisor/2/"  # the number is the version of the orders that it takes

    def __init__(self, state_dir: str, run: str, node: str) -> None:
        self.state_dir = state_dir
        self.run = run
        self.node = node
        self.folder = run_folder(state_dir, run, node)
        self.socket_name = f"{run}/{_short_name(node)}"
        self.address = f"\0{self.SOCKETS}{self.socket_name}"

    def attempt(self, number: int) -> AttemptFiles:
        return AttemptFiles(self.state_dir, Where(self.run, self.node, number))

    def stored(self) -> StoredState | None:
        return read(os.path.join(self.folder, "record.json"), StoredState)

    def store(self, state: StoredState) -> None:
        make_folder(self.folder)
        write(os.path.join(self.folder, "record.json"), state, durable=True)


class AttemptFiles:
    """One attempt of a run on this node: its files, and the names under which it lives."""

    SOCKETS = "orch/attempt/"

    def __init__(self, state_dir: str, where: Where) -> None:
        self.where = where
        self.run_files = RunFiles(state_dir, where.run, where.node)
        self.folder = os.path.join(run_folder(state_dir, where.run, where.node), str(where.attempt))
        self.marker = f"{where.run}/{where.attempt}/{where.node}"
        self.socket_name = f"{where.run}/{where.attempt}/{_short_name(where.node)}"
        self.address = f"\0{self.SOCKETS}{self.socket_name}"

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def create(self, manifest: Manifest) -> None:
        make_folder(self.folder)
        write(self.path("manifest.json"), manifest, durable=True)
        with open(self.path("state.reserved"), "wb") as reserved:
            reserved.write(b" " * _RESERVED_BYTES)

    def manifest(self) -> Manifest | None:
        return read(self.path("manifest.json"), Manifest)

    def saved(self) -> Report:
        return read(self.path("state.json"), Report) or Report()

    def save(self, report: Report) -> None:
        if report.state in FINAL:
            make_folder(self.folder)
            write(self.path("state.json"), report, draft=self.path("state.reserved"), durable=True)
        else:
            write(self.path("state.json"), report)
