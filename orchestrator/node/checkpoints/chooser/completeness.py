"""Judges whether a save that has no manifest is complete, from its files alone.

A save needs a sign that it is finished, and must be no smaller than the save before it. The signs are a marker such as
the `done` file, a rename, a format that shows its own end, a newer save, the job's success, and a quiet time in which
no file changes.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from math import inf
from typing import Dict, Iterable, NamedTuple, Sequence, Tuple

from ...protocol.checkpoints import CheckpointScan
from ...protocol.series import Series
from ..manifests import fileinfo, layouts, pointers

Shape = Dict[int, Tuple[int, int]]  # the number of files and of bytes, by rank
FINISHED = inf  # the quiet time of a save whose job has succeeded
BRIEF_QUIET = 1.0  # seconds; enough where a save looks just like the one before, or is one file
LONG_QUIET = 10.0  # longer than most pauses between two files of a save
_FIRST_QUIET = 0.3  # for other ranks to begin their parts, where no earlier save tells who has one
_UNEVEN_QUIET = 60.0  # after which a first save counts, though the ranks' parts differ in size
_SHRUNK_SHARE = 0.9  # of the usual size; anything less may be unfinished
_SLACK_BYTES = 256  # sizes vary by so much, as when a step number gains a digit


class Flaw(NamedTuple):
    """The reason why a save cannot be used."""

    reason: str
    is_uncertain: bool = False  # the save may be complete all the same
    is_unconfirmed: bool = False  # nothing speaks against it, and nothing for it


@dataclass
class SaveEvidence:
    """What the disks have under one name, and what is known around it."""

    parts: dict[int, CheckpointScan]
    disks: tuple[int, ...] = ()  # the ranks that may have written
    absent: tuple[int, ...] = ()  # those of them whose disks cannot be seen
    pointed_at: int = 0  # how many disks have a pointer that names it
    awaits_pointer: bool = False  # the job keeps a pointer, and that names neither this save nor a later one
    is_followed: bool = False  # every writer has begun a newer one
    quiet_seconds: float | None = None  # seconds for which it has not changed while the job ran; None after a failure
    before: Shape = field(default_factory=dict)  # of the previous save; empty if that is not known
    markers_before: int = 0  # how many disks marked the previous save as finished
    after: list[Shape] = field(default_factory=list)  # of the later saves, the oldest first
    world_size: int = 0

    def paths(self) -> set[str]:
        """Return the paths in all ranks' parts."""
        return {path for part in self.parts.values() for path in part.files}

    def was_quiet_for(self, seconds: float) -> bool:
        return self.quiet_seconds is not None and self.quiet_seconds >= seconds


def shape_of(parts: fileinfo.Parts) -> Shape:
    """Return how many files and bytes each rank's part has."""
    shape = {}
    for rank, files in parts.items():
        file_count = sum(fileinfo.is_file(info) for info in files.values())
        shape[rank] = (file_count, fileinfo.size(files))
    return shape


def marker_name(series: Series) -> str:
    """Return the file inside a checkpoint without which it is not complete, if there is one."""
    if series.layout:
        return layouts.LAYOUTS[series.layout].marker
    return "" if pointers.declared(series) else series.done


def count_markers(series: Series, save: SaveEvidence) -> int:
    """Return how many disks say that the save is finished."""
    if pointers.declared(series):
        return save.pointed_at
    marker = marker_name(series)
    if marker:
        return _count_parts_with(save, [marker])
    return _count_parts_with(save, layouts.MARKERS) or save.pointed_at


def _count_parts_with(save: SaveEvidence, markers: Sequence[str]) -> int:
    """Return how many ranks have written one of these files to its end."""
    return sum(
        any(marker in part.files and marker not in part.truncated for marker in markers) for part in save.parts.values()
    )


def judge(series: Series, save: SaveEvidence) -> Flaw | None:
    """Return why the save is not known to be complete, or None if it is."""
    markers = count_markers(series, save)
    flaw = _lacks_marker(series, save, markers) or _lacks_file(series, save) or _lacks_part(series, save, markers)
    if save.absent:
        has_absent_writer = any(rank in save.before for rank in save.absent)
        are_writers_unknown = not save.before and not series.layout
        if has_absent_writer or (are_writers_unknown and not flaw):
            return Flaw(f"rank {save.absent[0]}'s disk is out of reach, and may hold a part of it", is_uncertain=True)
        if flaw:
            return flaw._replace(is_uncertain=True)  # the absent disk may have what is missing
    return flaw or _lacks_proof(save, markers)


