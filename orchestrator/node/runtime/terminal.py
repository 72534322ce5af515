"""`orch ssh` on the node. The variables wait in a private file, so that no value appears on a command line."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from shlex import join, quote

from ..protocol.commands import KeptResults, LeaveShell, PrepareShell
from ..rpc.helper import Call
from . import containers, login, ownership, shell

_SCRIPT = "ORCH_SCRIPT"
_MARKER = os.urandom(8).hex()  # a helper serves one shell
_folders: list[str] = []
_new_containers: list[containers.ContainerProcesses] = []


def prepare(call: Call, request: PrepareShell) -> str:
    environment, command = request.environment, request.command
    start = containers.Start(environment, _MARKER, keeps_results=True) if environment.container else None
    lines = [
        f"unset {_SCRIPT}",
        *(start.lines if start else ()),
        *shell.enter_lines(environment),
        *shell.setup_lines(environment, command or ""),
        *shell.venv_lines(environment),
        # A ~/.bashrc could undo `setup`, as conda's does.
        shell.command_line(command) if command else f"PS1={quote(_prompt(environment.env))} exec bash --norc -i",
    ]
    variables = {**login.environment(), _SCRIPT: "\n".join(lines)}
    variables.pop("TERM", None)
    argv = ["bash", "--norc", "-c", f'eval "${_SCRIPT}"']
    folder = tempfile.mkdtemp(prefix="orch-shell-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    _folders.append(folder)
    remove = f"rm -rf {quote(folder)}"
    first, call_with = remove, "exec"
    if start:
        if environment.container and environment.container.image:
            _new_containers.append(start.inside())
        passing = f"--env={_SCRIPT}"
        if start.engine.sudo:  # it drops the variable, so the file stays while the shell does
            _write(f"{folder}/variables", f"{_SCRIPT}={_on_one_line(variables.pop(_SCRIPT))}")
            passing = f"--env-file={folder}/variables"
            first, call_with = f"trap {quote(remove)} EXIT; trap exit HUP INT TERM", "command"
        argv = start.argv(argv[1:], [passing, "--env=TERM", *["-t"][: request.has_terminal]])
    exports = [f"export {name}={quote(value)}" for name, value in variables.items() if name.isidentifier()]
    _write(f"{folder}/enter", "\n".join([first, *exports, f"{call_with} {join(argv)}"]))
    return f"{folder}/enter"


def leave(call: Call, request: LeaveShell) -> KeptResults | None:
    for folder in _folders:  # if ssh never got as far as the script
        shutil.rmtree(folder, ignore_errors=True)
    if _new_containers:
        return _new_containers.pop().finish()
    ownership.finish(_MARKER, ownership.AFTER_JOB)
    return None


def _write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text + "\n")


def _on_one_line(script: str) -> str:
    escaped = re.sub(rb"[^ -~]|['\\]", lambda byte: b"\\x%02x" % byte[0][0], script.encode("utf-8", "surrogateescape"))
    return f"eval $'{escaped.decode()}'"


def _prompt(env: dict[str, str]) -> str:
    return f"({env.get('ORCH_RUN_ID', 'orch')}) \\u@\\h:\\w\\$ "
