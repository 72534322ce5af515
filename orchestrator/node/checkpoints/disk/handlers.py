"""Answers the requests to one node's disk. `protocol/checkpoints.py` says what each asks."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Callable

from ...convert import from_json
from ...protocol import Refusal
from ...protocol.checkpoints import (
    CheckpointScan,
    Claim,
    DiskScan,
    DropNewLinks,
    EndAttempt,
    Files,
    FollowUp,
    Hold,
    LinkNewSave,
    LocalState,
    MakeRoom,
    Manifest,
    MarkSafe,
    Pin,
    Place,
    Release,
    ReopenStore,
    Rotate,
    Scan,
    StoreManifest,
)
from ...protocol.copying import AttemptStart, BeginAttempt
from ...protocol.series import Series
from ...supervise import store
from ..manifests import catalog, fileinfo, layouts, names
from . import legacy_store, listing, placing, space
from .backup_store import BackupStore, touch

_BUSY_NS = 3 * 10**9  # a tenant that has shown life so lately still runs
_changing = threading.RLock()  # a copier answers in many threads


def answer(series: Series, request: Any) -> Any:
    """Carry out one request. Changes are made one at a time, and refused if they are of an earlier epoch."""
    if isinstance(request, Scan):
        return scan_disk(series, request)
    with _changing:
        if hasattr(request, "epoch"):
            BackupStore(series).require_epoch(request.epoch)
        return _HANDLERS[type(request)](series, request)


def decode(kind: str, body: Any) -> Any:
    """Return the request that was sent as its class's name and JSON."""
    classes = {each.__name__: each for each in (Scan, *_HANDLERS)}
    return from_json(classes[kind], body)


def decode_reply(request: Any, reply: Any) -> Any:
    return from_json(DiskScan, reply) if isinstance(request, Scan) else reply


def scan_disk(series: Series, request: Scan) -> DiskScan:
    """Report the newest checkpoints, and those that have copies here."""
    backups = BackupStore(series)
    start = backups.start()
    all_names = listing.checkpoint_names(series)
    states = backups.notes()
    with_copies = [save_id for save_id in states if backups.copied_ranks(save_id)]

    known_names = names.oldest_first(series.pattern, {*all_names, *(state.name for state in states.values())})
    wanted = {*known_names[-request.newest :], request.writing}  # a `newest` of 0 takes all
    wanted.update(states[save_id].name for save_id in with_copies)
    found = _examine(series, [name for name in all_names if name in wanted], start, states)

    states = {save_id: state for save_id, state in states.items() if state.name in wanted}
    manifests = []
    for save_id, state in list(states.items()):
        if request.known.get(save_id, -1) < state.revision:
            try:
                manifests.append(backups.manifest(save_id))
            except Refusal:  # it is being dropped
                del states[save_id]

    beside = listing.pointers_beside(series, list(found))
    outcome, ended_ns = backups.job_end(start)
    alive_ns = backups.time_of("tenant-alive")
    is_writing = request.writing in found and listing.is_being_written(
        os.path.join(series.folder, request.writing), found[request.writing].files
    )
    return DiskScan(
        names=all_names,
        found=found,
        pointers={
            path: replace(each, is_ours=placing.is_our_pointer(backups, path, each)) for path, each in beside.items()
        },
        weights=sorted(filter(layouts.WEIGHTS.fullmatch, store.names(series.folder))) if series.layout else [],
        manifests=manifests,
        notes=states,
        copies={
            save_id: _copies(series, save_id, states[save_id].name) for save_id in with_copies if save_id in states
        },
        tenant=backups.tenant(),
        start=replace(start, leftovers={}) if start else None,
        ended_ns=ended_ns,
        outcome=outcome,
        is_busy=alive_ns is not None and time.time_ns() - alive_ns < _BUSY_NS,
        is_writing=is_writing,
        old_training={} if start and start.run else legacy_store.training(series.folder),
        follow_up=backups.follow_up(),
        free_bytes=_free_bytes(series),
    )


