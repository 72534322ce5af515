"""Deletes the files of runs that have ended, for `orch clean`."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from functools import partial

from ...protocol import Refusal
from ...protocol.orders import Removal, RemoveRuns
from ...protocol.runs import FINAL, RESTART, Report
from ...rpc.helper import Call
from ...runtime import processes
from ...threads import spread, within
from .. import store
from ..store import DISK_PATIENCE, AttemptFiles, RunFiles
from . import attempt_client, runs, supervisor_client


def remove(call: Call, request: RemoveRuns) -> dict[str, Removal]:
    """Delete the runs that have ended. One that cannot be deleted keeps no other from it."""
    activity = _Activity()
    removals = {}
    ended = []
    for run in request.runs:
        files = RunFiles(call.state_dir, run, request.node)
        try:
            reports = within(DISK_PATIENCE, partial(_saved_reports, files))
            if activity.may_be_of(files, reports):
                reports = _end_what_is_left(files)
        except Refusal as refusal:
            removals[run] = Removal(refusal=str(refusal))
        else:
            removals[run] = Removal(kept_results=[report.kept_results for report in reports if report.kept_results])
            ended.append(files)
    spread(_delete, ended, for_a_thread=4)
    return removals


class _Activity:
    """What runs on this machine. To look through its processes once for each run would take most of the time."""

    def __init__(self) -> None:
        names = [name for name, _ in store.abstract_sockets(AttemptFiles.SOCKETS)] + processes.markers()
        self._runs = {name.partition("/")[0] for name in names}
        self._processes = {(pid, started) for pid, (_, started) in processes.table().items()}

    def may_be_of(self, files: RunFiles, reports: list[Report]) -> bool:
        """False if the run has ended cleanly, and has neither a supervisor nor a process."""
        if files.run in self._runs or supervisor_client.ask(files):
            return True
        return any(each.state not in FINAL or each.survivors or each.shell in self._processes for each in reports)


def _saved_reports(files: RunFiles) -> list[Report]:
    numbers = sorted(where.attempt for where in store.stored_attempts(files.state_dir, files.node, files.run))
    return [files.attempt(number).saved() for number in numbers]


def _end_what_is_left(files: RunFiles) -> list[Report]:
    """End the run's supervisor and stray processes, and return its reports. Raises Refusal if it is live."""
    attempts = runs.known(files.state_dir, files.node, files.run)
    if not all(attempt_client.report(each).over for each in attempts):
        raise Refusal(f"run {files.run} is still live here")
    orphans = supervisor_client.call_off(files, RESTART)  # it may still be waiting for its peers
    runs.end_leftovers(files, RESTART, 0, orphans)
    return [each.saved() for each in attempts]


def _delete(files: RunFiles) -> None:
    shutil.rmtree(files.folder, ignore_errors=True)
    with suppress(OSError):  # other nodes share this home
        os.rmdir(os.path.dirname(files.folder))
