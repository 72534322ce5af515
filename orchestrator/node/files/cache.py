"""A node's cache of contents, in `<state_dir>/code/`. Nodes with one home share it, so it relies on no lock.

`contents/DIGEST` holds a file or a pack. `pins/RUN` names the listing that a run needs. `large/DIGEST` says in which
run's folder a large file already lies. `ledgers/` has, for each workdir, what orch put there, and
`summaries/` may have the same in short. `outlines/DIGEST` says which contents a listing needs.
"""

from __future__ import annotations

import hashlib
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Iterable

from ..protocol.snapshots import CollectCache, Item, Snapshot
from ..rpc.helper import Call
from ..supervise import store
from . import drafts, ledger
from .ledger import Put
from .outlines import Outline, Outlines
from .removal import remove_all
from .summary import Summary

_LAUNCH_SECONDS = 3600.0  # for so long, a pin counts although its run has not armed here


@dataclass(frozen=True)
class _Pin:
    listing: str


@dataclass(frozen=True)
class _Copy:
    place: str
    size: int
    mtime_ns: int


class Cache:
    """The folders and records of a node's cache."""

    def __init__(self, state_dir: str) -> None:
        top = os.path.join(state_dir, "code")
        self.contents = os.path.join(top, "contents")
        self.pins = os.path.join(top, "pins")
        self.large = os.path.join(top, "large")
        self.ledgers = os.path.join(top, "ledgers")
        self.summaries = os.path.join(top, "summaries")
        self.outlines = Outlines(os.path.join(top, "outlines"))

    def ledger(self, workdir: str, items: Iterable[Item] = ()) -> dict[str, Put]:
        return ledger.read(os.path.join(self.ledgers, _name_of(workdir)), items)

    def ledger_checked_at(self, workdir: str) -> int:
        return ledger.checked_at(os.path.join(self.ledgers, _name_of(workdir)))

    def save_ledger(self, workdir: str, files: dict[str, Put], checked_ns: int) -> None:
        self.save_summary(workdir, None)
        ledger.write(os.path.join(self.ledgers, _name_of(workdir)), workdir, files, checked_ns)

    def summary(self, workdir: str) -> Summary | None:
        return store.read(os.path.join(self.summaries, _name_of(workdir)), Summary)

    def save_summary(self, workdir: str, summary: Summary | None) -> None:
        if summary:
            _write(self.summaries, _name_of(workdir), summary)
        else:
            remove_all([os.path.join(self.summaries, _name_of(workdir))])

    def place(self, digest: str) -> str:
        return os.path.join(self.contents, digest)

    def outline(self, listing: str) -> Outline | None:
        """Return a listing's outline, or None if the listing is missing or damaged."""
        if kept := self.outlines.get(listing):
            return kept
        snapshot = store.read(self.place(listing), Snapshot)
        return self.outlines.put(listing, snapshot) if snapshot else None

    def pin(self, run: str, listing: str) -> None:
        """Keep the contents of this listing in the cache for as long as the run is on the node."""
        _write(self.pins, run, _Pin(listing))

    def unpin(self, run: str) -> None:
        with suppress(OSError):
            os.unlink(os.path.join(self.pins, run))

    def note_large(self, digest: str, place: str) -> None:
        status = os.stat(place)
        _write(self.large, digest, _Copy(place, status.st_size, status.st_mtime_ns))

    def forget_large(self, digest: str) -> None:
        with suppress(OSError):
            os.unlink(os.path.join(self.large, digest))

    def find_large(self, digest: str) -> str | None:
        """Return the place of a large file with this digest, if nothing has written to it since it was noted."""
        with suppress(OSError):
            if copy := store.read(os.path.join(self.large, digest), _Copy):
                status = os.stat(copy.place)
                return copy.place if (status.st_size, status.st_mtime_ns) == (copy.size, copy.mtime_ns) else None
        return None


def _name_of(workdir: str) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(workdir))).hexdigest()


def _write(folder: str, name: str, record: object) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    store.write(os.path.join(folder, name), record)


def collect(call: Call, request: CollectCache) -> int:
    """Delete the contents that no run needs, and return their bytes.

    It needs no lock: a launch pins before it looks at the cache, and this lists the cache before it reads the pins.
    """
    cache = Cache(call.state_dir)
    drafts.remove_abandoned(cache.contents)
    present = {name for name in store.names(cache.contents) if not name.startswith(drafts.OURS)}
    needed = _pinned_contents(cache, call.state_dir, request.removed)
    if needed is None:
        return 0

    freed = remove_all([cache.place(digest) for digest in present - needed])
    cache.outlines.keep_only(needed)
    _drop_stale_records(cache)
    return freed


def _pinned_contents(cache: Cache, state_dir: str, removed_runs: list[str]) -> set[str] | None:
    """Return the digests that runs need, and unpin the runs that are gone. None means that any may be needed."""
    needed: set[str] = set()
    listings_read = set()
    for run in store.names(cache.pins):
        path = os.path.join(cache.pins, run)
        with suppress(FileNotFoundError):
            is_armed = os.path.isdir(os.path.join(state_dir, "runs", run))
            is_launching = run not in removed_runs and time.time() - os.stat(path).st_mtime < _LAUNCH_SECONDS
            if not is_armed and not is_launching:
                cache.unpin(run)
                continue
            pin = store.read(path, _Pin)
            if not pin or pin.listing in listings_read:
                continue
            if outline := cache.outline(pin.listing):
                needed.update(outline.contents)
                listings_read.add(pin.listing)
            elif is_launching:
                return None  # its listing is still on its way
            needed.add(pin.listing)
    return needed


def _drop_stale_records(cache: Cache) -> None:
    """Forget the large files that have changed, and the ledgers of workdirs that are gone."""
    with suppress(OSError):
        remove_all([f"{cache.large}/{digest}" for digest in store.names(cache.large) if not cache.find_large(digest)])
    for name in store.names(cache.ledgers):
        path = os.path.join(cache.ledgers, name)
        with suppress(OSError):
            workdir = ledger.workdir_of(path)
            if workdir and not os.path.isdir(workdir):
                remove_all([os.path.join(cache.summaries, name), path])
