"""Warnings about a live attempt that its states and its silence give. Each is said once for each time it arises."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from orchestrator.errors import NotReady, OrchError
from orchestrator.events import Reporter
from orchestrator.hosts import fold_machines
from orchestrator.node.protocol.orders import Standing
from orchestrator.node.protocol.runs import NodeState, Report
from orchestrator.run.controller.attempt_view import AttemptView
from orchestrator.run.controller.mirror import NodeMirror
from orchestrator.run.observe.explain import ALONE, ALONE_FIX
from orchestrator.run.records.runs import Attempt
from orchestrator.run.state import alerts, attempt_state, overrides
from orchestrator.run.state.attempt_state import Reports, RunState
from orchestrator.text import duration

_BLIP = 1.5  # a shorter loss of contact is not mentioned
_SECOND_WITNESS = 6.0  # a beat each for rank 0 to notice, to pass it on and for another to judge; and some
_LONG_SILENCE = 120.0
_EARLY_EXIT = 10.0  # the least time by which a node must have ended before the others
_SLOW_TO_JOIN = 180.0  # nodes that have not connected to each other by then probably never will


class LiveWarnings:
    """Warns about one attempt. To add a warning, write an `_of_...` method, and call it from `review`."""

    def __init__(self, attempt: Attempt, mirrors: Mapping[str, NodeMirror], reporter: Reporter) -> None:
        self._attempt = attempt
        self._mirrors = mirrors
        self._reporter = reporter
        self._job = attempt.run.cluster.job
        self._id = attempt.run.id
        self._said: dict[str, set[str]] = {}  # by topic, the nodes or texts that have been warned of
        self._silence_began = -1.0
        self._silence_limit = 0.0  # the length of silence at which the next warning is due
        self._first_missed = float("inf")
        self._spares: tuple[str, ...] = ()

    def review(self, view: AttemptView, now: float) -> None:
        """Give the warnings that are due."""
        reports = view.reports
        self._of_contact(view, now)
        self._of_supervisors(reports)
        self._of_disks(reports)
        self._of_checkpoints(reports)
        self._of_loss(reports)
        self._of_own_disk()
        for note in self._new_notes(reports):
            self._reporter.note(note)
        if attempt_state.run_state(reports) is RunState.RUNNING:
            self._of_unheard_nodes(reports, now)
            self._of_services(reports)
            self._of_silence(view, now)
            self._of_collectives(reports)
        for role, peers in self._attempt.run.roles.of_each_worker(reports).items():
            if attempt_state.run_state(reports) is RunState.RUNNING and attempt_state.is_active(peers):
                self._of_early_exits(peers)
            self._of_overrides(role, peers)
            self._of_training_alone(peers, attempt_state.run_state(reports))

    def skip_old_notices(self, reports: Reports) -> None:
        """Take as said the notices that these reports hold. Trouble that lasts is still warned of."""
        self._new_notes(reports)
        self._newly_ready(reports)

    def review_pool(self, standings: Mapping[str, Standing], run: Standing) -> None:
        """Warn of trouble that a supervisor has outside its attempt, such as a webhook that does not answer."""
        self._spares = run.spares
        for name, standing in standings.items():
            self._of_own_trouble(name, standing.trouble)

    def cannot_take_back(self, node: str, error: OrchError) -> None:
        cause = error.problems[0] if isinstance(error, NotReady) and error.problems else error
        if self._new("take back", [node]):
            self._reporter.warn(f"{node} cannot be taken back into the run's pool: {cause.message}", cause.fix)

    def _new(self, topic: str, names: Iterable[str], *, back: str = "") -> list[str]:
        """Return the `names` that have not been warned of under this topic, and remember them.

        If `back` is given, it is said of the names that were warned of and are not among `names` now.
        """
        current = list(names)
        said = self._said.setdefault(topic, set())
        recovered = said.difference(current)
        if back and recovered:
            said -= recovered
            self._reporter.note(f"{fold_machines(sorted(recovered))}: {back}")
        fresh = [name for name in current if name not in said]
        said.update(fresh)
        return fresh

    def _new_notes(self, reports: Reports) -> list[str]:
        return self._new("notes", (note for report in reports.values() for note in report.notes))

    def _newly_ready(self, reports: Reports) -> list[str]:
        roles = self._attempt.run.roles
        services = [role.name for role in roles.each if role.ready]
        ready = [name for name in services if all(each.ready for each in roles.only(name, reports).values())]
        return self._new("ready", ready)

    def _of_contact(self, view: AttemptView, now: float) -> None:
        said = self._said.get("absent", set())
        away = []
        for name, report in view.reports.items():
            absence = view.absent.get(name)
            if absence and now - absence.since > _BLIP and (report.unreachable or name in said):
                away.append(name)
        if fresh := self._new("absent", away, back="reconnected"):
            self._reporter.warn(
                f"{fold_machines(fresh)}: unreachable from here ({view.absent[fresh[0]].reason})",
                "That alone stops nothing. orch keeps trying, and no output is lost.",
            )

    def _of_supervisors(self, reports: Reports) -> None:
        rebooted = [name for name, report in reports.items() if report.rebooted]
        if fresh := self._new("rebooted", rebooted):
            self._reporter.warn(f"{fold_machines(fresh)}: it has rebooted, and nothing of the job is left there")

        killed = [name for name, report in reports.items() if report.lost and not report.rebooted]
        if fresh := self._new("lost", killed):
            self._reporter.warn(f"{fold_machines(fresh)}: its supervisor is gone (it was killed)", self._what_follows())

        frozen = [name for name, report in reports.items() if report.frozen]
        if fresh := self._new("frozen", frozen, back="answers again"):
            self._reporter.warn(f"{fold_machines(fresh)}: its supervisor does not answer", self._what_follows())

        for name, report in reports.items():
            mirror = self._mirrors.get(name)
            self._of_own_trouble(name, report.trouble or (mirror.trouble if mirror else ""))

    def _of_own_trouble(self, name: str, trouble: str) -> None:
        if trouble and self._new("trouble", [name]):
            self._reporter.warn(f"{name}: orch has trouble of its own there ({trouble}); the job goes on")

    def _of_unheard_nodes(self, reports: Reports, now: float) -> None:
        silent = [name for name in attempt_state.most_missed(reports) if not reports[name].lost]
        if self._may_be_hasty(reports, silent, now):
            return
        missed_by_any = {name for report in reports.values() for name in report.silent}
        if missed_by_any and not silent:
            return  # what is missed is a dead supervisor, which has its own warning
        still_silent = [name for name in self._said.get("silent", ()) if name in missed_by_any]
        if fresh := self._new("silent", dict.fromkeys(silent + still_silent), back="heard again"):
            self._reporter.warn(f"{fold_machines(fresh)}: silent; the other nodes do not hear it", self._what_follows())

    def _may_be_hasty(self, reports: Reports, silent: list[str], now: float) -> bool:
        """True while only one node misses another: the one that is cut off may be the first to complain."""
        self._first_missed = min(self._first_missed, now) if silent else float("inf")
        if not silent or len(reports) <= 2:
            return False
        witnesses = sum(silent[0] in state.silent for state in reports.values())
        return witnesses < 2 and now - self._first_missed < _SECOND_WITNESS

    def _what_follows(self) -> str:
        """Return what happens to the run if a node stays silent."""
        if self._job.peer_timeout is None:
            return f"peer_timeout is off, so the run goes on until `orch down {self._id}`."
        has_leases = any(report.leased for report in self._attempt.states().values())
        if self._spares and has_leases:
            limit = replace(self._attempt.run.rules, has_spares=True).replace_after
            return f"A spare takes its place if that lasts {duration(limit)}."
        condition = "" if has_leases else " with no output"
        return f"The run stops if that lasts {duration(self._job.peer_timeout)}{condition} (peer_timeout)."

    def _of_disks(self, reports: Reports) -> None:
        dropping = [name for name, report in reports.items() if report.dropped]
        if fresh := self._new("dropped", dropping):
            self._reporter.warn(
                f"{fold_machines(fresh)}: the log's disk is full or stalled, so output is being lost; the job goes on",
                "Free some space with `orch clean`, or set `state_dir` to another disk.",
            )
        words = alerts.disk_warning(reports)
        if words and self._new("room", ["any"]):
            self._reporter.warn(f"a disk may fill: {words}", alerts.DISK_FIX)

    def _of_loss(self, reports: Reports) -> None:
        found = alerts.divergence(reports)
        if found and self._job.on_nan == "warn" and self._new("nan", [str(found.step)]):
            fix = f"The job goes on; `orch down {self._id}` stops it. `on_nan` can stop it, or roll it back, by itself."
            self._reporter.warn(found.describe(), fix)

    def _of_checkpoints(self, reports: Reports) -> None:
        is_running = attempt_state.run_state(reports) is RunState.RUNNING
        are_all_heard = not any(report.silent for report in reports.values())
        if is_running and are_all_heard:  # otherwise a failed copy is only a symptom
            for name in self._new("copier", (name for name, report in reports.items() if report.copier_trouble)):
                fix = "The job goes on. `orch status` shows the last checkpoint that is safe."
                self._reporter.warn(f"a checkpoint could not be copied: {reports[name].copier_trouble}", fix)
        for report in reports.values():
            warning = report.copier_warning
            if warning and self._new("saves", [warning.partition(";")[0]]):
                self._reporter.warn(warning, "Correct `checkpoints.path` or `done`, and start the run again.")

    def _of_own_disk(self) -> None:
        error = self._attempt.run.store.error
        if error and self._new("mirror", ["here"]):
            self._reporter.warn(
                f"cannot write to {self._attempt.path}: {error.strerror}; the job goes on, unseen",
                f"The nodes keep the output. Free some space, then run `orch logs -f {self._id}`.",
            )

    def _of_services(self, reports: Reports) -> None:
        for name in self._newly_ready(reports):
            self._reporter.note(f"The service {name} is ready.")

    def _of_early_exits(self, reports: Reports) -> None:
        def has_exited_early(report: Report) -> bool:
            started = attempt_state.moment(report, report.started)
            ended = attempt_state.moment(report, report.ended)
            if report.state is not NodeState.SUCCEEDED or not started or not ended:
                return False
            return time.time() - ended > max(_EARLY_EXIT, (ended - started) / 10)

        if fresh := self._new("early", (name for name, report in reports.items() if has_exited_early(report))):
            self._reporter.warn(
                f"{fold_machines(fresh)}: exited with 0 long before the other nodes, which still run",
                f"If they are waiting for it, they will hang; `orch stacks {self._id}` shows where they stand.",
            )

    def _of_silence(self, view: AttemptView, now: float) -> None:
        if self._silence_began != view.last_output:
            self._silence_began = view.last_output
            self._silence_limit = min(_LONG_SILENCE, (self._job.hang_timeout or float("inf")) / 2)
        quiet = now - self._silence_began
        if quiet >= self._silence_limit and not view.absent:
            self._silence_limit *= 4
            self._reporter.warn(
                f"no node has written output for {duration(quiet)}",
                f"`orch stacks {self._id}` shows where every rank stands.",
            )

    def _of_collectives(self, reports: Reports) -> None:
        stall = attempt_state.stall(reports)
        straggler = attempt_state.straggler(reports)
        limit = self._job.collective_timeout
        was_stalled = "stall" in self._said
        if stall and self._new("stall", [f"{stall.rank} {bool(stall.line)}"]):
            rule = f"The run stops at {duration(limit)} (collective_timeout)." if limit else "That alone stops nothing."
            words = attempt_state.stall_in_words(stall)
            self._reporter.warn(words, f"{rule} `orch stacks {self._id}` shows where every rank stands.")
        elif not stall and was_stalled:
            del self._said["stall"]
            self._reporter.note("The stall is over.")
        if straggler and self._new("straggler", [str(straggler.rank)]):
            fix = "Every step waits for it. Look at its data loading, and at its node with `orch top`."
            self._reporter.warn(f"straggler: {straggler.describe()}", fix)

    def _of_overrides(self, role: str, reports: Reports) -> None:
        problem = overrides.problem(reports, self._job.for_role(role).command)
        if problem and self._new("overrides", ["any"]):
            self._reporter.warn(problem.message, problem.fix)

    def _of_training_alone(self, reports: Reports, state: RunState) -> None:
        if "overrides" in self._said:
            return  # that warning has named the cause
        starts = [attempt_state.moment(report, report.started) or time.time() for report in reports.values()]
        overdue = state is RunState.RUNNING and time.time() - min(starts, default=0) > _SLOW_TO_JOIN
        if (
            attempt_state.trained_alone(reports)
            and (overdue or state is RunState.SUCCEEDED)
            and self._new("alone", [state])
        ):
            self._reporter.warn(ALONE.replace("never formed", "have not yet formed") if overdue else ALONE, ALONE_FIX)
