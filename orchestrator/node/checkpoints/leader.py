"""What rank 0's copier does for all: it seals the newest whole checkpoint, has it copied, and plans a resumption."""

from __future__ import annotations

import threading
import time
from queue import SimpleQueue
from typing import Any, Callable, Sequence, TypeVar

from .. import peers
from ..protocol import Refusal
from ..protocol.checkpoints import AskCopier, Errand, Holding, Resumption, Seal, Series, Start
from ..threads import in_background
from . import choice, disk

T = TypeVar("T")
_LOOK_EVERY, _LOOK_A_DISK, _SLOWEST_LOOK, _AFTER_TROUBLE = 0.5, 0.05, 60.0, 3.0
_WATCHED = 3  # of the newest checkpoints


class Leader:
    def __init__(self, series: Series, ask: Callable[[int, AskCopier, Any], Any], keeps_copies: bool) -> None:
        self.is_running = threading.Event()  # the job; files that are being fetched would pass for its own
        self._series = series
        self._ask = ask
        self._keeps_copies = keeps_copies
        self._nodes: Sequence[str] = ()
        self._disks: Sequence[int] = ()
        self._turn = threading.Lock()
        self._safe: Seal | None = None
        self._planned: tuple[int, list[Resumption] | Exception] = (0, [])

    def watch(self, nodes: Sequence[str], disks: Sequence[int]) -> None:
        """Begin to keep the checkpoints of a job that has started safe."""
        self._nodes, self._disks, self._safe = nodes, disks, None
        self.is_running.set()

    def run(self, on_trouble: Callable[[str], None]) -> None:
        while self.is_running.wait():
            with self._turn:
                try:
                    pause, trouble = self._secure_newest() if self.is_running.is_set() else (0.0, "")
                except Exception as error:
                    pause, trouble = _AFTER_TROUBLE, in_words(error)
            on_trouble(trouble)
            time.sleep(pause)

    def resumption(self, attempt: int, nodes: Sequence[str], rank: int) -> Resumption:
        """Return what one node is to fetch. It is decided once, so that every node gets the same checkpoint."""
        with self._turn:
            if self._planned[0] != attempt:
                self._nodes = nodes
                try:
                    self._planned = attempt, self._plan()
                except Refusal as refusal:
                    self._planned = attempt, refusal
            plans = self._planned[1]
        if isinstance(plans, Exception):
            raise plans
        return plans[rank]

    def _secure_newest(self) -> tuple[float, str]:
        """Returns how long to pause, and what is wrong."""
        began, holdings = time.monotonic(), self._each(self._disks, AskCopier(look=_WATCHED), Holding)
        found = choice.choose(self._series, holdings)
        pause = max(_LOOK_EVERY, _LOOK_A_DISK * len(self._disks), 10 * (time.monotonic() - began))
        if found.seal and found.seal != self._safe:
            self._each(self._disks, AskCopier(keep=found.seal), type(None))
            self._each(self._disks, AskCopier(settle=found.seal), type(None))
            self._safe = found.seal
        passed = list(found.passed.items())[_WATCHED - 1 :]  # the newest may just be unfinished
        return min(pause, _SLOWEST_LOOK), "".join(f"{name}: {flaw}" for name, flaw in passed[:1])

    def _plan(self) -> list[Resumption]:
        holdings = self._each(range(len(self._nodes)), AskCopier(look=disk.NEWEST), Holding)
        found = choice.choose(self._series, holdings)
        if not found.seal and (found.lost or (self._series.layout and len(found.passed) > 1)):
            name = found.lost or next(iter(found.passed))
            raise Refusal(f"there is no whole checkpoint; {name}: {found.passed[name]}")
        seal = found.seal and choice.resumed(found.seal, is_new_run=False)
        errands = choice.errands(self._series, seal, holdings) if seal else {}
        if any(errands.values()) and not self._series.folder:
            raise Refusal(f"{self._series.seen_as} is not whole on every node, and only the container can reach it")
        start = self._claim_disks(holdings) if self._keeps_copies else None
        if start:  # nodes that share a disk fetch nothing twice
            errands = {rank: own for rank, own in errands.items() if rank in start.disks}
        notes = [f"{name} is passed over: {flaw}" for name, flaw in list(found.passed.items())[:3]]
        if seal and (takers := [self._nodes[rank] for rank, own in errands.items() if own]):
            holders = sorted({self._nodes[each.holder] for own in errands.values() for each in own})
            notes.append(f"Copying {seal.name} from {', '.join(holders)} to {', '.join(takers)}")
        if seal:
            notes.append(f"Resuming from {self._series.seen_as}/{seal.name}")
        plans = []
        latest: dict[Errand, int] = {}  # the nodes that lack a file form a chain
        for rank in range(len(self._nodes)):
            own = errands.get(rank, [])
            follows = {each.path: latest[each] for each in own if each in latest}
            plans.append(Resumption(seal, own, follows, start, notes if rank == 0 else []))
            latest.update(dict.fromkeys(own, rank))
        return plans

    def _claim_disks(self, holdings: dict[int, Holding]) -> Start:
        """Find out which ranks answer for a disk: the first to claim each, and rank 0 for its own."""
        now = max([time.time(), *(each.start.time + 1 for each in holdings.values() if each.start)])
        is_first = self._each([0], AskCopier(claim=now), bool)
        is_first.update(self._each(range(1, len(self._nodes)), AskCopier(claim=now), bool))
        return Start(time=now, rank=0, disks=tuple(rank for rank in is_first if is_first[rank]))

    def _each(self, ranks: Sequence[int], request: AskCopier, kind: type[T]) -> dict[int, T]:
        answers: SimpleQueue[tuple[int, Any]] = SimpleQueue()

        def ask(rank: int) -> None:
            try:
                answers.put((rank, self._ask(rank, request, kind)))
            except Exception as error:
                answers.put((rank, Refusal(f"{self._nodes[rank]}: {in_words(error)}")))

        for rank in ranks:
            in_background(ask, rank)
        found = dict(answers.get() for _ in ranks)
        for answer in found.values():
            if isinstance(answer, Refusal):
                raise answer
        return dict(sorted(found.items()))


def in_words(error: Exception) -> str:
    return (str(error) if isinstance(error, (Refusal, peers.Broken, OSError)) else repr(error))[:300]
