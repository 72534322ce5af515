"""What must never happen, checked at every event that could bring it about.

The numbers are those of docs/internals/runs.md.
The checks read the simulated truth: jobs, signals, disks and the messages that have arrived.
"""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from math import inf
from typing import Any

from orchestrator.node.lifecycle.notifications import Notify
from orchestrator.node.protocol.pool import Record
from orchestrator.node.protocol.roles import machine_of
from orchestrator.node.protocol.rules import Rules
from orchestrator.node.protocol.runs import FINAL, Cause, NodeState, Reason, Report
from orchestrator.run.controller.machine import ControllerMachine, Phase
from orchestrator.run.records.status import Status
from tests.simulation.job import Job, TrueAttempt
from tests.simulation.world import AN_INSTANT, CLOCK_DRIFT, Broken, Running

_NEWS_TAKES = 4.0  # from one node to all others, with the network whole
_HIDE_NODES = {"cut_ssh", "controller_offline", "stall_disk", "fill_disk"}
RESTARTS = {"restart", "two_restarts", "down_after_restart"}
_FINAL_STATES = ("succeeded", "failed", "stopped")


@dataclass
class Launch:
    """An `up` or a `restart` that has come as far as enrolling the nodes."""

    name: str
    command: Any
    rules: Rules
    pool: tuple[str, ...]
    attempts: list[TrueAttempt] = field(default_factory=list)
    notifications: list[Notify] = field(default_factory=list)
    is_refused: bool = False  # the user was told that nothing has started


@dataclass(frozen=True)
class Disturbance:
    """A time in which other nodes may not hear this one."""

    node: str
    start: float
    end: float


