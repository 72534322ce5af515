"""Brings files back from the nodes, into a folder each or one for all. Nothing that a node sends is trusted."""

import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import NodeError, OrchError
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
from orchestrator.transfer import merge
from orchestrator.transfer.direct import read_from
from orchestrator.transfer.merge import Listing
from orchestrator.transfer.provenance import Provenance
from orchestrator.transfer.receipts import Location, Originals, Receipts
from orchestrator.transfer.relay import AT_ONCE


@dataclass(frozen=True)
class Fetched:
    """What was fetched from one node."""

    folder: Path
    files: int  # and links, whether they had to be copied or not
    copied: int
    nbytes: int  # copied
    skipped_links: tuple[str, ...]  # they lead out of the folder
    unreadable: tuple[str, ...]
    kept: tuple[str, ...]  # files that were here, and had other contents or came from another run
    aside: str  # where they are now, below `folder`


class CopyProgress:
    """Adds up all nodes' bytes into one line of progress."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._done = 0
        self._total = 0
        self._lock = threading.Lock()

    def add(self, *, done: int = 0, total: int = 0) -> None:
        with self._lock:
            self._done += done
            self._total += total
            self._reporter.progress(f"{size(self._done)} of {size(self._total)}")


def fetch(
    fleet: Fleet,
    path: str,
    out: Path,
    reporter: Reporter = QUIET,
    container: Container | None = None,
    run: str | None = None,
) -> Outcomes[Fetched | None]:
    """Copy `path`, which starts at each node's workdir, into `out/NODE/`. A node that lacks it gives None."""
    progress = CopyProgress(reporter)
    turns = threading.Semaphore(AT_ONCE)
    aside_folder = new_folder(os.urandom(4).hex())

    def one(session: Session) -> Fetched | None:
        with turns, _as_node_error(session):
            listing = _list(session, path, container)
            if listing is None:
                return None
            folder = out / trees.split(session.name.replace("/", "_"))[0]
            (folder / trees.NOT_CODE).mkdir(parents=True, exist_ok=True)
            aside = Aside(str(folder), aside_folder)
            _make_way(folder, listing.arriving(), asked=path, run=run, aside=aside)
            return _receive(session, listing, folder, aside, progress)

    with reporter.phase("Fetching"):
        return fleet.each(one)


def fetch_merged(
    fleet: Fleet,
    path: str,
    out: Path,
    reporter: Reporter = QUIET,
    container: Container | None = None,
    run: str | None = None,
) -> Outcomes[Fetched | None]:
    """Puts all nodes' files into `out` itself. A file that several nodes have comes from the first, and counts there.

    Raises OrchError, with nothing written, if nodes have different contents under one name.
    """
    progress = CopyProgress(reporter)
    turns = threading.Semaphore(AT_ONCE)
    aside_folder = new_folder(os.urandom(4).hex())

    def list_one(session: Session) -> Listing | None:
        with _as_node_error(session):
            return _list(session, path, container)

    with reporter.phase("Comparing the nodes' files"):
        listed = fleet.each(list_one)
        shares = merge.share_out(fleet, {name: listing for name, listing in listed.results.items() if listing})
    other_runs = Aside(str(out), aside_folder)
    if shares.results:
        _prepare_merged_folder(out, list(shares.results.values()), asked=path, run=run, aside=other_runs)

    def receive_one(session: Session) -> Fetched:
        with turns, _as_node_error(session):
            return _receive(session, shares.results[session.name], out, Aside(str(out), aside_folder), progress)

    with reporter.phase("Fetching"):
        received = fleet.only(shares.results).each(receive_one)
    if received.results:
        name, first = next(iter(received.results.items()))
        received.results[name] = replace(first, kept=tuple(sorted({*first.kept, *other_runs.kept})))
    errors = listed.errors | shares.errors | received.errors
    return Outcomes({name: received.results.get(name) for name in listed.results if name not in errors}, errors)


@contextmanager
def _as_node_error(session: Session) -> Iterator[None]:
    """Turns a failed write, or a bad answer, into this node's error."""
    try:
        yield
    except OSError as error:
        raise NodeError(session.name, _cannot_write(error)) from None
    except (Refusal, ValueError, IndexError, OverflowError, zlib.error) as error:
        raise NodeError(session.name, f"what it sent was refused: {error}") from None


