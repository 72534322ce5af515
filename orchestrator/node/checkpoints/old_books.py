"""Reads the books that release fdb1b10 wrote: `start.json`, a `seal.json` for each save, and `.orch-training.json`.

Its copies lie where today's would, with the checkpoint's name for an id.
"""

from __future__ import annotations

import os
import stat

from ..protocol.checkpoints import Manifest, Note, Stamp, Start, Training
from ..protocol.old_books import OldStart, Seal, TrainingRecord
from ..supervise import store
from .names import BOOKS


def start(folder: str) -> Start | None:
    old = store.read(os.path.join(folder, BOOKS, "start.json"), OldStart)
    if not old:
        return None
    last_seconds = {name: max(stamp[1] for stamp in files.values()) for name, files in old.stale.items() if files}
    leftovers = {name: (seconds + 1) * 10**9 - 1 for name, seconds in last_seconds.items()}
    return Start(epoch=int(old.time), disks=old.disks, rank=old.rank, leftovers=leftovers)


def save(folder: str, name: str) -> tuple[Manifest, Note] | None:
    seal = store.read(os.path.join(folder, BOOKS, name, "seal.json"), Seal)
    if not seal:
        return None
    parts = {
        rank: {
            path.partition("/")[2]: Stamp(size, seconds * 10**9, stat.S_IFREG | mode)
            for path, (size, seconds, mode) in files.items()
        }
        for rank, files in seal.parts.items()
    }
    revision = sum(map(len, parts.values()))  # a seal was written again when the save had grown
    last = start(folder) or Start()
    manifest = Manifest(
        id=name,
        name=name,
        parts=parts,
        revision=revision,
        training=training(folder),
        epoch=last.epoch,
        markers=seal.markers,
    )
    note = Note(
        name=name,
        revision=revision,
        rank=last.rank if last.rank in parts or seal.is_final else None,
        checked_revision=revision,
        wrote=last.rank in parts,
        was_safe=os.path.exists(os.path.join(folder, BOOKS, name, "safe")),
    )
    return manifest, note


def training(folder: str) -> Training:
    record = store.read(os.path.join(folder, ".orch-training.json"), TrainingRecord)
    return record.training if record else {}
