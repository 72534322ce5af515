"""A run's controller, from the first arming to the last restart. Pure: `controller` performs the actions.

    preparing -> arming -> watching -> sweeping -> done
        ^                                 |
        '-- backing off <- fencing <- judging

The gang does not depend on it: without it they restart in place, and it then follows their attempts. It acts on the
nodes in rounds, each of which tells every node all that it should know, so a lost order needs no memory.
"""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from math import inf

from orchestrator.node import ranges
from orchestrator.node.frozen import frozen
from orchestrator.node.protocol.runs import (
    ARMING_A_NODE,
    DOWN,
    FINAL,
    UNSTARTED,
    Cause,
    NodeState,
    Order,
    Problem,
    Reason,
    Report,
    Rules,
    Verb,
)
from orchestrator.run import fencing, states
from orchestrator.run.states import RunState
from orchestrator.run.view import AttemptView
from orchestrator.text import duration

_QUICK_ROUND, _SLOWEST_ROUND, _SLOWEST_ROUND_IF_POSTING = 1.0, 10.0, 3.0
_AWAY_AFTER = 5.0
_GO_AGAIN = 1.5  # to a node that has not started by then
_LEAD_A_NODE = 0.004  # "go" names a moment this much ahead for each node, so that the last has heard it by then
_OTHER_PROBLEMS_WAIT = 2.0  # so that every node that cannot arm is named in one go
_RECONNECT_WHILE_ARMING = 15.0
_RECONNECT_PAUSE = 3.0


class Phase(Enum):
    PREPARING = auto()  # until Launched or Refused
    ARMING = auto()
    WATCHING = auto()
    SWEEPING = auto()
    JUDGING = auto()  # until Judged
    FENCING = auto()
    BACKING_OFF = auto()
    DONE = auto()
    LEFT = auto()


class Signal(Enum):
    TIME = auto()  # `due` has come
    OUTPUT = auto()
    STOP = auto()  # the user's; a second one skips the grace
    CALLED_OFF = auto()  # by a `down` or a `restart` between two attempts
    LEAVE = auto()  # once the job has started, go without stopping it


@frozen
class Launched:
    number: int
    reports: states.Reports
    rules: Rules
    addresses: tuple[str, ...] = ()  # none for an attempt that has started already
    epoch: float = 0.0  # the wall time at which `now` was 0
    announcement: str = ""


@frozen
class Reported:
    node: str
    report: Report
    asked: float | None = None


@frozen
class Missed:
    node: str
    reason: str
    confirmed: bool


@frozen
class Swept:
    node: str


@frozen
class Judged:
    summary: str = ""
    hopeless: bool = False


@frozen
class Refused:
    problem: Problem
    unreachable: bool = False  # all that stands in the way is nodes that cannot be reached
    offline: bool = False  # and none can


@frozen
class Tell:
    node: str
    orders: tuple[Order, ...]


@frozen
class Sweep:
    node: str
    cause: Cause


@frozen
class Say:
    message: str


@frozen
class Blocked:
    """What keeps the next attempt from starting."""

    problem: Problem


ControlEvent = Signal | Launched | Reported | Missed | Swept | Judged | Refused
ControlAction = Tell | Sweep | Say | Blocked
_FOLLOWING = (Phase.ARMING, Phase.WATCHING, Phase.SWEEPING, Phase.JUDGING, Phase.FENCING, Phase.BACKING_OFF)


def rules_for(rules: Rules, number: int, last_attempt: int, has_gpus: bool = False) -> Rules:
    """A lease can end a healthy job, so it is used only where a restart could wait it out."""
    bounded = rules.silence_limit + rules.grace < inf
    again = number < last_attempt
    leased = again and rules.proved and bounded
    return replace(rules, leased=leased, keeps_gpus=again and has_gpus, restarts=max(0, last_attempt - number))


