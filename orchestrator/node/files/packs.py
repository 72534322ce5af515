"""Reads small files out of packs. A **pack** is one stored content that holds many files, end to end.

A snapshot of many files keeps the small ones in packs, since making, sending and deleting a file costs far more than
its few bytes do. `transfer/storing.py` makes them.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Container, NamedTuple

from ..protocol.snapshots import Snapshot


class InPack(NamedTuple):
    """The place of a file's content: its pack, and its bytes there."""

    pack: str  # its digest
    offset: int
    size: int

    def read(self, store: str) -> bytes:
        """Return the content, from the pack in the folder `store`. The caller checks it against its digest."""
        return _whole(f"{store}/{self.pack}")[self.offset : self.offset + self.size]


@lru_cache(maxsize=1)  # files are asked for in the order in which they were packed
def _whole(place: str) -> bytes:
    with open(place, "rb") as file:
        return file.read()


def locate(snapshot: Snapshot, only: Container[str] | None = None) -> dict[str, InPack]:
    """Return where each of the snapshot's packed contents lies, by its digest; with `only`, just for those digests."""
    located = {}
    for pack in snapshot.packs:
        offset = 0
        for item in snapshot.items[pack.start : pack.stop]:
            if only is None or item.digest in only:
                located[item.digest] = InPack(pack.digest, offset, item.entry.size)
            offset += item.entry.size
    return located


def stored(snapshot: Snapshot) -> dict[str, str | None]:
    """Return the digest of each content that the snapshot needs stored, with a path that has it; None for a pack."""
    needed: dict[str, str | None] = {pack.digest: None for pack in snapshot.packs}
    first_packed = snapshot.packs[0].start if snapshot.packs else len(snapshot.items)
    for item in snapshot.items[:first_packed]:
        if item.stored:
            needed[item.digest] = item.entry.path
    return needed
