"""Reads the backup store of release fdb1b10: `start.json`, a `seal.json` for each save, and `.orch-training.json`.

Its copies lie where today's would, with the checkpoint's name for an id.
"""

from __future__ import annotations

import os
import stat

from ...protocol.checkpoints import FileInfo, LocalState, Manifest
from ...protocol.copying import AttemptStart, Training
from ...protocol.legacy_checkpoints import LegacyManifest, LegacyStart, TrainingRecord
from ...supervise import store
from ..manifests.names import BACKUP_STORE


def start(folder: str) -> AttemptStart | None:
    """Return the last attempt that the old release recorded on this disk."""
    old = store.read(os.path.join(folder, BACKUP_STORE, "start.json"), LegacyStart)
    if not old:
        return None
    last_seconds = {name: max(info[1] for info in files.values()) for name, files in old.stale.items() if files}
    leftovers = {name: (seconds + 1) * 10**9 - 1 for name, seconds in last_seconds.items()}
    return AttemptStart(epoch=int(old.time), disks=old.disks, rank=old.rank, leftovers=leftovers)


def save(folder: str, name: str) -> tuple[Manifest, LocalState] | None:
    """Return the manifest and state of a save that the old release recorded."""
    seal = store.read(os.path.join(folder, BACKUP_STORE, name, "seal.json"), LegacyManifest)
    if not seal:
        return None
    parts = {
        rank: {
            path.partition("/")[2]: FileInfo(size, seconds * 10**9, stat.S_IFREG | mode)
            for path, (size, seconds, mode) in files.items()
        }
        for rank, files in seal.parts.items()
    }
    revision = sum(map(len, parts.values()))  # a seal was written again when the save had grown
    last = start(folder) or AttemptStart()
    manifest = Manifest(
        id=name,
        name=name,
        parts=parts,
        revision=revision,
        training=training(folder),
        epoch=last.epoch,
        markers=seal.markers,
    )
    note = LocalState(
        name=name,
        revision=revision,
        rank=last.rank if last.rank in parts or seal.is_final else None,
        checked_revision=revision,
        wrote=last.rank in parts,
        was_safe=os.path.exists(os.path.join(folder, BACKUP_STORE, name, "safe")),
    )
    return manifest, note


def training(folder: str) -> Training:
    record = store.read(os.path.join(folder, ".orch-training.json"), TrainingRecord)
    return record.training if record else {}
