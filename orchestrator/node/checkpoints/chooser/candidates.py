"""Finds the saves that a name stands for: the recorded ones as they are now, and those that no manifest explains.

A file that changed while a job ran is the job's work, and counts only if the save is complete with it. A file that
changed at another time is the user's, and wins.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from typing import Mapping, NamedTuple

from ...protocol.checkpoints import CheckpointScan, DiskScan, Files, Manifest
from ...protocol.copying import AttemptStart, Pointer, Training
from ..manifests import fileinfo, names, pointers
from ..manifests.catalog import Catalog, was_written_by_job
from . import completeness
from .completeness import Flaw, SaveEvidence, Shape

EDIT_QUIET = 5.0  # seconds; a change that stays so long while the job goes on is no save that broke off


@dataclass(frozen=True)
class Candidate:
    """A save that a name may stand for, with the reason why it cannot be used, if there is one."""

    manifest: Manifest
    flaw: Flaw | None = None
    is_recorded: bool = False  # in some revision
    edited: tuple[str, ...] = ()  # the files that the user has changed since


@dataclass(frozen=True)
class LiveHistory:
    """What the replicator has seen of a running job's saves over time."""

    quiet_times: Mapping[str, float]  # for how long each checkpoint has not changed
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # also of those that the job has deleted since


class _Change(NamedTuple):
    """A file in the job's folder that differs from its save's manifest."""

    node: str
    rank: int
    path: str
    old_size: int | None  # None for a new file
    is_by_job: bool


