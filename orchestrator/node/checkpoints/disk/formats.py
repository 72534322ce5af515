"""What the contents of a checkpoint's files show: whether one is cut short, and which shards belong to it."""

from __future__ import annotations

import json
import re
import struct
import zipfile
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import BinaryIO

from ...protocol.checkpoints import FileInfo

_LONGEST_HEADER = 100_000_000  # of a safetensors file, by its specification
_ZIP_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".npz", ".keras", ".zip")
_MEMO = rb"(q.|r.{4}|\x94)?"  # in a pickle, this may follow a key
# DeepSpeed's setting is True; or, for a shard without the configuration, the optimizer's state is a list and no dict.
_ELASTIC = re.compile(rb"elastic_checkpoint%b\x88|base_optimizer_state%b\]" % (_MEMO, _MEMO), re.DOTALL)


@lru_cache(maxsize=4096)
def is_whole(place: str, info: FileInfo) -> bool | None:
    """Return whether the file has its end; None if its format does not tell. `info` keeps the cache fresh."""
    if not place.endswith((*_ZIP_ENDINGS, ".safetensors")):
        return None
    with open(place, "rb") as file:
        if file.read(4) == b"PK\x03\x04":  # as torch.save writes
            return zipfile.is_zipfile(file)
        if place.endswith(".safetensors"):
            file.seek(0)
            return _has_all_tensors(file, info.size)
    return None


def _has_all_tensors(file: BinaryIO, size: int) -> bool | None:
    """Check a safetensors file: 8 bytes give the length of a JSON header, which says where each tensor ends."""
    head = file.read(9)
    if head[8:] != b"{":
        return None
    (header_length,) = struct.unpack("<Q", head[:8])
    if header_length > _LONGEST_HEADER:
        return None
    try:
        tensors = json.loads(b"{" + file.read(header_length - 1))
        ends = [tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__"]
        return bool(size >= 8 + header_length + max(ends, default=0))
    except (ValueError, LookupError, TypeError):
        return False


@lru_cache(maxsize=64)
def planned_steps(place: str, info: FileInfo) -> int | None:
    """Return the `max_steps` of a marker in JSON, or 0; None if it is not valid JSON yet."""
    try:
        with open(place, "rb") as file:
            state = json.load(file)
    except ValueError:
        return None
    steps = state.get("max_steps") if isinstance(state, dict) else 0
    return steps if isinstance(steps, int) else 0


@lru_cache(maxsize=64)
def indexed_shards(place: str, info: FileInfo) -> list[str]:
    """Return the files that a `.metadata` of torch.distributed.checkpoint names. The pickle is never loaded."""
    with open(place, "rb") as index:
        return sorted({found.decode() for found in re.findall(rb"__\d+_\d+\.distcp", index.read())})


@lru_cache(maxsize=64)
def is_elastic(place: str, info: FileInfo) -> bool:
    """True if a shard of DeepSpeed's shows that `elastic_checkpoint` was on. The pickle is never loaded."""
    with suppress(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError), zipfile.ZipFile(place) as shard:
        for name in shard.namelist():
            if name.endswith("/data.pkl"):
                with shard.open(name) as pickle:
                    return bool(_ELASTIC.search(pickle.read(_LONGEST_HEADER)))
    return False
