"""The real `Control` behind a simulated driver, and the steps of `up`, `restart` and `down` around it."""

from dataclasses import replace
from math import inf

from orchestrator.node.protocol.runs import DOWN, RESTART, NodeState, Problem, Report, Stop, Where
from orchestrator.node.supervise import marks
from orchestrator.node.supervise.rollcall import following
from orchestrator.node.supervise.supervisor import Happened
from orchestrator.run import control, fencing, recovery, states
from orchestrator.run.control import Control, Judged, Launched, Missed, Phase, Refused, Reported, Signal, Swept
from tests.simulation.node import SimulatedAttempt
from tests.simulation.world import Machine

CONNECT = 8.0


class SimulatedLine:
    """To one node of an attempt: one request at a time, and the latest orders win."""

    def __init__(self, controller, attempt, node, armed):
        self.controller, self.attempt, self.node, self.world = controller, attempt, node, node.world
        self._armed, self._orders, self._asked, self._failures = armed, None, None, 0
        self.open = True

    def tell(self, orders):
        self._orders = orders
        if self._asked is None:
            self.ask()

    def ask(self):
        if self.open:
            orders, self._orders = self._orders or (), None
            self._asked = asked = self.controller.clock()
            self.world.send(self.controller, self.node, self._serve, orders, asked)
            refused = self.node.scenario.fails_fast and self.world.blocked[self.controller.name, self.node.name]
            self.world.after(1.5 if refused else 5.0, self.controller.do, self._time_out, asked)

    def _serve(self, orders, asked):
        report = self.node.poll(self, orders) if self._armed else self.node.arm(self.attempt)
        job = self.attempt.jobs.get(self.node.name)
        if job:
            job.driver.watchers[self] = None
        self.world.send(self.node, self.controller, self._on_answer, report, asked)

    def _on_answer(self, report, asked):
        if asked == self._asked and self.open:
            if all(line._failures > 1 for line in self.controller._lines.values()):
                self.controller.back_at = self.world.now
            self._armed, self._asked, self._failures = True, None, 0
            self.controller.feed(Reported(self.node.name, report, asked))
            if self._orders is not None and self._asked is None:
                self.ask()

    def _time_out(self, asked):
        if asked == self._asked and self.open:
            self._failures += 1
            self.controller.feed(Missed(self.node.name, "no answer", self._failures > 1))
            self.ask()

    def on_report(self, report):
        if self.open and not self._failures:
            self.controller.feed(Reported(self.node.name, report))

    def on_output(self):
        if self.open:
            self.controller.feed(Signal.OUTPUT)