def _cannot_write(error: OSError) -> str:
    return f"cannot write {error.filename}: {error.strerror}"


def _list(session: Session, path: str, container: Container | None) -> Listing | None:
    """Asks the node what it has at the path. Returns None if it has no such path."""
    contents = os.path.basename(path) in ("", ".", "..")
    listed = session.ask(ListFiles(session.node.workdir, path, contents, container))
    if listed is None:
        return None
    listing = Listing()
    for place, entry in listed:
        trees.split(entry.path)
        if entry.kind == trees.LINK and not trees.stays_inside(entry):
            listing.skipped_links.append(entry.path)
        else:
            listing.entries.append((place, entry))
    return listing


def _prepare_merged_folder(out: Path, shares: list[Listing], asked: str, run: str | None, aside: Aside) -> None:
    """Makes the folder, and marks what is new so that `sync` does not send it back.

    A folder that exists is never marked: with `--out .` it is the user's project.
    """
    if out.exists():
        folders = {entry.path for share in shares for _, entry in share.entries if entry.kind == trees.FOLDER}
        new_folders = [out / name for name in folders if "/" not in name and not os.path.lexists(out / name)]
    else:
        new_folders = [out]
    arriving = {path for share in shares for path in share.arriving()}
    try:
        for folder in new_folders:
            (folder / trees.NOT_CODE).mkdir(parents=True, exist_ok=True)
        _make_way(out, arriving, asked=asked, run=run, aside=aside)
    except OSError as error:
        raise OrchError(_cannot_write(error), "Name another folder with --out.") from None


def _make_way(folder: Path, arriving: set[str], asked: str, run: str | None, aside: Aside) -> None:
    """Removes the partial files of an interrupted fetch, and moves aside another run's files."""
    drafts.remove_abandoned(str(folder))
    if run:
        Provenance(folder).make_way(run, asked, arriving, aside)


def _receive(session: Session, listing: Listing, folder: Path, aside: Aside, progress: CopyProgress) -> Fetched:
    """Copies into the folder what it lacks of the listing."""
    originals = Originals(session, {entry.path: place for place, entry in listing.entries if entry.kind == trees.FILE})
    receipts = Receipts(originals, Location(None, (str(folder.resolve()),)), owner=session.name)
    wanted = _lacking(listing, folder, receipts)
    places = [place for place, entry in wanted if entry.kind == trees.FILE]
    files = [entry for _, entry in wanted if entry.kind == trees.FILE]
    total = sum(entry.size for entry in files)
    progress.add(total=total)
    nbytes = 0
    failed: list[str] = []
    batches = read_from(session, places, nbytes=total)
    with Writer(str(folder), failed.append, aside=aside) as writer, closing(batches):
        for _, entry in wanted:
            if entry.kind != trees.FILE:
                writer.make(entry)
        for pieces, blob in batches:
            done = writer.write(files, pieces, blob)
            nbytes += done
            progress.add(done=done)
    receipts.note_written(sorted({entry.path for entry in files}.difference(failed)))
    return Fetched(
        folder=folder,
        files=len(listing.arriving()) - len(failed),
        copied=sum(entry.kind != trees.FOLDER for _, entry in wanted) - len(failed),
        nbytes=nbytes,
        skipped_links=tuple(sorted(listing.skipped_links)),
        unreadable=(*listing.unreadable, *failed),
        kept=tuple(sorted(aside.kept)),
        aside=aside.folder,
    )


def _lacking(listing: Listing, folder: Path, receipts: Receipts) -> list[tuple[str, Entry]]:
    """Returns the entries that the folder does not have, or has with another content."""
    alike = {entry.path: entry for _, entry in listing.entries if _looks_alike(folder, entry)}
    stale = receipts.stale([path for path, entry in alike.items() if entry.kind == trees.FILE])
    return [(place, entry) for place, entry in listing.entries if entry.path not in alike or entry.path in stale]


def _looks_alike(folder: Path, entry: Entry) -> bool:
    with suppress(OSError):
        return trees.describe(str(folder / entry.path), entry.path) == entry
    return False
