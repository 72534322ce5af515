"""A transport is only a byte pipe to a command on a node."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from orchestrator.remote import one_core


class Pipe(Protocol):
    def send(self, data: bytes) -> None:
        """Write all of it, or raise OSError."""

    def receive(self) -> bytes:
        """Wait for some bytes. Empty means the end, for whatever reason."""

    def last_words(self) -> str:
        """After the end: what the command, or the transport, said on stderr."""

    def close(self) -> None:
        """Never blocks, and wakes a waiting `receive`."""


class SignallingPipe(ABC):
    """A pipe that has a thread already, and calls `on_ready` from it. So its reader needs none while nothing comes."""

    on_ready: Callable[[], None] | None = None

    @abstractmethod
    def ready(self) -> bool:
        """Whether `receive` would return at once."""


class SocketPipe:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def receive(self) -> bytes:
        try:
            return self._socket.recv(1 << 18)
        except OSError:
            return b""

    def last_words(self) -> str:
        return ""

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class ProcessPipe(SocketPipe):
    """A child's stdin and stdout. Closing ends its input; with `stop_on_close` it is also told to end."""

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        *,
        stop_on_close: bool = False,
    ) -> None:
        one_core.release()
        self.stop_on_close = stop_on_close
        self._closing = threading.Lock()
        self._words = ""
        self._stderr = tempfile.TemporaryFile()
        ours, theirs = socket.socketpair()  # one descriptor, and unlike a pipe it can wake its reader
        super().__init__(ours)
        with theirs:
            # In a session of its own, Ctrl-C does not reach it: the controller needs it to stop the job.
            ends = theirs.fileno()
            self._process = subprocess.Popen(
                argv, stdin=ends, stdout=ends, stderr=self._stderr, env=env, cwd=cwd, start_new_session=True
            )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        return self._read_stderr()

    def close(self) -> None:
        if not self._closing.acquire(blocking=False):
            return
        super().close()
        self._read_stderr()
        self._stderr.close()
        if self._process.poll() is None:
            with suppress(OSError):
                if self.stop_on_close:
                    os.killpg(self._process.pid, signal.SIGTERM)
            with suppress(RuntimeError):  # no thread starts once Python is exiting
                threading.Thread(target=self._process.wait, daemon=True).start()

    def _read_stderr(self) -> str:
        with suppress(OSError, ValueError):
            end = os.fstat(self._stderr.fileno()).st_size
            self._words = os.pread(self._stderr.fileno(), 4096, max(0, end - 4096)).decode(errors="replace")
        return self._words
