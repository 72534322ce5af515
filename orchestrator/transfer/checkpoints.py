"""Before an attempt: finds the newest whole checkpoint, gets it to every node, and tells the disks of the start."""

from __future__ import annotations

import json
import os
import posixpath
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from shlex import quote

from orchestrator.errors import InputError, NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.hosts import fold
from orchestrator.inventory.model import Job
from orchestrator.node import shipping
from orchestrator.node.checkpoints import choice, names
from orchestrator.node.checkpoints.choice import Choice
from orchestrator.node.convert import dumps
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
from orchestrator.plan.model import Plan
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.text import size
from orchestrator.transfer import credentials, disks
from orchestrator.transfer.delivery import deliver
from orchestrator.transfer.distribution import Source

Folders = Mapping[str, str]  # by node, as the job sees them
_TOPICS = ("checkpoints", "commands", "files", "ranks", "runs", "samples", "transfers")
_SHIPPED = ("checkpoints.disk", "checkpoints.names", "convert", "frozen", "ranges", "supervise.store", "protocol")
_LOOK_INSIDE = """
import json
from orch_shipped.checkpoints.disk import Series, look
from orch_shipped.convert import dumps, from_json
print("holding", dumps(look(from_json(Series, json.loads({!a})))).decode())
"""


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
            folder, container = folders[session.name], job.container
            outside = session.ask(OnNode(container, session.node.workdir, folder)) if container else folder
            series = replace(like, folder=outside or "", seen_as=folder, container=container)
            return series, session.ask(Look(series)) if outside else _look_inside(session, job, series)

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
        """What each node's copier needs; nothing where checkpoints cannot be copied."""
        nodes, unprotected = list(self.series), "so no checkpoint is copied, and only a controller restarts the job"
        if not all(series.folder for series in self.series.values()):
            fix = "Put it in a volume that the login can write."
            self.reporter.warn(f"{self.first.seen_as} is only inside the container, {unprotected}", fix)
            return {}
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
            return {}
        keys = credentials.new()
        return {node: Copying(series, start, keys) for node, series in self.series.items()}


def of_job(
    fleet: Fleet, job: Job, plan: Plan, is_new_run: bool, dry_run: bool, reporter: Reporter
) -> tuple[Folders, dict[str, Copying]]:
    """For `job.checkpoints`: each node's checkpoint, if there is one, and what its copier needs."""
    assert job.checkpoints
    parent, pattern = posixpath.split(job.checkpoints.path)
    seen = fleet.each(lambda session: disks.look(session, job, [], None), reporter).require("cannot show its files")
    if not all(disk.has_workdir for disk in seen.values()):  # which arming refuses, with its cause
        return {}, {}
    folders = {name: disk.absolute(parent or ".") for name, disk in seen.items()}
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


def require_volume(fleet: Fleet, job: Job, folders: Folders, key: str) -> None:
    if (container := job.container) and container.image:
        asked = fleet.each(lambda session: session.ask(OnNode(container, session.node.workdir, folders[session.name])))
        if any(outside is None for outside in asked.results.values()):
            where = f"{key}: {next(iter(folders.values()))} is outside the workdir and the volumes"
            raise InputError(f"{where}, so checkpoints would go with the container", "Add it to `container.volumes`.")


def _look_inside(session: Session, job: Job, series: Series) -> Holding:
    call = _LOOK_INSIDE.format(dumps(replace(series, folder=series.seen_as, container=None)).decode())
    modules = [*_SHIPPED, *(f"protocol.{topic}" for topic in _TOPICS)]
    program = shipping.program(os.path.dirname(shipping.__file__), modules, call)
    answers = disks.run(session, job, f"python3 - <<<{quote(program)}", session.node.workdir)
    return session.read_as(Holding, json.loads(answers["holding"][-1]))
