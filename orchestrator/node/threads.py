"""Threads that never keep the process alive, since their work may hang on a disk or a network."""

from __future__ import annotations

import threading
import weakref
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Callable, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MOST_THREADS = 16


def in_background(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    """Start `work` in a daemon thread."""
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


class Worker:
    """A thread that does the work that it is given, in order. It ends when the worker is no longer referred to."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Any] = SimpleQueue()
        weakref.finalize(self, self._jobs.put, None)
        in_background(_do_jobs, self._jobs, self._outcomes)

    def give(self, work: Callable[..., object], *arguments: Any) -> None:
        self._jobs.put(partial(work, *arguments))

    def next_result(self) -> Any:
        """Wait for the oldest work whose result has not been taken, and return that or raise its error."""
        outcome = self._outcomes.get()
        if isinstance(outcome, Exception):
            try:
                raise outcome
            finally:
                del outcome  # its traceback has this frame, and that circle would keep the worker and its caller alive
        return outcome


def _do_jobs(jobs: SimpleQueue[Callable[[], object] | None], outcomes: SimpleQueue[Any]) -> None:
    while job := jobs.get():
        try:
            outcomes.put(job())
        except Exception as error:
            outcomes.put(error)


def spread(work: Callable[[T], R], items: list[T], for_a_thread: int) -> list[R]:
    """Call `work` for each item, with a thread for every so many, and return the results in any order.

    It is for deleting: each file can wait a millisecond for NFS, or for a disk that discards the blocks that it frees.
    """

    def do_some(some: list[T]) -> list[R]:
        return [work(item) for item in some]

    if len(items) < for_a_thread:
        return do_some(items)
    count = min(_MOST_THREADS, 1 + len(items) // for_a_thread)
    workers = [Worker() for _ in range(count)]
    for number, worker in enumerate(workers):
        worker.give(do_some, items[number::count])
    return [result for worker in workers for result in worker.next_result()]


def within(seconds: float, work: Callable[[], T]) -> T:
    """Return the result of `work`, which uses a disk, or raise TimeoutError. A thread that hangs is left behind."""
    outcome: SimpleQueue[T | Exception] = SimpleQueue()

    def attempt() -> None:
        try:
            outcome.put(work())
        except Exception as error:
            outcome.put(error)

    in_background(attempt)
    try:
        result = outcome.get(timeout=seconds)
    except Empty:
        raise TimeoutError(f"its disk does not answer within {seconds:g} s") from None
    if isinstance(result, Exception):
        raise result
    return result
