"""Files as a stream of batches: a list of pieces, with their bytes in one blob."""

from __future__ import annotations

import hashlib
import os
import time
import zlib
from typing import BinaryIO, Generator, Iterable, Iterator, List, NamedTuple, Sequence, Tuple

from ..protocol.files import Piece

Batches = Generator[Tuple[List[Piece], bytes], None, None]
BATCH_BYTES = 1 << 19
_BATCH_PIECES = 4000
_TRIES = 3
_RECENT = 2.0  # seconds; a file's times are coarse, and are set when a write begins
_PULSE = 1.0  # a sender is never silent for longer


class Block(NamedTuple):
    data: bytes | None  # None takes back the file's blocks so far
    is_last: bool = False
    digest: str = ""


PAUSE = Block(b"")  # nothing more for now, so what there is should go


def read(places: Sequence[str], starts: Sequence[int] = ()) -> Batches:
    return pack(blocks(place, starts[index] if starts else 0) for index, place in enumerate(places))


def pack(files: Iterable[Iterable[Block]]) -> Batches:
    pieces: list[Piece] = []
    data = bytearray()
    for index, file in enumerate(files):
        for block in file:
            pieces.append(Piece(index, None if block.data is None else len(block.data), block.is_last, block.digest))
            data += block.data or b""
            if block is PAUSE or len(data) >= BATCH_BYTES or len(pieces) >= _BATCH_PIECES:
                yield pieces, _compress(data)
                pieces, data = [], bytearray()
    if pieces:
        yield pieces, _compress(data)


def blocks(place: str, start: int = 0) -> Iterator[Block]:
    """A file that changes meanwhile is taken back and sent again, unless it only grew, as a log does."""
    for tries in range(1, _TRIES + 1):
        try:
            with open(os.open(place, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                before = os.fstat(file.fileno())
                settled = time.time() - before.st_ctime > _RECENT
                digest = yield from _hashed(file, before.st_size, start)
                untouched = settled and os.fstat(file.fileno()).st_ctime_ns == before.st_ctime_ns
                whole = untouched or digest == (yield from _hashed(file, before.st_size, before.st_size))
        except OSError:
            whole = False
        if whole:
            yield Block(b"", True, digest)
            return
        start = 0
        yield Block(None, tries == _TRIES)


def _hashed(file: BinaryIO, size: int, start: int) -> Generator[Block, None, str]:
    """The blocks from `start` to `size`, and the digest of all up to `size`."""
    total, position, spoke = hashlib.sha256(), file.seek(0), time.monotonic()
    while block := file.read(min(size - position, BATCH_BYTES)):
        total.update(block)
        position += len(block)
        if position > start:
            yield Block(block[max(0, len(block) - (position - start)) :])
        elif time.monotonic() - spoke > _PULSE:
            spoke = time.monotonic()
            yield PAUSE
    return total.hexdigest()


def _compress(data: bytearray) -> bytes:
    sample = data[len(data) // 2 :][:4096]
    if len(zlib.compress(sample, 1)) > 0.7 * len(sample):  # weights and archives: not worth the time
        return b"=" + data
    return b"z" + zlib.compress(data, 1)


def unpack(blob: bytes) -> bytes:
    return zlib.decompressobj().decompress(blob[1:], 2 * BATCH_BYTES) if blob[:1] == b"z" else blob[1:]
