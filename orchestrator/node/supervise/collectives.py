"""The driver's part in watching the ranks: their news rides on the beats, to rank 0."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from .. import clock
from ..protocol.commands import StackDump
from ..protocol.ranks import RankNews, Stall, Straggler
from ..protocol.runs import STALL_AFTER, Beat, Spec
from ..threads import in_background
from .ranks.local import LocalRanks
from .ranks.overview import Overview


class CollectiveWatch:
    def __init__(self, spec: Spec, stacks: Callable[[], list[StackDump]]) -> None:
        self._local, self._stacks = LocalRanks(), stacks
        self._overview = Overview(spec.nodes) if spec.rank == 0 else None
        self._unplaced: int | None = None

    def hear_rank(self, news: RankNews) -> None:
        self._local.hear(news, clock.now())

    def attach(self, to: int, beat: Beat) -> Beat:
        if self._overview:
            return replace(beat, unplaced=self._unplaced)
        return replace(beat, ranks=self._local.outgoing(clock.now())) if to == 0 else beat

    def hear_node(self, node: int, beat: Beat, now: float) -> None:
        if not self._overview:
            self._place(beat.unplaced if node == 0 else self._unplaced)
            return
        if beat.echo is not None:
            self._overview.time(node, beat.echo, beat.clock, now)
        for news in beat.ranks:
            self._overview.hear(node, news, now)

    def review(self) -> tuple[Stall | None, Straggler | None]:
        overview, now = self._overview, clock.now()
        if not overview:
            return None, None
        for news in self._local.outgoing(now):
            overview.hear(0, news, now)
        overview.review(now)
        stall = overview.stall
        self._place(stall.rank if stall and not stall.line and stall.seconds >= STALL_AFTER - 9 else None)
        return stall, overview.straggler

    def _place(self, rank: int | None) -> None:
        """A rank whose hook is mute may still give its stack. It is asked once in a stall."""
        if rank is not None and rank != self._unplaced and rank in self._local:
            in_background(self._read_stack, rank)
        self._unplaced = rank

    def _read_stack(self, rank: int) -> None:
        self._local.place(rank, "".join(dump.text for dump in self._stacks() if dump.rank == rank))
