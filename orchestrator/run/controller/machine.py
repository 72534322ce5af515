"""What a controller does about a run that it follows. Pure: `driver` performs the actions.

The nodes make every attempt by themselves, so a controller decides none. It mirrors, explains, and passes on what one
node knows and another cannot hear. The controller that launched the run, its **owner**, also introduces the supervisors
to each other, clears up after one that has died, takes its node back into the pool, and breaks a tie in their vote.

    Phase     It goes on when                                    To
    --------  -------------------------------------------------  --------
    WATCHING  the attempt has ended on every node within reach   SWEEPING
              the user leaves, and the job has started           LEFT
    SWEEPING  what dead supervisors have left is gone            BETWEEN
    BETWEEN   the nodes have agreed on a later attempt           NEXT, and with `follow` to WATCHING
              no attempt follows                                 DONE
              the user leaves                                    LEFT

It speaks in rounds, each of which tells every node all that it should know, so a lost order needs no memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import inf

from orchestrator.node import ranges
from orchestrator.node.protocol.orders import Directory, Order, Standing, Verb
from orchestrator.node.protocol.pool import Ending, Result
from orchestrator.node.protocol.roles import machine_of
from orchestrator.node.protocol.rules import Rules
from orchestrator.node.protocol.runs import DOWN, FINAL, Cause, Problem, Reason, Report
from orchestrator.run.controller.attempt_view import AttemptView
from orchestrator.run.state import attempt_state, pool_state
from orchestrator.run.state.attempt_state import RunState

_QUICK_ROUND = 1.0  # seconds between rounds while anything is changing
_SLOWEST_ROUND = 10.0
_AWAY_AFTER = 5.0  # a controller that wakes so much later than it meant to was asleep
_REJOIN_PAUSE = 10.0
_REJOIN_TRIES = 3


class Phase(Enum):
    """The steps of following an attempt. The table at the top of this file gives the transitions."""

    WATCHING = auto()
    SWEEPING = auto()
    BETWEEN = auto()
    NEXT = auto()
    DONE = auto()
    LEFT = auto()


class Signal(Enum):
    """The events that carry no data."""

    TIME = auto()  # `due` has come
    OUTPUT = auto()
    STOP = auto()  # the user's; a second one skips the grace
    LEAVE = auto()  # once the job has started, go without stopping it


@dataclass(frozen=True)
class Reported:
    """Event: a node has told of its part in an attempt, of its standing, or of both."""

    node: str
    attempt: int
    report: Report | None = None
    standing: Standing | None = None


@dataclass(frozen=True)
class Missed:
    """Event: a node has not answered."""

    node: str
    reason: str
    confirmed: bool  # a new connection has failed too


@dataclass(frozen=True)
class Swept:
    """Event: a `SweepNode` has ended, well or not."""

    node: str


@dataclass(frozen=True)
class Rejoined:
    """Event: a `Rejoin` has ended, well or not."""

    node: str
    standing: Standing | None  # None where it could not be done


@dataclass(frozen=True)
class Tell:
    """Action: poll a node, with these orders. The answer may wait for `wait` seconds for something to happen."""

    node: str
    orders: tuple[Order, ...] = ()
    wait: float = 0.0


@dataclass(frozen=True)
class SweepNode:
    """Action: end the processes that a dead or frozen supervisor has left."""

    node: str
    cause: Cause


@dataclass(frozen=True)
class Rejoin:
    """Action: start a new supervisor on a node that has lost its own."""

    node: str
    missed_attempt: int


@dataclass(frozen=True)
class Say:
    """Action: show the user a line."""

    message: str


class Announce(Enum):
    """Actions: show the user a line that the driver words from the records."""

    START = auto()  # of the attempt
    FAILURE = auto()  # of an attempt that another may follow


@dataclass(frozen=True)
class Ownership:
    """What only the controller that launched a run knows."""

    generation: int
    first_attempt: int
    addresses: Mapping[str, str]  # of the pool, in its order


ControlEvent = Signal | Reported | Missed | Swept | Rejoined
ControlAction = Tell | SweepNode | Rejoin | Say | Announce


class ControllerMachine:
    """A controller's state machine. Give `step` each event, and `Signal.TIME` whenever the time `due` has come."""

    def __init__(self, rules: Rules, known: Standing, ownership: Ownership | None) -> None:
        """Start from the `known` standing. Without `ownership` it only reads, and gives no order."""
        self.phase = Phase.NEXT
        self.due = inf
        self.number = 0  # of the attempt that it follows
        self.view = AttemptView({}, rules, 0.0)
        self.standing = known
        self.standings: dict[str, Standing] = {}  # the last of each node
        self.is_leaving = False
        self.unintroduced: dict[str, Problem] = {}  # members that were lost before they could be told of the others

        self._rules = rules
        self._ownership = ownership
        self._nodes: list[str] = []  # the members, and then the spares
        self._missed: dict[str, float] = {}  # the nodes that do not answer, and since when
        self._stops = 0  # how often the user has asked to stop
        self._cause: Cause | None = None  # why the attempt is ending
        self._has_announced_start = False
        self._said_waiting = ""
        self._outdated_at = inf  # when a later attempt was first heard of
        self._ended_at = inf  # when the attempt was taken for ended
        self._over_at = inf  # when it became clear that none follows
        self._last_round = -inf
        self._next_round = inf
        self._sweeping: set[str] = set()
        self._rejoin_at: dict[str, float] = {}  # infinite while it is being done
        self._rejoin_failures: dict[str, int] = {}
        self._last_rejoined_in: dict[str, int] = {}  # the attempt, for nodes that had given up waiting
        self._actions: list[ControlAction] = []

    def follow(self, number: int, reports: attempt_state.Reports, spares: list[str], now: float, is_new: bool) -> None:
        """Turn to an attempt. Only the start of one that `is_new` to the user is announced."""
        returned = self.view.returned
        self.phase = Phase.WATCHING
        self.number = number
        self.view = AttemptView(reports, self._rules, now)
        self.view.returned = returned
        self._nodes = [*reports, *spares]
        self._cause = None
        self._has_announced_start = not is_new
        self._outdated_at = inf
        self._ended_at = inf
        self._over_at = inf
        self._next_round = now
        self.due = now

    def give_up_on_next(self) -> None:
        """End with this attempt: the next was agreed, but the run has ended, and no node within reach has begun it."""
        self.phase = Phase.DONE

    def step(self, event: ControlEvent, now: float) -> list[ControlAction]:
        """Take an event, and return what the driver must do."""
        if now - self.due > _AWAY_AFTER:
            self.view.returned = now
        is_urgent = True
        match event:
            case Signal.TIME:
                self._review(now)
                is_urgent = False
            case Signal.OUTPUT:
                self.view.last_output = now
                is_urgent = False
            case Signal.STOP:
                self._stops += 1
                self._next_round = now
            case Signal.LEAVE:
                self.is_leaving = True
            case Reported():
                is_urgent = self._hear(event, now)
            case Missed(node, reason, confirmed):
                self._missed.setdefault(node, now)
                if node in self.view.reports:
                    self.view.miss(node, reason, confirmed, now)
            case Swept(node):
                self._sweeping.discard(node)
            case Rejoined():
                self._on_rejoined(event, now)
        self.due = now if is_urgent else max(self.due, now)
        actions = self._actions
        self._actions = []
        return actions

    @property
    def is_superseded(self) -> bool:
        """True for an owner whose run someone has restarted by hand."""
        return self._ownership is not None and self.standing.generation > self._ownership.generation

    def _hear(self, event: Reported, now: float) -> bool:
        """Take a node's report and standing. Returns whether there is anything to decide."""
        is_news = self._missed.pop(event.node, None) is not None
        if event.standing:
            is_news = is_news or event.standing != self.standings.get(event.node)
            self.standings[event.node] = event.standing
        if event.report and event.attempt == self.number and event.node in self.view.reports:
            is_news = self.view.hear(event.node, event.report, now) or is_news
            if event.report.silent:  # so that a dead node is soon missed here too
                self._next_round = min(self._next_round, self._last_round + _QUICK_ROUND)
                is_news = True
        return is_news

    def _on_rejoined(self, event: Rejoined, now: float) -> None:
        self._rejoin_at[event.node] = now + _REJOIN_PAUSE
        if event.standing:
            self._rejoin_failures.pop(event.node, None)
            self.standings[event.node] = event.standing
            self._next_round = now
        else:
            self._rejoin_failures[event.node] = self._rejoin_failures.get(event.node, 0) + 1

    def _review(self, now: float) -> None:
        """Go through as many phases as the reports allow, and then start a round if one is due."""
        self.due = inf
        may_go_on_unheard = len(self._nodes) - len(self._answers()) >= len(self.view.reports)
        self.standing = pool_state.merged(self.standing, self._answers().values(), may_go_on_unheard)
        if self.standing.attempt > self.number and not self.is_superseded:
            self._outdated_at = min(self._outdated_at, now)
        if self.phase is Phase.WATCHING:
            self._watch(now)
        if self.phase is Phase.SWEEPING and not self._sweeping:
            self._conclude(now)
        self._take_nodes_back(now)
        self._break_tie(now)
        if self.phase is Phase.BETWEEN:
            self._between_attempts(now)
        if self.phase not in (Phase.DONE, Phase.LEFT):
            if now >= self._next_round:
                self._round(now)
            self.due = min(self.due, self._next_round)

    def _watch(self, now: float) -> None:
        """Announce the attempt's start, look out for its end, and let the user leave once it runs everywhere."""
        reports = self.view.reports
        has_started = attempt_state.has_started(reports)
        if has_started and not self._has_announced_start:
            self._has_announced_start = True
            self._actions.append(Announce.START)
        if not self._cause:
            self._look_for_cause(has_started, now)

        self.due = min(self.view.ends_at(self._cause, now), self._outdated_at + self._rules.timings.parting)
        if now >= self.due:
            self._sweep(now)
        elif self.is_leaving and has_started and not self._stops:
            # A role that waits for its service needs no controller to start, and may wait for long.
            if all(report.started or report.waits_for or name in self.view.absent for name, report in reports.items()):
                self.phase = Phase.LEFT

    @property
    def _has_later_attempt(self) -> bool:
        return self._outdated_at < inf

    def _has_tried_every_node(self) -> bool:
        return all(name in self.standings or name in self._missed for name in self._nodes)

    def _look_for_cause(self, has_started: bool, now: float) -> None:
        reports = self.view.reports
        cause = attempt_state.first_cause(reports) or attempt_state.rebooted(reports)
        if not has_started and not cause:
            self._note_unintroduced(now)
        if not cause and (self._stops or self.unintroduced):
            cause = DOWN
        if not cause:
            return
        self._cause = cause
        self._next_round = now
        is_over = all(report.over for report in reports.values()) or self._has_later_attempt
        if self._ownership and not is_over and (has_started or self._stops):
            why = _in_words(cause, reports)
            self._actions.append(Say(f"{why}: stopping every node." if why else "Stopping…"))

    def _note_unintroduced(self, now: float) -> None:
        """Give up a launch whose supervisors could not all be told of each other; they would only wait."""
        if not self._ownership or self.is_superseded:
            return
        timings = self._rules.timings
        digest = self._directory().digest
        limit = timings.least_patience + timings.introduction_a_node * len(self._nodes)
        for name, absence in self.view.absent.items():
            known = self.standings.get(name, Standing())
            knows_nobody = known.directory == Directory().digest
            is_waiting = known.is_live and knows_nobody and known.directory != digest
            absent_for = now - max(absence.since, self.view.returned)
            if is_waiting and absent_for > limit and not self._rejoin_at:
                self.unintroduced[name] = Problem(absence.reason)

    def _sweep(self, now: float) -> None:
        """End what supervisors that are gone or frozen have left."""
        self.phase = Phase.SWEEPING
        self.due = inf
        for name, report in self.view.reports.items():
            is_unsupervised = report.state not in FINAL and (report.lost or report.frozen)
            if self._ownership and is_unsupervised and name not in self.view.absent:
                self._cause = self._cause or Cause(Reason.LOST, name)
                self._sweeping.add(name)
                self._actions.append(SweepNode(name, self._cause))

    def _conclude(self, now: float) -> None:
        """Take the attempt for ended, and announce its failure if another may follow."""
        has_failed = attempt_state.run_state(self.view.reports) not in (RunState.SUCCEEDED, RunState.STOPPED)
        is_wanted = bool(self._stops or (self._cause and self._cause.on_purpose))
        if has_failed and self._cause and not is_wanted and now < min(self.view.all_heard_at, self._outdated_at):
            self.due = self.view.all_heard_at  # this machine was away, and some node has not had time to answer
            return
        self.phase = Phase.BETWEEN
        self._ended_at = now
        self._next_round = now
        has_started = attempt_state.has_started(self.view.reports)
        is_restartable = self._has_later_attempt or (self._may_restart() and (has_started or self.number > 1))
        if has_failed and not is_wanted and is_restartable:
            self._actions.append(Announce.FAILURE)

    def _between_attempts(self, now: float) -> None:
        if self._has_later_attempt:
            self.phase = Phase.NEXT
            return
        if not self._has_tried_every_node():
            return
        if self._may_restart() and (self.standing.is_live or self._is_taking_nodes_back()):
            self._wait_for_restart()
        else:
            self._wait_for_supervisors_to_leave(now)

    def _wait_for_restart(self) -> None:
        waits_for = self.standing.waits_for
        if waits_for and waits_for != self._said_waiting:
            self._actions.append(Say(f"Cannot restart yet: {waits_for}."))
        self._said_waiting = waits_for
        if self.is_leaving:
            self.phase = Phase.LEFT

    def _wait_for_supervisors_to_leave(self, now: float) -> None:
        """Wait a moment before the end, so that the next run finds the nodes free."""
        self._over_at = min(self._over_at, now)
        self.due = self._over_at + self._rules.timings.parting
        is_any_left = any(standing.is_live for standing in self._answers().values()) and not self.is_superseded
        if now >= self.due or not is_any_left:
            self.phase = Phase.DONE

    def _may_restart(self) -> bool:
        """True unless it is known that no attempt follows this one."""
        if self._stops or self.is_superseded or self.standing.ending or self._is_launch_refused():
            return False
        has_succeeded = attempt_state.run_state(self.view.reports) is RunState.SUCCEEDED
        return pool_state.may_follow(self.standing, self.view.reports) and not has_succeeded

    def _is_launch_refused(self) -> bool:
        """True if the owner tells its user that nothing was started. A node with a full disk may store no ending."""
        reports = self.view.reports.values()
        is_own_first = self._ownership is not None and self.number == self._ownership.first_attempt
        has_refused = any(report.problem for report in reports) and not any(report.started for report in reports)
        return bool(self.unintroduced) or (is_own_first and has_refused)

    # The owner's duties.

    def _take_nodes_back(self, now: float) -> None:
        for name in self._without_supervisor():
            if now >= self._rejoin_at.get(name, -inf):
                self._rejoin_at[name] = inf
                if self.standings[name].ending:
                    self._last_rejoined_in[name] = self.number
                self._actions.append(Rejoin(name, missed_attempt=max(self.number, self.standing.attempt)))

    def _break_tie(self, now: float) -> None:
        """Give a member the casting vote if half of the pool is gone. It is given only once for an attempt."""
        if not self._ownership or self.standing.tie_breaker or self.standing.attempt != self.number:
            return
        gone = [name for name, since in self._missed.items() if now - since >= self._rules.timings.silent_after]
        answers = self._answers()
        members_left = [name for name in self.view.reports if name in answers and answers[name].is_live]
        is_member_gone = any(name in self.view.reports for name in gone)
        if is_member_gone and members_left and 2 * len(gone) >= len(self._nodes):
            self.standing = replace(self.standing, tie_breaker=members_left[0])

    def _is_taking_nodes_back(self) -> bool:
        """True while a new supervisor is being started on some node, or will be tried again."""
        if inf in self._rejoin_at.values():
            return True
        return any(self._rejoin_failures.get(name, 0) < _REJOIN_TRIES for name in self._without_supervisor())

    def _without_supervisor(self) -> list[str]:
        """Return the nodes that answer, and whose supervisor should be started anew."""
        if not self._ownership or not self._may_restart():
            return []
        found = []
        for name, standing in self._answers().items():
            if standing.is_live and not standing.is_frozen:
                continue
            if pool_state.is_final(standing) or (standing.ending and self._has_waited_twice(name)):
                continue
            # A job may outlive its supervisor. It is left alone for as long as the attempt goes on.
            report = self.view.reports.get(name)
            may_be_training = report is not None and not report.over and self.phase in (Phase.WATCHING, Phase.SWEEPING)
            if not may_be_training:
                found.append(name)
        return found

    def _has_waited_twice(self, name: str) -> bool:
        """True for a node that was taken back once after it gave up, while a member still does not answer."""
        is_member_away = any(member in self._missed for member in self.view.reports)
        return is_member_away and self._last_rejoined_in.get(name) == self.number

    def _directory(self) -> Directory:
        """Return where every supervisor of the pool listens, as far as they have said."""
        assert self._ownership
        standings = [self.standings.get(name, Standing()) for name in self._ownership.addresses]
        return Directory(
            addresses=ranges.pack(self._ownership.addresses.values()),
            ports=ranges.pack(each.port for each in standings),
            copier_ports=ranges.pack(each.copier_port for each in standings),
        )

    # Rounds.

    def _round(self, now: float) -> None:
        """Ask every node how it stands. While all is well, that is done only now and then."""
        orders = self._orders(now) if self._ownership else []
        introduction = self._introduction()
        # Between attempts the answer waits for news, but comes back before the next round.
        wait = 0.9 * _QUICK_ROUND if self.phase is Phase.BETWEEN else 0.0
        is_introducing = False
        for name in self._nodes:
            if introduction and self._needs_introduction(name, introduction):
                is_introducing = True
                self._actions.append(Tell(name, (introduction, *orders)))
            else:
                self._actions.append(Tell(name, tuple(orders), wait))

        self._last_round = now
        if self._is_calm() and not is_introducing:
            self._next_round = now + min(self._rules.silence_limit / 6, _SLOWEST_ROUND)
        else:
            self._next_round = now + _QUICK_ROUND

    def _needs_introduction(self, name: str, introduction: Order) -> bool:
        """True if the node's supervisor lacks the present directory of the pool."""
        standing = self.standings.get(name)
        if not standing or not standing.is_live or not introduction.directory:
            return False
        return standing.directory != introduction.directory.digest

    def _is_calm(self) -> bool:
        """True while the job runs on every member, and all hear each other."""
        if self.phase is not Phase.WATCHING or self._cause or self.view.absent:
            return False
        return all(report.started and not report.silent and not report.paused for report in self.view.reports.values())

    def _introduction(self) -> Order | None:
        """Return the order that tells a supervisor of the others, once every node has answered or been missed."""
        if not self._ownership or not self._has_tried_every_node():
            return None
        return Order(Verb.INTRODUCE, self._ownership.generation, directory=self._directory())

    def _orders(self, now: float) -> list[Order]:
        """Return what every supervisor should know, in case the network between them is broken."""
        assert self._ownership
        generation = self._ownership.generation
        reports = self.view.reports
        if self._stops or self.unintroduced:
            return [Order(Verb.CALL_OFF, generation, cause=DOWN, force=self._stops > 1)]
        if pool_state.is_final(self.standing):
            return [Order(Verb.END, generation, ending=self.standing.ending)]
        if attempt_state.run_state(reports) is RunState.SUCCEEDED and now > self._ended_at:
            # No coordinator has heard every node finish. The nodes that this cannot reach will give up in their time.
            ending = Ending(Result.SUCCEEDED, self.number)
            return [Order(Verb.END, generation, ending=ending)]
        orders = []
        if self.standing.tie_breaker:
            node = self.standing.tie_breaker
            orders.append(Order(Verb.BREAK_TIE, generation, attempt=self.standing.attempt, node=node))
        # While it is armed, the coordinator waits a moment for other nodes' problems, so that all are named.
        is_arming = not attempt_state.has_started(reports)
        if self._cause and not (is_arming and self._cause.kind is Reason.FAILED):
            orders.append(Order(Verb.STOP_ATTEMPT, generation, attempt=self.number, cause=self._cause))
        return orders

    def _answers(self) -> dict[str, Standing]:
        """Return the last standing of each node that still answers."""
        return {name: told for name, told in self.standings.items() if name not in self._missed}


def _in_words(cause: Cause, reports: attempt_state.Reports) -> str:
    """Return why an attempt is ending, or nothing where the user has asked for that."""
    if cause.kind is Reason.HANG and cause.detail:
        return "Ranks have waited for collective_timeout; saving the stacks"
    if cause.kind is Reason.NAN:
        return "The loss has stayed NaN or infinite (on_nan)"
    if cause == attempt_state.rebooted(reports):
        return "A node was lost"
    node = machine_of(cause.node or "")
    return {
        Reason.FAILED: "A node failed",
        Reason.LOST: "A node stayed silent for too long",
        Reason.HANG: "No output for hang_timeout; saving the stacks",
        Reason.SIGNAL: f"The supervisor on {node} was told to end",
        Reason.TIME_LIMIT: "The time_limit is reached",
        Reason.DRAIN: f"{node} is being drained",
        Reason.EXPIRED: f"{node} was never told to start",
    }.get(cause.kind, "")
