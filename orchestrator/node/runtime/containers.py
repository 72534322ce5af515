"""A shell inside a container: starting it, and reaching its processes.

An engine's client forwards signals badly or not at all, and the processes may be root's. So signals go through `exec`,
to whatever carries the marker in there, using bash builtins alone: an image may have no other program.
"""

from __future__ import annotations

import json
import os
import time
from shlex import quote
from typing import Sequence

from .. import convert, shipping
from ..protocol import Refusal
from ..protocol.commands import Container, Environment, KeptResults, StackDump
from ..threads import in_background
from . import credentials, engines, ownership, processes, provisions
from .mounts import Mount, is_below

LABEL = "orch.marker"
VENVS, VENVS_IN_IMAGE = "~/.cache/orch/venvs", "/orch-venvs"
# Sets `found` to the other processes that carry the marker $0, and their descendants.
_FIND = r"""
find_marked() {
    local process stat entry parent more=1
    local -A parents=() marked=()
    for process in /proc/[0-9]*; do
        stat=; IFS= read -r -d '' stat <$process/stat
        set -- ${stat##*) }
        [ "${1:-Z}" = Z ] && continue
        parents[${process#/proc/}]=$2
        while IFS= read -r -d '' entry; do
            [ "$entry" = "ORCH_MARKER=$0" ] && marked[${process#/proc/}]=1
        done <$process/environ
    done 2>/dev/null
    while [ $more ]; do
        more=
        for process in "${!parents[@]}"; do
            parent=${parents[$process]}
            [ -z "${marked[$process]}" ] && [ -n "${marked[$parent]}" ] && marked[$process]=1 more=1
        done
    done
    unset "marked[$$]"
    [ -z "$keep_parent" ] || unset "marked[$PPID]"
    found=("${!marked[@]}")
}
"""
# A container ends with its first process, which would give the rest no time to handle TERM. So this one stays for them.
_STAY = r"""
trap 'stopping=1' TERM
bash "$@"
code=$? keep_parent=1
find_marked
[ ${#found[@]} = 0 ] && exit $code
exec 2>/dev/null 7<> <(:)
[ $stopping ] || { read -r -t 0.2 -u 7; kill -TERM "${found[@]}"; }
for ((n = 0; ${#found[@]}; n++)); do
    [ $stopping ] || [ $n -lt 10 ] || kill -KILL "${found[@]}"
    read -r -t 0.1 -u 7
    find_marked
done
exit $code
"""
_SIGNAL = r"""
find_marked
[ ${#found[@]} = 0 ] || { kill -"$1" "${found[@]}"; [ "$1" != TERM ] || kill -CONT "${found[@]}"; } 2>/dev/null
echo ${#found[@]}
"""
# A process that catches the hook's signal is a Python, whatever the PATH says.
_WITH_PYTHON = r"""
find_marked
for process in "${found[@]}"; do
    while read -r key mask; do
        [ "$key" = SigCgt: ] && ((0x$mask >> 38 & 1)) && /proc/$process/exe -I -S -c "$1" "${found[@]}" && exit
    done </proc/$process/status
done 2>/dev/null
echo []
"""
_STACK_MODULES = [
    "convert",
    "frozen",
    "protocol",
    "protocol.commands",
    "runtime.processes",
    "runtime.stacks",
    "threads",
]
_COLLECT_STACKS = """
from orch_shipped.convert import dumps
from orch_shipped.runtime.stacks import collect
print(dumps(collect([int(pid) for pid in sys.argv[1:]])).decode())
"""


def workdir(container: Container, wanted: str | None) -> str | None:
    """In a new container, the node's own folder, by its full path. In a running one, whatever was written."""
    if container.name:
        return wanted
    return os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(wanted or "~")))


