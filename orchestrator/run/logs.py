"""A run's mirrored logs, merged in time order and filtered, in memory that does not grow with them."""

from __future__ import annotations

import heapq
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from orchestrator.run.lines import Block, Line, NodeReader
from orchestrator.run.records import Attempt, Run
from orchestrator.text import decode, printable


@dataclass(frozen=True)
class Selection:
    nodes: Collection[str] | None = None
    attempt: int | None = None
    since: float | None = None
    grep: re.Pattern[str] | None = None
    tail: int | None = None


class LogReader:
    """Each `read` goes on where the last one ended."""

    def __init__(self, run: Run, selection: Selection | None = None, *, bars: bool = False) -> None:
        self._run = run
        self._wanted = selection or Selection()
        self._bars = bars and not self._wanted.grep
        self._tail = self._wanted.tail
        self._number = 0
        self._readers: list[NodeReader] = []

    def skip_earlier_attempts(self, first: int) -> None:
        self._number = first - 1

    def read(self, *, to_the_end: bool = True) -> Iterator[Block]:
        """`to_the_end` also gives lines that have no newline yet, so a follower passes it only at the end."""
        later = [
            a for a in self._run.attempts() if a.number > self._number and self._wanted.attempt in (None, a.number)
        ]
        if self._tail is not None and later:
            yield from self._last_lines(later, self._tail, to_the_end)
            self._tail = None
            return
        for attempt in later:
            yield from self._merge(self._readers, True)
            self._number, self._readers = attempt.number, self._open(attempt)
        yield from self._merge(self._readers, to_the_end, self._bars)

    def _open(self, attempt: Attempt) -> list[NodeReader]:
        readers = [
            NodeReader(attempt.log(name), name, attempt.number, state.get("offset", 0.0))
            for name, state in attempt.states().items()
            if self._wanted.nodes is None or name in self._wanted.nodes
        ]
        if self._wanted.since is not None:
            for reader in readers:
                reader.seek(reader.position_at(self._wanted.since))
        return readers

    def _merge(self, readers: list[NodeReader], to_the_end: bool, bars: bool = False) -> Iterator[Block]:
        sources = [reader.read(to_the_end=to_the_end, bars=bars) for reader in readers]
        return self._filter(heapq.merge(*sources, key=lambda block: block.time))

    def _filter(self, blocks: Iterable[Block]) -> Iterator[Block]:
        since, grep = self._wanted.since, self._wanted.grep
        for block in blocks:
            if since is not None and block.time < since:
                continue
            if not grep:
                yield block
            elif kept := [line for line in _split(block) if grep.search(printable(decode(line[:-1])))]:
                yield block._replace(data=b"".join(kept))

    def _last_lines(self, attempts: list[Attempt], wanted: int, to_the_end: bool) -> list[Block]:
        found: list[Block] = []
        for attempt in reversed(attempts):
            newest, readers, missing = attempt is attempts[-1], self._open(attempt), wanted - len(found)
            close = to_the_end or not newest
            for reader in readers:
                self._seek_back(reader, missing, close)
            last: deque[Block] = deque(maxlen=missing)
            for block in self._merge(readers, close):
                last.extend(block._replace(data=line) for line in _split(block, missing))
            found[:0] = last
            if newest:
                self._number, self._readers = attempt.number, readers
            if len(found) >= wanted:
                break
        return found

    def _seek_back(self, reader: NodeReader, wanted: int, to_the_end: bool) -> None:
        """Leave the reader where at least `wanted` lines follow, if there are so many."""
        first, end, back = reader.position, len(reader), 2
        while end - back > first:
            reader.seek(end - back)
            if sum(block.data.count(b"\n") for block in self._merge([reader], to_the_end)) >= wanted:
                break
            back *= 4
        reader.seek(max(first, end - back))


def _split(block: Block, last: int | None = None) -> list[bytes]:
    """The block's lines with their newlines; only the `last` ones, if that is given."""
    parts = block.data.split(b"\n")[:-1] if last is None else block.data.rsplit(b"\n", last + 1)[-last - 1 : -1]
    return [part + b"\n" for part in parts]


def lines(run: Run, selection: Selection | None = None) -> Iterator[Line]:
    """What the mirror holds now; `contact.pull_logs` brings it up to date."""
    for block in LogReader(run, selection).read():
        yield from block.lines()
