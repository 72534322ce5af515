"""Builds manifests, holdings and folders by hand, for the tests that take one module at a time.

On every disk, the job has run from second 100 to second 200, and saves at second 150 unless a test says otherwise.
"""

import os
import stat
from dataclasses import replace

from orchestrator.node.checkpoints.disk.backup_store import BackupStore
from orchestrator.node.checkpoints.manifests import names
from orchestrator.node.checkpoints.manifests.catalog import Catalog
from orchestrator.node.checkpoints.pool import Answers
from orchestrator.node.protocol.checkpoints import CheckpointScan, DiskScan, FileInfo, LocalState, Manifest
from orchestrator.node.protocol.copying import AttemptStart
from orchestrator.node.protocol.series import Series

SECOND = 10**9
SERIES = Series("/disk", "/out", "step-*", "done")
NO_DONE = replace(SERIES, done="")
TRAINING = {"rate": "1"}
START = AttemptStart("run", 1, epoch=10, nodes=2, world_size=4, training=TRAINING, disks=(0,), began_ns=100 * SECOND)
FOLDER = FileInfo(0, 0, stat.S_IFDIR | 0o755)
LINK = FileInfo(0, 0, stat.S_IFLNK | 0o777, "w")


def file(size=9000, at=150):
    return FileInfo(size, at * SECOND, stat.S_IFREG | 0o644)


def files(*paths, size=9000, at=150):
    return dict.fromkeys(paths, file(size, at))


WHOLE = files("w", "done")


def manifest_of(name, *parts, **changes):
    """Return a save of `START`, whose parts the nodes a, b and c have written."""
    manifest = Manifest(
        id=f"save-{name}",
        name=name,
        parts=dict(enumerate(parts or [WHOLE])),
        run=START.run,
        attempt=START.attempt,
        nodes=START.nodes,
        world_size=START.world_size,
        training=START.training,
        epoch=START.epoch,
        writers=dict(enumerate("abc"[: len(parts) or 1])),
        markers=1,
    )
    return replace(manifest, **changes)


def scan(found=None, **changes):
    """Return a disk with these files, by checkpoint, and without manifests."""
    found = {
        name: each if isinstance(each, CheckpointScan) else CheckpointScan(each) for name, each in (found or {}).items()
    }
    return replace(DiskScan(list(found), found, start=START, ended_ns=200 * SECOND), **changes)


def noted(disk, manifest, rank=None, copies=(), **changes):
    """Return the disk with the manifest in its books, and with copies of these ranks' parts."""
    note = LocalState(
        manifest.name, manifest.revision, rank, checked_revision=manifest.revision, wrote=rank is not None
    )
    copied = {manifest.id: {each: manifest.parts[each] for each in copies}} if copies else {}
    return replace(
        disk,
        manifests=[*disk.manifests, manifest],
        notes={**disk.notes, manifest.id: replace(note, **changes)},
        copies={**disk.copies, **copied},
    )


def writer_of(*manifests, rank=0, **changes):
    """Return the disk on which this rank has written these saves."""
    disk = scan({manifest.name: manifest.parts[rank] for manifest in manifests}, **changes)
    for manifest in manifests:
        disk = noted(disk, manifest, rank)
    return disk


def catalog_of(series=SERIES, members=None, **scans):
    return Catalog(series, scans, list(scans if members is None else members))


class ScriptedPool:
    """Gives the reply that a test has set for a node and a kind of request, and keeps what it was asked."""

    def __init__(self):
        self.replies = {}  # each is a value, an error, or a list of those whose last one stays
        self.asked = []

    def ask(self, requests):
        answers = Answers()
        for node, request in requests.items():
            self.asked.append((node, request))
            reply = self.replies.get((node, type(request)))
            if isinstance(reply, list):
                reply = reply.pop(0) if reply[1:] else reply[0]
            if isinstance(reply, Exception):
                answers.errors[node] = str(reply)
            else:
                answers.replies[node] = reply
        return answers

    def take(self, kind):
        """Return the requests of one kind since the last call, each with its node."""
        taken = [each for each in self.asked if isinstance(each[1], kind)]
        self.asked = [each for each in self.asked if not isinstance(each[1], kind)]
        return taken


class Folder:
    """One real folder of checkpoints, with its books."""

    def __init__(self, path, **changes):
        self.path = path
        self.series = replace(SERIES, folder=str(path), **changes)
        self.backups = BackupStore(self.series)
        os.makedirs(self.backups.folder, exist_ok=True)

    def write(self, name, stamps):
        for path, info in stamps.items():
            place = self.path / names.job_path(name, path)
            place.parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(b"x" * info.size)
            place.chmod(info.mode & 0o777)
            os.utime(place, ns=(info.mtime_ns, info.mtime_ns))

    def record(self, manifest, copies=(), **note):
        """Put a save into the books, with copies of these ranks' parts, and return its id."""
        self.backups.set_note(manifest.id, replace(self.backups.add(manifest), **note))
        for rank in copies:
            self.write(names.backup_path(manifest.id, manifest.name, rank, ""), manifest.parts[rank])
        return manifest.id

    def saved(self, name, copies=(), was_safe=False, **changes):
        """Write a save as rank 0, and record it."""
        self.write(name, WHOLE)
        return self.record(manifest_of(name, **changes), copies, rank=0, wrote=True, was_safe=was_safe)

    def paths(self):
        """Return the paths of all files and links outside the books."""
        found = [each for each in self.path.rglob("*") if each.is_symlink() or each.is_file()]
        return sorted(str(each.relative_to(self.path)) for each in found if names.BACKUP_STORE not in each.parts)

    def recorded(self):
        return sorted(note.name for note in self.backups.notes().values())

    def copied(self):
        return sorted(note.name for key, note in self.backups.notes().items() if self.backups.copied_ranks(key))
