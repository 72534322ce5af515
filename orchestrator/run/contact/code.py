"""A run's code: one snapshot, taken when the run is created and given to every attempt."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from orchestrator.errors import InputError, NotReady, OrchError
from orchestrator.events import Reporter
from orchestrator.failures.model import Verdict
from orchestrator.hardware.survey import addresses
from orchestrator.inventory.model import Job, Node
from orchestrator.inventory.workdir import NO_RUN, filled, unfilled
from orchestrator.node.files.outlines import Outline
from orchestrator.node.protocol.runs import Code
from orchestrator.node.protocol.snapshots import RemoveUnused, Snapshot
from orchestrator.plan.model import Plan
from orchestrator.remote.fleet import Fleet
from orchestrator.run.contact.visit import Contact
from orchestrator.run.options import LaunchOptions
from orchestrator.run.records.runs import Run, all_runs
from orchestrator.transfer import contents, snapshot, sync, workdirs
from orchestrator.transfer.snapshot import Taken
from orchestrator.transfer.workdirs import Matching

_MISSING = re.compile(
    r"(?i)no such file|not ?found|not exist|no module named|(unable to|can.?t|cannot|could.?n.t) (find|open)"
)


def taken(run: Run) -> Taken | None:
    """Return the record of the run's snapshot, if it has one."""
    return run.store.read(run.path / "code.json", Taken)


def _save(run: Run, record: Taken) -> None:
    run.store.write(run.path / "code.json", record)


def take(run: Run, reporter: Reporter) -> None:
    """Take a snapshot of the files that the job syncs, and make it the run's."""
    with contents.in_use():
        cluster = run.cluster
        record = snapshot.take(cluster.job, cluster.nodes, reporter, inventory=cluster.source)
        _save(run, replace(record, settings=(cluster.source, cluster.job_file)))


def copy(model: Run, run: Run) -> None:
    """Give a run the snapshot of another, for `up --like`."""
    record = taken(model)
    if not record:
        fix = "Start a new run with `orch up`."
        raise InputError(f"run {model.id} has no snapshot of its code: the first release took none", fix)
    _save(run, record)


def obtain(run: Run, fleet: Fleet, reporter: Reporter) -> tuple[Taken, Snapshot]:
    """Return the run's snapshot, with all its contents in the store here. What is missing comes from the nodes."""
    if not taken(run):
        if run.cluster.job.sync:
            reporter.note(f"Run {run.id} began without a snapshot; from now on it keeps your files as they are today.")
        take(run, reporter)
    record = taken(run)
    assert record
    if found := snapshot.read(record):
        return record, found
    with contents.in_use(), reporter.phase("Fetching the run's code"):
        found = snapshot.pull(record.code, fleet, {session.name: run.node(session.name).workdir for session in fleet})
        if not found:
            fix = "Try on the machine where it was started, or start a new run with `orch up`."
            raise NotReady(f"the code of run {run.id} is neither on this machine nor whole on its nodes", fix)
        record = replace(record, told=False)
        _save(run, record)
    return record, found


def _obtain_screened(run: Run, fleet: Fleet, reporter: Reporter) -> tuple[Taken, Outline]:
    """Do what `obtain` does, and take the private files out of a snapshot that an earlier release took."""
    record = taken(run)
    outline = snapshot.outline(record) if record else None
    if record and outline and outline.is_screened:
        return record, outline

    record, found = obtain(run, fleet, reporter)
    found, left_out = snapshot.screened(found, run.cluster.nodes)
    if left_out:
        sync.tell_held_back(left_out, reporter)
        with contents.in_use():
            record = snapshot.relisted(record, found, left_out)
            _save(run, record)
    outline = snapshot.outline_of(record.code)
    assert outline
    return record, outline


def deliver(run: Run, fleet: Fleet, plan: Plan, options: LaunchOptions, reporter: Reporter) -> bool:
    """Make the nodes' workdirs match the run's snapshot. Returns whether any file was written."""
    record, outline = _obtain_screened(run, fleet, reporter)
    attempt = run.latest.number + 1
    if attempt == 1 and run.has_own_folder:
        run.store.write(run.path / "synced.json", {"nodes": list(fleet.sessions)})
    matching = Matching(
        fleet,
        record,
        outline,
        holder=run.id,
        share=options.share,
        reporter=reporter,
        addresses=plan.addresses,
        exact=bool(options.like),
        attempt=attempt,
    )
    return any(written.paths for written in matching.carry_out().values())


def withdraw(run: Run, contact: Contact) -> None:
    """Removes the folders that were made for a run that never started."""
    with suppress(OrchError, OSError):
        if synced := run.store.read(run.path / "synced.json", dict[str, list[str]]):
            _remove_unused([node for node in run.cluster.nodes if node.name in synced["nodes"]], run.id, contact)


def remove_scratch_folders(runs: list[Run], contact: Contact) -> None:
    """Removes the `no-run` folders beside these runs' own, in which commands without a run have worked."""
    nodes = {(node.name, node.workdir): node for run in runs for node in filled(unfilled(run.cluster, run.id)).nodes}
    for workdir in {workdir for _, workdir in nodes}:
        _remove_unused([node for node in nodes.values() if node.workdir == workdir], NO_RUN, contact)


def _remove_unused(nodes: Iterable[Node], holder: str, contact: Contact) -> None:
    own = {node.name: node for node in nodes if holder in (node.workdir or "")}
    contact.ask_all(own.values(), lambda session: session.ask(RemoveUnused(own[session.name].workdir or "")))


def sync_without_run(fleet: Fleet, job: Job, share: bool, reporter: Reporter) -> None:
    """Sync the job's files for a command that has no run. A later run does not take them for files that it dropped."""
    with contents.in_use():
        record = snapshot.take(job, fleet.nodes, reporter)
        outline = snapshot.outline(record)
        record = replace(record, code=replace(record.code, project=""))
        assert outline
        matching = Matching(
            fleet,
            record,
            outline,
            holder=NO_RUN,
            share=share,
            reporter=reporter,
            addresses=cache(partial(addresses, fleet, reporter)),
        )
        matching.carry_out()
    workdirs.leave(fleet)


def with_left_out(run: Run, verdict: Verdict) -> Verdict:
    """Return the verdict with a better cause and fix, if the job missed a file that `sync` left out."""
    record = taken(run)
    text = "\n".join([verdict.cause, *verdict.evidence])
    if not record or not _MISSING.search(text):
        return verdict
    for path, why in record.left_out.items():
        module = f"No module named '{path.removesuffix('.py').replace('/', '.')}"
        if re.search(rf"(?<![\w.-]){re.escape(path)}(?![\w.-])|{re.escape(module)}['.]", text):
            fix = f"Name it in `sync` as well, as in `sync: [., {path}]`, or put it on the nodes yourself."
            if why == sync.LOGIN_KEY:
                fix = "Give the job a key of its own, and name that in `sync`."
            return replace(verdict, cause=f"{verdict.cause}; `sync` left out {path}, because {why}", fix=fix)
    return verdict


def collect() -> int:
    """Removes the contents that no run here needs, and returns their bytes. In doubt, it keeps all."""

    def needed() -> set[str]:
        records = [record for run in all_runs() if (record := taken(run))]
        digests = {digest for record in records for digest in (record.code.listing, record.diff)}
        for code in {Code(record.code.digest, record.code.listing) for record in records}:
            if outline := snapshot.outline_of(code):
                digests.update(outline.contents)
        return digests

    with suppress(OrchError, OSError):
        return contents.collect(needed)
    return 0
