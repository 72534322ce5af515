"""Starts a command in the job's environment: its folder, its variables, then its `setup`, all in one bash.

The script travels over bash's stdin, so no value appears on a command line. An environment is a dict with the keys
`workdir`, `env`, `setup` and `container`, each optional.
"""

from __future__ import annotations

import os
import threading
from shlex import quote

from . import login, processes
from .helper import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Mapping, Sequence

BASH_ARGUMENTS = ["--norc", "-c", 'IFS= read -r -d "" orch_script; eval "$orch_script"', "bash"]
# Only a line of `setup` itself counts as its failure, not a line of a file that it sources.
_ON_SETUP_ERROR = """orch_status=$?; if [ -z "${BASH_SOURCE[0]-}" ]; then
echo "orch: setup failed with exit code $orch_status" >&2; exit $orch_status; fi"""


def path_word(path: str) -> str:
    """A path as one shell word, in which only a leading ~ is special."""
    if path == "~" or path.startswith("~/"):
        return '"$HOME"' + (quote(path[1:]) if path[1:] else "")
    return quote(path)


def enter_lines(environment: Mapping[str, Any], on_missing_workdir: str = "exit") -> list[str]:
    lines = ["set -o pipefail", "cd 2>/dev/null"]
    if environment.get("workdir"):
        lines.append(f"CDPATH= cd -- {path_word(environment['workdir'])} || {on_missing_workdir}")
    return lines + [f"export {name}={quote(value)}" for name, value in environment.get("env", {}).items()]


def setup_lines(environment: Mapping[str, Any]) -> list[str]:
    if not environment.get("setup"):
        return []
    return [f"trap {quote(_ON_SETUP_ERROR)} ERR", f"eval {quote(environment['setup'])}", "trap - ERR"]


def command_line(command: str | Sequence[str]) -> str:
    if isinstance(command, str):
        return f"eval {quote(command)}"
    return "exec -- " + " ".join(quote(word) for word in command)


class Shell:
    """A bash that runs `lines`. Everything that it starts carries `marker`."""

    def __init__(self, environment: Mapping[str, Any], lines: Sequence[str], marker: str) -> None:
        script = "\n".join(lines).encode("utf-8", "surrogateescape")
        if b"\0" in script:
            raise Refusal("the command, `setup` or a variable holds a NUL character, which no program can receive")
        env = {**login.environment(), processes.MARKER: marker}
        bash = processes.which("bash", env)
        if not bash:
            raise Refusal("bash is not installed", "Install bash: commands and `setup` run in it.")
        (stdin, self.stdin), (self.stdout, stdout), (self.stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        self.marker = marker
        self.pid = processes.spawn(bash, ["bash", *BASH_ARGUMENTS], env, (stdin, stdout, stderr))
        self.started = processes.start_time(self.pid)
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        self.write(script + b"\0")

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self.stdin, rest) :]
        except BrokenPipeError:
            pass  # its exit code and stderr say why

    def finish_input(self, data: bytes) -> None:
        """Give the command its whole stdin, without waiting for it to read."""

        def feed() -> None:
            self.write(data)
            os.close(self.stdin)

        if data:
            threading.Thread(target=feed, daemon=True).start()
        else:
            feed()

    def terminate(self, grace: float) -> None:
        processes.terminate(lambda: processes.marked(self.marker, {self.pid: self.started}), grace)
