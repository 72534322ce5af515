"""Reads and rewrites pointers: files such as `latest`, which name the newest checkpoint or its step."""

from __future__ import annotations

import posixpath
import re

from ...protocol.copying import Pointer
from ...protocol.series import Series
from . import names

# Of DeepSpeed, Megatron and verl, detectron2, and ms-swift.
_KNOWN = ("latest", "latest_checkpointed_iteration.txt", "last_checkpoint", "last-checkpoint")
# Megatron trusts this file before its pointer, so a pointer that is turned back takes it along.
COMPANIONS = {"latest_checkpointed_iteration.txt": "latest_train_state.pt"}


def declared(series: Series) -> str:
    """Return the pointer's file name if `done` is one."""
    return series.done[len("../") :] if series.done.startswith("../") else ""


def file_names(series: Series) -> tuple[str, ...]:
    """Return the names that a pointer may have: the job's own, and those of the known frameworks."""
    own = declared(series)
    if not own:
        return _KNOWN
    return (own, *(name for name in _KNOWN if name != own))


def path_beside(name: str, file_name: str) -> str:
    return posixpath.join(posixpath.dirname(name), file_name)


def names_it(series: Series, pointer: Pointer, name: str) -> bool:
    """True if the pointer gives this checkpoint's name or step."""
    target = _target(pointer)
    if target.isdecimal() and int(target) == names.step(series.pattern, name):
        return True
    return target == posixpath.basename(name)


def names_later(series: Series, pointer: Pointer, name: str) -> bool:
    """True if the pointer gives a later checkpoint than this one."""
    target = _target(pointer)
    if target.isdecimal():
        return int(target) > (names.step(series.pattern, name) or 0)
    other = path_beside(name, target)
    return names.fits(series.pattern, other) and names.is_later(series.pattern, other, name)


def is_about_checkpoints(series: Series, path: str, pointer: Pointer) -> bool:
    """False for a file that only happens to have a pointer's name."""
    target = _target(pointer)
    is_declared = posixpath.basename(path) == declared(series)
    return is_declared or not target or target.isdecimal() or names.fits(series.pattern, path_beside(path, target))


def turned_to(series: Series, model: Pointer, name: str) -> Pointer:
    """Return a pointer to `name` in the form that the job writes."""
    if names_it(series, model, name):
        return Pointer(model.text, model.is_link)
    old = _target(model)
    new = str(names.step(series.pattern, name)) if old.isdecimal() else posixpath.basename(name)
    return Pointer(re.sub(rf"{re.escape(old)}(?=/?\s*$)", lambda _: new, model.text, count=1), model.is_link)


def _target(pointer: Pointer) -> str:
    return posixpath.basename(pointer.text.strip().rstrip("/"))
