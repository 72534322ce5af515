"""Removes old runs, here and on their nodes."""

from __future__ import annotations

import time
from dataclasses import dataclass
from itertools import islice

from orchestrator import files
from orchestrator.errors import NodeError, Unreachable
from orchestrator.node.protocol.orders import Removal, RemoveRuns
from orchestrator.node.protocol.snapshots import CollectCache
from orchestrator.node.threads import spread
from orchestrator.run.contact import checkpoints, code, lookup
from orchestrator.run.contact.visit import Contact
from orchestrator.run.records import settled
from orchestrator.run.records.runs import Run, way_to
from orchestrator.run.records.status import status

_RUNS_AT_ONCE = 200


@dataclass(frozen=True)
class Cleaning:
    """What `clean` has done about one run."""

    run: Run
    name: str
    removed: bool
    reason: str = ""  # why it was kept
    live: bool = False


def old_runs(runs: list[Run], older_than: float, contact: Contact) -> list[Run]:
    """Return the runs that ended at least `older_than` seconds ago. For a live run, its last attempt's start counts."""

    def has_ended_long_ago(run: Run) -> bool:
        if run.id in over:
            return not older_than or time.time() - over[run.id].ended >= older_than
        contact.refresh(run, every_attempt=True)
        return not older_than or time.time() - (status(run).ended or run.latest.created) >= older_than

    begun_long_ago = lookup.readable(runs, lambda run: time.time() - run.created >= older_than, contact)
    with contact.going_through(begun_long_ago, "Finding the old runs") as each_run:
        over = settled.among(begun_long_ago)
        return lookup.readable(each_run, has_ended_long_ago, contact)


def collect_code(removed: list[Run], contact: Contact) -> int:
    """Frees the snapshots that no run needs any more, here and on these runs' nodes. Returns the bytes freed here."""
    request = CollectCache([run.id for run in removed])
    nodes = {node.name: node for run in removed if run.cluster.job.sync for node in run.cluster.nodes}
    with contact.reporter.phase("Freeing the code that no run needs"):
        contact.ask_all(nodes.values(), lambda session: session.ask(request))
        code.remove_scratch_folders(removed, contact)
        return code.collect()


def clean_all(runs: list[Run], contact: Contact, *, dry_run: bool, force: bool) -> list[Cleaning]:
    """Remove the runs that have ended. With `force`, also those with nodes that cannot be reached; their files stay."""
    done: list[Cleaning] = []
    with contact.going_through(runs, "Checking the runs" if dry_run else "Removing the runs") as each_run:
        over = settled.among(runs)
        checks = (_check(run, contact, is_settled=run.id in over, force=force) for run in each_run)
        while checked := list(islice(checks, _RUNS_AT_ONCE)):
            done += checked if dry_run else _remove(checked, contact, force=force)
    return done


def _check(run: Run, contact: Contact, *, is_settled: bool, force: bool) -> Cleaning:
    """Return what is to become of a run, as far as that is known before its nodes are told to remove it."""
    if not is_settled:
        contact.refresh(run, every_attempt=True)
    if run.controller() or (not is_settled and status(run).live):
        return Cleaning(run, run.name, removed=False, reason="it is live", live=True)
    try:
        reports = [report for attempt in run.attempts() for report in attempt.states().values()]
        errors = contact.unreachable(run, _used_nodes(run))
    except files.Damaged as damage:
        return Cleaning(run, run.name, removed=False, reason=damage.message)
    if any(report.processes or report.frozen for report in reports):
        return Cleaning(run, run.name, removed=False, reason=f"it has processes left; run `orch down {run.id}`")
    return _in_view_of(run, errors, force=force)


def _in_view_of(run: Run, errors: list[NodeError], *, force: bool) -> Cleaning:
    """Return what is to become of a run whose nodes have given these errors."""
    for error in errors:
        reason = f"{error.node}: {error.message}"
        if not isinstance(error, Unreachable):
            return Cleaning(run, run.name, removed=False, reason=reason)
        if not force:
            return Cleaning(run, run.name, removed=False, reason=f"{reason}; --force forgets it all the same")
    return Cleaning(run, run.name, removed=True)


def _used_nodes(run: Run) -> list[str]:
    return list(dict.fromkeys(node for attempt in run.attempts() for node in attempt.names))


def _remove(checked: list[Cleaning], contact: Contact, *, force: bool) -> list[Cleaning]:
    """Remove the runs that have passed the check, and return what has become of all."""
    by_nodes: dict[tuple[object, ...], list[Run]] = {}
    for each in checked:
        if each.removed:
            by_nodes.setdefault(tuple(map(way_to, each.run.cluster.nodes)), []).append(each.run)
    errors: dict[str, list[NodeError]] = {}
    for runs in by_nodes.values():
        errors |= _remove_from_nodes(runs, contact)

    done = [_in_view_of(each.run, errors[each.run.id], force=force) if each.removed else each for each in checked]
    removed = [each.run for each in done if each.removed]
    for run in removed:
        checkpoints.release(run, contact)
        if not run.attempts():
            code.withdraw(run, contact)
    spread(Run.remove, removed, for_a_thread=4)
    return done


def _remove_from_nodes(runs: list[Run], contact: Contact) -> dict[str, list[NodeError]]:
    """Remove runs that have the same nodes, with one request to each node. Returns each run's errors, by its id."""
    used = {run.id: _used_nodes(run) for run in runs}
    ids_by_node: dict[str, list[str]] = {}
    for run in runs:
        for name in dict.fromkeys([*used[run.id], *run.spares]):  # a spare has its stop marks
            ids_by_node.setdefault(name, []).append(run.id)
    answers = contact.each(runs[0], ids_by_node, lambda each: each.ask(RemoveRuns(each.name, ids_by_node[each.name])))

    errors: dict[str, list[NodeError]] = {}
    for run_id, names in used.items():
        errors[run_id] = []
        for name in names:
            if name in answers.errors:
                errors[run_id].append(answers.errors[name])
                continue
            removal = answers.results[name].get(run_id) or Removal(refusal="its answer is garbled")
            if removal.refusal:
                errors[run_id].append(NodeError(name, removal.refusal))
            for results in removal.kept_results:
                contact.reporter.note(f"Run {run_id} leaves results on {name}: {results.describe()}")
    return errors
