"""What there is of an attempt on this node, whatever has become of its supervisor and its files; and ending it."""

from __future__ import annotations

import json
import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Iterator, Sequence

from .. import sysfs
from ..convert import dumps, from_json
from ..protocol import Refusal
from ..protocol.runs import FINAL, Cause, NodeState, Order, Reason, Report, Sequel, Verb, Where
from ..runtime import processes
from ..threads import within
from . import logfile, store
from .store import AttemptFiles

if TYPE_CHECKING:
    from ..runtime.containers import ContainerProcesses

DISK_PATIENCE = 10.0
_ANSWER_PATIENCE = 3.0
_PATIENCE_BEFORE_KILLING = 8.0
_FROZEN = Report(frozen=True)


def living(node: str, run: str | None = None) -> set[Where]:
    """The attempts that have a supervisor here or, for one run, any process. This reads no disk."""
    found = set()
    for name in [name for name, _ in store.abstract_sockets(AttemptFiles.SOCKETS)] + (
        processes.markers() if run else []
    ):
        its_run, number, _ = [*name.split("/", 2), "", ""][:3]
        if number.isdigit() and run in (None, its_run):
            files = AttemptFiles("", Where(its_run, node, int(number)))
            found |= {files.where} if name in (files.socket_name, files.marker) else set()
    return found


def connect(files: AttemptFiles, orders: Sequence[Order], patience: float = _ANSWER_PATIENCE) -> socket.socket | None:
    """Sends the orders, and asks for reports. None means that no supervisor lives; a frozen one is a time-out."""
    connection, deadline = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), time.monotonic() + patience
    connection.settimeout(patience)
    try:
        while True:
            with suppress(BlockingIOError):  # its backlog is full
                connection.connect(files.address)
                break
            if time.monotonic() > deadline:
                raise socket.timeout
            time.sleep(0.05)
        if store.same_user(connection):
            for order in (*orders, Order(Verb.WATCH)):
                connection.send(dumps(order))
            return connection
    except ConnectionError:
        pass
    except BaseException:
        connection.close()
        raise
    connection.close()
    return None


def reports(connection: socket.socket) -> Iterator[Report | None]:
    """The supervisor's latest report whenever there is a new one, and None whenever it has only written output."""
    patience = connection.gettimeout()
    with connection, suppress(ConnectionError):
        while True:
            connection.settimeout(patience)
            messages = [connection.recv(store.MAX_MESSAGE)]
            connection.setblocking(False)
            with suppress(OSError):
                while messages[-1]:
                    messages.append(connection.recv(store.MAX_MESSAGE))
            found = [message for message in messages if message.startswith(b"{")]
            yield from_json(Report, json.loads(found[-1])) if found else None
            if not messages[-1]:
                return


def ask(files: AttemptFiles, orders: Sequence[Order] = (), patience: float = _ANSWER_PATIENCE) -> Report | None:
    """None where no supervisor lives."""
    try:
        connection = connect(files, orders, patience)
        return next(filter(None, reports(connection)), None) if connection else None
    except socket.timeout:
        return _FROZEN


def report(files: AttemptFiles, orders: Sequence[Order] = ()) -> Report:
    return ask(files, orders) or without_supervisor(files)


def without_supervisor(files: AttemptFiles) -> Report:
    saved, exists = within(DISK_PATIENCE, lambda: (files.saved(), os.path.isdir(files.folder)))
    saved = replace(saved, sequel=Sequel.NONE) if saved.sequel is Sequel.POSSIBLE else saved
    if saved.state in FINAL:
        return saved
    boot = sysfs.boot_id()
    rebooted = saved.boot not in ("", boot)
    saved = replace(saved, state=NodeState.UNKNOWN, lost=True, absent=not exists, boot=boot, rebooted=rebooted)
    return replace(saved, processes=count(files.marker, saved))


def count(marker: str, report: Report) -> int:
    inside = in_container(report)
    return inside.signal("0") if inside else len(pids(marker, report))


def pids(marker: str, report: Report) -> list[int]:
    return processes.marked(marker, dict([report.shell]) if report.shell else None)


def in_container(report: Report) -> ContainerProcesses | None:
    if not report.container:
        return None
    from ..runtime.containers import ContainerProcesses

    return ContainerProcesses(*report.container)


def end(files: AttemptFiles, cause: Cause, grace: float | None, force: bool = False) -> None:
    """Returns once nothing of the attempt is left, or raises Refusal."""
    supervised = any(name == files.socket_name for name, _ in store.abstract_sockets(AttemptFiles.SOCKETS))
    adopted = _end_supervisor(files, [Order(Verb.STOP, cause, force), Order(Verb.LEAVE)])
    grace, saved = 0 if force else grace, Report()
    with suppress(OSError):
        saved = within(DISK_PATIENCE, files.saved)
    unrecorded = saved.state not in FINAL
    if unrecorded and cause.on_purpose and saved.started and not supervised and not count(files.marker, saved):
        cause = Cause(Reason.LOST, files.where.node)  # it had failed before anyone asked it to stop
    inside = in_container(saved) if unrecorded or saved.survivors else None
    if inside:
        saved = replace(saved, kept_results=inside.stop(grace) or saved.kept_results)
    known = {**adopted, **dict([saved.shell] if saved.shell else [])}
    survivors = processes.terminate(lambda: processes.marked(files.marker, known), grace)
    if survivors or (inside and inside.signal("0")):
        which = f"process {', '.join(map(str, survivors))}" if survivors else "its container"
        raise Refusal(f"{which} survives KILL", "It is stuck in a driver or on a disk; reboot the node.")
    if unrecorded:
        rebooted = saved.boot not in ("", sysfs.boot_id())
        saved = replace(saved, state=NodeState.STOPPED, cause=cause, lost=True, frozen=bool(adopted), rebooted=rebooted)
    if saved.survivors or (unrecorded and not ask(files)):
        with suppress(OSError):
            log = logfile.LogFile(files.folder)
            within(DISK_PATIENCE, lambda: files.save(replace(saved, entries=len(log), survivors=())))


def _end_supervisor(files: AttemptFiles, orders: list[Order]) -> dict[int, int | None]:
    """One that is frozen is killed. Returns the processes that it then leaves, with their start times."""
    parting = time.monotonic() + 2  # a stalled disk can keep it long after the job's end
    while answer := ask(files, orders, _PATIENCE_BEFORE_KILLING):
        if answer.frozen:
            sockets = store.abstract_sockets(AttemptFiles.SOCKETS)
            holders = processes.holding({inode for name, inode in sockets if name == files.socket_name})
            if not holders:
                raise Refusal("its supervisor does not answer, and belongs to another user")
            left = {pid: processes.start_time(pid) for pid in processes.family(holders)}
            processes.send(holders, signal.SIGKILL)
            return left
        if answer.state not in FINAL:
            parting = time.monotonic() + 2
        elif time.monotonic() > parting:
            break
        time.sleep(0.03)
    return {}