def _free_bytes(series: Series) -> int | None:
    """Return the room on the folder's disk, or None where the folder is not there, or its file system does not say."""
    try:
        free, total = space.free_and_total(series.folder)
    except OSError:
        return None
    return free if total else None


def _examine(
    series: Series, checkpoints: list[str], start: AttemptStart | None, states: dict[str, LocalState]
) -> dict[str, CheckpointScan]:
    """Scan these checkpoints, without the files that earlier attempts left unfinished under their names."""
    recorded = {state.name for state in states.values() if state.rank is not None}
    found = {}
    for name in checkpoints:
        files = listing.files_under(series, os.path.join(series.folder, name))
        if start and name in start.leftovers and name not in recorded:
            files = {path: info for path, info in files.items() if info.mtime_ns > start.leftovers[name]}
            if not files:
                continue
        found[name] = listing.examine(series, name, files)
    return found


def _copies(series: Series, save_id: str, name: str) -> dict[int, Files]:
    """Return the files of a save that are in the backup store, by rank."""
    ranks = BackupStore(series).copied_ranks(save_id)
    tops = {rank: os.path.join(series.folder, names.backup_path(save_id, name, rank, "")) for rank in ranks}
    return {rank: listing.files_under(series, top) for rank, top in tops.items()}


def heartbeat(series: Series, node: str, epoch: int, is_job_running: bool) -> None:
    """Note that the tenant is still there, and make way for its job. A copier does this every second or so."""
    backups = BackupStore(series)
    with _changing:
        tenant = backups.tenant()
        if (tenant.epoch, tenant.node) == (epoch, node):  # of the nodes that share a disk, one is enough
            space.free_space_for_job(series)
            touch(backups.path("tenant-alive"))
            if is_job_running:
                touch(backups.path("alive"))


