"""A node: its disk, its jobs, the real `Supervisor` behind a simulated driver, and what its helper does."""

from dataclasses import dataclass, replace
from math import inf

from orchestrator.node.protocol.ranks import Stall
from orchestrator.node.protocol.runs import (
    FINAL,
    SUPERSEDED,
    Beat,
    Holdings,
    KnownAttempt,
    Manifest,
    NodeState,
    Order,
    Problem,
    Report,
    Sequel,
    Verb,
)
from orchestrator.node.supervise import marks
from orchestrator.node.supervise.gang import Send
from orchestrator.node.supervise.supervisor import Do, Exited, Happened, Heard, Reviewed, Supervisor
from tests.simulation.world import Machine

FROZEN = Report(frozen=True)


@dataclass(eq=False)
class SimulatedAttempt:
    """What is true of an attempt, whatever anyone believes."""

    number: int
    names: tuple
    rules: object
    controller: object
    unreached: frozenset  # by its controller, as it prepared
    cause: object = None  # the first that anyone acted on
    failed: float = -inf
    stalled_since: float = inf
    drivers: dict = None  # by node, the latest: links outlast a restart in place
    sequel: object = None

    def __post_init__(self):
        self.jobs, self.drivers = {}, self.drivers or {}
        self.manifest = Manifest("run", 0, self.number, 0, self.names, None, None, self.controller.generation)

    def __str__(self):
        return f"attempt {self.number} of {self.controller.name}"

    def has_started_everywhere(self):
        return all(name in self.jobs and self.jobs[name].started for name in self.names)

    def has_finished_everywhere(self):
        return all(name in self.jobs and self.jobs[name].finished for name in self.names)

    def has_crashed(self):
        return any(job.crashed for job in self.jobs.values())

    def longest_run(self):
        """Returns the seconds from its first start until the last of its jobs was seen to exit."""
        started = [job for job in self.jobs.values() if job.started]
        if not started:
            return 0.0
        return max(job.exit_seen or job.world.now for job in started) - min(job.started for job in started)

    def shortest_run(self):
        """Returns the seconds that it surely ran: 0 if some node could not say for how long it did."""
        if not self.has_started_everywhere():
            return 0.0
        if any(job.ran_until is None or job.unsupervised or job.rebooted for job in self.jobs.values()):
            return 0.0
        return min(job.ran_until - job.started for job in self.jobs.values())


class SimulatedJob(Machine):
    def __init__(self, node, attempt):
        super().__init__(node.world, node.name, like=node)
        self.node, self.attempt, self.driver = node, attempt, None
        self.started = self.finished = None
        self.ran_until = None  # TERM, or its exit if that came first
        self.exit_seen = None  # by its supervisor
        self.rebooted = False
        self.armed = self.paused = self.termed = self.crashed = self.unsupervised = False
        self.last_output = 0.0
        scenario, chance = node.scenario, self.world.random
        self._chatty = chance.random() < scenario.chatty
        length = scenario.length if attempt.number == 1 else min(scenario.length, 16)  # it resumes
        self._needs = length * chance.choice([1, 1, 1, chance.random()]) + chance.random() * 0.3
        self._dies_after = chance.choice([0.01, 0.01, 0.5, None if scenario.rules.stop_grace else 3])
        self._code_on_term = chance.choice([143, 143, 0])
        attempt.jobs[node.name] = self

    @property
    def writes(self):
        return self.alive and self.started is not None and not self.frozen

    def start(self):
        self.started = self.world.now
        self.world.after(self._needs, self.do, self._finish)
        self.node.promises.invariants.started_jobs.append(self)
        if self._chatty:
            self._print()

    def _print(self):
        self.last_output = self.world.now
        self.driver.do(self.driver.on_output)
        self.world.after(2.0, self.do, self._print)

    def _finish(self):
        if not self.termed:
            self.finished = self.world.now
            self.exit(0)

    def term(self):
        self.termed = True
        self.ran_until = self.ran_until or self.world.now
        if self._dies_after:
            self.world.after(self._dies_after, self.do, self.exit, self._code_on_term)

    def exit(self, code, problem=None):
        if self.alive:
            self.world.log(self.name, self.attempt, "exits with", code)
            self.alive, self.crashed = False, bool(code) and not self.termed
            self.news[self, "ended"] = self.world.now
            self.ran_until = self.ran_until or self.world.now
            self.world.after(0.001, self.driver.do, self.driver.on_exit, code, problem)


