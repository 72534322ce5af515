"""One node's part in a run, through all its attempts.

A supervisor does what the coordinator's beats say, and answers each with its status. As a member it runs the attempt
(`attempt.py`), and as a spare it only stands by. It decides no restart. When its turn comes (`succession.py`), it also
runs the coordinator, with which it exchanges the same messages as with any other.

It acts on a record, and tells of a vote, only once the driver has stored it.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import inf
from typing import Any, Union

from ..protocol.orders import Order, Standing, Verb
from ..protocol.pool import (
    Beat,
    Ending,
    Fitness,
    Outcome,
    Phase,
    Record,
    Result,
    Status,
    StoredState,
    UserRequest,
    Vote,
)
from ..protocol.rules import Rules
from ..protocol.runs import Cause, NodeState, Problem, Reason
from . import lease, user_requests, voting
from .attempt import Attempt, Do, Examined, Exited, Happened, JobEvent, Observed, Reviewed
from .coordinator import BETWEEN_ATTEMPTS, Coordinator, Send, is_binding, news_in
from .notifications import Notify
from .succession import Succession


class Signal(Enum):
    """The events of a supervisor that carry no data."""

    TIME = auto()  # `due` has come
    OUTPUT = auto()  # the job has written
    INTRODUCED = auto()  # the controller has told it where the other supervisors listen
    TERMINATED = auto()  # its process was sent TERM, as in a shutdown


@dataclass(frozen=True)
class Heard:
    """An event: another node's message has arrived."""

    node: str
    message: Beat | Status
    is_relayed: bool = False  # by a controller


@dataclass(frozen=True)
class Stored:
    """An event: the disk has answered a `Store`."""

    state: StoredState
    error: str = ""


@dataclass(frozen=True)
class BecameSafe:
    """An event on rank 0: a checkpoint is complete and copied."""

    saved: float  # the wall time


@dataclass(frozen=True)
class StopAttempt:
    """An event: a controller passes on why an attempt has to stop."""

    attempt: int
    cause: Cause


@dataclass(frozen=True)
class BreakTie:
    """An event: the controller gives a node the casting vote on what follows this attempt."""

    attempt: int
    node: str


@dataclass(frozen=True)
class CallOff:
    """An event: the user has typed `down` or `restart`, or Ctrl-C."""

    cause: Cause
    force: bool = False  # kill the job without grace


@dataclass(frozen=True)
class Store:
    """Write this to disk with fsync, after any earlier one, and answer with `Stored`."""

    state: StoredState


@dataclass(frozen=True)
class Arm:
    """Make the attempt's files, claim the GPUs, fetch the checkpoint and run `setup`. Job events follow."""

    record: Record
    refusal: Problem | None = None  # or else only end the attempt, for this reason
    drained: tuple[str, ...] = ()  # the nodes that get no copies of checkpoints


@dataclass(frozen=True)
class Check:
    """Check this node for the next attempt, and answer with a `Fitness`."""

    check: float
    nodes: tuple[str, ...]  # all that take part


class Claims(Enum):
    """The actions that give up what the run holds on this node."""

    RELEASE_GPUS = auto()
    LEAVE = auto()  # release all, and end the process


# An Ending and a UserRequest are from a controller.
Event = Union[Signal, Heard, Stored, BecameSafe, UserRequest, StopAttempt, BreakTie, CallOff, Ending, Fitness, JobEvent]
Action = Union[Send, Notify, Store, Arm, Check, Claims, Do]


def event_for(order: Order) -> Event | None:
    """Return the event that a controller's order is, if it concerns more than the driver."""
    if order.verb is Verb.INTRODUCE:
        return Signal.INTRODUCED
    if order.verb is Verb.STOP_ATTEMPT and order.cause:
        return StopAttempt(order.attempt, order.cause)
    if order.verb is Verb.BREAK_TIE:
        return BreakTie(order.attempt, order.node)
    if order.verb is Verb.CALL_OFF and order.cause:
        return CallOff(order.cause, order.force)
    return order.request or order.ending


