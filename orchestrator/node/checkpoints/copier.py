"""The process beside a supervisor that keeps each checkpoint on two disks, and fetches one for each restart.

It is a process of its own, at low priority, so that neither its work nor its faults reach the job. Rank 0's also runs
the `Leader`.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
import threading
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any, Iterator, Mapping, TypeVar

from .. import peers
from ..convert import dumps, from_json
from ..files import batches, trees
from ..files.inflow import Inflow
from ..protocol import Refusal
from ..protocol.checkpoints import AskCopier, CopierNews, CopierOrder, Copying, Errand, Resumption, Seal
from ..protocol.runs import Checkpoint
from ..threads import in_background
from . import choice, disk, inside, names
from .leader import Leader, in_words

T = TypeVar("T")
_PATIENCE = 600.0  # for a peer's answer that brings no bytes, as when its disk hangs


class Copier:
    def __init__(self, node: str, copying: Copying, listener: socket.socket, supervisor: socket.socket) -> None:
        self._node = node
        self._series = copying.series
        self._credentials = copying.credentials
        self._inside = copying.inside
        self._supervisor = supervisor
        self._start = copying.start  # that of the current attempt
        self._attempt = CopierOrder()
        self._news = CopierNews()
        self._telling = threading.Lock()
        self._leader = Leader(self._series, self._ask, keeps_copies=copying.start is not None)
        self._inflow: tuple[int, Inflow | None] = (0, None)
        self._changed = threading.Condition()
        peers.Server(listener, self._credentials, self._answer, yields=True)

    def run(self) -> None:
        """Follow the supervisor's orders until it has gone."""
        in_background(self._leader.run, lambda trouble: self._tell(trouble=trouble))
        while message := self._supervisor.recv(1 << 20):
            order = from_json(CopierOrder, json.loads(message))
            self._leader.is_running.clear()
            if order.attempt:
                with self._changed:
                    self._attempt = order
                    self._changed.notify_all()
            if order.is_running and self._rank == 0 and self._start:
                self._leader.watch(order.nodes, self._start.disks)
            if order.resume:
                self._tell(trouble="")
                in_background(self._resume, order.attempt)
            if order.succeeded and self._series.folder:
                disk.drop_copies(self._series)

    @property
    def _nodes(self) -> tuple[str, ...]:
        return self._attempt.nodes

    @property
    def _rank(self) -> int:
        return self._nodes.index(self._node)

    @property
    def _disks(self) -> tuple[int, ...]:
        return self._start.disks if self._start else ()

    def _await_attempt(self, attempt: int) -> None:
        """Wait until this node's supervisor has told of the attempt, which another node's may have done earlier."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._attempt.attempt >= attempt, timeout=_PATIENCE):
                raise Refusal(f"it has not begun attempt {attempt}")

    def _tell(self, **changes: Any) -> None:
        with self._telling, suppress(OSError):
            news, self._news = self._news, replace(self._news, **changes)
            if news != self._news:
                self._supervisor.send(dumps(self._news))

    def _ask(self, rank: int, request: AskCopier, kind: type[T]) -> T:
        if rank == self._rank:
            return self._work(request)  # type: ignore[no-any-return]
        answers = [event for event, _ in peers.ask(self._attempt.places[rank], self._credentials, request) if event]
        return from_json(kind, answers[0][0])

    def _answer(self, message: Any) -> Iterator[tuple[Any, bytes]]:
        request = from_json(AskCopier, message)
        if request.read:
            yield from batches.pack(self._blocks(path, start, request.follow) for path, start in request.read)
            return
        outcome: SimpleQueue[Any] = SimpleQueue()

        def work() -> None:
            try:
                outcome.put([self._work(request)])
            except Exception as error:
                outcome.put(Refusal(in_words(error)))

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

    def _work(self, request: AskCopier) -> Any:
        seal = request.keep or request.settle
        if seal:
            self._check(seal)
            self._await_attempt(1)
        if request.keep:
            self._keep(request.keep)
        elif request.settle:
            disk.settle(self._series, request.settle.name)
            saved = max(stamp.mtime for files in request.settle.parts.values() for stamp in files.values())
            self._tell(checkpoint=Checkpoint(f"{self._series.seen_as}/{request.settle.name}", saved, self._kept))
        elif request.resume:
            self._await_attempt(request.resume)
            return self._leader.resumption(request.resume, self._nodes, request.rank)
        elif request.claim:
            return disk.claim(self._series, request.claim)
        elif self._inside:
            return inside.look(self._series, self._inside)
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
            resume = self._ask(0, AskCopier(resume=attempt, rank=self._rank), Resumption)
            if resume.seal:
                self._check(resume.seal)
                self._check(replace(resume.seal, parts={0: {each.path: each.stamp for each in resume.errands}}))
                disk.reclaim(self._series, [resume.seal.name] if resume.errands else [])
            if resume.errands:
                with Inflow(self._series.folder, choice.entries(resume.errands)) as inflow:
                    self._offer(attempt, inflow)
                    self._fetch(inflow, resume.errands, resume.follows, attempt)
            self._start = resume.start
            if self._start and self._rank in self._disks:
                disk.begin(self._series, replace(self._start, rank=self._rank), resume.seal)
            path = f"{self._series.seen_as}/{resume.seal.name}" if resume.seal else ""
            outcome: dict[str, Any] = {"path": path, "notes": tuple(resume.notes), "refusal": ""}
        except Exception as error:
            self._offer(attempt, None)
            outcome = {"notes": (), "refusal": in_words(error)}
        if attempt == self._attempt.attempt:
            self._tell(attempt=attempt, **outcome)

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
            request = AskCopier(read=[(places[path], start) for path, start in wants], follow=follow)
            for pieces, blob in peers.ask(self._attempt.places[rank], self._credentials, request):
                inflow.take(wants, pieces, blob)
            if inflow.wants(places):
                raise Refusal(f"{self._nodes[rank]} sent only a part")
