"""Stand-ins for a supervisor's driver and its guard. They run the real `Supervisor`, and use the real files."""

from __future__ import annotations

import json
import signal
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from orchestrator.node import ranges
from orchestrator.node.convert import dumps, from_json
from orchestrator.node.enrol import Beginning
from orchestrator.node.lifecycle.attempt import Do, Examined, Exited, Happened, Reviewed
from orchestrator.node.lifecycle.coordinator import Send
from orchestrator.node.lifecycle.notifications import Notify
from orchestrator.node.lifecycle.supervisor import (
    Action,
    Arm,
    Check,
    Claims,
    Event,
    Heard,
    Signal,
    Store,
    Stored,
    Supervisor,
    event_for,
)
from orchestrator.node.protocol.orders import Directory, Order, Standing, Verb
from orchestrator.node.protocol.pool import Beat, Fitness, Outcome
from orchestrator.node.protocol.ranks import Stall
from orchestrator.node.protocol.recipes import Enrol
from orchestrator.node.protocol.runs import FINAL, NodeState, Problem, Report
from orchestrator.node.supervise.store import DISK_PATIENCE, RunFiles
from tests.simulation.job import Job
from tests.simulation.sockets import Connection, Listener
from tests.simulation.threads import SimpleQueue, within
from tests.simulation.world import Process, Running, sleep

_SIGNALS = {Do.PAUSE: signal.SIGSTOP, Do.RESUME: signal.SIGCONT, Do.TERM: signal.SIGTERM, Do.KILL: signal.SIGKILL}
_RELAYS = object()
_PORT = 40000


def start_supervisor(files: RunFiles, request: Enrol, beginning: Beginning, listener: Listener) -> None:
    """Take the place of the fork in `enrol`."""
    helper = Running.process
    driver = Driver(helper.machine, files, request, beginning, listener)
    driver.holds_gpus = helper.holds_gpus
    driver.guard.holds_gpus = helper.holds_gpus
    helper.holds_gpus = False


