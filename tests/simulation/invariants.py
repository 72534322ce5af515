"""What must be true at every step of a schedule.

These checks read the simulated world: jobs, signals, clocks, and the messages that have arrived. They read nothing
inside the machines that they judge.
"""

from math import inf

from orchestrator.node.protocol.runs import SILENT_AFTER

AN_INSTANT = 0.01  # what a process gets to act, once it has thawed or a deadline has come
CLOCK_DRIFT = 1.005  # the most that one simulated clock runs faster than another
_OUTPUT_NEWS_TAKES = 5.0  # to reach the node that judges a hang, and for that node to look


class Broken(AssertionError):
    def __init__(self, promise, what):
        super().__init__(f"{promise}: {what}")
        self.promise = promise


def oldest_news(job):
    """Returns the last moment at which the job's node can know that every unfinished peer was alive and not stopping.

    News travels with every message, by any route, so no honest proof is newer than this.
    """
    oldest = inf
    for peer in job.attempt.jobs.values():
        if peer is not job and not peer.finished:
            oldest = min(oldest, job.news.get(peer, -inf))
    return oldest


def lease_end(job):
    """Returns the latest moment to which the job's lease can honestly run: `peer_timeout` after its oldest news."""
    if not job.driver.rules.leased:
        return inf
    return oldest_news(job) + job.driver.rules.silence_limit * CLOCK_DRIFT


class Invariants:
    def __init__(self, world, scenario, promises):
        self.world = world
        self.rules = scenario.rules
        self.promises = promises
        self.started_jobs = []  # those that may still live

    def check(self):
        """Checks every rule. The world calls this between any two steps."""
        self.started_jobs = [job for job in self.started_jobs if job.alive]
        now = self.world.now
        writers = [job for job in self.started_jobs if job.writes and now > job.thawed_at + AN_INSTANT]
        self.check_one_writer(writers)
        for job in writers:
            supervisor = job.driver
            if supervisor.alive and not supervisor.frozen and now > supervisor.thawed_at + AN_INSTANT:
                self.check_lease(job)
                self.check_kill_follows_term(job)
                self.check_time_limit(job)
                self.check_hang_timeout(job)

    def check_one_writer(self, writers):
        """No job writes while a job of a later attempt does.

        Not promised: the instant after a thaw, an unreachable node with no working supervisor, and deleted files.
        """
        if not writers or all(job.attempt is writers[0].attempt for job in writers):
            return
        later = max((job.attempt for job in writers), key=self.promises.attempts.index)
        if self.promises.wiped and later.unreached:
            return
        for job in writers:
            beyond_help = job.unsupervised and job.name in later.unreached
            if job.attempt is not later and not beyond_help:
                raise Broken("P2", f"{job.attempt} writes on {job.name} beside {later}")

    def check_lease(self, job):
        """A job is paused or being stopped by the end of its lease. It is dead `stop_grace` later."""
        overdue = self.world.now - lease_end(job) - AN_INSTANT
        if overdue > 0 and not job.driver.is_stopping:
            raise Broken("lease", f"{job.attempt} runs on {job.name} after its lease has ended")
        if overdue > self.rules.grace * CLOCK_DRIFT:
            raise Broken("lease_kill", f"{job.attempt} lives on {job.name} past its lease and stop_grace")

    def check_kill_follows_term(self, job):
        """A job is dead `stop_grace` after TERM."""
        if job.termed and self.world.now - job.ran_until > self.rules.grace * CLOCK_DRIFT + AN_INSTANT:
            raise Broken("stop_grace", f"{job.attempt} lives on {job.name} past it")

    def check_time_limit(self, job):
        """A job is stopped once it has run for `time_limit`, counting the earlier attempts of the same command."""
        if self.rules.time_limit is None or job.driver.is_stopping:
            return
        spent = sum(attempt.shortest_run() for attempt in self.promises.attempts_before(job.attempt))
        running_for = self.world.now - job.started
        if running_for > AN_INSTANT and spent + running_for > self.rules.time_limit * CLOCK_DRIFT + AN_INSTANT:
            raise Broken("time_limit", f"{job.attempt} runs on past it on {job.name}")

    def check_hang_timeout(self, job):
        """An attempt whose nodes all hear each other is stopped once none has printed for `hang_timeout`."""
        attempt = job.attempt
        if self.rules.hang_timeout is None or attempt.cause or len(attempt.jobs) < len(attempt.names):
            return
        quiet_since = self.promises.disturbed_until + SILENT_AFTER
        for each in attempt.jobs.values():
            if each.started is None:
                return
            quiet_since = max(quiet_since, each.started, each.last_output, each.finished or 0)
        if self.world.now - quiet_since > self.rules.hang_timeout + _OUTPUT_NEWS_TAKES:
            raise Broken("hang_timeout", f"{attempt} has been silent past it, and runs on")
