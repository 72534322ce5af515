"""Polls, stops and lists the runs on this node, for a controller."""

from __future__ import annotations

import json
import socket
import time
from contextlib import suppress
from dataclasses import replace

from ...convert import dumps
from ...lifecycle import marks
from ...protocol import Refusal
from ...protocol.orders import (
    CompareRuns,
    Holdings,
    ListRuns,
    Order,
    Poll,
    Polled,
    Relay,
    Standing,
    Stop,
    Sweep,
    Verb,
)
from ...protocol.runs import RESTART, SUPERSEDED, Cause, KnownAttempt, Occupancy, Report, StandInLine
from ...rpc.helper import Call
from ...threads import in_background, within
from .. import claims, local_sockets, store
from ..store import DISK_PATIENCE, AttemptFiles, RunFiles
from . import attempt_client, supervisor_client
from .supervisor_client import Orphans


def poll(call: Call, request: Poll) -> Polled:
    """Pass orders to the run's supervisor, and return how the run and one attempt stand."""
    files = AttemptFiles(call.state_dir, request.where)

    def has_moved_on(standing: Standing) -> bool:
        return not request.wait or standing.attempt > request.where.attempt

    answer = supervisor_client.ask(files.run_files, request.orders, wait=request.wait, until=has_moved_on)
    standing = supervisor_client.standing(files.run_files, answer)
    if not request.is_member:
        return Polled(standing)
    if standing.is_frozen:
        return Polled(standing, Report(frozen=True))
    if request.generation is not None and standing.generation > request.generation:
        with suppress(OSError):
            manifest = within(DISK_PATIENCE, files.manifest)
            if not manifest or manifest.generation > request.generation:
                return Polled(standing, SUPERSEDED)  # a later controller has the attempt's number
    return Polled(standing, attempt_client.report(files))


def relay(call: Call, request: Relay) -> None:
    """Carry messages between this node's supervisor and the controller, until either hangs up."""
    files = RunFiles(call.state_dir, request.run, request.node)
    connection = local_sockets.connect(files.address, supervisor_client.ANSWER_PATIENCE)
    if not connection:
        return
    connection.settimeout(None)
    call.on_cancel(lambda: connection.shutdown(socket.SHUT_RDWR))

    def pass_in() -> None:
        with suppress(OSError):
            for line in call.blobs():
                connection.send(dumps(Order(Verb.RELAY, line=line.decode())))

    with connection, suppress(OSError):
        connection.send(dumps(Order(Verb.RELAY)))
        in_background(pass_in)
        while message := connection.recv(store.MAX_MESSAGE):
            call.emit(json.loads(message))


def stop(call: Call, request: Stop) -> Holdings:
    """Leave a stop mark, and end the run here.

    The mark is left before the supervisor is looked for. Enrolling does the reverse, so one of them sees the other.
    """
    where = request.where
    files = RunFiles(call.state_dir, where.run, where.node)
    mark = _leave_stop_mark(files, request)
    standing = supervisor_client.standing(files, supervisor_client.ask(files))
    if marks.may_stop(mark, standing, request):
        _end_run(files, request)
    return Holdings(
        attempts=_describe(known(call.state_dir, where.node, where.run)),
        mark=mark,
        time=time.time(),
        standings=_standings(call, where.node, {where.run}),
    )


def _leave_stop_mark(files: RunFiles, request: Stop) -> int:
    """Leave the request's mark, and return the highest that the disk now has.

    A full or stalled disk must not keep the job from stopping. The controller sees from the answer that it failed.
    """
    with suppress(OSError):
        if generation := marks.next_mark(stop_mark(files), request):
            within(DISK_PATIENCE, lambda: store.leave_mark(files.state_dir, request.where, generation))
    try:
        return stop_mark(files)
    except OSError:
        return 0


def _end_run(files: RunFiles, request: Stop) -> None:
    """End the job, through its supervisor or without one. For a restart, the run keeps its GPUs."""
    if request.cause == RESTART:
        claims.announce_restart(files.run, request.generation)
        claims.inherit(files.run)
    orphans = supervisor_client.call_off(files, request.cause, request.force)
    grace = 0.0 if request.force else request.grace
    end_leftovers(files, request.cause, grace, orphans)
    attempt = files.attempt(request.where.attempt)
    if request.container and not attempt.saved().container:
        _end_container(attempt, request)


def sweep(call: Call, request: Sweep) -> Report:
    """End what a supervisor that is gone or frozen has left of an attempt, and return its report."""
    files = AttemptFiles(call.state_dir, request.where)
    orphans = supervisor_client.kill_if_frozen(files.run_files)
    if not attempt_client.ask(files):
        attempt_client.end(files, request.cause, request.grace, orphans)
    return attempt_client.report(files)


