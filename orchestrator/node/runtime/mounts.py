"""The node's folders that a container sees."""

from __future__ import annotations

import os
import re
from typing import NamedTuple, Sequence


class Mount(NamedTuple):
    source: str  # a path of the node, or the name of one of the engine's volumes
    target: str
    writable: bool = True

    @property
    def flag(self) -> str:
        return f"--volume={self.source}:{self.target}{'' if self.writable else ':ro'}"


def is_below(path: str, folder: str) -> bool:
    """Or the folder itself."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def volume_flag(volume: str) -> str:
    """The flag for an entry of `container.volumes`, whose source may start with ~."""
    source, colon, rest = volume.partition(":")
    return f"--volume={os.path.expanduser(source)}{colon}{rest}"


def named_in(flags: Sequence[str]) -> list[Mount]:
    """What `-v`, `--volume` and `--mount` ask for."""
    found = []
    for flag, following in zip(flags, [*flags[1:], ""]):
        match = re.fullmatch(r"(-v|--volume(?==|$)|--mount(?==|$))=?(.*)", flag)
        if not match:
            continue
        if match[1] == "--mount":
            fields = dict(field.partition("=")[::2] for field in (match[2] or following).split(","))
            source = fields.get("source") or fields.get("src", "")
            target = fields.get("target") or fields.get("destination") or fields.get("dst", "")
            writable = fields.get("readonly", fields.get("ro", "false")) in ("false", "0")
        else:
            source, target, options = [*(match[2] or following).split(":"), "", ""][:3]
            source, target, writable = source if target else "", target or source, "ro" not in options.split(",")
        found.append(Mount(source, os.path.normpath(target), writable))
    return found
