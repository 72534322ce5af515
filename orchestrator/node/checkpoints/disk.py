"""The checkpoints on this node's disk, and orch's books beside them. Nothing of the job's is ever deleted."""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from ..protocol.checkpoints import Files, Holding, Seal, Series, Stamp, Start
from ..supervise import store
from . import names
from .names import BOOKS

NEWEST = 12  # so many are looked at, besides the sealed ones
_OURS, CLAIM = ".orch-sync-", "claim-"


def look(series: Series, newest: int = NEWEST) -> Holding:
    books = os.path.join(series.folder, BOOKS)
    start = store.read(os.path.join(books, "start.json"), Start)
    holding = Holding(start=start and replace(start, stale={}))
    stale = start.stale if start and start.done == series.done else {}
    for name in names.oldest_first(series.pattern, store.names(books)):
        if seal := store.read(os.path.join(books, name, "seal.json"), Seal):
            inside = store.names(os.path.join(books, name))
            holding.seals[name] = seal
            holding.copies[name] = {int(at): _files(f"{books}/{name}/{at}", name) for at in inside if at.isdigit()}
            holding.safe.extend([name] * ("safe" in inside))
    found = names.oldest_first(series.pattern, store.names(series.folder))
    for name in {*found[-newest - len(stale) :], *holding.seals.keys() & set(found)}:
        files = _files(series.folder, name).items()
        fresh = {path: stamp for path, stamp in files if stale.get(name, {}).get(path, ())[:2] != stamp[:2]}
        if fresh or name not in stale:
            holding.own[name] = {path: stamp for path, stamp in fresh.items() if stamp.size or not series.layout}
            _read_indexes(series, name, holding)
    return holding


def _files(folder: str, name: str) -> Files:
    top, found = os.path.join(folder, name), {}
    inside = [os.path.join(at, file) for at, _, files in os.walk(top) for file in files if not file.startswith(_OURS)]
    for place in inside or [top]:
        with suppress(FileNotFoundError):
            status = os.stat(place)
            if stat.S_ISREG(status.st_mode):
                found[name + place[len(top) :]] = Stamp(status.st_size, int(status.st_mtime), status.st_mode & 0o777)
    return found


def _read_indexes(series: Series, name: str, holding: Holding) -> None:
    """A `done` file in JSON counts only once it is whole."""
    files, marker = holding.own[name], f"{name}/{series.done}"
    if marker.endswith(".json") and marker in files:
        planned = _planned_steps(_readable(series, marker), files[marker])
        if planned is None:
            del files[marker]
        holding.planned_steps[name] = planned or 0
    for path in [path for path in files if series.layout and re.fullmatch(r"[^/]+/[^/]+/\.metadata", path)]:
        with suppress(OSError), open(_readable(series, path), "rb") as index:
            shards = {found.decode() for found in re.findall(rb"__\d+_\d+\.distcp", index.read())}
            holding.promised.setdefault(name, []).extend(f"{path.split('/')[1]}/{shard}" for shard in shards)


@lru_cache(maxsize=4 * NEWEST)
def _planned_steps(place: str, stamp: Stamp) -> int | None:
    try:
        with open(place, "rb") as file:
            state = json.load(file)
    except (OSError, ValueError):
        return None
    steps = state.get("max_steps") if isinstance(state, dict) else 0
    return steps if isinstance(steps, int) else 0


def _readable(series: Series, path: str) -> str:
    place = os.path.join(series.folder, path)
    if not os.access(place, os.R_OK):
        reclaim(series, [path.partition("/")[0]])
    return place


def reclaim(series: Series, checkpoints: list[str]) -> None:
    if series.container:
        from ..runtime import ownership

        ownership.reclaim(series.container, [os.path.join(series.folder, name) for name in checkpoints])


def claim(series: Series, time: float) -> bool:
    """Make orch's folder, and return whether this node is the first of those that share the disk to do so."""
    books = os.path.join(series.folder, BOOKS)
    os.makedirs(books, exist_ok=True)
    try:
        os.mkdir(os.path.join(books, f"{CLAIM}{time}"))
    except FileExistsError:
        return False
    return True


def begin(series: Series, start: Start, seal: Seal | None) -> None:
    """What is newer than `seal` is a failed attempt's, and must not count as a part of what the next one writes."""

    def is_later(name: str) -> bool:
        return not seal or names.order(name) > names.order(seal.name)

    books, found = os.path.join(series.folder, BOOKS), names.oldest_first(series.pattern, store.names(series.folder))
    stale = {name: _files(series.folder, name) for name in found if is_later(name) and (seal or not series.layout)}
    for name in store.names(books):
        if name.startswith(CLAIM) or (names.fits(series.pattern, name) and name != "start.json" and is_later(name)):
            shutil.rmtree(os.path.join(books, name), ignore_errors=True)
    if seal:
        save(series, seal)
    store.write(os.path.join(books, "start.json"), replace(start, done=series.done, stale=stale))


def save(series: Series, seal: Seal) -> None:
    os.makedirs(folder := os.path.join(series.folder, BOOKS, seal.name), exist_ok=True)
    store.write(os.path.join(folder, "seal.json"), seal)


def hold(series: Series, path: str, rank: int) -> None:
    """Gives one of the job's files a second name, so that it stays when the job deletes its older checkpoints."""
    place, copy = (os.path.join(series.folder, each) for each in (path, names.copy_of(path, rank)))
    os.makedirs(os.path.dirname(copy), exist_ok=True)
    with suppress(FileNotFoundError):
        os.unlink(copy)
    try:
        os.link(os.path.realpath(place), copy)
    except OSError:
        shutil.copy2(place, copy)


def settle(series: Series, name: str) -> None:
    """Every part of this one is on two disks, so the copies of older ones may go."""
    books = os.path.join(series.folder, BOOKS)
    with open(os.path.join(books, name, "safe"), "wb"):
        pass
    for other in names.oldest_first(series.pattern, store.names(books)):
        if names.order(other) < names.order(name):
            shutil.rmtree(os.path.join(books, other), ignore_errors=True)


def drop_copies(series: Series) -> None:
    """After a success. The seals stay."""
    for name in store.names(books := os.path.join(series.folder, BOOKS)):
        for each in store.names(folder := os.path.join(books, name)):
            with suppress(OSError):
                if each == "safe":
                    os.unlink(os.path.join(folder, each))
                elif each.isdigit():
                    shutil.rmtree(os.path.join(folder, each))
