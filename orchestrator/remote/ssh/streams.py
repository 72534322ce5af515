"""What an SSH connection runs over: TCP, a proxy command, or a channel of a jump host.

Paramiko gives its socket a time-out of 0.1 s, so that its thread notices a close. These streams block instead, and a
close wakes their reader, so 200 idle connections cost nothing.
"""

import math
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from orchestrator.remote import causes, workers
from orchestrator.remote.access import Failure
from orchestrator.remote.attempt import CONNECT_SECONDS, ConnectionTry
from orchestrator.remote.pipe import Pipe, ProcessPipe, SignallingPipe, SocketPipe
from orchestrator.remote.ssh.target import Target

_QUICK_ACK = getattr(socket, "TCP_QUICKACK", None)
_READS_IN_A_LOGIN = 16


class Stream:
    """A pipe in the shape of a socket. It reads ahead, since Paramiko asks for a few bytes at a time."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self.reads = 0
        self.first_bytes = b""
        self.on_drained: Callable[[], None] = lambda: None  # Paramiko has handled all that was read, or has ended
        self._closed = False  # Paramiko expects this of a socket
        self._buffer, self._offset = b"", 0

    def settimeout(self, seconds: float | None) -> None:
        pass

    def recv(self, size: int) -> bytes:
        if self._offset >= len(self._buffer):
            self.on_drained()
            self._buffer, self._offset = self.pipe.receive(), 0
            self.reads += bool(self._buffer)
            self.first_bytes = self.first_bytes or self._buffer[:64]
        start, self._offset = self._offset, self._offset + size
        return self._buffer[start : self._offset]

    def send(self, data: bytes) -> int:
        self.pipe.send(data)
        return len(data)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.pipe.close()
        self.on_drained()


class TcpPipe(SocketPipe):
    _quick_acks = _READS_IN_A_LOGIN

    def receive(self) -> bytes:
        if self._quick_acks and _QUICK_ACK:  # sshd holds small packets back for our ACK until a command runs
            self._quick_acks -= 1
            with suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, _QUICK_ACK, 1)
        return super().receive()


class ChannelPipe(SignallingPipe):
    """A Paramiko channel. Given the `stream` of its connection, it is the only one: it signals, and closes it all."""

    def __init__(self, channel: Any, stream: Stream | None = None) -> None:
        self._channel, self._whole_connection = channel, bool(stream)
        self._stderr = b""
        if stream:
            stream.on_drained = self._signal

    def _signal(self) -> None:
        if self.on_ready:
            self.on_ready()

    def ready(self) -> bool:
        return bool(self._channel.recv_ready() or self._channel.eof_received or self._channel.closed)

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            sent = self._channel.send(bytes(rest[: 1 << 15]))
            if not sent:
                raise BrokenPipeError
            rest = rest[sent:]

    def receive(self) -> bytes:
        try:
            data: bytes = self._channel.recv(1 << 21)  # Paramiko moves whatever is left
            if self._channel.recv_stderr_ready():  # left unread, it would use up the channel's window
                self._stderr = (self._stderr + self._channel.recv_stderr(1 << 22))[-4096:]
        except (OSError, EOFError):
            return b""
        return data

    def last_words(self) -> str:
        self._channel.status_event.wait(2)
        self.receive()
        return self._stderr.decode(errors="replace")

    def close(self) -> None:
        if self._whole_connection:
            self._channel.get_transport().close()
        else:  # this writes to the jump host, which may be dead
            with suppress(RuntimeError):  # no thread starts once Python is exiting
                workers.start(self._close_channel)

    def _close_channel(self) -> None:
        with suppress(Exception):
            self._channel.close()


def by_tcp(target: Target, attempt: ConnectionTry) -> Pipe:
    seconds = target.connect_timeout or CONNECT_SECONDS
    attempt.step(2 * CONNECT_SECONDS, "timed out while looking up the host name", "Check this machine's DNS.")
    try:
        addresses = socket.getaddrinfo(target.host, target.port, target.family, socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _failure("could not resolve", target) from error
    errors: list[str] = []
    for family, kind, protocol, _, address in addresses:
        silence = causes.no_answer(target.port)
        attempt.step(math.inf, silence.message, silence.fix)
        try:
            connection = socket.socket(family, kind, protocol)
            attempt.own(TcpPipe(connection).close)
            connection.settimeout(max(0.1, min(seconds, attempt.seconds_left / (len(addresses) - len(errors)))))
            connection.connect(address)
        except OSError as error:
            errors.append(str(error.strerror or error))
            continue
        attempt.step(math.inf, "timed out after the connection was made", "Check this machine's load.")
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return TcpPipe(connection)
    # An address of a family that this machine cannot use says least about the host.
    raise _failure(min(errors, key=lambda words: "unreachable" in words or "address" in words.lower()), target)


def by_command(command: str, attempt: ConnectionTry) -> Pipe:
    pipe = ProcessPipe([os.environ.get("SHELL") or "/bin/sh", "-c", f"exec {command}"], stop_on_close=True)
    attempt.own(pipe.close)
    return pipe


def _failure(words: str, target: Target) -> Failure:
    return causes.of_network(words, target.port) or Failure(f"cannot connect to port {target.port}: {words}")