def _lacks_marker(series: Series, save: SaveEvidence, markers: int) -> Flaw | None:
    """Return a flaw if the save should have a marker by now, and has none."""
    if markers:
        return None
    if marker_name(series):
        return Flaw(f"no node has a whole {marker_name(series)}")
    if save.awaits_pointer and (pointers.declared(series) or not save.is_followed):
        return Flaw(f"{pointers.declared(series) or 'the pointer beside it'} does not name it")
    if save.markers_before and not save.is_followed:
        return Flaw("it lacks the file that was written last in the one before")
    is_first = not save.before and not save.is_followed and save.quiet_seconds != FINISHED
    if is_first and layouts.is_of_trainer(save.paths()):
        return Flaw("no node has a whole trainer_state.json")
    return None


def _lacks_file(series: Series, save: SaveEvidence) -> Flaw | None:
    """Return a flaw if a file is cut short, or if the other files show that one is missing."""
    for rank, part in save.parts.items():
        if part.truncated:
            return Flaw(f"rank {rank}'s {part.truncated[0] or 'file'} is cut short")
    files = save.paths()
    if not files:
        return Flaw("it is empty")
    if layouts.STILL_SAVING in files:
        return Flaw(f"it still has {layouts.STILL_SAVING}")
    reason = layouts.missing_shards(files, (shard for part in save.parts.values() for shard in part.indexed_shards))
    if series.layout and not reason:
        filled = {path for part in save.parts.values() for path, info in part.files.items() if info.size}
        reason = layouts.LAYOUTS[series.layout].lacks(filled, save.world_size)
    return Flaw(reason) if reason else None


def _lacks_part(series: Series, save: SaveEvidence, markers: int) -> Flaw | None:
    """Return a flaw if the save is less than the one before it."""
    shape = _shape(save)
    is_new_usual_shape = len(save.after) > 1 and all(_is_alike(shape, later) for later in save.after[:2])
    if is_new_usual_shape or (markers and save.quiet_seconds == FINISHED):
        return None

    lacks_writer = not save.before.keys() <= shape.keys()
    lacks_some_markers = 1 < markers < len(shape) or 0 < markers < save.markers_before
    if lacks_writer or lacks_some_markers:
        return Flaw("some node's part of it is missing")
    if not save.before:
        return _first_save_lacks_part(series, save, markers)

    is_marked_and_left = markers and (save.is_followed or save.was_quiet_for(LONG_QUIET))
    is_renamed_and_left = _was_renamed(save) and save.was_quiet_for(BRIEF_QUIET)
    may_be_smaller = is_marked_and_left or is_renamed_and_left or _is_one_intact_file(save)
    if _is_smaller(shape, save.before) and not may_be_smaller:
        return Flaw("it is smaller than the one before, so it may be unfinished")
    return None


def _first_save_lacks_part(series: Series, save: SaveEvidence, markers: int) -> Flaw | None:
    """Compare a save that has no predecessor with the next one, and its ranks' parts with each other."""
    shape = _shape(save)
    if save.after and not markers and _is_smaller(shape, save.after[0]) and not _is_one_intact_file(save):
        return Flaw("it is smaller than the one after, so it may be unfinished")
    if (markers and save.is_followed) or save.was_quiet_for(_UNEVEN_QUIET):
        return None
    does_every_rank_write = layouts.has_file_of_rank_0(save.paths() - {series.done})
    if does_every_rank_write and len(shape) < len(save.disks) and not save.is_followed:
        return Flaw("some node's part of it is missing")
    if markers < len(shape):
        return _short_shard(series, save)
    return None


