"""Lists what the job has in its folder of checkpoints. It changes nothing, but for taking back a container's files."""

from __future__ import annotations

import glob
import os
import posixpath
import stat
import threading
from contextlib import suppress
from dataclasses import replace

from ...protocol.checkpoints import CheckpointScan, FileInfo, Files
from ...protocol.copying import Pointer
from ...protocol.series import Series
from ...supervise import store
from ..chooser import completeness
from ..manifests import fileinfo, layouts, names, pointers
from . import formats

_OURS = ".orch-sync-"  # starts the names of a copy's drafts
_LONGEST_POINTER = 4096
_MOST_REMEMBERED = 6  # checkpoints; a copier looks at the same few again and again

_examined: dict[tuple[str, str], CheckpointScan] = {}  # by folder and marker, the last used last
_remembering = threading.Lock()


def checkpoint_names(series: Series) -> list[str]:
    """Return the names of the checkpoints in the job's folder, the oldest first."""
    found = [""]
    for pattern in series.pattern.split("/"):
        found = [
            posixpath.join(parent, name)
            for parent in found
            for name in _names_in(series, os.path.join(series.folder, parent))
            if names.fits_part(pattern, name)
        ]
    return names.oldest_first(series.pattern, found)


def files_under(series: Series, top: str) -> Files:
    """Return the files, links and empty folders of the checkpoint at `top`."""
    files: Files = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        status = os.stat(top)
        if stat.S_ISREG(status.st_mode):
            return {"": _file_info(status)}
        _add_folder(series, top, "", files)
    return files


def _add_folder(series: Series, top: str, folder: str, files: Files) -> None:
    inside = [name for name in _names_in(series, os.path.join(top, folder)) if not name.startswith(_OURS)]
    if folder and not inside:
        files[folder] = FileInfo(0, 0, stat.S_IFDIR | 0o755)
    prefix = f"{folder}/" if folder else ""
    for name in inside:
        path = prefix + name
        place = f"{top}/{path}"
        try:
            status = os.lstat(place)
            if stat.S_ISREG(status.st_mode):
                files[path] = _file_info(status)
            elif stat.S_ISDIR(status.st_mode):
                _add_folder(series, top, path, files)
            elif stat.S_ISLNK(status.st_mode) and not is_placeholder(place):
                files[path] = _link_info(top, path)
        except FileNotFoundError:  # the job is deleting it
            continue


def is_placeholder(place: str) -> bool:
    """True for a link that orch has put where a shard must exist, but is never read. It is no part of the save."""
    return layouts.is_read_by_its_writer_alone(place) and os.path.islink(place) and os.readlink(place) == os.devnull


def _file_info(status: os.stat_result) -> FileInfo:
    return FileInfo(status.st_size, status.st_mtime_ns, stat.S_IFREG | status.st_mode & 0o777)


def _link_info(top: str, path: str) -> FileInfo:
    """Describe a link. One to a file outside the checkpoint counts as that file, which another node may lack."""
    place = os.path.join(top, path)
    link = os.readlink(place)
    target = os.path.normpath(os.path.join(os.path.dirname(place), link))
    is_inside = f"{target}/".startswith(f"{os.path.normpath(top)}/")
    if is_inside and os.path.isabs(link):
        link = os.path.relpath(target, os.path.dirname(place))
    if not is_inside and os.path.isfile(place):
        return _file_info(os.stat(place))
    return FileInfo(0, 0, stat.S_IFLNK | 0o777, link)


def _names_in(series: Series, folder: str) -> list[str]:
    try:
        return store.names(folder)
    except PermissionError:
        reclaim(series, folder)
        return store.names(folder)


def examine(series: Series, name: str, files: Files) -> CheckpointScan:
    """Read what the formats of a checkpoint's files tell. While no file changes, none is opened again."""
    top = os.path.join(series.folder, name)
    marker = completeness.marker_name(series) or "trainer_state.json"
    with _remembering:
        found = _examined.pop((top, marker), None)
    has_read_all = True
    if not found or found.files != files:
        found, has_read_all = _read_formats(series, top, marker, files)
    if has_read_all:
        with _remembering:
            _examined[top, marker] = found
            for oldest in list(_examined)[:-_MOST_REMEMBERED]:
                del _examined[oldest]
    # `reclaim` leaves the same trace as a rename.
    return replace(found, was_renamed=not series.container and was_renamed(top, files))


