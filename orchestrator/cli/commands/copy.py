"""`orch copy`: a file or folder to every node."""

import os
import re
from functools import cache, partial
from typing import Annotated, Any

import typer

from orchestrator.cli import options
from orchestrator.cli.views import console
from orchestrator.errors import InputError, NodeError, NotReady
from orchestrator.hosts import fold
from orchestrator.inventory import workdir
from orchestrator.inventory.load import load
from orchestrator.inventory.model import Node
from orchestrator.inventory.select import select
from orchestrator.remote.connector import Connector
from orchestrator.remote.fleet import Fleet
from orchestrator.text import count, printable, size, suggestion
from orchestrator.transfer import held_back
from orchestrator.transfer.copy import Copied, copy, source_of
from orchestrator.transfer.wording import some


def command(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A path on this machine, or NODE:PATH.")],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A path on the nodes; starts at the home.")],
    inventory: options.InventoryOption = None,
    node: options.Nodes = None,
    as_json: options.Json = False,
    accept_new: options.AcceptNew = False,
    ask_pass: options.AskPass = False,
) -> None:
    """Copy a file or folder to every node. The nodes pass it on, so many take about as long as one.

    As in rsync, a last slash on SOURCE means what is inside. What a node has already is not sent again, and an
    interrupted copy continues. A file that is replaced is kept aside. A folder's private keys and .env stay behind.

    \b
    Examples:
      orch copy data/ datasets/mine
      orch copy gpu01:models/qwen models/
      orch copy weights.pt /scratch/ -l gpu03,gpu04
    """
    if not source or not destination:
        raise InputError(f"{'DEST' if source else 'SOURCE'} is empty", "Name a path; `.` is the home of a node.")
    nodes = workdir.filled(load(inventory)).nodes
    if _split(destination, nodes, strict=False)[0]:
        raise InputError("DEST names a node, and it is a path on every chosen node", "Choose nodes with --limit.")
    chosen = select(nodes, ",".join(node) if node else None)
    origin, path = _split(source, nodes, strict=True)
    listed = None if origin else source_of(path, None, console.reporter)
    if not origin:
        held_back.warn_of_login_key(path, nodes, console.reporter)
    with Connector(options.access(accept_new, ask_pass), console.reporter) as connector:
        reached = connector.try_connect([each for each in nodes if each in chosen or each is origin])
        fleet = Fleet(reached.results[each.name] for each in chosen if each.name in reached.results)
        if not fleet or (origin and origin.name in reached.errors):
            words = "the source cannot be reached" if fleet else "no node can be reached"
            raise NotReady(words, problems=reached.errors.values())
        listed = listed or source_of(path, reached.results[origin.name] if origin else None, console.reporter)
        network = cache(partial(_addresses, Fleet(reached.results.values())))
        outcomes = copy(fleet, path, listed, destination, network, console.reporter)
    errors = reached.errors | outcomes.errors
    if as_json:
        rows = [_to_json(each.name, outcomes.results.get(each.name), errors.get(each.name)) for each in chosen]
        console.show_json({"nodes": rows})
    else:
        alike = console.grouped((name, _in_words(copied)) for name, copied in outcomes.results.items())
        console.show(console.table([[printable(fold(names)), words] for words, names in alike.items()]))
    _tell_replaced(outcomes.results)
    if errors:
        what = f"the copy to {count(len(errors), 'node')} failed"
        if not outcomes.results:
            what += "; no node has all of it"
        console.show_error(NotReady(what, problems=errors.values()))
        raise typer.Exit(1)


def _addresses(fleet: Fleet) -> dict[str, str]:
    """Find the network on which the nodes pass files to each other."""
    from orchestrator.hardware import survey  # it loads the whole planner, which a copy to one node does not need

    return survey.addresses(fleet, console.reporter)


def _split(path: str, nodes: tuple[Node, ...], strict: bool) -> tuple[Node | None, str]:
    for node in nodes:
        if path.startswith(f"{node.name}:"):
            return node, path[len(node.name) + 1 :] or "."
    if strict and (named := re.match(r"([^/:]+):", path)) and not os.path.lexists(path):
        advice = suggestion(named[1], (node.name for node in nodes))
        raise InputError(f'there is no node "{named[1]}" in the inventory', advice or "`orch inventory` lists them.")
    return None, path


def _tell_replaced(results: dict[str, Copied]) -> None:
    replacing = {name: copied for name, copied in results.items() if copied.replaced}
    if replacing:
        paths = sorted({path for copied in replacing.values() for path in copied.replaced})
        folder = next(iter(replacing.values())).aside
        console.reporter.note(
            f"Replaced {some(paths)} on {fold(list(replacing))}; the old contents are kept in {folder}"
        )


def _in_words(copied: Copied) -> str:
    written = copied.written
    return f"{count(len(written.paths), 'file')} copied ({size(written.nbytes)})" if written.paths else "up to date"


def _to_json(name: str, copied: Copied | None, error: NodeError | None) -> dict[str, Any]:
    state = "copied" if copied else "skipped"
    return {
        "name": name,
        "state": "error" if error else state,
        "copied": len(copied.written.paths) if copied else 0,
        "bytes": copied.written.nbytes if copied else 0,
        "kept": copied.replaced if copied else [],
        "kept_in": copied.aside if copied and copied.replaced else None,
        "error": error and error.message,
    }
