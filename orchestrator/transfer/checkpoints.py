"""Before an attempt: finds the newest whole checkpoint, gets it to every node, and tells the disks of the start."""

from __future__ import annotations

import posixpath
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from orchestrator.errors import InputError, NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.hosts import fold
from orchestrator.inventory.model import Job, Node
from orchestrator.node.checkpoints import choice, names
from orchestrator.node.checkpoints.choice import Choice
from orchestrator.node.protocol.checkpoints import (
    Begin,
    ClaimDisk,
    Copying,
    Errand,
    Holding,
    Look,
    OnNode,
    Seal,
    Series,
    Start,
)
from orchestrator.node.protocol.commands import Environment
from orchestrator.plan.model import Plan
from orchestrator.remote.commands import job_environment
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.text import size
from orchestrator.transfer import credentials, disks
from orchestrator.transfer.delivery import deliver
from orchestrator.transfer.distribution import Source

Folders = Mapping[str, str]  # by node, as the job sees them


@dataclass
class Checkpoints:
    """One folder of checkpoints, as every node has it. Only `spread` and `begin` change anything."""

    fleet: Fleet
    job: Job
    plan: Plan
    reporter: Reporter
    series: dict[str, Series]  # without a `folder` where only the container has it
    holdings: dict[int, Holding]

    @classmethod
    def at(cls, fleet: Fleet, job: Job, plan: Plan, reporter: Reporter, folders: Folders, like: Series) -> Checkpoints:
        def look(session: Session) -> tuple[Series, Holding]:
            series = _series_on(session, job, folders[session.name], like)
            return series, session.ask(Look(series, _inside(session.node, job, series)))

        with reporter.phase("Looking for a checkpoint"):
            found = fleet.each(look, reporter).require("cannot list the checkpoints")
        holdings = {rank: holding for rank, (_, holding) in enumerate(found.values())}
        return cls(fleet, job, plan, reporter, {name: series for name, (series, _) in found.items()}, holdings)

    @property
    def first(self) -> Series:
        return next(iter(self.series.values()))

    def choose(self, is_new_run: bool) -> Choice:
        return choice.choose(self.first, self.holdings, is_new_run)

    def places(self, seal: Seal) -> Folders:
        return {node: posixpath.join(series.seen_as, seal.name) for node, series in self.series.items()}

    def warn_of(self, found: Choice) -> None:
        for name, flaw in list(found.passed.items())[:3]:
            self.reporter.warn(f"{name} is passed over: {flaw}")

    def spread(self, seal: Seal, dry_run: bool) -> None:
        nodes, shown = list(self.series), posixpath.join(self.first.seen_as, seal.name)
        errands = {nodes[rank]: own for rank, own in choice.errands(self.first, seal, self.holdings).items() if own}
        every = [errand for own in errands.values() for errand in own]
        if every:
            holders = fold([nodes[rank] for rank in sorted({errand.holder for errand in every})])
            ends = f"among {holders}" if holders == fold(errands) else f"from {holders} to {fold(errands)}"
            nbytes = size(sum(errand.stamp.size for errand in set(every)))
            spared = f", out of orch's copy in {names.BOOKS}" * any(errand.place != errand.path for errand in every)
            self.reporter.note(f"{'Would copy' if dry_run else 'Copying'} {seal.name} {ends} ({nbytes}){spared}")
        with self.reporter.phase("Copying the checkpoint"):
            if not dry_run and (problems := self._copy(errands)):
                fix = f"Copy it to {fold(errands)} yourself, or put the checkpoints on storage that all nodes share."
                raise NotReady(
                    f"cannot resume: {shown} is not whole on every node, and copying it failed", fix, problems
                )
        self.reporter.note(f"{'Would resume' if dry_run else 'Resuming'} from {shown}")

    def _copy(self, errands: Mapping[str, list[Errand]]) -> list[NodeError]:
        """One delivery for each holder and set of takers. That of the `done` file is the last."""
        nodes, takers = list(self.series), dict[Errand, list[str]]()
        for node, own in errands.items():
            for errand in own:
                takers.setdefault(errand, []).append(node)
        deliveries: dict[tuple[bool, str, tuple[str, ...]], list[Errand]] = {}
        for errand, targets in takers.items():
            is_marker = names.inside(errand.path) == self.first.done
            deliveries.setdefault((is_marker, nodes[errand.holder], tuple(targets)), []).append(errand)
        for (_, holder, targets_), files in sorted(deliveries.items(), key=lambda item: item[0]):
            if hidden := [node for node in (holder, *targets_) if not self.series[node].folder]:
                return [NodeError(hidden[0], f"{self.first.seen_as} cannot be reached from outside the container")]
            entries, at = choice.entries(files), {errand.path: errand.place for errand in files}
            places = [f"{self.series[holder].folder}/{at.get(entry.path, entry.path)}" for entry in entries]
            folders = {node: (self.series[node].folder,) for node in targets_}
            source = Source(entries, places, self.fleet[holder])
            if errors := deliver(self.fleet.only(targets_), source, folders, self.plan.addresses, self.reporter).errors:
                return list(errors.values())
        return []

    def begin(self, seal: Seal | None, is_new_run: bool) -> dict[str, Copying]:
        """Tell the disks of the start, and return what each node's copier needs."""
        start, keys = self._tell_disks(seal, is_new_run), credentials.new()
        return {
            name: Copying(series, keys, start, _inside(self.fleet[name].node, self.job, series))
            for name, series in self.series.items()
        }

    def _tell_disks(self, seal: Seal | None, is_new_run: bool) -> Start | None:
        """Return None where no copies can be kept."""
        nodes, unprotected = list(self.series), "so no checkpoint is copied"
        if not all(series.folder for series in self.series.values()):
            fix = "Put it in a volume that the login can write."
            self.reporter.warn(f"{self.first.seen_as} is only inside the container, {unprotected}", fix)
            return None
        now = max([time.time(), *(each.start.time + 1 for each in self.holdings.values() if each.start)])
        try:
            firsts: dict[str, bool] = {}
            for some in (nodes[:1], nodes[1:]):
                claimed = self.fleet.only(some).each(
                    lambda session: session.ask(ClaimDisk(self.series[session.name], now))
                )
                firsts |= claimed.require("")
            ranks = {node: rank for rank, node in enumerate(nodes) if firsts[node]}
            start, final = Start(now, 0, tuple(ranks.values())), seal and choice.resumed(seal, is_new_run)
            self.fleet.only(ranks).each(
                lambda session: session.ask(
                    Begin(self.series[session.name], replace(start, rank=ranks[session.name]), final)
                )
            ).require("")
        except NotReady as error:
            self.reporter.warn(f"{error.problems[0].node}: {error.problems[0].message}, {unprotected}")
            return None
        return start


