"""What `up` and `restart` share: staying with a run, or leaving it, and saying how it stands."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import typer

from orchestrator.cli import console, summary
from orchestrator.cli.stream import Stream
from orchestrator.run.start import Caller, Interrupted
from orchestrator.run.status import status

if TYPE_CHECKING:
    from orchestrator.remote.access import Access
    from orchestrator.run.records import Run


def attend(
    start: Callable[[Caller], Run], names: Iterable[str], access: Access, *, detach: bool, as_json: bool
) -> None:
    leave, interrupted = threading.Event(), False
    if detach:
        leave.set()
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, keep following
        signal.signal(signal.SIGHUP, lambda *_: leave.set())
    with Stream(names, 2 if as_json else 1) as stream:
        try:
            run = start(Caller(access, console.reporter, None if detach else stream.show, leave))
        except Interrupted as interruption:
            run, interrupted = interruption.run, True
    now = status(run)
    if as_json:
        console.show_json(now.to_json())
    started = any("started" in state for state in run.latest.states().values())
    if not interrupted and (now.live or (detach and started)):
        if detach and not as_json:
            print(run.id)
        console.reporter.note(
            f"It goes on by itself: `orch logs -f {run.id}` follows it, `orch down {run.id}` stops it."
        )
        return
    verdict = None
    if now.state == "failed":
        from orchestrator.run import explain

        verdict = explain.verdict(run.latest)
    summary.show_ending(now, verdict)
    raise typer.Exit(130 if interrupted else 0 if now.state == "succeeded" else 1)