class SimulatedDriver(Machine):
    def __init__(self, node, job, rules=None):
        super().__init__(node.world, node.name, like=node)
        attempt = job.attempt
        self.node, self.job, self.attempt, self.rank = node, job, attempt, attempt.names.index(node.name)
        self.rules = rules or attempt.rules
        self.machine = Supervisor(attempt.names, self.rank, self.rules, self.clock(), self.epoch)
        attempt.drivers[node.name], self._next = self, None
        self.watchers, self._serial, self._serials = {}, 0, {}  # a dict keeps its order from run to run
        self.stopping_since = None  # when it first published a cause
        self.missed = ()  # the nodes that it has last published as silent
        self.has_taken_go = False
        self.last_beat = {}  # from each node, by `time_awake`
        self._beat_arrived = {}  # the world's time, by the sender's rank and clock
        self.last_message = {}  # of any kind from each node, by the world's time
        self.wake_at(self.machine.due)

    @property
    def is_stopping(self):
        return self.stopping_since is not None

    def _show_life(self):
        if not self.is_stopping:
            self.news[self.job] = self.world.now

    def report(self):
        self._show_life()
        report = object.__new__(Report)  # as `replace` would, in a fifth of the time
        report.__dict__.update(self.machine.report.__dict__, clock=self.clock(), offset=self.node.offset)
        return report

    def on_time(self):
        self.feed(Happened.TIME)
        if self.rank == 0 and self.alive and (self.machine.report.stall or self.attempt.stalled_since < inf):
            seconds = self.world.now - self.attempt.stalled_since
            self.feed(Reviewed(Stall(int(seconds), "barrier", 1, self.attempt.names[-1], 1) if seconds > 0 else None))

    def on_output(self):
        self.feed(Happened.OUTPUT)
        for line in self.watchers:
            self.world.send(self, line.controller, line.on_output)

    def on_exit(self, code, problem):
        self.job.exit_seen = self.world.now
        self.feed(Exited(code, problem))
        self.feed(Happened.EMPTIED)
        self.world.after(2.0 if self.node.disk_full else 0.001, self.do, self.feed, Happened.FLUSHED)

    def hear(self, rank, serial, beat):
        if serial > self._serials.get(rank, 0):
            self._serials[rank] = serial
            self.feed(Heard(rank, beat))
            if self._next and beat.in_place > self.attempt.rules.in_place:
                self._next.feed(Heard(rank, beat))

    def _restart(self):
        node, last, rules = self.node, self.attempt, self.machine.next_rules
        taken = any(job.attempt.number == last.number + 1 for job in node.attempts())
        if marks.forbids(node.mark, last.manifest.generation) or node.disk_full or taken:
            return self.feed(Happened.FORBIDDEN)
        if not last.sequel:
            last.sequel = SimulatedAttempt(last.number + 1, last.names, rules, last.controller, frozenset())
            last.sequel.drivers = last.drivers
            node.promises.on_restart_in_place(last, self)
        last.sequel.rules = min(last.sequel.rules, rules, key=lambda each: each.time_limit or 0)  # by who ran longest
        self._next = node.make(last.sequel, rules).driver
        self._next._serial, self._next._serials = self._serial + 100, self._serials
        return self.feed(Happened.RESTARTED)

    def _note_message(self, heard):
        sender = self.attempt.names[heard.rank]
        self.last_message[sender] = self.world.now
        if isinstance(heard.beat, Beat) and heard.beat.in_place == self.rules.in_place:
            self.last_beat[sender] = self.time_awake()
            self._beat_arrived[heard.rank, heard.beat.clock] = self.world.now

    def feed(self, event):
        self._show_life()
        if isinstance(event, Heard):
            self._note_message(event)
        for action in self.machine.step(event, self.clock()):
            if isinstance(action, Send):
                peer = self.attempt.drivers.get(self.attempt.names[action.rank])
                self._serial += 1
                if isinstance(action.beat, Beat) and action.beat.lag is not None:
                    echo_arrived = self._beat_arrived[action.rank, action.beat.echo]
                    self.node.promises.on_proof_sent(self.job, moment=echo_arrived - action.beat.lag / self._rate)
                if peer:
                    self.world.send(self, peer, peer.hear, self.rank, self._serial, action.beat)
            else:
                self._perform(action, event)
        self.wake_at(self.machine.due)

    def _check_report(self, report, event):
        """Tells the promises what is new in a report that `event` has led to."""
        promises = self.node.promises
        if report.started is not None and not self.has_taken_go:
            self.has_taken_go = True
            promises.on_go(self.job)
        for name in report.silent:
            if name not in self.missed:
                promises.on_silence_reported(self, name)
        self.missed = report.silent
        if report.cause and not self.is_stopping:
            self.stopping_since = self.world.now
            message = event.beat if isinstance(event, Heard) else event
            was_told = getattr(message, "cause", None) is not None
            if not was_told:
                promises.on_own_verdict(self, report.cause)
        if report.cause:
            promises.on_cause(self.attempt, report.cause)

    def _perform(self, action, event):
        job, promises = self.job, self.node.promises
        if action is Do.PUBLISH:
            report = self.report()
            words = report.state.value, report.cause or "", *report.silent, f"sequel {report.sequel.value}"
            self.world.log(self.name, self.attempt, *words)
            if report.state is NodeState.ARMED and not job.armed:
                job.armed = True
                self.node.on_armed(self.attempt)
            self._check_report(report, event)
            if report.state in FINAL:
                self.node.saved[self.attempt] = report  # room for it is set aside
            for line in self.watchers:
                self.world.send(self, line.controller, line.on_report, report)
            return
        self.world.log(self.name, self.attempt, action.name)
        if action is Do.START:
            job.armed = True
            job.do(job.start)
            promises.on_start(job)
        elif action is Do.PAUSE and not job.paused:
            job.paused = True
            job.freeze()
        elif action in (Do.RESUME, Do.TERM):
            if job.paused:
                job.paused = False
                job.thaw()
                promises.on_resume()
            if action is Do.TERM:
                job.term()
        elif action is Do.KILL:
            job.exit(137)
        elif action is Do.SAVE_STACKS:
            takes = self.world.random.choice([0.2, 3, 3, 40])
            self.world.after(takes, self.do, self.feed, Happened.STACKS_SAVED)
        elif action is Do.POST_END:
            promises.on_node_posts(self.attempt)
        elif action is Do.RESTART:
            self._restart()
        elif action is Do.LEAVE:
            self.alive = False
            promises.on_leave(job)


