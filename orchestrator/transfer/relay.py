"""Moves the bytes of one delivery: node to node along a `Route`, and from the controller where that must be."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

from orchestrator.errors import NodeError
from orchestrator.events import Reporter
from orchestrator.node.files import batches, trees
from orchestrator.node.files.batches import Batches
from orchestrator.node.protocol.credentials import Credentials
from orchestrator.node.protocol.files import Entry, Folder
from orchestrator.node.protocol.transfers import Ending, OpenTransfer, Progress, Receive, Wants
from orchestrator.node.threads import in_background
from orchestrator.remote.conversation import Conversation
from orchestrator.remote.fleet import Fleet, Outcomes, in_parallel
from orchestrator.remote.session import Session
from orchestrator.text import size
from orchestrator.transfer import direct
from orchestrator.transfer.route import REVIEW_EVERY, Route

Addresses = Callable[[], Mapping[str, str]]  # of the nodes, on a network that joins them; asked only if it is needed
_Receiving = Conversation[Ending, Progress]
AT_ONCE = 24  # nodes that the controller sends to, or reads from, at one time; this bounds memory
_BYTES_IN_FLIGHT = 3 << 20
_BATCHES_IN_FLIGHT = 24
_WORTH_LINKS = 1 << 20  # bytes that the controller would otherwise send a second time
_HOLDERS = 2  # of the nodes that have every file already, so many head the chain
_CLOSE_TIMEOUT = 5.0
_ORIGIN = "/origin"  # stands for the node that the files come from, which may also receive; no node has this name


@dataclass(frozen=True)
class Source:
    """The files that are to be sent, and the machine that has them."""

    entries: list[Entry]  # parents first
    places: Sequence[str]  # where each entry is
    node: Session | None = None  # that has them; None is this machine
    known: Mapping[str, str] = field(default_factory=dict)  # digests, by path

    def read(self, places: list[str], starts: list[int], nbytes: int) -> Batches:
        """Stream these files, each from its offset in `starts`. They hold about `nbytes`."""
        return direct.read_from(self.node, places, starts, nbytes) if self.node else batches.read(places, starts)


@dataclass(frozen=True)
class Share:
    """What one node is to get."""

    folder: Folder
    lacking: Sequence[int]  # indexes of the entries; it has the others
    adjust: Sequence[int] = ()
    aside: str = ""  # where, below `folder`, to keep the files that are replaced


class Relay:
    """Gets each node its share of the source. One thread for each node watches over its supply."""

    def __init__(self, fleet: Fleet, source: Source, shares: Mapping[str, Share], reporter: Reporter) -> None:
        self._source = source
        self._shares = shares
        self._reporter = reporter
        self._sessions = dict(fleet.sessions)
        self._token = os.urandom(8).hex()

        entries = source.entries
        lacking = sorted({index for share in shares.values() for index in share.lacking})
        self._files = {entries[index].path: index for index in lacking if entries[index].kind == trees.FILE}
        self._receivers = [name for name, share in shares.items() if share.lacking or share.adjust]
        self._needs = {name: sum(entries[index].size for index in shares[name].lacking) for name in self._receivers}
        self._listeners: dict[str, tuple[str, int]] = {}  # the address and port at which a node serves its peers
        self._turns = threading.Semaphore(AT_ONCE)
        self._began = time.monotonic()

        self._lock = threading.Lock()  # guards the three below
        self._route = Route(holders=(), needs={})
        self._received = dict.fromkeys(self._receivers, 0)
        self._reviewed = self._began

    def run(self, addresses: Addresses) -> Outcomes[int]:
        """Send the files, and return how many bytes each node has received."""
        holders = [name for name in self._shares if name not in self._needs][:_HOLDERS]
        known = dict(addresses()) if self._are_links_worthwhile(holders) else {}
        origin = self._source.node
        if known and origin:
            self._sessions[_ORIGIN] = origin
            known[_ORIGIN] = known.get(origin.name, "")
        suppliers = [name for name in (*holders, _ORIGIN) if known.get(name)]

        transfers: list[Conversation[None, int]] = []
        try:
            opened = self._open([*suppliers, *self._receivers], known, transfers)
            self._route = Route(suppliers, self._needs)
            for name in {*suppliers, *self._receivers} - self._listeners.keys():
                self._route.drop(name)
            ready = Fleet(self._sessions[name] for name in self._receivers if name in opened.results)
            outcomes = ready.each(self._supply)
        finally:
            _close(transfers)
        outcomes.errors |= {name: opened.errors[name] for name in self._receivers if name in opened.errors}
        return outcomes

    def _are_links_worthwhile(self, holders: list[str]) -> bool:
        """True if links between the nodes would spare the controller enough bytes."""
        spared = sum(self._needs.values())
        if not holders and not self._source.node:
            spared -= max(self._needs.values(), default=0)  # the controller must send the files once anyway
        return spared > _WORTH_LINKS

    def _open(
        self, names: list[str], addresses: Mapping[str, str], transfers: list[Conversation[None, int]]
    ) -> Outcomes[None]:
        """Open the transfer on these nodes, and add each to `transfers` for the caller to close."""
        keys = None
        if addresses:
            from orchestrator.transfer import credentials

            keys = credentials.new()

        def open_one(name: str) -> None:
            address = addresses.get(name, "")
            transfer = Conversation(self._sessions[name], self._request(name, address, keys if address else None))
            transfers.append(transfer)
            event = transfer.next()
            if event and event[0]:  # a port of 0 means that it cannot listen
                self._listeners[name] = address, event[0]

        return in_parallel({name: partial(open_one, name) for name in names})

    def _request(self, name: str, address: str, keys: Credentials | None) -> OpenTransfer:
        """Return what tells a node which files it gets, and which it offers to its peers."""
        source = self._source
        share = self._shares.get(name, Share(folder=(), lacking=()))
        lacking = [source.entries[index] for index in share.lacking]
        arriving = {entry.path for entry in lacking}
        offered = {}
        if keys:
            for path, index in self._files.items():
                if path not in arriving:
                    offered[path] = source.places[index] if name == _ORIGIN else ""
        return OpenTransfer(
            token=self._token + name if name == _ORIGIN else self._token,
            folder=share.folder,
            lacking=lacking,
            adjust=[source.entries[index] for index in share.adjust],
            digests={path: source.known[path] for path in arriving if path in source.known},
            offered=offered,
            address=address,
            credentials=keys,
            aside=share.aside,
        )

    def _supply(self, session: Session) -> int:
        """See that one node gets its files, and return their bytes. A node that fails leaves the chain."""
        name = session.name
        try:
            if any(self._source.entries[index].kind == trees.FILE for index in self._shares[name].lacking):
                self._try_suppliers(session)
        except NodeError:
            with self._lock:
                self._route.drop(name)
                self._received.pop(name)
            raise
        self._note_progress(name, self._needs[name])
        return self._needs[name]

    def _try_suppliers(self, session: Session) -> None:
        """Follow the route until the node has all. A supplier that sends a damaged file gets one more try."""
        name = session.name
        sent_damaged: set[str | None] = set()
        while True:
            supplier = self._supplier(name)
            ending = self._pull(session, supplier) if supplier else self._feed(session)
            if ending is Ending.WHOLE:
                return
            if ending is None:
                continue
            if ending is Ending.DAMAGED and supplier not in sent_damaged:
                sent_damaged.add(supplier)
            elif supplier:
                with self._lock:
                    self._route.fail(name, supplier)
            else:
                raise NodeError(name, "a file arrived damaged, or changed while it was sent", "Try again.")

    def _supplier(self, name: str) -> str | None:
        """Return the peer that the node is to read from now, or None for the controller."""
        with self._lock:
            return self._route.supplier(name) if name in self._listeners else None

    def _pull(self, session: Session, supplier: str) -> Ending | None:
        """Have the node read from a peer, and return how that ended; None if the route has changed."""
        with Conversation(session, Receive(self._token, *self._listeners[supplier])) as receiving:
            return self._watch(session.name, receiving, supplier)

    def _watch(self, name: str, receiving: _Receiving, supplier: str | None) -> Ending | None:
        """Follow a node's progress, and return how it ended; None as soon as the node has another supplier."""
        for progress, _ in receiving:
            self._note_progress(name, progress.received)
            if self._supplier(name) != supplier:
                return None
        return receiving.call.result()

    def _feed(self, session: Session) -> Ending | None:
        """Send the node its files through the controller. Returns how that ended; None if another way takes over."""
        if session is self._source.node:  # on one connection, its batches would hold up its receipts for ever
            places = {path: self._source.places[index] for path, index in self._files.items()}
            with Conversation(session, Receive(self._token, places=places)) as copying:
                return self._watch(session.name, copying, supplier=None)
        with self._turns, direct.link_to(session, self._needs[session.name]) as direct_link:
            request = Receive(self._token, link=direct_link.token if direct_link else "")
            with Conversation(session, request, backlog=_BATCHES_IN_FLIGHT + 1) as receiving:
                first = receiving.next()
                sending = self._read(first[0].wants if first else None)
                if not direct_link:
                    return self._feed_over_ssh(session.name, receiving, sending)
                return self._feed_directly(session, receiving, sending, direct_link)

    def _read(self, asked_for: Wants | None) -> Batches:
        """Stream from the source what a node has asked for."""
        wants = [(self._files[path], start) for path, start in asked_for or () if path in self._files]
        return self._source.read(
            [self._source.places[index] for index, _ in wants],
            [start for _, start in wants],
            sum(self._source.entries[index].size - start for index, start in wants),
        )

    def _feed_over_ssh(self, name: str, receiving: _Receiving, sending: Batches) -> Ending | None:
        in_flight: deque[int] = deque()  # the size of each batch that the node has not yet confirmed
        with closing(sending):
            for pieces, blob in sending:
                receiving.call.send(pieces, blob)
                in_flight.append(len(blob))
                while sum(in_flight) >= _BYTES_IN_FLIGHT or len(in_flight) >= _BATCHES_IN_FLIGHT:
                    receipt = receiving.next()
                    if not receipt:  # the node has stopped early
                        return receiving.call.result()
                    in_flight.popleft()
                    self._note_progress(name, receipt[0].received)
                if self._supplier(name):
                    return None
        receiving.call.send([])
        for progress, _ in receiving:
            self._note_progress(name, progress.received)
        return receiving.call.result()

    def _feed_directly(
        self, session: Session, receiving: _Receiving, sending: Batches, direct_link: direct.DirectLink
    ) -> Ending | None:
        """Send on a direct link. After any failure the node goes on over SSH, which also shows what was at fault."""
        in_background(direct.send, direct_link, sending)
        ending = self._watch(session.name, receiving, supplier=None)
        if ending is Ending.BROKEN:
            direct.give_up(session)
            return None
        return ending

    def _note_progress(self, name: str, received: int) -> None:
        """Tell the route how far a node is, and show the user the node that is furthest behind."""
        with self._lock:
            now = time.monotonic()
            self._received[name] = received
            self._route.hear(name, received)
            if now - self._reviewed >= REVIEW_EVERY:
                self._reviewed = now
                self._route.review()
            slowest = max(self._received, key=lambda node: self._needs[node] - self._received[node])
            done = self._received[slowest]
        text = f"{size(done)} of {size(self._needs[slowest])}"
        if done:
            text += f", {size(int(done / (now - self._began)))}/s"
        if len(self._needs) > 1:
            text += f" on {slowest}"
        self._reporter.progress(text)


def _close(transfers: list[Conversation[None, int]]) -> None:
    """Close the transfers, and wait so that their drafts and markers are gone before anything starts there."""
    for transfer in transfers:
        transfer.close()
    deadline = time.monotonic() + _CLOSE_TIMEOUT
    for transfer in transfers:
        with suppress(NodeError):
            transfer.call.result(timeout=max(0.001, deadline - time.monotonic()))
