"""The only code that changes the job's folder. It deletes nothing of the job's, but for what `keep` asks."""

from __future__ import annotations

import os
import posixpath
import shutil
from contextlib import suppress
from dataclasses import replace

from ...protocol import Refusal
from ...protocol.checkpoints import FileInfo, LocalState, Manifest, Place
from ...protocol.copying import Pointer
from ...protocol.series import Series
from ..chooser import completeness
from ..manifests import fileinfo, names, pointers
from . import listing
from .backup_store import BackupStore


def place(series: Series, request: Place) -> None:
    """Make the job's folder hold a save as one rank needs it. The missing files come from the backup store."""
    backups = BackupStore(series)
    manifest = backups.manifest(request.id)
    note = backups.add(manifest)
    top = os.path.join(series.folder, manifest.name)
    writers = fileinfo.writers_for(manifest.parts, request.rank)

    if request.paths:
        listing.reclaim(series, top)
        backups.set_note(manifest.id, replace(note, rank=None))  # if this breaks off, the files may be any rank's
        present = listing.files_under(series, top)
        in_the_way = [path for path in request.paths if path in present]
        if in_the_way or request.was_rank is None:  # then the rest may be of another save too
            in_the_way += [path for path in present if path not in writers]
        for path in in_the_way:
            _keep_other_ranks_file(series, manifest, path, present[path], request.was_rank)
            move_aside(series, names.job_path(manifest.name, path), request.aside)
        marker = completeness.marker_name(series)
        for path in request.placeholders:
            _put_placeholder(os.path.join(top, path))
        wanted = set(request.paths).difference(request.placeholders)
        for path in sorted(wanted, key=lambda each: (each == marker, each)):  # the marker last
            _put(series, manifest, writers[path], path)
        brought = {path: manifest.parts[writers[path]][path] for path in wanted}
        note = replace(note, brought={**note.brought, **brought})
    note = replace(note, rank=request.rank, checked_revision=manifest.revision)
    set_in_place(backups, manifest.id, replace(note, wrote=note.wrote and request.was_rank == request.rank))


def take_back(series: Series, manifest: Manifest, note: LocalState) -> None:
    """Remove the other ranks' files that orch has put here for a resumption, since the job may never do so.

    Rank 0 keeps all, so that the checkpoint stays whole on one node, where the job's own rotation finds it.
    """
    if not (note.rank and note.brought):
        return
    top = os.path.join(series.folder, manifest.name)
    present = listing.files_under(series, top)
    for path, info in note.brought.items():
        if path in manifest.parts.get(note.rank, ()) or not fileinfo.same(present.get(path), info):
            continue
        with suppress(OSError):
            remove = os.rmdir if fileinfo.is_folder(info) else os.unlink
            remove(names.job_path(top, path))
            while path:  # and the folders that are empty now
                path = posixpath.dirname(path)
                os.rmdir(names.job_path(top, path))


def set_in_place(backups: BackupStore, save_id: str, note: LocalState) -> None:
    """Note that the job's folder has this save, and so no other of its name."""
    for other_id, other in backups.notes().items():
        if other_id != save_id and other.name == note.name and other.rank is not None:
            backups.set_note(other_id, replace(other, rank=None))
    if backups.note(save_id) != note:
        backups.set_note(save_id, note)


def _keep_other_ranks_file(series: Series, manifest: Manifest, path: str, info: FileInfo, was_rank: int | None) -> None:
    """Back up a file that makes way for another rank's, so that a later attempt can find it."""
    writer = fileinfo.writers_for(manifest.parts, was_rank).get(path) if was_rank is not None else None
    if writer is not None and fileinfo.is_file(info) and fileinfo.same(info, manifest.parts[writer][path]):
        with suppress(OSError):
            link_into_store(series, manifest, writer, path, may_copy=False)


def link_into_store(series: Series, manifest: Manifest, rank: int, path: str, may_copy: bool) -> None:
    """Hard-link one of the job's files into the backup store, or copy it if that fails and is allowed."""
    original = os.path.join(series.folder, names.job_path(manifest.name, path))
    copy = os.path.join(series.folder, names.backup_path(manifest.id, manifest.name, rank, path))
    _link(os.path.realpath(original), copy, may_copy)


