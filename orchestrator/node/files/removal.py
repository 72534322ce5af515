"""Deletes many files."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Callable, TypeVar

from ..threads import Worker

T = TypeVar("T")
R = TypeVar("R")
_MOST_THREADS = 16


def remove_all(places: list[str]) -> int:
    """Delete these files, and return their bytes. One that has gone already is passed over."""
    return sum(remove_each(_remove_file, places, for_a_thread=100))


def remove_each(remove: Callable[[T], R], items: list[T], for_a_thread: int) -> list[R]:
    """Call `remove` for each item, with a thread for every so many, and return the results in any order.

    Several go at once, since each can wait a millisecond for NFS, or for a disk that discards the blocks that it frees.
    """

    def remove_some(some: list[T]) -> list[R]:
        return [remove(item) for item in some]

    if len(items) < for_a_thread:
        return remove_some(items)
    count = min(_MOST_THREADS, 1 + len(items) // for_a_thread)
    workers = [Worker() for _ in range(count)]
    for number, worker in enumerate(workers):
        worker.give(remove_some, items[number::count])
    return [result for worker in workers for result in worker.next_result()]


def _remove_file(place: str) -> int:
    with suppress(FileNotFoundError):
        size = os.lstat(place).st_size
        os.unlink(place)
        return size
    return 0
