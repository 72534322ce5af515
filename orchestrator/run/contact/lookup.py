"""Finds the run that a user means, among the records here or, given an inventory, among those on its nodes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from orchestrator import owners
from orchestrator.errors import InputError, NotReady, OrchError
from orchestrator.inventory.model import Cluster
from orchestrator.node.protocol.orders import ListRuns
from orchestrator.node.protocol.roles import machine_of
from orchestrator.run.contact import old_runs
from orchestrator.run.contact.visit import Contact
from orchestrator.run.records import adoption, settled
from orchestrator.run.records.runs import Attempt, Run, all_runs, recorded_run
from orchestrator.run.records.status import status
from orchestrator.text import count, printable, suggestion

_LISTS_THEM = "`orch runs` lists them; add -i INV to ask the nodes."
_MOST_NAMED = 5


class NoSuchRun(InputError):
    """No run has the id or the name that was typed."""


def find(reference: str | None, source: str | None, contact: Contact) -> Run:
    """The run to look at: the user's latest that `reference` can mean, or else a colleague's."""
    return latest(_meant(reference, candidates(source, contact, reference)))


def find_each(references: Sequence[str], source: str | None, contact: Contact) -> list[Run]:
    """Return the run that each reference means, or the user's latest if there is no reference."""
    if not references:
        return [find(None, source, contact)]
    if source is None:
        return [find(reference, source, contact) for reference in references]
    runs = candidates(source, contact)  # the nodes are asked once for all
    return [latest(_meant(reference, runs)) for reference in references]


def find_to_stop(reference: str | None, source: str | None, contact: Contact) -> Run:
    """The run for `down` or `restart`. It prefers the live run to the latest, and will not choose between several."""
    own, colleagues = _find_own(reference, source, contact)
    chosen = _one_live(own, contact) if len(own) > 1 else own[0]
    if live := readable(colleagues, lambda run: status(run).live, contact):
        contact.reporter.note(left_alone(live))
    return chosen


def find_to_remove(reference: str, source: str | None, contact: Contact) -> Run:
    """The run for `clean`: the one with that id, or else the user's latest that `reference` can mean."""
    own, _ = _find_own(reference, source, contact)
    removable = [run for run in own if run.id == reference or may_remove(run)]
    if not removable:
        raise InputError(f'no run that matches "{reference}" was started on this machine', left_alone(own))
    return removable[-1]


def find_anywhere(reference: str, cluster: Cluster, contact: Contact) -> Run:
    """Like `find`, among the records here, or else on the cluster's nodes."""
    matching = _matching(all_runs(), reference) or _matching(_ask_nodes(cluster, contact), reference)
    if not matching:
        raise NoSuchRun(f'no run is called "{reference}"', _LISTS_THEM)
    return latest(matching)


def latest(runs: list[Run]) -> Run:
    """The user's newest run, so that a colleague's is not mistaken for it; without one, anybody's newest."""
    return next((run for run in reversed(runs) if is_own(run)), runs[-1])


def is_recorded(reference: str) -> bool:
    """Whether `reference` means a run of which this machine has a record."""
    return bool(_matching(all_runs(), reference))


def is_own(run: Run) -> bool:
    """Whether the user started the run. A run with no owner on record belongs to the machine that started it."""
    try:
        if run.owner:
            return run.owner == owners.me()
        return not run.from_nodes
    except OrchError:  # the command that takes the run reports its damaged record
        return True


def may_remove(run: Run) -> bool:
    """Whether `clean` may take the run without its id.

    A name such as `ubuntu` does not show that a run from another machine is the user's, and deleted logs stay deleted.
    """
    try:
        return is_own(run) and not (owners.is_anonymous() and run.from_nodes)
    except OrchError:  # the command that takes the run reports its damaged record
        return True


def left_alone(runs: list[Run]) -> str:
    """Names the newest of some colleagues' runs, and says how to take one."""
    listed = ", ".join(_label(run) for run in runs[-_MOST_NAMED:])
    if len(runs) > _MOST_NAMED:
        listed += f" and {len(runs) - _MOST_NAMED} more"
    return f"Left alone: {listed}. To take a colleague's run, give its whole id."


def attempt(run: Run, number: int | None) -> Attempt:
    """Return the attempt that `--attempt` names, or the latest."""
    if number and number > run.latest.number:
        raise InputError(f"--attempt {number}: run {run.id} has had {count(run.latest.number, 'attempt')}")
    return Attempt(run, number) if number else run.latest


def candidates(source: str | None, contact: Contact, reference: str | None = None, own: bool = False) -> list[Run]:
    """The runs to choose from, oldest first.

    The default inventory's nodes are asked if no record here matches; with `own`, if none that the user may change.
    """
    if source is None:
        if reference and (run := recorded_run(reference)):
            return [run]
        runs = all_runs()
        answers = _matching(runs, reference)
        if own:
            answers = [run for run in answers if _may_change(run, reference)]
        if answers or not (os.environ.get("ORCH_INVENTORY") or os.path.exists("inventory.yml")):
            return runs
    from orchestrator.inventory.load import load  # it loads YAML, which a look at the records does not need

    return _ask_nodes(load(source), contact)


def readable(runs: Iterable[Run], holds: Callable[[Run], object], contact: Contact) -> list[Run]:
    """Return the runs for which `holds` is true. One whose record cannot be read costs a warning."""
    return list(each_readable(runs, holds, contact))