class Driver(Process):
    def __init__(self, node: Any, files: RunFiles, request: Enrol, beginning: Beginning, listener: Listener) -> None:
        super().__init__(node)
        self.files = files
        self.request = request
        self.rules = request.recipe.rules
        self.promises = node.cluster.promises
        self.launch = self.promises.launches[request.manifest.generation]
        self.guard = Guard(node, self.rules.timings.time_to_die / 3)
        self.attempt: AttemptDriver | None = None
        self.has_left = False
        self.was_terminated = False
        self._pool = ranges.unpack(request.pool)
        self.supervisor = Supervisor(
            self.name,
            self._pool,
            self.rules,
            beginning.state,
            now=node.clock(),
            epoch=node.wall_time() - node.clock(),
            missed_attempt=beginning.missed_attempt,
            missed_outcome=beginning.missed_outcome,
        )
        self._listener = listener
        self._directory = Directory()
        self._digest = self._directory.digest
        self._known: set[str] = set()  # the nodes that it can send to
        self._linked: set[str] = set()
        self._serial = 0
        self._serials: dict[Driver, int] = {}
        self._last_phase: tuple[Any, ...] = ()
        self._alarm = inf
        self._to_store = SimpleQueue()

        self.world.log(self.name, "has a supervisor of", self.launch.name, "that has missed", beginning.missed_attempt)
        node.supervisor = self
        listener.serve(self, self._obey)
        self.start_thread(self._store_states)
        self._set_alarm()

    @property
    def is_introduced(self) -> bool:
        return bool(self._known)

    def feed(self, event: Event) -> None:
        if self.has_left:
            return
        for action in self.supervisor.step(event, self.machine.clock()):
            self._perform(action)
        self.promises.on_step(self)
        self._publish()
        self._set_alarm()

    def look_at(self, job: Job) -> None:
        if self.attempt and self.attempt.job is job:
            self.attempt.look()

    def hear_output(self) -> None:
        self.feed(Signal.OUTPUT)

    def end(self) -> None:
        if self.is_alive:
            super().end()
            if not self.has_left:
                self.promises.lose(self.name)
            self.guard.after(0, self.guard.outlive_supervisor)
            for job in self.machine.jobs:
                if job.supervisor is self and job.started_at == inf:  # it reads the end of its pipe in place of "go"
                    job.end()

    def _set_alarm(self) -> None:
        due = self.supervisor.due
        if due < self._alarm:
            self._alarm = due
            self.after(max(1e-4, due - self.machine.clock()), self._ring, due)

    def _ring(self, alarm: float) -> None:
        if alarm == self._alarm and not self.has_left:
            self._alarm = inf
            if self.machine.clock() >= self.supervisor.due:
                self.feed(Signal.TIME)
            else:
                self._set_alarm()

    def _publish(self) -> None:
        attempt = self.supervisor.attempt
        if self.attempt and attempt:
            self.attempt.publish(attempt.report)
            self.guard.take_charge(self.attempt.job, attempt.lease_end if attempt.is_under_lease else inf)
        for client, told in self._listener.clients.items():
            if isinstance(told, Standing):
                standing = replace(self.supervisor.standing(), port=_PORT, directory=self._digest)
                if standing != told:
                    self._listener.clients[client] = standing
                    client.offer(dumps(standing))

    def _obey(self, client: Connection, message: bytes) -> None:
        order = from_json(Order, json.loads(message))
        if order.generation not in (None, self.supervisor.state.generation):
            return
        if order.verb is Verb.RELAY and order.line:
            self._hear(*self.machine.cluster.relayed[int(order.line)], is_relayed=True)
        elif order.verb in (Verb.ASK, Verb.RELAY) and client in self._listener.clients:
            self._listener.clients[client] = Standing() if order.verb is Verb.ASK else _RELAYS
        elif order.directory:
            self._directory = order.directory
            self._digest = order.directory.digest
            ports = ranges.unpack(order.directory.ports)
            self._known = {name for name, port in zip(self._pool, ports, strict=True) if int(port)}
        if event := event_for(order):
            self.feed(event)
        self._publish()

    def _perform(self, action: Action) -> None:
        if isinstance(action, Send):
            self._send(action.node, action.message)
            return
        if isinstance(action, Store):
            self.world.log(
                self.name, "stores attempt", action.state.record.attempt, action.state.vote, action.state.ending
            )
        elif action is not Do.PAUSE:
            self.world.log(self.name, action)
        if isinstance(action, Do):
            assert self.attempt
            self.attempt.perform(action)
        elif isinstance(action, Store):
            self._to_store.put(action.state)
        elif isinstance(action, Arm):
            if self.attempt:
                self.attempt.listener.close()
            self.attempt = AttemptDriver(self, action)
        elif isinstance(action, Check):
            self.after(self.machine.cluster.scenario.check_takes * self.world.random.random(), self._end_check, action)
        elif isinstance(action, Notify):
            self.promises.on_notify(self, action)
        elif action is Claims.RELEASE_GPUS:
            self.holds_gpus = False
            self.guard.holds_gpus = False
            self.promises.on_release(self)
        elif action is Claims.LEAVE:
            self.has_left = True
            self.start_thread(self._leave)

    def _leave(self) -> None:
        self.holds_gpus = False
        self.guard.end()
        self.promises.on_release(self)
        while self.attempt and self.attempt.unsaved:
            sleep(0.01)
        self.end()

    def _store_states(self) -> None:
        while True:
            state = self._to_store.get()
            error = ""
            if self._to_store.qsize():
                continue
            try:
                within(DISK_PATIENCE, partial(self.files.store, state))
            except OSError as failure:
                error = str(failure)
            self.feed(Stored(state, error))

    def _end_check(self, action: Check) -> None:
        if self.machine.hung_drivers:
            self.after(1.0, self._end_check, action)
            return
        problem = "has lost a GPU" if self.machine.hardware_faults else ""
        self.feed(Fitness(check=action.check, problem=problem, master_port=29500))

    def _note_beat(self, beat: Beat) -> None:
        if (beat.attempt, beat.phase, beat.waits_for) != self._last_phase:
            self._last_phase = beat.attempt, beat.phase, beat.waits_for
            self.machine.cluster.note_phase(beat.phase, self.name)
            self.world.log(self.name, "coordinates attempt", *self._last_phase)

    def _send(self, name: str, message: Any) -> None:
        cluster = self.machine.cluster
        news = self.machine.news
        if isinstance(message, Beat):
            self._note_beat(message)
        self._serial += 1
        news[self.name] = self.world.now
        envelope = self, self._serial, message, dict(news)
        if name not in self._linked:
            for client, role in self._listener.clients.items():
                if role is _RELAYS:
                    cluster.relayed.append(envelope)
                    client.offer(dumps([name, str(len(cluster.relayed) - 1)]))
        receiver = cluster.nodes[name].supervisor
        if receiver and (name in self._known or name in self._linked):
            takes = self.world.travel_time(self.name, name)
            if takes is not None:
                self.world.after(takes, receiver.do, receiver._hear, *envelope)

    def _hear(
        self, sender: Driver, serial: int, message: Any, news: dict[str, float], is_relayed: bool = False
    ) -> None:
        if sender.launch is not self.launch:  # it is signed with another key
            return
        if not is_relayed:
            self._linked.add(sender.name)
        if serial > self._serials.get(sender, 0):
            self._serials[sender] = serial
            known = self.machine.news
            for name, moment in news.items():
                if moment > known.get(name, -inf):
                    known[name] = moment
            self.feed(Heard(sender.name, message, is_relayed))


