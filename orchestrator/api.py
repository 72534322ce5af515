"""orch from Python. The names in `__all__` are the whole public surface; docs/reference/api.md has examples.

Nothing here prints or prompts. Every expected failure is an `OrchError`.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.bench.options import Options as BenchOptions
from orchestrator.errors import InputError, NotReady, OrchError
from orchestrator.events import QUIET, Reporter
from orchestrator.inventory import workdir
from orchestrator.inventory.load import load
from orchestrator.inventory.model import Cluster
from orchestrator.inventory.requirements import with_packages
from orchestrator.plan.model import Plan
from orchestrator.remote.access import Access
from orchestrator.run.commands import down as down_command
from orchestrator.run.commands import fetch as fetch_command
from orchestrator.run.commands import requests
from orchestrator.run.commands import restart as restart_command
from orchestrator.run.commands import up as up_command
from orchestrator.run.contact import lookup
from orchestrator.run.contact.visit import Contact
from orchestrator.run.controller import follow as following
from orchestrator.run.observe import listing
from orchestrator.run.observe.lines import Block, Line
from orchestrator.run.observe.logs import LogReader, Selection, node_names, pattern_of
from orchestrator.run.options import LaunchOptions
from orchestrator.run.records.status import Status

if TYPE_CHECKING:
    import fabric

    from orchestrator.bench.model import Result
    from orchestrator.bench.modes import BenchWatcher

__all__ = [
    "Access",
    "BenchOptions",
    "Block",
    "Cluster",
    "InputError",
    "Line",
    "NotReady",
    "OrchError",
    "Plan",
    "Reporter",
    "Status",
    "bench",
    "down",
    "fetch",
    "follow",
    "group",
    "load",
    "plan",
    "restart",
    "runs",
    "up",
    "wait",
]


def plan(
    cluster: Cluster,
    *,
    probe: bool = True,
    from_run: str | None = None,
    fresh: bool = False,
    access: Access | None = None,
    reporter: Reporter = QUIET,
) -> Plan:
    """Return each node's command and variables, with their reasons. It starts no job."""
    with Contact(access, reporter) as contact:
        options = _starting_from(LaunchOptions(probe, fresh=fresh), from_run, cluster, contact)
    return up_command.dry_run(cluster, options, access, reporter)


def _starting_from(options: LaunchOptions, from_run: str | None, cluster: Cluster, contact: Contact) -> LaunchOptions:
    """Add `--from RUN[:CHECKPOINT]` to the options, if it was given."""
    if from_run is None:
        return options
    reference, _, name = from_run.partition(":")
    if not reference:
        raise InputError("--from names no run", "Write --from RUN, or --from RUN:CHECKPOINT.")
    return replace(options, from_run=lookup.find_anywhere(reference, cluster, contact).id, from_name=name.strip("/"))


def up(
    cluster: Cluster,
    *,
    probe: bool = True,
    share: bool = False,
    queue: bool = False,
    after: str | None = None,
    like: str | None = None,
    from_run: str | None = None,
    fresh: bool = False,
    on_output: Callable[[Block], None] | None = None,
    leave: threading.Event | None = None,
    access: Access | None = None,
    reporter: Reporter = QUIET,
) -> Status:
    """Start the job, and return once it has started, as `orch up -d` does.

    With `on_output`, stay until the run ends or `leave` is set; KeyboardInterrupt then stops the job first.
    `queue` waits for GPUs, and `after` for a run too. `like` names a run whose code this one gets.
    `from_run` is RUN or RUN:CHECKPOINT to start from, and `fresh` starts from step 0.
    """
    with Contact(access, reporter) as contact:
        options = LaunchOptions(
            probe=probe,
            share=share,
            queue=queue or bool(after and not share),
            after=lookup.find_anywhere(after, cluster, contact).id if after else None,
            like=lookup.find_anywhere(like, cluster, contact).id if like else None,
            fresh=fresh,
        )
        options = _starting_from(options, from_run, cluster, contact)
    return up_command.up(cluster, options, up_command.Caller.of(access, reporter, on_output, leave))