class Promises:
    def __init__(self, cluster: Any) -> None:
        self.launches: dict[int, Launch] = {}  # by generation
        self.attempts: list[TrueAttempt] = []
        self.faults: set[str] = set()  # the names of those that have struck
        self.first_fault_at = inf
        self.disturbances: list[Disturbance] = []
        self.losses: list[tuple[str, float]] = []  # when a node's supervisor was killed, or told to end
        self.disturbed_until = -inf
        self.has_user_stepped_in = False
        self.drains: dict[Any, str] = {}  # each `orch drain` that was typed, with its node
        self.were_files_deleted = False
        self.final_readings: list[tuple[Any, Status]] = []
        self._cluster = cluster
        self._world = cluster.world
        self._downs: list[Any] = []  # those that have exited with 0

    def disturb(self, node: str, seconds: float) -> None:
        now = self._world.now
        self.disturbances.append(Disturbance(node, now, now + seconds))
        self.disturbed_until = max(self.disturbed_until, now + seconds)

    def lose(self, node: str) -> None:
        self.losses.append((node, self._world.now))

    # Making attempts.

    def on_launch(self, command: Any, rules: Rules) -> None:
        name = f"{command.verb} {len(self.launches) + 1}"
        self.launches[command.pool.generation] = Launch(name, command, rules, tuple(command.pool.enrolments))

    def on_arm(self, driver: Any, record: Record) -> TrueAttempt:
        """All nodes arm an attempt from the same record, and each does so once."""
        launch = driver.launch
        attempt = next((each for each in launch.attempts if each.number == record.attempt), None)
        if not attempt:
            attempt = TrueAttempt(launch, record, self._world.now)
            self._check_may_follow(attempt)
            self._check_fence(attempt, driver)
            launch.attempts.append(attempt)
            self.attempts.append(attempt)
        if attempt.record != record and not self.were_files_deleted:
            raise Broken("agreement", f"{driver.name} arms {attempt} from another record")
        if driver.name in attempt.jobs and not self.were_files_deleted:
            raise Broken("agreement", f"{driver.name} arms {attempt} twice")
        attempt.supervisors[driver.name] = driver
        return attempt

    def _check_may_follow(self, attempt: TrueAttempt) -> None:
        launch = attempt.launch
        scenario = self._cluster.scenario
        earlier = attempt.number - launch.command.pool.first_attempt
        used = scenario.job.restarts - attempt.record.restarts_left
        free = len(self.drains) + sum(each.has_diverged or each.has_filled_disk for each in launch.attempts)
        if used > scenario.job.restarts or not earlier - free <= used <= earlier:
            raise Broken("restarts", f"{attempt} has {attempt.record.restarts_left} left")
        if len(set(attempt.members)) != scenario.size or not set(attempt.members) <= set(launch.pool):
            raise Broken("agreement", f"{attempt} has the members {attempt.members}")
        if list(map(launch.rules.roles.of, attempt.members)) != list(
            map(launch.rules.roles.of, launch.pool[: scenario.size])
        ):
            raise Broken("roles", f"{attempt} has a node in another role's place: {attempt.members}")
        last = launch.attempts[-1] if launch.attempts else None
        if last and last.has_succeeded and not self._time_unheard(last):
            raise Broken("P8", f"{attempt} follows a success")
        if last and last.is_meant_as_last and not self._time_unheard(last):
            raise Broken("restarts", f"{attempt} follows a stop that was wanted")
        if last and last.is_stopped_for_nan and not self._time_unheard(last):
            is_only_cause = not any(job.has_crashed for job in last.jobs.values()) and not self.drains
            if is_only_cause and not (launch.rules.on_nan == "rollback" and attempt.record.rollback):
                raise Broken("on_nan", f"{attempt} follows a NaN, and is no rollback")

    def _check_fence(self, attempt: TrueAttempt, driver: Any) -> None:
        """An attempt is armed only where each earlier job is known to have ended, or has no lease any more.

        A job that has stopped by itself, but could tell nobody, might as well have run on.
        """
        for earlier in [] if self.were_files_deleted else attempt.launch.attempts:
            for name, job in earlier.jobs.items():
                heard_at = self._world.now if name == driver.name else driver.machine.news.get(name, -inf)
                if heard_at < job.ended_at and self._world.now < job.leased_until and not job.has_finished:
                    raise Broken("fence", f"{attempt} is armed while {earlier} might run on {name}")

    def on_start(self, job: Job) -> None:
        attempt = job.attempt
        if attempt.launch.is_refused:
            raise Broken("P6", f"{attempt} was refused, and starts on {job.name}")
        if not all(name in attempt.jobs and attempt.jobs[name].is_armed for name in attempt.members):
            raise Broken("P6", f"{attempt} starts on {job.name}, though another node may yet refuse it")
        if not self.were_files_deleted and any(attempt.launch.command.began <= down.began for down in self._downs):
            raise Broken("P3", f"{attempt} starts on {job.name} after a `down` that exited with 0")
        if not job.is_service and any(each.is_service and not each.is_ready for each in attempt.jobs.values()):
            raise Broken("roles", f"{attempt} starts on {job.name} before its service is ready")
        if self._world.now > self._lease_end(job):
            raise Broken("lease", f"{job.name} starts {attempt} without one")
        self._check_one_writer()
        for earlier in [] if self.were_files_deleted else self.attempts[: self.attempts.index(attempt)]:
            for old in earlier.jobs.values():
                if old.is_alive and old.started_at < inf and self._world.now < old.leased_until:
                    raise Broken("fence", f"{attempt} starts while {earlier} has a lease on {old.name}")

    # While jobs run.

    def on_thaw(self) -> None:
        self._world.after(2 * AN_INSTANT, self._check_one_writer)

    def _check_one_writer(self) -> None:
        """Check that one attempt writes. Only a start or a thaw makes a job write, so it is called after those."""
        now = self._world.now
        jobs = [job for node in self._cluster.nodes.values() for job in node.jobs]
        writers = [job for job in jobs if job.writes and now > job.thawed_at + AN_INSTANT]
        for job in writers:
            if job.attempt is not writers[0].attempt and not self.were_files_deleted:
                raise Broken("P2", f"{job.attempt} writes on {job.name} beside {writers[0].attempt}")

    def on_work(self, job: Job) -> None:
        if not job.machine.holds_gpus:
            raise Broken("P6", f"{job.attempt} runs on {job.name} with no claim on its GPUs")
        if self._world.now > max(self._lease_end(job) + 2.0, job.thawed_at + AN_INSTANT) and job.termed_at == inf:
            raise Broken("lease", f"{job.attempt} runs on {job.name}, and its guard lets it")
        if job.supervisor.is_alive and not job.supervisor.freezes:
            self.on_step(job.supervisor)  # it may have slept through a deadline

    def on_step(self, driver: Any) -> None:
        """Check what a supervisor that is awake owes its job."""
        job = driver.attempt.job if driver.attempt else None
        if job and job.is_alive:
            lease_left = driver.supervisor.attempt.lease_end - driver.machine.clock()
            job.leased_until = self._world.now + lease_left / driver.machine.rate
        if not job or not job.writes or self._world.now < driver.thawed_at + AN_INSTANT:
            return
        now = self._world.now
        rules = driver.rules
        if now > self._lease_end(job) + AN_INSTANT:
            raise Broken("lease", f"{job.attempt} runs on {job.name} after its lease has ended")
        if now - job.termed_at > rules.grace * CLOCK_DRIFT + AN_INSTANT:
            raise Broken("stop_grace", f"{job.attempt} lives on {job.name} past it")
        if not driver.attempt.report.cause:
            self._check_time_limit(job, rules)
            self._check_hang_timeout(job, rules)

    def _lease_end(self, job: Job) -> float:
        """Return the latest moment to which a lease can honestly run, by the node's oldest news of a peer."""
        attempt = job.attempt
        rules = job.supervisor.rules
        if attempt.record.restarts_left == 0 or not rules.is_network_proved:
            return inf
        oldest = inf
        for name, peer in attempt.jobs.items():
            if peer is not job and not peer.has_finished and not peer.supervisor.supervisor.state.ending:
                oldest = min(oldest, job.machine.news.get(name, -inf))
        return oldest + (rules.replace_after + rules.grace + 2 * rules.beat_interval) * CLOCK_DRIFT

    def _check_time_limit(self, job: Job, rules: Rules) -> None:
        if rules.time_limit is None:
            return
        spent = 0.0
        for earlier in job.attempt.launch.attempts:
            if earlier.number < job.attempt.number and earlier.all_started_at < inf and not self._time_unheard(earlier):
                spent += min(min(each.ended_at, each.termed_at) - each.started_at for each in earlier.jobs.values())
        running_for = self._world.now - job.started_at
        if running_for > AN_INSTANT and spent + running_for > rules.time_limit * CLOCK_DRIFT + AN_INSTANT:
            raise Broken("time_limit", f"{job.attempt} runs on past it on {job.name}")

    def _check_hang_timeout(self, job: Job, rules: Rules) -> None:
        attempt = job.attempt
        if rules.hang_timeout is None or attempt.cause or attempt.has_succeeded or self._was_any_lost(attempt):
            return
        signs_of_life = [self.disturbed_until + 10, attempt.all_started_at]
        signs_of_life += [each.last_output for each in attempt.jobs.values()]
        if self._world.now - max(signs_of_life) > rules.hang_timeout + _NEWS_TAKES:
            raise Broken("hang_timeout", f"{attempt} has been silent past it, and runs on")

    # Stopping.

    def on_signal(self, job: Job, number: signal.Signals) -> None:
        """A supervisor asks a sound job's ranks first, and leaves them alone for the grace, while the lease lasts."""
        driver = job.supervisor
        if Running.process is not driver or job.started_at == inf or job.has_finished:
            return
        cause = driver.supervisor.attempt.report.cause
        is_undisturbed = not self.disturbances and not self.losses and "ctrl_c" not in self.faults
        may_save = number is signal.SIGTERM and cause and cause.lets_job_save
        if may_save and job.is_service:
            if is_undisturbed and any(each.is_saving and each.is_alive for each in job.attempt.jobs.values()):
                raise Broken("saving", f"the service of {job.attempt} gets TERM while its users save")
        elif may_save and (job.is_saving or job.termed_at == inf):
            raise Broken("saving", f"all of {job.attempt} gets TERM on {job.name} before its ranks have saved")
        is_in_grace = (self._world.now - job.termed_at) * CLOCK_DRIFT + AN_INSTANT < driver.rules.grace
        if number is signal.SIGKILL and job.is_saving and is_in_grace and is_undisturbed:
            raise Broken("saving", f"{job.attempt} is killed on {job.name} while it saves, within stop_grace")

    def on_report(self, driver: Any, attempt: TrueAttempt, report: Report) -> None:
        if report.cause and not attempt.cause:
            self._world.log(driver.name, "is the first to stop", attempt, "for", report.cause)
            attempt.cause = report.cause
            attempt.stopped_at = self._world.now
            if not self._is_just(attempt, report.cause):
                raise Broken("P1", f"{attempt} was healthy, and is stopped for {report.cause}")
        job = attempt.jobs.get(driver.name)
        has_succeeded = job and (attempt.has_succeeded if job.is_service else job.has_finished or job.exit_code == 0)
        if report.state is NodeState.SUCCEEDED and not has_succeeded:
            raise Broken("P8", f"{driver.name} calls {attempt} a success")
        if report.state in FINAL and job and job.is_alive:
            raise Broken("P2", f"{driver.name} says that {attempt} has ended, and it lives")

    def _is_just(self, attempt: TrueAttempt, cause: Cause) -> bool:
        jobs = attempt.jobs.values()
        now = self._world.now
        rules = attempt.launch.rules
        if attempt.started_at == inf and (self.faults or self._cluster.scenario.unready):
            return True  # nothing has trained yet; `progress` judges whether that was right
        if cause.kind is Reason.TIME_LIMIT:
            ran = sum(_longest_run(each, now) for each in attempt.launch.attempts)
            return ran * CLOCK_DRIFT >= (rules.time_limit or inf) - 0.5
        if cause.kind is Reason.DRAIN:
            return machine_of(cause.node or "") in self.drains.values()
        if cause.kind is Reason.NAN:
            return attempt.has_diverged and rules.on_nan != "warn"
        if cause.on_purpose:
            return self.has_user_stepped_in
        if cause.kind is Reason.FAILED:
            scenario = self._cluster.scenario
            is_too_slow = scenario.service is not None and scenario.loads > (scenario.service.timeout or inf)
            return is_too_slow or any(job.has_crashed or job.exit_code == 137 for job in jobs)
        if cause.kind is Reason.HANG and cause.detail:
            return now - attempt.stalled_since >= (rules.collective_timeout or inf) - 0.1
        if cause.kind is Reason.HANG:
            quiet_since = max(attempt.started_at, *(job.last_output for job in jobs))
            return now - quiet_since >= (rules.hang_timeout or inf) - 0.1 or self._time_unheard(attempt) > 0
        return self._time_unheard(attempt) >= rules.replace_after - 3 * rules.beat_interval

    def _was_any_lost(self, attempt: TrueAttempt) -> bool:
        since = attempt.created - _NEWS_TAKES
        return any(name in attempt.members and when > since for name, when in self.losses)

    def _time_unheard(self, attempt: TrueAttempt) -> float:
        """Return for how long its members have been disturbed, in sum."""
        if self._was_any_lost(attempt):
            return inf
        now = self._world.now
        since = attempt.created - _NEWS_TAKES
        spans = [each for each in self.disturbances if each.node in attempt.members and each.end > since]
        return sum(min(now, each.end) - each.start + AN_INSTANT for each in spans)

    def on_release(self, driver: Any) -> None:
        """A node keeps its GPUs while its job lives, and as a member for as long as another attempt may follow."""
        if any(job.supervisor is driver for job in driver.machine.jobs):
            raise Broken("P6", f"{driver.name} gives up its GPUs while its job lives")
        state = driver.supervisor.state
        is_needed = driver.name in state.record.members and state.record.restarts_left > 0 and not state.ending
        if is_needed and not any(name == driver.name for name, _ in self.losses):
            raise Broken("P11", f"{driver.name} gives up its GPUs between attempts")

    # What the user is told.

    def on_notify(self, driver: Any, notify: Notify) -> None:
        driver.launch.notifications.append(notify)
        if notify.state == "succeeded" and not driver.launch.attempts[-1].has_succeeded:
            raise Broken("P8", f"{driver.name} posts a success that was none")

    def on_controller_phase(self, command: Any, control: ControllerMachine, before: Phase) -> None:
        """A controller that was away gives every node time to answer before it explains a failure."""
        self._world.log(command, "is", control.phase.name, "in attempt", control.number)
        view = control.view
        has_judged = before in (Phase.WATCHING, Phase.SWEEPING) and control.phase in (Phase.BETWEEN, Phase.DONE)
        unheard = [name for name in view.absent if view.reports[name].state not in FINAL]
        unheard = [name for name in unheard if self._cluster.nodes[name].is_on]
        causes = [report.cause for report in view.reports.values() if report.cause]
        has_failed = bool(causes) and not any(cause.on_purpose for cause in causes)
        was_just_away = self._world.now - command.back_at < 10
        if has_judged and has_failed and unheard and was_just_away and not self.has_user_stepped_in:
            raise Broken("P5", f"attempt {control.number} is judged before {unheard} had time to answer")

    def on_command_end(self, command: Any) -> None:
        result = command.result
        if not isinstance(result, Status):
            if command.pool and "nothing was started" in str(result):
                self._on_refusal(self.launches[command.pool.generation])
            return
        if result.state == "succeeded" and not any(attempt.has_succeeded for attempt in self.attempts):
            raise Broken("P8", f"{command} tells of a success that was none")
        if command.verb == "down" and any(node.state == "unknown" for node in result.nodes):
            return  # it exits with 1, and names the nodes that may go on
        is_all_within_reach = not self.losses and not self.disturbances and not self.faults & _HIDE_NODES
        if result.state in _FINAL_STATES or (result.state == "unknown" and is_all_within_reach):
            self.final_readings.append((command, result))
        if command.verb == "down":
            self._on_down(command)
        if command.verb == "drain" and result.live and not self.faults & RESTARTS:
            self._on_drained(self.drains[command])

    def _on_drained(self, name: str) -> None:
        """A drained node that could be asked has neither a job nor a claim on its GPUs."""
        node = self._cluster.nodes[name]
        is_within_reach = not self.losses and not self.disturbances and not self.faults & _HIDE_NODES
        if is_within_reach and not self.were_files_deleted and (node.jobs or node.holds_gpus):
            raise Broken("drain", f"`drain` exits with 0, and {name} is not free")

    def _on_refusal(self, launch: Launch) -> None:
        launch.is_refused = True
        if any(attempt.started_at < inf for attempt in launch.attempts):
            raise Broken("P6", f"`{launch.name}` says that nothing was started, and something was")

    def _on_down(self, command: Any) -> None:
        self._downs.append(command)
        for node in self._cluster.nodes.values():
            for job in node.jobs:
                is_covered = job.started_at < inf and job.attempt.launch.command.began <= command.began
                is_replaced = job.name not in self.attempts[-1].members
                is_fenced = is_replaced and self._world.now > job.leased_until  # `on_work` sees to it that it pauses
                if is_covered and not is_fenced and not self.were_files_deleted:
                    raise Broken("P3", f"`down` exits with 0, and {job.attempt} lives on {job.name}")


def _longest_run(attempt: TrueAttempt, now: float) -> float:
    """Return the most that a supervisor can count for an attempt. One that was frozen learns late of its job's end."""
    started = [job for job in attempt.jobs.values() if job.started_at < inf]
    return max((max(min(now, job.ended_at), job.supervisor.thawed_at) - job.started_at for job in started), default=0.0)
