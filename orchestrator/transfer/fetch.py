"""Brings files back from the nodes, each node's into a folder of its own. Nothing that a node sends is trusted."""

import os
import threading
import zlib
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import NodeError
from orchestrator.events import QUIET, Reporter
from orchestrator.node.files import drafts, trees
from orchestrator.node.files.aside import Aside, new_folder
from orchestrator.node.files.writer import Writer
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.commands import Container
from orchestrator.node.protocol.files import Entry, ListFiles
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import Session
from orchestrator.text import size
from orchestrator.transfer.distribution import AT_ONCE, read_from
from orchestrator.transfer.fetched import Provenance


@dataclass(frozen=True)
class Fetched:
    folder: Path
    files: int  # and links, whether they had to be copied or not
    copied: int
    nbytes: int  # copied
    skipped_links: tuple[str, ...]  # they lead out of the folder
    unreadable: tuple[str, ...]
    kept: tuple[str, ...]  # files that were here, and had other contents or came from another run
    aside: str  # where they are now, below `folder`


class CopyProgress:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._done = self._total = 0
        self._lock = threading.Lock()

    def add(self, *, done: int = 0, total: int = 0) -> None:
        with self._lock:
            self._done, self._total = self._done + done, self._total + total
            self._reporter.progress(f"{size(self._done)} of {size(self._total)}")


def fetch(
    fleet: Fleet,
    path: str,
    out: Path,
    reporter: Reporter = QUIET,
    container: Container | None = None,
    run: str | None = None,
) -> Outcomes[Fetched | None]:
    """`path` starts at each node's workdir, and lands in `out/NODE/`. None is for a node that has no such path."""
    progress, turns = CopyProgress(reporter), threading.Semaphore(AT_ONCE)

    aside_folder = new_folder(os.urandom(4).hex())

    def one(session: Session) -> Fetched | None:
        try:
            with turns:
                return _fetch(session, path, out, progress, container, run, aside_folder)
        except OSError as error:
            raise NodeError(session.name, f"cannot write {error.filename}: {error.strerror}") from None
        except (Refusal, ValueError, IndexError, OverflowError, zlib.error) as error:
            raise NodeError(session.name, f"what it sent was refused: {error}") from None

    with reporter.phase("Fetching"):
        return fleet.each(one)


def _fetch(
    session: Session,
    path: str,
    out: Path,
    progress: CopyProgress,
    container: Container | None,
    run: str | None,
    aside_folder: str,
) -> Fetched | None:
    contents = os.path.basename(path) in ("", ".", "..")
    listed = session.ask(ListFiles(session.node.workdir, path, contents, container))
    if listed is None:
        return None
    for _, entry in listed:
        trees.split(entry.path)
    folder = out / trees.split(session.name.replace("/", "_"))[0]
    (folder / trees.NOT_CODE).mkdir(parents=True, exist_ok=True)
    drafts.remove_abandoned(str(folder))
    skipped = {entry.path for _, entry in listed if entry.kind == trees.LINK and not trees.stays_inside(entry)}
    aside = Aside(str(folder), aside_folder)
    if run:
        arriving = {entry.path for _, entry in listed if entry.kind != trees.FOLDER} - skipped
        Provenance(folder).make_way(run, path, arriving, aside)
    wanted = [(place, entry) for place, entry in listed if entry.path not in skipped and not _have(folder, entry)]
    places = [place for place, entry in wanted if entry.kind == trees.FILE]
    files = [entry for _, entry in wanted if entry.kind == trees.FILE]
    progress.add(total=sum(entry.size for entry in files))
    nbytes = 0
    unreadable: list[str] = []
    with Writer(str(folder), unreadable.append, aside=aside) as writer, closing(read_from(session, places)) as batches:
        for _, entry in wanted:
            if entry.kind != trees.FILE:
                writer.make(entry)
        for pieces, blob in batches:
            done = writer.write(files, pieces, blob)
            nbytes += done
            progress.add(done=done)
    failed = len(unreadable)
    total = sum(entry.kind != trees.FOLDER for _, entry in listed) - len(skipped) - failed
    copied = sum(entry.kind != trees.FOLDER for _, entry in wanted) - failed
    return Fetched(
        folder,
        total,
        copied,
        nbytes,
        tuple(sorted(skipped)),
        tuple(unreadable),
        tuple(sorted(aside.kept)),
        aside.folder,
    )


def _have(folder: Path, entry: Entry) -> bool:
    with suppress(OSError):
        return trees.describe(str(folder / entry.path), entry.path) == entry
    return False
