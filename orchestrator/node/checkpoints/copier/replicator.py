"""During an attempt: records each save as it completes, and has it copied. Rank 0's copier does this for all.

`record` and `replicate` may run side by side, so that a slow copy keeps no save from being recorded. A job may delete
a save as soon as it has written the next, so all that keeps one from that is in `record`: the hard links, and the hold.
Neither remembers what is safe: that is worked out from what the disks have now.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Collection, Sequence

from ...protocol.checkpoints import (
    Claim,
    DiskScan,
    DropNewLinks,
    Fetch,
    FileToFetch,
    Hold,
    LinkNewSave,
    MakeRoom,
    Manifest,
    MarkSafe,
    Pin,
    ReopenStore,
    Rotate,
    Scan,
    StoreManifest,
)
from ...protocol.copying import BeginAttempt
from ...protocol.loss import Loss
from ...protocol.runs import Checkpoint
from ...protocol.series import Series
from ..chooser import before_nan, completeness
from ..chooser.candidates import Candidate, CandidateFinder, LiveHistory
from ..manifests import fileinfo, names, pointers
from ..manifests.catalog import Catalog
from ..pool import NodeFailed, Pool, scan_disks
from .forecast import DiskForecast

_NEWEST_SCANNED = 4  # of the newest checkpoints
_FLAWED_BEFORE_WARNING = 3  # saves in a row; the newest two may still be being written


@dataclass
class _Findings:
    """What one scan has shown of the attempt's saves, the newest first."""

    complete_ids: list[str] = field(default_factory=list)
    flaws: list[str] = field(default_factory=list)  # of the saves that are newer than any complete one
    has_recorded: bool = False


