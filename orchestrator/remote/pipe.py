"""A transport is only a byte pipe to a command on a node."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol


class Pipe(Protocol):
    def send(self, data: bytes) -> None:
        """Write all of it, or raise OSError."""

    def receive(self) -> bytes:
        """Wait for some bytes. Empty means the end, for whatever reason."""

    def last_words(self) -> str:
        """After the end: what the command, or the transport, said on stderr."""

    def close(self) -> None:
        """Never blocks for long, and wakes a waiting `receive`."""


class ProcessPipe:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str] | None = None, cwd: str | None = None) -> None:
        self._stderr = tempfile.TemporaryFile()
        # In a session of its own, Ctrl-C does not reach it: the controller needs it to stop the job.
        self._process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=env,
            cwd=cwd,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[self._stdin.write(rest) :]
        except ValueError as closed:
            raise BrokenPipeError from closed

    def receive(self) -> bytes:
        return self._stdout.read(1 << 18)

    def last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        end = os.fstat(self._stderr.fileno()).st_size
        return os.pread(self._stderr.fileno(), 4096, max(0, end - 4096)).decode(errors="replace")

    def close(self) -> None:
        self._stdin.close()
