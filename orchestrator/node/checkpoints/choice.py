"""Which checkpoint is whole across all disks, and which files must travel for every node to have it. Pure.

A checkpoint that was seen whole has a seal, which lists its files. So it is known to be whole, or not, whichever nodes
have been lost since. One without a seal must show that it is finished, and be no less than the one before.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Iterable, Iterator, Mapping, NamedTuple

from ..protocol.checkpoints import Errand, Files, Holding, Seal, Series, Stamp, Start
from ..protocol.files import Entry, EntryKind
from . import layouts, names
from .layouts import LAYOUTS

Holdings = Mapping[int, Holding]  # by rank
_SHRUNK, _BY_BYTES = 0.9, 4096


@dataclass
class Choice:
    seal: Seal | None = None
    passed: dict[str, str] = field(default_factory=dict)  # the newer ones, newest first, each with its flaw
    lost: str = ""  # where there is no seal: one of those that had been safe


class _Shape(NamedTuple):
    writers: int
    markers: int
    files: int
    nbytes: int


def choose(series: Series, holdings: Holdings, is_new_run: bool = False) -> Choice:
    disks, choice = _Disks(series, holdings, is_new_run), Choice()
    for name in reversed(disks.names):
        if is_new_run and disks.was_deleted(name):
            continue
        seal, flaw = disks.judge(name)
        if not flaw:
            return Choice(seal, choice.passed)
        choice.passed[name] = flaw
        choice.lost = choice.lost or name * any(name in disk.safe for disk in disks.current.values())
    return choice


def errands(series: Series, seal: Seal, holdings: Holdings) -> dict[int, list[Errand]]:
    """For each node. Where ranks wrote different files under one name, each gets its own. The `done` file is last."""
    sources, unneeded = _Sources(seal, holdings), LAYOUTS[series.layout].unneeded if series.layout else "(?!)"
    versions: dict[str, list[int]] = {}
    for rank, files in sorted(seal.parts.items()):
        for path in files:
            versions.setdefault(path, []).append(rank)
    paths = sorted(versions, key=lambda path: (names.inside(path) == series.done, path))
    found: dict[int, list[Errand]] = {}
    for node, holding in holdings.items():
        own, found[node] = holding.own.get(seal.name, {}), []
        for path in paths:
            ranks = versions[path]
            wanted = node in ranks or not re.fullmatch(unneeded, names.inside(path))
            if wanted and not any(_same(own.get(path), seal.parts[rank][path]) for rank in ranks):
                found[node] += sources.of(node if node in ranks else ranks[0], path)[:1]
    return found


def entries(errands: Iterable[Errand]) -> list[Entry]:
    """Their folders, and then the files in the same order."""
    files = [
        Entry(each.path, EntryKind.FILE, each.stamp.mode, each.stamp.size, each.stamp.mtime * 10**9) for each in errands
    ]
    folders = {file.path[:at] for file in files for at, letter in enumerate(file.path) if letter == "/"}
    return [*(Entry(path, EntryKind.FOLDER, 0o755) for path in sorted(folders)), *files]


def total(parts: Mapping[int, Files]) -> tuple[int, int]:
    """Files and bytes."""
    stamps = [stamp for files in parts.values() for stamp in files.values()]
    return len(stamps), sum(stamp.size for stamp in stamps)


def _same(one: Stamp | None, other: Stamp) -> bool:
    return one is not None and one[:2] == other[:2]


class _Sources:
    def __init__(self, seal: Seal, holdings: Holdings) -> None:
        self._seal, self._writers = seal, Counter(path for files in seal.parts.values() for path in files)
        self._at: dict[tuple[int | None, str], list[tuple[int, int, Stamp]]] = {}  # None for a file in its own place
        for node, holding in holdings.items():
            its_rank = holding.start.rank if holding.start else node
            for rank, files in [(None, holding.own.get(seal.name, {})), *holding.copies.get(seal.name, {}).items()]:
                for path, stamp in files.items():
                    self._at.setdefault((rank, path), []).append((node, its_rank, stamp))

    def of(self, rank: int, path: str) -> list[Errand]:
        stamp, is_unique = self._seal.parts[rank][path], self._writers[path] == 1
        for kept_for, place in ((None, path), (rank, names.copy_of(path, rank))):
            for node, its_rank, found in self._at.get((kept_for, path), ()):
                if _same(found, stamp) and (kept_for is not None or is_unique or its_rank == rank):
                    return [Errand(path, stamp, node, place)]
        return []

    def missing(self) -> Iterator[tuple[int, str]]:
        return ((rank, path) for rank, files in self._seal.parts.items() for path in files if not self.of(rank, path))


class _Disks:
    def __init__(self, series: Series, holdings: Holdings, is_new_run: bool) -> None:
        self._series, self._holdings = series, holdings
        latest = max((each.start for each in holdings.values() if each.start), key=lambda s: s.time, default=None)
        self.current: dict[int, Holding] = {}  # each disk once, by the rank that it has or had
        for node, holding in sorted(holdings.items(), key=lambda item: not _is_of(item[1], latest)):
            if not latest or _is_of(holding, latest) or (is_new_run and holding.own):
                rank = holding.start.rank if holding.start else node
                if _is_of(holding, latest) or all(holding.own != other.own for other in self.current.values()):
                    self.current.setdefault(rank, holding)
        present = {rank for rank, disk in self.current.items() if _is_of(disk, latest)}
        self._absent = [rank for rank in (latest.disks if latest else ()) if rank not in present]
        self._seals: dict[str, Seal] = {}
        for seal in (seal for disk in self.current.values() for seal in disk.seals.values()):
            rival = self._seals.get(seal.name, seal)
            self._seals[seal.name] = max(rival, seal, key=lambda each: (each.is_final, total(each.parts)))
        found = (name for disk in self.current.values() for name in (*disk.own, *filter(disk.copies.get, disk.copies)))
        self.names = names.oldest_first(series.pattern, found)

    def was_deleted(self, name: str) -> bool:
        """By the user: a disk that wrote it has orch's copy, and neither it nor a newer one."""
        writers = (disk for rank, disk in self.current.items() if disk.copies.get(name, {}).get(rank))
        return any(name not in disk.own and not _has_newer(disk, name) for disk in writers)

    def judge(self, name: str) -> tuple[Seal, str]:
        """Its seal, old or new, and why it is not whole."""
        sealed, now = self._seals.get(name), self._as_it_is(name)
        if not sealed:
            return now, self._flaw(now)
        missing = next(_Sources(sealed, self._holdings).missing(), None)
        sizes = {(path, stamp.size) for files in now.parts.values() for path, stamp in files.items()}
        is_there = all((path, stamp.size) in sizes for files in sealed.parts.values() for path, stamp in files.items())
        has_grown = not sealed.is_final and total(now.parts) > total(sealed.parts) and total(now.parts)[1]
        if not self._absent and (has_grown or (missing and is_there)) and not self._flaw(now):
            return now, ""
        if missing:
            return sealed, f"no node has rank {missing[0]}'s {names.inside(missing[1]) or 'file'}"
        return sealed, self._layout_flaw(sealed)

    def _as_it_is(self, name: str) -> Seal:
        parts = {rank: disk.own[name] for rank, disk in self.current.items() if disk.own.get(name)}
        if self._series.layout:  # of two weights with one name, the shorter is a copy that broke off
            sizes: dict[str, int] = {}
            for path, stamp in (item for files in parts.values() for item in files.items()):
                sizes[path] = 0 if path.endswith(".json") else max(stamp.size, sizes.get(path, 0))
            parts = {rank: {p: s for p, s in files.items() if s.size >= sizes[p]} for rank, files in parts.items()}
        return Seal(name, parts, len(parts), sum(f"{name}/{self._series.done}" in files for files in parts.values()))

    def _flaw(self, now: Seal) -> str:
        done = self._series.done
        if done and not now.markers:
            return f"no node has a whole {done}"
        if self._series.layout:
            return self._layout_flaw(now)
        is_followed = all(_has_newer(disk, now.name) for disk in self.current.values() if now.name in disk.own)
        if not now.parts or not (done or is_followed):
            return "no newer one has been begun, and there is no `done` file to say that it is finished"
        before, (files, nbytes) = self._before(now.name), total(now.parts)
        if now.writers < before.writers or now.markers < before.markers or 1 < now.markers < now.writers:
            return "some node's part of it is missing"
        if self._absent and not before.writers:
            return f"rank {self._absent[0]}'s disk is gone, and may have held a part of it"
        if not is_followed and (
            files < before.files or nbytes < min(before.nbytes * _SHRUNK, before.nbytes - _BY_BYTES)
        ):
            return "it is smaller than the one before, so it may be unfinished"
        return ""

    def _layout_flaw(self, seal: Seal) -> str:
        if not self._series.layout:
            return ""
        files = {names.inside(path) for part in seal.parts.values() for path in part}
        promised = (shard for disk in self.current.values() for shard in disk.promised.get(seal.name, ()))
        return layouts.flaw(LAYOUTS[self._series.layout], files, promised, self._series.world_size)

    def _before(self, name: str) -> _Shape:
        """The most that this run's other checkpoints lead one to expect."""
        others = [seal for seal in self._seals.values() if seal.name != name]
        earlier = self.names[: self.names.index(name)][-1:]
        if earlier and not others:
            others = [self._as_it_is(earlier[0])]
        shapes = [_Shape(seal.writers, seal.markers, *total(seal.parts)) for seal in others if seal.writers]
        return max(shapes, key=lambda shape: shape[:2], default=_Shape(0, 0, 0, 0))


def _is_of(holding: Holding, start: Start | None) -> bool:
    return bool(holding.start and start and holding.start.time == start.time)


def _has_newer(disk: Holding, name: str) -> bool:
    return any(names.order(other) > names.order(name) for other in disk.own)


def resumed(seal: Seal, is_new_run: bool) -> Seal:
    """A new run may have other nodes, so nothing is expected of its checkpoints."""
    return Seal(seal.name, seal.parts, 0, 0, True) if is_new_run else replace(seal, is_final=True)