def follow(
    run: str | None,
    *,
    inventory: str | None = None,
    nodes: str | None = None,
    role: str | None = None,
    rank: int | None = None,
    attempt: int | None = None,
    since: float | None = None,
    grep: str | re.Pattern[str] | None = None,
    tail: int | None = None,
    on_output: Callable[[Block], None] | None = None,
    access: Access | Callable[[], Access] | None = None,
    reporter: Reporter = QUIET,
) -> Iterator[Line]:
    """Yield the run's output from its first line until it ends. Leaving early does not stop it.

    With `on_output`, the output goes there, progress bars included, and nothing is yielded.
    """
    with Contact(access, reporter) as contact:
        found = lookup.find(run, inventory, contact)
        contact.find_restarts(found)
        number = lookup.attempt(found, attempt).number if attempt else None
        names = node_names(found, nodes, role=role, following=True) if nodes or role is not None else None
        selection = Selection(names, attempt=number, since=since, grep=pattern_of(grep), tail=tail, rank=rank)
        blocks = following.follow(found, contact, LogReader(found, selection, bars=bool(on_output)))
        for block in following.with_warnings(found, blocks, reporter):
            if on_output:
                on_output(block)
            else:
                yield from block.lines()


def wait(
    run: str | None,
    *,
    inventory: str | None = None,
    access: Access | Callable[[], Access] | None = None,
    reporter: Reporter = QUIET,
) -> Status:
    """Wait until the run has ended, through any restarts. A failed run is a `Status`, not an exception."""
    with Contact(access, reporter) as contact:
        return following.wait(lookup.find(run, inventory, contact), contact)


def down(
    run: str | None,
    *,
    force: bool = False,
    after_checkpoint: bool = False,
    inventory: str | None = None,
    access: Access | Callable[[], Access] | None = None,
    reporter: Reporter = QUIET,
) -> Status:
    """Stop the run. A node where something may be left, or may start later, is `unknown` in the result.

    With `after_checkpoint`, it first waits until the next checkpoint is complete and copied.
    """
    if force and after_checkpoint:
        raise InputError("--after-checkpoint waits for the job, and --force does not", "Leave one out.")
    with Contact(access, reporter) as contact:
        found = lookup.find_to_stop(run, inventory, contact)
        if after_checkpoint:
            return requests.down_after_checkpoint(found, contact)
        return down_command.down(found, contact, force=force)


def restart(
    run: str | None,
    *,
    force: bool = False,
    probe: bool = True,
    share: bool = False,
    on_output: Callable[[Block], None] | None = None,
    leave: threading.Event | None = None,
    inventory: str | None = None,
    access: Access | None = None,
    reporter: Reporter = QUIET,
) -> Status:
    """Stop the run if it is live, plan afresh, and start its next attempt. It returns when `up` would."""
    with Contact(access, reporter) as contact:
        found = lookup.find_to_stop(run, inventory, contact)
    caller = up_command.Caller.of(access, reporter, on_output, leave)
    return restart_command.restart(found, inventory, LaunchOptions(probe=probe, share=share), caller, force)


def runs(
    *,
    inventory: str | None = None,
    access: Access | Callable[[], Access] | None = None,
    reporter: Reporter = QUIET,
) -> list[Status]:
    """Return the runs that this machine knows or, with `inventory`, those on its nodes. The newest comes first."""
    with Contact(access, reporter) as contact:
        return listing.statuses(inventory, contact)


def fetch(
    path: str,
    run: str | None = None,
    *,
    nodes: str | None = None,
    out: str | os.PathLike[str] | None = None,
    merge: bool = False,
    inventory: str | None = None,
    access: Access | Callable[[], Access] | None = None,
    reporter: Reporter = QUIET,
) -> dict[str, Path]:
    """Bring files back from the run's nodes, and return the folder that each node's files went into.

    It raises OrchError if no node has the path, or if the copy is incomplete.
    """
    folder = Path(out).expanduser() if out else None
    with Contact(access, reporter) as contact:
        result = fetch_command.fetch(path, run, inventory, contact, only=nodes, out=folder, merge=merge)
    result.check(reporter)
    return {name: fetched.folder for name, fetched in result.found.items()}


def bench(
    cluster: Cluster,
    options: BenchOptions | None = None,
    *,
    watcher: BenchWatcher | None = None,
    access: Access | None = None,
    reporter: Reporter = QUIET,
) -> Result:
    """Measure collective bandwidth and store the result, as `orch rccl-bench` does."""
    from orchestrator.bench import run  # a launch needs none of the benchmark

    return run.bench(
        workdir.filled(replace(cluster, job=with_packages(cluster.job))),
        options,
        access=access,
        reporter=reporter,
        watcher=watcher,
    )


def group(cluster: Cluster, *, access: Access | None = None) -> fabric.ThreadingGroup:
    """Return the nodes, spares included, as a Fabric group that uses orch's logins and its check of host keys.

    Each connection has its `node`. One that cannot be opened has an `OrchError` in Fabric's `GroupException`.
    """
    from orchestrator.remote.fabric_group import NodeGroup  # Fabric is slow to import

    return NodeGroup(cluster.nodes, access)
