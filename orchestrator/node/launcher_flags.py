"""Reads the flags of torchrun and of `accelerate launch` from a command line."""

from __future__ import annotations

import os
from typing import NamedTuple, Sequence

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
# torchrun's flags that take no value.
_SWITCHES = ("--standalone", "--module", "-m", "--no-python", "--run-path", "--use-env", "--virtual-local-rank")


class Flag(NamedTuple):
    spelling: str  # as it was typed, such as --node_rank
    value: str


class Launcher(NamedTuple):
    is_torchrun: bool
    flags: dict[str, Flag]  # by the spelling with dashes, such as --node-rank


def launcher_of(words: Sequence[str]) -> Launcher | None:
    """Returns the launcher that these words run, by its name or through Python, or None for another program."""
    is_python = bool(words) and os.path.basename(words[0]).startswith("python")
    rest = list(words[1:] if is_python else words)
    while is_python and rest and rest[0].startswith("-"):
        rest.pop(0)
    if not rest:
        return None
    program = os.path.basename(rest[0])
    if program in _TORCHRUN:
        return Launcher(is_torchrun=True, flags=_flags(rest[1:]))
    if program == "accelerate" and rest[1:2] == ["launch"]:
        return Launcher(is_torchrun=False, flags=_flags(rest[2:]))
    return None


def _flags(arguments: Sequence[str]) -> dict[str, Flag]:
    """Returns the launcher's own flags, which end at the script."""
    flags = {}
    rest = list(arguments)
    while rest and rest[0].startswith("-"):
        spelling, equals, value = rest.pop(0).partition("=")
        name = spelling.replace("_", "-")
        takes_next = rest and not rest[0].startswith("-") and not rest[0].endswith(".py")
        if takes_next and not equals and name not in _SWITCHES:
            value = rest.pop(0)
        flags[name] = Flag(spelling, value)
    return flags
