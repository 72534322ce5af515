"""Runs a `Control`: feeds it what the nodes and the user do, and performs its actions.

It has a thread of its own, so that neither a slow reader nor a signal can catch it half-way through a start. The slow
steps, preparing and judging, are left to the thread that waits for it.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from orchestrator.errors import OrchError
from orchestrator.events import Reporter
from orchestrator.hosts import fold
from orchestrator.node import clock
from orchestrator.node.frozen import changed
from orchestrator.node.protocol.runs import Arm, Cause, NodeState, Rules
from orchestrator.remote.connector import Connector
from orchestrator.remote.session import Session
from orchestrator.run import stop
from orchestrator.run.control import (
    Blocked,
    Control,
    ControlAction,
    ControlEvent,
    Launched,
    Phase,
    Reported,
    Say,
    Signal,
    Sweep,
    Swept,
    Tell,
)
from orchestrator.run.mirror import NodeMirror
from orchestrator.run.notices import Notices
from orchestrator.run.notify import Notifier
from orchestrator.run.records import Attempt, Run
from orchestrator.run.states import RunState

_TICK, _TICK_A_NODE, _SLOWEST = 0.5, 0.02, 4.0  # keeping the books takes longer with more nodes
OVER = (Phase.DONE, Phase.LEFT)


class Controller:
    def __init__(self, run: Run, machine: Control, generation: int, connector: Connector, reporter: Reporter) -> None:
        self.run, self.machine, self.generation = run, machine, generation
        self.connector, self.reporter = connector, reporter
        self.attempt, self.notifier = Attempt(run, machine.number), Notifier(run, reporter)
        self.since = machine.number + 1  # the attempt at which the user last started the run
        self.leave = threading.Event()
        self.output_ready = threading.Event()
        self.interrupts = 0
        self._events: queue.SimpleQueue[tuple[object, ControlEvent | threading.Event | None]] = queue.SimpleQueue()
        self._mirrors: dict[str, NodeMirror] = {}
        self._notices: Notices | None = None
        self._saved: object = None
        self._moved = threading.Condition()
        self._phase = machine.phase  # as of the last time that all events were handled and saved
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def over(self) -> bool:
        return self.wait_for(*Phase) in OVER

    def follow(
        self,
        attempt: Attempt,
        rules: Rules,
        sessions: Mapping[str, Session] | None = None,
        arms: Mapping[str, Arm] | None = None,
        announcement: str = "",
    ) -> None:
        """With `arms` the nodes are armed and started; without, the attempt is taken as it is."""
        self.hang_up()
        reports, addresses = attempt.states(), tuple(arm.spec.address for arm in (arms or {}).values())

        def post(event: ControlEvent) -> None:
            self._events.put((attempt, event))

        mirrors = {name: NodeMirror(attempt, name, self.generation, self.connector, post) for name in reports}
        self.attempt, self._mirrors = attempt, mirrors
        self._notices = Notices(attempt, mirrors, self.reporter, self._post_stall)
        post(Launched(attempt.number, reports, rules, addresses, time.time() - clock.now(), announcement))
        for name, mirror in mirrors.items():
            mirror.start(reports[name], (sessions or {}).get(name), (arms or {}).get(name))
        self.send(Signal.TIME)

    def send(self, event: ControlEvent) -> None:
        """Returns once it has been handled."""
        handled = threading.Event()
        self._events.put((None, event))
        self._events.put((None, handled))
        while not self._error and not self._patiently(handled):
            pass

    def wait_for(self, *phases: Phase) -> Phase:
        """Ctrl-C stops the run, a second one kills it, and a third waits no longer."""
        while self._phase not in (*phases, *OVER) and not self._error:
            with self._moved:
                if self._phase not in (*phases, *OVER):
                    self._patiently(self._moved)
        if self._error:
            raise self._error
        return self._phase

    def interrupt(self) -> None:
        self.interrupts += 1
        self._events.put((None, Signal.STOP))
        if self.interrupts == 1:
            self.reporter.note("Press Ctrl-C again to kill the job without waiting.")

    def drain(self) -> None:
        since, leaving = time.monotonic(), self.machine.phase is Phase.DONE or not self.machine.rules.lingers
        for name, mirror in self._mirrors.items():
            if name not in self.machine.view.absent:
                mirror.drain(since, leaving)
        self.send(Signal.TIME)

    def hang_up(self) -> None:
        for mirror in self._mirrors.values():
            mirror.close()

    def close(self) -> None:
        self.hang_up()
        self._events.put((None, None))
        self._thread.join(2.0)

    def _post_stall(self, words: str) -> None:
        if self.machine.posts:
            self.notifier.post("stall", RunState.RUNNING, words)

    def _patiently(self, condition: threading.Event | threading.Condition) -> bool:
        try:
            return condition.wait(_TICK)
        except KeyboardInterrupt:
            if self.interrupts >= 2 or self.machine.looks_on:
                raise
            self.interrupt()
            return False

    def _work(self) -> None:
        reviewed = 0.0
        try:
            while (waiters := self._handle_events()) is not None:
                is_due = time.monotonic() - reviewed >= min(max(_TICK, _TICK_A_NODE * len(self._mirrors)), _SLOWEST)
                if waiters or self.machine.phase is not self._phase or is_due:
                    reviewed = time.monotonic()
                    self._keep_books()
                    with self._moved:
                        self._phase = self.machine.phase
                        self._moved.notify_all()
                    if self._phase in OVER:
                        self.output_ready.set()
                for waiter in waiters:
                    waiter.set()
        except BaseException as error:
            self._error = error

    def _handle_events(self) -> list[threading.Event] | None:
        """Returns those who wait for that, or None to end."""
        waiters = []
        with suppress(queue.Empty):
            for taken in range(self._events.qsize() + 1):
                about, event = self._events.get(not taken, min(_TICK, max(0.0, self.machine.due - clock.now())))
                if event is None:
                    return None
                if isinstance(event, threading.Event):
                    waiters.append(event)
                elif about in (None, self.attempt):
                    self._feed(event)
        if self.leave.is_set() and not self.machine.leaving:
            self._feed(Signal.LEAVE)
        if clock.now() >= self.machine.due:
            self._feed(Signal.TIME)
        return waiters

    def _feed(self, event: ControlEvent) -> None:
        for action in self.machine.step(event, clock.now()):
            self._perform(action)
        if event is Signal.OUTPUT:
            self.output_ready.set()

    def _perform(self, action: ControlAction) -> None:
        match action:
            case Tell(node, orders):
                self._mirrors[node].tell(orders)
            case Sweep(node, cause):
                threading.Thread(target=self._sweep, args=(self.attempt, node, cause), daemon=True).start()
            case Say(message):
                with suppress(OSError):
                    self.reporter.note(message)
            case Blocked(problem):
                self.attempt.write("refusal", problem)
                with suppress(OSError):
                    self.reporter.warn(problem.message, problem.fix)

    def _sweep(self, attempt: Attempt, node: str, cause: Cause) -> None:
        try:
            session = self._mirrors[node].session
            for known in session.ask(stop.request(attempt, node, self.generation, cause)).attempts if session else ():
                if known.number == attempt.number:
                    self._events.put((attempt, Reported(node, known.report)))
        except OrchError as error:
            self.reporter.warn(f"{node}: {error.message}", error.fix)
        finally:
            self._events.put((attempt, Swept(node)))

    def _keep_books(self) -> None:
        """Records and notices. No error in them may touch the run."""
        machine = self.machine
        if machine.number != self.attempt.number or not self._notices:
            return
        with suppress(OrchError, OSError):
            reports = machine.view.reports
            if (machine.view, machine.view.changes) != self._saved:
                self._saved = machine.view, machine.view.changes
                self.attempt.save_states({name: changed(report, clock=None) for name, report in reports.items()})
        with suppress(OrchError, OSError):
            if machine.phase is Phase.ARMING:
                pending = [name for name, report in reports.items() if report.state is not NodeState.ARMED]
                self.reporter.progress(f"waiting for {fold(pending)}")
            if machine.phase in (Phase.FENCING, Phase.BACKING_OFF) and self.run.is_down(self.since):
                self._feed(Signal.CALLED_OFF)
            if machine.phase not in (Phase.BACKING_OFF, Phase.PREPARING):
                self._notices.review(machine.view, clock.now())
