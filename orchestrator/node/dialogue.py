"""A command whose stdin stays open, so that the controller can give it one task after another."""

from __future__ import annotations

import os
import sys
import threading

from . import commands, processes, shell
from .helper import Cancelled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .helper import Call


def interpreter(call: Call) -> str:
    return sys.executable


def run(call: Call, command: str | list[str], environment: dict[str, Any]) -> int | None:
    """As `commands.run`, but its stdin is the blobs that the call receives, and nothing that it started outlives it."""
    setup = ["exec 8<&0 </dev/null", *shell.setup_lines(environment), "exec <&8 8<&-"]
    lines = [*shell.enter_lines(environment), *setup, shell.command_line(command)]
    process = shell.Shell(environment, lines, os.urandom(8).hex())
    threading.Thread(target=_feed, args=(call, process), daemon=True).start()
    streams = {process.stdout: "stdout", process.stderr: "stderr"}
    code = None
    try:
        while code is None and not call.cancelled.is_set():
            commands._relay(call, streams, 0.05)
            code = processes.reap(process.pid)
        process.terminate(3.0)
        if code is None:
            processes.reap(process.pid)
        for _ in range(32):
            commands._relay(call, streams, 0)
    finally:
        call.cancel()
        os.close(process.stdout)
        os.close(process.stderr)
    return code


def _feed(call: Call, process: shell.Shell) -> None:
    try:
        while True:
            process.write(call.receive()[1])
    except Cancelled:
        os.close(process.stdin)
