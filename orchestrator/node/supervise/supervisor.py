"""One attempt on one node, from arming to the last process. Pure: `driver` performs the actions.

    arming -> armed -> running -> succeeded
       \\________\\________\\-----> stopping -> failed | stopped

While a restart could follow, the job runs on a lease, which only proof that every unfinished node lives renews. It is
dead by the lease's end plus `stop_grace`, which is what a controller waits out.

Where no controller takes up a failure, a `RollCall` decides on the next attempt, in which rank 0 says "go".
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from math import inf
from typing import Any, Union

from ..protocol.ranks import Stall
from ..protocol.runs import (
    ARMING_A_NODE,
    FINAL,
    SILENT_AFTER,
    STALL_AFTER,
    UNSTARTED,
    Beat,
    Cause,
    NodeState,
    Order,
    Problem,
    Reason,
    Report,
    Roll,
    Rules,
    Sequel,
    Standing,
    Verb,
)
from .gang import LATE_AFTER, Gang, Send
from .rollcall import RollCall, following

ARMED_FOR = 60.0  # after the controller's last word
ARMED_UNWATCHED_FOR = 20.0
_LAST_WORDS = 0.3  # before TERM, so that a culprit can finish its traceback and a `tee` its file
_HUSH = 0.08  # the moment of the start belongs to the job
_STACKS_FOR = 30.0
_STOOD_STILL_AFTER = 1.0
_PAUSE_AGAIN = 0.2  # whatever woke this process may go on to wake the job's
_SHORT_LEASE = SILENT_AFTER / 2
_UNKILLABLE_AFTER = 30.0
_WITNESSES = 4  # so many of the lowest ranks, and of its neighbours, report that a node has finished
_ATTENDED_FOR = 12.0  # after the last word of a controller that posts the notifications


class Happened(Enum):
    TIME = auto()  # `due` has come
    ARMED = auto()
    OUTPUT = auto()
    SIGNALLED = auto()
    UNWATCHED = auto()  # the last controller has gone
    STACKS_SAVED = auto()
    EMPTIED = auto()  # no process is left
    FLUSHED = auto()  # and then the output is on disk, as far as the disk allows
    RESTARTED = auto()  # the answers to `Do.RESTART`
    FORBIDDEN = auto()


@dataclass
class Exited:
    code: int
    problem: Problem | None = None
    last_error: str = ""
    essence: str = ""  # of that error, to compare it with other nodes'; empty where another try may well succeed


@dataclass
class Reviewed:
    """The ranks' collectives."""

    stall: Stall | None


@dataclass
class Heard:
    rank: int
    beat: Beat | Roll


class Do(Enum):
    START = auto()
    PAUSE = auto()
    RESUME = auto()
    SAVE_STACKS = auto()
    TERM = auto()
    KILL = auto()
    GIVE_UP = auto()  # on processes that survive KILL
    PUBLISH = auto()
    POST_STALL = auto()
    POST_END = auto()
    RESTART = auto()  # take the next attempt's place on this node, unless a stop mark forbids it
    LEAVE = auto()


SupervisorEvent = Union[Happened, Exited, Reviewed, Heard, Order]
SupervisorAction = Union[Do, Send]


