"""Stand-ins for the abstract sockets on which a supervisor answers the helpers of its node."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from tests.simulation.world import Condition, Process, Running


class Listener:
    """The supervisor's end. `clients` has each connection, with whatever the supervisor notes of it."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.owner: Process = Running.process
        self.clients: dict[Connection, object] = {}
        self.on_connect: Callable[[], object] = lambda: None
        self.on_message: Callable[[Connection, bytes], object] | None = None
        self._backlog: list[tuple[Connection, bytes]] = []
        if address in self.owner.machine.sockets:
            raise OSError("Address already in use")
        self.owner.machine.sockets[address] = self
        self.owner.open_files.append(self)

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.owner is Running.process:
            self.close()

    def serve(self, owner: Process, on_message: Callable[[Connection, bytes], object]) -> None:
        """Pass the socket on to a process that answers."""
        self.owner.open_files.remove(self)
        self.owner = owner
        owner.open_files.append(self)
        self.on_message = on_message
        for client, message in self._backlog:
            self.deliver(client, message)

    def deliver(self, client: Connection, message: bytes) -> None:
        if self.on_message:
            self.owner.after(0, self.on_message, client, message)
        else:
            self._backlog.append((client, message))

    def close(self) -> None:
        if self in self.owner.open_files:
            self.owner.open_files.remove(self)
            del self.owner.machine.sockets[self.address]
            for client in list(self.clients):
                client.shutdown()


class Connection:
    """A helper's end."""

    def __init__(self, listener: Listener, patience: float) -> None:
        self._listener = listener
        self._timeout: float | None = patience
        self._messages: deque[bytes] = deque()
        self._changed = Condition()
        listener.clients[self] = None
        listener.owner.after(0, listener.on_connect)

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.clients.pop(self, None)

    def offer(self, message: bytes) -> None:
        """Take a message of the supervisor's."""
        self._messages.append(message)
        self._changed.notify()

    def shutdown(self, how: int = 0) -> None:
        self._listener.clients.pop(self, None)
        self._changed.notify()

    def send(self, message: bytes) -> None:
        if self not in self._listener.clients:
            raise BrokenPipeError
        self._listener.deliver(self, message)

    def recv(self, size: int) -> bytes:
        if not self._changed.wait(lambda: self._messages or self not in self._listener.clients, self._timeout):
            raise TimeoutError
        return self._messages.popleft() if self._messages else b""

    def gettimeout(self) -> float | None:
        return self._timeout

    def settimeout(self, seconds: float | None) -> None:
        self._timeout = seconds

    def setblocking(self, is_blocking: bool) -> None:
        self._timeout = None if is_blocking else 0.0


def connect(address: str, patience: float) -> Connection | None:
    listener = Running.process.machine.sockets.get(address)
    return Connection(listener, patience) if listener else None


def abstract_sockets(prefix: str) -> list[tuple[str, Any]]:
    """Return the rest of each name that starts so. The holder's pid serves as the socket's inode."""
    sockets = Running.process.machine.sockets
    start = f"\0{prefix}"
    return [(name.removeprefix(start), each.owner.pid) for name, each in sockets.items() if name.startswith(start)]
