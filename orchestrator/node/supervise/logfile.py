"""The stored form of a job's output, the same on the node and in the controller's mirror.

`output.log` holds the bytes as the job wrote them. `output.idx` cuts them into chunks, with one fixed-size entry
each: when it was written, where it ends, and its stream. Bytes are written before their entries, so an entry that
can be read is whole. A position in a log is a count of entries.
"""

from __future__ import annotations

import os
import struct

ENTRY = struct.Struct("<dQB")
STDOUT, STDERR, GAP = 1, 2, 3
_PLAIN = b"="  # no stream of zlib's starts so
MAX_CHUNK = 1 << 18
RANK_STEP, MOST_RANKS = 4, 63  # the nth rank to be told apart has the first two streams again, plus n steps


class LogFile:
    """Holds no descriptor between calls, so that a controller can follow hundreds."""

    def __init__(self, folder: str) -> None:
        self.data_path = os.path.join(folder, "output.log")
        self.index_path = os.path.join(folder, "output.idx")

    def __len__(self) -> int:
        """The entries whose bytes are there too: a crash of the machine can cut either file short."""
        try:
            high, size = os.stat(self.index_path).st_size // ENTRY.size, os.stat(self.data_path).st_size
        except (FileNotFoundError, NotADirectoryError):
            return 0
        low, guess = 0, high
        while low < high:
            low, high = (guess, high) if 0 < self.offset(guess) <= size else (low, guess - 1)
            guess = (low + high + 1) // 2
        return low

    def entries(self, first: int, count: int) -> list[tuple[float, int, int]]:
        raw = _read(self.index_path, first * ENTRY.size, count * ENTRY.size)
        return list(ENTRY.iter_unpack(raw[: len(raw) - len(raw) % ENTRY.size]))

    def streams(self, first: int, count: int) -> bytes:
        """One byte for each entry."""
        return _read(self.index_path, first * ENTRY.size, count * ENTRY.size)[ENTRY.size - 1 :: ENTRY.size]

    def offset(self, position: int) -> int:
        before = self.entries(position - 1, 1) if position else []
        return before[0][1] if before else 0

    def read(self, first: int, size: int, count: int = 4096) -> list[tuple[float, int, bytes]]:
        """Chunks (time, stream, bytes) from a position on: about `size` bytes, and at least one if there is one."""
        entries = self.entries(first, count)
        if not entries:
            return []
        start = self.offset(first)
        last = next((end for _, end, _ in entries if end - start >= size), 0) or max(end for _, end, _ in entries)
        data = _read(self.data_path, start, max(0, min(last - start, size + MAX_CHUNK)))
        chunks, cut = [], 0
        for time, end, stream in entries:
            if cut >= size or not cut < end - start <= len(data):  # a crash of the machine can leave a torn end
                break
            chunks.append((time, stream, data[cut : end - start]))
            cut = end - start
        return chunks

    def tail(self, size: int) -> bytes:
        end = self.offset(len(self))
        return _read(self.data_path, max(0, end - size), min(end, size))

    def write(self, position: int, chunks: list[tuple[float, int, bytes]]) -> None:
        """Put chunks at a position. Writing the same ones again changes nothing, so writers need no lock."""
        start = end = self.offset(position)
        index = []
        for time, stream, data in chunks:
            end += len(data)
            index.append(ENTRY.pack(time, end, stream))
        _write(self.data_path, start, b"".join(chunk[2] for chunk in chunks))
        _write(self.index_path, position * ENTRY.size, b"".join(index))


def pack(chunks: list[tuple[float, int, bytes]], compressed: bool = True) -> bytes:
    """Chunks as they travel: their entries, each with a length in place of an end, then their bytes."""
    import zlib

    index = [ENTRY.pack(time, len(data), stream) for time, stream, data in chunks]
    parts = index + [chunk[2] for chunk in chunks]
    return zlib.compress(b"".join(parts), 1) if compressed else b"".join([_PLAIN, *parts])


def unpack(blob: bytes, count: int) -> list[tuple[float, int, bytes]]:
    import zlib

    start = int(blob.startswith(_PLAIN))
    raw = blob if start else zlib.decompressobj().decompress(blob, 1 << 24)
    chunks, cut = [], start + count * ENTRY.size
    for time, length, stream in ENTRY.iter_unpack(raw[start:cut]):
        chunks.append((time, stream, raw[cut : cut + length]))
        cut += length
    return chunks


def _read(path: str, offset: int, size: int) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return b""
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def _write(path: str, offset: int, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]
    finally:
        os.close(descriptor)
