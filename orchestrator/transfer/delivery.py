"""Brings a folder on many nodes up to date with a source: only what differs, and once for each file system."""

import os
import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from orchestrator.errors import NodeError
from orchestrator.events import Reporter
from orchestrator.node.files import trees
from orchestrator.node.protocol.files import ClaimFolder, CompareFiles, Differences, Folder, RefreshFolders
from orchestrator.remote.conversation import Conversation
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import Session
from orchestrator.transfer.receipts import Location, Originals, Receipts
from orchestrator.transfer.relay import AT_ONCE, Addresses, Relay, Share, Source


@dataclass(frozen=True)
class Written:
    """What one node received."""

    paths: tuple[str, ...] = ()  # files and links
    nbytes: int = 0
    kept: tuple[str, ...] = ()  # folders of the node's that are links in the source


def deliver(
    fleet: Fleet,
    source: Source,
    folders: Mapping[str, Folder],
    addresses: Addresses,
    reporter: Reporter,
    aside: str = "",
    originals: Originals | None = None,
) -> Outcomes[Written]:
    """Copy what each node's folder lacks of the source. A node whose folder another one wrote gets an empty result.

    Nothing is written anywhere until every node has compared its files without refusing. With `aside`, a path below
    the folder, each node keeps the files there that are replaced. With `originals`, contents decide what is lacking.
    Without, sizes and times do, which is enough only in orch's own folders, where a name stands for one content.
    """
    compared = _compare_once_per_folder(fleet, source, folders)
    receipts = _receipts(fleet, compared.results, folders, originals) if originals else {}
    if receipts and not compared.errors:
        compared = _compare_contents(fleet, source, compared.results, receipts)
    if compared.errors:
        return Outcomes({}, compared.errors)

    shares = {
        name: Share(folders[name], lacking=differences.send, adjust=differences.adjust, aside=aside)
        for name, differences in compared.results.items()
    }
    sent = Relay(fleet.only(shares), source, shares, reporter).run(addresses)
    if receipts:
        _keep_receipts(fleet.only(sent.results), source, compared.results, receipts)

    results = {name: Written() for name in fleet.sessions if name not in sent.errors}
    for name, differences in compared.results.items():
        if name not in sent.errors:
            arrived = [source.entries[index] for index in differences.send]
            results[name] = Written(
                paths=tuple(entry.path for entry in arrived if entry.kind != trees.FOLDER),
                nbytes=sent.results.get(name, 0),
                kept=tuple(source.entries[index].path for index in differences.kept),
            )
    sharers = fleet.only(name for name in fleet.sessions if name not in shares)
    refresh(sharers, folders, results.values())
    return Outcomes(results, sent.errors)


def refresh(sharers: Fleet, folders: Mapping[str, Folder], written: Iterable[Written]) -> None:
    """Make nodes see what other nodes have written in the folders that they share."""
    if not sharers.sessions:
        return
    changed = sorted({os.path.dirname(path) for result in written for path in result.paths})
    if changed:
        sharers.each(lambda session: session.ask(RefreshFolders(folders[session.name], changed)))


def _compare_once_per_folder(fleet: Fleet, source: Source, folders: Mapping[str, Folder]) -> Outcomes[Differences]:
    """Pick one writer among the nodes that share a folder, and ask each writer what differs from the source."""
    token = os.urandom(8).hex()
    turns = threading.Semaphore(AT_ONCE)
    claims: dict[str, Conversation[None, bool]] = {}

    def claim(session: Session) -> bool:
        claims[session.name] = markers.enter_context(Conversation(session, ClaimFolder(folders[session.name], token)))
        event = claims[session.name].next()
        return bool(event and event[0])

    def compare(session: Session) -> Differences:
        try:
            with turns:
                return session.ask(CompareFiles(folders[session.name], source.entries))
        finally:
            with suppress(NodeError):
                claims[session.name].call.result()  # the marker is gone before anything starts there

    with ExitStack() as markers:
        claimed = fleet.each(claim)
    writers = fleet.only(name for name, is_first in claimed.results.items() if is_first)
    compared = writers.each(compare)
    return Outcomes(compared.results, claimed.errors | compared.errors)


def _receipts(
    fleet: Fleet, writers: Collection[str], folders: Mapping[str, Folder], originals: Originals
) -> dict[str, Receipts]:
    """Return each writer's receipts. A folder that all nodes share belongs to them all, as any may write it next."""
    receipts = {}
    for name in writers:
        owner = name if len(writers) > 1 else " ".join(sorted(fleet.sessions))
        receipts[name] = Receipts(originals, Location(fleet[name], folders[name]), owner)
    return receipts


def _compare_contents(
    fleet: Fleet, source: Source, by_looks: Mapping[str, Differences], receipts: Mapping[str, Receipts]
) -> Outcomes[Differences]:
    """Add to each writer's differences the files that have the source's size and time, but another content."""
    turns = threading.Semaphore(AT_ONCE)
    files = {entry.path: index for index, entry in enumerate(source.entries) if entry.kind == trees.FILE}

    def compare(session: Session) -> Differences:
        differences = by_looks[session.name]
        with turns:
            lacking = set(differences.send)
            alike = [path for path, index in files.items() if index not in lacking]
            stale = {files[path] for path in receipts[session.name].stale(alike)}
            adjust = [index for index in differences.adjust if index not in stale]
            return Differences(send=sorted(lacking | stale), adjust=adjust, kept=differences.kept)

    return fleet.only(by_looks).each(compare)


def _keep_receipts(
    writers: Fleet, source: Source, done: Mapping[str, Differences], receipts: Mapping[str, Receipts]
) -> None:
    turns = threading.Semaphore(AT_ONCE)

    def keep(session: Session) -> None:
        differences = done[session.name]
        with turns:
            touched = [source.entries[index] for index in (*differences.send, *differences.adjust)]
            receipts[session.name].note_written([entry.path for entry in touched if entry.kind == trees.FILE])

    writers.each(keep)
