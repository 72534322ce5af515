"""The measuring loop of one rank. Every decision rests on the slowest rank's time, so all ranks decide alike."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, Protocol

_SECONDS_A_SIZE = 1.0


class Group(Protocol):
    def allocate(self, nbytes: int) -> None: ...

    def check(self) -> int:
        """Run the collective once on known values, and count the wrong ones on this rank."""

    def run(self, times: int) -> None:
        """Returns when the device has finished."""

    def combine(self, value: float) -> list[float]:
        """Every rank's value. No rank returns before all have called."""


def measure(group: Group, request: dict[str, Any]) -> Iterator[tuple[int, float, int]]:
    """Bytes, seconds for one collective, and wrong values."""
    return _peak(group, request) if request["peak"] else _sweep(group, request)


def _sweep(group: Group, request: dict[str, Any]) -> Iterator[tuple[int, float, int]]:
    seconds_a_byte = 0.0
    for nbytes in request["sizes"]:
        group.allocate(nbytes)
        wrong = _wrong(group)
        expected = seconds_a_byte * nbytes or _timed(group, 1)
        warmup = request["warmup"]
        group.run(min(5, int(_SECONDS_A_SIZE / 4 / expected)) if warmup is None else warmup)
        seconds = _timed(group, request["iters"] or max(2, min(20, int(_SECONDS_A_SIZE / expected))))
        yield nbytes, seconds, wrong
        if request["enough"] and seconds >= request["enough"]:
            return
        seconds_a_byte = seconds / nbytes


def _peak(group: Group, request: dict[str, Any]) -> Iterator[tuple[int, float, int]]:
    """One row, at the first size that takes long enough. Noise only ever slows, so the best of three counts."""
    enough = request["enough"]
    for nbytes in request["sizes"]:
        group.allocate(nbytes)
        last = nbytes == request["sizes"][-1]
        if _timed(group, 1) < enough and not last:
            continue
        wrong = _wrong(group)
        group.run(request["warmup"] or 0)
        seconds = _timed(group, 1)
        iters = request["iters"] or max(1, min(20, int(enough / seconds)))
        first = seconds if iters == 1 else _timed(group, iters)
        seconds = min(first, _timed(group, iters), _timed(group, iters))
        if last or wrong or seconds >= enough / 2:
            yield nbytes, seconds, wrong
            return


def _wrong(group: Group) -> int:
    return int(sum(group.combine(group.check())))


def _timed(group: Group, iters: int) -> float:
    group.combine(0)
    began = time.perf_counter()
    group.run(iters)
    return max(group.combine((time.perf_counter() - began) / iters))
