"""The promises of docs/runs.md, with their limits, checked against the truth at every event that could break one."""

from math import inf

from orchestrator.node.protocol.runs import DOWN, FINAL, SILENT_AFTER, Reason
from orchestrator.run import states
from tests.simulation.invariants import AN_INSTANT, CLOCK_DRIFT, Broken, Invariants, lease_end, oldest_news

_NEWS_TAKES = 2.0  # for the gang to learn that a node has finished
_LEASE_SLACK = 4.5  # of `peer_timeout`, at most this much passes with the network whole: proofs take their time too
_UNNOTICED_FREEZE = 2.5  # a process cannot tell so short a freeze from its own sleep between beats
_LEASE_TO_START = 3.0
_USUAL = {"crash", "stall", "detach", "down", "ctrl_c", "fill_disk"}  # none of these may cost or repeat a notification


class Promises:
    def __init__(self, world, scenario):
        self.world = world
        self.scenario = scenario
        self.invariants = Invariants(world, scenario, self)
        self._posted_by_a_node = set()
        self.disturbed_until = -inf
        self.seconds_out_of_reach = 0.0  # the sum, over all faults that hide a node from the others or from SSH
        self.attempts = []
        self.typed = self.wiped = False
        self.faults, self.posts = set(), []
        self._disturbances, self._downs, self._succeeded = [], [], set()

    def disturb(self, node, seconds):
        """The others may not hear this node for a while; None is for as long as its present attempts last."""
        seconds = inf if seconds is None else seconds
        self._disturbances.append((node.name, self.world.now, self.world.now + seconds))
        self.disturbed_until = max(self.disturbed_until, self.world.now + seconds)
        self.seconds_out_of_reach += seconds

    def attempts_before(self, attempt):
        """Returns the earlier attempts of the same `up` or `restart`, whoever made them."""
        return [
            other for other in self.attempts if other.controller is attempt.controller and other.number < attempt.number
        ]

    def _count_attempt(self, attempt):
        """An `up` or `restart` leads to at most `restarts` further attempts, whoever makes them."""
        self.attempts.append(attempt)
        if len(self.attempts_before(attempt)) > self.scenario.restarts:
            raise Broken("restarts", f"{attempt} is one too many")

    def on_launch(self, attempt):
        self._count_attempt(attempt)
        if attempt.controller in self._succeeded:
            raise Broken("P8", f"{attempt} follows a success that its controller had seen")

    def on_restart_in_place(self, last, supervisor):
        self._count_attempt(last.sequel)
        self._check_all_were_heard(supervisor)
        if any(job.alive for job in last.jobs.values()):
            raise Broken("P2", f"{last.sequel} is made in place while {last} lives")
        if self.faults <= {"crash", "stall"}:
            raise Broken("restarts", f"{last.sequel} is made in place, though its controller was about to plan it")
        if not last.cause:
            raise Broken("P8", f"{last.sequel} follows a success")

    def _check_all_were_heard(self, supervisor):
        """The node that decides on a restart has had a message from every other member in the last 6 s."""
        for name in supervisor.attempt.names:
            silence = self.world.now - supervisor.last_message.get(name, -inf)
            if name != supervisor.name and silence > SILENT_AFTER * CLOCK_DRIFT:
                raise Broken("stale", f"{supervisor.name} restarts {silence:.1f} s after it last heard {name}")

    def on_go(self, job):
        """A node obeys "go" only with 3 s of lease left. With less, it would start a job only to stop it."""
        if lease_end(job) - self.world.now < _LEASE_TO_START - AN_INSTANT:
            raise Broken("late_go", f"{job.name} starts {job.attempt} with its lease all but over")

    def on_proof_sent(self, job, moment):
        """A node tells another that all were alive at some moment only if it has news of each that is as new."""
        too_new = moment - oldest_news(job)
        drift = (self.world.now - moment) * (CLOCK_DRIFT - 1)
        if too_new > drift + AN_INSTANT:
            raise Broken("proof", f"{job.name} passes on a proof that is {too_new:.2f} s too new")

    def on_own_verdict(self, supervisor, cause):
        """A node with no lease gives a peer up only after listening for it for `peer_timeout`."""
        if cause.kind is Reason.LOST and not supervisor.rules.leased:
            self._check_has_listened(supervisor, cause.node, seconds=supervisor.rules.silence_limit)

    def on_silence_reported(self, supervisor, name):
        """Rank 0 calls a peer silent only after listening for it for 6 s. The other ranks also pass on hearsay."""
        if supervisor.rank == 0:
            self._check_has_listened(supervisor, name, seconds=SILENT_AFTER)

    @staticmethod
    def _check_has_listened(supervisor, name, seconds):
        """Time in which the supervisor itself was frozen is no fault of the peer's, and does not count."""
        listened = supervisor.time_awake() - supervisor.last_beat.get(name, -inf)
        if listened * CLOCK_DRIFT < seconds - _UNNOTICED_FREEZE:
            raise Broken("blame", f"{supervisor.name} blames {name} after listening for {listened:.1f} s")

    def on_stop_answered(self, node, request, found):
        """A node answers a stop only once the jobs that it `found` are dead.

        `down` ends them all. Any other stop ends the attempt that it names and the earlier ones, unless a later
        command has left its mark on the node.
        """
        for job in found:
            is_named = job.attempt.number <= request.where.attempt and node.mark <= request.generation
            if job.alive and (request.cause == DOWN or is_named):
                raise Broken("stop", f"{node.name} answers a stop, and {job.attempt} lives there")

    def on_cause(self, attempt, cause):
        if not attempt.cause:
            attempt.cause, attempt.failed = cause, self.world.now
            if any(job.writes for job in attempt.jobs.values()) and not self._is_just(attempt, cause):
                raise Broken("P1", f"{attempt} was healthy, and is stopped for {cause}")

    def _is_just(self, attempt, cause):
        jobs, now = attempt.jobs.values(), self.world.now
        if cause.kind is Reason.TIME_LIMIT:
            ran = now - min(job.started or inf for job in jobs)
            ran += sum(earlier.longest_run() for earlier in self.attempts_before(attempt))
            return ran * CLOCK_DRIFT >= self.scenario.rules.time_limit - 0.1 or self._silence(attempt) > 0
        if cause.on_purpose:
            return self.typed or self._silence(attempt) > 0
        if cause.kind is Reason.FAILED:
            return any(job.crashed for job in jobs)
        if cause.kind is Reason.HANG and cause.detail:
            return now - attempt.stalled_since >= attempt.rules.collective_timeout - 0.1
        if cause.kind is Reason.HANG:
            quiet_since = max(min(job.started or inf for job in jobs), *(job.last_output for job in jobs))
            return now - quiet_since >= attempt.rules.hang_timeout - 0.1 or self._silence(attempt)
        starts = [inf if job.started is None else job.started for job in jobs]
        late = inf if inf in starts else max(starts) - min(starts)  # a node that has not started is not heard either
        return max(late, self._silence(attempt)) >= attempt.rules.silence_limit - _LEASE_SLACK or late == inf

    def _silence(self, attempt):
        """For how long its unfinished nodes have been disturbed."""
        now, began = self.world.now, min(job.started or inf for job in attempt.jobs.values()) - 5
        spans = [
            (start, end)
            for name, start, end in self._disturbances
            if name in attempt.jobs and (attempt.jobs[name].finished or inf) + _NEWS_TAKES > start and end > began
        ]
        return sum(inf if end == inf else min(now, end) - start for start, end in spans)

    def on_start(self, job):
        attempt = job.attempt
        if attempt.controller.attempt is attempt and attempt.controller.machine.problems:
            raise Broken("P6", f"{attempt} was refused, and starts on {job.name}")
        if not all(name in attempt.jobs and attempt.jobs[name].armed for name in attempt.names):
            raise Broken("P6", f"{attempt} starts on {job.name}, though another node may yet refuse it")
        if not self.wiped and any(attempt.controller.began <= down.began for down in self._downs):
            raise Broken("P3", f"{attempt} starts on {job.name} after a `down` that exited with 0")
        self.on_resume()
        self._check_grace_was_waited_out(job)

    def _check_grace_was_waited_out(self, job):
        """A job starts only when each earlier one is known to be dead, or has had all of `stop_grace` to die.

        One that obeyed TERM at once, but could tell nobody, might as well have ignored it.
        """
        if self.wiped:
            return
        for earlier in self.attempts[: self.attempts.index(job.attempt)]:
            for old in earlier.jobs.values():
                if not old.started or old.finished or (old, "ended") in job.news:
                    continue
                was_frozen = old.driver.thawed_at > -inf  # then it may have stopped late, and killed at once
                if old.driver.is_stopping and not was_frozen:
                    if self.world.now < old.driver.stopping_since + self.scenario.rules.grace:
                        raise Broken("fence", f"{job.attempt} starts while {earlier} might live on {old.name}")

    def on_resume(self):
        """A job that a supervisor starts or resumes has no instant of grace, as one has whose node thaws."""
        self.invariants.check_one_writer([job for job in self.invariants.started_jobs if job.writes])

    def on_down(self, command):
        self._downs.append(command)
        for attempt in self.attempts:
            for job in attempt.jobs.values():
                if job.alive and attempt.controller.began <= command.began and not self._may_be_unknown(job):
                    raise Broken("P3", f"`down` exits with 0, and {attempt} lives on {job.name}")

    def _may_be_unknown(self, job):
        """Armed by a request that was still on its way, and forbidden to start; or known only from deleted files."""
        return job.started is None or (self.wiped and job.name not in self._downs[-1].answered)

    def on_node_posts(self, attempt):
        """The end of an attempt is posted by one node at most, as long as the nodes hear each other."""
        if attempt in self._posted_by_a_node and self.faults <= {*_USUAL, "kill_controller"}:
            raise Broken("notify", f"two nodes post the end of {attempt}")
        self._posted_by_a_node.add(attempt)
        self.posts.append(attempt)

    def on_leave(self, job):
        if job.alive:
            raise Broken("P6", f"{job.name} gives up its GPUs while {job.attempt} lives")

    def on_verdict(self, controller):
        attempt, view = controller.attempt, controller.machine.view
        if states.run_state(view.reports) is states.RunState.SUCCEEDED:
            self._succeeded.add(controller)
            if not all(name in attempt.jobs and attempt.jobs[name].finished for name in attempt.names):
                raise Broken("P8", f"{attempt} is called a success, and was none")
        unheard = [name for name in view.absent if view.reports[name].state not in FINAL]
        since_back = self.world.now - controller.back_at
        wanted = self.typed or any(r.cause and r.cause.kind is Reason.TIME_LIMIT for r in view.reports.values())
        if unheard and since_back < 10 and not wanted and controller not in self._succeeded:
            raise Broken("P5", f"{attempt} is judged before {unheard} had time to answer")

    def on_spent_restart(self, controller):
        if controller.tried_offline:
            raise Broken("P5", "a restart was spent while no node could be reached")

    def at_the_end(self, cluster):
        """Every fault that heals has healed long ago."""
        for controller in cluster.controllers:
            if not controller.ended and not self._may_wait(cluster, controller):
                raise Broken(
                    "P4", f"{controller.name} never ends; it is {controller.machine and controller.machine.phase}"
                )
        for node in cluster.nodes.values():
            for job in node.jobs:
                if job.driver.alive:
                    raise Broken("P4", f"the supervisor of {job.attempt} on {node.name} never ends")
        for attempt in self.attempts if cluster.scenario.rules.notifies else ():
            if len(attempt.jobs) == len(attempt.names) and all(job.started for job in attempt.jobs.values()):
                told = self.posts.count(attempt)
                early_down = self.typed and self.faults & {"detach", "kill_controller"}  # before the nodes take over
                owed = self.faults <= {*_USUAL, "kill_controller"} and not early_down
                if (told > 1 and self.faults <= _USUAL) or (owed and not told):
                    raise Broken("notify", f"the end of {attempt} is posted {told} times")

    @staticmethod
    def _may_wait(cluster, controller):
        """With every node out of reach it may be the one that is cut off; and `peer_timeout: off` means to wait."""
        all_dead = not any(cluster.nodes[name].alive for name in controller.members)
        return all_dead or cluster.scenario.rules.peer_timeout is None
