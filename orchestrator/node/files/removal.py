"""Deletes many files."""

from __future__ import annotations

import os
from contextlib import suppress

from ..threads import spread


def remove_all(places: list[str]) -> int:
    """Delete these files, and return their bytes. One that has gone already is passed over."""
    return sum(spread(_remove_file, places, for_a_thread=100))


def _remove_file(place: str) -> int:
    with suppress(FileNotFoundError):
        size = os.lstat(place).st_size
        os.unlink(place)
        return size
    return 0
