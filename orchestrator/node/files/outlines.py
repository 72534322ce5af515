"""The **outline** of a snapshot: the little of its listing that an idle sync and a `clean` need.

A long listing takes up to seconds to read. Its outline is kept in a file that has the listing's digest as its name.
"""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Collection, List

from ..protocol.files import Entry
from ..protocol.snapshots import Snapshot
from ..supervise import store
from . import packs
from .removal import remove_all
from .trees import FILE, LINK


@dataclass(frozen=True)
class Outline:
    contents: List[str]  # noqa: UP006  # the digests that the snapshot needs stored
    links: List[Entry]  # noqa: UP006
    has_data: bool  # large files, of which only the digest is kept
    is_screened: bool


class Outlines:
    """The outlines in one folder, which may be deleted at any time."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def get(self, listing: str) -> Outline | None:
        return store.read(os.path.join(self._folder, listing), Outline)

    def put(self, listing: str, snapshot: Snapshot) -> Outline:
        """Make the snapshot's outline, and keep it."""
        unstored = [item.entry for item in snapshot.items if not item.stored]
        outline = Outline(
            contents=list(packs.stored(snapshot)),
            links=[entry for entry in unstored if entry.kind == LINK],
            has_data=any(entry.kind == FILE for entry in unstored),
            is_screened=snapshot.is_screened,
        )
        with suppress(OSError):  # it only saves time
            os.makedirs(self._folder, 0o700, exist_ok=True)
            store.write(os.path.join(self._folder, listing), outline)
        return outline

    def keep_only(self, listings: Collection[str]) -> None:
        with suppress(OSError):
            remove_all([f"{self._folder}/{name}" for name in store.names(self._folder) if name not in listings])