class Start:
    """How to start a bash in the environment's container. Raises Refusal.

    With `keeps_results`, a new container stays after its end, until `ContainerProcesses.finish` has looked into it.
    """

    def __init__(self, environment: Environment, marker: str, *, keeps_results: bool) -> None:
        assert environment.container
        self._keeps_results = keeps_results
        self._container, self._marker = environment.container, marker
        self._setup = setup = engines.settle(self._container)
        self.engine = setup.engine
        self.lines: list[str] = []  # for the start of its script
        self._mounts: list[Mount] = []
        self._covers: list[str] = []
        folder = workdir(self._container, environment.workdir) or "/"
        if not self._container.name:
            self._provide(environment, folder)
        if os.getuid():  # or git, as root, would refuse a repository that the job cloned and the login now owns
            self.lines.append(f"[ $UID != 0 ] || export SUDO_UID={os.getuid()} SUDO_GID={os.getgid()}")
        within = [  # the workdir may be the login's own, on a volume that is not
            each._replace(source=each.source + folder[len(each.target) :])
            for each in setup.mounts
            if is_below(folder, each.target)
        ]
        ownership.begin(marker, setup, [*setup.mounts, *within, *self._mounts])

    def _provide(self, environment: Environment, folder: str) -> None:
        given, taken = self._setup.provisions, [mount.target for mount in self._setup.mounts]

        def is_free(path: str) -> bool:
            return not any(is_below(path, target) for target in taken)

        if folder != "/" and os.path.isdir(folder) and is_free(folder):
            self._mounts.append(Mount(folder, folder))
            taken.append(folder)
        wanted = [*given.mounts, *provisions.files_named_by(environment.env)]
        if environment.packages is not None:
            os.makedirs(os.path.expanduser(VENVS), exist_ok=True)
            wanted.append(Mount(os.path.expanduser(VENVS), VENVS_IN_IMAGE))
        self._mounts += {mount.target: mount for mount in wanted if is_free(mount.target)}.values()
        self._covers = credentials.covering_flags(
            automatic=self._mounts, named=self._setup.mounts, job_env=environment.env, is_podman=self._setup.is_podman
        )
        self.lines += [
            f"printf %s {quote(text)} >{quote(path)}" for path, text in given.copies.items() if is_free(path)
        ]

    def argv(self, bash: Sequence[str], flags: Sequence[str] = ()) -> list[str]:
        """The engine's command line for a bash with these arguments."""
        container, mark = self._container, f"--env={processes.MARKER}={self._marker}"
        if container.name:
            return [*self.engine.argv, "exec", "-i", *flags, mark, container.name, "bash", *bash]
        own = [mark, f"--label={LABEL}={self._marker}", *(mount.flag for mount in self._mounts)]
        own += [f"--env={name}={path}" for name, path in self._setup.provisions.variables.items()]
        removal = "--rm=false" if self._keeps_results else "--rm"  # after the user's `args`, which may have --rm
        flags = ["-i", *flags, *self._setup.flags, *own, *self._covers, removal, "--entrypoint=bash"]
        return [*self.engine.argv, "run", *flags, str(container.image), *bash]

    def staying(self, bash: Sequence[str]) -> tuple[ContainerProcesses, list[str]]:
        """The same, under a first process that stays for all the others."""
        argv = self.argv(["--norc", "-c", _FIND + _STAY, self._marker, *bash])
        return self.inside(), argv

    def inside(self) -> ContainerProcesses:
        return ContainerProcesses(self.engine.command, self._marker, self._container.name)


class ContainerProcesses:
    """The processes that carry a marker: in a container of their own, or in the running one called `name`."""

    def __init__(self, engine: str, marker: str, name: str | None) -> None:
        self._engine, self._marker, self._name = engines.ContainerEngine(engine), marker, name

    def to_record(self) -> tuple[str, str, str | None]:
        return self._engine.command, self._marker, self._name

    def signal(self, name: str) -> int:
        """Returns how many processes there were."""
        return sum(int(answer) for answer in self._bash(_SIGNAL, name) if answer.isdigit())

    def kill(self) -> None:
        if self._name:
            self.signal("KILL")
        elif ids := self._containers():
            self._engine.ask("kill", *ids)

    def finish(self, search_seconds: float = ownership.AFTER_JOB) -> KeptResults | None:
        """Gives the login its files, and removes a container of orch's own without losing a result in it."""
        from . import rescue  # slow to load, and most jobs have no container

        own = [] if self._name else self._containers("--all")
        if own:
            self._engine.ask("kill", *own)  # `rm --force` alone would first wait out podman's own grace
        handing_over = in_background(ownership.finish, self._marker, search_seconds)
        kept = [rescue.remove_container(self._engine, each, self._marker) for each in own]
        handing_over.join()
        return next(filter(None, kept), None)

    def stop(self, grace: float | None) -> KeptResults | None:
        """TERM, and `finish` after the grace. Raises Refusal if this user may not ask."""
        self.terminate(grace)
        return self.finish()

    def terminate(self, grace: float | None) -> None:
        """TERM, then KILL after the grace. Raises Refusal if this user may not ask."""
        works, complaint = self._engine.ask("ps", "--quiet")
        if not works and engines.is_denial(complaint):
            fix = f"Let this user run {self._engine.command} again, or remove the container labelled {LABEL}."
            raise Refusal(f"its container cannot be stopped: {complaint}", fix)
        deadline = time.monotonic() + (float("inf") if grace is None else grace)
        left = self.signal("TERM")
        while left and time.monotonic() < deadline:
            time.sleep(0.3)
            left = self.signal("0")
        self.kill()

    def stacks(self) -> list[StackDump]:
        program = shipping.program(os.path.dirname(shipping.__file__), _STACK_MODULES, _COLLECT_STACKS)
        answers = self._bash(_WITH_PYTHON, program)
        return [convert.from_json(StackDump, dump) for answer in answers for dump in json.loads(answer)]

    def _containers(self, *flags: str) -> list[str]:
        works, ids = self._engine.ask("ps", "--quiet", *flags, f"--filter=label={LABEL}={self._marker}")
        return ids.split() if works else []

    def _bash(self, script: str, argument: str) -> list[str]:
        command = ["bash", "--norc", "-c", _FIND + script, self._marker, argument]
        containers = [self._name] if self._name else self._containers()
        answers = [self._engine.ask("exec", f"--env={processes.MARKER}=", each, *command) for each in containers]
        return [answer for works, answer in answers if works]
