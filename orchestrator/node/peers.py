"""Links on which machines hand each other files: one request a link, answered by a series of events.

A **link** is one or more TLS streams. Its frames take the streams in turn, and each stream has a thread at both ends.
So a large copy is encrypted on several cores and is not held to the rate of one connection, and still arrives in order.
"""

from __future__ import annotations

import itertools
import os
import socket
import threading
from collections import deque
from contextlib import ExitStack, closing, suppress
from typing import Any, Callable, Dict, Generator, Iterable, Iterator, Sequence, Tuple

from . import sockets, tls
from .protocol import Refusal
from .protocol.credentials import Credentials
from .threads import Worker, in_background

Events = Iterable[Tuple[Any, bytes]]
Answer = Callable[[Any], Events]
Frame = Tuple[Dict[str, Any], bytes]
SILENCE = 8.0  # an answer that takes longer sends something meanwhile
_DIAL_SECONDS = 2.5
_READER_PATIENCE = 300.0  # seconds for which a peer may take no bytes
_MOST_STRANGERS = 1024  # connections that have not yet finished their handshake
_BACKGROUND = 0x20  # the traffic class CS1, which yields to all others
_MOST_STREAMS = 4  # more would only wait for the one core that hashes
_BYTES_FOR_A_STREAM = 256 << 20  # each stream delays the next node of a chain by a batch, which must stay a small share
_FRAMES_AHEAD = 2  # on each stream


class Broken(Exception):
    """The peer cannot be reached, has stopped answering, or has refused."""


