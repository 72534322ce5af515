"""The nodes' checkpoints as the controller reaches them: where each node has them, and a `Pool` over SSH."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from shlex import quote
from typing import Any

from orchestrator.errors import InputError, NodeError
from orchestrator.events import QUIET, Reporter
from orchestrator.inventory.model import Job
from orchestrator.node.checkpoints.copier import network
from orchestrator.node.checkpoints.disk import handlers
from orchestrator.node.checkpoints.manifests import names
from orchestrator.node.checkpoints.pool import Answers
from orchestrator.node.convert import to_json
from orchestrator.node.protocol.checkpoints import AskDisk, Fetch, FileToFetch, OnNode
from orchestrator.node.protocol.copying import Copying, Resumption
from orchestrator.node.protocol.series import Series
from orchestrator.remote.commands import job_environment
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.transfer import disks
from orchestrator.transfer.delivery import deliver
from orchestrator.transfer.relay import Addresses, Source

Folders = Mapping[str, str]  # by node, as the job sees them


@dataclass
class FleetPool:
    """Puts requests to one folder of checkpoints on many nodes, by way of their helpers."""

    fleet: Fleet
    series: dict[str, Series]
    addresses: Addresses = field(default=dict)
    reporter: Reporter = QUIET
    origin: FleetPool | None = None  # where fetched files come from, if not from this folder

    @property
    def first(self) -> Series:
        """The first node's series, which stands for all where only the pattern and settings matter."""
        return next(iter(self.series.values()))

    def ask(self, requests: Mapping[str, Any]) -> Answers:
        if any(isinstance(request, Fetch) for request in requests.values()):
            return self._fetch(requests)

        def ask_disk(session: Session) -> Any:
            request = requests[session.name]
            reply = session.ask(AskDisk(self.series[session.name], type(request).__name__, to_json(request)))
            return handlers.decode_reply(request, reply)

        outcomes = Fleet(self.fleet[node] for node in requests).each(ask_disk)
        return Answers(outcomes.results, {node: error.message for node, error in outcomes.errors.items()})

    def _fetch(self, requests: Mapping[str, Fetch]) -> Answers:
        """Make one delivery for each holder and set of takers."""
        origin = self.origin or self
        fetch = next(iter(requests.values()))
        takers: dict[FileToFetch, list[str]] = {}
        for node, request in requests.items():
            for file in request.files:
                takers.setdefault(replace(file, follows=""), []).append(node)
        deliveries: dict[tuple[str, tuple[str, ...]], list[FileToFetch]] = {}
        for file, nodes in takers.items():
            deliveries.setdefault((file.holder, tuple(nodes)), []).append(file)

        for (holder, targets), files in deliveries.items():
            ends = [(holder, origin.series[holder]), *((node, self.series[node]) for node in targets)]
            for node, series in ends:
                if not series.folder:
                    return Answers(errors={node: f"{series.seen_as} cannot be reached from outside the container"})
            arriving = {network.path_in_save(fetch, file): file for file in files}
            entries = network.entries(arriving.items())
            at = {path: f"{origin.series[holder].folder}/{file.place}" for path, file in arriving.items()}
            source = Source(entries, [at.get(entry.path, "") for entry in entries], origin.fleet[holder])
            folders = {node: (f"{self.series[node].folder}/{names.BACKUP_STORE}/{fetch.id}",) for node in targets}
            errors = deliver(self.fleet.only(targets), source, folders, self.addresses, self.reporter).errors
            if errors:
                return Answers(errors={node: error.message for node, error in errors.items()})
        return Answers(dict.fromkeys(requests))


def model_series(job: Job) -> tuple[str, Series]:
    """Return the folder of `job.checkpoints`, as the user wrote it, and a series without its place on a node."""
    assert job.checkpoints
    folder, pattern = names.split_path(job.checkpoints.path)
    return folder, Series("", "", pattern, job.checkpoints.done or "", keep=job.checkpoints.keep or 0)


def folders_of_job(fleet: Fleet, job: Job, reporter: Reporter) -> Folders:
    """Return the folder of `job.checkpoints` on each node that has the workdir."""
    seen = fleet.each(lambda session: disks.look(session, job, []), reporter).require("cannot show its files")
    return {name: each.absolute(model_series(job)[0]) for name, each in seen.items() if each.has_workdir}


def locate(fleet: Fleet, job: Job, folders: Folders, like: Series) -> dict[str, Series]:
    """Return where each node has the folder that the job sees."""

    def ask(session: Session) -> Series:
        if session.name not in folders:
            raise NodeError(session.name, f"the workdir {session.node.workdir} is missing")
        return series_on(session, job, folders[session.name], like)

    return fleet.each(ask).require("cannot show the checkpoints")


def locate_on_others(others: Fleet, job: Job, as_written: str, model: Series) -> dict[str, Series]:
    """Return where nodes outside the attempt have the folder, without starting a container there."""
    folder = model.seen_as if job.container else as_written
    found = others.each(lambda session: series_on(session, job, folder, model)).results
    return {node: series for node, series in found.items() if series.folder}


def of_spares(spares: Fleet, job: Job, folders: Folders, model: Copying) -> dict[str, Copying]:
    """Return what each spare's copier needs, after the model of a member's."""
    first = Resumption(name=model.first.name)
    found = locate(spares, job, folders, model.series)
    make_in_container(spares, job, found)
    return {node: replace(model, series=series, first=first) for node, series in found.items()}


def make_in_container(fleet: Fleet, job: Job, series: Mapping[str, Series]) -> None:
    """Have the job's container make the folder, since the login may be unable to write to a volume's top."""
    if job.container:
        scripts = {node: f"mkdir -p -- {quote(each.seen_as)}" for node, each in series.items()}
        fleet.each(lambda session: disks.run(session, job, scripts[session.name], session.node.workdir))


def require_volume(fleet: Fleet, job: Job, folders: Folders, key: str) -> None:
    """Raise InputError if the checkpoints would be deleted with the job's container."""
    if (container := job.container) and container.image:
        asked = fleet.each(lambda session: session.ask(OnNode(container, session.node.workdir, folders[session.name])))
        if any(outside is None for outside in asked.results.values()):
            where = f"{key}: {next(iter(folders.values()))} is outside the workdir and the volumes"
            raise InputError(f"{where}, so checkpoints would go with the container", "Add it to `container.volumes`.")


def series_on(session: Session, job: Job, folder: str, like: Series) -> Series:
    """Return `like`, with the place that this folder of the job's has on one node."""
    node = session.node
    if not job.container:
        workdir = session.ask(OnNode(None, node.workdir, ".")) or ""
        on_node = folder if folder.startswith("/") else session.ask(OnNode(None, node.workdir, folder)) or ""
        return replace(like, folder=on_node, seen_as=on_node, workdir=workdir)
    outside = session.ask(OnNode(job.container, node.workdir, folder))
    inside = None if outside else job_environment(node, replace(job, setup=None, secrets=(), packages=None), {})
    return replace(like, folder=outside or "", seen_as=folder, container=job.container, inside=inside)
