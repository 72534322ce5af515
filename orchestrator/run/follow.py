"""Reads a run's output as it arrives."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from orchestrator.events import Reporter
from orchestrator.node.protocol.runs import NodeState
from orchestrator.plan.model import Plan
from orchestrator.run import states
from orchestrator.run.contact import Contact
from orchestrator.run.control import Control
from orchestrator.run.controller import Controller
from orchestrator.run.lines import Block
from orchestrator.run.logs import LogReader
from orchestrator.run.records import Attempt, Run
from orchestrator.run.states import RunState
from orchestrator.run.status import status

_TICK = 0.5
_QUEUE_TICK = 2.0
_GATHER = 0.01  # output of one moment on several nodes is then shown in order


def with_warnings(run: Run, blocks: Iterable[Block], reporter: Reporter) -> Iterator[Block]:
    """Pass the blocks on, and warn of what they show: NaN loss, sockets in place of RDMA, a world of one."""
    watchers: dict[int, Any] = {}
    for block in blocks:
        yield block
        if block.attempt not in watchers:
            from orchestrator.failures.live import Watcher  # slow to load

            attempt = Attempt(run, block.attempt)
            planned = {node.name for node in (attempt.plan() or Plan(())).nodes if node.rdma or node.rdma_plugin}
            watchers[block.attempt] = Watcher(planned, len(attempt.names))
        for message, fix in watchers[block.attempt].feed(block.node, block.data):
            reporter.warn(message, fix)


def as_mirrored(reader: LogReader, ready: threading.Event, done: threading.Event) -> Iterator[Block]:
    """For a controller, which mirrors in other threads, sets `ready` for new output, and `done` at the end."""
    while not done.is_set():
        ready.wait()
        done.wait(_GATHER)
        ready.clear()
        yield from reader.read(to_the_end=False)
    yield from reader.read()


def follow(run: Run, contact: Contact, reader: LogReader | None) -> Iterator[Block]:
    """Until the run has ended, through restarts. It only looks on, so leaving changes nothing."""
    contact.pull_logs(run)
    while True:
        while run.controller() and not _is_known(run.latest):
            time.sleep(0.1)
        while not run.attempts() and status(run).state == RunState.QUEUED:  # on another machine
            time.sleep(_QUEUE_TICK)
            contact.ask_again(run)
        attempt = run.latest
        if attempt.unsettled(logs=True):
            yield from _follow_attempt(attempt, contact, reader)
        yield from reader.read(to_the_end=False) if reader else ()
        while status(run).state == RunState.RESTARTING and run.latest.number == attempt.number:
            time.sleep(_TICK)
            if states.may_have_sequel(attempt.states()) and not _hears_sequel(run, contact):
                break
        if run.latest.number == attempt.number:
            break
    yield from reader.read() if reader else ()


def _follow_attempt(attempt: Attempt, contact: Contact, reader: LogReader | None) -> Iterator[Block]:
    run, machine = attempt.run, Control(attempt.run.rules, attempt.number, attempt.number, looks_on=True)
    with closing(Controller(run, machine, 0, contact.connector, contact.reporter)) as controller:
        controller.follow(attempt, run.rules, contact.sessions(run, attempt.names))
        while not controller.over:
            yield from reader.read(to_the_end=False) if reader else ()
            controller.output_ready.wait(_TICK)
            time.sleep(_GATHER)
            controller.output_ready.clear()
        controller.drain()
    contact.pull_logs(run, [name for name in attempt.names if name not in machine.view.absent])


def _hears_sequel(run: Run, contact: Contact) -> bool:
    """Asks the nodes, which may be about to restart by themselves. False where only they could, and none answers."""
    attempt = run.latest
    contact.refresh(run)
    return bool(run.controller()) or any(session.alive for session in contact.sessions(run, attempt.names).values())


def _is_known(attempt: Attempt) -> bool:
    """Whether every node has been told of the attempt; one that has not would be taken for one that forgot it."""
    reports = attempt.states().values()
    return bool(reports) and all(report.supervisor or report.state is not NodeState.ARMING for report in reports)
