"""A run's mirrored logs, merged in time order and filtered, in memory that does not grow with them."""

from __future__ import annotations

import heapq
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from orchestrator.errors import InputError
from orchestrator.inventory.mistakes import choose_from, quoted
from orchestrator.inventory.select import groups_of, select_names
from orchestrator.node.protocol.roles import machine_of
from orchestrator.node.protocol.runs import Report
from orchestrator.run.observe import ranks
from orchestrator.run.observe.grep import Grep
from orchestrator.run.observe.lines import Block, Line, NodeReader
from orchestrator.run.records.runs import Attempt, Run

_LONGEST_QUOTED = 1 << 16


@dataclass(frozen=True)
class Selection:
    """Which lines are wanted. None means no limit of that kind."""

    nodes: Collection[str] | None = None
    attempt: int | None = None
    since: float | None = None
    grep: re.Pattern[str] | None = None
    tail: int | None = None
    rank: int | None = None


class LogReader:
    """Reads the logs of all of a run's nodes and attempts in time order. Each `read` goes on where the last ended."""

    def __init__(self, run: Run, selection: Selection | None = None, *, bars: bool = False) -> None:
        self._run = run
        self._wanted = selection or Selection()
        self._bars = bars and not self._wanted.grep
        self._grep = Grep(self._wanted.grep) if self._wanted.grep else None
        self._tail = self._wanted.tail
        self._number = 0  # of the attempt that is being read
        self._readers: list[NodeReader] = []  # of that attempt's nodes

    def skip_earlier_attempts(self, first: int) -> None:
        self._number = first - 1

    def read(self, *, to_the_end: bool = True) -> Iterator[Block]:
        """Yield what is new. `to_the_end` adds lines that have no newline yet, so a follower passes it only last."""
        unread = [attempt for attempt in self._run.attempts() if attempt.number > self._number]
        later = [attempt for attempt in unread if self._wanted.attempt in (None, attempt.number)]
        if self._tail is not None and later:
            yield from self._last_lines(later, self._tail, to_the_end)
            self._tail = None
            return
        for attempt in later:
            yield from self._merge(self._readers, to_the_end=True)
            self._number = attempt.number
            self._readers = self._open(attempt)
        yield from self._merge(self._readers, to_the_end, self._bars)

    def _open(self, attempt: Attempt) -> list[NodeReader]:
        readers = [
            self._reader(attempt, name, state)
            for name, state in attempt.states().items()
            if self._wanted.nodes is None or name in self._wanted.nodes
        ]
        if self._wanted.since is not None:
            for reader in readers:
                reader.seek(reader.position_at(self._wanted.since))
        return readers

    def _reader(self, attempt: Attempt, name: str, state: Report) -> NodeReader:
        reader = NodeReader(attempt.log(name), name, attempt.number, state.offset or 0.0, len(state.ranks))
        if self._grep and self._grep.is_quick:
            reader.search = self._grep
        if self._wanted.rank is not None:
            reader.sift = ranks.sieve(attempt, name, self._wanted.rank)
        return reader

    def _merge(self, readers: list[NodeReader], to_the_end: bool, bars: bool = False) -> Iterator[Block]:
        sources = [reader.read(to_the_end=to_the_end, bars=bars) for reader in readers]
        return self._filter(heapq.merge(*sources, key=lambda block: block.time))

    def _filter(self, blocks: Iterable[Block]) -> Iterator[Block]:
        since = self._wanted.since
        for block in blocks:
            if not block.data or (since is not None and block.time < since):
                continue
            if not self._grep:
                yield block
            elif kept := self._grep.matching(block.data):
                yield block._replace(data=kept)

    def _last_lines(self, attempts: list[Attempt], wanted: int, to_the_end: bool) -> Iterator[Block]:
        """Yield the last `wanted` lines. It counts first and then reads again, so that it need keep none."""
        sources: list[Iterator[Block]] = []
        for attempt in reversed(attempts):
            readers = self._open(attempt)
            close = to_the_end or attempt is not attempts[-1]
            wanted -= sum(self._seek_back(reader, wanted, close) for reader in readers)
            if not sources:
                self._number = attempt.number
                self._readers = readers
            sources.insert(0, self._merge(readers, close))
            if wanted <= 0:
                break
        surplus = max(0, -wanted)
        for block in chain(*sources):
            *skipped, rest = block.data.split(b"\n", surplus)
            surplus -= len(skipped)
            if rest:
                yield block._replace(data=rest)

    def _seek_back(self, reader: NodeReader, wanted: int, to_the_end: bool) -> int:
        """Leave the reader where at least `wanted` lines follow, if there are so many. Returns how many do."""
        first = reader.position
        end = len(reader)
        back = 2
        while True:
            start = max(first, end - back)
            reader.seek(start)
            found = sum(block.data.count(b"\n") for block in self._merge([reader], to_the_end))
            if found >= wanted or start == first:
                reader.seek(start)
                return found
            back *= 4


def lines(run: Run, selection: Selection | None = None) -> Iterator[Line]:
    """Yield the lines that are here now, with very long ones cut short. `Contact.pull_logs` fetches the rest."""
    for block in LogReader(run, selection).read():
        yield from block.lines(_LONGEST_QUOTED)


def pattern_of(grep: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    """Compile the value of `--grep`. Raises InputError if it is no regular expression."""
    try:
        return None if grep is None else re.compile(grep)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"--grep: {error}", "It is a Python regular expression; put \\ before ( [ and *.") from None


def node_names(run: Run, wanted: str | None = None, *, role: str | None = None, following: bool = False) -> list[str]:
    """Return the nodes of all attempts, or those that `--node` and `--role` choose. `following` adds the spares."""
    names = list(dict.fromkeys(name for attempt in run.attempts() for name in attempt.names))
    if following and (wanted or role is not None):
        names += [name for name in (*run.members, *run.spares) if name not in names]
    if wanted:
        machines = list(dict.fromkeys(map(machine_of, names)))
        chosen = select_names(machines, wanted, groups_of(run.cluster.nodes), flag="--node")
        names = [name for name in names if machine_of(name) in chosen]
    if role is None:
        return names
    known = run.cluster.job.role_names
    if role not in known:
        raise InputError(f"--role: run {run.id} has no role {quoted(role)}", choose_from(role, known))
    return [name for name in names if run.role_of(name) == role]
