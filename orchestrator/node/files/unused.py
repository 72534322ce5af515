"""Removes a workdir that orch filled and no run has used, such as that of a refused launch."""

from __future__ import annotations

import os
from contextlib import suppress

from ..protocol.snapshots import RemoveUnused
from ..rpc.helper import Call
from ..supervise import store
from . import ledger, live_runs, trees
from .cache import Cache


def remove(call: Call, request: RemoveUnused) -> None:
    """Removes the files that are still as orch put them, and the folders that are then empty."""
    root = trees.absolute(request.workdir)
    if any(live_runs.by_mark(live_runs.mark_path(root, run="", digest="", token=""))) or _has_process(root):
        return
    cache = Cache(call.state_dir)
    puts = cache.ledger(root)
    ledger.recheck(puts, root, cache.ledger_checked_at(root))
    for path, put in sorted(puts.items(), reverse=True):
        place = os.path.join(root, path)
        with suppress(OSError):
            if not put.matches(trees.describe(place, path)):
                continue
            if put.entry.kind == trees.FOLDER:
                os.rmdir(place)
            else:
                os.unlink(place)
    if os.path.isdir(root) and set(os.listdir(root)) <= {trees.BOOKS}:
        for folder, _, _ in os.walk(root, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)


def _has_process(root: str) -> bool:
    """True if some process works in the folder, as a command of `orch exec --in-job` does."""
    inside = os.path.join(os.path.realpath(root), "")
    for pid in filter(str.isdigit, store.names("/proc")):
        with suppress(OSError):
            if os.path.join(os.readlink(f"/proc/{pid}/cwd"), "").startswith(inside):
                return True
    return False