class Control:
    def __init__(self, rules: Rules, first: int, last_attempt: int, looks_on: bool = False, spares: int = 0) -> None:
        """One that `looks_on` gives no order."""
        self.phase, self.due = Phase.PREPARING, inf
        self.number, self.last_attempt = first - 1, last_attempt
        self.view = AttemptView({}, rules, 0.0)
        self.problems: dict[str, Problem] = {}  # why nodes could not arm
        self.called_off = False
        self.rules, self.looks_on = rules, looks_on
        self._launch = Launched(0, {}, rules)
        self._cause: Cause | None = None
        self._stops, self._spares, self.pauses = 0, spares, rules.pauses
        self.leaving = False
        self.posts = rules.notifies and not looks_on  # the notifications; if not, the supervisors do
        self.went: float | None = None
        self._vouched = self._last_round = -inf
        self._next_round = self._deadline = self._refused_since = inf
        self._sweeping: set[str] = set()
        self._blocked: Problem | None = None
        self._actions: list[ControlAction] = []

    def step(self, event: ControlEvent, now: float) -> list[ControlAction]:
        before = self.phase
        if now - self.due > _AWAY_AFTER:
            self.view.returned, self._refused_since = now, inf
        urgent = True
        match event:
            case Reported(node, report, asked):
                urgent = self.view.hear(node, report, asked, now) or self.phase is Phase.ARMING
                if (
                    report.silent and self._last_round + _QUICK_ROUND < self._next_round
                ):  # so that a dead node is missed
                    self._next_round, urgent = self._last_round + _QUICK_ROUND, True
            case Signal.TIME:
                self._review(now)
                urgent = False
            case Missed(node, reason, confirmed):
                self.view.miss(node, reason, confirmed, now)
            case Signal.OUTPUT:
                self.view.last_output, urgent = now, False
            case Signal.STOP:
                self._stops, self._next_round, self.called_off = self._stops + 1, now, True
            case Signal.CALLED_OFF:
                self.called_off = True
                self.phase = Phase.DONE if self.phase is Phase.PREPARING else self.phase
            case Signal.LEAVE:
                self.leaving = True
            case Launched():
                self._begin(event, now)
            case Swept(node):
                self._sweeping.discard(node)
            case Judged():
                self._on_judged(event, now)
            case Refused():
                self._on_refused(event, now)
        if self.phase in (Phase.FENCING, Phase.BACKING_OFF, Phase.DONE) and self.is_overtaken:
            self.phase = Phase.PREPARING
        if self.phase is Phase.DONE is not before and self.rules.lingers and not self.looks_on:
            self._actions += [self._dismissal(name) for name in self.view.reports]
        self.due = now if urgent else max(self.due, now)
        actions, self._actions = self._actions, []
        return actions

    @property
    def is_overtaken(self) -> bool:
        """The supervisors have made the next attempt. Then that one is followed, and none is made."""
        return not self.looks_on and states.has_sequel(self.view.reports)

    def _dismissal(self, node: str) -> Tell:
        return Tell(node, (Order(Verb.LEAVE, done=self._finished() if self.rules.copies else (), posts=self.posts),))

    def _finished(self) -> tuple[int, ...]:
        return tuple([rank for rank, report in enumerate(self.view.reports.values()) if report.finished])

    def _begin(self, event: Launched, now: float) -> None:
        self._launch, self.number, self.rules = event, event.number, event.rules
        returned = self.view.returned if event.rules.in_place else -inf
        self.view, self.problems = AttemptView(event.reports, event.rules, now), {}
        self.view.returned = returned
        self.phase = Phase.ARMING if event.addresses else Phase.WATCHING
        self.went, self._vouched = (None, -inf) if event.addresses else (now, now)
        self._cause = self._blocked = None
        self.pauses = max(self.pauses, event.rules.pauses)
        self._next_round, self._deadline, self._refused_since = now + _QUICK_ROUND, inf, inf
        self._last_round = now if event.addresses else -inf

    def _review(self, now: float) -> None:
        """One phase may lead straight to the next."""
        self.due = inf
        if self.phase is Phase.ARMING:
            self._arm(now)
        if self.phase is Phase.WATCHING:
            self._watch(now)
        if self.phase is Phase.SWEEPING and not self._sweeping:
            self._conclude(now)
        if self.phase in (Phase.FENCING, Phase.BACKING_OFF):
            self._between_attempts(now)
        if self.phase in _FOLLOWING:
            if now >= self._next_round:
                self._round(now)
            self.due = min(self.due, self._next_round)

    def _arm(self, now: float) -> None:
        view = self.view
        waited = {name: now - max(absence.since, view.returned) for name, absence in view.absent.items()}
        limit = _RECONNECT_WHILE_ARMING + ARMING_A_NODE * len(view.reports)
        gone = {name for name, seconds in waited.items() if seconds > limit}
        ended = {name for name, report in view.reports.items() if report.state not in UNSTARTED} - set(view.absent)
        armed = {name for name, report in view.reports.items() if report.state is NodeState.ARMED}
        if gone or ended:
            self._deadline = self.due = min(self._deadline, now + _OTHER_PROBLEMS_WAIT)
        if self._stops:
            self.phase = Phase.WATCHING
        elif len(armed) == len(view.reports):
            if not self.rules.leased or now - self._all_alive(now) < self.rules.silence_limit / 3:
                self.phase, self.went, self._next_round = Phase.WATCHING, now, now
                self._actions.append(Say(self._launch.announcement))
        elif (gone or ended) and (now >= self._deadline or len(gone | ended | armed) == len(view.reports)):
            self.problems = {name: Problem(view.absent[name].reason) for name in view.reports if name in gone}
            self.problems |= {name: why for name, report in view.reports.items() if (why := _problem(report))}
            self.phase, self.due = Phase.WATCHING, inf
            self._stop(states.first_cause(view.reports) or Cause(Reason.FAILED, min(gone | ended)), now)

    def _watch(self, now: float) -> None:
        reports = self.view.reports
        if not self._cause:
            self.posts = self.rules.notifies and not self.looks_on and not (self.leaving and self._is_last)
            cause = states.first_cause(reports) or (DOWN if self._stops else None)
            if cause := cause or states.rebooted(reports) or self._keeps_from_starting(now):
                self._stop(cause, now)
        self.due = self.view.ends_at(self._cause, now)
        if now >= self.due:
            self._sweep(now)
        elif self.leaving and not self._cause and self.went is not None:
            if all(report.started for report in reports.values()) or now - self.went > _RECONNECT_WHILE_ARMING:
                self.phase = Phase.LEFT

    def _keeps_from_starting(self, now: float) -> Cause | None:
        """A node that missed the start gets no lease while another is lost, and finished nodes judge nobody."""
        view = self.view
        if self.went is None or not any(report.state is NodeState.ARMED for report in view.reports.values()):
            return None
        waited = now - max(self.went, view.returned, self._all_alive(now))
        if not self.rules.leased or waited < self.rules.patience:
            return None
        unfinished = (name for name, report in view.reports.items() if not report.finished)
        return Cause(Reason.LOST, min(unfinished, key=lambda name: view.alive.get(name, -inf)))

    def _stop(self, cause: Cause, now: float) -> None:
        self._cause, self._next_round = cause, now
        over = self.is_overtaken or all(report.over for report in self.view.reports.values())
        if not (self.problems or self.looks_on or over):
            why = _in_words(cause, self.view.reports)
            self._actions.append(Say(f"{why}: stopping every node." if why else "Stopping…"))

    def _sweep(self, now: float) -> None:
        """Ends what supervisors that are gone or frozen have left, and lets the others go."""
        self.phase, self.due = Phase.SWEEPING, inf
        for name, report in self.view.reports.items() if not self.looks_on else ():
            if report.state in FINAL:
                self._actions += [] if self.rules.lingers else [self._dismissal(name)]
            elif name not in self.view.absent:
                self._cause = self._cause or Cause(Reason.LOST, name)
                self._sweeping.add(name)
                self._actions.append(Sweep(name, self._cause))
        self._next_round = now + _QUICK_ROUND

    def _conclude(self, now: float) -> None:
        reports = self.view.reports
        self.called_off |= any(report.cause and report.cause.on_purpose for report in reports.values())
        failed = self._cause and states.run_state(reports) is not RunState.SUCCEEDED
        if failed and not self.called_off and now < self.view.all_heard_at:  # this machine was away during the sweep
            self.due = self.view.all_heard_at
            return
        again = failed and not self.called_off and not self.looks_on and self.number < self.last_attempt
        self.phase = Phase.JUDGING if again or self.is_overtaken else Phase.DONE

    def _on_judged(self, event: Judged, now: float) -> None:
        if self.is_overtaken:
            self.phase = Phase.PREPARING
            return
        if event.hopeless:
            self.phase = Phase.DONE
            self._block(Problem("every node has failed twice with the same error"), last=True)
            return
        self.phase, self._deadline, self._next_round = Phase.FENCING, now, now
        self._actions.append(Say(f"Attempt {self.number} failed{event.summary or '.'}"))
        wait = self._dead_by() - now
        if wait > 0:
            limit = f", for {duration(wait)} at most (peer_timeout and stop_grace)" if wait < inf else ""
            self._actions.append(Say(f"Waiting until {self._unknown()} is known to have stopped{limit}."))

    def _between_attempts(self, now: float) -> None:
        if self.called_off or self.leaving:
            self.phase = Phase.DONE if self.called_off else Phase.LEFT
        elif self.phase is Phase.FENCING:
            self._fence(now)
        elif now >= self._deadline:
            self.phase = Phase.PREPARING
        else:
            self.due = self._deadline

    def _fence(self, now: float) -> None:
        self.due = self._dead_by()
        if states.run_state(self.view.reports) is RunState.SUCCEEDED:  # as those that were away turn out to have
            self.phase = Phase.DONE
        elif now >= self.due:
            self._back_off(now)
        elif (
            self.due == inf
            and not self.view.offline
            and now > max(self._deadline, self.view.returned) + self.rules.patience
        ):
            self.phase = Phase.DONE
            fix = "Bring it back and run `orch restart`, or pass --force if you know that it is off."
            self._block(Problem(f"{self._unknown()} cannot be reached, and may still be running", fix), last=True)

    def _back_off(self, now: float) -> None:
        pause = replace(self.rules, pauses=self.pauses).pause
        self.phase, self.pauses = Phase.BACKING_OFF, self.pauses + 1
        self._deadline = self.due = now + pause
        self._actions.append(Say(f"Restarting in {duration(pause)}."))

    def _on_refused(self, event: Refused, now: float) -> None:
        """A restart is spent on nodes that cannot be reached only once others have answered for a whole time-out."""
        self._refused_since = min(self._refused_since, now) if event.unreachable and not event.offline else inf
        if event.unreachable and now - self._refused_since < self.rules.patience:
            self.phase, self._deadline = Phase.BACKING_OFF, now + _RECONNECT_PAUSE
            self._block(event.problem)
            return
        self.last_attempt, self._refused_since = self.last_attempt - 1, inf
        self._block(event.problem, last=self._is_last)
        if self.number < self.last_attempt:
            self._back_off(now)
        else:
            self.phase = Phase.DONE

    def _block(self, problem: Problem, last: bool = False) -> None:
        if last or problem != self._blocked:
            words = "Not restarting" if last else "Cannot restart yet"
            self._actions.append(Blocked(replace(problem, message=f"{words}: {problem.message}")))
        self._blocked = problem

    @property
    def _is_last(self) -> bool:
        return self.number >= self.last_attempt

    def _dead_by(self) -> float:
        if self.went is None:
            return -inf
        return fencing.dead_by(self.view.reports, self.rules, self.view.stopped, self._vouched)

    def _unknown(self) -> str:
        return ", ".join(name for name, report in self.view.reports.items() if not report.over)

    def _all_alive(self, now: float) -> float:
        """The last moment at which every unfinished node was alive and not stopping."""
        unfinished = (name for name, report in self.view.reports.items() if not report.finished)
        return min((self.view.alive.get(name, -inf) for name in unfinished), default=now)

    def _round(self, now: float) -> None:
        """Finished nodes are asked too: their answers show that it is not this machine that is cut off.

        While all is well, they are asked only now and then.
        """
        view, alive = self.view, self._all_alive(now)
        done, is_judged = self._finished(), self.phase in (Phase.FENCING, Phase.BACKING_OFF)
        takes_over = is_judged and self._spares >= len(view.reports)  # its next attempt may need none of these nodes
        go = self._go(now) if self.went is not None and not self._cause else None
        slowest = min(self.rules.silence_limit / 6, _SLOWEST_ROUND_IF_POSTING if self.posts else _SLOWEST_ROUND)
        is_troubled = self._cause or view.absent or any(each.silent or each.paused for each in view.reports.values())
        awaits_proof = self.phase is Phase.ARMING and all(r.state is NodeState.ARMED for r in view.reports.values())
        pause = _QUICK_ROUND if is_troubled or awaits_proof else min(slowest, _GO_AGAIN + 2 * go.lead if go else inf)
        steady = not is_troubled and self.phase is not Phase.ARMING
        if now < self._last_round + pause and not (is_troubled or now == self.went):
            self._next_round = self._last_round + pause if steady else now + _QUICK_ROUND
            return
        for name, report in view.reports.items():
            orders: list[Order] = []
            if self._cause:
                stop = Order(Verb.STOP, self._cause, force=self._stops > 1, takes_over=takes_over)
                orders.append(replace(stop, posts=self.posts, posted=self.posts and is_judged))
            elif self._launch.addresses or report.state not in UNSTARTED:  # or else it is left to expire
                proof = None
                if self.rules.leased and report.clock is not None and alive > -inf:
                    proof = report.clock - max(0.0, view.heard[name] - alive)
                    self._vouched = max(self._vouched, alive)
                orders.append(Order(Verb.WAIT, proof=proof, done=done, posts=self.posts))
            if go and report.state is NodeState.ARMED:
                orders.append(replace(go, at=go.at + (report.offset or 0.0)))
            if report.silent and view.last_output > self._last_round:
                orders.append(Order(Verb.OUTPUT))
            self._actions.append(Tell(name, () if self.looks_on else tuple(orders)))
        self._last_round = now
        self._next_round = now + (pause if steady else _QUICK_ROUND)

    def _go(self, now: float) -> Order | None:
        reports = self.view.reports.values()
        if not self._launch.addresses or not any(report.state is NodeState.ARMED for report in reports):
            return None
        lead, ports = _LEAD_A_NODE * len(reports), ranges.pack(report.port for report in reports)
        go = Order(Verb.GO, addresses=ranges.pack(self._launch.addresses), ports=ports, lead=lead)
        copiers = ranges.pack(report.copier_port for report in reports)
        return replace(go, at=self._launch.epoch + now + lead, copier_ports=copiers)


def _problem(report: Report) -> Problem | None:
    if report.lost or report.frozen:
        return Problem("its supervisor was lost while it armed", "Try again.")
    return report.problem


def _in_words(cause: Cause, reports: states.Reports) -> str:
    if cause.kind is Reason.HANG and cause.detail:
        return "Ranks have waited for collective_timeout; saving the stacks"
    if cause == states.rebooted(reports):
        return "A node was lost"
    return {
        Reason.FAILED: "A node failed",
        Reason.LOST: "A node stayed silent past peer_timeout",
        Reason.HANG: "No output for hang_timeout; saving the stacks",
        Reason.SIGNAL: f"The supervisor on {cause.node} was told to end",
        Reason.TIME_LIMIT: "The time_limit is reached",
        Reason.EXPIRED: f"{cause.node} was never told to start",
    }.get(cause.kind, "")
