"""A run's checkpoints, as the nodes have them now: for `checkpoints`, `status`, `up --from` and `clean`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from orchestrator.errors import InputError, NodeError, NotReady, OrchError
from orchestrator.inventory.model import Node
from orchestrator.node.checkpoints.chooser.before_nan import held_saves
from orchestrator.node.checkpoints.chooser.candidates import CandidateFinder
from orchestrator.node.checkpoints.chooser.choice import belongs_to
from orchestrator.node.checkpoints.manifests import fileinfo, names
from orchestrator.node.checkpoints.pool import NEWEST, scan_disks
from orchestrator.node.protocol.checkpoints import Release, Scan
from orchestrator.node.protocol.series import Series
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.run.contact.visit import Contact
from orchestrator.run.records.runs import Run
from orchestrator.run.records.status import CheckpointStatus, Status
from orchestrator.templates import prepare
from orchestrator.transfer import checkpoints
from orchestrator.transfer.checkpoints import FleetPool


@dataclass(frozen=True)
class Listed:
    name: str
    step: int | None
    attempt: int | None  # None for one that no attempt of this run wrote
    kept: str  # copied, shared, alone or incomplete
    nodes: tuple[str, ...]  # that hold some of it
    path: str
    saved: float
    is_held: bool = False  # it is the newest that a finite loss shows to be sound


def nodes_of(run: Run) -> list[Node]:
    """Return the nodes that may hold the run's checkpoints."""
    used = {*run.checkpoint_places(), *(name for attempt in run.attempts() for name in attempt.names)}
    trainers = [node for node in run.cluster.nodes if node.role == run.cluster.job.main_role]
    return [node for node in trainers if node.name in used or (node.spare and not run.checkpoint_places())]


def pool_of(run: Run, sessions: Mapping[str, Session]) -> FleetPool:
    """Return the run's folder of checkpoints on those of its nodes that can be reached."""
    job = run.cluster.job
    fleet = Fleet(sessions.values())
    if not prepare.has_checkpoints(job):
        raise InputError(
            f"run {run.id} has no checkpoints: its job does not say where they are", "Set `job.checkpoints`."
        )
    series = {node: each for node, each in run.checkpoint_places().items() if node in sessions}
    if not series and sessions:  # it was started on another machine, or by an earlier release
        series = _locate(run, fleet)
    if not series:
        raise NotReady(f"no node of run {run.id} can be reached, so its checkpoints cannot be seen")
    return FleetPool(fleet, series)


def _locate(run: Run, fleet: Fleet) -> dict[str, Series]:
    from orchestrator.transfer import disks

    job = run.cluster.job.main
    folder, like = prepare.checkpoint_folder(job)

    def locate(session: Session) -> Series:
        own = replace(session.node, workdir=run.node(session.name).workdir)
        original = session.node  # the session may be that of a run with another workdir
        session.node = own
        try:
            seen_as = disks.look(session, job, []).absolute(folder)
            return checkpoints.series_on(session, job, seen_as, like)
        finally:
            session.node = original

    return fleet.each(locate).results


def listing(run: Run, contact: Contact, newest: int = 0) -> tuple[list[Listed], list[NodeError]]:
    """Return the run's checkpoints, the newest first, and the nodes that could not be asked."""
    reached = contact.reach(nodes_of(run))
    pool = pool_of(run, {name: way for name, way in reached.items() if not isinstance(way, NodeError)})
    with contact.reporter.phase("Looking at the checkpoints"):
        catalog = scan_disks(pool, pool.first, [], pool.series, newest)
    catalog.members = [node for node in run.members if node in catalog.scans]
    finder = CandidateFinder(catalog)
    held = {manifest.id for manifest in held_saves(catalog)}

    listed: list[Listed] = []
    for name in reversed(catalog.names):
        own = [each for each in finder.candidates(name) if belongs_to(catalog, each.manifest, run.id) and not each.flaw]
        for manifest in [each.manifest for each in own if catalog.holders(each.manifest)][:1]:
            kept = catalog.kept(manifest)
            holders = catalog.holders(manifest)
            if kept == "incomplete" and listed and listed[-1].kept != "incomplete":
                continue  # what the job's own rotation has left of it
            listed.append(
                Listed(
                    name=name,
                    step=names.step(pool.first.pattern, name),
                    attempt=manifest.attempt or None if manifest.run == run.id else None,
                    kept=kept,
                    nodes=tuple(holders),
                    path=f"{pool.series[holders[0]].seen_as}/{name}",
                    saved=fileinfo.saved_at(manifest.parts),
                    is_held=manifest.id in held,
                )
            )
    errors = [way for way in reached.values() if isinstance(way, NodeError)]
    errors += [NodeError(node, "its disk does not answer") for node in pool.series if node not in catalog.scans]
    return listed, errors


def with_checkpoint_as_it_is(run: Run, now: Status, contact: Contact) -> Status:
    """Ask the disks which checkpoint is safe, unless a copier watches them all and has just said so."""
    is_watched = now.state == "running" and all(node.state == "running" and not node.note for node in now.nodes)
    if is_watched or not run.attempts():
        return now
    try:
        listed = listing(run, contact, NEWEST)[0]
    except OrchError:
        listed = []
    complete = [each for each in listed if each.kept != "incomplete"]
    if now.live and len(run.latest.trainers) + len(now.spares) > 1:
        complete = [each for each in complete if each.kept != "alone"]
    for each in complete[:1]:
        age = max(0, int(time.time() - each.saved))
        return replace(now, checkpoint=CheckpointStatus(each.path, age, each.kept))
    return replace(now, checkpoint=None)


def is_being_copied(run: Run, contact: Contact) -> bool:
    """True while the run's newest checkpoint is on one disk only, and its copiers are still at work."""
    with suppress(OrchError):
        complete = [each for each in listing(run, contact, NEWEST)[0] if each.kept != "incomplete"]
        pool = pool_of(run, contact.sessions(run, [node.name for node in nodes_of(run)]))
        if complete and complete[0].kept == "alone" and len(pool.series) > 1:
            scans = pool.ask(dict.fromkeys(pool.series, Scan(1))).replies.values()
            return any(scan.is_busy and scan.tenant.run == run.id for scan in scans)
    return False


def release(run: Run, contact: Contact) -> None:
    """Remove the run's copies from the nodes that can be reached. The job's own checkpoints stay."""
    with suppress(OrchError):
        if prepare.has_checkpoints(run.cluster.job):
            pool = pool_of(run, contact.sessions(run, [node.name for node in nodes_of(run)]))
            pool.ask(dict.fromkeys(pool.series, Release(run.id)))