class AttemptDriver:
    def __init__(self, driver: Driver, action: Arm) -> None:
        self.truth = driver.promises.on_arm(driver, action.record)
        self.job: Job | None = None
        self.report = Report(NodeState.ARMING)
        self.unsaved = 0  # reports that are on their way to the disk
        self._driver = driver
        self._files = driver.files.attempt(action.record.attempt)
        self._facts: dict[str, Any] = {"folder": self._files.folder, "boot": f"boot {driver.machine.boots}"}
        self._performed: set[Do] = set()
        self._is_prepared = False
        self._is_dumping = False
        self._has_exited = False
        self._is_emptied = False
        self._saved_stage: object = None
        self.listener = Listener(self._files.address)
        self.listener.on_connect = lambda: self.publish(self.report)
        driver.start_thread(self._prepare, action)

    def perform(self, action: Do) -> None:
        self._performed.add(action)
        if not self.job:
            return
        if action is Do.START:
            self.job.start()
        elif action is Do.SAVE_STACKS:
            self._is_dumping = True
            self._driver.after(self._driver.world.random.choice([0.5, 3.0]), self._end_dump)
        elif action is Do.ASK_TO_SAVE:
            self.job.ask_to_save(lambda: self._driver.after(0, self._report_savers_ended))
        elif action in _SIGNALS:
            self.job.signal(_SIGNALS[action])

    def look(self) -> None:
        """Tell the machine what has become of the job."""
        job = self.job
        driver = self._driver
        if job and job.is_alive:
            driver.feed(Happened.ARMED)
            return
        if job and not self._has_exited:
            self._has_exited = True
            problem = Problem("setup has failed") if job.has_crashed and job.started_at == inf else None
            driver.feed(Exited(job.exit_code or 0, problem))
        if not self._is_emptied and not self._is_dumping:
            self._is_emptied = True
            driver.feed(Happened.EMPTIED)
            evidence = job.evidence if job else Outcome(NodeState.UNKNOWN)
            driver.after(0.01, driver.feed, Examined(evidence))

    def review_collectives(self) -> None:
        """Tell the machine for how long the ranks have waited, as rank 0's driver does."""
        if self.job and self.job.is_alive and self is self._driver.attempt:
            waited = self._driver.world.now - self.truth.stalled_since
            self._driver.feed(Reviewed(Stall(int(waited), "all_reduce", waiting=1) if waited > 0 else None))
            if waited > 0:
                self._driver.after(1.0, self.review_collectives)

    def publish(self, report: Report) -> None:
        if report is not self.report:
            self.report = report
            self._driver.promises.on_report(self._driver, self.truth, report)
        for watcher, last in self.listener.clients.items():
            if last is not report:
                self.listener.clients[watcher] = report
                watcher.offer(dumps(replace(report, clock=self._driver.machine.clock(), **self._facts)))
        stage = report if report.state in FINAL else Do.START in self._performed
        if self._is_prepared and stage is not self._saved_stage:
            self._saved_stage = stage
            self.unsaved += 1
            self._driver.start_thread(self._save, replace(report, **self._facts), stage)

    def _prepare(self, action: Arm) -> None:
        driver = self._driver
        refusal = action.refusal
        record = action.record
        manifest = replace(driver.request.manifest, attempt=record.attempt, nodes=record.members)
        try:
            within(DISK_PATIENCE, partial(self._files.create, manifest))
        except OSError as error:
            refusal = refusal or Problem(f"its state_dir: {error}")
        self._is_prepared = True
        if refusal:
            driver.feed(Exited(1, refusal))
            self.look()
            return
        driver.holds_gpus = True
        driver.guard.holds_gpus = True
        self.job = Job(driver, self.truth, self._files.marker)
        self._facts["shell"] = (self.job.pid, 1)
        for earlier in (Do.TERM, Do.KILL):
            if earlier in self._performed:
                self.job.signal(_SIGNALS[earlier])
        if not self.report.cause:
            self.job.run_setup()
        self.publish(self.report)

    def _report_savers_ended(self) -> None:
        if self is self._driver.attempt:
            self._driver.feed(Happened.SAVERS_ENDED)

    def _end_dump(self) -> None:
        self._is_dumping = False
        self._driver.feed(Happened.STACKS_SAVED)
        if self.job and not self.job.is_alive:
            self.look()

    def _save(self, report: Report, stage: object) -> None:
        def save_unless_outdated() -> None:
            if stage is self._saved_stage:
                self._files.save(report)

        with suppress(OSError):
            within(600.0, save_unless_outdated)
        self.unsaved -= 1