def standing_of(state: StoredState) -> Standing:
    """Return how the run stands, as far as a stored state tells."""
    return Standing(
        generation=state.generation,
        attempt=state.record.attempt,
        restarts_left=state.record.restarts_left,
        may_roll_back=state.record.may_roll_back,
        replacements=state.record.replacements,
        ending=state.ending,
        pending=user_requests.pending(state.requests, state.record.members),
        drained=user_requests.drained(state.requests, state.record.members),
        refused_drains=tuple(request for request in state.requests if request.refusal),
    )


class Supervisor:
    """The state of one run on one node. Give it each event with `step`, and `Signal.TIME` at `due`."""

    def __init__(
        self,
        name: str,
        pool: tuple[str, ...],
        rules: Rules,
        state: StoredState,
        now: float,
        epoch: float,
        missed_attempt: int = 0,
        missed_outcome: Outcome | None = None,
    ) -> None:
        """Start from a stored state. `epoch` is the wall time at which the clock read 0.

        A node that is taken back after a reboot arms for no attempt up to `missed_attempt`. `missed_outcome` is what
        its disk says of its part in the attempt of `state`.
        """
        self.state = state
        self.attempt: Attempt | None = None  # the last one that it has armed
        self._spares: tuple[str, ...] = ()  # those that stand by, as the coordinator last said
        self._waits_for = ""
        self.due = now  # when it must be given `Signal.TIME`

        self._name = name
        self._pool = pool
        self._rules = rules
        self._timings = rules.timings
        self._epoch = epoch
        self._missed_attempt = missed_attempt
        self._missed_outcome: Outcome | None = None  # set for a member that has missed the current attempt
        self._stored: Stored | None = None  # the disk's last answer
        self._last_to_store: StoredState | None = None  # the last state that the disk was asked to take
        self._linked = {name}  # the nodes that it has ever heard directly
        self._is_introduced = False
        self._heard_early: dict[str, Heard] = {}  # each node's last message from before the introduction
        self._is_terminated = False
        self._holds_gpus = name in state.record.members
        # It leaves then, unless a controller has introduced it to the pool.
        self._expires_at = now + rules.timings.introduction + rules.timings.introduction_a_node * len(pool)
        self._own_messages: deque[Beat | Status] = deque()  # between it and its own coordinator
        self._actions: list[Action] = []
        self._begin_attempt(state.record, now)
        if self._missed_outcome and missed_outcome:
            self._missed_outcome = missed_outcome

    def _begin_attempt(self, record: Record, now: float) -> None:
        """Set up all that holds for one attempt only."""
        self._coordinator = Coordinator(
            name=self._name, pool=self._pool, rules=self._rules, record=record, linked=self._linked, now=now
        )
        self._succession = Succession(self._name, self._pool, record, self._timings, now)
        self._next_checkpoint = user_requests.NextCheckpoint()
        self._take_requests(record.refused_drains, now)
        self._is_member = self._name in record.members
        self._is_leading = False
        self._is_failure_announced = False
        self._cause: Cause | None = None
        self._last_beat: Beat | None = None  # of the coordinator that it follows
        self._last_news: object = None  # what its last status said that could not wait
        self._check = 0.0  # names the last check that it was asked for
        self._fitness: Fitness | None = None
        self._acked: dict[str, float] = {}  # when it last acked the attempt, to each coordinator
        self._has_withdrawn = False
        self._missed_outcome = None
        if self._is_member and record.attempt <= self._missed_attempt:
            self._missed_outcome = Outcome(state=NodeState.UNKNOWN)
            self._acked[""] = now  # to whomever, before the reboot

    def step(self, event: Event, now: float) -> list[Action]:
        """Take an event, and return the actions that follow from it, in the order in which to perform them."""
        if now - self.due > self._timings.stood_still:
            self._thaw(now - self.due, now)
        self._handle(event, now)
        if self._is_leading and event is Signal.TIME and now >= self._coordinator.due:
            self._coordinate(now)
        self._settle(now)
        while self._own_messages:
            self._handle(Heard(self._name, self._own_messages.popleft()), now)
            self._settle(now)
        if self._may_leave():
            self._actions.append(Claims.LEAVE)
        self.due = self._next_due(now)
        actions = self._actions
        self._actions = []
        return actions

    def standing(self) -> Standing:
        """Return what a controller is told of the run."""
        if self._is_about_to_arm:
            first_to_arm = self._record.attempt
        else:
            first_to_arm = max(self._record.attempt, self._missed_attempt) + 1
        return replace(
            standing_of(self.state),
            is_live=True,
            is_busy=self.is_job_alive or self._is_about_to_arm,
            first_to_arm=first_to_arm,
            spares=self._spares,
            waits_for=self._waits_for,
        )

    # Events.

    def _handle(self, event: Event, now: float) -> None:
        if isinstance(event, Heard):
            self._hear(event, now)
        elif event is Signal.OUTPUT:
            if self.attempt and self.attempt.last_output is not None:
                self.attempt.last_output = max(self.attempt.last_output, now)
        elif event is Signal.INTRODUCED:
            self._be_introduced(now)
        elif event is Signal.TERMINATED:
            self._is_terminated = True
            if self._is_member and not self._has_finished:
                self._stop(Cause(Reason.SIGNAL, self._name), now)
        elif isinstance(event, Stored):
            self._stored = event
        elif isinstance(event, BecameSafe):
            self._next_checkpoint.note_safe(event.saved)
        elif isinstance(event, UserRequest):
            self._take_requests((event,), now)
        elif isinstance(event, Fitness):
            if event.check == self._check:  # an earlier check may have ended later
                self._fitness = event
        elif isinstance(event, StopAttempt):
            if event.attempt == self._record.attempt:
                self._stop(event.cause, now)
        elif isinstance(event, BreakTie):
            if event.attempt == self._record.attempt:
                self._coordinator.roster.tie_breaker = event.node
        elif isinstance(event, CallOff):
            self._call_off(event, now)
        elif isinstance(event, Ending):
            if is_binding(event, self._record):
                self._end(event, now)
        elif isinstance(event, (Happened, Exited, Reviewed, Observed, Examined)) and self.attempt:
            self.attempt.hear(event, now)

    def _thaw(self, seconds: float, now: float) -> None:
        """Allow for seconds in which this process was frozen, so that it blames no other node for the silence."""
        self._coordinator.discount_freeze(seconds, now)
        self._succession.discount_freeze(seconds, now)
        if self.attempt:
            self.attempt.note_thaw(seconds, now)

    def _be_introduced(self, now: float) -> None:
        """Begin to take part, now that the other supervisors can be reached. Too late is ignored."""
        if self._expires_at < inf:
            self._expires_at = inf
            self._is_introduced = True
            self._succession.led_until = now
            for heard in self._heard_early.values():  # or else the start would wait for the next beat
                self._hear(heard, now)

    def _take_requests(self, requests: tuple[UserRequest, ...], now: float) -> None:
        """Add what the user has asked for to the stored state, and tell this node's coordinator."""
        known = user_requests.merged(self.state.requests, requests)
        self._change(requests=known)
        self._coordinator.requests = known
        self._next_checkpoint.note_requests(known, wall_time=self._epoch + now)

    def _call_off(self, order: CallOff, now: float) -> None:
        if not self.state.ending:
            is_silent = order.cause.kind is Reason.RESTART  # the run goes on, under new supervisors
            ending = Ending(
                result=Result.STOPPED, attempt=self._record.attempt, cause=order.cause, is_announced=is_silent
            )
            self._end(ending, now)
        if self.attempt:
            self.attempt.stop(order.cause, now)
            if order.force:
                self.attempt.kill(now)

    def _hear(self, heard: Heard, now: float) -> None:
        """Take a message. A status goes to this node's coordinator, and a beat is obeyed and answered."""
        node = heard.node
        message = heard.message
        if not self._is_introduced:  # it does not know yet where the others are, which an attempt may need
            self._heard_early[node] = heard
            return
        if not heard.is_relayed:
            self._linked.add(node)
        if message.requests:
            self._take_requests(message.requests, now)
        if message.record and message.record.attempt > self._record.attempt:
            self._adopt(message.record, now)
        if isinstance(message, Status):
            if message.attempt == self._record.attempt:
                self._coordinator.hear(node, message, now)
            return
        if message.attempt == self._record.attempt:
            self._obey(node, message, now)
        self._answer(node, message, now)

    def _obey(self, node: str, beat: Beat, now: float) -> None:
        """Do what a beat of the current attempt says. Orders count only from the coordinator that this node follows."""
        self._succession.hear(node, beat, now)
        is_led_from_ahead = node != self._name and self._succession.led_until == now
        if is_led_from_ahead:
            self._is_leading = False

        # These are facts, whichever coordinator tells of them.
        self._coordinator.roster.finished.update(beat.finished)
        self._coordinator.alerts.posted.update(beat.alerts)
        if beat.is_failure_announced:
            self._is_failure_announced = True
        attempt = self._current_attempt
        if attempt:
            attempt.renew_lease(lease.start_of(beat))
            attempt.note_loss(beat.loss)
            attempt.note_finished(self._coordinator.roster.finished)
        follows_another = self._follows_another(node, now)
        if not follows_another:
            self._last_beat = beat
            self._spares = beat.spares
            self._waits_for = beat.waits_for
            self._note_silences(now)  # before the stop, which records them
            if attempt:
                attempt.note_saving(beat.is_any_saving)
                attempt.note_workers(beat.is_any_worker_busy)
        if beat.cause:
            self._stop(beat.cause, now)
        # An ending that does not bind the pool is only that coordinator giving up, which its idle followers join.
        is_idle_follower = not follows_another and not self.is_job_alive
        if beat.ending and (is_binding(beat.ending, self._record) or is_idle_follower):
            self._end(beat.ending, now)
        if follows_another or self._is_leaving:
            return

        if beat.phase is Phase.RUNNING and attempt:
            attempt.go(beat.start_at, now, beat.ready)
        if beat.phase in BETWEEN_ATTEMPTS and not self.is_job_alive:
            self._prepare_next_attempt(beat)

    def _prepare_next_attempt(self, beat: Beat) -> None:
        """Withdraw from this attempt, and do the check or cast the vote that the beat asks for."""
        self._has_withdrawn = True
        if beat.phase is Phase.CHECKING and beat.check != self._check and self._name not in self._drained:
            self._check = beat.check
            self._actions.append(Check(check=beat.check, nodes=beat.checked_nodes))
            self._stored = None  # the disk is checked too, by storing the state again
            self._last_to_store = None
        elif beat.phase is Phase.CANVASSING and beat.ballot:
            self._change(vote=voting.promise(self.state.vote, beat.ballot))
        elif beat.phase is Phase.PROPOSING and beat.proposal:
            self._change(vote=voting.accept(self.state.vote, beat.proposal))
        if self._stored and self._stored.error:
            self._last_to_store = None  # try again; the disk may have room by now

    def _adopt(self, record: Record, now: float) -> None:
        """Go on to a later attempt that a quorum has agreed. What is left of an earlier one here dies at once."""
        if self.attempt and not self.attempt.outcome:
            self.attempt.stop(self._cause or Cause(Reason.LOST, self._name), now)
            self.attempt.kill(now)
        self._change(record=record, vote=Vote())
        self._waits_for = ""
        self._begin_attempt(record, now)

    def _stop(self, cause: Cause, now: float) -> None:
        """Stop the current attempt. Only the first cause counts."""
        self._cause = self._cause or cause
        if self._current_attempt:
            self._current_attempt.stop(cause, now)

    def _end(self, ending: Ending, now: float) -> None:
        """Note that the run has ended, and stop any job that is left."""
        known = self.state.ending
        if known is None or (ending.is_announced and not known.is_announced):
            self._change(ending=ending)
        if ending.result is Result.SUCCEEDED and self.attempt:
            self.attempt.dismiss(now)
        if ending.cause and self.attempt and not self.attempt.outcome:
            self.attempt.stop(ending.cause, now)

    # What follows from the events.

    def _coordinate(self, now: float) -> None:
        """Let this node's coordinator review the run, and pass on its actions."""
        actions = self._coordinator.review(now, wall_time=self._epoch + now)
        for action in actions:
            if isinstance(action, Send):
                self._send(action.node, action.message)
            else:
                self._actions.append(action)

    def _settle(self, now: float) -> None:
        """Do all that is due after an event, whichever it was."""
        if now >= self._expires_at:
            self._expires_at = inf
            cause = Cause(Reason.EXPIRED, self._name)
            self._end(Ending(Result.UNKNOWN, self._record.attempt, cause, is_announced=True), now)
        if not self._is_leading and self._is_introduced and now >= self._succession.takes_over_at:
            self._is_leading = True
            self._coordinator.lead(now, self._succession.missed())
        if self.state != self._last_to_store:
            self._last_to_store = self.state
            self._actions.append(Store(self.state))
        self._arm_if_due(now)
        if self.attempt and not self.attempt.outcome:
            self._note_silences(now)
            self._actions += self.attempt.tick(now)
        self._release_gpus_if_unneeded()
        self._send_news(now)

    def _arm_if_due(self, now: float) -> None:
        """Arm for the current attempt, once the last job has gone and the disk has answered for the record."""
        record = self._record
        stored = self._stored
        if not self._is_about_to_arm or self.is_job_alive:
            return
        if not stored or stored.state.record.attempt != record.attempt:
            return
        self.attempt = Attempt(self._name, record, self._rules, self._epoch)
        self._holds_gpus = True
        refusal = None
        cause = self._cause
        if not cause and self.state.ending:
            cause = self.state.ending.cause
        if self._is_terminated:
            cause = Cause(Reason.SIGNAL, self._name)
        if cause:
            self.attempt.stop(cause, now)
            refusal = Problem("the attempt was stopped before it was armed")
        elif stored.error:
            refusal = Problem(f"its state_dir cannot be written: {stored.error}", "Free some space there.")
        self._actions.append(Arm(record, refusal, self._drained))

    def _note_silences(self, now: float) -> None:
        """Tell the attempt whom the coordinator misses, and whether this node misses the coordinator."""
        attempt = self._current_attempt
        if not attempt:
            return
        silences = dict(self._last_beat.silent) if self._last_beat else {}
        if self._is_introduced and not self._is_leading:
            for node, since in self._succession.missed().items():
                if now - since > self._timings.late_after and node in self._record.members:
                    silences[node] = now - since
        attempt.note_silences(silences)

    def _release_gpus_if_unneeded(self) -> None:
        """Release the GPUs, unless this node is a member and a restart may follow."""
        if not self._holds_gpus or self.is_job_alive:
            return
        is_last_part_over = self._outcome is not None and not standing_of(self.state).may_go_on
        if is_last_part_over or not self._is_member or self.state.ending:
            self._holds_gpus = False
            self._actions.append(Claims.RELEASE_GPUS)

    def _may_leave(self) -> bool:
        """True once the run is over here, that is on disk, and no other node needs this one as coordinator."""
        is_part_over = not self._is_member or self._outcome is not None
        if not self._is_leaving or self.is_job_alive or not is_part_over:
            return False
        if not self._stored or self._stored.state != self.state:
            return False
        if self._is_leading and not self._is_terminated:
            return self._coordinator.is_done
        return True

    def _next_due(self, now: float) -> float:
        deadlines = [self._expires_at, now + self._rules.beat_interval]
        if self._is_leading:
            deadlines.append(self._coordinator.due)
        elif self._is_introduced:
            deadlines.append(self._succession.takes_over_at)
        if self.attempt and not self.attempt.outcome:
            deadlines.append(self.attempt.due)
        return max(now, min(deadlines))

    # Its status.

    def _send_news(self, now: float) -> None:
        """Send the status, unasked, to each coordinator that it hears, if there is news in it."""
        news = news_in(self._status(now, echo=now))
        if news != self._last_news:
            self._last_news = news
            for node, beat in self._succession.coordinators(now).items():
                self._answer(node, beat, now)

    def _answer(self, node: str, beat: Beat, now: float) -> None:
        """Send a coordinator this node's status. That acks the attempt, unless it follows another or has withdrawn."""
        is_current = beat.attempt == self._record.attempt
        follows_another = is_current and self._follows_another(node, now)
        if is_current and not follows_another and not self._has_withdrawn:
            self._acked[node] = now
        elsewhere = [now - when for other, when in self._acked.items() if other != node]
        status = replace(
            self._status(now, echo=beat.clock if is_current else -1.0),
            follows_another=follows_another,
            record=self._record if beat.attempt < self._record.attempt else None,
            acked_elsewhere=min(elsewhere, default=None),
        )
        self._send(node, status)

    def _status(self, now: float, echo: float) -> Status:
        """Return the part of the status that is the same for every coordinator."""
        attempt = self._current_attempt
        outcome = self._outcome
        stored = self._stored
        state = None
        cause = self._cause
        quiet_for = None
        stall = ""
        if attempt:
            state = attempt.report.state
            cause = attempt.report.cause or cause
            if attempt.last_output is not None:
                quiet_for = 0.0 if attempt.report.paused else max(0.0, now - attempt.last_output)
            if attempt.report.stall:
                stall = attempt.report.stall.describe()
        elif outcome:
            state = outcome.state
            if state is not NodeState.SUCCEEDED:
                cause = cause or Cause(Reason.LOST, self._name)
        elif self._is_member:
            state = NodeState.ARMING

        vote = Vote()
        if stored and not stored.error and stored.state.record.attempt == self._record.attempt:
            vote = stored.state.vote
        return Status(
            attempt=self._record.attempt,
            clock=now,
            echo=echo,
            state=state,
            has_finished=self._has_finished,
            cause=cause,
            outcome=outcome,
            ending=self.state.ending,
            is_failure_announced=self._is_failure_announced,
            is_leaving=self._is_leaving,
            requests=self.state.requests,
            has_checkpoint_for=self._next_checkpoint.has_come_for(),
            is_saving=attempt is not None and attempt.is_saving,
            is_ready=attempt is not None and attempt.report.ready,
            quiet_for=quiet_for,
            stall=stall,
            loss=attempt.own_loss if attempt else None,
            disk_warning=attempt.report.disk_warning if attempt else "",
            has_withdrawn=self._has_withdrawn,
            fitness=self._fitness_with_disk(),
            vote=vote,
        )

    def _fitness_with_disk(self) -> Fitness | None:
        """Return what the last check has found, once the disk has answered too."""
        if not self._fitness or not self._stored:
            return None
        if self._stored.error:
            problem = f"cannot write to its state_dir ({self._stored.error})"
            return replace(self._fitness, problem=problem, cannot_store=True)
        return self._fitness

    def _send(self, node: str, message: Beat | Status) -> None:
        if node == self._name:
            self._own_messages.append(message)
        else:
            self._actions.append(Send(node, message))

    def _change(self, **changes: Any) -> None:
        """Change the stored state. `_settle` then has it written."""
        self.state = replace(self.state, **changes)

    def _follows_another(self, coordinator: str, now: float) -> bool:
        """True if this node follows another coordinator than that one."""
        return self._succession.followed(now) not in (None, coordinator)

    @property
    def _record(self) -> Record:
        return self.state.record

    @property
    def _drained(self) -> tuple[str, ...]:
        return user_requests.drained(self.state.requests, self._record.members)

    @property
    def _current_attempt(self) -> Attempt | None:
        """This node's part in the record's attempt; None for a spare, or before it has armed."""
        if self.attempt and self.attempt.number == self._record.attempt:
            return self.attempt
        return None

    @property
    def _outcome(self) -> Outcome | None:
        """The outcome of this node's part in the current attempt, once that has ended."""
        if self._current_attempt:
            return self._current_attempt.outcome
        return self._missed_outcome

    @property
    def _is_about_to_arm(self) -> bool:
        """True for a member that has yet to arm for the current attempt, and will."""
        return self._is_member and not self._missed_outcome and not self._current_attempt

    @property
    def _has_finished(self) -> bool:
        """True if its command has exited with 0 in the current attempt."""
        if self._current_attempt:
            return self._current_attempt.report.finished
        return self._missed_outcome is not None and self._missed_outcome.state is NodeState.SUCCEEDED

    @property
    def is_job_alive(self) -> bool:
        """True while anything of any attempt may be left on this node."""
        return self.attempt is not None and self.attempt.outcome is None

    @property
    def _is_leaving(self) -> bool:
        return self._is_terminated or self.state.ending is not None
