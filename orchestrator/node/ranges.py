"""Lists of names, addresses or ports in a few words, so that what a node is sent does not grow with the cluster."""

from __future__ import annotations

import re
from typing import Iterable, Tuple

Ranges = Tuple[Tuple[str, int, int], ...]  # the first text, by how much its last number rises, and how many there are
_LAST_NUMBER = re.compile(r"[0-9]{1,9}(?=[^0-9]*$)")


def _after(first: str, steps: int) -> str:
    return _LAST_NUMBER.sub(lambda found: str(int(found[0]) + steps).zfill(len(found[0])), first, count=1)


def pack(items: Iterable[object]) -> Ranges:
    ranges: list[tuple[str, int, int]] = []
    for text in map(str, items):
        first, step, count = ranges[-1] if ranges else ("", 0, 0)
        steps = [step] if count > 1 else [0, 1] * count
        if fitting := [step for step in steps if _after(first, step * count) == text]:
            ranges[-1] = first, fitting[0], count + 1
        else:
            ranges.append((text, 0, 1))
    return tuple(ranges)


def unpack(ranges: Ranges) -> tuple[str, ...]:
    return tuple(_after(first, step * at) if step else first for first, step, count in ranges for at in range(count))
