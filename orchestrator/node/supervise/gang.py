"""What one supervisor knows of the others. Pure: it is given the time, and returns the beats to send.

A hub beats to every higher rank, and each answers. Rank 0 is a hub to the end. So is the lowest unfinished rank, the
leader, so that losing a finished rank 0 costs nothing; and so is a rank that hears no lower one, so that the rest still
act as one.

`proved` is the last moment at which every unfinished node is known to have been alive and not stopping. It rests on
echoes of this node's own clock, so a beat that was delayed, or lay in a buffer during a freeze, proves nothing new.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from ..protocol.runs import SILENT_AFTER, Beat, Cause, Roll, Rules

# Whoever is first to give a node up has waited SILENT_AFTER. By then every other has had time to say whom it misses.
LATE_AFTER = 3.5
_TAKE_OVER_STEP = 1.5
_LINGER = 3 * SILENT_AFTER


@dataclass
class Send:
    rank: int
    beat: Beat | Roll


class Gang:
    def __init__(self, rank: int, size: int, rules: Rules) -> None:
        self.rank, self._size, self._rules = rank, size, rules
        self.interval = max(0.1, min(1.5, rules.silence_limit / 8, (rules.hang_timeout or inf) / 5))
        self.cause: Cause | None = None
        self.done: set[int] = set()
        self.ready: set[int] = set()  # see `Beat.ready`
        self.proved = -inf
        self.heard: dict[int, float] = {}
        self._begun = self._last_output = inf
        self._leader = 0
        self._awaited: dict[int, float] = {}  # for each rank that should be heard, since when it has not been
        self._clocks: dict[int, float] = {}
        self._alive: dict[int, float] = {}
        self._told: set[int] = set()  # ranks that know how this one ended
        self._relayed: dict[int, float] = {}  # whom the hub does not hear
        self._activity, self._wrote = 0, False

    def begin(self, now: float) -> None:
        self._begun = self._last_output = now
        self._await_leader(now)

    def output(self, now: float) -> None:
        self._wrote, self._last_output = True, now

    def vouch(self, proof: float | None, done: tuple[int, ...], now: float) -> None:
        """Takes a controller's word, or a hub's."""
        if not self.done.issuperset(done):
            self.done.update(done)
            self._await_leader(now)
        if proof is not None and proof > self.proved:
            self.proved = proof

    def finish(self, now: float) -> list[Send]:
        self.vouch(None, (self.rank,), now)
        return self._announce(now)

    def get_ready(self, now: float) -> list[Send]:
        self.ready.add(self.rank)
        return self._announce(now)

    def stop(self, cause: Cause, now: float) -> list[Send]:
        self.cause = cause
        self._told.clear()
        return self._announce(now)

    def forgive(self, seconds: float, now: float) -> None:
        """This process stood still, which is no fault of the others."""
        self._awaited = {rank: min(now, since + seconds) for rank, since in self._awaited.items()}
        self._last_output = min(now, self._last_output + seconds)

    def hear(self, rank: int, beat: Beat, now: float) -> list[Send]:
        self.heard[rank], self._clocks[rank] = now, beat.clock
        if beat.ready:
            self.ready.add(rank)
        if rank in self._awaited:
            self._awaited[rank] = now
        if beat.activity > self._activity:
            self._activity, self._last_output = beat.activity, now
        newly_ended = (rank not in self.done and rank in beat.done) or (beat.cause and rank not in self._told)
        if beat.echo is None or beat.cause:
            self.vouch(None, beat.done, now)
        else:
            self._alive[rank] = beat.echo
            self.vouch(None if beat.lag is None else beat.echo - beat.lag, beat.done, now)
        if beat.cause or (rank < self.rank and self.rank in beat.done and not self.cause):
            self._told.add(rank)
        if rank < self.rank and (rank == self._leader or now - self.heard.get(self._leader, -inf) > LATE_AFTER):
            self._relayed = beat.unheard
        return self._beats([rank], now) if rank < self.rank or newly_ended else []

    def hear_of_success(self, rank: int, now: float) -> None:
        """Every node has finished, and `rank` knows it."""
        self.vouch(None, tuple(range(self._size)), now)
        self._told.add(rank)

    def tick(self, now: float) -> list[Send]:
        """Once in each interval."""
        if not self._is_hub(now):
            if len(self._awaited) > 1:
                self._awaited = {rank: since for rank, since in self._awaited.items() if rank < self.rank}
            return []
        self._relayed = {}
        higher = self._unfinished(self.rank + 1)
        for rank in higher:
            self._awaited.setdefault(rank, now)
        self.prove(now)
        return self._beats(higher, now)

    def prove(self, now: float) -> float:
        direct = min([self._alive.get(rank, -inf) for rank in self._unfinished()], default=now)
        self.proved = max(self.proved, direct)
        return self.proved

    def unheard(self, now: float) -> dict[int, float]:
        """The unfinished ranks that are late, each with its seconds of silence."""
        own = {rank: now - since for rank, since in self._awaited.items() if now - since > LATE_AFTER}
        if not own and not self._relayed:
            return own
        late = {**self._relayed, **own}
        return {rank: late[rank] for rank in sorted(late.keys() - self.done - self._told - {self.rank})}

    def lost(self, now: float) -> int | None:
        """A rank that has been silent for the limit, during which no node within reach has written."""
        limit = self._rules.silence_limit
        if self._quiet(now) < (self._rules.peer_timeout or 0):
            return None
        # On a network that was never proved, a rank that was never heard may just be behind a firewall.
        timed = [rank for rank in self._awaited if self._rules.proved or rank in self.heard]
        return min(
            (rank for rank in timed if now - self._awaited[rank] >= limit and rank not in self.done), default=None
        )

    def least_proved(self, now: float) -> int:
        late = self.unheard(now)
        return (
            max(late, key=late.__getitem__) if late else min(self._unfinished(), key=lambda r: self._alive.get(r, -inf))
        )

    def hangs(self, now: float) -> bool:
        if not self._rules.hang_timeout or self._quiet(now) < self._rules.hang_timeout:
            return False
        return all(now - self.heard.get(rank, -inf) < 2 * self.interval + 1 for rank in self._unfinished())

    @property
    def lower_rank_knows(self) -> bool:
        """How this one ended."""
        return any(rank < self.rank for rank in self._told)

    def may_leave(self, now: float) -> bool:
        """Once the job has ended here: whether nobody still depends on hearing from this supervisor."""
        others = self._unfinished()
        if self._begun == inf or self.lower_rank_knows or not (others or self.rank):
            return True
        if self.cause and self._is_hub(now):
            late = self.unheard(now)
            return all(rank < self.rank or rank in self._told or late.get(rank, 0) > SILENT_AFTER for rank in others)
        if not others and self._is_hub(now):
            return True
        limit = self._rules.silence_limit if not self.cause and self._rules.peer_timeout else 0
        return now - max([self._begun, *self.heard.values()]) > limit + _LINGER

    def _unfinished(self, first: int = 0) -> list[int]:
        return [rank for rank in range(first, self._size) if rank not in self.done and rank != self.rank]

    def _await_leader(self, now: float) -> None:
        while self._leader in self.done:
            self._awaited.pop(self._leader, None)
            self._leader += 1
        if self._leader < self.rank and self._begun < inf:
            self._awaited.setdefault(self._leader, now)

    def _is_hub(self, now: float) -> bool:
        if self.rank in (0, self._leader):
            return True
        silence = now - self._awaited.get(self._leader, self._begun)
        if silence > SILENT_AFTER:
            silence = min([silence, *(now - heard for rank, heard in self.heard.items() if rank < self.rank)])
        return silence > SILENT_AFTER + _TAKE_OVER_STEP * max(0, self.rank - self._leader - 1)

    def _quiet(self, now: float) -> float:
        return now - self._last_output - (self.interval if self._size > 1 else 0)  # news of output takes a beat

    def _announce(self, now: float) -> list[Send]:
        return self._beats([rank for rank, heard in self.heard.items() if now - heard < SILENT_AFTER], now)

    def _beats(self, ranks: list[int], now: float) -> list[Send]:
        self._activity += self._wrote
        self._wrote = False
        known = self._activity, tuple(self.done), self.cause, self.unheard(now)
        place = self._rules.in_place, self.rank in self.ready
        return [Send(rank, Beat(now, self._clocks.get(rank), self._lag(rank), *known, *place)) for rank in ranks]

    def _lag(self, rank: int) -> float | None:
        return max(0.0, self.heard[rank] - self.proved) if rank in self.heard and self.proved > -inf else None