def of_job(
    fleet: Fleet, job: Job, plan: Plan, is_new_run: bool, dry_run: bool, reporter: Reporter
) -> tuple[Folders, dict[str, Copying]]:
    """For `job.checkpoints`: each node's checkpoint, if there is one, and what its copier needs."""
    assert job.checkpoints
    pattern = posixpath.basename(job.checkpoints.path)
    folders = folders_of_job(fleet, job, reporter)
    if len(folders) < len(fleet):  # a workdir is missing, which arming refuses
        return {}, {}
    require_volume(fleet, job, folders, "job.checkpoints")
    found = Checkpoints.at(fleet, job, plan, reporter, folders, Series("", "", pattern, job.checkpoints.done or ""))
    chosen = found.choose(is_new_run)
    if chosen.lost:
        fix = (
            f"Bring back the node that has it. To start over, delete {found.first.seen_as}/{names.BOOKS} on every node."
        )
        raise NotReady(f"cannot resume from {chosen.lost}, and none older is whole: {chosen.passed[chosen.lost]}", fix)
    found.warn_of(chosen)
    if chosen.seal:
        found.spread(chosen.seal, dry_run)
    return found.places(chosen.seal) if chosen.seal else {}, {} if dry_run else found.begin(chosen.seal, is_new_run)


def folders_of_job(fleet: Fleet, job: Job, reporter: Reporter) -> Folders:
    """Return the folder of `job.checkpoints` on each node that has the workdir."""
    assert job.checkpoints
    seen = fleet.each(lambda session: disks.look(session, job, [], None), reporter).require("cannot show its files")
    parent = posixpath.dirname(job.checkpoints.path) or "."
    return {name: disk.absolute(parent) for name, disk in seen.items() if disk.has_workdir}


def of_spares(spares: Fleet, job: Job, folders: Folders, model: Copying) -> dict[str, Copying]:
    """Return what each spare's copier needs, after the model of a member's."""

    def copying(session: Session) -> Copying:
        if session.name not in folders:
            raise NodeError(session.name, f"the workdir {session.node.workdir} is missing")
        series = _series_on(session, job, folders[session.name], model.series)
        return replace(model, series=series, inside=_inside(session.node, job, series))

    return spares.each(copying).require("cannot keep checkpoints")


def require_volume(fleet: Fleet, job: Job, folders: Folders, key: str) -> None:
    if (container := job.container) and container.image:
        asked = fleet.each(lambda session: session.ask(OnNode(container, session.node.workdir, folders[session.name])))
        if any(outside is None for outside in asked.results.values()):
            where = f"{key}: {next(iter(folders.values()))} is outside the workdir and the volumes"
            raise InputError(f"{where}, so checkpoints would go with the container", "Add it to `container.volumes`.")


def _series_on(session: Session, job: Job, folder: str, like: Series) -> Series:
    outside = session.ask(OnNode(job.container, session.node.workdir, folder)) if job.container else folder
    return replace(like, folder=outside or "", seen_as=folder, container=job.container)


def _inside(node: Node, job: Job, series: Series) -> Environment | None:
    """Return where to look at checkpoints that the login cannot reach; None for those that it can."""
    if series.folder:
        return None
    return job_environment(node, replace(job, setup=None, secrets=(), packages=None), {})
