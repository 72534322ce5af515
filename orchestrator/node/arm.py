"""Arming a node: the checks, and then the processes that outlive the helper.

It binds the supervisor's socket and then reads the stop mark; stopping leaves the mark and then looks for sockets. So
however the two interleave, one of them sees the other.
"""

from __future__ import annotations

import os
import socket
import time
from dataclasses import replace

from . import ranges, sockets
from .hardware import probes
from .protocol import Refusal
from .protocol.runs import RESTART, SUPERSEDED, Arm, NodeState, Report, Sequel, Spec, Where
from .rpc.helper import Call
from .runtime import login
from .supervise import claims, presence
from .supervise.attempts import is_forbidden, known
from .supervise.presence import DISK_PATIENCE
from .supervise.store import AttemptFiles
from .threads import within

_ARMS_WITHIN = 1.0


def arm(call: Call, request: Arm) -> Report:
    nodes = ranges.unpack(request.nodes)
    spec, manifest = replace(request.spec, nodes=nodes), replace(request.manifest, nodes=nodes)
    request = replace(request, spec=spec, manifest=manifest)
    where = Where(manifest.run, spec.nodes[spec.rank], manifest.attempt)
    files = AttemptFiles(call.state_dir, where)
    if is_forbidden(call, where, manifest.generation):
        return SUPERSEDED
    earlier = within(DISK_PATIENCE, files.manifest)
    if earlier and earlier.generation == manifest.generation:
        return presence.report(files)
    probes.close_all()
    claims.gpus(call, request.claim)
    claims.leave_queue()
    for other in known(call, where.node, where.run) if where.attempt > 1 else ():
        if other.where.attempt >= where.attempt:
            raise Refusal(f"attempt {other.where.attempt} was started from elsewhere", "See `orch status -i INV`.")
        presence.end(other, RESTART, spec.rules.stop_grace)
    login.environment()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(files.address)
        listener.listen(64)
        if is_forbidden(call, where, manifest.generation):
            return SUPERSEDED
        within(DISK_PATIENCE, lambda: files.create(manifest))
        _fork_supervisor(call, files, request, listener)
    report = presence.ask(files, patience=150.0)  # a container may be slow
    is_quick = not (spec.environment.setup or spec.environment.container or spec.environment.packages)
    deadline = time.monotonic() + _ARMS_WITHIN * is_quick  # then one reply says it all
    while report and report.state is NodeState.ARMING and time.monotonic() < deadline:
        time.sleep(0.005)
        report = presence.ask(files)
    return report or presence.without_supervisor(files)


def _fork_supervisor(call: Call, files: AttemptFiles, request: Arm, listener: socket.socket) -> None:
    """Forked, since a second Python would double the cost of a launch; twice, to be nobody's child."""
    from .supervise import driver, process

    def processes_left() -> int:
        latest = files
        while latest.saved().sequel is Sequel.BEGUN:
            latest = AttemptFiles(call.state_dir, replace(latest.where, attempt=latest.where.attempt + 1))
        return presence.count(latest.marker, latest.saved())

    middle = os.fork()
    if middle:
        claims.release_all()
        os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        sockets.allow_descriptors(2 * len(request.spec.nodes) + 256)  # rank 0 has a link to every node
        _let_go_of_session({listener.fileno(), *(claim.fileno() for claim in claims.held.values())})
        claims.outlive_supervisor(listener, processes_left)
        copier = process.CopierLine(request.spec, listener, _copy_checkpoints) if request.spec.copying else None
        if not os.fork():
            driver.supervise(
                call.state_dir, process.Assignment(files, request.spec, request.manifest, listener), copier
            )
    finally:
        os._exit(0)


def _let_go_of_session(keep: set[int]) -> None:
    """Descriptors are covered, not closed: objects copied from the helper still hold their numbers."""
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - keep - {null}:
        os.dup2(null, descriptor, inheritable=descriptor < 3)


def _copy_checkpoints(spec: Spec, listener: socket.socket, supervisor: socket.socket) -> None:
    from .checkpoints.copier import Copier

    Copier(spec, listener, supervisor).run()
