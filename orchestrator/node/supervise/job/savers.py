"""Finds the processes of a job that may save on TERM, so that a stop can signal those alone.

TERM to anything else would spoil the save. A rank raises as soon as one of its data loader's workers dies, torchrun
kills its ranks 30 s after its own TERM, and a rank cannot print once the `tee` behind it has gone.
"""

from __future__ import annotations

from typing import Collection, Iterable, NamedTuple

from ...runtime.processes import ProcessInfo

_SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "ash")
_WRAPPERS = ("timeout", "uv", "sudo")  # they handle TERM only to pass it on, and `timeout` does so to its whole group
# These end by themselves when their command has. On TERM, `tee` would break the command's pipe, and `timeout` would
# repeat the signal to all that a handler has started.
FOLLOWERS = ("tee", "timeout")
_TORCHRUN = "pt_elastic"  # the name that it gives itself
_DATA_LOADER = "pt_data_worker"  # PyTorch gives its workers this name, and a handler that only ends them


class Savers(NamedTuple):
    """Whom to signal when a stop begins. With no `pids`, nothing in the job could save."""

    pids: list[int]  # they get TERM
    shells: list[int]  # those above them are suspended, or `train && upload` would go on after an exit with 0


def find(processes: Iterable[ProcessInfo], ranks: Collection[int]) -> Savers:
    """Choose among a job's processes. `ranks` are the pids that the hook has seen in a process group.

    Without those, the search starts at the processes that a launcher has given a rank, or else at the job's shell.
    """
    tree = _Tree(processes)
    known = [tree.by_pid[pid] for pid in ranks if pid in tree.by_pid]
    if known:
        savers = [each for each in known if each.handles_term]
    else:
        savers = [saver for start in tree.launched() or tree.roots for saver in tree.savers_from(start)]

    pids = {each.pid for each in savers if each.name not in FOLLOWERS}
    shells = {above.pid for each in savers for above in tree.ancestors(each) if above.name in _SHELLS}
    return Savers(pids=sorted(pids), shells=sorted(shells - pids))


def idle_launchers(processes: Collection[ProcessInfo]) -> set[int]:
    """Return each torchrun that has no rank left. It may wait five minutes for the other nodes', deaf to TERM."""
    parents = {each.parent for each in processes}
    return {each.pid for each in processes if each.name == _TORCHRUN and each.pid not in parents}


class _Tree:
    """A job's processes, without the workers of data loaders."""

    def __init__(self, processes: Iterable[ProcessInfo]) -> None:
        self.by_pid = {each.pid: each for each in processes if each.name != _DATA_LOADER}
        self.roots = [each for each in self.by_pid.values() if each.parent not in self.by_pid]
        self._children: dict[int, list[ProcessInfo]] = {}
        for each in self.by_pid.values():
            self._children.setdefault(each.parent, []).append(each)

    def ancestors(self, process: ProcessInfo) -> list[ProcessInfo]:
        found = []
        while process.parent in self.by_pid:
            process = self.by_pid[process.parent]
            found.append(process)
        return found

    def launched(self) -> list[ProcessInfo]:
        """Return the processes that were started with another local rank than their parent has."""
        found = []
        for each in self.by_pid.values():
            parent = self.by_pid.get(each.parent)
            if parent and each.local_rank and each.local_rank != parent.local_rank:
                found.append(each)
        return found

    def savers_from(self, process: ProcessInfo) -> list[ProcessInfo]:
        """Return the topmost programs that handle TERM, from this process down."""
        is_shell = process.name in _SHELLS
        if process.handles_term and not is_shell and process.name not in (*_WRAPPERS, _TORCHRUN):
            return [process]
        below = [saver for child in self._children.get(process.pid, []) for saver in self.savers_from(child)]
        if not below and is_shell and process.handles_term:
            return self._family(process)  # a shell runs its trap only once the command that it waits for has ended
        return below

    def _family(self, process: ProcessInfo) -> list[ProcessInfo]:
        found = [process]
        for each in found:
            found.extend(self._children.get(each.pid, []))
        return found
