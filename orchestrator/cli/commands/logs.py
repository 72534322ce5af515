"""`orch logs` shows, follows or collects a run's output."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import files
from orchestrator.cli import options, times
from orchestrator.cli.views.console import reporter
from orchestrator.cli.views.stream import OutputStream, show_as_json
from orchestrator.errors import InputError
from orchestrator.run.contact import lookup
from orchestrator.run.contact.visit import Contact
from orchestrator.run.observe import ranks
from orchestrator.run.observe.collect import collect
from orchestrator.run.observe.logs import LogReader, Selection, node_names, pattern_of
from orchestrator.run.records.runs import Run, all_runs


def command(
    run: options.RunArgument = None,
    inventory: options.InventoryOption = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep following. Ctrl-C only leaves.")] = False,
    node: options.Nodes = None,
    role: Annotated[str | None, typer.Option(metavar="NAME", help="Only this role's lines.")] = None,
    rank: Annotated[int | None, typer.Option(metavar="N", min=0, help="Only this rank's lines.")] = None,
    grep: Annotated[str | None, typer.Option(metavar="RE", help="Only lines that match.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="From 10m ago, 14:30, or a full time.")] = None,
    tail: Annotated[int | None, typer.Option("--tail", "-n", metavar="N", min=0, help="Only the last N lines.")] = None,
    attempt: options.Attempt = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", "-t", help="Show each line's time.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save raw logs, a merged log and the plan.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    accept_new: options.AcceptNew = False,
    ask_pass: options.AskPass = False,
) -> None:
    """Show all nodes' output merged in time order, or collect it.

    \b
    Examples:
      orch logs -f
      orch logs --node gpu03 --grep 'loss|Error' --tail 50
      orch logs 3fa9 --out logs/
    """
    if follow and out:
        raise InputError("--follow and --out do not go together", "Collect when the run has ended, or without -f.")
    pattern = pattern_of(grep)
    start = None if since is None else times.moment(since, "--since")
    nodes = ",".join(node or ())
    access = cache(lambda: options.access(accept_new, ask_pass))  # a password is asked for once, and only if needed
    with Contact(access, reporter) as contact:
        found = _find(run, inventory, contact)
        contact.find_restarts(found)
        names = node_names(found, nodes, role=role, following=follow)
        number = lookup.attempt(found, attempt).number if attempt else None
        selection = Selection(names, attempt=number, since=start, grep=pattern, tail=tail, rank=rank)
        if not follow:
            options.warn_of_missing_logs(contact.pull_logs(found, names))
        if rank is not None:
            ranks.check(found.latest, rank)
    if out:
        with files.chosen_by("--out"):
            collect(found, out, selection)
        reporter.note(f"Saved the logs and the plan of run {found.id} in {out}")
        return
    with OutputStream(names, timestamps=timestamps) as stream, suppress(BrokenPipeError):  # as into `head`
        show = show_as_json if as_json else stream.show
        if follow:
            from orchestrator import api  # it imports all of launching, which plain `logs` does not need

            following = api.follow(
                found.id,
                inventory=inventory,
                nodes=nodes,
                role=role,
                rank=rank,
                attempt=attempt,
                since=start,
                grep=pattern,
                tail=tail,
                on_output=show,
                access=access,
                reporter=reporter,
            )
            list(following)  # with `on_output` it yields nothing, but it runs only when it is iterated
        elif as_json:
            for block in LogReader(found, selection).read():
                show_as_json(block)
        else:
            stream.show_stored(LogReader(found, selection).read())


def _find(reference: str | None, inventory: str | None, contact: Contact) -> Run:
    """Find the run. Where a node was named in its place, the error says how to choose a node."""
    try:
        return lookup.find(reference, inventory, contact)
    except lookup.NoSuchRun as error:
        if lookup.readable(all_runs(), lambda run: reference in node_names(run), contact):
            error.fix = f"It is a node. For its lines: `orch logs --node {reference}`"
        raise
