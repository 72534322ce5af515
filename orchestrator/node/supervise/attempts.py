"""What the controller can have done with the attempts on this node, once they are armed."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace

from ..protocol import Refusal
from ..protocol.commands import KeptResults
from ..protocol.runs import (
    RESTART,
    SUPERSEDED,
    Holdings,
    KnownAttempt,
    ListRuns,
    Occupancy,
    Poll,
    RemoveRun,
    Report,
    StandInLine,
    Stop,
    Verb,
    Where,
)
from ..rpc.helper import Call
from ..threads import within
from . import claims, marks, presence, store
from .presence import DISK_PATIENCE
from .store import AttemptFiles


def poll(call: Call, request: Poll) -> Report:
    files, orders = AttemptFiles(call.state_dir, request.where), request.orders
    verbs = {order.do for order in orders}
    if verbs & {Verb.GO, Verb.STOP}:
        with suppress(OSError):
            manifest = within(DISK_PATIENCE, files.manifest)
            if manifest and marks.forbids(manifest.generation, request.generation):
                return SUPERSEDED  # a later controller has used the same number
    if Verb.GO in verbs and is_forbidden(call, request.where, request.generation):
        orders = marks.CALLED_OFF
    return presence.report(files, orders)


def stop(call: Call, request: Stop) -> Holdings:
    where, before = request.where, 0
    with suppress(OSError):  # a full or stalled disk must not keep the job from stopping; the reply shows no mark
        before = _mark(call, where.run, where.node)
        if generation := marks.next_mark(before, request):
            within(DISK_PATIENCE, lambda: store.leave_mark(call.state_dir, where, generation))
    attempts, mark = known(call, where.node, where.run), 0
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
    return Holdings(_describe(known(call, where.node, where.run)), mark, time.time())  # one may have followed


def _end_container(files: AttemptFiles, request: Stop) -> None:
    """With its files and its supervisor gone, only the engine knows of it."""
    from ..runtime import containers, engines

    assert request.container
    with suppress(Refusal):  # no engine, no container
        engine = engines.working_engine(request.container)
        containers.ContainerProcesses(engine.command, files.marker, request.container.name).stop(request.grace)


def holdings(call: Call, request: ListRuns) -> Holdings:
    mark = _mark(call, request.run, request.node) if request.run else 0
    found = _describe(known(call, request.node, request.run))
    if not request.run:  # what lives here without files may belong to an inventory with another state_dir
        found = [each for each in found if each.manifest or each.report.folder.startswith(f"{call.state_dir}/runs/")]
    tickets = [ticket for ticket in claims.occupancy().tickets if request.run in (None, ticket.run)]
    return Holdings(found, mark, time.time(), tickets)


def stand_in_line(call: Call, request: StandInLine) -> Occupancy:
    claims.place(request.ticket)
    return replace(claims.occupancy(), mark=_mark(call, request.ticket.run, request.node))


def remove(call: Call, request: RemoveRun) -> list[KeptResults]:
    kept = []
    for files in known(call, request.node, request.run):
        if not presence.report(files).over:
            raise Refusal(f"run {request.run} is still live here", f"Stop it first: `orch down {request.run}`.")
        presence.end(files, RESTART, 0)  # a supervisor may still be waiting for its peers
        if results := files.saved().kept_results:
            kept.append(results)
    folder = store.run_folder(call.state_dir, request.run, request.node)
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # other nodes share this home
        os.rmdir(os.path.dirname(folder))
    return kept


def _mark(call: Call, run: str, node: str) -> int:
    return within(DISK_PATIENCE, lambda: store.mark(call.state_dir, run, node))


def is_forbidden(call: Call, where: Where, generation: int) -> bool:
    return marks.forbids(_mark(call, where.run, where.node), generation)


def known(call: Call, node: str, run: str | None) -> list[AttemptFiles]:
    found = presence.living(node, run)
    with suppress(OSError):
        found.update(within(DISK_PATIENCE, lambda: store.stored_attempts(call.state_dir, node, run)))
    return [AttemptFiles(call.state_dir, where) for where in sorted(found, key=lambda at: (at.run, at.attempt))]


def _describe(attempts: list[AttemptFiles]) -> list[KnownAttempt]:
    """One that cannot be read hides no other."""
    found, owners = [], claims.owners()
    for files in attempts:
        manifest, report = None, Report()
        with suppress(Refusal, OSError):
            report = presence.report(files)
            manifest = within(DISK_PATIENCE, files.manifest)
        if not (report.absent and report.over):  # another user's
            run = files.where.run
            found.append(KnownAttempt(run, files.where.attempt, manifest, report, owners.get(run, "")))
    return found
