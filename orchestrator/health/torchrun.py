"""Flags of torchrun, typed for another cluster or for one machine, that override the plan and would hang the job."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import dropwhile

from orchestrator.errors import InputError
from orchestrator.events import Reporter
from orchestrator.inventory.model import Job
from orchestrator.node.launcher_flags import launcher_of
from orchestrator.node.protocol.overrides import LOOPBACK
from orchestrator.shell_text import simple_commands
from orchestrator.text import count

_FIX = "Take it out: orch gives torchrun each node's own values."


def check(job: Job, nnodes: int, reporter: Reporter) -> None:
    """Refuses only a lone `torchrun --standalone`, which waits for the other nodes on each node's own loopback."""
    commands = [] if job.template else simple_commands(job.command)
    for flags in filter(None, map(_flags, commands)):
        if "--standalone" in flags and "--nnodes" not in flags and nnodes > 1:
            message = f"with `torchrun --standalone`, each of the {nnodes} nodes would wait for the others on localhost"
            fix = "Take --standalone out. For separate jobs on each node, add --nnodes=1."
            if len(commands) == 1 and "NNODES" not in f"{job.setup} {job.command}":
                raise InputError(message, fix)
            reporter.warn(message, fix)
        for doubt in _doubts(flags, nnodes):
            reporter.warn(f"the command has torchrun {doubt}", _FIX)


def _doubts(flags: dict[str, str], nnodes: int) -> Iterator[str]:
    told = flags.get("--nnodes", "")
    if told.isdecimal() and told.lstrip("0") != str(nnodes):
        yield f"--nnodes {told}, but the job has {count(nnodes, 'node')}"
    elif nnodes > 1 and "--standalone" not in flags:
        static = flags.get("--rdzv-backend", "static") == "static"
        if static and flags.get("--node-rank", "").isdecimal():
            yield f"--node-rank {flags['--node-rank']}, so every node would take that rank"
        place = "--rdzv-endpoint" if "--rdzv-endpoint" in flags else "--master-addr"
        host = re.sub(r"(?<!:):[^:]*$", "", flags.get(place, ""))  # without its port
        if LOOPBACK.fullmatch(host):
            yield f"{place} {flags[place]}, so each node would look for rank 0 on itself"


def _flags(words: list[str]) -> dict[str, str]:
    """Returns the value of each of torchrun's flags, or nothing if the words run another program."""
    command = list(dropwhile(re.compile(r"exec$|\w+=").match, words))
    launcher = launcher_of(command)
    if not launcher or not launcher.is_torchrun:
        return {}
    return {name: flag.value for name, flag in launcher.flags.items()}
