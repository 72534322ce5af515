"""Compiles all that a launch imports into one file, for `stage.preload`."""

from __future__ import annotations

import marshal
import sys

from . import store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LAUNCH_PATH = ("helper", "facts", "probes", "attempts", "supervisor")


def save(path: str) -> None:
    """Also imports them. A file that cannot be written costs only time."""
    for name in _LAUNCH_PATH:
        __import__(f"{__package__}.{name}")
    modules: dict[str, Any] = dict(sys.modules)  # in the order in which they finished: each after what it imports
    names = [name for name in modules if name.startswith(f"{__package__}.") and name != __name__]
    compiled = [(name.rpartition(".")[2], modules[name].__loader__.get_code(name)) for name in names]
    try:
        store.write_bytes(path, marshal.dumps(compiled))
    except OSError:
        pass
