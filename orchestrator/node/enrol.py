"""Enrols a node in a run's pool: a few checks, and then the processes that outlive the helper.

It binds the supervisor's socket and then reads the stop mark; stopping leaves the mark and then looks for sockets. So
however the two interleave, one of them sees the other.
"""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass, replace

from . import ranges, sockets
from .hardware import probes
from .lifecycle import marks
from .protocol import Refusal
from .protocol.loss import OnNan
from .protocol.orders import Standing
from .protocol.pool import Outcome, Record, Result, StoredState
from .protocol.recipes import Enrol, Recipe
from .protocol.runs import FINAL, RESTART, Cause, Reason
from .rpc.helper import Call
from .runtime import login
from .supervise import claims, copier_line, local_sockets
from .supervise.requests import runs, supervisor_client
from .supervise.store import DISK_PATIENCE, RunFiles
from .threads import within

_FIRST_ANSWER_SECONDS = 60.0  # hundreds of test hosts may share two cores


@dataclass(frozen=True)
class Beginning:
    """What a supervisor starts from; see `Supervisor` for the fields."""

    state: StoredState
    missed_attempt: int = 0
    missed_outcome: Outcome | None = None


def enrol(call: Call, request: Enrol) -> Standing | None:
    generation = request.manifest.generation
    files = RunFiles(call.state_dir, request.manifest.run, request.recipe.node)
    if marks.forbids(runs.stop_mark(files), generation):
        return None
    answer = supervisor_client.ask(files)
    if answer and not answer.is_frozen and answer.generation >= generation:
        return answer if answer.generation == generation else None  # the request has been sent again

    _clear(files, request)
    listener = local_sockets.listen(files.address)
    with listener:
        if marks.forbids(runs.stop_mark(files), generation):
            return None
        start_supervisor(files, request, _beginning(files, request), listener)
    return supervisor_client.standing(files, supervisor_client.ask(files, patience=_FIRST_ANSWER_SECONDS))


def _clear(files: RunFiles, request: Enrol) -> None:
    """End what an earlier supervisor of the run has left here."""
    cause = Cause(Reason.LOST, files.node) if request.missed_attempt else RESTART
    orphans = supervisor_client.kill_if_frozen(files)
    answer = supervisor_client.ask(files)
    if answer and answer.generation < request.manifest.generation:
        orphans = supervisor_client.call_off(files, RESTART)
        supervisor_client.kill(files)  # a coordinator that waits for the others
    elif answer:
        raise Refusal("its supervisor has been started from elsewhere", "See `orch status -i INV`.")
    if request.missed_attempt or request.manifest.attempt > 1:
        runs.end_leftovers(files, cause, request.recipe.rules.stop_grace, orphans)


def _beginning(files: RunFiles, request: Enrol) -> Beginning:
    """Return the state to start from: a new one, or the one that an earlier supervisor of this launch has stored."""
    pool = ranges.unpack(request.pool)
    first = request.manifest.attempt
    record = Record(
        attempt=first,
        members=pool[: request.size],
        voters=pool,
        restarts_left=request.restarts,
        master_ports=request.master_ports,
        may_roll_back=request.recipe.rules.on_nan is OnNan.ROLLBACK,
    )
    state = StoredState(record, generation=request.manifest.generation)
    stored = within(DISK_PATIENCE, files.stored)
    if stored and stored.generation == state.generation:
        state = stored
        if stored.ending and stored.ending.result is Result.UNKNOWN:  # it had left, and the run has gone on
            state = replace(stored, ending=None)
    elif not request.missed_attempt:
        latest = max((each.where.attempt for each in runs.known(files.state_dir, files.node, files.run)), default=0)
        if latest >= first:
            raise Refusal(f"attempt {latest} was started from elsewhere", "See `orch status -i INV`.")
        return Beginning(state)

    saved = within(DISK_PATIENCE, files.attempt(state.record.attempt).saved)
    outcome = None
    if saved.state in FINAL and not saved.lost:
        outcome = Outcome(state=saved.state, started=saved.started is not None, exit_code=saved.exit_code)
    return Beginning(state, max(request.missed_attempt, state.record.attempt), outcome)


def start_supervisor(files: RunFiles, request: Enrol, beginning: Beginning, listener: socket.socket) -> None:
    """Fork it, since a second Python would double the cost of a launch; twice, so that it is nobody's child."""
    from .supervise import driver, guard

    probes.close_all()
    claims.leave_queue()
    login.environment()  # it is read once, and only the helper's SSH session has all of it
    middle = os.fork()
    if middle:
        claims.release_all()
        os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        pool = ranges.unpack(request.pool)
        recipe = request.recipe
        sockets.allow_descriptors(2 * len(pool) + 256)  # a coordinator has a link to every node
        _let_go_of_session({listener.fileno(), *(claim.fileno() for claim in claims.held.values())})
        # These two come before the supervisor's own fork: a child of its own would count as one of the job's.
        its_guard = None
        if recipe.part.gpus or request.restarts:
            its_guard = guard.start(files, recipe.rules.timings, unneeded=[listener])
        copier = _start_copier(recipe, unneeded=[listener, its_guard.socket] if its_guard else [listener])
        if not os.fork():
            driver.SupervisorDriver(
                files,
                request,
                listener,
                its_guard,
                copier,
                state=beginning.state,
                missed_attempt=beginning.missed_attempt,
                missed_outcome=beginning.missed_outcome,
            ).run()
    finally:
        os._exit(0)


def _start_copier(recipe: Recipe, unneeded: list[socket.socket]) -> copier_line.CopierLine | None:
    copying = recipe.copying
    if not copying:
        return None
    from .checkpoints.job_end import SaveWatch

    def copy_checkpoints(listener: socket.socket, supervisor: socket.socket) -> None:
        from .checkpoints.copier.process import Copier

        Copier(recipe.node, copying, listener, supervisor).run()

    return copier_line.start(recipe, copy_checkpoints, SaveWatch(copying.series), unneeded)


def _let_go_of_session(keep: set[int]) -> None:
    """Cover the helper's descriptors. They are not closed, since objects copied from it still hold their numbers."""
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - keep - {null}:
        os.dup2(null, descriptor, inheritable=descriptor < 3)
