"""Runs one command for as long as the controller waits for it. Training runs under a supervisor instead."""

from __future__ import annotations

import os
import select
import time

from . import processes, shell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .helper import Call

_GRACE = 3.0


def run(call: Call, command: str | list[str], environment: dict[str, Any], limit: float | None) -> int | None:
    """Emits `stdout` and `stderr`. Returns the exit code, or None when the time limit or a cancel stopped it."""
    setup = shell.setup_lines(environment)
    if setup:
        setup = ["exec 8<&0 </dev/null", *setup, "exec <&8 8<&-"]  # stdin is the command's alone
    lines = [*shell.enter_lines(environment), *setup, shell.command_line(command)]
    process = shell.Shell(environment, lines, os.urandom(8).hex())
    process.finish_input(call.blob)
    streams = {process.stdout: "stdout", process.stderr: "stderr"}
    deadline = time.monotonic() + (float("inf") if limit is None else limit)
    code, pause = None, 0.001
    try:
        while code is None and not call.cancelled.is_set() and time.monotonic() < deadline:
            _relay(call, streams, 0.1 if streams else pause)
            if not streams:  # it is about to exit, unless it only redirected its output
                pause = min(2 * pause, 0.1)
            code = processes.reap(process.pid)
        if code is None:
            process.terminate(_GRACE)
            processes.reap(process.pid)
        for _ in range(32):  # what the pipes hold now; a daemon that the command left may write for ever
            if not _relay(call, streams, 0):
                break
    finally:
        os.close(process.stdout)
        os.close(process.stderr)
    return code


def _relay(call: Call, streams: dict[int, str], wait: float) -> bool:
    ready = select.select(list(streams), [], [], wait)[0]
    for descriptor in ready:
        data = os.read(descriptor, 1 << 16)
        if data:
            call.emit(streams[descriptor], data)
        else:
            del streams[descriptor]
    return bool(ready)
