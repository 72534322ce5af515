"""Brief visits to a run's nodes, by commands that did not start it. A node that is gone never fails the visit."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from orchestrator.errors import NodeError, Unreachable
from orchestrator.events import QUIET, Reporter
from orchestrator.inventory.model import Node
from orchestrator.node.protocol import Ping
from orchestrator.node.protocol.orders import Holdings, ListRuns, Stop
from orchestrator.node.protocol.runs import Cause, News, NodeState, Peek, Report, Watch
from orchestrator.node.supervise import logfile
from orchestrator.remote.access import Access
from orchestrator.remote.fleet import Outcomes, in_parallel
from orchestrator.remote.session import Session
from orchestrator.run.records import adoption
from orchestrator.run.records.runs import Attempt, Run, way_to
from orchestrator.run.records.status import TAIL_BYTES, status
from orchestrator.run.state import attempt_state, pool_state
from orchestrator.run.state.attempt_state import RunState

if TYPE_CHECKING:
    from orchestrator.remote.connector import Connector

T = TypeVar("T")
_CONNECT_SECONDS = 8.0
_SECONDS_A_NODE = 0.1
_NOT_LISTED = "it is not in the inventory"


class Contact:
    """Holds one command's connections to nodes. It connects only when a node has to be asked, and then only once."""

    def __init__(self, access: Callable[[], Access] | Access | None = None, reporter: Reporter = QUIET) -> None:
        self.reporter = reporter
        self._access = access
        self._counts_nodes = True
        self._connector: Connector | None = None
        self._known: dict[tuple[Any, ...], Session | NodeError] = {}

    def __enter__(self) -> Contact:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._connector:
            self._connector.close()

    @property
    def connector(self) -> Connector:
        if not self._connector:
            access = self._access() if callable(self._access) else self._access
            self._connector = _new_connector(access, self.reporter)
        return self._connector

    @contextmanager
    def going_through(self, runs: list[Run], title: str) -> Iterator[Iterator[Run]]:
        """Open a phase for work on many runs, and give the runs. Its progress counts them, and not the nodes."""

        def counted() -> Iterator[Run]:
            for done, run in enumerate(runs):
                self.reporter.progress(f"{done}/{len(runs)} runs")
                yield run

        self._counts_nodes = len(runs) < 2
        try:
            with self.reporter.phase(title):
                yield counted()
        finally:
            self._counts_nodes = True

    def reach(self, nodes: Iterable[Node]) -> dict[str, Session | NodeError]:
        """Return a session for each node, or why there is none. The answer serves for the rest of the command."""
        by_key = {way_to(node): node for node in nodes}
        new = {key: node for key, node in by_key.items() if key not in self._known}
        if new:
            outcomes = self.connector.try_connect(new.values(), _CONNECT_SECONDS + _SECONDS_A_NODE * len(new))
            found: dict[str, Session | NodeError] = {**outcomes.results, **outcomes.errors}
            self._known.update({key: found[node.name] for key, node in new.items()})
        return {node.name: self._known[key] for key, node in by_key.items()}

    def sessions(self, run: Run, names: Iterable[str]) -> dict[str, Session]:
        """Return the sessions of those of the run's named nodes that can be reached."""
        return {name: way for name, way in self._reach_named(run, names).items() if not isinstance(way, NodeError)}

    def unreachable(self, run: Run, names: Iterable[str]) -> list[NodeError]:
        """Return why some of the run's named nodes cannot be reached."""
        return [way for way in self._reach_named(run, names).values() if isinstance(way, NodeError)]

    def _reach_named(self, run: Run, names: Iterable[str]) -> dict[str, Session | NodeError]:
        """Do what `reach` does, for the run's named nodes. A name that the run does not know is unreachable."""
        wanted = dict.fromkeys(names)
        reached = self.reach(node for node in run.cluster.nodes if node.name in wanted)
        return {name: reached.get(name) or Unreachable(name, _NOT_LISTED) for name in wanted}

    def each(self, run: Run, names: Iterable[str], task: Callable[[Session], T]) -> Outcomes[T]:
        """Do a task on the run's named nodes, all at once."""
        return self._visit(self._reach_named(run, names), task)

    def ask_all(self, nodes: Iterable[Node], task: Callable[[Session], T]) -> Outcomes[T]:
        """Do a task on these nodes, all at once."""
        return self._visit(self.reach(nodes), task)

    def _visit(self, ways: dict[str, Session | NodeError], task: Callable[[Session], T]) -> Outcomes[T]:
        """Do a task on each session. Reports in the answers get their node's clock offset."""

        def visit(session: Session | NodeError) -> T:
            if isinstance(session, NodeError):
                raise session
            answer = task(session)
            return cast(T, _with_clock_offset(answer, session)) if isinstance(answer, Holdings) else answer

        tasks = {name: partial(visit, way) for name, way in ways.items()}
        return in_parallel(tasks, self.reporter if self._counts_nodes else QUIET)

    def refresh(self, run: Run, *, every_attempt: bool = False, output: bool = False) -> dict[str, str]:
        """Bring the states up to date. Returns the end of the output of the last attempt's nodes that were asked.

        With `output`, nodes that have ended are asked too, unless all their output is here.
        """
        self._catch_up(run)
        tails: dict[str, str] = {}
        for attempt in run.attempts() if every_attempt else [run.latest]:
            tails = self._update(attempt, attempt.unsettled(logs=output or run.from_nodes), _peek)[0]
        return tails

    def ask_again(self, run: Run) -> list[NodeError]:
        """Ask every node about the run, which may have gone on unseen. Returns the nodes that did not answer."""
        answers = self.ask_all(run.cluster.nodes, lambda session: session.ask(ListRuns(session.name, run.id)))
        adoption.record_answers(run, answers, run.cluster)
        return list(answers.errors.values())

    def find_restarts(self, run: Run) -> list[NodeError]:
        """Record the attempts that the nodes, or another machine, have started since this one last looked.

        Returns the nodes that did not answer.
        """
        if status(run).state in (RunState.FAILED, RunState.STOPPED) and run.attempts():
            return self.ask_again(run)
        self._catch_up(run)
        return []

    def _catch_up(self, run: Run) -> None:
        """Record the attempts that the nodes have made by themselves, and whether they will make another."""
        known = run.standing()
        latest = run.latest
        if not latest.number:
            return
        if known.attempt > latest.number or known.is_restart_typed:
            self.ask_again(run)
        elif run.cluster.job.goes_on_by_itself or known.pending or run.cluster.spares:
            has_succeeded = attempt_state.run_state(latest.states()) is RunState.SUCCEEDED
            is_stopped = run.is_down(latest.number) and not known.is_live
            if not (has_succeeded or is_stopped or pool_state.is_final(known)):
                self.ask_again(run)

    def pull_logs(self, run: Run, only: Iterable[str] | None = None) -> list[NodeError]:
        """Mirror all output so far. Returns the nodes whose output may be incomplete."""
        self._catch_up(run)
        errors: dict[str, NodeError] = {}
        wanted = None if only is None else set(only)
        for attempt in run.attempts():
            names = [name for name in attempt.unsettled(logs=True) if wanted is None or name in wanted]
            if names:
                with self.reporter.phase("Fetching the logs"):
                    errors.update(self._update(attempt, names, _pull)[1])
        return list(errors.values())

    def _update(
        self, attempt: Attempt, names: list[str], ask: Callable[[Attempt, Session], News]
    ) -> tuple[dict[str, str], dict[str, NodeError]]:
        """Ask these members for news, and record it. Returns the ends of their output, and the nodes that failed."""
        if not names:
            return {}, {}
        last = attempt.states()

        def visit(session: Session) -> tuple[Report, str]:
            news = ask(attempt, session)
            attempt.save_files(session.name, news)
            offset = clock_offset(session, measured=False) if last[session.name].offset is None else None
            return replace(news.report or Report(), offset=offset), news.tail

        outcomes = self.each(attempt.run, names, visit)
        news = {name: attempt_state.unreachable(last[name], error.message) for name, error in outcomes.errors.items()}
        for name, (report, _) in outcomes.results.items():
            if not (report.absent and last[name].state is NodeState.ARMING and attempt.run.controller()):
                news[name] = report  # or else the node may just not have been told of the attempt yet
        attempt.save_states(news)
        return {name: tail for name, (_, tail) in outcomes.results.items()}, outcomes.errors