def _claim(series: Series, request: Claim) -> str:
    """Make the backup store if need be, and return the node that answers for the disk."""
    backups = BackupStore(series)
    listing.reclaim(series, series.folder, deep=False)
    try:
        os.makedirs(backups.folder, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot create {backups.folder}: {error.strerror}") from None
    first = backups.claim(request.epoch, request.node)
    tenant = backups.tenant()
    if tenant.run == request.run and tenant.epoch < request.epoch:
        with suppress(OSError):
            backups.set_tenant(replace(tenant, epoch=request.epoch, node=first))
    return first


def _store(series: Series, request: StoreManifest) -> None:
    """Store the manifest, and note whether the job's folder has files that match it."""
    backups = BackupStore(series)
    manifest = request.manifest
    note = backups.add(manifest)
    if note.revision != manifest.revision or note.checked_revision == manifest.revision:
        return
    if note.rank is None and request.rank is not None:
        note = replace(note, rank=request.rank, wrote=True, checked_revision=manifest.revision)
    elif note.rank is not None:
        present = listing.files_under(series, os.path.join(series.folder, manifest.name))
        expected = fileinfo.files_for(manifest.parts, note.rank)
        if all(fileinfo.same(present[path], expected[path]) for path in present.keys() & expected.keys()):
            note = replace(note, checked_revision=manifest.revision)
    if note.rank is not None:
        placing.set_in_place(backups, manifest.id, note)


def _rotate(series: Series, request: Rotate) -> None:
    for path, pointer in request.pointers.items():
        placing.set_pointer(series, path, pointer, aside="")
    if request.remove_before:
        placing.remove_older(series, request.run, request.remove_before)


def _pin(series: Series, request: Pin) -> None:
    backups = BackupStore(series)
    manifest = backups.manifest(request.id)
    note = backups.note(request.id)
    if not note or note.rank != request.rank:
        return
    listing.reclaim(series, os.path.join(series.folder, manifest.name))
    space.make_room(series, request.id, 0, is_needed=False)
    for path in _not_in_store(series, manifest, request.rank):
        try:
            placing.link_into_store(series, manifest, request.rank, path, may_copy=False)
        except OSError:
            if not request.may_copy:
                raise
            size = manifest.parts[request.rank][path].size
            space.make_room(series, request.id, size, is_needed=False)
            placing.link_into_store(series, manifest, request.rank, path, may_copy=True)


def _link_new_save(series: Series, request: LinkNewSave) -> None:
    manifest = request.manifest
    BackupStore(series).forget_unrecorded()
    listing.reclaim(series, os.path.join(series.folder, manifest.name))
    for path in _not_in_store(series, manifest, request.rank):
        placing.link_into_store(series, manifest, request.rank, path, may_copy=False)


def _drop_new_links(series: Series, request: DropNewLinks) -> None:
    BackupStore(series).forget_unrecorded()


def _not_in_store(series: Series, manifest: Manifest, rank: int) -> list[str]:
    """Return the files of a rank's part that the job's folder has, and the backup store lacks."""
    present = listing.files_under(series, os.path.join(series.folder, manifest.name))
    copies = _copies(series, manifest.id, manifest.name).get(rank, {})
    return [
        path
        for path, info in manifest.parts.get(rank, {}).items()
        if fileinfo.is_file(info)
        and fileinfo.same(present.get(path), info)
        and not fileinfo.same(copies.get(path), info)
    ]


def _make_room(series: Series, request: MakeRoom) -> None:
    BackupStore(series).manifest(request.id)  # without it, nobody would find the copies or remove them
    space.make_room(series, request.id, request.nbytes, request.is_needed, request.spared)


def _mark_safe(series: Series, request: MarkSafe) -> None:
    """Mark a save as safe, and drop the copies of the older ones but for the last that was safe and the held one."""
    backups = BackupStore(series)
    states = backups.notes()
    safe = states.pop(request.id, None)
    if not safe:
        return
    backups.set_note(request.id, replace(safe, was_safe=True))

    pattern = series.pattern
    older = {save_id: each for save_id, each in states.items() if not names.is_later(pattern, each.name, safe.name)}
    earlier_safe = [save_id for save_id, each in older.items() if each.was_safe and each.name != safe.name]
    fallback = max(earlier_safe, key=lambda save_id: names.order(pattern, older[save_id].name), default=None)
    present = listing.checkpoint_names(series)
    for save_id, state in older.items():
        if save_id == fallback or state.is_held:
            continue
        is_in_folder = state.rank is not None and state.name in present
        is_after_fallback = fallback is None or names.is_later(pattern, state.name, older[fallback].name)
        if is_in_folder and not is_after_fallback:
            placing.take_back(series, backups.manifest(save_id), state)
        if is_in_folder or (is_after_fallback and state.name != safe.name):
            backups.drop_copies(save_id)
        else:
            backups.forget(save_id)


def _hold(series: Series, request: Hold) -> None:
    """Hold one save in place of any other. The new one is marked first, so that there is never none."""
    backups = BackupStore(series)
    states = backups.notes()
    held = states.pop(request.id, None)
    if held and not held.is_held:
        backups.set_note(request.id, replace(held, is_held=True))
    for save_id, state in states.items():
        if state.is_held:
            backups.set_note(save_id, replace(state, is_held=False))


def _place(series: Series, request: Place) -> None:
    placing.place(series, request)


def _begin(series: Series, request: BeginAttempt) -> None:
    """Drop the saves that the attempt gives up, and make the attempt the disk's tenant."""
    backups = BackupStore(series)
    backups.require_epoch(request.tenant.epoch)
    last = backups.start()
    if request.start and _has_begun(backups, request.start):
        return  # a node that shares the disk was quicker
    backups.forget_unrecorded()
    for save_id, note in backups.notes().items():
        is_rolled_back = catalog.is_rolled_back(series, request.tenant.cuts, note.name, backups.manifest(save_id).epoch)
        if not request.start:
            if is_rolled_back:
                backups.drop_copies(save_id)
        elif save_id == request.start.base:
            continue
        elif is_rolled_back or note.name in request.abandoned or catalog.is_beyond(series, note.name, request.name):
            if save_id in request.rescued and backups.copied_ranks(save_id):
                placing.move_aside(series, f"{names.BACKUP_STORE}/{save_id}", request.aside)
            backups.forget(save_id)
    if request.start:
        _begin_job(series, request, request.start, last)
    backups.set_tenant(request.tenant)


def _begin_job(series: Series, request: BeginAttempt, start: AttemptStart, last: AttemptStart | None) -> None:
    """Clear the job's folder of what is in the way, and record the attempt's start."""
    backups = BackupStore(series)
    for name in request.abandoned:
        if not _has_begun(backups, start):  # or else the job of a node that shares the disk may be saving already
            placing.move_aside(series, name, request.aside)
    for path, pointer in request.pointers.items():
        placing.set_pointer(series, path, pointer, request.aside)

    leftovers = _leftovers(series, last)
    began_ns = touch(backups.path("alive"))
    run_began_ns = last.run_began_ns if last and last.run == start.run else began_ns
    backups.set_start(replace(start, began_ns=began_ns, run_began_ns=run_began_ns, leftovers=leftovers))


def _reopen(series: Series, request: ReopenStore) -> None:
    """Make the backup store anew. The attempt counts as begun when the first of its saves was."""
    backups = BackupStore(series)
    if backups.start() or backups.tenant().epoch > request.tenant.epoch:
        return
    os.makedirs(backups.folder, exist_ok=True)
    times = [touch(backups.path("alive"))]
    for name in listing.checkpoint_names(series):
        if names.is_later(series.pattern, name, request.name):  # any other such was moved aside when the job began
            times.append(fileinfo.oldest_ns(listing.files_under(series, os.path.join(series.folder, name))))
    began_ns = min(filter(None, times))
    backups.set_start(replace(request.start, began_ns=began_ns, run_began_ns=began_ns))
    backups.set_tenant(request.tenant)


def _has_begun(backups: BackupStore, start: AttemptStart) -> bool:
    last = backups.start()
    return last is not None and last.epoch == start.epoch


def _leftovers(series: Series, last: AttemptStart | None) -> dict[str, int]:
    """Return the saves that earlier jobs began here, and that were never found complete."""
    if not last:
        return {}
    backups = BackupStore(series)
    recorded = {note.name for note in backups.notes().values() if note.rank is not None}
    window = DiskScan(start=last, ended_ns=backups.job_end(last)[1])
    leftovers = {}
    for name in set(listing.checkpoint_names(series)) - recorded:
        last_ns = fileinfo.newest_ns(listing.files_under(series, os.path.join(series.folder, name)))
        if catalog.was_written_by_job(window, last_ns):
            leftovers[name] = last_ns
        elif name in last.leftovers:
            leftovers[name] = last.leftovers[name]
    return leftovers


def _end(series: Series, request: EndAttempt) -> None:
    touch(BackupStore(series).path("succeeded" if request.succeeded else "failed"))


def _follow_up(series: Series, request: FollowUp) -> None:
    BackupStore(series).set_follow_up(request)


def _release(series: Series, request: Release) -> None:
    """Drop a run's copies. A manifest stays for as long as its checkpoint does, since it names the training."""
    backups = BackupStore(series)
    if backups.tenant().run not in (request.run, ""):
        return  # a later run has taken over the copies that it needs
    backups.forget_unrecorded()
    present = listing.checkpoint_names(series)
    for save_id, state in backups.notes().items():
        if state.is_held and request.keeps_held:
            continue
        if state.name in present:
            backups.drop_copies(save_id)
        else:
            backups.forget(save_id)


_HANDLERS: dict[type, Callable[[Series, Any], Any]] = {
    Claim: _claim,
    StoreManifest: _store,
    Rotate: _rotate,
    LinkNewSave: _link_new_save,
    DropNewLinks: _drop_new_links,
    Pin: _pin,
    MakeRoom: _make_room,
    MarkSafe: _mark_safe,
    Hold: _hold,
    Place: _place,
    BeginAttempt: _begin,
    ReopenStore: _reopen,
    EndAttempt: _end,
    FollowUp: _follow_up,
    Release: _release,
}
