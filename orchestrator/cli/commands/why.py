"""`orch why` explains a failure, from a run or from log files."""

import os
import sys
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.views import console
from orchestrator.cli.views.summary import verdict_lines
from orchestrator.errors import InputError
from orchestrator.failures.logfiles import evidence_from_files
from orchestrator.failures.verdict import explain
from orchestrator.hosts import fold
from orchestrator.run.contact import lookup
from orchestrator.run.observe import announcements
from orchestrator.run.observe import explain as explain_run
from orchestrator.run.records.runs import Attempt
from orchestrator.run.records.status import what_keeps_from_restarting
from orchestrator.run.state.attempt_state import RunState, run_state
from orchestrator.text import printable


def command(
    subjects: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN | FILE...", help="A run, or any launcher's logs: a folder, or a file for each node."
        ),
    ] = None,
    inventory: options.InventoryOption = None,
    attempt: options.Attempt = None,
    as_json: options.Json = False,
    accept_new: options.AcceptNew = False,
    ask_pass: options.AskPass = False,
) -> None:
    """Say what failed first, why, and how to fix it.

    \b
    Examples:
      orch why
      orch why 3fa9 --attempt 1
      orch why node0.log node1.log
    """
    words = subjects or []
    note = ""
    if len(words) > 1 or any(_is_path(word, asks_for_run=bool(inventory or attempt)) for word in words):
        if inventory or attempt:
            raise InputError("-i and --attempt are for runs, not for log files")
        evidence = evidence_from_files(words)
        nodes = len(evidence)
        verdict = explain(evidence)
        healthy = "These logs show no failure."
    else:
        with options.contact(accept_new, ask_pass) as contact:
            run = lookup.find(words[0] if words else None, inventory, contact)
            contact.find_restarts(run)
            options.warn_of_missing_logs(contact.pull_logs(run))
        chosen = lookup.attempt(run, attempt)
        nodes = len(chosen.names)
        verdict = explain_run.verdict(chosen)
        note = what_keeps_from_restarting(chosen)
        if not note:
            note = " ".join(announcements.of_stand_ins(run, chosen.number + 1))
        healthy = _without_verdict(chosen)
        if chosen.number > 1 and not attempt:
            healthy += f" `orch why {run.id} --attempt {chosen.number - 1}` explains the one before."
    if as_json:
        unknown = dict.fromkeys(("node", "rank", "cause", "fix", "kind", "everywhere", "blameless", "role"))
        nothing: dict[str, object] = {**unknown, "evidence": [], "victims": []}
        console.show_json({**(verdict.to_json() if verdict else nothing), "note": note})
    else:
        console.show(verdict_lines(verdict, sys.stdout, nodes=nodes) if verdict else [healthy])
        if note:
            console.show([printable(note)])


def _without_verdict(attempt: Attempt) -> str:
    """Say that nothing failed, but only where the attempt's nodes have told so."""
    title = f"attempt {attempt.number} of run {attempt.run.id}"
    reports = attempt.states()
    state = run_state(reports)
    if attempt.number and not reports:
        return f"Nothing is known of {title}: none of its nodes has answered."
    if state is RunState.UNKNOWN:
        silent = [name for name, report in reports.items() if not report.over]
        return printable(f"It is not known how {title} went: {fold(silent)} cannot tell.")
    return f"Nothing failed in {title} ({state.value})."


def _is_path(word: str, *, asks_for_run: bool) -> bool:
    """Whether a word names log files. A bare folder name does so only where it names no run."""
    if "/" in word or os.path.isfile(word) or word.endswith((".log", ".txt")):
        return True
    return os.path.isdir(word) and not asks_for_run and not lookup.is_recorded(word)
