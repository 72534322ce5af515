"""The controller's end of one helper. Any number of calls share the pipe, from any thread."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic

from orchestrator.errors import NodeError, Unreachable
from orchestrator.inventory.model import Node
from orchestrator.node.convert import from_json
from orchestrator.node.protocol import Event, Reply, Request
from orchestrator.node.rpc import wire
from orchestrator.node.threads import in_background
from orchestrator.remote import workers
from orchestrator.remote.pipe import Pipe, SignallingPipe

OnEvent = Callable[[Any, bytes], None]
_PATIENCE = 60.0
_senders: set[Session] = set()  # those in the middle of a send
_watched = threading.Lock()  # held while `_watch_senders` runs


class PendingCall(Generic[Reply]):
    """A request on its way."""

    def __init__(self, session: Session, number: int, on_event: OnEvent | None, reply_type: Any) -> None:
        self._reply_type: type[Reply] = reply_type
        self.on_event = on_event
        self.on_done: Callable[[], object] = lambda: None  # it must not wait
        self.sent = time.time()
        self._session = session
        self._number = number
        self._done = threading.Event()
        self._result: Any = None
        self._error: Exception | None = None

    def send(self, data: Any = None, blob: bytes = b"") -> None:
        """For the operation's `call.receive()`. The node queues without limit, so wait for its events to keep pace."""
        self._session.post({"id": self._number, "data": data}, blob)

    def cancel(self) -> None:
        self._session.post({"id": self._number, "cancel": True})

    def done(self) -> bool:
        return self._done.is_set()

    def result(self, timeout: float | None = None, patience: float = _PATIENCE) -> Reply:
        """Wait for the reply. A helper that sends nothing at all for `patience` seconds is unreachable."""
        # Time is counted in steps, so that a controller that was suspended blames nobody when it wakes.
        step = min(1.0, timeout or 1.0)
        waited = silent = 0.0
        heard = self._session.reads
        while not self._done.wait(step):
            waited += step
            silent = silent + step if heard == self._session.reads and not self._session.busy else 0.0
            heard = self._session.reads
            if silent >= patience:
                self._session.close(f"no answer for {patience:.0f} s")
            elif timeout is not None and waited >= timeout:
                self.cancel()
                raise NodeError(self._session.name, f"did not finish within {timeout:g} s")
        if self._error:
            raise self._error
        return self._session.read_as(self._reply_type, self._result)

    def finish(self, result: Any = None, error: Exception | None = None) -> None:
        if not self._done.is_set():
            self._result, self._error = result, error
            self._done.set()
            self.on_done()


