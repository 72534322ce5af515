"""TCP links between the supervisors of an attempt. A message is a line of JSON, signed with the attempt's secret.

Whoever has not signed a message is told nothing, is dropped soon, and cannot crowd out those who have.
"""

from __future__ import annotations

import select
import socket
import time
from hashlib import blake2s
from hmac import compare_digest as same_digest
from json import loads
from typing import Callable

from .. import sockets
from ..convert import dumps, from_json
from ..protocol.runs import Beat, Roll, Spec
from .loop import Loop

_MAX_LINE = 1 << 16
_MAX_STRANGERS = 32
STALE_AFTER = 5.0


class Link:
    def __init__(self, connection: socket.socket, rank: int | None) -> None:
        self.connection = connection
        self.rank = rank  # None until it has signed something
        self.heard = time.monotonic()
        self.unread = b""
        self.waiting = None if rank is None else b""  # until it is connected


class Links:
    def __init__(self, loop: Loop, spec: Spec) -> None:
        self.peers: tuple[tuple[str, int], ...] = ()
        self._by_rank: dict[int, Link] = {}
        self._loop = loop
        self._rank = spec.rank
        self._key = bytes.fromhex(spec.key)
        self.on_message: Callable[[int, Beat | Roll], object] = lambda rank, message: None
        self._links: list[Link] = []
        self._serial = 0
        self._serials: dict[int, int] = {}
        self.port = 0
        if spec.nodes[1:]:
            self._listener = sockets.listen(spec.address, spec.port)
            self.port = self._listener.getsockname()[1]
            loop.watch(self._listener.fileno(), self._accept)

    @property
    def addresses(self) -> list[str]:
        return [address for address, _ in self.peers]

    def send(self, rank: int, beat: Beat | Roll) -> None:
        """Only a lower rank dials. A link that is not up yet keeps the latest beat."""
        self._serial += 1
        body = dumps([self._rank, self._serial, beat])
        line = self._digest(body) + b" " + body + b"\n"
        link = self._by_rank.get(rank) or (self._dial(rank) if self._rank < rank < len(self.peers) else None)
        if link and link.waiting is None:
            self._write(link, line)
        elif link:
            link.waiting = line

    def _dial(self, rank: int) -> Link | None:
        address, port = self.peers[rank]
        try:
            link = self._by_rank[rank] = self._add(socket.socket(sockets.family(address)), rank)
        except OSError:
            return None

        def connected() -> None:
            line, link.waiting = link.waiting or b"", None
            self._loop.watch(link.connection.fileno(), lambda: self._read(link))
            self._write(link, line)

        self._loop.watch(link.connection.fileno(), connected, select.POLLOUT)
        try:
            link.connection.connect_ex((address.encode(), port))  # as bytes, or Python loads the IDNA codec
        except OSError:
            self._drop(link)
        return link

    def drop_stale(self) -> None:
        """After a network fault a new connection works at once, while an old one waits out TCP's back-off."""
        for link in [link for link in self._links if time.monotonic() - link.heard > STALE_AFTER]:
            self._drop(link)

    def _digest(self, body: bytes) -> bytes:
        return blake2s(body, key=self._key).hexdigest().encode()

    def _add(self, connection: socket.socket, rank: int | None) -> Link:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._links.append(Link(connection, rank))
        return self._links[-1]

    def _accept(self) -> None:
        try:
            link = self._add(self._listener.accept()[0], None)
        except OSError:
            return
        self._loop.watch(link.connection.fileno(), lambda: self._read(link))
        for stranger in [link for link in self._links if link.rank is None][:-_MAX_STRANGERS]:
            self._drop(stranger)

    def _read(self, link: Link) -> None:
        try:
            data = link.connection.recv(_MAX_LINE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, link.unread = (link.unread + data).split(b"\n")
        if not all(self._hear(link, line) for line in lines) or not data or len(link.unread) > _MAX_LINE:
            self._drop(link)

    def _hear(self, link: Link, line: bytes) -> bool:
        digest, _, body = line.partition(b" ")
        if not same_digest(digest, self._digest(body)):
            return False
        rank, serial, message = loads(body)
        if rank != self._rank and serial > self._serials.get(rank, 0):  # otherwise a replay
            self._serials[rank] = serial
            link.rank, link.heard = rank, time.monotonic()
            self._by_rank[rank] = link
            self.on_message(rank, from_json(Roll, message) if "standing" in message else from_json(Beat, message))
        return True

    def _write(self, link: Link, line: bytes) -> None:
        try:
            whole = link.connection.send(line) == len(line)
        except OSError:
            whole = False
        if not whole:
            self._drop(link)

    def _drop(self, link: Link) -> None:
        if link in self._links:
            self._links.remove(link)
            if link.rank is not None and self._by_rank.get(link.rank) is link:
                del self._by_rank[link.rank]
            self._loop.forget(link.connection.fileno())
            link.connection.close()
