"""The process beside a supervisor that answers for the node's disk. Rank 0's also restores and replicates for all.

It is a process of its own, so that its faults do not reach the job, and its large copies have low priority. When the
run has ended, it stays until the last checkpoint is safe.
"""

from __future__ import annotations

import json
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Iterator

from ... import peers
from ...convert import dumps, from_json
from ...protocol import Refusal
from ...protocol.checkpoints import AskCopier
from ...protocol.copying import CopierNews, CopierOrder, Copying, Resumption
from ...threads import in_background
from .. import restore
from ..chooser.choice import Criteria
from ..disk import container_access, handlers
from ..disk.read_ahead import read_ahead
from ..manifests import names
from .network import CopierPool, describe_error, while_working
from .replication_loop import ReplicationLoop, pause_between_scans

_ORDER_PATIENCE = 600.0  # for its own supervisor to tell of an attempt that another node's has told of
_HEARTBEAT = 0.5
_SLOWEST_HEARTBEAT = 2.0  # where the backup store is large, or its disk is slow
_HAND_OVER_PATIENCE = 15.0  # for the next attempt to ask a node that is shutting down for its files
_LINGER = 3.0  # after the run, a copier that rank 0's has not asked for so long leaves


class Copier:
    """Follows the supervisor's orders, and answers the other nodes' copiers on `listener`."""

    def __init__(self, node: str, copying: Copying, listener: socket.socket, supervisor: socket.socket) -> None:
        self._node = node
        self._copying = copying
        self._series = copying.series
        self._supervisor = supervisor
        self._pool = CopierPool(node, copying)

        self._order = CopierOrder()
        self._ordered = threading.Condition()
        self._resumption = copying.first  # this node's, for the attempt of `_order`
        self._had = copying.had or copying.first.name  # the run's last checkpoint, in case its disks are lost
        self._had_sound = ""  # one that was known to be sound, in case a rollback finds it gone
        self._planning = threading.Lock()
        self._planned: tuple[int, dict[str, Resumption] | Refusal] = (0, {})
        self._replication: ReplicationLoop | None = None
        self._job_epoch = 0  # of the last job that ran here
        self._is_dismissed = threading.Event()
        self._news = CopierNews()
        self._telling = threading.Lock()
        peers.Server(listener, copying.credentials, self._answer, yields=True)

    def run(self) -> None:
        """Follow the supervisor's orders until it has gone."""
        in_background(self._keep_heartbeat)
        while message := self._receive():
            order = from_json(CopierOrder, json.loads(message))
            if order.finish:
                self._finish()
                return
            if order.hand_over:
                self._hand_over()
                return
            if order.loss:
                if self._replication and order.loss.attempt == self._order.attempt:
                    self._replication.note_loss(order.loss)
                continue
            with self._ordered:
                self._order = order
                self._pool.places = order.places
                self._ordered.notify_all()
            if order.resume:
                self._stop_replication()
                in_background(self._resume, order)
            if order.begin:
                in_background(self._begin, order)
        self._stop_replication()

    def _receive(self) -> bytes:
        try:
            return self._supervisor.recv(1 << 20)
        except ConnectionResetError:  # the supervisor has left news unread; its last order may still be waiting
            return self._supervisor.recv(1 << 20)

    def _tell(self, **changes: Any) -> None:
        """Change some fields of the news, and send the news to the supervisor if it differs."""
        with self._telling, suppress(OSError):
            news = self._news
            self._news = replace(self._news, **changes)
            if self._news.checkpoint:
                self._had = self._news.checkpoint.path
            if news != self._news:
                self._supervisor.send(dumps(self._news))

    def _answer(self, message: Any) -> Iterator[tuple[Any, bytes]]:
        """Answer another node's copier."""
        request = from_json(AskCopier, message)
        if request.resume:
            return while_working(lambda: self._plan(request.resume)[request.node])
        if request.leave:
            threading.Timer(0.05, self._is_dismissed.set).start()  # once this answer is on its way
            return while_working(lambda: None)
        return self._pool.answer(request)

    # Before an attempt.

    def _resume(self, order: CopierOrder) -> None:
        """Get this node's part of the plan for an attempt from rank 0, and report it to the supervisor."""
        refusal = ""
        try:
            if order.members[0] == self._node:
                own = self._plan(order.attempt)[self._node]
            else:
                asked = AskCopier(resume=order.attempt, node=self._node)
                own = from_json(Resumption, self._pool.ask_copier(order.members[0], asked))
        except Exception as error:
            own = Resumption()
            refusal = describe_error(error)
        if order.attempt == self._order.attempt:
            self._resumption = own
            self._had = own.name or self._had
            variables = names.variables(self._series.seen_as, self._series.pattern, own.name)
            self._tell(
                attempt=order.attempt,
                name=own.name,
                variables=variables,
                has_older=own.has_older,
                notes=own.notes,
                refusal=refusal,
            )
            start = own.begin.start if own.begin else None
            has_own_disk = start is not None and len(start.disks) == start.nodes  # or all would crowd one server
            if own.name and self._series.folder and has_own_disk:
                read_ahead(self._series, own.name)

    def _plan(self, attempt: int) -> dict[str, Resumption]:
        """Bring the checkpoint to all members. It is done once, so that every node gets the same."""
        with self._ordered:
            if not self._ordered.wait_for(lambda: self._order.attempt >= attempt, timeout=_ORDER_PATIENCE):
                raise Refusal(f"it has not begun attempt {attempt}")
            order = self._order
        if order.attempt > attempt:
            raise Refusal(f"attempt {attempt} is over")
        with self._planning:
            if self._planned[0] != attempt:
                first = self._copying.start
                start = replace(first, attempt=attempt, epoch=first.epoch + attempt - first.attempt)
                had = self._had_sound if order.rollback else self._had
                criteria = Criteria(start, rejected=order.rejected, before_nan=order.rollback, had=had)
                try:
                    plans = restore.restart(self._pool, self._series, order.members, self._spares(order), criteria)
                    self._planned = attempt, plans
                except Refusal as refusal:
                    self._planned = attempt, refusal
            outcome = self._planned[1]
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome

    def _spares(self, order: CopierOrder) -> list[str]:
        return [node for node in order.places if node not in order.members]

    # During an attempt.

    def _begin(self, order: CopierOrder) -> None:
        """Get the disk ready for the job. If that fails, the job starts all the same."""
        begin = self._resumption.begin
        try:
            if begin:
                self._pool.epoch = max(self._pool.epoch, begin.tenant.epoch)
                container_access.ask(self._series, begin)
                self._job_epoch = begin.tenant.epoch
        except Exception as error:
            self._tell(trouble=f"{self._node}: {describe_error(error)}")
        if begin and self._series.folder and order.members[0] == self._node:
            spares = [node for node in self._spares(order) if node not in order.drained]
            self._replication = ReplicationLoop(
                self._pool, self._series, order.members, spares, begin=begin, tell=self._tell
            )
        self._tell(begun=order.attempt)

    def _stop_replication(self) -> None:
        if self._replication:
            self._had_sound = self._replication.had_sound or self._had_sound or self._resumption.name
            self._replication.stop()
            self._replication = None
        self._tell(checkpoint=None, trouble="", warning="", disk_warning="", before_nan="")

    def _keep_heartbeat(self) -> None:
        """Keep showing on the disk that the attempt lives. A slow disk is touched less often."""
        pause = _HEARTBEAT
        while self._series.folder:
            time.sleep(pause)
            began = time.monotonic()
            epoch = self._pool.epoch
            with suppress(OSError, Refusal):
                handlers.heartbeat(self._series, self._node, epoch, is_job_running=epoch == self._job_epoch)
            pause = min(max(_HEARTBEAT, 10 * (time.monotonic() - began)), _SLOWEST_HEARTBEAT)

    # After the run.

    def _finish(self) -> None:
        """Stay until the last checkpoint is safe. Rank 0 dismisses the others, which also leave if it falls silent."""
        if self._replication and self._replication.finish():
            others = [node for node in self._order.places if node != self._node]
            for thread in [in_background(self._dismiss, node) for node in others]:
                thread.join(_LINGER)
            return
        patience = _LINGER + 2 * pause_between_scans(len(self._order.places))
        while time.monotonic() - self._pool.last_asked < patience and not self._is_dismissed.wait(0.1):
            pass

    def _hand_over(self) -> None:
        """Stay while the run needs this node's last checkpoint: until the next attempt has begun, or nobody asks."""
        if self._node not in self._order.members:
            return
        if self._replication:
            self._replication.finish()
        began = time.monotonic()
        while time.monotonic() - max(began, self._pool.last_asked) < _HAND_OVER_PATIENCE:
            if self._is_dismissed.wait(0.5) or self._pool.claimed_epoch > self._job_epoch:
                return
            if self._replication and time.monotonic() - began < _HAND_OVER_PATIENCE:
                self._replication.finish()  # another rank may have completed the save only now

    def _dismiss(self, node: str) -> None:
        """Tell another node's copier that it may exit."""
        with suppress(peers.Broken, Refusal):
            self._pool.ask_copier(node, AskCopier(leave=True))