def _read_formats(series: Series, top: str, marker: str, files: Files) -> tuple[CheckpointScan, bool]:
    """Return what the files' formats tell, and whether every file could be read."""
    has_read_all = True
    truncated: list[str] = []
    intact: list[str] = []
    indexed_shards: list[str] = []
    planned_steps = 0
    for path, info in files.items():
        if not fileinfo.is_file(info):
            continue
        place = names.job_path(top, path)
        folder, file_name = posixpath.split(path)
        is_json_marker = path == marker and path.endswith(".json")
        is_index = file_name == ".metadata"
        if (is_json_marker or is_index) and not os.access(place, os.R_OK):
            reclaim(series, top)
        try:
            if is_json_marker:
                steps = formats.planned_steps(place, info)
                if steps is None:
                    truncated.append(path)
                planned_steps = steps or 0
            elif is_index:
                indexed_shards += [posixpath.join(folder, shard) for shard in formats.indexed_shards(place, info)]
            elif not names.is_draft(path):
                is_whole = formats.is_whole(place, info)
                if is_whole:
                    intact.append(path)
                elif is_whole is not None:
                    truncated.append(path)
        except OSError:
            has_read_all = False
    found = CheckpointScan(
        files,
        truncated=tuple(truncated),
        intact=tuple(intact),
        indexed_shards=tuple(indexed_shards),
        planned_steps=planned_steps,
        is_elastic=_is_elastic(top, files, intact),
    )
    return found, has_read_all


def _is_elastic(top: str, files: Files, intact: list[str]) -> bool:
    """True if the first whole shard of DeepSpeed's optimizer says that every rank will load them all."""
    shard = next(filter(layouts.is_read_by_its_writer_alone, intact), None)
    try:
        return shard is not None and formats.is_elastic(names.job_path(top, shard), files[shard])
    except OSError:  # the job is deleting it
        return False


def was_renamed(top: str, files: Files) -> bool:
    """True if the checkpoint got its name after its last write. A rename sets the ctime, and not the mtime."""
    try:
        status = os.stat(top)
    except OSError:
        return False
    return status.st_ctime_ns > max(status.st_mtime_ns, fileinfo.newest_ns(files))


def pointers_beside(series: Series, checkpoints: list[str]) -> dict[str, Pointer]:
    """Return the pointers in the job's folder and beside these checkpoints, by path."""
    paths = {pointers.path_beside(name, each) for name in ("", *checkpoints) for each in pointers.file_names(series)}
    found = {path: read_pointer(os.path.join(series.folder, path)) for path in sorted(paths)}
    return {path: each for path, each in found.items() if each and pointers.is_about_checkpoints(series, path, each)}


def read_pointer(place: str) -> Pointer | None:
    with suppress(OSError, UnicodeError):
        status = os.lstat(place)
        if stat.S_ISLNK(status.st_mode):
            return Pointer(os.readlink(place), is_link=True, mtime_ns=status.st_mtime_ns)
        if stat.S_ISREG(status.st_mode) and status.st_size <= _LONGEST_POINTER:
            with open(place, encoding="utf-8") as file:
                return Pointer(file.read(), mtime_ns=status.st_mtime_ns)
    return None


def is_being_written(top: str, files: Files) -> bool:
    """True if a process that this login can see has one of the files open for writing."""
    places = [names.job_path(top, path) for path, info in files.items() if fileinfo.is_file(info)]
    base_names = {os.path.basename(place) for place in places}
    inodes = set()
    for place in places:
        with suppress(OSError):
            status = os.stat(place)
            inodes.add((status.st_dev, status.st_ino))
    if not inodes:
        return False
    for descriptor in glob.glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            # By name first, as a look at a file on a stalled mount would hang. The link's mode is that of the opening.
            if os.path.basename(os.readlink(descriptor)) in base_names and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                status = os.stat(descriptor)
                if (status.st_dev, status.st_ino) in inodes:
                    return True
    return False


def reclaim(series: Series, place: str, deep: bool = True) -> None:
    """Make what a container wrote the login's."""
    if series.container:
        from ...runtime import ownership  # here, so that it need not be shipped into a container

        ownership.reclaim(series.container, [place], deep=deep)
