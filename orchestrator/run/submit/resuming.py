"""Gathers what a launch needs to choose its checkpoint: the other nodes, the synced code, and the run of `--from`.

What reads checkpoints is imported where it is used, since a job that has none should not wait for it to load.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice

from orchestrator.errors import InputError, OrchError
from orchestrator.inventory.model import Cluster, Job, Node
from orchestrator.node.protocol.loss import Divergence
from orchestrator.node.protocol.roles import machine_of
from orchestrator.node.protocol.snapshots import Item
from orchestrator.remote.connector import Connector
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.run.contact import code, lookup
from orchestrator.run.contact.visit import Contact
from orchestrator.run.options import LaunchOptions
from orchestrator.run.records.runs import Run, all_runs
from orchestrator.run.records.status import status
from orchestrator.run.state import alerts
from orchestrator.templates import prepare
from orchestrator.transfer import snapshot
from orchestrator.transfer.launching import Launching, Lineage, Origin

_EARLIER_RUNS = 20
_CONNECT_SECONDS = 8.0


def check(has_checkpoints: bool, options: LaunchOptions) -> None:
    """Raise InputError if `--fresh` or `--from` cannot be followed."""
    if options.fresh and options.from_run:
        raise InputError("--fresh starts from step 0, and --from does not", "Leave one out.")
    if options.from_run and not has_checkpoints:
        raise InputError("--from needs a job that says where its checkpoints go", "Set `job.checkpoints`.")


def check_rollback(job: Job) -> None:
    """Raise InputError if `on_nan: rollback` would have no checkpoints to go back to."""
    if job.on_nan == "rollback" and not prepare.has_checkpoints(job):
        message = "on_nan: rollback needs a job that says where its checkpoints go"
        raise InputError(message, "Set `job.checkpoints`, or use `on_nan: stop`.")


def is_follow_up(cluster: Cluster, options: LaunchOptions) -> bool:
    """True for `up --after RUN -- COMMAND` where that is another program than RUN's, such as an evaluation.

    The `checkpoints` that it inherits from the inventory are then RUN's, and say nothing about this job.
    """
    job = cluster.job
    if not options.after or options.fresh or options.from_run or not isinstance(job.command, tuple):
        return False
    forerunner = Run(options.after)
    before = forerunner.cluster.job.main
    workdirs = {node.workdir for node in cluster.nodes}
    if forerunner.has_own_folder or workdirs.isdisjoint(node.workdir for node in forerunner.cluster.nodes):
        return False  # its checkpoints go elsewhere, so they are its own
    if not job.checkpoints or job.checkpoints != before.checkpoints or job.command == before.command:
        return False
    if _scripts(job) or _scripts(before):
        return not _scripts(job) & _scripts(before)
    return _program(job) != _program(before)


def _program(job: Job) -> list[str]:
    """Return the program that a job's command begins with, and its subcommand, as in `swift sft`."""
    command = " ".join(job.command) if isinstance(job.command, tuple) else job.command or ""
    if re.search(r"[;&|]", command):
        return [command]  # several programs
    words = [word for word in command.split() if "=" not in word or word.startswith("-")]
    subcommand = [word for word in words[1:2] if word.isalpha()]
    return [*map(os.path.basename, words[:1]), *subcommand]


def _note_follow_up(run: Run, forerunner: Run, members: Fleet) -> None:
    """Record on the forerunner's disks that this job begins, so that nothing which it saves passes for the user's."""
    if forerunner.has_own_folder or not prepare.has_checkpoints(forerunner.cluster.job):
        return
    from orchestrator.node.protocol.checkpoints import FollowUp
    from orchestrator.run.contact import checkpoints
    from orchestrator.transfer import training

    with suppress(OrchError):  # the forerunner has not used these nodes
        pool = checkpoints.pool_of(forerunner, members.sessions)
        code_digest = training.of_code(_synced(run), prepare.checkpoint_folder(forerunner.cluster.job)[0], pool.first)
        follow_up = FollowUp(training.of_job(run.cluster.job, run.cluster.nodes, None) | code_digest)
        pool.ask(dict.fromkeys(pool.series, follow_up))


def _scripts(job: Job) -> set[str]:
    """Return the names of the scripts and modules that a job runs."""
    command = " ".join(job.command) if isinstance(job.command, tuple) else job.command or ""
    words = " ".join([command, *map(str, job.params.values())])
    return {*re.findall(r"[\w.-]+\.(?:py|sh)\b", words), *re.findall(r"-m\s+([\w.]+)", words)}


