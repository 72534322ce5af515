"""Names the links that were sent and point to nothing on the nodes."""

from collections.abc import Callable, Iterable

from orchestrator.events import Reporter
from orchestrator.hosts import fold_machines
from orchestrator.node.files import trees
from orchestrator.node.protocol.files import Entry, FindDangling, Folder
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.transfer.wording import some


def warn(
    fleet: Fleet, entries: Iterable[Entry], folder_on: Callable[[Session], Folder], reporter: Reporter, *, fix: str
) -> None:
    """Warn, in one line, of the links among the entries whose targets some node lacks."""
    targets = {entry.path: entry.link for entry in entries if entry.kind == trees.LINK}
    if not targets:
        return
    answers = fleet.each(lambda session: session.ask(FindDangling(folder_on(session), list(targets)))).results
    dangling = sorted(targets.keys() & {path for paths in answers.values() for path in paths})
    if dangling:
        nodes = fold_machines([name for name, paths in answers.items() if paths])
        subject = "a link points" if len(dangling) == 1 else f"{len(dangling)} links point"
        reporter.warn(f"{subject} to nothing on {nodes}: {some([f'{p} -> {targets[p]}' for p in dangling])}", fix)