def streams_for(nbytes: int) -> int:
    """Return how many streams are worth opening for so many bytes. Half the cores are left for hashing and the disk."""
    cores = os.cpu_count() or 1
    return max(1, min(nbytes // _BYTES_FOR_A_STREAM, cores // 2, _MOST_STREAMS))


class Link:
    """Carries one series of events, in either direction. `request` is what the end that dialled has asked for."""

    def __init__(self, streams: Sequence[tls.Stream], request: Any) -> None:
        self.request = request
        self._streams = streams
        _keep_freed_memory()

    def send(self, events: Events) -> None:
        """Send each event with its blob, and then the end, or the error that cut them short. Raises Broken."""
        try:
            for stream in self._streams:
                stream.socket.settimeout(_READER_PATIENCE)
            self._send_frames(_as_frames(events))
        except OSError as error:
            raise Broken(str(error)) from None

    def receive(self) -> Generator[tuple[Any, bytes], None, None]:
        """Yield each event that the other end sends, with its blob. Raises Broken."""
        try:
            for message, blob in self._receive_frames():
                if "error" in message:
                    raise Broken(message["error"])
                if "event" not in message:
                    return
                yield message["event"], blob
        except OSError as error:
            raise Broken(str(error)) from None

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    def _send_frames(self, frames: Iterable[Frame]) -> None:
        if len(self._streams) == 1:
            for message, blob in frames:
                self._streams[0].send(message, blob)
            return
        turns = itertools.cycle([(stream, Worker()) for stream in self._streams])
        busy: deque[Worker] = deque()
        for (message, blob), (stream, worker) in zip(frames, turns):
            worker.give(stream.send, message, blob)
            busy.append(worker)
            if len(busy) >= _FRAMES_AHEAD * len(self._streams):
                busy.popleft().next_result()
        for worker in busy:
            worker.next_result()

    def _receive_frames(self) -> Iterator[Frame]:
        """Yield the frames in order. The next ones are decrypted while the caller writes this one to its disk."""
        busy: deque[Worker] = deque()
        for stream, worker in itertools.cycle([(stream, Worker()) for stream in self._streams]):
            worker.give(stream.receive)
            busy.append(worker)
            if len(busy) >= _FRAMES_AHEAD * len(self._streams):
                yield busy.popleft().next_result()


def _keep_freed_memory() -> None:
    """Make glibc reuse the memory of sent frames, where it would hand it back and have the kernel clear it again.

    It keeps twice the largest block that was ever freed (mallopt(3), M_MMAP_THRESHOLD). That saves a fifth of the CPU.
    """
    bytes(16 << 20)


def _as_frames(events: Events) -> Iterator[Frame]:
    try:
        for event, blob in events:
            yield {"event": event}, blob
    except (Refusal, Broken, OSError, ValueError) as error:
        yield {"error": str(error)}, b""
    else:
        yield {}, b""


def dial(
    place: tuple[str, int], credentials: Credentials, request: object, streams: int, patience: float = _DIAL_SECONDS
) -> Link:
    """Open a link to the listener at `place`, which has `patience` seconds to accept each stream. Raises Broken."""
    name = os.urandom(8).hex()
    opened = []
    try:
        with ExitStack() as on_error:
            for number in range(streams):
                connection = on_error.enter_context(socket.socket(sockets.family(place[0])))
                connection.settimeout(patience)
                connection.connect((place[0].encode(), place[1]))
                connection.settimeout(SILENCE)
                stream = tls.Stream(connection, credentials, serves=False)
                stream.send({"link": name, "stream": number, "of": streams, "request": None if number else request})
                opened.append(stream)
            on_error.pop_all()
    except OSError as error:
        raise Broken(str(error)) from None
    return Link(opened, request)


def ask(
    place: tuple[str, int], credentials: Credentials, request: object, nbytes: int = 0
) -> Generator[tuple[Any, bytes], None, None]:
    """Send a request to the peer at `place`, and yield each event and blob of its answer. Raises Broken.

    `nbytes` is about how much the answer will hold.
    """
    with closing(dial(place, credentials, request, streams_for(nbytes))) as link:
        yield from link.receive()


class Listener:
    """Accepts links, and gives each to `on_link` in a thread of its own. Whoever lacks the credentials gets nothing."""

    def __init__(self, listener: socket.socket, credentials: Credentials, on_link: Callable[[Link], object]) -> None:
        tls.context(credentials, serves=True)  # so that credentials that cannot be used fail here
        self._listener = listener
        self._credentials = credentials
        self._on_link = on_link
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        self._gathering: dict[str, dict[int, tls.Stream]] = {}  # the streams so far of each link that lacks some
        self._changed = threading.Condition()
        listener.setblocking(True)
        in_background(self._accept)

    def close(self) -> None:
        with closing(self._listener), suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0 and self._strangers.acquire():
            try:
                in_background(self._greet, self._listener.accept()[0])
            except OSError:
                self._strangers.release()
                threading.Event().wait(0.05)

    def _greet(self, connection: socket.socket) -> None:
        """Wait until the connection's link has all its streams. The thread of the first then hands the link on."""
        try:
            try:
                connection.settimeout(SILENCE)
                stream = tls.Stream(connection, self._credentials, serves=True)
            finally:
                self._strangers.release()
            greeting, _ = stream.receive()
            streams = self._gather(greeting["link"], greeting["stream"], greeting["of"], stream)
        except (OSError, KeyError, TypeError):
            connection.close()
            return
        if greeting["stream"] == 0:
            self._on_link(Link(streams, greeting["request"]))

    def _gather(self, link: str, number: int, count: int, stream: tls.Stream) -> list[tls.Stream]:
        with self._changed:
            streams = self._gathering.setdefault(link, {})
            streams[number] = stream
            self._changed.notify_all()
            is_whole = self._changed.wait_for(lambda: len(streams) == count, SILENCE)
            self._gathering.pop(link, None)
        if not is_whole:
            raise TimeoutError
        return [streams[each] for each in range(count)]


class Server(Listener):
    """Answers peers' requests."""

    def __init__(self, listener: socket.socket, credentials: Credentials, answer: Answer, yields: bool = False) -> None:
        """Start to answer. With `yields`, what it sends is marked as background traffic."""
        self._answer = answer
        if yields:
            with suppress(OSError):
                listener.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, _BACKGROUND)
        super().__init__(listener, credentials, self._serve)

    def _serve(self, link: Link) -> None:
        with closing(link), suppress(Broken):
            link.send(self._events(link.request))

    def _events(self, request: Any) -> Iterator[tuple[Any, bytes]]:
        """Put off the answer until it is read, so that the peer also hears of an error at its very start."""
        yield from self._answer(request)
