"""The controller's line to one node of an attempt, through any number of lost connections: orders out, news in."""

from __future__ import annotations

import struct
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

from orchestrator.errors import NodeError, OrchError, Unreachable
from orchestrator.node import clock
from orchestrator.node.frozen import changed
from orchestrator.node.protocol import Ping
from orchestrator.node.protocol.runs import FINAL, Arm, News, NodeState, Order, Poll, Problem, Report, Verb, Watch
from orchestrator.node.supervise import logfile
from orchestrator.remote import workers
from orchestrator.remote.connector import Connector
from orchestrator.remote.session import PendingCall, Session
from orchestrator.run.control import ControlEvent, Missed, Reported, Signal
from orchestrator.run.records import Attempt

_PATIENCE, _PATIENCE_A_NODE = 5.0, 0.02  # with hundreds, it may be this machine that is behind
_CONNECT_SECONDS = 8.0
_PARTING, _STALLED_OUTPUT = 2.0, 10.0


def store_news(attempt: Attempt, node: str, news: News, blob: bytes) -> None:
    attempt.save_files(node, news)
    try:
        chunks = logfile.unpack(blob, news.count) if news.count else []
    except (zlib.error, struct.error) as error:
        raise NodeError(node, f"its output arrived garbled ({error})") from error
    if news.position < 0 or not all(chunk[1] % logfile.RANK_STEP for chunk in chunks):
        raise NodeError(node, "its output arrived garbled")
    if chunks:
        attempt.save_output(node, news.position, chunks)


def clock_offset(session: Session, *, measured: bool) -> float:
    """A clock that is off is worth a few more round trips."""
    if not measured:
        session.ask(Ping())
    for _ in range(3 if session.clock_offset else 0):
        session.ask(Ping())
    return session.clock_offset


class NodeMirror:
    """It takes a thread of its own for its work, so that a node that does not answer holds up no other."""

    def __init__(
        self, attempt: Attempt, name: str, generation: int, connector: Connector, post: Callable[[ControlEvent], None]
    ) -> None:
        self.name = name
        self.session: Session | None = None
        self.trouble = ""  # why its output does not arrive
        self._attempt, self._generation, self._connector, self._post = attempt, generation, connector, post
        self._patience = _PATIENCE + _PATIENCE_A_NODE * len(attempt.names)
        self._arm: Arm | None = None
        self._offset: float | None = None
        self._orders: list[tuple[Order, ...]] = []
        self._watch: PendingCall[None] | None = None
        self._position = len(attempt.log(name))
        self._progress = 0.0
        self._has_all = False
        self._is_started = self._is_greeted = self._is_woken = False
        self._working, self._closed = threading.Lock(), threading.Event()

    def start(self, last: Report, session: Session | None = None, arm: Arm | None = None) -> None:
        self._offset, self.session, self._arm = last.offset, session, arm
        self._is_started = True
        self._wake()

    def tell(self, orders: tuple[Order, ...]) -> None:
        """They take the place of any that have not been sent yet."""
        self._orders[:] = [orders]
        if self._is_started:
            self._wake()

    def drain(self, since: float, leaving: bool) -> None:
        """Waits for the rest of the output while it keeps coming, and a moment for a supervisor that is `leaving`."""
        while (watch := self._watch) and not watch.done():
            if time.monotonic() > max(since, self._progress) + (
                _PARTING * leaving if self._has_all else _STALLED_OUTPUT
            ):
                return
            time.sleep(0.002)

    def close(self) -> None:
        self._closed.set()
        self._wake()

    def _wake(self) -> None:
        self._is_woken = True
        if self._working.acquire(blocking=False):
            with suppress(RuntimeError):  # no thread starts once Python is exiting
                workers.start(self._work)

    def _work(self) -> None:
        """Until there is nothing to do. So a node that is well and silent costs no thread."""
        pause = 0.0
        while not self._closed.wait(pause):
            self._is_woken = connected = False
            try:
                if not (self.session and self.session.alive):
                    if self._is_greeted:
                        raise Unreachable(self.name, "the connection was lost")
                    self.session = self._connector.open(self._attempt.run.node(self.name), _CONNECT_SECONDS)
                connected = True
                self._serve(self.session)
            except Exception as error:  # whatever it is, it is no failure of the job
                dropped, self._is_greeted = (connected or self._is_greeted) and isinstance(error, Unreachable), False
                words = error.message if isinstance(error, OrchError) else repr(error)
                self._post(Missed(self.name, words, not dropped))
                pause = 0.1 if dropped else min(2 * pause + 0.3, 3.0)
                continue
            self._working.release()
            if not (self._is_woken and self._working.acquire(blocking=False)):
                return
            pause = 0.0
        if self._watch and not self._watch.done():
            self._watch.cancel()

    def _serve(self, session: Session) -> None:
        if self._offset is None:
            self._offset = clock_offset(session, measured=False)
        if self._orders and self._has_all and self._watch and self._watch.done() and self._is_dismissal:
            self._orders.clear()  # its supervisor has gone already
        if self._orders or not self._is_greeted:
            asked = clock.now()
            report = self._ask_to_arm(session, self._arm) if self._arm else self._poll(session)
            is_starter, self._arm, self._is_greeted = bool(self._arm), None, True
            self._keep_watching(session, is_starter, with_next=is_starter and report.state is NodeState.ARMED)
            self._report(report, asked)

    @property
    def _is_dismissal(self) -> bool:
        return [order.do for orders in self._orders for order in orders] == [Verb.LEAVE]

    def _poll(self, session: Session) -> Report:
        poll = Poll(self._attempt.where(self.name), self._generation, self._orders.pop() if self._orders else ())
        return session.submit(poll).result(patience=self._patience)

    def _ask_to_arm(self, session: Session, arm: Arm) -> Report:
        try:
            return session.submit(arm).result(patience=2 * self._patience)
        except Unreachable:
            raise
        except NodeError as error:
            self._has_all = True
            return Report(NodeState.FAILED, problem=Problem(error.message, error.fix))

    def _keep_watching(self, session: Session, is_starter: bool, with_next: bool) -> None:
        if self._has_all or (self._watch and not self._watch.done()):
            return
        try:
            self._watch and self._watch.result()
        except Exception as error:
            self.trouble = "" if isinstance(error, Unreachable) else str(error)
        self._watch = session.submit(
            Watch(self._attempt.where(self.name), self._position, True, is_starter),
            on_event=self._hear,
            with_next=with_next,
        )
        self._watch.on_done = lambda: None if session.alive else self._wake()

    def _hear(self, news: News, blob: bytes) -> None:
        store_news(self._attempt, self.name, news, blob)
        self._progress = time.monotonic()
        if news.report:
            self._has_all = news.report.state in FINAL
            self._report(news.report)
        else:
            self._position = news.position + news.count
            self._post(Signal.OUTPUT)

    def _report(self, report: Report, asked: float | None = None) -> None:
        self._post(Reported(self.name, changed(report, offset=self._offset), asked))