class Guard(Process):
    """Holds the GPUs while the job lives. After the lease it pauses the job, or kills it if the supervisor is gone."""

    def __init__(self, node: Any, margin: float) -> None:
        super().__init__(node)
        self._margin = margin
        self._job: Job | None = None
        self._deadline = inf
        self._is_watching = False
        self._has_paused = False
        self._is_alone = False

    def take_charge(self, job: Job | None, lease_end: float) -> None:
        self._job = job
        self._deadline = lease_end + self._margin
        if self._has_paused and self.machine.clock() < lease_end:
            self._has_paused = False
            if job and lease_end < inf:
                job.signal(signal.SIGCONT)
        if self._deadline < inf and not self._is_watching:
            self._is_watching = True
            self.after(max(0.0, self._deadline - self.machine.clock()), self._look)

    def outlive_supervisor(self) -> None:
        self._is_alone = True
        if not self._job or not self._job.is_alive:
            self.end()
            return
        if self.machine.clock() >= self._deadline:
            self._job.signal(signal.SIGKILL)
        self.after(0.5, self.outlive_supervisor)

    def _look(self) -> None:
        if self._deadline == inf or self._is_alone:
            self._is_watching = False
            return
        left = self._deadline - self.machine.clock()
        if left <= 0 and self._job:
            self._has_paused = True
            self._job.signal(signal.SIGSTOP)
        self.after(left if left > 0 else 0.5, self._look)
