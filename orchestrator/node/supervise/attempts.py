"""What the controller can have done with attempts on this node.

Arming binds the supervisor's socket and then reads the stop mark; stopping leaves the mark and then looks for sockets.
So however the two interleave, one of them sees the other.
"""

from __future__ import annotations

import os
import shutil
import socket
import time
from contextlib import suppress
from dataclasses import replace

from ..protocol import Refusal
from ..protocol.runs import (
    RESTART,
    SUPERSEDED,
    Arm,
    Holdings,
    KnownAttempt,
    ListRuns,
    NodeState,
    Occupancy,
    Poll,
    Problem,
    RemoveRun,
    Report,
    StandInLine,
    Stop,
    Verb,
    Where,
)
from ..rpc.helper import Call
from ..runtime import login, processes
from ..threads import within
from . import claims, marks, presence, store
from .presence import DISK_PATIENCE
from .store import AttemptFiles


def arm(call: Call, request: Arm) -> Report:
    spec, manifest = request.spec, request.manifest
    where = Where(manifest.run, spec.nodes[spec.rank], manifest.attempt)
    files = AttemptFiles(call.state_dir, where)
    if _forbidden(call, where, manifest.generation):
        return SUPERSEDED
    earlier = within(DISK_PATIENCE, files.manifest)
    if earlier and earlier.generation == manifest.generation:
        return presence.report(files)
    claims.gpus(call, request.claim)
    claims.leave_queue()
    for other in _attempts(call, where.node, where.run) if where.attempt > 1 else ():
        if other.where.attempt >= where.attempt:
            raise Refusal(f"attempt {other.where.attempt} was started from elsewhere", "See `orch status -i INV`.")
        presence.end(other, RESTART, spec.rules.stop_grace)
    login.environment()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(files.address)
        listener.listen(64)
        if _forbidden(call, where, manifest.generation):
            return SUPERSEDED
        within(DISK_PATIENCE, lambda: files.create(manifest))
        _fork_supervisor(files, request, listener)
    return presence.ask(files, patience=150.0) or presence.without_supervisor(files)  # a container may be slow


def _fork_supervisor(files: AttemptFiles, request: Arm, listener: socket.socket) -> None:
    """Forked, since a second Python would double the cost of a launch; twice, to be nobody's child."""
    from .driver import SupervisorDriver

    middle = os.fork()
    if middle:
        claims.release_all()
        os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        _let_go_of_session({listener.fileno(), *(claim.fileno() for claim in claims.held.values())})
        claims.outlive_supervisor(listener, lambda: presence.count(files.marker, files.saved()))
        if not os.fork():
            try:
                driver = SupervisorDriver(files, request.spec, listener)
            except Exception as error:
                message = str(error) if isinstance(error, Refusal) else f"its supervisor failed: {error!r}"
                processes.terminate(lambda: processes.marked(files.marker), request.spec.rules.stop_grace)
                files.save(Report(NodeState.FAILED, problem=Problem(message, getattr(error, "fix", ""))))
            else:
                driver.run()
    finally:
        os._exit(0)


def _let_go_of_session(keep: set[int]) -> None:
    """Descriptors are covered, not closed: objects copied from the helper still hold their numbers."""
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - keep - {null}:
        os.dup2(null, descriptor, inheritable=descriptor < 3)


def poll(call: Call, request: Poll) -> Report:
    files, orders = AttemptFiles(call.state_dir, request.where), request.orders
    verbs = {order.do for order in orders}
    if verbs & {Verb.GO, Verb.STOP}:
        with suppress(OSError):
            manifest = within(DISK_PATIENCE, files.manifest)
            if manifest and marks.forbids(manifest.generation, request.generation):
                return SUPERSEDED  # a later controller has used the same number
    if Verb.GO in verbs and _forbidden(call, request.where, request.generation):
        orders = marks.CALLED_OFF
    return presence.report(files, orders)


def stop(call: Call, request: Stop) -> Holdings:
    where, before = request.where, 0
    with suppress(OSError):  # a full or stalled disk must not keep the job from stopping; the reply shows no mark
        before = _mark(call, where.run, where.node)
        if generation := marks.next_mark(before, request):
            within(DISK_PATIENCE, lambda: store.leave_mark(call.state_dir, where, generation))
    attempts, mark = _attempts(call, where.node, where.run), 0
    with suppress(OSError):
        mark = _mark(call, where.run, where.node)
    if marks.may_stop(mark, request):
        if request.cause == RESTART:
            claims.inherit(where.run)
        for files in reversed(attempts):
            if not marks.is_newer(files.where.attempt, before, request):
                presence.end(files, request.cause, request.grace, request.force)
        if request.container and all(files.where != where or not files.saved().container for files in attempts):
            _end_container(AttemptFiles(call.state_dir, where), request)
    return Holdings(_describe(attempts), mark, time.time())


def _end_container(files: AttemptFiles, request: Stop) -> None:
    """With its files and its supervisor gone, only the engine knows of it."""
    from ..runtime import containers, engines

    assert request.container
    with suppress(Refusal):  # no engine, no container
        engine = engines.working_engine(request.container)
        containers.ContainerProcesses(engine.command, files.marker, request.container.name).stop(request.grace)


def holdings(call: Call, request: ListRuns) -> Holdings:
    mark = _mark(call, request.run, request.node) if request.run else 0
    known = _describe(_attempts(call, request.node, request.run))
    if not request.run:  # what lives here without files may belong to an inventory with another state_dir
        known = [each for each in known if each.manifest or each.report.folder.startswith(f"{call.state_dir}/runs/")]
    tickets = [ticket for ticket in claims.occupancy().tickets if request.run in (None, ticket.run)]
    return Holdings(known, mark, time.time(), tickets)


def stand_in_line(call: Call, request: StandInLine) -> Occupancy:
    claims.place(request.ticket)
    return replace(claims.occupancy(), mark=_mark(call, request.ticket.run, request.node))


def remove(call: Call, request: RemoveRun) -> None:
    for files in _attempts(call, request.node, request.run):
        if not presence.report(files).over:
            raise Refusal(f"run {request.run} is still live here", f"Stop it first: `orch down {request.run}`.")
        presence.end(files, RESTART, 0)  # a supervisor may still be waiting for its peers
    folder = store.run_folder(call.state_dir, request.run, request.node)
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # other nodes share this home
        os.rmdir(os.path.dirname(folder))


def _mark(call: Call, run: str, node: str) -> int:
    return within(DISK_PATIENCE, lambda: store.mark(call.state_dir, run, node))


def _forbidden(call: Call, where: Where, generation: int) -> bool:
    return marks.forbids(_mark(call, where.run, where.node), generation)


def _attempts(call: Call, node: str, run: str | None) -> list[AttemptFiles]:
    found = presence.living(node, run)
    with suppress(OSError):
        found.update(within(DISK_PATIENCE, lambda: store.stored_attempts(call.state_dir, node, run)))
    return [AttemptFiles(call.state_dir, where) for where in sorted(found, key=lambda at: (at.run, at.attempt))]


def _describe(attempts: list[AttemptFiles]) -> list[KnownAttempt]:
    """One that cannot be read hides no other."""
    known, owners = [], claims.owners()
    for files in attempts:
        manifest, report = None, Report()
        with suppress(Refusal, OSError):
            report = presence.report(files)
            manifest = within(DISK_PATIENCE, files.manifest)
        if not (report.absent and report.over):  # another user's
            run = files.where.run
            known.append(KnownAttempt(run, files.where.attempt, manifest, report, owners.get(run, "")))
    return known