def _short_shard(series: Series, save: SaveEvidence) -> Flaw | None:
    """Find a file that is much shorter than its like on another node, such as `shard-1` beside `shard-0`."""
    shards = {rank: _shard_sizes(part) for rank, part in save.parts.items()}
    usual_sizes = _usual_sizes(shards.values())
    least_share = 1.0 if save.quiet_seconds is None else _SHRUNK_SHARE  # stricter after a failure
    marker = marker_name(series)
    for rank, sizes in shards.items():
        if marker and marker in save.parts[rank].files:
            continue
        for path, size in sizes.items():
            usual = usual_sizes[_family(path)]
            if size < min(usual * least_share, usual - _SLACK_BYTES) or (size == 0 and usual > 0):
                return Flaw(f"rank {rank}'s {path or 'file'} is shorter than the other nodes', so it may be unfinished")
    return None


def _shard_sizes(part: CheckpointScan) -> dict[str, int]:
    """Return the sizes of the files that only their size can show to be unfinished."""
    return {
        path: info.size
        for path, info in part.files.items()
        if path not in part.intact and not path.endswith((".distcp", ".json"))
    }


def _usual_sizes(sizes_by_rank: Iterable[dict[str, int]]) -> dict[str, int]:
    """Return the size to expect in each family. A rank's smallest file counts, as its last shard may be short."""
    usual: dict[str, int] = {}
    for sizes in sizes_by_rank:
        smallest: dict[str, int] = {}
        for path, size in sizes.items():
            family = _family(path)
            smallest[family] = min(size, smallest.get(family, size))
        for family, size in smallest.items():
            usual[family] = max(size, usual.get(family, 0))
    return usual


def _family(path: str) -> str:
    """Return the path without its numbers, which is the same for all shards of one kind."""
    return re.sub("[0-9]+", "", path)


def _lacks_proof(save: SaveEvidence, markers: int) -> Flaw | None:
    """Return a flaw unless something shows that the job has finished writing the save."""
    if save.is_followed or save.was_quiet_for(LONG_QUIET):
        return None
    is_marked = markers or _is_one_intact_file(save) or _was_renamed(save)
    is_one_file = all("" in part.files for part in save.parts.values())
    if save.quiet_seconds is None:
        is_confirmed = is_marked or _has_same_shape(_shape(save), save.before)
    elif is_marked:
        is_confirmed = bool(save.before) or save.was_quiet_for(_FIRST_QUIET)
    else:
        is_confirmed = save.was_quiet_for(BRIEF_QUIET) and (is_one_file or _has_same_shape(_shape(save), save.before))
    if is_confirmed:
        return None
    return Flaw("nothing shows that it is finished, as a `done` file would", is_uncertain=True, is_unconfirmed=True)


def _shape(save: SaveEvidence) -> Shape:
    return shape_of({rank: part.files for rank, part in save.parts.items()})


def _was_renamed(save: SaveEvidence) -> bool:
    return all(part.was_renamed for part in save.parts.values())


def _is_one_intact_file(save: SaveEvidence) -> bool:
    return all(part.intact == ("",) for part in save.parts.values())


def has_shrunk(size: int, usual: int) -> bool:
    """True if the size is clearly below the usual one."""
    return size < min(usual * _SHRUNK_SHARE, usual - _SLACK_BYTES)


def _is_smaller(shape: Shape, other: Shape) -> bool:
    """True if some rank has fewer files than in the other save, or clearly fewer bytes."""
    for rank in shape.keys() & other.keys():
        file_count, size = shape[rank]
        other_file_count, other_size = other[rank]
        if file_count < other_file_count or has_shrunk(size, other_size):
            return True
    return False


def _is_alike(shape: Shape, other: Shape) -> bool:
    return shape.keys() == other.keys() and not _is_smaller(shape, other) and not _is_smaller(other, shape)


def new_usual_shape(unrecorded: list[Shape]) -> Shape:
    """Return the shape that the job's saves have taken on, if the last two are alike, though neither has counted."""
    if len(unrecorded) > 1 and _is_alike(unrecorded[-2], unrecorded[-1]):
        return unrecorded[-1]
    return {}


def _has_same_shape(shape: Shape, other: Shape) -> bool:
    """True if every rank has as many files as in the other save, and no fewer bytes nor many more."""
    if shape.keys() != other.keys():
        return False
    return all(
        shape[rank][0] == files and size <= shape[rank][1] <= size + _SLACK_BYTES
        for rank, (files, size) in other.items()
    )
