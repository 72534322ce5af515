"""The supervisor's process: it runs one attempt after another, and holds what outlasts each."""

from __future__ import annotations

import json
import os
import signal
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Callable, NamedTuple

from .. import sockets
from ..convert import dumps, from_json
from ..protocol import Refusal
from ..protocol.runs import ATTEMPT, STEP, CopierNews, CopierOrder, Manifest, Rules, Spec
from ..runtime import processes
from ..threads import within
from . import claims, marks, store
from .links import Links
from .loop import Loop
from .presence import DISK_PATIENCE
from .store import AttemptFiles

Work = Callable[[Spec, socket.socket, socket.socket], None]  # with its listener, and its end of the line
_NICENESS = 10  # of the copier; lower still, and a job that uses every core would keep it from working at all


class Assignment(NamedTuple):
    files: AttemptFiles
    spec: Spec
    manifest: Manifest
    listener: socket.socket


class CopierLine:
    """To the copier of checkpoints, which ends when this closes."""

    def __init__(self, spec: Spec, attempts_listener: socket.socket, work: Work) -> None:
        """Forks it, so this comes before the supervisor's own fork: a child would count as one of the job's."""
        self.news = CopierNews()
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, sockets.listen(spec.address, spec.port + 1) as listener:
            self.port = listener.getsockname()[1]
            if not os.fork():
                try:
                    for unneeded in (self._socket, attempts_listener, *claims.held.values()):
                        unneeded.close()
                    processes.adopt_orphans("orch-copier", False)
                    os.nice(_NICENESS)
                    work(spec, listener, theirs)
                finally:
                    os._exit(0)

    def listen(self, loop: Loop) -> None:
        def hear() -> None:
            with suppress(OSError, ValueError):
                self.news = from_json(CopierNews, json.loads(self._socket.recv(store.MAX_MESSAGE)))
                return
            loop.forget(self._socket.fileno())
            gone = "its copier of checkpoints has gone"
            self.news = replace(self.news, trouble=gone, attempt=1 << 62, refusal=gone)

        loop.watch(self._socket.fileno(), hear)

    def tell(self, order: CopierOrder) -> None:
        with suppress(OSError):
            self._socket.send(dumps(order), socket.MSG_DONTWAIT)

    def close(self, loop: Loop) -> None:
        loop.forget(self._socket.fileno())
        self._socket.close()


class Process:
    def __init__(self, state_dir: str, spec: Spec, copier: CopierLine | None) -> None:
        self.loop, self.copier, self._state_dir = Loop(), copier, state_dir
        self.links = Links(self.loop, spec)
        self.copier_places: tuple[tuple[str, int], ...] = ()
        self.signalled = False
        if copier:
            copier.listen(self.loop)
        wakeups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.loop.watch(wakeups, lambda: os.read(wakeups, 4096))
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "signalled", True))

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def tell_copier(self, order: CopierOrder) -> None:
        if self.copier:
            self.copier.tell(order)

    def close_copier(self) -> None:
        if self.copier:
            self.copier.close(self.loop)

    def follow(self, last: Assignment, rules: Rules, now: float) -> Assignment | None:
        """Takes the next attempt's place, as arming does: the socket first, and then a look at the stop mark."""
        where = replace(last.files.where, attempt=last.files.where.attempt + 1)
        files = AttemptFiles(self._state_dir, where)
        manifest = replace(last.manifest, attempt=where.attempt, attempt_created=now)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with suppress(OSError, Refusal):
            listener.bind(files.address)
            listener.listen(64)
            mark = within(DISK_PATIENCE, lambda: store.mark(self._state_dir, where.run, where.node))
            if not marks.forbids(mark, manifest.generation):
                within(DISK_PATIENCE, lambda: files.create(manifest))
                return Assignment(files, replace(last.spec, rules=rules), manifest, listener)
        listener.close()
        return None


def for_attempt(spec: Spec, number: int, checkpoint: str) -> Spec:
    """The job that the controller gave, with nothing changed but the attempt's number and its checkpoint."""
    env = {
        **spec.environment.env,
        "ORCH_ATTEMPT": str(number),
        **({"ORCH_CHECKPOINT": checkpoint} if checkpoint else {}),
    }
    step = checkpoint.rpartition("-")[2]
    command = spec.again.resumed.replace(STEP, step) if step.isdigit() and spec.again.resumed else spec.again.command
    return replace(
        spec,
        command=command.replace(ATTEMPT, str(number)) or spec.command,
        environment=replace(spec.environment, env=env),
    )
