"""The process beside a supervisor that keeps each checkpoint on two disks, and fetches one for a restart in place.

Rank 0's leads. It asks every disk what it has, seals the newest whole checkpoint, and has each disk copy the part of
the one before it. It is a process of its own, at low priority, so that neither its work nor its faults reach the job.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import field, replace
from queue import Empty, SimpleQueue
from typing import Any, Dict, Iterator, List, Mapping, Optional, TypeVar

from .. import peers
from ..convert import dumps, from_json
from ..files import batches, trees
from ..files.inflow import Inflow
from ..frozen import frozen
from ..protocol import Refusal
from ..protocol.checkpoints import Copying, Errand, Holding, Seal
from ..protocol.runs import Checkpoint, CopierNews, CopierOrder, Spec
from ..protocol.transfers import Wants
from ..threads import in_background
from . import choice, disk, names

T = TypeVar("T")
_LOOK_EVERY, _LOOK_A_DISK, _AFTER_TROUBLE = 0.5, 0.05, 3.0
_WATCHED = 3  # of the newest checkpoints
_PATIENCE = 600.0  # for a peer's answer that brings no bytes, as when its disk hangs


@frozen
class _Ask:
    """From one copier to another. It asks for one thing."""

    look: int = 0
    keep: Optional[Seal] = None  # noqa: UP045
    settle: Optional[Seal] = None  # noqa: UP045
    resume: int = 0  # the attempt
    read: Wants = field(default_factory=list)
    rank: int = 0  # with `resume`: who asks
    follow: int = 0  # with `read`: the attempt for which the peer may itself still be fetching the files


@frozen
class _Resume:
    seal: Optional[Seal]  # noqa: UP045
    errands: List[Errand]  # noqa: UP006
    follows: Dict[str, int]  # by path, a rank that fetches the same file, and passes it on  # noqa: UP006


class Copier:
    def __init__(self, spec: Spec, listener: socket.socket, supervisor: socket.socket) -> None:
        copying = from_json(Copying, spec.copying)
        self._series, self._credentials, self._start = copying.series, copying.credentials, copying.start
        self._disks = copying.start.disks
        self._rank, self._nodes, self._supervisor = spec.rank, spec.nodes, supervisor
        self._places: tuple[tuple[str, int], ...] = ()
        self._news, self._telling = CopierNews(), threading.Lock()
        self._running, self._leading = threading.Event(), threading.Lock()
        self._safe: Seal | None = None
        self._resumes: tuple[int, dict[int, _Resume]] = (0, {})
        self._inflow: tuple[int, Inflow | None] = (0, None)
        self._changed = threading.Condition()
        peers.Server(listener, self._credentials, self._answer, yields=True)

    def run(self) -> None:
        """Until the supervisor has gone."""
        if self._rank == 0:
            in_background(self._lead)
        while message := self._supervisor.recv(1 << 20):
            order = from_json(CopierOrder, json.loads(message))
            self._places = order.places or self._places
            self._running.clear() if order.resume or order.succeeded else self._running.set()
            if order.resume:
                in_background(self._resume, order.resume)
            if order.succeeded:
                disk.drop_copies(self._series)

    def _tell(self, **changes: Any) -> None:
        with self._telling, suppress(OSError):
            news, self._news = self._news, replace(self._news, **changes)
            if news != self._news:
                self._supervisor.send(dumps(self._news))

    # Rank 0's part

    def _lead(self) -> None:
        while self._running.wait():
            began = time.monotonic()
            try:
                with self._leading:
                    if not self._running.is_set():  # files that are being fetched would pass for the job's own
                        continue
                    holdings = self._survey(_WATCHED)
                    pause = max(_LOOK_EVERY, _LOOK_A_DISK * len(self._disks), 10 * (time.monotonic() - began))
                    self._secure(choice.choose(self._series, holdings))
            except Exception as error:
                self._tell(trouble=_in_words(error))
                pause = _AFTER_TROUBLE
            time.sleep(min(pause, 60.0))

    def _survey(self, newest: int) -> dict[int, Holding]:
        return self._each(_Ask(look=newest), Holding)

    def _secure(self, found: choice.Choice) -> None:
        if found.seal and found.seal != self._safe:
            self._each(_Ask(keep=found.seal), type(None))
            self._each(_Ask(settle=found.seal), type(None))
            self._safe = found.seal
        passed = list(found.passed.items())[_WATCHED - 1 :]  # the newest may just be unfinished
        self._tell(trouble="".join(f"{name}: {flaw}" for name, flaw in passed[:1]))

    def _decide(self, attempt: int) -> dict[int, _Resume]:
        with self._leading:
            if self._resumes[0] != attempt:
                self._running.clear()
                holdings = self._survey(disk.NEWEST)
                found = choice.choose(self._series, holdings)
                if not found.seal and (found.lost or (self._series.layout and len(found.passed) > 1)):
                    name = found.lost or next(iter(found.passed))
                    raise Refusal(f"there is no whole checkpoint; {name}: {found.passed[name]}")
                seal = found.seal and choice.resumed(found.seal, False)
                errands = choice.errands(self._series, seal, holdings) if seal else {}
                resumes = {}
                latest: dict[Errand, int] = {}
                for rank in sorted({*self._disks, *range(len(self._nodes))}):
                    own = errands.get(rank, [])
                    resumes[rank] = _Resume(seal, own, {each.path: latest[each] for each in own if each in latest})
                    latest.update(dict.fromkeys(own, rank))
                self._resumes = attempt, resumes
            return self._resumes[1]

    def _each(self, request: _Ask, kind: type[T]) -> dict[int, T]:
        answers: SimpleQueue[tuple[int, Any]] = SimpleQueue()

        def ask(rank: int) -> None:
            try:
                answers.put((rank, self._ask(rank, request, kind)))
            except Exception as error:
                answers.put((rank, Refusal(f"{self._nodes[rank]}: {_in_words(error)}")))

        for rank in self._disks:
            in_background(ask, rank)
        found = dict(answers.get() for _ in self._disks)
        for answer in found.values():
            if isinstance(answer, Refusal):
                raise answer
        return dict(sorted(found.items()))

    # Every node's part

    def _ask(self, rank: int, request: _Ask, kind: type[T]) -> T:
        if rank == self._rank:
            return self._work(request)  # type: ignore[no-any-return]
        answers = [event for event, _ in peers.ask(self._places[rank], self._credentials, request) if event]
        return from_json(kind, answers[0][0])

    def _answer(self, message: Any) -> Iterator[tuple[Any, bytes]]:
        request = from_json(_Ask, message)
        if request.read:
            yield from batches.pack(self._blocks(path, start, request.follow) for path, start in request.read)
            return
        outcome: SimpleQueue[Any] = SimpleQueue()

        def work() -> None:
            try:
                outcome.put([self._work(request)])
            except Exception as error:
                outcome.put(Refusal(_in_words(error)))

        in_background(work)
        for waited in itertools.count():
            with suppress(Empty):
                result = outcome.get(timeout=1.0)
                if isinstance(result, Refusal):
                    raise result
                yield result, b""
                return
            if request.look and waited > _PATIENCE:
                raise Refusal("its disk does not answer")
            yield None, b""

    def _work(self, request: _Ask) -> Any:
        seal = request.keep or request.settle
        if seal:
            self._check(seal)
        if request.keep:
            self._keep(request.keep)
        elif request.settle:
            disk.settle(self._series, request.settle.name)
            saved = max(stamp.mtime for files in request.settle.parts.values() for stamp in files.values())
            self._tell(checkpoint=Checkpoint(f"{self._series.seen_as}/{request.settle.name}", saved, self._kept))
        elif request.resume:
            return self._decide(request.resume)[request.rank]
        else:
            return disk.look(self._series, request.look)
        return None

    @property
    def _kept(self) -> str:
        return "copied" if self._disks[1:] else "shared" if self._nodes[1:] else "alone"

    def _check(self, seal: Seal) -> None:
        for path in (seal.name, *(path for files in seal.parts.values() for path in files)):
            if not names.fits(self._series.pattern, seal.name) or trees.split(path)[0] != seal.name:
                raise Refusal(f"{path} is no part of a checkpoint")

    def _blocks(self, path: str, start: int, attempt: int) -> Iterator[batches.Block]:
        first, *rest = trees.split(path)
        if not names.fits(self._series.pattern, rest[0] if first == names.BOOKS and rest else first):
            raise Refusal(f"{path} is no part of a checkpoint")
        while attempt > self._inflow[0]:
            with self._changed:
                self._changed.wait(1.0)
            yield batches.PAUSE
        inflow = self._inflow[1] if attempt else None
        is_arriving = inflow and path in inflow.files
        yield from (inflow.blocks(path, start) if inflow and is_arriving else self._read(path, start))

    def _read(self, path: str, start: int) -> Iterator[batches.Block]:
        if not os.access(place := os.path.join(self._series.folder, path), os.R_OK):
            disk.reclaim(self._series, [path])
        return batches.blocks(place, start)

    def _keep(self, seal: Seal) -> None:
        """This disk's own part, and that of the disk before it."""
        disk.save(self._series, seal)
        if not self._disks[1:]:
            return
        if seal.parts.get(self._rank):
            disk.reclaim(self._series, [seal.name])
        holding, before = disk.look(self._series, 1), self._disks[self._disks.index(self._rank) - 1]
        own, errands = holding.own.get(seal.name, {}), []
        for rank in (self._rank, before):
            copies = holding.copies.get(seal.name, {}).get(rank, {})
            for path, stamp in seal.parts.get(rank, {}).items():
                is_unique = sum(path in files for files in seal.parts.values()) == 1
                if copies.get(path, ())[:2] == stamp[:2]:
                    continue
                if own.get(path, ())[:2] == stamp[:2] and (rank == self._rank or (seal.is_final and is_unique)):
                    disk.hold(self._series, path, rank)
                elif rank == self._rank:
                    raise Refusal(f"{path} has changed or gone")
                else:
                    errands.append(Errand(path, stamp, rank, path))
        root = os.path.join(self._series.folder, names.copy_of(seal.name, before)[: -len(seal.name)])
        with Inflow(root, choice.entries(errands)) as inflow:
            self._fetch(inflow, errands, {})
        for errand in errands:
            with open(os.path.join(root, errand.path), "rb") as file:
                os.fsync(file.fileno())
                if os.fstat(file.fileno()).st_size != errand.stamp.size:
                    raise Refusal(f"{errand.path} changed while it was copied")

    def _resume(self, attempt: int) -> None:
        try:
            resume = self._ask(0, _Ask(resume=attempt, rank=self._rank), _Resume)
            if resume.seal:
                self._check(resume.seal)
                self._check(replace(resume.seal, parts={0: {each.path: each.stamp for each in resume.errands}}))
                disk.reclaim(self._series, [resume.seal.name] if resume.errands else [])
            with Inflow(self._series.folder, choice.entries(resume.errands)) as inflow:
                self._offer(attempt, inflow)
                self._fetch(inflow, resume.errands, resume.follows, attempt)
            if self._rank in self._disks:
                disk.begin(self._series, replace(self._start, rank=self._rank), resume.seal)
            self._tell(
                attempt=attempt, path=f"{self._series.seen_as}/{resume.seal.name}" if resume.seal else "", refusal=""
            )
        except Exception as error:
            self._offer(attempt, None)
            self._tell(attempt=attempt, refusal=_in_words(error))

    def _offer(self, attempt: int, inflow: Inflow | None) -> None:
        with self._changed:
            self._inflow = attempt, inflow
            self._changed.notify_all()

    def _fetch(self, inflow: Inflow, errands: list[Errand], follows: Mapping[str, int], attempt: int = 0) -> None:
        for (rank, follow), group in itertools.groupby(
            errands, lambda each: (follows[each.path], attempt) if each.path in follows else (each.holder, 0)
        ):
            places = {each.path: each.path if follow else each.place for each in group}
            wants = inflow.wants(places)
            request = _Ask(read=[(places[path], start) for path, start in wants], follow=follow)
            for pieces, blob in peers.ask(self._places[rank], self._credentials, request):
                inflow.take(wants, pieces, blob)
            if inflow.wants(places):
                raise Refusal(f"{self._nodes[rank]} sent only a part")


def _in_words(error: Exception) -> str:
    return (str(error) if isinstance(error, (Refusal, peers.Broken, OSError)) else repr(error))[:300]