class CandidateFinder:
    """Compares the disks' files with the manifests. `watched` is given only while the job runs."""

    def __init__(self, catalog: Catalog, watched: LiveHistory | None = None, world_size: int = 0) -> None:
        self._catalog = catalog
        self._series = catalog.series
        self._watched = watched
        self._world_size = world_size

    def candidates(self, name: str) -> list[Candidate]:
        """Return the saves of this name, the latest first."""
        recorded = [each for each in self._catalog.manifests.values() if each.name == name]
        found = [candidate for manifest in recorded for candidate in self._as_it_is_now(manifest)]
        found += self._unrecorded(name, recorded)
        found = [each for each in found if not self._catalog.is_rolled_back(each.manifest)]
        return sorted(found, key=_recency, reverse=True)

    # Saves without a manifest.

    def _unrecorded(self, name: str, recorded: list[Manifest]) -> list[Candidate]:
        """Return the saves of this name that no manifest explains: one for each attempt, and one for the rest."""
        by_epoch: dict[int, dict[int, str]] = {}
        unknown_origin = []
        for node, scan in self._catalog.scans.items():
            files = self._catalog.files_at(node, name)
            if name not in scan.found or any(self._explains(manifest, node) for manifest in recorded):
                continue
            if scan.start and (not files or was_written_by_job(scan, fileinfo.newest_ns(files))):
                by_epoch.setdefault(scan.start.epoch, {}).setdefault(scan.start.rank, node)
            else:
                unknown_origin.append(node)

        found = []
        for writers in by_epoch.values():
            parts = {rank: self._catalog.scans[node].found[name] for rank, node in writers.items()}
            found.append(self._of_attempt(name, parts, writers))
        return found + self._of_unknown_origin(name, unknown_origin)

    def _explains(self, manifest: Manifest, node: str) -> bool:
        """True if what the node has under the manifest's name is that save, changed or not."""
        scan = self._catalog.scans[node]
        note = scan.notes.get(manifest.id)
        if note and note.rank is not None:
            return True
        if scan.start and scan.start.epoch == manifest.epoch:
            return True
        files = self._catalog.files_at(node, manifest.name).items()
        return any(
            fileinfo.is_file(info) and fileinfo.same(part.get(path), info)
            for part in manifest.parts.values()
            for path, info in files
        )

    def _of_attempt(self, name: str, parts: dict[int, CheckpointScan], writers: dict[int, str]) -> Candidate:
        """Judge the files that one attempt has written under this name."""
        scan = self._catalog.scans[next(iter(writers.values()))]
        assert scan.start
        save = self._save_of_attempt(name, parts, scan.start)
        start = replace(scan.start, training=scan.start.training or scan.old_training)
        return Candidate(self._manifest(name, save, start, writers), completeness.judge(self._series, save))

    def _save_of_attempt(self, name: str, parts: dict[int, CheckpointScan], start: AttemptStart) -> SaveEvidence:
        """Gather the evidence on a save, with which of its attempt's disks are absent and how the job ended."""
        scans = self._catalog.scans.values()
        disks = {each.start.rank: each for each in scans if each.start and each.start.epoch == start.epoch}
        save = self._save(name, parts, disks, start)
        save.disks = start.disks
        save.absent = tuple(rank for rank in start.disks if rank not in disks)
        if save.absent and not self._recorded_before(name, start):
            save.before = {}  # the one before cannot show who writes, as it may lack the same part
        outcomes = {scan.outcome for scan in disks.values()}
        if outcomes == {"succeeded"} and not save.absent:
            save.quiet_seconds = completeness.FINISHED
        elif self._watched and "failed" not in outcomes:
            save.quiet_seconds = self._watched.quiet_times.get(name, 0.0)
        return save

    def _of_unknown_origin(self, name: str, nodes: list[str]) -> list[Candidate]:
        """Judge files that no job of orch's is known to have written, such as a checkpoint that the user brought."""
        catalog = self._catalog
        ranks = {node: rank for rank, node in enumerate(catalog.members) if node in nodes}
        if not ranks and not catalog.cuts:
            ranks = {node: rank for rank, node in enumerate(nodes)}
        parts: dict[int, CheckpointScan] = {}
        for node, rank in ranks.items():
            if catalog.scans[node].found[name].files not in [part.files for part in parts.values()]:
                parts[rank] = catalog.scans[node].found[name]  # or else it is one disk, or a copy
        if not parts:
            return []
        if self._series.layout:
            parts = _without_broken_copies(parts)

        writers = {rank: node for node, rank in ranks.items() if rank in parts}
        disks = {rank: catalog.scans[node] for rank, node in writers.items()}
        training = next((scan.old_training for scan in disks.values() if scan.old_training), {})
        for rank, disk in disks.items():
            training = _training_of_follow_up(disk, fileinfo.newest_ns(parts[rank].files)) or training
        start = AttemptStart(epoch=catalog.last_epoch + 1, training=training)
        save = self._save(name, parts, disks, start)
        save.quiet_seconds = completeness.LONG_QUIET
        return [Candidate(self._manifest(name, save, start, writers), completeness.judge(self._series, save))]

    def _save(
        self, name: str, parts: dict[int, CheckpointScan], disks: Mapping[int, DiskScan], start: AttemptStart
    ) -> SaveEvidence:
        """Gather what the disks of one attempt say about a save, its neighbours and the pointers beside it."""
        parts = {rank: part for rank, part in parts.items() if part.files}
        save = SaveEvidence(parts, world_size=start.world_size or self._world_size)
        shapes = self._shapes_on(disks)

        later = [other for other in shapes if names.is_later(self._series.pattern, other, name)]
        save.after = [shapes[other] for other in later]
        save.is_followed = bool(parts) and all(disks[rank].found.keys() & later for rank in parts)
        save.before, save.markers_before = self._previous(name, start, shapes)
        self._add_pointer_evidence(save, name, disks)
        return save

    def _shapes_on(self, disks: Mapping[int, DiskScan]) -> dict[str, Shape]:
        """Return the shape of each checkpoint that has files on these disks, the oldest first."""
        shapes = {}
        for name in self._catalog.names:
            parts = {rank: disk.found[name].files for rank, disk in disks.items() if name in disk.found}
            shape = completeness.shape_of({rank: files for rank, files in parts.items() if files})
            if shape:
                shapes[name] = shape
        return shapes

    def _previous(self, name: str, start: AttemptStart, on_disks: dict[str, Shape]) -> tuple[Shape, int]:
        """Return the shape that a save should resemble, and how many markers it should have."""
        pattern = self._series.pattern
        seen = self._watched.shapes if self._watched else {}  # the job may have deleted some of these
        seen_earlier = names.oldest_first(pattern, [other for other in seen if names.is_later(pattern, name, other)])

        recorded = self._recorded_before(name, start)
        if recorded:
            since = [seen[other] for other in seen_earlier if names.is_later(pattern, other, recorded.name)]
            return completeness.new_usual_shape(since) or completeness.shape_of(recorded.parts), recorded.markers
        if seen_earlier:
            return seen[seen_earlier[-1]], 0
        earlier = [other for other in on_disks if names.is_later(pattern, name, other)]
        if earlier and not self._watched and not start.base:
            return on_disks[earlier[-1]], 0
        return {}, 0

    def _add_pointer_evidence(self, save: SaveEvidence, name: str, disks: Mapping[int, DiskScan]) -> None:
        """Note how many disks have a pointer to the save, and whether one is still to come."""
        keeps_pointer = bool(pointers.declared(self._series))
        has_moved_on = False
        for disk in disks.values():
            present = self._pointers(disk, name).values()
            by_job = [pointer for pointer in present if not pointer.is_ours]
            if present:
                keeps_pointer = True
            if any(pointers.names_it(self._series, pointer, name) for pointer in by_job):
                save.pointed_at += 1
            if any(pointers.names_later(self._series, pointer, name) for pointer in by_job):
                has_moved_on = True
        save.awaits_pointer = keeps_pointer and not has_moved_on

    def _recorded_before(self, name: str, start: AttemptStart) -> Manifest | None:
        """Return the last save that this one should resemble: one of the same training on as many nodes."""
        pattern = self._series.pattern
        alike = [
            manifest
            for manifest in self._catalog.manifests.values()
            if names.is_later(pattern, name, manifest.name) and _is_comparable(manifest, start)
        ]
        return max(alike, key=lambda manifest: names.order(pattern, manifest.name), default=None)

    def _pointers(self, scan: DiskScan, name: str) -> dict[str, Pointer]:
        """Return the disk's pointers beside this checkpoint that can mark it as finished, by file name."""
        wanted = [pointers.declared(self._series)] if self._series.done else pointers.file_names(self._series)
        paths = {file_name: pointers.path_beside(name, file_name) for file_name in wanted}
        return {file_name: scan.pointers[path] for file_name, path in paths.items() if path in scan.pointers}

    def _pointer_models(self, name: str) -> dict[str, Pointer]:
        """Return the pointers that the job keeps beside a checkpoint, so that they outlast their disk."""
        models = {}
        for scan in self._catalog.scans.values():
            for file_name in pointers.file_names(self._series):
                pointer = scan.pointers.get(pointers.path_beside(name, file_name))
                if pointer and pointer.text:
                    models[file_name] = Pointer(pointer.text, pointer.is_link)
        return models

    def _manifest(self, name: str, save: SaveEvidence, start: AttemptStart, writers: dict[int, str]) -> Manifest:
        """Make a save's manifest. The same files get the same id, whoever makes it."""
        parts = {rank: save.parts[rank].files for rank in sorted(save.parts)}
        fingerprint = repr((name, start.epoch, [(rank, sorted(files.items())) for rank, files in parts.items()]))
        return Manifest(
            id=f"save-{hashlib.sha256(fingerprint.encode()).hexdigest()[:12]}",
            name=name,
            parts=parts,
            run=start.run,
            attempt=start.attempt,
            nodes=start.nodes,
            world_size=start.world_size,
            training=start.training,
            epoch=start.epoch,
            writers={rank: writers[rank] for rank in parts},
            markers=completeness.count_markers(self._series, save),
            pointers=self._pointer_models(name),
            planned_steps=max((part.planned_steps for part in save.parts.values()), default=0),
            is_elastic=any(part.is_elastic for part in save.parts.values()),
        )

    # Saves with a manifest.

    def _as_it_is_now(self, manifest: Manifest) -> list[Candidate]:
        """Return what has become of a recorded save: it was saved again, has grown, was edited, or is unchanged."""
        changes = self._changes(manifest)
        by_job = [change for change in changes if change.is_by_job]
        edits = [change for change in changes if not change.is_by_job]

        resaved = self._saved_again(manifest, by_job)
        if resaved and not resaved.flaw:
            return [resaved, _as_recorded(manifest)]

        has_only_grown = by_job and all(self._is_growth(manifest, change) for change in by_job)
        if manifest.flaw or has_only_grown:
            grown = self._grown(manifest, by_job)
            if grown:
                return [grown]
        elif self._is_repair(manifest, by_job):
            edits += [change for change in by_job if change.old_size is not None]
        if edits:
            return [self._edited(manifest, edits)]

        if not changes and not manifest.pointers:
            late_pointers = self._pointer_models(manifest.name)  # the job may write its first after the save
            if late_pointers:
                manifest = replace(manifest, revision=manifest.revision + 1, pointers=late_pointers)
        return [_as_recorded(manifest)]

    def _changes(self, manifest: Manifest) -> list[_Change]:
        """Return the files, on all disks, that are new or changed since the save was recorded."""
        changes = []
        seen: list[tuple[int, Files]] = []  # nodes that share a disk show the same files
        for node, scan in self._catalog.scans.items():
            found = scan.found.get(manifest.name)
            state = scan.notes.get(manifest.id)
            if state and state.rank is not None and state.checked_revision == manifest.revision:
                rank = state.rank
                is_checked = True
            elif scan.start and scan.start.epoch == manifest.epoch and not self._has_another(node, manifest):
                rank = scan.start.rank  # it may have begun its part only after the recording
                is_checked = False
            else:
                continue
            if found and (rank, found.files) not in seen:
                seen.append((rank, found.files))
                changes += self._changes_on(node, manifest, rank, is_checked)
        return changes

    def _changes_on(self, node: str, manifest: Manifest, rank: int, is_checked: bool) -> list[_Change]:
        """Return one disk's changes. `is_checked` says that its files once matched the manifest."""
        scan = self._catalog.scans[node]
        found = scan.found[manifest.name]
        state = scan.notes.get(manifest.id)
        expected = fileinfo.files_for(manifest.parts, rank) if is_checked else manifest.parts.get(rank, {})
        is_run_known = bool(scan.start and scan.start.run)

        changes = []
        for path, info in found.files.items():
            old = expected.get(path)
            if fileinfo.is_folder(info) or names.is_draft(path) or fileinfo.same(old, info):
                continue
            is_by_job = is_run_known and was_written_by_job(scan, info.mtime_ns)
            if old and info.mtime_ns < old.mtime_ns and state and state.wrote:
                is_by_job = False  # an older file has been put in its place
            if is_by_job or (is_checked and path not in found.truncated):
                changes.append(_Change(node, rank, path, old_size=old.size if old else None, is_by_job=is_by_job))
        return changes

    def _has_another(self, node: str, manifest: Manifest) -> bool:
        """True if the node has a different save under the manifest's name."""
        notes = self._catalog.scans[node].notes.items()
        return any(note.name == manifest.name and note.rank is not None and key != manifest.id for key, note in notes)

    def _found(self, manifest: Manifest, change: _Change) -> CheckpointScan:
        return self._catalog.scans[change.node].found[manifest.name]

    def _saved_again(self, manifest: Manifest, changes: list[_Change]) -> Candidate | None:
        """Judge the files that the job has written anew as a save of their own, if it has replaced any."""
        if all(change.old_size is None for change in changes):
            return None
        starts = {change.node: self._catalog.scans[change.node].start or AttemptStart() for change in changes}
        start = max(starts.values(), key=lambda each: each.epoch)
        parts = {}
        writers = {}
        for node in [node for node in starts if starts[node].epoch == start.epoch]:
            found = self._catalog.scans[node].found[manifest.name]
            renewed = {change.path for change in changes if change.node == node}
            files = {path: info for path, info in found.files.items() if path in renewed or not info.mtime_ns}
            parts[starts[node].rank] = replace(found, files=files, was_renamed=False)
            writers[starts[node].rank] = node
        save = self._save_of_attempt(manifest.name, parts, start)
        save.is_followed = False
        again = self._manifest(manifest.name, save, start, writers)
        if _file_count(again) < _file_count(manifest):
            return None
        if manifest.parts.keys() == parts.keys():
            save.before = completeness.shape_of(manifest.parts)
            save.markers_before = manifest.markers
        if save.pointed_at:  # it may be the old save's pointer, which proves nothing of this one
            save.pointed_at = 0
            save.awaits_pointer = False
            save.markers_before = 0
        return Candidate(again, completeness.judge(self._series, save))

    def _is_growth(self, manifest: Manifest, change: _Change) -> bool:
        """True if the attempt that wrote the save has added a file to it, or made one longer."""
        start = self._catalog.scans[change.node].start
        size = self._found(manifest, change).files[change.path].size
        is_longer = change.old_size is None or size > change.old_size
        return is_longer and start is not None and start.epoch == manifest.epoch

    def _grown(self, manifest: Manifest, changes: list[_Change]) -> Candidate | None:
        """Judge a save that went on after it was recorded. Returns None if its manifest still holds."""
        parts = {rank: CheckpointScan(dict(files)) for rank, files in manifest.parts.items()}
        writers = dict(manifest.writers)
        for change in changes:
            found = self._found(manifest, change)
            files = parts[change.rank].files if change.rank in parts else {}
            files[change.path] = found.files[change.path]
            parts[change.rank] = replace(found, files=files, was_renamed=False)
            writers.setdefault(change.rank, change.node)
        starts = [each.start for each in self._catalog.scans.values() if each.start]
        start = next((each for each in starts if each.epoch == manifest.epoch), None)
        if not start:
            return None
        save = self._save_of_attempt(manifest.name, parts, start)
        if manifest.markers and not completeness.count_markers(self._series, save):  # its pointer has moved on
            save.pointed_at = manifest.markers
        if not manifest.flaw:
            save.absent = ()  # their parts were there when it was recorded
        flaw = completeness.judge(self._series, save)
        has_only_extras = parts.keys() == manifest.parts.keys() and all(each.old_size is None for each in changes)
        if flaw and (manifest.markers or manifest.flaw) and has_only_extras:
            return None
        grown = replace(
            manifest,
            revision=manifest.revision + 1,
            parts={rank: parts[rank].files for rank in sorted(parts)},
            writers=writers,
            markers=max(manifest.markers, completeness.count_markers(self._series, save)),
            flaw=flaw.reason if flaw else "",
        )
        return Candidate(grown, flaw, is_recorded=True)

    def _is_repair(self, manifest: Manifest, changes: list[_Change]) -> bool:
        """True if changes that were made while the job ran look like a repair, and not like a save that broke off."""
        if not self._watched or self._watched.quiet_times.get(manifest.name, 0.0) < EDIT_QUIET:
            return False
        for change in changes:
            found = self._found(manifest, change)
            is_short = completeness.has_shrunk(found.files[change.path].size, change.old_size or 0)
            if is_short or found.truncated or self._catalog.scans[change.node].outcome == "failed":
                return False
        return True

    def _edited(self, manifest: Manifest, changes: list[_Change]) -> Candidate:
        """Put the user's files in the place of the job's. An edit of a file that only one rank wrote goes to all."""
        parts = {rank: dict(files) for rank, files in manifest.parts.items()}
        for change in changes:
            writer = fileinfo.writers_for(manifest.parts, change.rank).get(change.path)
            if writer is not None:
                parts[writer].pop(change.path, None)
        for change in changes:
            parts.setdefault(change.rank, {})[change.path] = self._found(manifest, change).files[change.path]
        parts = {rank: parts[rank] for rank in sorted(parts) if parts[rank]}
        training = manifest.training
        for change in changes:
            if change.old_size is not None:  # an evaluation may well add its results
                written_ns = self._found(manifest, change).files[change.path].mtime_ns
                training = _training_of_follow_up(self._catalog.scans[change.node], written_ns) or training
        edited = replace(manifest, revision=manifest.revision + 1, parts=parts, training=training)
        return replace(_as_recorded(edited), edited=tuple(sorted({change.path for change in changes})))


