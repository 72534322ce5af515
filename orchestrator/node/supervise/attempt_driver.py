"""Performs one attempt for a supervisor: its files, its processes, its output and its reports.

`lifecycle/attempt.py` decides what is to be done to the job. This driver does it, and tells that machine what happens.
"""

from __future__ import annotations

import signal
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Callable, Mapping, Tuple

from .. import clock, sysfs
from ..convert import dumps
from ..lifecycle.attempt import Attempt, Do, Examined, Exited, Happened, Observed, Reviewed
from ..lifecycle.supervisor import Arm, BecameSafe, Event, Signal
from ..protocol import Refusal
from ..protocol.commands import StackDump
from ..protocol.copying import CopierOrder, Resumption
from ..protocol.loss import Loss, OnNan
from ..protocol.pool import Beat, Outcome, Status
from ..protocol.recipes import Recipe
from ..protocol.runs import FINAL, Checkpoint, ClaimGpus, History, Manifest, NodeState, Problem, Report, Stacks, Trouble
from ..protocol.samples import Sample
from ..runtime import shell
from ..threads import in_background, within
from . import claims, local_sockets, service_port, store
from .copier_line import CopierLine
from .guard import Charge
from .job import arming, kernel, shutdown, slots
from .job.disk_writer import DiskWriter
from .job.last_error import OutputTail
from .job.loss_watch import LossWatch
from .job.monitor import JobMonitor
from .job.processes import ContainerJobProcesses, JobProcesses
from .loop import Loop
from .ranks.watch import CollectiveWatch
from .store import DISK_PATIENCE, RunFiles

if TYPE_CHECKING:
    from .job.readiness import ReadinessProbe

Places = Mapping[str, Tuple[str, int]]  # where each node's copier listens
_SIGNALS = {Do.PAUSE: signal.SIGSTOP, Do.RESUME: signal.SIGCONT, Do.TERM: signal.SIGTERM, Do.KILL: signal.SIGKILL}
_STALLED_DISK_PATIENCE = 600.0
_KERNEL_PATIENCE = 5.0
_WAIT_FOR_WRITER = 0.01
_READ_LOSS_EVERY = 0.25


@dataclass(frozen=True)
class SupervisorContext:
    """What is the same for all attempts of a supervisor."""

    loop: Loop
    recipe: Recipe
    manifest: Manifest  # of the first attempt
    files: RunFiles
    copier: CopierLine | None
    epoch: float  # the wall time at which the clock read 0
    feed: Callable[[Event], None]  # gives the supervisor's machine an event


