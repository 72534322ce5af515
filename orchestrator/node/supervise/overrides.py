"""Finds where a job departs from the plan's NNODES, NODE_RANK and MASTER_ADDR. `run/overrides.py` judges that.

A script can set them in any way, so they are read from the process that uses them: its flags and its environment.
"""

from __future__ import annotations

import os
from typing import Mapping, Sequence

from ..protocol.overrides import LOOPBACK, Override
from ..runtime import processes
from . import rendezvous

NAMES = ("NNODES", "NODE_RANK", "MASTER_ADDR")
_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_TORCHRUN_SWITCHES = (
    "--standalone",
    "--module",
    "-m",
    "--no-python",
    "--run-path",
    "--use-env",
    "--virtual-local-rank",
)
_FLAGS = {  # torchrun's and accelerate's; of two for one name, the later wins
    "--nnodes": "NNODES",
    "--num-machines": "NNODES",
    "--node-rank": "NODE_RANK",
    "--machine-rank": "NODE_RANK",
    "--master-addr": "MASTER_ADDR",
    "--main-process-ip": "MASTER_ADDR",
    "--rdzv-endpoint": "MASTER_ADDR",
}


def of_setup(values: Sequence[str], planned: Mapping[str, str]) -> tuple[Override, ...]:
    """Takes the values that `NAMES` had after `setup`."""
    found = [Override(name, value, f"{name}={value}", in_setup=True) for name, value in zip(NAMES, values)]
    return _departures(found, planned)


def of_processes(pids: list[int], planned: Mapping[str, str]) -> tuple[Override, ...] | None:
    """Reads the job's launcher, or else its first process that has loaded torch. Returns None if there is neither."""
    for pid in pids:
        words = processes.read(pid, "cmdline").decode(errors="replace").split("\0")
        if _launcher_arguments(words) is not None:
            return of_process(words, _environment(pid), planned)
    for pid in pids:
        if rendezvous.uses_torch([pid]):
            return of_process([], _environment(pid), planned)
    return None


def of_process(words: Sequence[str], env: Mapping[str, str], planned: Mapping[str, str]) -> tuple[Override, ...]:
    """Takes a process's command line and environment."""
    arguments = _launcher_arguments(words)
    prefix = "" if arguments is None else "PET_"  # torchrun reads these, and not the plain names
    values = {name: env.get(prefix + name, "") for name in NAMES}
    written = {name: f"{prefix}{name}={values[name]}" for name in NAMES}
    flags = _flags(arguments or [])
    for flag, name in _FLAGS.items():
        if flag in flags:
            spelling, value = flags[flag]
            values[name] = value.rsplit(":", 1)[0] if flag == "--rdzv-endpoint" else value
            written[name] = f"{spelling} {value}"
    for name in NAMES:
        if values[name] == env.get(name):  # the flag only passes the variable on
            written[name] = f"{name}={values[name]}"
    if "--standalone" in flags:
        values["MASTER_ADDR"] = "localhost"
        written["MASTER_ADDR"] = "--standalone"
    if "--standalone" in flags or flags.get("--rdzv-backend", ("", "static"))[1] != "static":
        values["NODE_RANK"] = ""  # the rendezvous hands out the ranks
    return _departures([Override(name, values[name], written[name]) for name in NAMES], planned)


def _departures(found: list[Override], planned: Mapping[str, str]) -> tuple[Override, ...]:
    if LOOPBACK.fullmatch(planned.get("MASTER_ADDR", "")):  # the nodes are one machine, which has many such names
        found = [each for each in found if each.written == "--standalone" or not LOOPBACK.fullmatch(each.value)]
    return tuple(each for each in found if each.value and each.value != planned.get(each.name))


def _launcher_arguments(words: Sequence[str]) -> Sequence[str] | None:
    """What follows `python torchrun`, `python -m torch.distributed.run` or `python accelerate launch`."""
    if not words or not os.path.basename(words[0]).startswith("python"):
        return None
    for index, word in enumerate(words[1:], start=1):
        program = os.path.basename(word)
        if program in _TORCHRUN:
            return words[index + 1 :]
        if program == "accelerate" and "launch" in words[index + 1 : index + 2]:
            return words[index + 2 :]
        if not word.startswith("-"):
            break
    return None


def _flags(arguments: Sequence[str]) -> dict[str, tuple[str, str]]:
    """The launcher's own flags, which end at the script, each with its spelling and its value."""
    flags = {}
    rest = list(arguments)
    while rest and rest[0].startswith("-"):
        spelling, equals, value = rest.pop(0).partition("=")
        flag = spelling.replace("_", "-")
        takes_next = rest and not rest[0].startswith("-") and not rest[0].endswith(".py")
        if takes_next and not equals and flag not in _TORCHRUN_SWITCHES:
            value = rest.pop(0)
        flags[flag] = (spelling, value)
    return flags


def _environment(pid: int) -> dict[str, str]:
    entries = processes.read(pid, "environ").decode(errors="replace").split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
