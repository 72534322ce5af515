"""The promises of docs/runs.md, with their limits, checked against the truth at every event that could break one."""

from math import inf

from orchestrator.node.protocol.runs import FINAL, Reason
from orchestrator.run import states

_NEWS_TAKES = 2.0  # for the gang to learn that a node has finished
_LEASE_SLACK = 4.5  # of `peer_timeout`, at most this much passes with the network whole: proofs take their time too
_USUAL = {"crash", "stall", "detach", "down", "ctrl_c", "fill_disk"}  # none of these may cost or repeat a notification


class Broken(AssertionError):
    def __init__(self, promise, what):
        super().__init__(f"{promise}: {what}")
        self.promise = promise


class Promises:
    def __init__(self, world):
        self.world = world
        self.attempts = []
        self.typed = self.wiped = False
        self.faults, self.posts = set(), []
        self._disturbances, self._downs, self._succeeded = [], [], set()

    def disturb(self, node, seconds):
        """The others may not hear this node for a while; None is for as long as its present attempts last."""
        self._disturbances.append((node.name, self.world.now, self.world.now + (inf if seconds is None else seconds)))

    def on_launch(self, attempt):
        self.attempts.append(attempt)
        if attempt.controller in self._succeeded:
            raise Broken("P8", f"{attempt} follows a success that its controller had seen")

    def on_restart_in_place(self, last):
        self.attempts.append(last.sequel)
        if any(job.alive for job in last.jobs.values()):
            raise Broken("P2", f"{last.sequel} is made in place while {last} lives")
        if last.sequel.number > last.controller.since + last.controller.cluster.scenario.restarts:
            raise Broken("restarts", f"{last.sequel} is one too many")
        if self.faults <= {"crash", "stall"}:
            raise Broken("restarts", f"{last.sequel} is made in place, though its controller was about to plan it")
        if not last.cause:
            raise Broken("P8", f"{last.sequel} follows a success")

    def on_cause(self, attempt, cause):
        if not attempt.cause:
            attempt.cause, attempt.failed = cause, self.world.now
            if any(job.writes for job in attempt.jobs.values()) and not self._is_just(attempt, cause):
                raise Broken("P1", f"{attempt} was healthy, and is stopped for {cause}")

    def _is_just(self, attempt, cause):
        jobs, now = attempt.jobs.values(), self.world.now
        if cause.kind is Reason.TIME_LIMIT:
            ran = now - min(job.started or inf for job in jobs)
            return ran >= attempt.rules.time_limit - 0.1 or self._silence(attempt) > 0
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
        self.check_one_writer()

    def check_one_writer(self):
        writing = [job for attempt in self.attempts for job in attempt.jobs.values() if job.writes]
        for job in writing:
            later = writing[-1].attempt
            beyond_help = job.unsupervised and job.name in later.unreached
            if job.attempt is not later and not beyond_help and not (self.wiped and later.unreached):
                raise Broken("P2", f"{job.attempt} writes on {job.name} beside {later}")

    def on_down(self, command):
        self._downs.append(command)
        for attempt in self.attempts:
            for job in attempt.jobs.values():
                if job.alive and attempt.controller.began <= command.began and not self._may_be_unknown(job):
                    raise Broken("P3", f"`down` exits with 0, and {attempt} lives on {job.name}")

    def _may_be_unknown(self, job):
        """Armed by a request that was still on its way, and forbidden to start; or known only from deleted files."""
        return job.started is None or (self.wiped and job.name not in self._downs[-1].answered)

    def on_overdue(self, job):
        if job.writes and not job.termed and job.driver.alive and not job.driver.frozen and not job.attempt.cause:
            raise Broken("time_limit", f"{job.attempt} runs on past it on {job.name}")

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
        for attempt in self.attempts if self.faults == {"crash", "kill_controller"} else ():
            started = all(name in attempt.jobs and attempt.jobs[name].started for name in attempt.names)
            was_left = started and not attempt.controller.alive and attempt.controller.died < attempt.failed
            if was_left and attempt.cause.kind is Reason.FAILED and attempt.rules.restarts and not attempt.sequel:
                raise Broken("restarts", f"{attempt} failed with no controller, and is not restarted")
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