class SimulatedNode(Machine):
    def __init__(self, world, name, scenario, promises, on_armed):
        super().__init__(world, name)
        self.on_armed = on_armed
        self.scenario, self.promises = scenario, promises
        self.offset = self.wall_time() - 1e9
        self.jobs = []
        self.saved, self.mark, self.disk_full = {}, 0, 0  # `saved` has an entry for each attempt's folder

    def processes(self):
        return [process for job in self.jobs for process in (job, job.driver) if process.alive]

    def job(self, number):
        return next((job for job in self.jobs if job.attempt.number == number), None)

    def attempts(self):
        return [job for job in self.jobs if job.attempt in self.saved or job.alive or job.driver.alive]

    def report(self, job):
        if job and job.driver.alive:
            return FROZEN if job.driver.frozen else job.driver.report()
        saved = job and self.saved.get(job.attempt)
        if saved and saved.state in FINAL:
            return replace(saved, sequel=Sequel.NONE) if saved.sequel is Sequel.POSSIBLE else saved
        return Report(
            lost=True, absent=not saved, processes=int(bool(job and job.alive)), rebooted=bool(job and job.rebooted)
        )

    def arm(self, attempt):
        if marks.forbids(self.mark, attempt.manifest.generation):
            return SUPERSEDED
        if self.name in attempt.jobs and attempt in self.saved:
            return self.report(attempt.jobs[self.name])
        if self.disk_full or any(job.attempt.number >= attempt.number for job in self.attempts()):
            return Report(NodeState.FAILED, problem=Problem("refused"))
        return self.make(attempt).driver.report()

    def make(self, attempt, rules=None):
        self.jobs = self.attempts()
        job = SimulatedJob(self, attempt)
        job.driver, self.saved[attempt] = SimulatedDriver(self, job, rules), Report()
        self.jobs.append(job)
        setup = self.world.random.choice([0.01, 0.01, 0.01, self.scenario.setup])
        if self.world.random.random() < self.scenario.unready:
            self.world.after(setup, job.do, job.exit, 1, Problem("the program was not found"))
        else:
            self.world.after(setup, job.do, job.driver.do, job.driver.feed, Happened.ARMED)
        return job

    def poll(self, line, orders):
        job = self.job(line.attempt.number)
        verbs, generation = {order.do for order in orders}, line.controller.generation
        if verbs & {Verb.GO, Verb.STOP} and job and marks.forbids(job.attempt.manifest.generation, generation):
            return SUPERSEDED
        if Verb.GO in verbs and marks.forbids(self.mark, generation):
            orders = marks.CALLED_OFF
        if job and job.driver.alive:
            job.driver.watchers[line] = None
            for order in orders:
                job.driver.do(job.driver.feed, order)
        return self.report(job)

    def holdings(self):
        known = [
            KnownAttempt(
                "run", job.attempt.number, job.attempt.manifest if job.attempt in self.saved else None, self.report(job)
            )
            for job in self.attempts()
        ]
        return Holdings(known, self.mark, self.wall_time())

    def stop(self, request, reply):
        found = [job for job in self.jobs if job.alive]
        before, generation = self.mark, marks.next_mark(self.mark, request)
        if generation and not self.disk_full:
            self.mark = generation
        for job in reversed(self.attempts()) if marks.may_stop(self.mark, request) else ():
            if not marks.is_newer(job.attempt.number, before, request):
                yield from self._end(job, request)
        self.promises.on_stop_answered(self, request, found)
        reply(self.holdings())

    def _end(self, job, request):
        driver, frozen_for = job.driver, 0
        for order in (Order(Verb.STOP, request.cause), Order(Verb.LEAVE)):
            driver.do(driver.feed, order)
        while driver.alive:
            yield 0.25
            frozen_for = frozen_for + 0.25 if driver.frozen else 0
            driver.alive &= frozen_for < 8
        if job.alive:
            self.promises.on_cause(job.attempt, request.cause)
            job.term()
            yield 4 if request.grace is None else request.grace
            job.exit(137)
        if self.saved.get(job.attempt, FROZEN).state not in FINAL and not self.disk_full:
            self.saved[job.attempt] = replace(
                FROZEN, state=NodeState.STOPPED, cause=request.cause, lost=True, frozen=False
            )
