"""Frames between the controller and a helper: two lengths, a JSON object, then raw bytes."""

from __future__ import annotations

import struct
from json import loads
from typing import Any, Iterator

from ..convert import dumps

MAX_FRAME = 64 << 20
PULSE_SECONDS = 2.0  # a helper that is waited for is never silent for longer
_LENGTHS = struct.Struct(">II")


class FrameError(Exception):
    pass


def encode(message: dict[str, Any], blob: bytes = b"") -> bytes:
    header = dumps(message)
    if len(header) + len(blob) > MAX_FRAME:
        raise FrameError(f"a message of {len(header) + len(blob)} bytes is over the limit of {MAX_FRAME}")
    return b"".join((_LENGTHS.pack(len(header), len(blob)), header, blob))


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[dict[str, Any], bytes]]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTHS.size:
            header_length, blob_length = _LENGTHS.unpack_from(buffer)
            if header_length + blob_length > MAX_FRAME:
                raise FrameError(f"a frame of {header_length + blob_length} bytes is over the limit of {MAX_FRAME}")
            middle = _LENGTHS.size + header_length
            end = middle + blob_length
            if len(buffer) < end:
                return
            with memoryview(buffer) as view:
                header, blob = view[_LENGTHS.size : middle].tobytes(), view[middle:end].tobytes()
            del buffer[:end]
            try:
                message = loads(header)
            except (ValueError, RecursionError):
                message = None
            if not isinstance(message, dict):
                raise FrameError("a frame does not start with a JSON object")
            yield message, blob