class AttemptDriver:
    """The effects of one attempt. Making one begins to arm the job, or fails the attempt with the refusal."""

    def __init__(self, context: SupervisorContext, filling: slots.Slots, places: Places, action: Arm) -> None:
        refusal = action.refusal
        self._drained = action.drained
        self._context = context
        self._feed = context.feed
        self._filling = filling
        self._number = filling.record.attempt
        self._spec = slots.fill(context.recipe, filling)
        self._files = context.files.attempt(self._number)

        self._job: JobProcesses | None = None  # None until its shell has been started
        self._performed: set[Do] = set()  # the machine's actions so far
        self._reported: set[Happened] = set()  # the events that the machine has been given

        # A full report is the machine's, with the fields in `_details` added.
        self._report = Report(NodeState.ARMING)
        self._details: dict[str, Any] = {"folder": self._files.folder, "boot": sysfs.boot_id()}
        self._full_report = self._report
        self._full_report_parts: object = None
        self._last_saved: object = None

        self._is_prepared = False
        self._has_script = False
        self._has_started = False
        self._has_exited = False
        self._is_dumping = False
        self._evidence: Outcome | None = None  # set by a thread, and passed on once the output is on disk
        self._resumption = context.recipe.copying.first if context.recipe.copying else Resumption()
        self._last_safe: Checkpoint | None = None
        self._next_review = 0.0
        self._next_loss_reading = 0.0
        self._observed = Observed(loss=None)  # what the machine was last told
        self._told_loss: Loss | None = None  # what the copier was last told
        self._writes_until = inf

        self._tail = OutputTail()
        self._loss_watch = LossWatch(ends_at_divergence=context.recipe.rules.on_nan is not OnNan.WARN)
        self._writer = DiskWriter(self._files.folder, self._on_written)
        self._monitor = JobMonitor(self._spec, self._pids, self._wall_time, self._save_history)
        self._collectives = CollectiveWatch(
            context.recipe.node, filling.record.members, context.recipe.rules, self._stacks
        )
        self._probe: ReadinessProbe | None = None  # of a service that has started
        self._kernel = kernel.KernelWatch(self._spec.devices)
        listener = local_sockets.listen(self._files.address)
        self._server = local_sockets.Server(context.loop, listener, on_message=lambda client, message: None)

        self._awaits_checkpoint = bool(context.copier and filling.record.restarts_made and not refusal)
        if self._awaits_checkpoint:
            self._tell_copier(places, resume=True)
        in_background(self._prepare, refusal)

    # Before the start.

    def _prepare(self, refusal: Problem | None) -> None:
        """Make the files, claim the GPUs and start the shell. A disk or a container's engine may be slow."""
        bash = None
        try:
            within(DISK_PATIENCE, lambda: self._files.create(self._manifest()))
            if not refusal:
                service_port.claim(self._context.recipe, self._files.where.run)
                self._claim_gpus()
                self._kernel.begin()
                bash = shell.Shell(self._spec.environment, [shell.READ_SCRIPT], self._files.marker, keeps_results=True)
        except Refusal as error:
            refusal = Problem(str(error), error.fix)
        except OSError as error:
            refusal = refusal or Problem(f"{error.filename or 'its state_dir'}: {error.strerror or error}")
        except Exception as error:
            refusal = Problem(f"its supervisor failed: {error!r}")
        self._context.loop.call_soon(partial(self._on_prepared, bash, refusal))

    def _manifest(self) -> Manifest:
        """Return this attempt's manifest, which is the first one's with the new members and plan."""
        first = self._context.manifest
        record = self._filling.record
        return replace(
            first,
            attempt=record.attempt,
            attempt_created=self._wall_time() if record.restarts_made else first.attempt_created,
            nodes=record.members,
            plan=slots.plan_of(self._context.recipe, self._filling, self._spec),
        )

    def _claim_gpus(self) -> None:
        manifest = self._context.manifest
        recipe = self._context.recipe
        gpus = slots.part_for(recipe, self._filling.has_spare).gpus
        # A run that has been launched waits behind no ticket, so it claims as the first to arrive.
        claim = ClaimGpus(indexes=gpus, holder=manifest.run, share=recipe.shares_gpus, owner=manifest.owner, arrival=0)
        claims.claim_gpus(claim)

    def _on_prepared(self, bash: shell.Shell | None, refusal: Problem | None) -> None:
        """Take over the shell that `_prepare` has started, or else report why there is none."""
        self._is_prepared = True
        if not bash:
            self._has_exited = True
            self._feed(Exited(1, refusal))
            return
        kind = ContainerJobProcesses if self._spec.environment.container else JobProcesses
        self._job = kind(
            self._context.loop, self._spec, bash, on_output=self._on_output, on_rank_news=self._collectives.hear_rank
        )
        self._details["shell"] = (bash.pid, bash.started)
        self._details["container"] = bash.inside.to_record() if bash.inside else None
        for action in (Do.TERM, Do.KILL):  # it was stopped meanwhile
            if action in self._performed:
                self._job.signal(_SIGNALS[action])

    def _give_script(self, job: JobProcesses) -> None:
        """Let the shell run `setup`, once the copier has fetched the checkpoint."""
        copier = self._context.copier
        if self._report.cause:
            return
        if not self._awaits_checkpoint:
            self._has_script = True
            job.arm(self._spec)
        elif copier and copier.news.attempt >= self._number:
            self._has_script = True
            self._details["notes"] = copier.news.notes
            self._resumption = Resumption(name=copier.news.name, has_older=copier.news.has_older)
            filling = replace(self._filling, checkpoint=copier.news.name, checkpoint_variables=copier.news.variables)
            spec = slots.fill(self._context.recipe, filling)
            job.arm(spec, copier.news.refusal)

    def _start_if_ready(self, job: JobProcesses) -> None:
        """Start the job, once the copier has moved aside the checkpoints that are in its way."""
        if Do.START not in self._performed or self._has_started or self._report.cause:
            return
        copier = self._context.copier
        if not copier or copier.news.begun >= self._number:
            self._has_started = True
            job.start()
            self._start_probe()

    def _start_probe(self) -> None:
        """Begin to ask a service whether it is ready."""
        recipe = self._context.recipe
        ready = recipe.rules.roles.of(recipe.node).ready
        if not ready:
            return
        from .job.readiness import ReadinessProbe  # it loads http.client, which only a service needs

        addresses = slots.member_addresses(recipe, self._filling)
        is_one_machine = len(set(addresses.values())) == 1
        self._probe = ReadinessProbe(ready, addresses[recipe.node], is_one_machine, self._context.loop.wake)
        self._probe.start()

    # What the supervisor's loop calls.

    def perform(self, action: Do, places: Places) -> None:
        """Do to the job what the machine has decided."""
        self._performed.add(action)
        if not self._job or Happened.EMPTIED in self._reported:
            return
        if action is Do.START:
            self._tell_copier(places, begin=True)
            self._start_if_ready(self._job)
            self._monitor.on_job_started([places.get(name, ("", 0))[0] for name in self._spec.nodes])
        elif action is Do.SAVE_STACKS:
            self._is_dumping = True
            in_background(self._dump_stacks)
        elif action is Do.ASK_TO_SAVE:
            self._job.ask_to_save()
            self._context.loop.wake()
        elif action in _SIGNALS:
            self._job.signal(_SIGNALS[action])

    def tick(self) -> float:
        """Return the seconds until this driver must be looked at again."""
        if not self._job or Happened.EMPTIED in self._reported:
            return inf
        self._job.keep_reading(not self._writer.is_behind)
        seconds = min(self._job.tick(), self._monitor.tick())
        if self._loss_watch.has_unread:
            seconds = min(seconds, _READ_LOSS_EVERY)
        if self._writer.is_behind:
            return min(seconds, _WAIT_FOR_WRITER)
        return seconds

    def look(self) -> None:
        """Look at the job's processes, and tell the machine what has changed."""
        if not self._is_prepared:
            return
        if Happened.EMPTIED not in self._reported:
            are_processes_left = self._look_at_processes(self._job) if self._job else False
            if Do.ABANDON in self._performed or not (are_processes_left or self._is_dumping):
                self._on_emptied(are_processes_left)
        if self._evidence and (self._writer.is_idle or self._writer.is_stalled):
            evidence = self._evidence
            self._evidence = None
            self._details.update(entries=self._writer.entries, gap=self._writer.loss_notice())
            self._feed(Examined(evidence))

    def publish(self, report: Report, trouble: str) -> None:
        """Send the report to the helpers that watch, and save it when a later reader would need that."""
        self._report = report
        self._update_details(trouble)
        if self._full_report_parts != (report, self._details):  # this runs for each line of output
            self._full_report_parts = (report, dict(self._details))
            self._full_report = replace(report, **self._details)
        self._send_report(self._full_report)
        self._save_report(self._full_report)

    def _update_details(self, trouble: str) -> None:
        self._details.update(
            trouble=trouble,
            dropped=bool(self._writer.dropped_bytes),
            torch=self._monitor.uses_torch,
            joined=self._monitor.has_joined,
            overrides=self._monitor.overrides,
        )
        if self._job:
            self._details["ranks"] = self._job.ranks
        copier = self._context.copier
        if copier and self._report.state not in FINAL:
            news = copier.news
            self._details.update(checkpoint=news.checkpoint, copier_trouble=news.trouble, copier_warning=news.warning)
            self._details["before_nan"] = news.before_nan if self._report.divergence else ""

    def pass_loss_on(self, loss: Loss | None) -> None:
        """Tell rank 0's copier how far the loss is finite, so that it can hold the last sound checkpoint."""
        is_first = self._spec.nodes[0] == self._context.recipe.node
        if self._context.copier and is_first and loss and loss != self._told_loss:
            self._told_loss = loss
            self._context.copier.tell(CopierOrder(loss=loss))

    def _send_report(self, report: Report) -> None:
        """Send a report to each watcher that lacks it. One that is behind gets it in a later turn."""
        for watcher, last_sent in self._server.clients.items():
            if last_sent is not report and local_sockets.offer(watcher, dumps(replace(report, clock=clock.now()))):
                self._server.clients[watcher] = report

    def _save_report(self, report: Report) -> None:
        """Save a report if it has news for a later reader: how to find the processes, or how it all ended."""
        worth_saving: object = report
        if report.state not in FINAL:
            worth_saving = (self._monitor.has_begun, report.ranks, report.checkpoint, report.divergence)
        if self._is_prepared and worth_saving != self._last_saved:
            self._last_saved = worth_saving
            self._writer.save_later("state", partial(self._files.save, report))

    def guard_charge(self, attempt: Attempt) -> Charge:
        """Return what the guard must know of this attempt."""
        if not self._job or (Happened.EMPTIED in self._reported and not self._details["survivors"]):
            return Charge()
        found_by = Report(shell=self._details["shell"], container=self._details["container"])
        has_lease = attempt.is_under_lease and attempt.lease_end < inf
        return Charge(attempt=self._number, processes=found_by, lease_end=attempt.lease_end if has_lease else None)

    def with_rank_news(self, node: str, message: Beat | Status) -> Beat | Status:
        """Return a message that is about to go to `node`, with the news of this node's ranks added."""
        if message.attempt != self._number:
            return message
        return self._collectives.attach(node, message)

    def hear_node(self, node: str, message: Beat | Status, now: float) -> None:
        """Take the news of ranks from another node's message."""
        if message.attempt == self._number:
            self._collectives.hear_node(node, message, now)

    def is_still_writing(self) -> bool:
        """True while the disk has not taken all output, up to a limit."""
        self._writes_until = min(self._writes_until, clock.now() + _STALLED_DISK_PATIENCE)
        return not self._writer.is_idle and clock.now() < self._writes_until

    def close(self) -> None:
        self._writer.close()
        self._server.close()

    # While it runs.

    def _look_at_processes(self, job: JobProcesses) -> bool:
        """Move the job on, and tell the machine of each change. Returns whether any process of it is left."""
        if not self._has_script and job.exit_code is None:
            self._give_script(job)
        if job.exit_code is None:
            self._start_if_ready(job)
        if Do.SAVE_STACKS in self._performed and not self._is_dumping:
            self._report_once(Happened.STACKS_SAVED)
        if Do.ASK_TO_SAVE in self._performed and not job.is_saving:
            self._report_once(Happened.SAVERS_ENDED)
        are_processes_left = job.reap()
        if job.announcement.word == arming.ARMED and Happened.ARMED not in self._reported:
            self._monitor.note_setup(job.announcement.values_after_setup)
            self._report_once(Happened.ARMED)
        has_just_exited = job.exit_code is not None and not self._has_exited
        if has_just_exited or clock.now() >= self._next_loss_reading:
            self._observe()
        if job.exit_code is not None and has_just_exited:
            self._has_exited = True
            if job.exit_code == 0 and not self._report.cause and shutdown.is_under_way():
                self._feed(Signal.TERMINATED)  # first, so that the exit counts as no success
            problem = arming.problem(job.announcement.word, job.exit_code, self._spec)
            self._feed(Exited(job.exit_code, problem))
            self._monitor.on_job_ended()
        if Do.START in self._performed and not self._has_exited and clock.now() >= self._next_review:
            self._next_review = clock.now() + self._context.recipe.rules.beat_interval / 2
            stall, straggler = self._collectives.review()
            self._details["straggler"] = straggler
            if straggler:
                self._details["last_straggler"] = straggler
            self._feed(Reviewed(stall))
        self._report_safe_checkpoint()
        self._report_readiness()
        return are_processes_left

    def _observe(self) -> None:
        """Tell the machine if the loss has changed, or the forecast for the disks."""
        self._next_loss_reading = clock.now() + _READ_LOSS_EVERY
        copier = self._context.copier
        disk_warning = copier.news.disk_warning if copier and self._has_started else ""
        observed = Observed(self._loss_watch.review(), disk_warning)
        if observed != self._observed:
            self._observed = observed
            self._feed(observed)

    def _report_readiness(self) -> None:
        if not self._probe:
            return
        if self._has_exited or self._report.cause:
            self._probe.stop()
        elif self._probe.is_ready:
            self._report_once(Happened.READY)
        self._details["last_probe"] = self._probe.obstacle

    def _report_safe_checkpoint(self) -> None:
        copier = self._context.copier
        safe = copier.news.checkpoint if copier else None
        if safe and safe != self._last_safe:
            self._last_safe = safe
            self._feed(BecameSafe(safe.saved))

    def _report_once(self, event: Happened) -> None:
        if event not in self._reported:
            self._reported.add(event)
            self._feed(event)

    def _tell_copier(self, places: Places, resume: bool = False, begin: bool = False) -> None:
        if self._context.copier:
            recipe = self._context.recipe
            order = CopierOrder(
                attempt=self._number,
                members=self._spec.nodes,
                places={name: places[name] for name in recipe.rules.roles.peers(recipe.node, among=places)},
                resume=resume,
                rejected=self._filling.record.rejected_checkpoint,
                rollback=self._filling.record.rollback,
                begin=begin,
                drained=self._drained,
            )
            self._context.copier.tell(order)

    def _on_output(self, stream: int, data: bytes) -> None:
        self._writer.add(self._wall_time(), stream, data)
        self._tail.add(data)
        if self._has_started:
            self._loss_watch.add(self._wall_time(), stream, data)
        self._feed(Signal.OUTPUT)

    def _on_written(self) -> None:
        """Tell the watchers that the log has grown. The writer's thread calls this."""
        for watcher in list(self._server.clients):
            local_sockets.offer(watcher, b"+")
        if Happened.EMPTIED in self._reported:
            self._context.loop.wake()

    def _pids(self) -> list[int]:
        return self._job.pids() if self._job else []

    def _stacks(self) -> list[StackDump]:
        return self._job.stacks() if self._job else []

    def _dump_stacks(self) -> None:
        try:
            self._save("stacks", Stacks(self._stacks()))
        finally:
            self._is_dumping = False
            self._context.loop.wake()

    def _save_history(self, samples: list[Sample]) -> None:
        self._save("history", History(samples))

    def _save(self, name: str, record: object) -> None:
        self._writer.save_later(name, lambda: store.write(self._files.path(f"{name}.json"), record))

    def _wall_time(self) -> float:
        """Return a wall time that never runs backwards."""
        return self._context.epoch + clock.now()

    # At the end.

    def _on_emptied(self, are_processes_left: bool) -> None:
        """Close the job, of which nothing is left but what survives KILL, and begin to examine its end."""
        self._details["survivors"] = tuple(self._pids()) if are_processes_left else ()
        self._report_once(Happened.EMPTIED)
        if self._job:
            self._details["kept_results"] = self._job.kept_results
            self._job.close()
        in_background(self._examine, are_processes_left)

    def _examine(self, is_stuck: bool) -> None:
        """Gather what the checkpoints, the kernel and the output say of how the attempt has ended. It may block."""
        evidence = Outcome(state=NodeState.UNKNOWN, is_stuck=is_stuck)
        try:
            evidence = self._with_checkpoint_evidence(evidence)
            evidence = self._with_kernel_evidence(evidence)
        except OSError:
            pass  # the output alone must do
        finally:
            self._evidence = self._tail.evidence(evidence)
            self._context.loop.wake()

    def _with_checkpoint_evidence(self, evidence: Outcome) -> Outcome:
        copier = self._context.copier
        if not copier or not self._job or not self._has_started:
            return evidence
        has_succeeded = self._job.exit_code == 0 and not self._report.cause
        saved = copier.saves.end(succeeded=has_succeeded, resumed_from=self._resumption.name)
        loaded = self._resumption.name if self._resumption.has_older else ""
        safe = self._last_safe
        is_new = safe is not None and not safe.path.endswith(f"/{self._resumption.name}")
        return replace(evidence, saved_checkpoint=saved, loaded=loaded, has_new_safe_checkpoint=is_new)

    def _with_kernel_evidence(self, evidence: Outcome) -> Outcome:
        cause = self._report.cause
        if cause:
            has_failed = not cause.on_purpose
        else:
            has_failed = bool(self._job and self._job.exit_code)
        if Do.START not in self._performed or not has_failed:
            return evidence
        events = within(_KERNEL_PATIENCE, self._kernel.events)
        self._details["kernel"] = events
        troubles = {event.kind for event in events}
        return replace(evidence, has_gpu_fault=Trouble.GPU_HARDWARE in troubles, lost_link=Trouble.LINK in troubles)
