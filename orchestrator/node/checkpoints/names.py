"""Which names are checkpoints, and which is the newer. Pure."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Iterable

BOOKS = ".orch-sync-copies"  # beside the checkpoints: `start.json`, and NAME/ with `seal.json`, `safe` and RANK/


def order(name: str) -> tuple[list[int], str]:
    return [int(digits) for digits in re.findall("[0-9]+", name)], name


def fits(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) and "/" not in name and name[:1] not in ("", ".")


def oldest_first(pattern: str, names: Iterable[str]) -> list[str]:
    """Beside `checkpoint-100`, neither `checkpoint-best` nor `checkpoint-100-merged` is one."""
    found = {name for name in names if fits(pattern, name)}
    numbered = re.escape(pattern).replace(r"\*", "[0-9]+")
    plain = {name for name in found if re.fullmatch(numbered, name)}
    return sorted(plain or [name for name in found if order(name)[0] or "*" not in pattern], key=order)


def inside(path: str) -> str:
    """A file's path within its checkpoint."""
    return path.partition("/")[2]


def copy_of(path: str, rank: int) -> str:
    return f"{BOOKS}/{path.partition('/')[0]}/{rank}/{path}"