class Supervisor:
    def __init__(self, nodes: tuple[str, ...], rank: int, rules: Rules, now: float, epoch: float) -> None:
        """`epoch` is the wall time at which `now` was 0."""
        self._allowance = ARMING_A_NODE * len(nodes)
        sequel = Sequel.POSSIBLE if rules.restarts else Sequel.NONE
        self.report = Report(NodeState.ARMING, leased=rules.leased, sequel=sequel)
        self.due = now if rules.in_place else now + ARMED_FOR + self._allowance
        self._nodes, self._name, self._rules, self._epoch = nodes, nodes[rank], rules, epoch
        self._gang = Gang(rank, len(nodes), rules)
        self._roll = RollCall(rank, nodes, rules, self._gang.interval)
        self._made, self._essence, self._is_restarting = now, "", False
        self._outcome: NodeState | None = None
        self._planned: dict[Do, float] = {}  # what is to be done to the job, and when
        self._done: set[Do] = set()
        self._expiry = now + ARMED_FOR + self._allowance
        self._next_beat = now if rules.in_place else inf
        self._ask_until = self._time_up = inf
        self._dismissed = False
        self._next_pause = inf
        self._stood_still = (0.0, -inf)  # for how long, and until when
        self._attended_until = -inf
        self._owes_end, self._owes_stall = rules.notifies, False  # as notifications
        self._actions: list[SupervisorAction] = []

    def step(self, event: SupervisorEvent, now: float) -> list[SupervisorAction]:
        before = self.report
        if now - self.due > _STOOD_STILL_AFTER:
            self._thaw(now)
        if isinstance(event, Heard):
            self._hear(event, now)
        elif isinstance(event, Order):
            self._obey(event, now)
        elif isinstance(event, Exited):
            self._on_exit(event, now)
        elif isinstance(event, Reviewed):
            self._on_review(event.stall, now)
        elif event is not Happened.TIME:
            self._note(event, now)
        self._keep_time(now)
        if self._rules.restarts or self._rules.copies:
            self._call_roll(now)
        if self.report is not before:
            self._actions.append(Do.PUBLISH)
        if self._owes_end or self._owes_stall:
            self._notify(now)
        if self.report.state in FINAL and not self._owes_end and (self._dismissed or self._is_needless(now)):
            self._actions.append(Do.LEAVE)
        actions, self._actions = self._actions, []
        return actions

    @property
    def keeps_gpus(self) -> bool:
        """And its other claims, for the next attempt."""
        return self._rules.lingers and not (self.report.cause and self.report.cause.on_purpose)

    @property
    def succeeded(self) -> bool:
        """On every node."""
        return self._roll.succeeded

    @property
    def next_rules(self) -> Rules:
        started, ended = self.report.started, self.report.ended
        return following(self._rules, ended - started if started and ended else 0.0, self._roll.error)

    def _call_roll(self, now: float) -> None:
        roll = self._roll
        if self.report.sequel is Sequel.BEGUN:
            return
        if len(self._gang.done) == len(self._nodes):
            roll.close(succeeded=True)
        if self._dismissed or Do.GIVE_UP in self._actions:
            roll.close()
        self._actions += roll.review(self._gang.done, now)
        self.due = min(self.due, roll.due)
        if roll.is_agreed:
            self._restart()
        elif not roll.is_open and self.report.sequel is Sequel.POSSIBLE:
            self._set(sequel=Sequel.NONE, gave_up=roll.gave_up)

    def _restart(self) -> None:
        if self._roll.is_open and self.report.state in FINAL and not self._is_restarting:
            self._is_restarting = True
            self._actions.append(Do.RESTART)

    def _is_needless(self, now: float) -> bool:
        if self._roll.is_open:
            return False
        if self._rules.keeps_gpus and self.keeps_gpus and self.report.cause and now < self._expiry:
            self.due = min(self.due, self._expiry)
            return False
        return self._gang.may_leave(now)

    def _notify(self, now: float) -> None:
        """A controller that speaks after an event posts it. Where none does, the lowest live rank must."""
        attended, cause = now < self._attended_until, self.report.cause
        if self._owes_stall and not attended:
            self._owes_stall = False
            self._actions.append(Do.POST_STALL)
        if not self._owes_end or self.report.state not in FINAL or self._roll.is_open:
            return
        if not (self._dismissed or self._gang.may_leave(now)):
            return
        ended = cause.kind is not Reason.RESTART if cause else len(self._gang.done) == len(self._nodes)
        lowest = self._gang.rank == 0 or not (self._dismissed or self._gang.lower_rank_knows)
        ours = ended and lowest and self.report.started is not None
        if ours and attended and not self._dismissed:
            self.due = min(self.due, self._attended_until)
            return
        self._owes_end = False
        self._actions += [Do.POST_END] if ours and not attended else []

    def _on_review(self, stall: Stall | None, now: float) -> None:
        if self._outcome:
            return
        limit = self._rules.collective_timeout or inf
        stall = stall if stall and stall.seconds >= min(STALL_AFTER, limit) else None
        if stall != self.report.stall:
            self._owes_stall = self._rules.notifies and bool(stall) and (self._owes_stall or not self.report.stall)
            self._set(stall=stall)
        if stall and stall.seconds >= limit:
            self._owes_stall = False
            self._stop(Cause(Reason.HANG, stall.node, stall.describe()), now)

    def _set(self, **changes: Any) -> None:
        self.report = replace(self.report, **changes)

    def _note(self, event: Happened, now: float) -> None:
        if event is Happened.OUTPUT:
            self._gang.output(now)
        elif event is Happened.ARMED and self.report.state is NodeState.ARMING:
            self._set(state=NodeState.ARMED)
            self._actions += self._gang.get_ready(now) if self._rules.in_place and self._gang.rank else []
        elif event is Happened.SIGNALLED:
            self._dismissed = True
            if not self._outcome:
                self._stop(Cause(Reason.SIGNAL, self._name), now)
        elif event is Happened.UNWATCHED:
            self._expiry = min(self._expiry, now + ARMED_UNWATCHED_FOR + self._allowance)
            self._roll.release()
        elif event is Happened.RESTARTED:
            self._roll.leave_for_next()
            self._set(sequel=Sequel.BEGUN)
            self._dismissed, self._attended_until = True, -inf
        elif event is Happened.FORBIDDEN:
            self._roll.close(f"{self._name} has a stop mark, or cannot write to its state_dir")
        elif event is Happened.STACKS_SAVED:
            self._end_job(now, now)
        elif event is Happened.EMPTIED:
            self._planned.clear()
            self._done.update(Do)
        elif event is Happened.FLUSHED:
            own = self._gang.rank
            known = (rank for rank in self._gang.done if min(rank, own, abs(rank - own)) < _WITNESSES)
            self._set(state=self._outcome, finished_ranks=tuple(sorted(known)))
            self._roll.end(self.report.started is not None, self._essence, now)

    def _hear(self, event: Heard, now: float) -> None:
        rank, beat = event.rank, event.beat
        if beat.in_place > self._rules.in_place:  # rank 0 has decided
            self._restart()
        if beat.in_place != self._rules.in_place:
            return
        self._roll.hear(rank, beat if isinstance(beat, Roll) else None, now)
        if isinstance(beat, Roll):
            if beat.standing is Standing.SUCCEEDED:
                self._gang.hear_of_success(rank, now)
            return
        if beat.cause:
            self._stop(beat.cause, now)
        self._actions += self._gang.hear(rank, beat, now)

    def _obey(self, order: Order, now: float) -> None:
        self._gang.vouch(order.proof, order.done, now)
        if order.posts is not None:
            self._attended_until = now + _ATTENDED_FOR if order.posts else -inf
            self._owes_stall &= not order.posts
        self._owes_end &= not order.posted
        if order.do in (Verb.WAIT, Verb.STOP):
            self._expiry = now + ARMED_FOR + self._allowance
        if order.do is Verb.GO:
            self._go(order, now)
        elif order.do is Verb.OUTPUT:
            self._gang.output(now)
        elif order.do is Verb.STOP and order.cause:
            self._stop(order.cause, now)
            if order.force:
                self._plan(Do.KILL, now)
        elif order.do is Verb.LEAVE:
            self._dismissed = True
        if order.takes_over or (order.cause and order.cause.on_purpose):
            self._roll.close()
        elif order.do in (Verb.WAIT, Verb.STOP):
            self._roll.hold(now)

    def _go_in_place(self, now: float) -> None:
        gang = self._gang
        if 0 in gang.ready if gang.rank else len(gang.ready) == len(self._nodes) - 1:
            self._go(Order(Verb.GO), now)
            gang.ready |= {0} if self.report.state is NodeState.RUNNING else set()

    def _go(self, order: Order, now: float) -> None:
        """A "go" that comes too late for the lease is dropped; a controller that still wants it sends another."""
        if self.report.state is NodeState.ARMED and self._lease_end(now) - now >= _SHORT_LEASE:
            start = now + min(order.lead, max(0.0, order.at - self._epoch - now))
            self._set(state=NodeState.RUNNING, started=self._epoch + start)
            self._plan(Do.START, start)
            self._next_beat = start + min(order.lead, _HUSH)
            self._gang.begin(start)
            self._time_up = start + (inf if self._rules.time_limit is None else self._rules.time_limit)

    def _on_exit(self, event: Exited, now: float) -> None:
        self._set(ended=self._epoch + now, exit_code=event.code)
        self._essence = event.essence
        if self._outcome:
            return
        if event.code == 0 and Do.START in self._done:
            self._outcome = NodeState.SUCCEEDED
            self._end_job(now + _LAST_WORDS, now)
            self._set(silent=())
            self._actions += self._gang.finish(now)
        else:
            self._set(problem=event.problem)
            self._essence = "" if event.problem else event.essence
            detail = f"exit code {event.code}" + (f": {event.last_error}" if event.last_error else "")
            self._stop(Cause(Reason.FAILED, self._name, detail if self._rules.notifies else ""), now)
            self._outcome = NodeState.FAILED

    def _stop(self, cause: Cause, now: float) -> None:
        if self._gang.cause:
            return
        missed = self._silent(now, LATE_AFTER if cause.kind is Reason.LOST else SILENT_AFTER)
        self._actions += self._gang.stop(cause, now)
        self._set(cause=cause)
        self._roll.fail(now)
        if cause.on_purpose or cause.kind in (Reason.SIGNAL, Reason.EXPIRED):
            self._roll.close()
        if self._outcome:
            return
        self._outcome = NodeState.STOPPED
        started = Do.START in self._done
        self._planned.pop(Do.START, None)
        term = now + (_LAST_WORDS if cause.kind is Reason.FAILED and started else 0)
        heard = {self._nodes[rank]: round(now - when, 2) for rank, when in self._gang.heard.items()}
        if now - self._stood_still[1] <= self._time_to_ask + self._gang.interval:
            self._set(stood_still=round(self._stood_still[0], 1))
        self._set(state=NodeState.STOPPING, stopped_at=self._epoch + term, silent_at_stop=missed, heard_at_stop=heard)
        if cause.kind is Reason.HANG and not self.report.paused:
            self._plan(Do.SAVE_STACKS, now)
            term += _STACKS_FOR
        self._end_job(term, now)

    def _end_job(self, term: float, now: float) -> None:
        if self.report.paused:  # TERM would need it to run, and a later attempt may have begun
            self._plan(Do.KILL, -inf)
            self._set(paused=False)
            return
        self._plan(Do.TERM, term)
        lease_end = self._lease_end(now) if Do.START in self._done else inf
        self._plan(Do.KILL, min(term, lease_end) + self._rules.grace)

    def _plan(self, action: Do, when: float) -> None:
        """Each is done once, and can only be brought forward."""
        if action not in self._done:
            self._planned[action] = min(when, self._planned.get(action, inf))

    def _lease_end(self, now: float) -> float:
        return self._gang.prove(now) + self._rules.silence_limit if self._rules.leased else inf

    def _thaw(self, now: float) -> None:
        self._gang.forgive(now - self.due, now)
        if now - self.due > self._rules.silence_limit / 2:
            self._stood_still = now - self.due, now
        if self.report.state is NodeState.RUNNING and not self._outcome and self._lease_end(now) - now < _SHORT_LEASE:
            self._ask_until, self._next_pause = now + self._time_to_ask, now + _PAUSE_AGAIN
            self._actions.append(Do.PAUSE)
            self._set(paused=True)

    @property
    def _time_to_ask(self) -> float:
        return max(self._rules.silence_limit, 2 * SILENT_AFTER)

    def _keep_time(self, now: float) -> None:
        deadline = inf
        if self._rules.in_place and self.report.state is NodeState.ARMED:
            self._go_in_place(now)
        if self.report.state in UNSTARTED:
            in_place = max(self._made, self._gang.proved) + self._rules.patience
            deadline = in_place if self._rules.in_place else self._expiry
            if now >= deadline:
                self._stop(Cause(Reason.EXPIRED, self._name), now)
        elif self._rules.leased and not self._outcome:
            deadline = self._keep_lease(now)
        if now >= self._time_up and not self._outcome:
            self._stop(Cause(Reason.TIME_LIMIT), now)
        if now >= self._next_beat:
            self._next_beat = now + self._gang.interval
            self._actions += self._gang.tick(now)
            self._judge(now)
        self.due = min(self._next_beat, inf if self._outcome else min(deadline, self._time_up))
        if self._planned and not self.report.paused:
            self._act_on_job(now)

    def _keep_lease(self, now: float) -> float:
        """Returns when to look again."""
        end = self._gang.proved + self._rules.silence_limit
        if now >= end or self.report.paused:
            end = self._lease_end(now)
        if self.report.paused and end - now >= _SHORT_LEASE:
            self._actions.append(Do.RESUME)
            self._set(paused=False)
        end = self._ask_until if self.report.paused else end
        if now >= end:
            self._stop(Cause(Reason.LOST, self._nodes[self._gang.least_proved(now)]), now)
        if self.report.paused and now >= self._next_pause:
            self._next_pause = now + _PAUSE_AGAIN
            self._actions.append(Do.PAUSE)
        return min(end, self._next_pause) if self.report.paused else end

    def _judge(self, now: float) -> None:
        """A node whose command has ended judges nobody: it may be the one that is cut off."""
        if self._outcome:
            return
        silent, lost = self._silent(now, SILENT_AFTER), self._gang.lost(now)
        if silent != self.report.silent:
            self._set(silent=silent)
        if lost is not None:
            self._stop(Cause(Reason.LOST, self._nodes[lost]), now)
        elif self._gang.hangs(now):
            self._stop(Cause(Reason.HANG), now)

    def _silent(self, now: float, after: float) -> tuple[str, ...]:
        return tuple([self._nodes[rank] for rank, seconds in self._gang.unheard(now).items() if seconds > after])

    def _act_on_job(self, now: float) -> None:
        if self._planned.get(Do.KILL, inf) <= now:
            self._planned = {Do.KILL: now, Do.GIVE_UP: now + _UNKILLABLE_AFTER}
            self._done.add(Do.TERM)
        for action in [action for action, when in self._planned.items() if when <= now]:
            del self._planned[action]
            self._done.add(action)
            self._actions.append(action)
        self.due = min([self.due, *self._planned.values()])
