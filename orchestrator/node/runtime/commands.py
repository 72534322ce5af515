"""Runs one command for as long as the controller waits for it. Training runs under a supervisor instead."""

from __future__ import annotations

import os
import sys
from typing import Sequence

from ..protocol.commands import Environment, Login, Outlet, Prepared, PrepareImage, ReadLogin, RunCommand
from ..rpc.helper import Call
from ..secrets import Masker
from . import credentials, engines, ownership, processes, shell

_GRACE = 3.0


def run(call: Call, request: RunCommand) -> int | None:
    try:
        return execute(call, request, call.emit)
    finally:
        call.cancel()  # ends the feeding thread


def prepare(call: Call, request: PrepareImage) -> Prepared:
    def pull(command: Sequence[str]) -> bool:
        return execute(call, RunCommand(tuple(command), Environment()), call.emit) == 0

    setup = engines.settle(request.container, pull)
    given = setup.provisions
    return Prepared(
        image=setup.image,
        warning=setup.warning,
        left_out=tuple(given.left_out),
        lacks_chown=given.is_other_user and not given.has_chown,
        lacks_hub_token=bool(request.container.image) and credentials.withholds_hub_token(setup.mounts),
    )


def login(call: Call, request: ReadLogin) -> Login:
    return Login(os.path.expanduser("~"), sys.executable)


def execute(call: Call, request: RunCommand, hear: processes.Hear) -> int | None:
    secrets = [request.environment.env[name] for name in request.environment.secrets]
    # A conversation's stdout carries its answers.
    maskers = {Outlet.STDOUT: Masker(() if request.converse else secrets), Outlet.STDERR: Masker(secrets)}

    def hear_masked(outlet: Outlet, data: bytes) -> None:
        if masked := maskers[outlet].mask(data):
            hear(outlet, masked)

    setup = shell.setup_lines(request.environment, request.command) + shell.venv_lines(request.environment)
    if setup:
        setup = ["exec 8<&0 </dev/null", *setup, "exec <&8 8<&-"]  # stdin is the command's alone
    lines = [*shell.enter_lines(request.environment), *setup, shell.command_line(request.command)]
    process = shell.Shell(request.environment, lines, os.urandom(8).hex(), keeps_results=request.keeps_results)
    process.feed(call.blobs() if request.converse else [call.blob])
    try:
        code = process.follow(hear_masked, request.limit, call.cancelled.is_set)
        if code is None or request.converse:
            process.terminate(_GRACE)
        if code is None:
            processes.reap(process.pid)
        process.drain(hear_masked)
        for outlet, masker in maskers.items():
            if masker.held:
                hear(outlet, masker.held)
    finally:
        process.close()
        if process.inside and request.keeps_results:
            if kept := process.inside.finish(ownership.AFTER_COMMAND):
                hear(Outlet.STDERR, f"orch: {kept.describe()}\n".encode())
        elif process.inside:
            ownership.finish(process.marker, ownership.AFTER_COMMAND)
    return code