def _as_recorded(manifest: Manifest) -> Candidate:
    return Candidate(manifest, Flaw(manifest.flaw) if manifest.flaw else None, is_recorded=True)


def _training_of_follow_up(scan: DiskScan, written_ns: int) -> Training:
    """Return the training of a follow-up that may have written a file at that time, or nothing."""
    if scan.follow_up and written_ns >= scan.follow_up.began_ns:
        return scan.follow_up.training
    return {}


def _recency(candidate: Candidate) -> tuple[int, float]:
    return candidate.manifest.epoch, fileinfo.saved_at(candidate.manifest.parts)


def _file_count(manifest: Manifest) -> int:
    return sum(len(files) for files in manifest.parts.values())


def _is_comparable(manifest: Manifest, start: AttemptStart) -> bool:
    """True for a complete save that this attempt wrote, or an earlier one of its run with the same ranks."""
    is_of_run = start.run and manifest.run == start.run and manifest.attempt and manifest.writers
    if manifest.flaw or not (manifest.epoch == start.epoch or is_of_run):
        return False
    has_same_size = manifest.nodes == start.nodes and manifest.world_size == start.world_size
    return has_same_size and set(manifest.parts) <= set(start.disks)


def _without_broken_copies(parts: dict[int, CheckpointScan]) -> dict[int, CheckpointScan]:
    """Leave out the shorter of two files with one name. A framework's ranks write no name twice, so it broke off."""
    sizes: dict[str, int] = {}
    for part in parts.values():
        for path, info in part.files.items():
            sizes[path] = max(info.size, sizes.get(path, 0))
    kept = {}
    for rank, part in parts.items():
        files = {path: info for path, info in part.files.items() if info.size == sizes[path]}
        kept[rank] = replace(part, files=files, truncated=tuple(path for path in part.truncated if path in files))
    return kept