def each_readable(runs: Iterable[Run], holds: Callable[[Run], object], contact: Contact) -> Iterator[Run]:
    """Like `readable`, but it reads no further than the caller takes."""
    for run in runs:
        try:
            if holds(run):
                yield run
        except OrchError as error:
            contact.reporter.warn(error.message, error.fix)
        except ValueError:
            contact.reporter.warn(f"run {run.id}: its record is damaged")


def _name(run: Run) -> str:
    try:
        return run.name
    except OrchError:
        return ""


def _may_change(run: Run, reference: str | None) -> bool:
    """True if the run is the user's, or is named by its whole id. A job name or a typo can be the start of an id."""
    return reference == run.id or is_own(run)


def _find_own(reference: str | None, source: str | None, contact: Contact) -> tuple[list[Run], list[Run]]:
    """Splits the runs that `reference` can mean into those that the user may change (at least one) and the rest."""
    matching = _meant(reference, candidates(source, contact, reference, own=True))
    own = [run for run in matching if _may_change(run, reference)]
    colleagues = [run for run in matching if not _may_change(run, reference)]
    if own:
        return own, colleagues
    which = f'that matches "{reference}"' if reference else "here"
    live = readable(colleagues, lambda run: status(run).live, contact)
    raise InputError(f"no run {which} is yours ({owners.me()})", left_alone(live or colleagues))


def _meant(reference: str | None, runs: list[Run]) -> list[Run]:
    """The runs that `reference` can mean. Raises if there is none."""
    if matching := _matching(runs, reference):
        return matching
    if reference is None:
        raise InputError("there are no runs yet", "Start one with `orch up`, or add -i INV to ask the nodes.")
    hint = suggestion(reference, [word for run in runs for word in (run.id, _name(run))])
    if os.path.isfile(reference):
        hint = f"An inventory goes after -i here: -i {reference}"
    raise NoSuchRun(f'no run is called "{reference}"', hint or _LISTS_THEM)


def _label(run: Run) -> str:
    return printable(f"{run.id} ({run.name})" + (f" of {run.owner}" if run.owner else ""))


def _matching(runs: list[Run], reference: str | None) -> list[Run]:
    """Return the run with this id, or else those with this name, or else the one whose id begins so."""
    if reference is None:
        return runs
    exact = [run for run in runs if run.id == reference] or [run for run in runs if _name(run) == reference]
    if exact:
        return exact
    begun = [run for run in runs if reference and run.id.startswith(reference)]
    if len(begun) > 1:
        raise InputError(f'"{reference}" begins several runs: {", ".join(run.id for run in begun)}', "Type more of it.")
    return begun


def _one_live(runs: list[Run], contact: Contact) -> Run:
    """Return the live run; or else the latest with processes left; or else the latest. Raises if several are live."""

    def may_be_live(run: Run) -> bool:
        return status(run).live or any(attempt.unsettled() for attempt in run.attempts())

    def has_processes(run: Run) -> bool:
        return any(report.processes or report.frozen for report in run.latest.states().values())

    over = settled.among(runs)
    doubtful = readable([run for run in runs if run.id not in over], may_be_live, contact)
    if doubtful != runs[-1:]:  # otherwise the latest is chosen, whatever its nodes say
        for run in doubtful:
            contact.refresh(run)
    live = [run for run in doubtful if status(run).live]
    if len(live) > 1:
        raise InputError(f"several runs are live: {', '.join(map(_label, live))}", "Name the one that you mean.")
    if live:
        return live[0]
    with_processes = [run for run in doubtful if has_processes(run)]
    return (with_processes or runs)[-1]


def _ask_nodes(cluster: Cluster, contact: Contact) -> list[Run]:
    """Record the runs that the cluster's nodes know. Returns those and the inventory's other runs, oldest first."""
    recorded = {run.id: run for run in all_runs()}
    comparison = old_runs.compare(settled.among(list(recorded.values())), cluster.nodes, contact)
    unchanged = comparison.on_nodes - comparison.changed
    with contact.reporter.phase("Asking the nodes for their runs"):
        leave_out = tuple(unchanged)
        answers = contact.ask_all(cluster.nodes, lambda each: each.ask(ListRuns(each.name, leave_out=leave_out)))
    on_nodes = adoption.split_by_run(answers)

    def record_if_of_cluster(run: Run) -> bool:
        if run.id not in on_nodes:
            return run.id in unchanged or run.source == cluster.source
        if damage := run.overlook_damage():
            contact.reporter.warn(damage[0].message, "What the nodes know is used in its place.")
        adoption.record_answers(run, on_nodes[run.id], cluster)
        return True

    every_run = [Run(run_id) if run_id in on_nodes else recorded[run_id] for run_id in sorted({*on_nodes, *recorded})]
    with contact.going_through(every_run, "Reading the runs") as each_run:
        runs = readable(each_run, record_if_of_cluster, contact)
    if not runs and not answers.results:
        raise NotReady("no node can be reached, and no run on them is recorded here", problems=answers.errors.values())
    for run in runs:
        run.use_logins_of(cluster)
    readable([run for run in runs if run.id in on_nodes], lambda run: ask_further_roles(run, contact), contact)
    return sorted(runs, key=lambda run: run.created)


def ask_further_roles(run: Run, contact: Contact) -> None:
    """Ask again where a machine has several roles, since it has answered only under its own name."""
    if any(node.name != machine_of(node.name) for node in run.cluster.nodes):
        contact.ask_again(run)