def _new_connector(access: Access | None, reporter: Reporter) -> Connector:
    from orchestrator.remote.connector import Connector  # a look at a run that has ended need not load SSH

    return Connector(access, reporter)


def _with_clock_offset(held: Holdings, session: Session) -> Holdings:
    """Put the node's reports on this machine's clock. Which cause came first decides how a run has ended."""
    offset = clock_offset(session, measured=True)
    attempts = [replace(known, report=replace(known.report, offset=offset)) for known in held.attempts]
    return replace(held, attempts=attempts)


def _peek(attempt: Attempt, session: Session) -> News:
    return session.ask(Peek(attempt.where(session.name), TAIL_BYTES))


def _pull(attempt: Attempt, session: Session) -> News:
    """Copy the output that is not here yet, and return the node's report."""
    name = session.name
    last = News()

    def hear(news: News, blob: bytes) -> None:
        nonlocal last
        store_news(attempt, name, news, blob)
        last = News(news.report)

    session.submit(Watch(attempt.where(name), len(attempt.log(name)), follow=False), on_event=hear).result()
    return last


def store_news(attempt: Attempt, node: str, news: News, blob: bytes) -> None:
    """Store the output and files that a node has sent. Raises NodeError if they are garbled."""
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
    """Return by how much the node's clock is ahead. One that is off is worth a few more round trips."""
    if not measured:
        session.ask(Ping())
    for _ in range(3 if session.clock_offset else 0):
        session.ask(Ping())
    return session.clock_offset


def stop_request(attempt: Attempt, node: str, generation: int, cause: Cause, force: bool = False) -> Stop:
    """Return the request that ends the run on a node, and leaves a stop mark of this generation there."""
    job = attempt.run.cluster.job.for_role(attempt.run.role_of(node))
    return Stop(attempt.where(node), generation, cause, job.stop_grace, container=job.container, force=force)
