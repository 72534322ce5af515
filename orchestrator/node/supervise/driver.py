"""Runs a `Supervisor`: turns what happens on the node into its events, and performs its actions.

It needs neither the controller nor the helper, and its main thread never touches a disk. An error of its own costs a
warning, never the job.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import time
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Sequence

from .. import clock, ranges, sysfs
from ..convert import dumps, from_json
from ..protocol import Refusal
from ..protocol.runs import (
    FINAL,
    Beat,
    CopierNews,
    CopierOrder,
    History,
    NodeState,
    Order,
    Problem,
    Report,
    Roll,
    Stacks,
    Verb,
)
from ..protocol.samples import Sample
from ..runtime import processes
from ..threads import in_background
from . import arming, claims, kernel, store
from .collectives import CollectiveWatch
from .gang import Send
from .job import ContainedJob, JobProcesses
from .notifying import NodeNotifier
from .observer import Observer
from .process import Assignment, CopierLine, Process, for_attempt
from .supervisor import Do, Exited, Happened, Heard, Reviewed, Supervisor, SupervisorEvent
from .writer import DiskWriter

_STALLED_DISK_PATIENCE = 600.0
_KERNEL_PATIENCE = 5.0


def supervise(state_dir: str, first: Assignment, copier: CopierLine | None) -> None:
    process = None
    assignment: Assignment | None = first
    early: list[tuple[int, Beat | Roll]] = []
    while assignment:
        try:
            process = process or Process(state_dir, first.spec, copier)
            driver = SupervisorDriver(process, assignment)
        except Exception as error:
            message, files = (
                str(error) if isinstance(error, Refusal) else f"its supervisor failed: {error!r}",
                assignment.files,
            )
            processes.terminate(partial(processes.marked, files.marker), first.spec.rules.stop_grace)
            files.save(Report(NodeState.FAILED, problem=Problem(message, getattr(error, "fix", ""))))
            return
        assignment, early = driver.run(early)


class SupervisorDriver:
    def __init__(self, process: Process, assignment: Assignment) -> None:
        files, spec, _, listener = self._assignment = assignment
        self._process, self._files, self._spec, self._listener = process, files, spec, listener
        self._epoch = time.time() - clock.now()
        self._machine = Supervisor(spec.nodes, spec.rank, spec.rules, clock.now(), self._epoch)
        self._loop, self._links, self._links.on_message = process.loop, process.links, self._hear
        self._clients: set[socket.socket] = set()
        self._next: Assignment | None = None
        self._early: list[tuple[int, Beat | Roll]] = []  # what belongs to the next attempt
        self._told: set[object] = set()  # the events that happen only once
        self._watchers: dict[socket.socket, Report | None] = {}  # with the report that each was last sent
        self._saved: object = None
        self._left = self._dumping = False
        self._awaits_script = True
        self._job = (ContainedJob if spec.environment.container else JobProcesses)(
            self._loop, spec, files.marker, self._record
        )
        self._writer = DiskWriter(files.folder, self._on_written)
        self._observer = Observer(spec, self._job.pids, self._wall_time, self._save_history)
        self._collectives = CollectiveWatch(spec, self._job.stacks)
        self._job.on_news = self._collectives.hear_rank
        self._notifier = NodeNotifier(spec, files.where.run)
        self._kernel, self._kernel_until = kernel.KernelWatch(spec.devices), 0.0
        in_background(self._kernel.begin)
        shell = self._job.shell
        self._facts: dict[str, Any] = {  # the fields of a report that are the driver's
            "port": self._links.port,
            "copier_port": process.copier.port if process.copier else 0,
            "folder": files.folder,
            "boot": sysfs.boot_id(),
            "kernel": (),
            "supervisor": (os.getpid(), processes.start_time(os.getpid())),
            "shell": (shell.pid, shell.started),
            "container": shell.inside and shell.inside.to_record(),
        }
        self._published: tuple[Report, dict[str, Any], Report] | None = None
        listener.setblocking(False)
        self._loop.watch(listener.fileno(), self._accept)
        if spec.rules.in_place:
            process.tell_copier(CopierOrder(process.copier_places, resume=files.where.attempt))
        self._arm()

    def run(self, early: Sequence[tuple[int, Beat | Roll]]) -> tuple[Assignment | None, list[tuple[int, Beat | Roll]]]:
        """Takes what was heard for this attempt before it was made, and returns the same for the next, if any."""
        for rank, message in early:
            self._despite_errors(partial(self._hear, rank, message))
        while not self._left:
            for work in (self._publish, self._wait, self._arm, self._look_at_job, self._keep_time):
                self._despite_errors(work)
        if not self._next:
            claims.release_all(survivors=bool(self._facts.get("survivors")))
            self._process.tell_copier(CopierOrder(succeeded=self._machine.succeeded))
            self._process.close_copier()
        deadline = clock.now() + _STALLED_DISK_PATIENCE
        self._publish()
        while not (self._writer.idle or (self._next and self._writer.stalled)) and clock.now() < deadline:
            self._loop.turn(0.01)
            self._publish()
        self._writer.close()
        for connection in (self._listener, *self._clients):  # so that a slow webhook keeps nobody waiting
            self._loop.forget(connection.fileno())
            connection.close()
        if not self._next:
            self._notifier.wait()
        return self._next, self._early

    def _arm(self) -> None:
        """A restart in place waits for its checkpoint."""
        spec, number, copier = self._spec, self._files.where.attempt, self._process.copier
        news = copier.news if copier and spec.rules.in_place else CopierNews(attempt=number)
        if self._awaits_script and news.attempt >= number and Happened.EMPTIED not in self._told:
            self._awaits_script = False
            self._job.arm(for_attempt(spec, number, news.path) if spec.rules.in_place else spec, news.refusal)

    def _despite_errors(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self._facts["trouble"] = repr(error)[:200]
            time.sleep(0.02)

    def _wait(self) -> None:
        self._job.keep_reading(not self._writer.behind)
        pause = min(self._machine.due - clock.now(), self._job.tick(), self._observer.tick())
        if 0 < pause < 0.003:  # poll rounds up to milliseconds, which would spread the start
            time.sleep(pause)
        else:
            self._loop.turn(min(pause - 0.002, 0.01 if self._writer.behind else 1.0))

    def _keep_time(self) -> None:
        if clock.now() >= self._machine.due:
            self._feed(Happened.TIME)
            self._links.drop_stale()
            if self._machine.report.ended is None:
                stall, self._facts["straggler"] = self._collectives.review()
                self._feed(Reviewed(stall))

    def _hear(self, rank: int, beat: Beat | Roll) -> None:
        now = clock.now()
        self._feed(Heard(rank, beat))
        if beat.in_place > self._spec.rules.in_place:
            self._early.append((rank, beat))
        elif isinstance(beat, Beat) and beat.in_place == self._spec.rules.in_place:
            self._despite_errors(partial(self._collectives.hear_node, rank, beat, now))

    def _look_at_job(self) -> None:
        job = self._job
        if self._process.signalled:
            self._once(Happened.SIGNALLED)
        if Do.SAVE_STACKS in self._told and not self._dumping:
            self._once(Happened.STACKS_SAVED)
        if Happened.EMPTIED not in self._told:
            left = job.reap()
            if job.announcement.word == arming.ARMED and Happened.ARMED not in self._told:
                self._observer.note_setup(job.announcement.values_after_setup)
                self._once(Happened.ARMED)
            if job.exit_code is not None and self._machine.report.ended is None:
                problem = arming.problem(job.announcement.word, job.exit_code, self._spec)
                self._feed(
                    Exited(job.exit_code, problem, self._notifier.last_error(), self._notifier.essence(job.exit_code))
                )
                self._observer.end()
            if Do.GIVE_UP in self._told or not (left or self._dumping):
                self._facts["survivors"] = tuple(job.pids()) if left else ()
                self._facts["kept_results"] = job.kept_results
                self._once(Happened.EMPTIED)
                job.close()
                if not self._machine.keeps_gpus:
                    claims.release_all(survivors=left)
                report = self._machine.report
                if report.started and report.cause and not report.cause.on_purpose:
                    self._kernel_until = clock.now() + _KERNEL_PATIENCE
                    in_background(self._read_kernel)
        written = self._writer.idle or self._writer.stalled
        if Happened.EMPTIED in self._told and written and clock.now() > self._kernel_until:
            if Happened.FLUSHED not in self._told:
                self._facts.update(entries=self._writer.entries, gap=self._writer.unmarked_gap())
            self._once(Happened.FLUSHED)

    def _read_kernel(self) -> None:
        try:
            self._facts["kernel"] = self._kernel.events()
        finally:
            self._kernel_until = 0.0
            self._process.wake()

    def _once(self, event: Happened) -> None:
        if event not in self._told:
            self._told.add(event)
            self._feed(event)

    def _feed(self, event: SupervisorEvent) -> None:
        for action in self._machine.step(event, clock.now()):
            self._despite_errors(lambda: self._perform(action))  # noqa: B023

    def _perform(self, action: Do | Send) -> None:
        if isinstance(action, Send):
            beat = action.beat
            try:
                beat = self._collectives.attach(action.rank, beat) if isinstance(beat, Beat) else beat
            finally:
                self._links.send(action.rank, beat)
            return
        self._told.add(action)
        if action is Do.START:
            self._job.start()
            self._observer.begin(self._links.addresses)
            self._process.tell_copier(CopierOrder(self._process.copier_places))
            if self._spec.rules.in_place and self._spec.rank == 0 and self._spec.rules.notifies:
                self._notifier.post_restart(self._files.where.attempt)
        elif action is Do.RESTART:
            self._next = self._process.follow(self._assignment, self._machine.next_rules, self._wall_time())
            self._feed(Happened.RESTARTED if self._next else Happened.FORBIDDEN)
        elif action is Do.SAVE_STACKS:
            self._dumping = True
            in_background(self._dump_stacks)
        elif action is Do.POST_STALL:
            self._notifier.post_stall(self._machine.report)
        elif action is Do.POST_END:
            self._notifier.post_end(self._machine.report)
        elif action is Do.LEAVE:
            self._left = True
        elif action in _SIGNALS:
            self._job.signal(_SIGNALS[action])

    def _dump_stacks(self) -> None:
        try:
            self._save("stacks", Stacks(self._job.stacks()))
        finally:
            self._dumping = False
            self._process.wake()

    def _wall_time(self) -> float:
        """It never runs backwards."""
        return self._epoch + clock.now()

    def _record(self, stream: int, data: bytes) -> None:
        self._writer.add(self._wall_time(), stream, data)
        self._notifier.hear_output(data)
        self._feed(Happened.OUTPUT)

    def _save_history(self, samples: list[Sample]) -> None:
        self._save("history", History(samples))

    def _save(self, name: str, record: object) -> None:
        self._writer.later(name, lambda: store.write(self._files.path(f"{name}.json"), record))

    def _publish(self) -> None:
        self._facts.update(dropped=bool(self._writer.dropped), torch=self._observer.torch, joined=self._observer.joined)
        self._facts["ranks"] = self._job.ranks
        self._facts["overrides"] = self._observer.overrides
        if copier := self._process.copier:
            self._facts.update(checkpoint=copier.news.checkpoint, copier_trouble=copier.news.trouble)
        if not self._published or self._published[:2] != (self._machine.report, self._facts):
            self._published = self._machine.report, dict(self._facts), replace(self._machine.report, **self._facts)
        report = self._published[2]
        for watcher, last in list(self._watchers.items()):
            if last is not report and _send(watcher, dumps(replace(report, clock=clock.now()))):
                self._watchers[watcher] = report
        # Only what a later reader needs is saved: how to find the processes, and how it all ended.
        stage = report if report.state in FINAL else (self._observer.begun, report.ranks, report.checkpoint)
        if stage != self._saved:
            self._saved = stage
            self._writer.later("state", lambda: self._files.save(report))

    def _on_written(self) -> None:
        for watcher in list(self._watchers):
            _send(watcher, b"+")
        if Happened.EMPTIED in self._told:
            self._process.wake()

    def _accept(self) -> None:
        client = self._listener.accept()[0]
        if store.same_user(client):
            client.setblocking(False)
            self._clients.add(client)
            self._loop.watch(client.fileno(), lambda: self._obey(client))
        else:
            client.close()

    def _obey(self, client: socket.socket) -> None:
        try:
            order = from_json(Order, json.loads(client.recv(store.MAX_MESSAGE)))
        except (OSError, ValueError):
            self._loop.forget(client.fileno())
            self._clients.discard(client)
            client.close()
            if self._watchers.pop(client, False) is not False and not self._watchers:
                self._feed(Happened.UNWATCHED)
            return
        if order.do is Verb.WATCH:
            self._watchers[client] = None
        if order.do is Verb.GO:
            addresses = ranges.unpack(order.addresses)
            self._links.peers = tuple(zip(addresses, map(int, ranges.unpack(order.ports))))
            self._process.copier_places = tuple(zip(addresses, map(int, ranges.unpack(order.copier_ports))))
        self._feed(order)


_SIGNALS = {Do.PAUSE: signal.SIGSTOP, Do.RESUME: signal.SIGCONT, Do.TERM: signal.SIGTERM, Do.KILL: signal.SIGKILL}


def _send(watcher: socket.socket, message: bytes) -> bool:
    try:
        return bool(watcher.send(message))
    except OSError:
        return False  # a watcher that is behind gets the report at a later turn
