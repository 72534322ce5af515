"""Joins the scans of the disks within reach, and finds where each file of a save is."""

from __future__ import annotations

from collections import Counter
from typing import Collection, Dict, Iterable, List, Mapping, NamedTuple, Sequence, Tuple

from ...protocol.checkpoints import DiskScan, FileInfo, Files, FileToFetch, Manifest
from ...protocol.copying import AttemptStart, Rollback
from ...protocol.series import Series
from . import fileinfo, names


class Source(NamedTuple):
    """A place where one file of a save can be read."""

    node: str
    is_copy: bool  # in the backup store, and not in the job's folder

    def file_to_fetch(self, manifest: Manifest, rank: int, path: str) -> FileToFetch:
        """Return the order to fetch one rank's file from here."""
        if self.is_copy:
            place = names.backup_path(manifest.id, manifest.name, rank, path)
        else:
            place = names.job_path(manifest.name, path)
        return FileToFetch(rank, path, manifest.parts[rank][path], holder=self.node, place=place)


Sources = Dict[Tuple[int, str], List[Source]]  # by the rank that wrote the file, and its path
_MOST_ROLLBACKS = 20
_NO_RANK = -1


class Catalog:
    """All checkpoints and manifests on the disks that have answered.

    `members` are the nodes of the attempt at hand. `known` has the manifests that the disks were told to leave out.
    """

    def __init__(
        self, series: Series, scans: Mapping[str, DiskScan], members: Sequence[str], known: Iterable[Manifest] = ()
    ) -> None:
        self.series = series
        self.scans = scans
        self.members = [node for node in members if node in scans]
        self.manifests = _latest_revisions(scans.values(), known)  # by id
        self._last_sources: tuple[Manifest, Sources] | None = None  # callers ask several things about one save in a row

        rollbacks = {rollback for scan in scans.values() for rollback in scan.tenant.cuts}
        self.cuts = tuple(sorted(rollbacks)[-_MOST_ROLLBACKS:])

        in_folders = {name for scan in scans.values() for name in scan.found}
        recorded = {manifest.name for manifest in self.manifests.values()}
        self.names = names.oldest_first(series.pattern, in_folders | recorded)

    @property
    def last_epoch(self) -> int:
        epochs = [scan.tenant.epoch for scan in self.scans.values()]
        return max([0, *epochs, *(manifest.epoch for manifest in self.manifests.values())])

    @property
    def last_start(self) -> AttemptStart:
        """The last attempt that wrote to a member's disk."""
        starts = [self.scans[node].start or AttemptStart() for node in self.members]
        return max(starts, key=lambda start: start.epoch, default=AttemptStart())

    def is_rolled_back(self, manifest: Manifest) -> bool:
        return is_rolled_back(self.series, self.cuts, manifest.name, manifest.epoch)

    def files_at(self, node: str, name: str) -> Files:
        """Return the files that the node has under this name in the job's folder."""
        found = self.scans[node].found.get(name)
        return found.files if found else {}

    def rank_at(self, node: str, manifest: Manifest) -> int | None:
        """Return the rank whose files of the save this node has in the job's folder."""
        notes = self.scans[node].notes
        if manifest.id in notes:
            return notes[manifest.id].rank
        return next((rank for rank, writer in manifest.writers.items() if writer == node), None)

    def sources(self, manifest: Manifest) -> Sources:
        """Return who has each file of the save. Copies come first, since the job cannot delete those."""
        last = self._last_sources
        if not last or last[0] is not manifest:
            last = (manifest, self._find_sources(manifest))
            self._last_sources = last
        return last[1]

    def _find_sources(self, manifest: Manifest) -> Sources:
        parts = manifest.parts
        sources: Sources = {}
        for rank, files in parts.items():
            for path, info in files.items():
                if fileinfo.is_file(info):
                    sources[rank, path] = []

        def add_if_same(rank: int, path: str, info: FileInfo, source: Source) -> None:
            if (rank, path) in sources and fileinfo.same(info, parts[rank][path]):
                sources[rank, path].append(source)

        for node, scan in self.scans.items():
            in_store = Source(node, is_copy=True)
            for rank, files in scan.copies.get(manifest.id, {}).items():
                for path, info in files.items():
                    add_if_same(rank, path, info, in_store)

        lowest_writers = fileinfo.writers_for(parts, _NO_RANK)
        writer_counts = Counter(path for files in parts.values() for path in files)
        for node in self.scans:
            own_rank = self.rank_at(node, manifest)
            in_folder = Source(node, is_copy=False)
            for path, info in self.files_at(node, manifest.name).items():
                if own_rank is None and writer_counts[path] > 1:
                    continue  # two ranks' files of one name may be alike in size and time, so it could be either's
                if own_rank is not None and path in parts.get(own_rank, ()):
                    writer = own_rank
                else:
                    writer = lowest_writers.get(path, _NO_RANK)
                add_if_same(writer, path, info, in_folder)
        return sources

    def missing(self, manifest: Manifest) -> str:
        """Return, in words, a file of the save that no disk within reach has."""
        for (rank, path), sources in self.sources(manifest).items():
            if not sources:
                origin = f", which {manifest.writers[rank]} wrote" if rank in manifest.writers else ""
                return f"no node within reach has rank {rank}'s {path or 'file'}{origin}"
        return ""

    def holders(self, manifest: Manifest) -> list[str]:
        """Return the nodes that have some file of the save."""
        nodes = {source.node for sources in self.sources(manifest).values() for source in sources}
        return [node for node in self.scans if node in nodes]

    def kept(self, manifest: Manifest) -> str:
        """Return how the save is kept: copied, shared, alone or incomplete."""
        disks = self._disks()
        sources = self.sources(manifest).values()
        if manifest.flaw or not all(sources):
            return "incomplete"
        if all(len({disks[source.node] for source in each}) > 1 for each in sources):
            return "copied"
        start = self.last_start
        is_shared = start.nodes > 1 and len(start.disks) == 1
        return "shared" if is_shared else "alone"

    def _disks(self) -> dict[str, object]:
        """Return for each node something that is equal where two may share a disk."""
        return {
            node: (scan.tenant.epoch, scan.tenant.node or (scan.start and scan.start.rank))
            for node, scan in self.scans.items()
        }


def _latest_revisions(scans: Collection[DiskScan], known: Iterable[Manifest]) -> dict[str, Manifest]:
    """Return, by id, the latest manifest of each save that some disk still has a record of."""
    recorded = {save_id for scan in scans for save_id in scan.notes}
    scanned = [manifest for scan in scans for manifest in scan.manifests]
    latest: dict[str, Manifest] = {}
    for manifest in (*known, *scanned):
        if manifest.id in recorded and manifest.revision >= latest.get(manifest.id, manifest).revision:
            latest[manifest.id] = manifest
    return latest


def is_rolled_back(series: Series, cuts: Iterable[Rollback], name: str, epoch: int) -> bool:
    """True for a save that was given up on purpose."""
    return any(epoch < cut.epoch and name != cut.after and is_beyond(series, name, cut.after) for cut in cuts)


def is_beyond(series: Series, name: str, base: str) -> bool:
    """True for a checkpoint that would be in the way of a job that resumes from `base`."""
    is_older = base and names.is_later(series.pattern, base, name)
    return name != base and not is_older


def was_written_by_job(scan: DiskScan, mtime_ns: int) -> bool:
    """True for a time at which the disk's last job ran."""
    if not scan.start or mtime_ns < scan.start.began_ns:
        return False
    return scan.ended_ns is None or mtime_ns <= scan.ended_ns