class Replicator:
    """Records one attempt's saves, and keeps the newest on two disks. `begin` is what rank 0's disk began with."""

    def __init__(
        self, pool: Pool, series: Series, members: Sequence[str], spares: Sequence[str], begin: BeginAttempt
    ) -> None:
        assert begin.start
        self.safe: Checkpoint | None = None  # the newest that would outlast a disk
        self.warning = ""  # why the job's saves do not count
        self.disk_warning = ""  # which disk will fill
        self.loss: Loss | None = None  # the job's, which the caller keeps up to date
        self.held = ""  # the name of the last save that it has had the disks hold
        self.had_sound = ""  # the name of a sound save that the job has made, even if that is gone
        self.before_nan = ""  # the name of the last sound save, while the loss is NaN
        self.has_seen_save = False
        self.files_at_rest = 0  # how many the last scan has listed, if it found nothing that waits for another
        self.is_superseded = False  # a later attempt uses a member's disk

        self._pool = pool
        self._series = series
        self._members = members
        self._begin = begin
        self._start = begin.start
        self._epoch = begin.start.epoch
        self._writers = {members[rank]: rank for rank in begin.start.disks}
        self._waiting_spares = list(spares)  # the spares that have not been asked to hold copies yet
        self._spares: tuple[str, ...] = ()  # those that hold copies

        self._known: list[Manifest] = []
        self._last_change: dict[str, tuple[object, float]] = {}
        self._shapes: dict[str, completeness.Shape] = {}
        self._complete: list[Manifest] = []  # the newest first
        self._last_rotation: Rotate | None = None
        self._marked_safe: tuple[str, int] | None = None
        self._failed_targets: dict[tuple[str, int], set[str]] = {}  # by save and rank: who has failed to take the copy
        self._first_save: Manifest | None = None  # that looked finished, whether or not it could be recorded
        self._sound: Manifest | None = None  # the newest save that is known to be sound, and can still be had
        self._last_sound_copied: tuple[str, int] | None = None  # or tried to; a disk may lack room
        self._copying = ""  # the id of the save that is being copied, or was last
        self._trimmed_for = ""  # the id of the last save for which older ones have made way
        self._forecast = DiskForecast()

    # Recording.

    def record(self, now: float) -> None:
        """Scan the disks, and record what has become complete."""
        self.files_at_rest = 0
        try:
            catalog = self._catalog()
        except NodeFailed:
            self.safe = None
            raise
        history = self._watch(catalog, now)
        if self._reopen_stores(catalog):
            catalog = self._catalog()
        findings = self._record_saves(catalog, catalog.names, history)
        if findings.has_recorded:
            catalog = self._catalog()
            begun_since = [name for name in catalog.names if name not in history.quiet_times]
            self._record_saves(catalog, begun_since, history)  # on a busy node, one may be gone by the next scan

        flaws = findings.flaws
        recorded = [catalog.manifests[save_id] for save_id in findings.complete_ids if save_id in catalog.manifests]
        self._complete = [manifest for manifest in recorded if not manifest.flaw]
        self.safe = self._newest_safe(catalog)
        if len(flaws) >= _FLAWED_BEFORE_WARNING:
            self.warning = f"the job's checkpoints do not count as complete; {flaws[_FLAWED_BEFORE_WARNING - 1]}"
        else:
            self.warning = ""
        loss = self.loss
        if loss:
            self._hold_newest_sound(catalog, loss)
        self._trim(catalog)
        total_steps = loss.total_steps if loss else None
        self.disk_warning = self._forecast.warning(catalog, self._writers, self._complete, total_steps)
        self._rotate()
        if self._is_at_rest(catalog):
            self.files_at_rest = sum(map(_count_files, catalog.scans.values()))

    def _record_saves(self, catalog: Catalog, checkpoints: Sequence[str], history: LiveHistory) -> _Findings:
        """Judge these checkpoints, and record the saves that are new or have changed."""
        finder = CandidateFinder(catalog, history)
        findings = _Findings()
        for name in reversed(checkpoints):
            candidates = [each for each in finder.candidates(name) if self._is_ours(catalog, each.manifest)]
            if not candidates:
                continue
            latest = candidates[0]
            if not self._first_save and (not latest.flaw or latest.flaw.is_unconfirmed):
                self._first_save = latest.manifest
            if self._needs_recording(catalog, latest) and self._store(catalog, latest.manifest):
                findings.has_recorded = True
            elif latest.flaw and latest.manifest.parts and not findings.complete_ids:
                findings.flaws.append(f"{name}: {latest.flaw.reason}")
            findings.complete_ids += [each.manifest.id for each in candidates if not each.flaw][:1]
        return findings

    def _is_at_rest(self, catalog: Catalog) -> bool:
        """True if the newest checkpoint is complete and copied and, where the job prints a loss, held."""
        if not self._complete or self._complete[0].name != catalog.names[-1] or not self.is_replicated:
            return False
        return self.loss is None or self._sound is self._complete[0]

    def _hold_newest_sound(self, catalog: Catalog, loss: Loss) -> None:
        """Have the disks hold the newest save that a finite loss shows to be sound, and that the job cannot delete."""
        sound = [each for each in self._complete if before_nan.is_sound(catalog, each, loss)]
        self._sound = next((each for each in sound if not catalog.missing(each)), None)
        if sound:
            self.had_sound = sound[0].name
        elif self._first_save and not self.had_sound and before_nan.is_sound(catalog, self._first_save, loss):
            self.had_sound = self._first_save.name

        to_hold = next((each for each in sound if _is_in_stores(catalog, each)), None)
        if to_hold:
            unaware = [node for node, scan in catalog.scans.items() if not _holds_only(scan, to_hold.id)]
            self._pool.ask(dict.fromkeys(unaware, Hold(self._epoch, to_hold.id)))
            self.held = to_hold.name
        self.before_nan = to_hold.name if to_hold and loss.nan_at is not None else ""

    def _trim(self, catalog: Catalog) -> None:
        """Drop older copies for the links of a new save. That follows the hold, which may want one of them."""
        newest = self._complete[0] if self._complete else None
        if not newest or newest.epoch != self._epoch or newest.id == self._trimmed_for:
            return
        self._trimmed_for = newest.id
        # The disks keep the last safe save, but a restart may have copied it without telling them so.
        safe = next((each for each in self._complete if catalog.kept(each) == "copied"), None)
        if safe:
            self._pool.ask(dict.fromkeys(self._writers, MarkSafe(self._epoch, safe.id)))
        request = MakeRoom(self._epoch, newest.id, 0, is_needed=False, spared=self._copying)
        self._pool.ask(dict.fromkeys(self._writers, request))

    def _catalog(self) -> Catalog:
        """Scan the disks. A spare that is lost goes back to waiting; a member that is lost raises NodeFailed."""
        newest = max(_NEWEST_SCANNED, self._series.keep + 1)
        spares = self._spares  # another may be enlisted during the scan
        catalog = scan_disks(self._pool, self._series, list(self._writers), spares, newest, self._known)
        self._known = list(catalog.manifests.values())
        for node, scan in catalog.scans.items():
            if scan.tenant.epoch > self._epoch and node in self._writers:
                self.is_superseded = True
                raise NodeFailed(node, f"run {scan.tenant.run} has begun to use {self._series.seen_as}")
        for node in spares:
            if node not in catalog.scans or catalog.scans[node].tenant.epoch != self._epoch:
                self._spares = tuple(each for each in self._spares if each != node)
                self._waiting_spares.append(node)
        return catalog

    def _reopen_stores(self, catalog: Catalog) -> bool:
        """Replace backup stores that the job has deleted. That waits for a save, as it may still be deleting."""
        if not any(names.is_later(self._series.pattern, name, self._begin.name) for name in catalog.names):
            return False
        requests = {
            node: ReopenStore(replace(self._begin.tenant, node=node), replace(self._start, rank=rank), self._begin.name)
            for node, rank in self._writers.items()
            if not catalog.scans[node].start
        }
        return bool(requests and self._pool.ask(requests).replies)

    def _watch(self, catalog: Catalog, now: float) -> LiveHistory:
        """Note which checkpoints have changed since the last scan, and return for how long each has not."""
        quiet_times = {}
        for name in catalog.names:
            parts = {rank: catalog.files_at(node, name) for node, rank in self._writers.items()}
            parts = {rank: files for rank, files in parts.items() if files}
            if name not in self._last_change or self._last_change[name][0] != parts:
                self._last_change[name] = parts, now
            quiet_times[name] = now - self._last_change[name][1]
            if parts and names.is_later(self._series.pattern, name, self._begin.name):
                self.has_seen_save = True
                self._remember_shape(name, completeness.shape_of(parts))
        self._last_change = {name: self._last_change[name] for name in catalog.names}
        return LiveHistory(quiet_times, self._shapes)

    def _remember_shape(self, name: str, shape: completeness.Shape) -> None:
        """Keep the most that each rank has had under the name, since the job may be deleting it."""
        known = self._shapes.setdefault(name, {})
        known.update({rank: max(counts, known.get(rank, counts)) for rank, counts in shape.items()})
        for old in list(self._shapes)[: -2 * _NEWEST_SCANNED]:
            del self._shapes[old]

    def _is_ours(self, catalog: Catalog, manifest: Manifest) -> bool:
        """True for a save of this attempt, the one that it resumed from, and the run's earlier ones."""
        if manifest.id not in catalog.manifests:
            return manifest.epoch == self._epoch
        is_earlier = manifest.run == self._start.run and not names.is_later(
            self._series.pattern, manifest.name, self._begin.name
        )
        return is_earlier or manifest.epoch == self._epoch or manifest.id == self._start.base

    def _needs_recording(self, catalog: Catalog, candidate: Candidate) -> bool:
        """True for a new complete save, and for a new revision unless it is still flawed."""
        stored = catalog.manifests.get(candidate.manifest.id)
        if not stored:
            return not candidate.flaw
        return candidate.manifest.revision > stored.revision and not (stored.flaw and candidate.flaw)

    def _store(self, catalog: Catalog, manifest: Manifest) -> bool:
        """Record a save, unless a second look shows that it is still being written.

        One that the job has marked as finished is linked even before that look, which is slow on a busy node. Any other
        must wait, since a link leaves the same trace on a file as the rename that would mark it.
        """
        is_new = manifest.id not in catalog.manifests
        wrote = {node: rank for rank, node in manifest.writers.items() if manifest.epoch == self._epoch}
        links = {node: LinkNewSave(self._epoch, manifest, rank) for node, rank in wrote.items() if is_new}
        linked = self._pool.ask(links).replies if manifest.markers else {}
        if not manifest.flaw and self._has_gone_on(catalog, manifest.name, linked):
            self._last_change.pop(manifest.name, None)
            self._pool.ask(dict.fromkeys(links, DropNewLinks(self._epoch)))
            return False
        if not manifest.markers:
            self._pool.ask(links)  # where that fails, `Pin` tries harder, and tells why

        nodes = [*self._writers, *self._spares]
        answers = self._pool.ask({node: StoreManifest(self._epoch, manifest, rank=wrote.get(node)) for node in nodes})
        if not answers.replies:
            answers.require()
        return True

    def _has_gone_on(self, catalog: Catalog, name: str, linked: Collection[str]) -> bool:
        """True if a checkpoint has changed since the scan, or is open for writing. `linked` nodes may lose files."""
        known = {each.id: each.revision for each in self._known}
        again = self._pool.ask(dict.fromkeys(self._writers, Scan(_NEWEST_SCANNED, known, writing=name))).require()
        for node, scan in again.items():
            before = catalog.files_at(node, name)
            now = scan.found[name].files if name in scan.found else {}
            has_changed = not now.items() <= before.items() if node in linked else now != before
            if has_changed or scan.is_writing or scan.outcome != catalog.scans[node].outcome:
                return True
        return False

    def _newest_safe(self, catalog: Catalog) -> Checkpoint | None:
        """Return the newest save that is as safe as this cluster's disks allow."""
        has_one_disk = len(self._writers) + len(self._spares) == 1
        for manifest in self._complete:
            kept = catalog.kept(manifest)
            if kept in ("copied", "shared") or (kept == "alone" and has_one_disk):
                return Checkpoint(f"{self._series.seen_as}/{manifest.name}", fileinfo.saved_at(manifest.parts), kept)
        return None

    def _rotate(self) -> None:
        """Turn every disk's pointers to the newest save, and delete what `keep` does not keep."""
        if not self._complete or self._complete[0].epoch != self._epoch:
            return
        newest = self._complete[0]
        keep = self._series.keep
        beside = {
            pointers.path_beside(newest.name, file_name): pointers.turned_to(self._series, model, newest.name)
            for file_name, model in newest.pointers.items()
        }
        oldest_kept = self._complete[keep - 1].name if 0 < keep <= len(self._complete) else ""
        rotate = Rotate(self._epoch, self._start.run, beside, remove_before=oldest_kept)
        if rotate != self._last_rotation and (beside or oldest_kept):
            on_spares = dict.fromkeys(self._spares, replace(rotate, pointers={}))
            if not self._pool.ask({**dict.fromkeys(self._writers, rotate), **on_spares}).errors:
                self._last_rotation = rotate

    # Copying.

    def enlist_spares(self) -> None:
        """Ask the spares to hold copies. One that shares a member's disk, or serves another run, is left out."""
        asked = self._waiting_spares
        self._waiting_spares = []
        looked = self._pool.ask(dict.fromkeys(asked, Scan(1, {each.id: each.revision for each in self._known})))
        self._waiting_spares += looked.errors
        for node, scan in looked.replies.items():
            if scan.is_busy and scan.tenant.run != self._start.run:
                self._waiting_spares.append(node)
                continue
            first = self._pool.ask({node: Claim(self._epoch, self._start.run, node)}).replies.get(node)
            begin = BeginAttempt(replace(self._begin.tenant, node=node))
            if first == node and not self._pool.ask({node: begin}).errors:
                self._spares = (*self._spares, node)
                self._marked_safe = None
                self._last_sound_copied = None
            elif first in (None, node):
                self._waiting_spares.append(node)

    @property
    def is_replicated(self) -> bool:
        """True if `replicate` has nothing to do."""
        return self._is_newest_safe and not self._is_sound_uncopied

    @property
    def _is_sound_uncopied(self) -> bool:
        manifest = self._sound
        return manifest is not None and self._last_sound_copied != (manifest.id, manifest.revision)

    @property
    def _is_newest_safe(self) -> bool:
        if not self._complete:
            return True
        newest = self._complete[0]
        safe = self.safe
        is_safe = safe is not None and safe.path == f"{self._series.seen_as}/{newest.name}"
        return is_safe and self._marked_safe == (newest.id, newest.revision)

    def replicate(self) -> None:
        """Get the newest sound save, and the newest of all, onto two disks. Raises NodeFailed if the latter fails."""
        disks = [*self._writers, *self._spares]
        sound = self._sound
        if sound and self._is_sound_uncopied:
            with suppress(NodeFailed):  # one disk is better than none
                self._pin_and_copy(sound, disks)
            self._last_sound_copied = sound.id, sound.revision
        if self._is_newest_safe:
            return
        manifest = self._complete[0]
        self._pin_and_copy(manifest, disks)
        self._pool.ask(dict.fromkeys(disks, MarkSafe(self._epoch, manifest.id)))
        self._marked_safe = manifest.id, manifest.revision
        self._failed_targets.clear()

    def _pin_and_copy(self, manifest: Manifest, disks: list[str]) -> None:
        """Give every disk the manifest, have each writer put its files into its backup store, and copy them."""
        self._copying = manifest.id
        self._pool.ask(dict.fromkeys(disks, StoreManifest(self._epoch, manifest)))
        pins = {
            node: Pin(self._epoch, manifest.id, rank, may_copy=len(disks) > 1)
            for node, rank in self._writers.items()
            if rank in manifest.parts
        }
        self._pool.ask(pins)
        if len(disks) > 1:
            self._copy(manifest, disks)

    def _scan(self, disks: list[str]) -> Catalog:
        return scan_disks(self._pool, self._series, members=[], others=disks, newest=_NEWEST_SCANNED, known=self._known)

    def _copy(self, manifest: Manifest, disks: list[str]) -> None:
        """Copy each file that only one disk has to a second. Raises NodeFailed if some node fails to take its copy."""
        fetches: dict[str, list[FileToFetch]] = {}
        for rank, files in self._files_on_one_disk(manifest, disks).items():
            target = self._target_for(manifest, rank, holder=files[0].holder, busy=set(fetches))
            fetches.setdefault(target, []).extend(files)

        sizes = {node: sum(file.info.size for file in files) for node, files in fetches.items()}
        answers = self._pool.ask(
            {node: MakeRoom(self._epoch, manifest.id, sizes[node], is_needed=False) for node in sizes}
        )
        ready = {node: Fetch(self._epoch, manifest.id, manifest.name, fetches[node]) for node in answers.replies}
        answers.errors.update(self._pool.ask(ready).errors)
        for node in answers.errors:
            for file in fetches[node]:
                self._failed_targets.setdefault((manifest.id, file.rank), set()).add(node)
        answers.require()

    def _files_on_one_disk(self, manifest: Manifest, disks: list[str]) -> dict[int, list[FileToFetch]]:
        """Return the save's files that still need a copy, by the rank that wrote them."""
        catalog = self._scan(disks)
        reason = catalog.missing(manifest)
        if reason:
            raise NodeFailed(manifest.name, reason)
        files: dict[int, list[FileToFetch]] = {}
        for (rank, path), sources in catalog.sources(manifest).items():
            if len({source.node for source in sources}) == 1:
                files.setdefault(rank, []).append(sources[0].file_to_fetch(manifest, rank, path))
        return files

    def _target_for(self, manifest: Manifest, rank: int, holder: str, busy: set[str]) -> str:
        """Return who is to hold a copy of a part: a spare, or else the next member that has not failed to."""
        ring = list(self._writers)
        after_holder = ring.index(holder) + 1 if holder in ring else 0
        nodes = [node for node in (*self._spares, *ring[after_holder:], *ring[:after_holder]) if node != holder]
        failed = self._failed_targets.get((manifest.id, rank), set())
        if failed.issuperset(nodes):
            failed.clear()
        return min(nodes, key=lambda node: (node in failed, node in busy and node in self._spares))


def _is_in_stores(catalog: Catalog, manifest: Manifest) -> bool:
    """True if every file of the save is in some backup store."""
    return all(any(source.is_copy for source in sources) for sources in catalog.sources(manifest).values())


def _holds_only(scan: DiskScan, save_id: str) -> bool:
    """True if the disk holds no other save, and this one if it knows of it."""
    return all(note.is_held == (each == save_id) for each, note in scan.notes.items())


def _count_files(scan: DiskScan) -> int:
    copies = [files for parts in scan.copies.values() for files in parts.values()]
    return sum(len(each.files) for each in scan.found.values()) + sum(map(len, copies))
