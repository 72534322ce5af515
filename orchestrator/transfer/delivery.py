"""Brings a folder on many nodes up to date with a source: only what differs, and once for each file system."""

import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from orchestrator.errors import NodeError
from orchestrator.events import Reporter
from orchestrator.node.files import trees
from orchestrator.node.protocol.files import ClaimFolder, CompareFiles, Differences, Folder, RefreshFolders
from orchestrator.remote.conversation import Conversation
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import Session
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
) -> Outcomes[Written]:
    """Copy what each node's folder lacks of the source. A node whose folder another one wrote gets an empty result.

    Nothing is written anywhere until every node has compared its files without refusing. With `aside`, a path below
    the folder, each node keeps the files there that are replaced.
    """
    compared = _compare_once_per_folder(fleet, source, folders)
    if compared.errors:
        return Outcomes({}, compared.errors)

    shares = {
        name: Share(folders[name], lacking=differences.send, adjust=differences.adjust, aside=aside)
        for name, differences in compared.results.items()
    }
    sent = Relay(fleet.only(shares), source, shares, reporter).run(addresses)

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