def _put(series: Series, manifest: Manifest, writer: int, path: str) -> None:
    """Put one file, link or empty folder of a save into the job's folder."""
    info = manifest.parts[writer][path]
    target = os.path.join(series.folder, names.job_path(manifest.name, path))
    os.makedirs(target if fileinfo.is_folder(info) else os.path.dirname(target), exist_ok=True)
    if info.link:
        os.symlink(info.link, target)
    elif fileinfo.is_file(info):
        copy = os.path.join(series.folder, names.backup_path(manifest.id, manifest.name, writer, path))
        if not fileinfo.same(listing.files_under(series, copy).get(""), info):
            raise Refusal(f"{names.job_path(manifest.name, path)} changed while it was copied")
        _link(copy, target, may_copy=True)


def _put_placeholder(target: str) -> None:
    """Make a name exist. Whoever reads it after all finds it empty, and fails."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if not listing.is_placeholder(target):
        os.symlink(os.devnull, target)


def _link(source: str, target: str, may_copy: bool) -> None:
    """Give a file a second name, which appears whole or not at all."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    draft = os.path.join(os.path.dirname(target), f".orch-sync-{os.urandom(4).hex()}")
    try:
        try:
            os.link(source, draft)
        except OSError:
            if not may_copy:
                raise
            shutil.copy2(source, draft)
        os.rename(draft, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def move_aside(series: Series, path: str, aside: str) -> None:
    """Move a path into the folder `aside`, or into `aside-1` and so on if that has the path already."""
    source = os.path.join(series.folder, path)
    if not os.path.lexists(source):
        return
    if not all(os.access(each, os.W_OK) for each in (source, os.path.dirname(source))):
        listing.reclaim(series, source)
    target = os.path.join(series.folder, aside, path)
    number = 0
    while os.path.lexists(target):
        number += 1
        target = os.path.join(series.folder, f"{aside}-{number}", path)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with suppress(FileNotFoundError):  # a node that shares the disk was quicker
        os.rename(source, target)


def set_pointer(series: Series, path: str, wanted: Pointer | None, aside: str) -> None:
    """Make a pointer say this. Without `aside`, one that the job wrote is left alone."""
    backups = BackupStore(series)
    target = os.path.join(series.folder, path)
    present = listing.read_pointer(target)
    if present == wanted or not os.path.isdir(os.path.dirname(target)):
        return
    if present and is_our_pointer(backups, path, present):
        os.unlink(target)
    elif os.path.lexists(target):
        if not aside:
            return
        move_aside(series, path, aside)
        companion = pointers.COMPANIONS.get(posixpath.basename(path))
        if companion:
            move_aside(series, pointers.path_beside(path, companion), aside)
    if not wanted:
        return
    with suppress(FileExistsError):  # the job, or a node that shares the disk, was quicker
        if wanted.is_link:
            os.symlink(wanted.text, target)
        else:
            with open(target, "x", encoding="utf-8") as file:
                file.write(wanted.text)
        backups.note_pointer(path, replace(wanted, mtime_ns=os.lstat(target).st_mtime_ns))


def is_our_pointer(backups: BackupStore, path: str, pointer: Pointer) -> bool:
    """True if orch wrote this pointer, and the job has not written it since."""
    ours = backups.our_pointers().get(path)
    return ours is not None and ours == pointer and ours.mtime_ns == pointer.mtime_ns


def remove_older(series: Series, run: str, oldest_kept: str) -> None:
    """Delete this run's checkpoints that are older than the one named."""
    backups = BackupStore(series)
    start = backups.start()
    notes = backups.notes()
    for name in listing.checkpoint_names(series):
        if not names.is_later(series.pattern, oldest_kept, name):
            continue
        top = os.path.join(series.folder, name)
        runs = [backups.manifest(key).run for key, note in notes.items() if note.name == name and note.rank is not None]
        if runs:
            is_own = runs == [run]
        else:
            first_ns = fileinfo.oldest_ns(listing.files_under(series, top)) or os.lstat(top).st_mtime_ns
            is_own = start is not None and start.run == run and first_ns >= start.run_began_ns
        if is_own:
            listing.reclaim(series, top)
            if os.path.isdir(top) and not os.path.islink(top):
                shutil.rmtree(top, ignore_errors=True)
            else:
                os.unlink(top)