def end_leftovers(files: RunFiles, cause: Cause, grace: float | None, orphans: Orphans) -> None:
    """End whatever runs of the run's attempts without a supervisor, the latest first."""
    for attempt in reversed(known(files.state_dir, files.node, files.run)):
        attempt_client.end(attempt, cause, grace, orphans)
        orphans = {}


def _end_container(files: AttemptFiles, request: Stop) -> None:
    """End a container of which, with its files and its supervisor gone, only the engine knows."""
    from ...runtime import containers, engines  # only jobs in containers need these

    assert request.container
    with suppress(Refusal):  # no engine, no container
        engine = engines.working_engine(request.container)
        containers.ContainerProcesses(engine.command, files.marker, request.container.name).stop(request.grace)


def holdings(call: Call, request: ListRuns) -> Holdings:
    """List the attempts, tickets and standings that this node has of one run, or of all."""
    left_out = set(request.leave_out)
    attempts = known(call.state_dir, request.node, request.run)
    found = _describe([each for each in attempts if each.where.run not in left_out])
    if request.run:
        mark = stop_mark(RunFiles(call.state_dir, request.run, request.node))
        runs = {request.run}
    else:  # what lives here without files may belong to an inventory with another state_dir
        mark = 0
        found = [each for each in found if each.manifest or each.report.folder.startswith(f"{call.state_dir}/runs/")]
        runs = {each.run for each in found} | supervisor_client.runs_with_supervisor(request.node)
    tickets = [ticket for ticket in claims.occupancy().tickets if request.run in (None, ticket.run)]
    return Holdings(
        attempts=found, mark=mark, time=time.time(), tickets=tickets, standings=_standings(call, request.node, runs)
    )


def compare(call: Call, request: CompareRuns) -> dict[str, bool]:
    """Say of each run whether it is at work here, or has had a later attempt. This opens none of its files."""
    has_changed: dict[str, bool] = {}
    for files in known(call.state_dir, request.node, None):  # a run's latest attempt comes last
        if files.where.run in request.last_attempts:
            has_changed[files.where.run] = files.where.attempt > request.last_attempts[files.where.run]
    for run in supervisor_client.runs_with_supervisor(request.node) | claims.restarting_runs():
        if run in request.last_attempts:
            has_changed[run] = True
    return has_changed


def stand_in_line(call: Call, request: StandInLine) -> Occupancy:
    """Place or renew a ticket, and return who has the node's GPUs and who waits for them."""
    claims.place(request.ticket)
    files = RunFiles(call.state_dir, request.ticket.run, request.node)
    return replace(claims.occupancy(), mark=stop_mark(files))


def stop_mark(files: RunFiles) -> int:
    """Return the generation of the run's stop mark on this node, or 0. A stalled disk raises OSError."""
    return within(DISK_PATIENCE, lambda: store.mark(files.state_dir, files.run, files.node))


def known(state_dir: str, node: str, run: str | None) -> list[AttemptFiles]:
    """Return the attempts that live or are stored here, in order."""
    found = attempt_client.living(node, run)
    with suppress(OSError):
        found.update(within(DISK_PATIENCE, lambda: store.stored_attempts(state_dir, node, run)))
    return [AttemptFiles(state_dir, where) for where in sorted(found, key=lambda at: (at.run, at.attempt))]


def _standings(call: Call, node: str, runs: set[str]) -> dict[str, Standing]:
    """Return how each of these runs stands."""
    found = {}
    for run in sorted(runs):
        files = RunFiles(call.state_dir, run, node)
        with suppress(Refusal):  # stored by a newer orch
            standing = supervisor_client.standing(files, supervisor_client.ask(files))
            found[run] = replace(standing, is_restart_typed=_is_restart_typed(files, standing))
    return found


def _is_restart_typed(files: RunFiles, standing: Standing) -> bool:
    """True if an `orch restart` has stopped the run here, and may yet launch it again."""
    generation = max(claims.announced_restarts(files.run), default=0)
    if generation <= standing.generation:
        return False
    with suppress(OSError):
        return not marks.forbids(stop_mark(files), generation)
    return True


def _describe(attempts: list[AttemptFiles]) -> list[KnownAttempt]:
    """Return each attempt's manifest and report. One that cannot be read hides no other."""
    owners = claims.owners()
    found = []
    for files in attempts:
        manifest = None
        report = Report()
        with suppress(Refusal, OSError):
            report = attempt_client.report(files)
            manifest = within(DISK_PATIENCE, files.manifest)
            report = attempt_client.with_steps(files, report)
        if report.absent and report.over:
            continue  # it is another user's
        run = files.where.run
        found.append(
            KnownAttempt(
                run=run, number=files.where.attempt, manifest=manifest, report=report, owner=owners.get(run, "")
            )
        )
    return found