class Session:
    def __init__(self, node: Node, pipe: Pipe, already_read: bytes = b"") -> None:
        self.node = node
        self.name = node.name
        self.reads = 0
        self.busy = False  # an `on_event` is running, so any silence is our own doing
        self._pipe = pipe
        self._numbers = itertools.count(1)
        self._calls: dict[int, PendingCall[Any]] = {}
        self._sending, self._held = threading.Lock(), deque[bytes]()
        self._ended: str | None = None
        self._earliest, self._latest = -math.inf, math.inf
        self._decoder = wire.Decoder()
        self._reading = threading.Lock()
        self._reading.acquire()
        if isinstance(pipe, SignallingPipe):
            pipe.on_ready = self._wake
            workers.start(partial(self._read, already_read))
        else:
            threading.Thread(target=self._read, args=(already_read,), name=f"orch-{node.name}", daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._ended is None

    @property
    def clock_offset(self) -> float:
        """Seconds by which the node's clock is ahead; 0 unless the replies so far prove that it is off."""
        if self._earliest <= 0 <= self._latest:
            return 0.0
        return (self._earliest + self._latest) / 2

    def submit(
        self,
        request: Request[Reply, Event],
        blob: bytes = b"",
        on_event: Callable[[Event, bytes], None] | None = None,
        with_next: bool = False,
    ) -> PendingCall[Reply]:
        """`on_event` runs in the reading thread, so it must not wait for another reply.

        `with_next` holds it back until another request goes, or `flush`, which saves a packet.
        """
        kind, number = type(request), next(self._numbers)
        reply_type, event_type = kind.reply_and_event()
        hear = on_event and (lambda event, blob: on_event(self.read_as(event_type, event), blob))
        call: PendingCall[Reply] = PendingCall(self, number, hear, reply_type)
        self._calls[number] = call
        topic = kind.__module__.removeprefix(Request.__module__)
        try:
            message = {"id": number, "op": kind.op, "topic": topic, "type": kind.__name__, "fields": request}
            self._held.append(wire.encode(message, blob))
            if not with_next:
                self.flush()
        except wire.FrameError as error:
            self._calls.pop(number).finish(error=NodeError(self.name, str(error)))
        if self._ended:
            call.finish(error=Unreachable(self.name, self._ended))
        return call

    def ask(self, request: Request[Reply, Any], timeout: float | None = None) -> Reply:
        return self.submit(request).result(timeout)

    def read_as(self, kind: type[Reply], data: Any) -> Reply:
        try:
            return from_json(kind, data)
        except ValueError as error:
            raise NodeError(self.name, f"the helper's answer is garbled ({error})") from None

    def post(self, message: dict[str, Any], blob: bytes = b"") -> None:
        self._held.append(wire.encode(message, blob))
        self.flush()

    def flush(self) -> None:
        with self._sending:
            frames = b"".join([self._held.popleft() for _ in range(len(self._held))])
            _senders.add(self)
            if _watched.acquire(blocking=False):
                in_background(_watch_senders)
            try:
                if self.alive and frames:
                    self._pipe.send(frames)
            except (OSError, EOFError):
                self.close("the connection was lost")
            finally:
                _senders.discard(self)

    def close(self, reason: str = "the connection was closed") -> None:
        """The helper cancels what it was doing for this session, and ends."""
        if self._ended is None:
            self._ended = reason
            with suppress(OSError, EOFError):
                self._pipe.close()
        for call in list(self._calls.values()):
            call.finish(error=Unreachable(self.name, self._ended))

    def _wake(self) -> None:
        if self._ready() and self._reading.acquire(blocking=False):
            with suppress(RuntimeError):  # no thread starts once Python is exiting
                workers.start(self._read)

    def _ready(self) -> bool:
        return not isinstance(self._pipe, SignallingPipe) or self._pipe.ready()

    def _read(self, data: bytes = b"") -> None:
        """Runs with `_reading` held, until the pipe ends or, if it signals, is empty."""
        reason = "the connection was lost"
        try:
            while data or self._ready():
                if not (data := data or self._pipe.receive()):
                    raise EOFError
                self.reads += 1
                self.busy = True
                for message, blob in self._decoder.feed(data):
                    self._deliver(message, blob)
                self.busy, data = False, b""
        except (wire.FrameError, TypeError, KeyError) as error:
            self.close(f"the helper's answer is garbled ({error})")
        except Exception as error:
            self.close(reason if isinstance(error, OSError | EOFError) else f"{reason} ({error!r})")
        else:
            self._reading.release()
            self._wake()  # for what came just before the release

    def _deliver(self, message: dict[str, Any], blob: bytes) -> None:
        call = self._calls.get(message.get("id", 0))
        if call is None:
            return
        if "event" in message:
            try:
                if call.on_event and not call.done():
                    call.on_event(message["event"], blob)
            except Exception as error:  # the waiting thread is the one that can handle it
                call.finish(error=error)
            return
        if "error" in message:
            call.finish(error=NodeError(self.name, str(message["error"]), str(message.get("fix", ""))))
        else:
            # The node read its clock between our sending and now.
            self._earliest = max(self._earliest, message["clock"] - time.time())
            self._latest = min(self._latest, message["clock"] - call.sent)
            call.finish(message["result"])
        del self._calls[message["id"]]


def _watch_senders() -> None:
    """A node that stands still takes no bytes, and the thread that sends them cannot time itself out."""
    silent: dict[tuple[Session, int], int] = {}  # a session and its count of reads -> seconds at that count
    while True:
        time.sleep(1)
        if not _senders:
            _watched.release()
            if not _senders or not _watched.acquire(blocking=False):  # one may have begun just before the release
                return
        waiting = [(session, session.reads) for session in _senders.copy() if session.alive and not session.busy]
        silent = {state: silent.get(state, -1) + 1 for state in waiting}
        for (session, _), seconds in silent.items():
            if seconds >= _PATIENCE:  # closing a relayed session writes to the one that carries it, and so may block
                in_background(session.close, f"no answer for {_PATIENCE:g} s")
