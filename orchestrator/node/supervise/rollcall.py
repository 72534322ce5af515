"""Whether the supervisors restart a failed job in place. Pure, and a part of `Supervisor`.

Rank 0 calls the roll. It decides on a restart once every node has said that nothing of the job is left there, so two
attempts never write at once. Any one node can refuse, and does for good once a controller has dismissed it. So a
controller that has done that to a single node knows that there is no later attempt, and may make its own.
"""

from __future__ import annotations

from dataclasses import replace
from math import inf

from ..protocol.runs import SILENT_AFTER, Roll, Rules, Standing
from .gang import Send

_HELD_FOR = 12.0  # after a controller's last word
_TO_TAKE_UP = 2.0  # a controller that says nothing for so long after a failure is taken to be away
_ENDED = (Standing.HELD, Standing.READY)


def following(rules: Rules, ran: float = 0.0, error: str = "") -> Rules:
    """Those of the next attempt in place."""
    again, left = rules.restarts > 1, None if rules.time_limit is None else max(0.0, rules.time_limit - ran)
    rules = replace(rules, leased=rules.leased and again, keeps_gpus=rules.keeps_gpus and again, time_limit=left)
    counted = max(0, rules.restarts - 1), rules.pauses + 1, rules.in_place + 1
    return replace(rules, restarts=counted[0], pauses=counted[1], in_place=counted[2], last_error=error)


class RollCall:
    def __init__(self, rank: int, nodes: tuple[str, ...], rules: Rules, interval: float) -> None:
        self.is_open = rules.restarts > 0 or rules.copies  # this supervisor must stay
        self.is_agreed = self.succeeded = False
        self.gave_up = ""
        self.due = inf
        self._rank, self._nodes, self._rules, self._interval = rank, nodes, rules, interval
        self._peers = [0] if rank else list(range(1, len(nodes)))
        self._own = self._said = Roll(rules.in_place, Standing.BUSY, False, "")
        self._answers: dict[int, tuple[Roll, float]] = {}
        self._heard: dict[int, float] = {}
        self._held_until = self._called = -inf
        self._ended = self._restart_at = inf
        self._failed = self._is_asked = False

    @property
    def error(self) -> str:
        """The one with which every node has failed, if there is one."""
        errors = {self._own.error, *(roll.error for roll, _ in self._answers.values())}
        return errors.pop() if len(errors) == 1 and self._peers else ""

    def hold(self, now: float) -> None:
        self._held_until = now + _HELD_FOR

    def release(self) -> None:
        """A controller that has taken up a failure also hangs up, to connect afresh."""
        self._held_until = self._held_until if self._failed else -inf

    def fail(self, now: float) -> None:
        self._failed, self._held_until = True, min(self._held_until, now + _TO_TAKE_UP)
        if not self._rules.restarts:
            self.close()

    def end(self, started: bool, error: str, now: float) -> None:
        self._ended, self._own = now, replace(self._own, started=started, error=error)

    def close(self, why: str = "", succeeded: bool = False) -> None:
        if self.is_open:
            self.is_open, self.is_agreed, self.succeeded = False, False, succeeded
            self.gave_up = why if self._rules.restarts else ""
            self._own = replace(self._own, standing=Standing.SUCCEEDED if succeeded else Standing.OUT)

    def leave_for_next(self) -> None:
        self.is_open = self.is_agreed = False
        self._said = self._own

    def hear(self, rank: int, roll: Roll | None, now: float) -> None:
        """Without a roll, any other sign of life."""
        self._heard[rank] = now
        if roll and roll.standing in (Standing.OUT, Standing.SUCCEEDED):
            self.close(succeeded=roll.standing is Standing.SUCCEEDED)
        elif roll:
            self._answers[rank], self._is_asked = (roll, now), rank == 0

    def review(self, finished: set[int], now: float) -> list[Send]:
        self.due = inf
        if self.is_open and now >= self._ended:
            self._own = replace(self._own, standing=Standing.HELD if now < self._held_until else Standing.READY)
            self._wait_for_peers(now)
        if self.is_open and self._rank == 0 and self._failed and now >= self._ended:
            self._decide(now)
        ranks = self._peers if self._own != self._said or self._is_asked else []
        self._said, self._is_asked = self._own, False
        if self.is_open and self._rank == 0 and (called := self._peers if self._failed else finished - {0}):
            if now >= self._called + self._interval:
                self._called, ranks = now, ranks or sorted(called)
            self.due = min(self.due, self._called + self._interval)
        return [Send(rank, self._own) for rank in ranks]

    def _wait_for_peers(self, now: float) -> None:
        since = {rank: max(self._ended, self._heard.get(rank, -inf)) for rank in self._peers}
        self.due = min(since.values(), default=inf) + self._rules.patience
        if now >= self.due:
            self.close(f"{self._nodes[min(since, key=since.__getitem__)]} is not heard" * self._failed)
            self.due = inf
        elif now < self._held_until:
            self.due = min(self.due, self._held_until)

    def _decide(self, now: float) -> None:
        rolls = [self._own, *(roll for roll, _ in self._answers.values())]
        if len(rolls) < len(self._nodes) or not all(roll.standing in _ENDED for roll in rolls):
            return
        self._restart_at = min(self._restart_at, now + self._rules.pause)
        if now < self._restart_at:
            self.due = min(self.due, self._restart_at)
        elif any(roll.standing is Standing.HELD for roll in rolls):
            pass
        elif not (self._rules.in_place or any(roll.started for roll in rolls)):  # a launch that was refused
            self.close()
        elif self.error and self.error == self._rules.last_error:
            self.close("every node has failed twice with the same error")
        else:
            self.is_agreed = all(now - heard < SILENT_AFTER for _, heard in self._answers.values())
