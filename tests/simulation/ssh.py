"""Stand-ins for connections to the nodes. The helper at the far end runs the real operations."""

from __future__ import annotations

import importlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from orchestrator.errors import NodeError, Unreachable
from orchestrator.node.protocol import Ping, Refusal
from orchestrator.node.protocol.orders import Stop
from orchestrator.remote.fleet import Outcomes, in_parallel
from tests.simulation import node as simulated_node
from tests.simulation.threads import Event, SimpleQueue
from tests.simulation.world import Process, Running, sleep

_SENDS_AGAIN_AFTER = 1.0
_GIVES_UP_AFTER = 120.0  # TCP, on what was sent before the connection was closed


class Connector:
    def __init__(self, access: object = None, reporter: object = None) -> None:
        self._sessions: list[Session] = []

    def __enter__(self) -> Connector:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for session in self._sessions:
            session.close()

    def try_connect(self, nodes: Iterable[Any], timeout: float | None = None) -> Outcomes[Any]:
        return in_parallel({node.name: partial(self.open, node, timeout) for node in nodes})

    def open(self, node: Any, timeout: float | None = None) -> Session:
        command = Running.process
        cluster = command.machine.cluster
        target = cluster.nodes[node.name]
        sleep(0.05 + 0.2 * command.world.random.random())
        for _ in range(0 if cluster.scenario.fails_fast else int((timeout or 20) / 2)):
            if _is_within_reach(command.machine, target):
                break
            sleep(2.0)
        if not _is_within_reach(command.machine, target):
            command.is_offline = all(command.world.blocked[command.name, name] for name in cluster.nodes)
            raise Unreachable(node.name, "it does not answer")
        if command.is_offline:
            command.is_offline = False
            command.back_at = command.world.now
        self._sessions.append(Session(node, target))
        return self._sessions[-1]


def _is_within_reach(laptop: Any, node: Any) -> bool:
    blocked = laptop.world.blocked
    is_cut = blocked.get((laptop.name, node.name)) or blocked.get((node.name, laptop.name))
    return node.is_on and not node.freezes and not is_cut


class _Stream:
    """A direction of a TCP connection: what is sent arrives in order, however late."""

    def __init__(self, session: Session, sender: Process, receiver: Process) -> None:
        self._session = session
        self._sender = sender
        self._receiver = receiver
        self._world = sender.world
        self._unsent: deque[Callable[[], object]] = deque()
        self._arrival = 0.0

    def send(self, work: Callable[[], object]) -> None:
        self._unsent.append(work)
        if len(self._unsent) == 1:
            self._flush()

    def _flush(self) -> None:
        world = self._world
        session = self._session
        takes = world.travel_time(self._sender.name, self._receiver.name)
        if takes is not None and session.target.is_on:
            self._arrival = max(self._arrival + 1e-6, world.now + takes)
            while self._unsent:
                world.after(self._arrival - world.now, self._arrive, self._unsent.popleft())
        elif session.alive or (session.helper.is_alive and world.now < session.closed_at + _GIVES_UP_AFTER):
            world.after(_SENDS_AGAIN_AFTER, self._flush)
        else:
            session.helper.end()

    def _arrive(self, work: Callable[[], object]) -> None:
        if self._receiver.is_alive:
            self._receiver.do(work)
        elif self._receiver is self._session.helper:  # the node has rebooted
            self._session.close("the connection was lost")


class Session:
    def __init__(self, node: Any, target: Any) -> None:
        self.node = node
        self.name = node.name
        self.target = target
        self.alive = True
        self.closed_at = 0.0
        self.command: Any = Running.process
        self.helper = Process(target)
        self.to_node = _Stream(self, self.command, self.helper)
        self.from_node = _Stream(self, self.helper, self.command)
        self.calls: list[Call] = []
        self.command.open_files.append(self)
        offset = target.wall_time() - self.command.machine.wall_time()
        self.clock_offset = offset if abs(offset) > 0.01 else 0.0

    def ask(self, request: Any) -> Any:
        return self.submit(request).result()

    def submit(self, request: Any, on_event: Callable[[Any, bytes], object] | None = None) -> Call:
        if isinstance(request, Stop):
            self.command.began = min(self.command.began, self.command.world.now)
        call = Call(self, request, on_event)
        self.calls.append(call)
        if self.alive:
            self.to_node.send(partial(self.helper.start_thread, call.serve))
        else:
            call.finish(error=Unreachable(self.name, "the connection was closed"))
        return call

    def close(self, reason: str = "the connection was closed") -> None:
        if self.alive:
            self.alive = False
            self.closed_at = self.command.world.now
            self.to_node.send(self.helper.end)
        for call in list(self.calls):
            call.finish(error=Unreachable(self.name, reason))


class Call:
    """A request, with both its ends: the controller's `PendingCall`, and the helper's `Call`."""

    state_dir = simulated_node.STATE_DIR

    def __init__(self, session: Session, request: Any, on_event: Callable[[Any, bytes], object] | None) -> None:
        self.on_done: Callable[[], object] = lambda: None
        self.cancelled = Event()
        self._session = session
        self._request = request
        self._on_event = on_event
        self._on_cancel: Callable[[], object] = lambda: None
        self._blobs = SimpleQueue()
        self._done = Event()
        self._result: Any = None
        self._error: Exception | None = None

    # On the laptop.

    def done(self) -> bool:
        return self._done.is_set()

    def result(self, patience: float = 60.0) -> Any:
        session = self._session
        silent = 0.0
        while not self._done.wait(1.0):
            is_heard = _is_within_reach(session.command.machine, session.target) and session.helper.is_alive
            silent = 0.0 if is_heard else silent + 1.0
            if silent >= patience:
                session.close(f"no answer for {patience:.0f} s")
        if self._error:
            raise self._error
        return self._result

    def finish(self, result: Any = None, error: Exception | None = None) -> None:
        if not self.done():
            self._session.calls.remove(self)
            self._result = result
            self._error = error
            self._done.set()
            self._session.command.after(0, self.on_done)

    def send(self, blob: bytes) -> None:
        self._session.to_node.send(partial(self._blobs.put, blob))

    def cancel(self) -> None:
        self._session.to_node.send(self._be_cancelled)

    def _hear(self, event: Any, blob: bytes) -> None:
        if self._on_event and not self.done():
            self._on_event(event, blob)

    # On the node.

    def serve(self) -> None:
        session = self._session
        try:
            answer = partial(self.finish, self._perform())
        except (Refusal, OSError) as error:
            session.command.world.log(session.name, "refuses", type(self._request).__name__, error)
            answer = partial(self.finish, error=NodeError(session.name, str(error)))
        session.from_node.send(answer)

    def emit(self, event: Any, blob: bytes = b"") -> None:
        self._session.from_node.send(partial(self._hear, event, blob))

    def blobs(self) -> Iterator[bytes]:
        while True:
            yield self._blobs.get()

    def on_cancel(self, work: Callable[[], object]) -> None:
        self._on_cancel = work

    def _be_cancelled(self) -> None:
        self.cancelled.set()
        self._on_cancel()

    def _perform(self) -> Any:
        if isinstance(self._request, Ping):
            return None
        module, _, name = self._request.op.rpartition(".")
        if module == "supervise.claims":
            return getattr(simulated_node.claims, name)(self, self._request)
        return getattr(importlib.import_module(f"orchestrator.node.{module}"), name)(self, self._request)
