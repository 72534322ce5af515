"""Runs the machine in `machine.py`: feeds it what the nodes and the user do, and performs its actions."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from orchestrator.errors import NodeError, OrchError
from orchestrator.events import Reporter
from orchestrator.hosts import fold_machines
from orchestrator.node import clock
from orchestrator.node.protocol.orders import Holdings, ListRuns, Standing, Sweep
from orchestrator.node.protocol.runs import ACTIVE, Cause, NodeState
from orchestrator.node.threads import in_background
from orchestrator.plan.model import Plan
from orchestrator.remote.connector import Connector
from orchestrator.remote.fleet import Outcomes, in_parallel
from orchestrator.remote.session import Session
from orchestrator.run.controller.live_warnings import LiveWarnings
from orchestrator.run.controller.machine import (
    Announce,
    ControlAction,
    ControlEvent,
    ControllerMachine,
    Ownership,
    Phase,
    Rejoin,
    Rejoined,
    Reported,
    Say,
    Signal,
    SweepNode,
    Swept,
    Tell,
)
from orchestrator.run.controller.mirror import NodeMirror
from orchestrator.run.observe import announcements
from orchestrator.run.records import adoption, hardware_faults
from orchestrator.run.records.runs import Attempt, Run
from orchestrator.run.state import attempt_state

_TICK = 0.5  # the longest wait for an event, and the shortest time between two saves of the records
_SAVE_SECONDS_A_NODE = 0.02  # saving takes longer with more nodes, so it is then done less often
_LONGEST_BETWEEN_SAVES = 4.0
_LISTING_PATIENCE = 3.0


class OwnedPool(Protocol):
    """What a controller needs of the pool that it has launched. `submit.enrolling.Pool` is one."""

    @property
    def enrolments(self) -> Mapping[str, object]: ...

    @property
    def generation(self) -> int: ...

    @property
    def ownership(self) -> Ownership: ...

    @property
    def needs_relay(self) -> bool: ...

    def take_back(self, run: Run, session: Session, missed_attempt: int) -> Standing | None: ...


class Controller:
    """Follows one run, attempt after attempt. Call `follow`, then `steps` or `stay`, and `close` at the end."""

    def __init__(self, run: Run, connector: Connector, reporter: Reporter, pool: OwnedPool | None = None) -> None:
        """Make a controller. Given the `pool` that it has launched, it is the run's owner; otherwise it only reads."""
        self.run = run
        self.machine = ControllerMachine(run.rules, run.standing(), pool.ownership if pool else None)
        self.attempt = Attempt(run, 0)
        self.leave = threading.Event()  # once it is set, and the job has started, `steps` ends
        self.output_ready = threading.Event()
        self.interrupts = 0  # how often the user has pressed Ctrl-C

        self._connector = connector
        self._reporter = reporter
        self._pool = pool
        self._events: queue.SimpleQueue[ControlEvent] = queue.SimpleQueue()
        self._mirrors: dict[str, NodeMirror] = {}
        self._warnings: LiveWarnings | None = None
        self._saved: object = None  # the view that was last saved, and its count of changes
        self._saved_at = 0.0

    def follow(
        self,
        attempt: Attempt,
        sessions: Mapping[str, Session] | None = None,
        standings: Mapping[str, Standing] | None = None,
        is_new: bool = False,
    ) -> None:
        """Turn to an attempt. `standings` are the nodes' answers to their enrolment."""
        reports = attempt.states()
        pool = self._pool.enrolments if self._pool else [*self._mirrors, *self.machine.standing.spares]
        spares = [name for name in dict.fromkeys(pool) if name not in reports]
        for name in [*reports, *spares]:
            if name not in self._mirrors:
                self._mirrors[name] = self._new_mirror(name, (sessions or {}).get(name))
            self._mirrors[name].follow(attempt, reports.get(name))
        self.attempt = attempt
        self._warnings = LiveWarnings(attempt, self._mirrors, self._reporter)
        self.machine.follow(attempt.number, reports, spares, clock.now(), is_new)
        for name, standing in (standings or {}).items():
            self._feed(Reported(name, attempt.number, standing=standing))

    def skip_old_notices(self) -> None:
        """Leave unsaid what happened in the attempt before now, for a command that only waits for what comes next."""
        if self._warnings:
            self._warnings.skip_old_notices(self.machine.view.reports)

    def steps(self) -> Iterator[None]:
        """Follow the run until it has ended, or the user leaves. It yields often, for the caller to show output."""
        while self.machine.phase not in (Phase.DONE, Phase.LEFT):
            self._step()
            yield
        if self.machine.phase is Phase.DONE:
            self._finish_output()
            self._wind_up()
        self._save_and_warn()

    def stay(self, until_started: bool = False) -> None:
        """Follow the run as its owner. Ctrl-C stops it, a second one kills it, and a third waits no longer."""
        while True:
            try:
                for _ in self.steps():
                    if until_started and self._has_started_or_ended():
                        return
                return
            except KeyboardInterrupt:
                if self.interrupts >= 2:
                    raise
                self.interrupt()

    def interrupt(self) -> None:
        """Act on Ctrl-C: the first stops the job, and the second kills it."""
        self.interrupts += 1
        self._events.put(Signal.STOP)
        if self.interrupts == 1:
            self._say("Press Ctrl-C again to kill the job without waiting.")

    def close(self) -> None:
        for mirror in self._mirrors.values():
            mirror.close()

    def _has_started_or_ended(self) -> bool:
        return self.machine.phase is not Phase.WATCHING or attempt_state.has_started(self.machine.view.reports)

    def _new_mirror(self, name: str, session: Session | None) -> NodeMirror:
        return NodeMirror(
            name,
            generation=self._pool.generation if self._pool else None,
            connector=self._connector,
            post=self._events.put,
            session=session,
            on_relay=self._relay if self._pool and self._pool.needs_relay else None,
        )

    def _relay(self, node: str, line: str) -> None:
        if node in self._mirrors:
            self._mirrors[node].pass_on(line)

    def _step(self) -> None:
        """Wait a moment for events, feed them to the machine, and save the records now and then."""
        machine = self.machine
        phase_before = machine.phase
        self._handle_events(wait=min(_TICK, max(0.0, machine.due - clock.now())))
        if self.leave.is_set() and not machine.is_leaving:
            self._feed(Signal.LEAVE)
        if clock.now() >= machine.due:
            self._feed(Signal.TIME)

        interval = min(max(_TICK, _SAVE_SECONDS_A_NODE * len(self._mirrors)), _LONGEST_BETWEEN_SAVES)
        if machine.phase is not phase_before or time.monotonic() - self._saved_at >= interval:
            self._save_and_warn()
        if machine.phase is Phase.NEXT:
            self._follow_next_attempt()

    def _handle_events(self, wait: float) -> None:
        """Wait for one event, and take those queued behind it. Later ones wait, so that a flood cannot hold it here."""
        with suppress(queue.Empty):
            self._feed(self._events.get(timeout=wait))
            for _ in range(self._events.qsize()):
                self._feed(self._events.get_nowait())

    def _feed(self, event: ControlEvent) -> None:
        for action in self.machine.step(event, clock.now()):
            self._perform(action)
        if event is Signal.OUTPUT:
            self.output_ready.set()

    def _perform(self, action: ControlAction) -> None:
        match action:
            case Tell():
                self._mirrors[action.node].tell(action)
            case SweepNode(node, cause):
                in_background(self._sweep, self.attempt, node, cause)
            case Rejoin():
                in_background(self._rejoin, action)
            case Say(message):
                self._say(message)
            case Announce.START:
                self._complete_plan()
                self._say(announcements.of_start(self.attempt))
            case Announce.FAILURE:
                self._complete_plan()
                self._finish_output()
                self._say(announcements.of_failure(self.attempt))

    def _say(self, message: str) -> None:
        with suppress(OSError):
            self._reporter.note(message)

    def _sweep(self, attempt: Attempt, node: str, cause: Cause) -> None:
        try:
            if session := self._mirrors[node].session:
                report = session.ask(Sweep(attempt.where(node), cause, self.run.cluster.job.stop_grace))
                self._events.put(Reported(node, attempt.number, report))
        except OrchError as error:
            self._reporter.warn(f"{node}: {error.message}", error.fix)
        finally:
            self._events.put(Swept(node))

    def _rejoin(self, action: Rejoin) -> None:
        standing = None
        session = self._mirrors[action.node].session
        try:
            if session and self._pool:
                standing = self._pool.take_back(self.run, session, action.missed_attempt)
            if standing:
                self._say(f"{action.node} is back in the run's pool.")
        except OrchError as error:
            if self._warnings:
                self._warnings.cannot_take_back(action.node, error)
        finally:
            self._events.put(Rejoined(action.node, standing))

    def _follow_next_attempt(self) -> None:
        """Record the attempts that the nodes have made, and turn to the first. It waits until one has its files."""
        self._finish_output()
        last = self.attempt
        with suppress(OrchError, OSError):
            adoption.record_answers(self.run, self._list_attempts(self._mirrors))
        later = [attempt for attempt in self.run.attempts() if attempt.number > last.number]
        if later:
            for message in announcements.of_replacements(last, later[0], self.machine.standing):
                self._say(message)
            self.follow(later[0], is_new=True)
        elif self.machine.standing.is_live:
            self._connect_to_stand_ins()
            time.sleep(0.05)
        else:
            self.machine.give_up_on_next()

    def _connect_to_stand_ins(self) -> None:
        """Reach the spares that were taken in before this controller heard of them. Only they may have the attempt."""
        for replacement in self.machine.standing.replacements:
            if replacement.spare not in self._mirrors:
                mirror = self._new_mirror(replacement.spare, session=None)
                self._mirrors[replacement.spare] = mirror
                mirror.follow(self.attempt, last=None)
                mirror.tell(Tell(replacement.spare))

    def _complete_plan(self) -> None:
        """Ask for the parts of the plan that are missing, as an attempt is recorded once any node has begun it."""
        with suppress(OrchError, OSError):
            planned = {node.name for node in (self.attempt.plan() or Plan(())).nodes}
            if missing := [name for name in self.attempt.names if name not in planned]:
                adoption.complete_plan(self.attempt, self._list_attempts(missing))

    def _list_attempts(self, names: Iterable[str]) -> Outcomes[Holdings]:
        def ask(name: str) -> Holdings:
            session = self._mirrors[name].session
            if not session:
                raise NodeError(name, "no answer")
            if absence := self.machine.view.absent.get(name):
                raise NodeError(name, absence.reason)
            return session.submit(ListRuns(name, self.run.id)).result(patience=_LISTING_PATIENCE)

        return in_parallel({name: partial(ask, name) for name in names})

    def _finish_output(self) -> None:
        """Wait for the rest of the attempt's output, and record how it has ended."""
        since = time.monotonic()
        view = self.machine.view
        ended = [
            name for name, report in view.reports.items() if name not in view.absent and report.state not in ACTIVE
        ]
        for name in ended:
            self._mirrors[name].ask_for_the_rest()
        for name in ended:
            self._mirrors[name].wait_for_the_rest(since)
        self._handle_events(wait=0.0)
        self._save_and_warn()

    def _wind_up(self) -> None:
        """Finish the records of a run that has ended, and say why it is not restarted."""
        self._complete_plan()
        ending = self.machine.standing.ending
        if self._pool and ending and ending.reason:
            with suppress(OSError):
                self._reporter.warn(f"Not restarting: {ending.reason}")
        if self._pool and attempt_state.run_state(self.machine.view.reports) is attempt_state.RunState.SUCCEEDED:
            hardware_faults.forget(map(self.run.node, self.attempt.names))

    def _save_and_warn(self) -> None:
        """Write the records, and warn of what is amiss. No error in either may touch the run."""
        self._saved_at = time.monotonic()
        with suppress(OrchError, OSError):
            self._save()
        with suppress(OrchError, OSError):
            self._warn()

    def _save(self) -> None:
        view = self.machine.view
        self.run.save_standing(self.machine.standing)  # first, so that no reader takes a failure for the run's end
        if (view, view.changes) != self._saved:
            self._saved = (view, view.changes)
            self.attempt.save_states({name: replace(report, clock=None) for name, report in view.reports.items()})

    def _warn(self) -> None:
        machine = self.machine
        arming = [name for name, report in machine.view.reports.items() if report.state is NodeState.ARMING]
        if arming:
            self._reporter.progress(f"waiting for {fold_machines(arming)}")
        if self._warnings:
            self._warnings.review_pool(machine.standings, machine.standing)  # first, as it learns of the spares
            self._warnings.review(machine.view, clock.now())