@contextmanager
def launching(
    run: Run,
    role: str,
    attempt: int,
    members: Fleet,
    spares: Fleet,
    options: LaunchOptions,
    connector: Connector,
    dry_run: bool = False,
) -> Iterator[Launching]:
    """Connect, for so long, to every node that may hold a role's checkpoint, whether or not it is in the run's pool."""
    job = run.cluster.job
    own_nodes = [node for node in run.cluster.nodes if node.role == role]
    base = Launching(run=run.id, attempt=attempt, dry_run=dry_run, nodes=own_nodes, fresh=options.fresh)
    if not prepare.has_checkpoints(job.for_role(role)):
        if options.after and not dry_run:
            _note_follow_up(run, Run(options.after), members)
        yield base
        return
    from orchestrator.run.contact import checkpoints

    sessions = {**members.sessions, **spares.sessions}
    opened: list[Session] = []

    def reach(nodes: Sequence[Node]) -> dict[str, Session]:
        known = {node.name: sessions[node.name] for node in nodes if _is_reached(node, sessions)}
        new = connector.try_connect([node for node in nodes if node.name not in known], _CONNECT_SECONDS).results
        opened.extend(new.values())
        return known | new

    try:
        sessions |= reach(run.cluster.nodes)
        origin = None
        if options.from_run and role == job.main_role:
            source = Run(options.from_run)
            origin = Origin(
                source.id, options.from_name, checkpoints.pool_of(source, reach(checkpoints.nodes_of(source)))
            )
        yield replace(
            base,
            others=_others(sessions, members, role),
            synced=None if dry_run else _synced(run),
            had=run.last_safe_checkpoint() if attempt > 1 and role == job.main_role else "",
            origin=origin,
            find_nan=_nan_of,
            lineage=None if dry_run else _lineage(run, options),
        )
    finally:
        for session in opened:
            session.close()


def _nan_of(run_id: str, number: int) -> Divergence | None:
    """Return the NaN loss that an attempt has ended with, as far as this machine has a record of it."""
    with suppress(OrchError):  # another run's records may be damaged
        for attempt in Run(run_id).attempts():
            found = alerts.divergence(attempt.states()) if attempt.number == number else None
            if found and not found.has_recovered:
                return found
    return None


def _others(sessions: dict[str, Session], members: Fleet, role: str) -> Fleet:
    """Return one node for each machine that runs no member of the role. It may have trained in an earlier run."""
    taken = {machine_of(node.name) for node in members.nodes if node.role == role}
    by_machine: dict[str, Session] = {}
    for session in sorted(sessions.values(), key=lambda session: session.node.role != role):
        by_machine.setdefault(machine_of(session.name), session)
    return Fleet(session for machine, session in by_machine.items() if machine not in taken)


def _is_reached(node: Node, sessions: dict[str, Session]) -> bool:
    known = sessions[node.name].node if node.name in sessions else None
    return known is not None and (known.host, known.port, known.user) == (node.host, node.port, node.user)


def _synced(run: Run) -> dict[str, object]:
    """Return the content of each synced file. The inventory and the job's file count for what they say, not as code."""
    if not run.cluster.job.sync:
        return {}
    taken = code.taken(run)
    found = taken and snapshot.listed(taken.code)
    if not taken or not found:
        return {}
    settings = {os.path.realpath(path) for path in (run.cluster.source, *taken.settings) if path}
    names = {os.path.basename(path) for path in settings}

    def is_setting(item: Item) -> bool:
        path = item.entry.path
        if path.rpartition("/")[2] not in names and path not in found.origins:  # an origin may be a link to one
            return False
        place = taken.place_of(item)
        return place is not None and os.path.basename(place) in names and os.path.realpath(place) in settings

    return {
        item.entry.path: item.digest or item.entry.link
        for item in found.items
        if (item.digest or item.entry.link) and not is_setting(item)
    }


def _lineage(run: Run, options: LaunchOptions) -> Lineage | None:
    """Return the earlier runs of a template's job, newest first, where each run has a folder of its own."""
    if not (run.cluster.job.main.template and run.has_own_folder):
        return None

    def precedes(other: Run) -> bool:
        same = (other.name, other.owner) == (run.name, run.owner) and other.created < run.created
        return same and other.has_own_folder and not status(other).live

    earlier = islice(lookup.each_readable(reversed(all_runs()), precedes, Contact()), _EARLIER_RUNS)
    return Lineage(tuple(other.id for other in earlier), bool(options.like))
