"""What rank 0's copier does for all: it seals the newest whole checkpoint, has it copied, and plans a resumption."""

from __future__ import annotations

import threading
import time
from queue import SimpleQueue
from typing import Any, Callable, Sequence, TypeVar

from .. import peers
from ..protocol import Refusal
from ..protocol.checkpoints import AskCopier, Errand, Holding, Resumption, Seal, Series
from ..threads import in_background
from . import choice, disk

T = TypeVar("T")
_LOOK_EVERY, _LOOK_A_DISK, _SLOWEST_LOOK, _AFTER_TROUBLE = 0.5, 0.05, 60.0, 3.0
_WATCHED = 3  # of the newest checkpoints


class Leader:
    def __init__(
        self, series: Series, disks: Sequence[int], nodes: Sequence[str], ask: Callable[[int, AskCopier, Any], Any]
    ) -> None:
        self.is_running = threading.Event()  # the job; files that are being fetched would pass for its own
        self._series, self._disks, self._nodes, self._ask = series, disks, nodes, ask
        self._turn = threading.Lock()
        self._safe: Seal | None = None
        self._planned: tuple[int, list[Resumption]] = (0, [])

    def run(self, on_trouble: Callable[[str], None]) -> None:
        while self.is_running.wait():
            with self._turn:
                try:
                    pause, trouble = self._secure_newest() if self.is_running.is_set() else (0.0, "")
                except Exception as error:
                    pause, trouble = _AFTER_TROUBLE, in_words(error)
            on_trouble(trouble)
            time.sleep(pause)

    def resumption(self, attempt: int, rank: int) -> Resumption:
        """Decided once, so that every node gets the same checkpoint."""
        with self._turn:
            if self._planned[0] != attempt:
                self.is_running.clear()
                self._planned = attempt, self._plan()
            return self._planned[1][rank]

    def _secure_newest(self) -> tuple[float, str]:
        """Returns how long to pause, and what is wrong."""
        began, holdings = time.monotonic(), self._each(AskCopier(look=_WATCHED), Holding)
        found = choice.choose(self._series, holdings)
        pause = max(_LOOK_EVERY, _LOOK_A_DISK * len(self._disks), 10 * (time.monotonic() - began))
        if found.seal and found.seal != self._safe:
            self._each(AskCopier(keep=found.seal), type(None))
            self._each(AskCopier(settle=found.seal), type(None))
            self._safe = found.seal
        passed = list(found.passed.items())[_WATCHED - 1 :]  # the newest may just be unfinished
        return min(pause, _SLOWEST_LOOK), "".join(f"{name}: {flaw}" for name, flaw in passed[:1])

    def _plan(self) -> list[Resumption]:
        holdings = self._each(AskCopier(look=disk.NEWEST), Holding)
        found = choice.choose(self._series, holdings)
        if not found.seal and (found.lost or (self._series.layout and len(found.passed) > 1)):
            name = found.lost or next(iter(found.passed))
            raise Refusal(f"there is no whole checkpoint; {name}: {found.passed[name]}")
        seal = found.seal and choice.resumed(found.seal, is_new_run=False)
        errands = choice.errands(self._series, seal, holdings) if seal else {}
        plans = []
        latest: dict[Errand, int] = {}  # the nodes that lack a file form a chain
        for rank in range(len(self._nodes)):
            own = errands.get(rank, [])
            plans.append(Resumption(seal, own, {each.path: latest[each] for each in own if each in latest}))
            latest.update(dict.fromkeys(own, rank))
        return plans

    def _each(self, request: AskCopier, kind: type[T]) -> dict[int, T]:
        answers: SimpleQueue[tuple[int, Any]] = SimpleQueue()

        def ask(rank: int) -> None:
            try:
                answers.put((rank, self._ask(rank, request, kind)))
            except Exception as error:
                answers.put((rank, Refusal(f"{self._nodes[rank]}: {in_words(error)}")))

        for rank in self._disks:
            in_background(ask, rank)
        found = dict(answers.get() for _ in self._disks)
        for answer in found.values():
            if isinstance(answer, Refusal):
                raise answer
        return dict(sorted(found.items()))


def in_words(error: Exception) -> str:
    return (str(error) if isinstance(error, (Refusal, peers.Broken, OSError)) else repr(error))[:300]
