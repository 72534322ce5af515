"""Keeps orch's copies from harming the job: they are of three saves at most, and give way before the disk fills."""

from __future__ import annotations

import errno
import os
import shutil
from contextlib import suppress
from typing import Any

from ...protocol.series import Series
from ..manifests import fileinfo, names
from .backup_store import BackupStore

MOST_SAVES = 3  # the last two that were safe, and one on its way; a save that is held takes the oldest's place
_MARGIN_SHARE = 0.02  # of the disk, for the job's other files
_LARGEST_MARGIN = 1 << 30


def free_and_total(folder: str) -> tuple[int, int]:
    usage = shutil.disk_usage(folder)
    return usage.free, usage.total


def with_copies(series: Series, backups: BackupStore) -> list[str]:
    """Return the saves of which there are copies here, the first to give way first."""
    notes = {save_id: note for save_id, note in backups.notes().items() if backups.copied_ranks(save_id)}

    def worth(save_id: str) -> tuple[Any, ...]:
        note = notes[save_id]
        return note.is_held, note.was_safe, names.order(series.pattern, note.name)

    return sorted(notes, key=worth)


def _last_to_go(series: Series, backups: BackupStore, saves: list[str]) -> set[str]:
    """Return the last safe one among these saves, and any that is held. Their copies go only in need."""
    notes = {save_id: note for save_id in saves if (note := backups.note(save_id))}
    by_safety = sorted(notes, key=lambda key: (notes[key].was_safe, names.order(series.pattern, notes[key].name)))
    return {*by_safety[-1:], *(save_id for save_id, note in notes.items() if note.is_held)}


def _later_than(series: Series, backups: BackupStore, save_id: str) -> set[str]:
    notes = backups.notes()
    if save_id not in notes:
        return set()
    return {other for other, note in notes.items() if names.is_later(series.pattern, note.name, notes[save_id].name)}


def make_room(series: Series, save_id: str, nbytes: int, is_needed: bool, spared: str = "") -> None:
    """Drop older copies for those of this save. Raises OSError if a spare copy would leave the job too little."""
    backups = BackupStore(series)
    others = [other for other in with_copies(series, backups) if other != save_id]
    last_to_go = _last_to_go(series, backups, others)
    kept = {spared, *last_to_go}
    if not is_needed:  # a save that was recorded meanwhile may be the last sound one, and not yet held
        kept |= _later_than(series, backups, save_id)
    for other in [other for other in others if other not in kept]:
        if len(others) >= MOST_SAVES:
            backups.drop_copies(other)
            others.remove(other)
    if not nbytes:
        return
    wanted = nbytes if is_needed else nbytes + _reserve(series, backups, saves=1)
    for other in others:
        may_go = is_needed or other not in last_to_go  # a backup never displaces those
        if may_go and free_and_total(series.folder)[0] < wanted:
            backups.drop_copies(other)
    if not is_needed and free_and_total(series.folder)[0] < wanted:
        raise OSError(errno.ENOSPC, "No space left for a copy beside the job's next save")


def free_space_for_job(series: Series) -> None:
    """Drop copies where the job's next save might not fit. Those of the last safe one go only when it would not."""
    backups = BackupStore(series)
    saves = with_copies(series, backups)
    last_to_go = _last_to_go(series, backups, saves)
    for save_id in saves:
        reserve = _reserve(series, backups, saves=1 if save_id in last_to_go else 2)
        if free_and_total(series.folder)[0] >= reserve:
            return
        if _takes_room(backups.path(save_id)):
            backups.drop_copies(save_id)


def _reserve(series: Series, backups: BackupStore, saves: int) -> int:
    """Return the room that the job needs here for so many saves."""
    start = backups.start()
    largest_part = 0
    if start and start.epoch == backups.tenant().epoch:
        notes = backups.notes()
        for save_id in sorted(notes, key=lambda key: names.order(series.pattern, notes[key].name))[-2:]:
            largest_part = max(largest_part, fileinfo.size(backups.manifest(save_id).parts.get(start.rank, {})))
    margin = min(int(free_and_total(series.folder)[1] * _MARGIN_SHARE), _LARGEST_MARGIN)
    return saves * largest_part + margin


def _takes_room(folder: str) -> bool:
    """False where every copy is only a second name of a file that the job still has."""
    for parent, _, files in os.walk(folder):
        if parent == folder:
            continue  # the save's records
        for name in files:
            with suppress(OSError):
                if os.lstat(os.path.join(parent, name)).st_nlink == 1:
                    return True
    return False