class SimulatedController(Machine):
    """One `orch` command. It starts out knowing the attempts in `records`: number -> reports."""

    def __init__(self, cluster, name, records=()):
        super().__init__(cluster.world, name)
        self.epoch = 1e9 - self.clock() + self.world.now + self.world.random.choice([0, 0, 0, -300, 300])
        self.cluster, self.promises, self.rules = cluster, cluster.promises, cluster.scenario.rules
        self.records = {number: dict(reports) for number, reports in dict(records).items()}
        self.generation, self.began, self.ended = 0, self.world.now, False
        self.machine = self.attempt = self._told_of = None
        self.back_at, self.tried_offline, self.answered = -inf, False, ()
        self._lines, self._phase, self._suspects = {}, None, ()
        cluster.controllers.append(self)

    def end(self, *words, parting=0):
        self.world.log(self.name, "ends:", *words)
        self.ended = True
        self.world.after(parting, self.do, self.hang_up) if parting else self.hang_up()

    def hang_up(self):
        for line in self._lines.values():
            line.open = False
            job = line.attempt.jobs.get(line.node.name)
            if job:
                job.driver.watchers.pop(line, None)
                if not job.driver.watchers:
                    job.driver.do(job.driver.feed, Happened.UNWATCHED)

    @property
    def members(self):
        return list(self.records[max(self.records)]) if self.records else self.cluster.active

    @property
    def pool(self):
        return list(dict.fromkeys([*self.members, *self.cluster.spares, *self.cluster.active]))

    def _ask_all(self, names, serve):
        """Waits for every node that can be reached. `serve` is given the node and the way to reply."""
        answers, pending, busy = {}, set(names), set()

        def settle(resume, name, answer=None):
            if name in pending:
                pending.remove(name)
                answers.update({name: answer} if answer else {})
                if not pending:
                    resume(answers)

        def visit(resume, node):
            def reply(answer):
                busy.discard(node.name)
                self.world.send(node, self, settle, resume, node.name, answer)

            busy.add(node.name)
            serve(node, reply)

        def time_out(resume, node, left=4):
            if node.name in pending and node.name in busy and left:
                self.world.after(CONNECT, self.do, time_out, resume, node, left - 1)
            else:
                settle(resume, node.name)

        def begin(resume):
            for node in map(self.cluster.nodes.get, names):
                self.world.after(
                    self.world.random.random() * 0.4, self.do, self.world.send, self, node, visit, resume, node
                )
                refused = self.cluster.scenario.fails_fast and self.world.blocked[self.name, node.name]
                self.world.after(0.5 if refused else CONNECT, self.do, time_out, resume, node)

        return begin

    def _stop(self, names, cause):
        request = Stop(
            Where("run", "", max(self.records, default=0)), self.generation, cause, self.rules.stop_grace, None
        )
        return self._ask_all(names, lambda node, reply: self.world.spawn(node, node.stop(request, reply)))

    def _look(self):
        return self._ask_all(self.pool, lambda node, reply: reply(node.holdings()))

    def _take_up(self, answers):
        told = {(known.number, name): known for name, held in answers.items() for known in held.attempts}
        for (number, _), known in sorted(told.items(), key=lambda item: item[1].manifest is None):
            names = (
                known.manifest.nodes
                if known.manifest
                else [n for n in self.pool if (number, n) in told or n not in answers]
            )
            self.records.setdefault(number, dict.fromkeys(names, Report()))
        for number, reports in self.records.items():
            for name, last in reports.items():
                new = Report(lost=True, absent=True, processes=0) if name in answers else states.unreachable(last, "?")
                reports[name] = states.updated(last, told[number, name].report if (number, name) in told else new)

    def _new_generation(self, seen):
        self.generation = fencing.new_generation(seen, self.wall_time(), self.world.random.random())

    def down(self):
        self._new_generation(())
        answers = yield self._stop(self.pool, DOWN)
        highest = max((held.mark for held in answers.values()), default=0)
        if highest > self.generation:
            self.generation = highest
            answers = yield self._stop(self.pool, DOWN)
        self._take_up(answers)
        self.answered = answers
        doubts = fencing.in_doubt([self.records[number] for number in sorted(self.records)], answers)
        doubts += fencing.unmarked(self.pool, len(self.cluster.active), answers, self.generation)
        self.end("down, in doubt of", doubts)
        if not doubts:
            self.promises.on_down(self)

    def restart(self):
        self.began = inf  # until it has left a mark, a `down` comes before it
        seen = yield self._look()
        self._take_up(seen)
        if not self.records or self._succeeded():
            return self.end("nothing to restart")
        self._new_generation(held.mark for held in seen.values())
        answers = yield self._stop(self.pool, RESTART)
        self.began = self.world.now
        self._take_up(answers)
        if any(marks.forbids(held.mark, self.generation) for held in answers.values()) or self._succeeded():
            return self.end("superseded, or it has succeeded")
        number = max(self.records)
        wait = fencing.wait_before_restart(
            number, self.records[number], self.rules, answers, self.pool, self.generation
        )
        if wait == inf:
            return self.end("it may still be running")
        yield max(0.0, wait)
        return self.up(number + 1)

    def _succeeded(self):
        return states.run_state(self.records[max(self.records)]) is states.RunState.SUCCEEDED

    def up(self, first=1):
        scenario = self.cluster.scenario
        self.since, self.machine = first, Control(self.rules, first, first + scenario.restarts, spares=scenario.spares)
        self.feed(Signal.TIME)

    def on_time(self):
        self.feed(Signal.TIME)

    def feed(self, event):
        machine = self.machine
        if self.ended:
            return
        allowed = machine.last_attempt
        for action in machine.step(event, self.clock()):
            if isinstance(action, control.Tell):
                if action.orders and action.orders[0].cause:
                    self.promises.on_cause(self.attempt, action.orders[0].cause)
                self._lines[action.node].tell(action.orders)
            elif isinstance(action, control.Sweep):
                self.world.spawn(self, self._sweep(action))
            else:
                self.world.log(self.name, action)
        if machine.last_attempt != allowed:
            self.promises.on_spent_restart(self)
        self.wake_at(machine.due)
        if machine.phase is not self._phase:
            before, self._phase = self._phase, machine.phase
            self.world.log(self.name, machine.phase.name)
            self._on_phase(before, machine.phase)

    def _on_phase(self, before, phase):
        view = self.machine.view
        if view.reports:
            self.records[self.attempt.number] = view.reports
        if (
            phase in (Phase.JUDGING, Phase.DONE)
            and view.reports
            and not self.machine.is_overtaken
            and before in (Phase.ARMING, Phase.WATCHING, Phase.SWEEPING)
        ):
            self.promises.on_verdict(self)
            if self.machine.posts and self.attempt is not self._told_of:
                self._told_of = self.attempt
                self.promises.posts.append(self.attempt)
        if phase is Phase.PREPARING:
            self.world.spawn(self, self._launch())
        elif phase is Phase.DONE or (
            phase is Phase.JUDGING and self.machine.problems and self.attempt.number == self.since
        ):
            self.end(states.run_state(view.reports).value, parting=0.2)  # as `drain` lets the last orders out
        elif phase is Phase.JUDGING:
            self._suspects = states.lost_nodes(view.reports)
            self.world.after(0.05, self.do, self.feed, Judged())
        elif phase is Phase.LEFT:
            self.hang_up()
            self.world.after(0.5, self.do, self._go_on_in_background)

    def _go_on_in_background(self):
        if self.machine.number >= self.machine.last_attempt:
            return self.end("left")
        self.machine = Control(
            self.machine.rules, self.since, self.machine.last_attempt, spares=len(self.cluster.spares)
        )
        reports = {name: replace(report, clock=None) for name, report in self.records[self.attempt.number].items()}
        return self._follow(Launched(self.attempt.number, reports, self.attempt.rules))

    def _sweep(self, action):
        attempt = self.attempt
        answers = yield self._stop([action.node], action.cause)
        for known in answers[action.node].attempts if answers else ():
            if known.number == attempt.number:
                self.feed(Reported(action.node, known.report))
        self.feed(Swept(action.node))

    def _launch(self):
        self.hang_up()
        members, number = self.members, self.machine.number + 1
        if self.machine.is_overtaken:
            return self._take_up_next()
        answers = yield self._stop(self.pool, RESTART) if number > 1 else self._look()
        if number > 1 and any(marks.forbids(held.mark, self.generation) for held in answers.values()):
            return self.feed(Signal.CALLED_OFF)
        if number > self.since and fencing.is_overtaken(number - 1, answers, self.generation):
            return self._take_up_next()
        unsure = number > self.since and fencing.may_be_overtaken(self.records[number - 1], answers)
        stand_ins = recovery.replacements(members, self.pool[len(members) :], answers, self._suspects)
        names = tuple(stand_ins.get(name, name) for name in members)
        if unsure or not set(names) <= set(answers):
            self.tried_offline = not answers
            refusal = Refused(Problem("some nodes cannot be reached"), unreachable=True, offline=not answers)
            return self.end("not ready") if number == self.since else self.feed(refusal)
        yield self.world.random.choice([0.1, 0.1, 2.0])
        rules = replace(self.rules, pauses=self.machine.pauses, copies=self.cluster.scenario.copies)
        if rules.time_limit:
            spent = sum(states.running_time(self.records[earlier]) for earlier in range(self.since, number))
            rules = replace(rules, time_limit=max(0.0, rules.time_limit - spent))
        rules = control.rules_for(rules, number, self.machine.last_attempt, self.cluster.scenario.has_gpus)
        self.attempt = SimulatedAttempt(number, names, rules, self, frozenset(self.pool) - set(answers))
        self.promises.on_launch(self.attempt)
        arming = {
            name: Report(NodeState.ARMING, offset=self.cluster.nodes[name].wall_time() - self.wall_time())
            for name in names
        }
        self.records[number] = arming
        return self._follow(Launched(number, arming, rules, names, self.epoch))

    def _take_up_next(self):
        last, number = self.attempt, self.machine.number + 1
        self.attempt = last.sequel or SimulatedAttempt(number, last.names, last.rules, self, frozenset())
        offsets = {name: report.offset for name, report in self.records[number - 1].items()}
        self.records[number] = {name: Report(NodeState.ARMING, offset=offset) for name, offset in offsets.items()}
        self._follow(Launched(number, self.records[number], following(self.machine.rules)))

    def _follow(self, event):
        nodes = self.cluster.nodes
        self._lines = {
            name: SimulatedLine(self, self.attempt, nodes[name], not event.addresses) for name in event.reports
        }
        self.feed(event)
        for line in self._lines.values():
            line.ask()
