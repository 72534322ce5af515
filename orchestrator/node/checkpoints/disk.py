"""Answers the requests to one node's disk. `protocol/checkpoints.py` says what each asks."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Callable

from ..convert import from_json
from ..protocol import Refusal
from ..protocol.checkpoints import (
    Begin,
    Claim,
    End,
    Files,
    Holding,
    Look,
    MakeRoom,
    Note,
    Pin,
    Place,
    Release,
    Reopen,
    Series,
    Settle,
    Start,
    Store,
    Tidy,
)
from ..supervise import store
from . import layouts, listing, names, old_books, placing, room, stamps, survey
from .books import Books, touch

_BUSY_NS = 3 * 10**9  # a tenant that has shown life so lately still runs
_changing = threading.RLock()  # a copier answers in many threads


def answer(series: Series, request: Any) -> Any:
    if isinstance(request, Look):
        return look(series, request)
    with _changing:
        if hasattr(request, "epoch"):
            Books(series).require_epoch(request.epoch)
        return _CHANGES[type(request)](series, request)


def decode(kind: str, body: Any) -> Any:
    """Return the request that was sent as its class's name and JSON."""
    return from_json(next(each for each in (Look, *_CHANGES) if each.__name__ == kind), body)


def decode_reply(request: Any, reply: Any) -> Any:
    return from_json(Holding, reply) if isinstance(request, Look) else reply


def look(series: Series, request: Look) -> Holding:
    books = Books(series)
    start = books.start()
    all_names = listing.checkpoint_names(series)
    notes = books.notes()
    with_copies = [save_id for save_id in notes if books.copied_ranks(save_id)]
    recorded_names = names.oldest_first(series.pattern, {*all_names, *(note.name for note in notes.values())})
    wanted = {*recorded_names[-request.newest :], *(notes[key].name for key in with_copies), request.writing}

    found = {}
    for name in filter(wanted.__contains__, all_names):
        files = listing.files_under(series, os.path.join(series.folder, name))
        is_recorded = any(note.name == name and note.rank is not None for note in notes.values())
        if start and name in start.leftovers and not is_recorded:
            files = {path: stamp for path, stamp in files.items() if stamp.mtime_ns > start.leftovers[name]}
            if not files:
                continue
        found[name] = listing.examine(series, name, files)

    manifests = []
    notes = {save_id: note for save_id, note in notes.items() if note.name in wanted}
    for save_id, note in list(notes.items()):
        if request.known.get(save_id, -1) < note.revision:
            try:
                manifests.append(books.manifest(save_id))
            except Refusal:  # it is being dropped
                del notes[save_id]

    beside = listing.pointers_beside(series, list(found))
    outcome, ended_ns = books.job_end(start)
    alive_ns = books.time_of("tenant-alive")
    writing = found.get(request.writing)
    return Holding(
        names=all_names,
        found=found,
        pointers={
            path: replace(each, is_ours=placing.is_our_pointer(books, path, each)) for path, each in beside.items()
        },
        weights=sorted(filter(layouts.WEIGHTS.fullmatch, store.names(series.folder))) if series.layout else [],
        manifests=manifests,
        notes=notes,
        copies={save_id: _copies(series, save_id, notes[save_id]) for save_id in with_copies if save_id in notes},
        tenant=books.tenant(),
        start=start and replace(start, leftovers={}),
        ended_ns=ended_ns,
        outcome=outcome,
        is_busy=alive_ns is not None and time.time_ns() - alive_ns < _BUSY_NS,
        is_writing=bool(
            writing and listing.is_being_written(os.path.join(series.folder, request.writing), writing.files)
        ),
        old_training=old_books.training(series.folder) if not (start and start.run) else {},
    )


def _copies(series: Series, save_id: str, note: Note) -> dict[int, Files]:
    ranks = Books(series).copied_ranks(save_id)
    tops = {rank: os.path.join(series.folder, names.in_books(save_id, note.name, rank, "")) for rank in ranks}
    return {rank: listing.files_under(series, top) for rank, top in tops.items()}


def show_life(series: Series, node: str, epoch: int, is_job_running: bool) -> None:
    """Note that the tenant is still there, and make way for its job. A copier does this every second or so."""
    books = Books(series)
    with _changing:
        tenant = books.tenant()
        if (tenant.epoch, tenant.node) == (epoch, node):  # of the nodes that share a disk, one is enough
            room.give_way(series)
            touch(books.path("tenant-alive"))
            if is_job_running:
                touch(books.path("alive"))


def _claim(series: Series, request: Claim) -> str:
    books = Books(series)
    listing.reclaim(series, series.folder, deep=False)
    try:
        os.makedirs(books.folder, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot create {books.folder}: {error.strerror}") from None
    first = books.claim(request.epoch, request.node)
    tenant = books.tenant()
    if tenant.run == request.run and tenant.epoch < request.epoch:
        with suppress(OSError):
            books.set_tenant(replace(tenant, epoch=request.epoch, node=first))
    return first


def _store(series: Series, request: Store) -> None:
    books = Books(series)
    manifest = request.manifest
    note = books.add(manifest)
    if note.revision != manifest.revision or note.checked_revision == manifest.revision:
        return
    if note.rank is None and request.rank is not None:
        note = replace(note, rank=request.rank, wrote=True, checked_revision=manifest.revision)
    elif note.rank is not None:
        present = listing.files_under(series, os.path.join(series.folder, manifest.name))
        expected = stamps.files_for(manifest.parts, note.rank)
        if all(stamps.same(present[path], expected[path]) for path in present.keys() & expected.keys()):
            note = replace(note, checked_revision=manifest.revision)
    if note.rank is not None:
        placing.set_in_place(books, manifest.id, note)


def _tidy(series: Series, request: Tidy) -> None:
    for path, pointer in request.pointers.items():
        placing.set_pointer(series, path, pointer, aside="")
    if request.remove_before:
        placing.remove_older(series, request.run, request.remove_before)


def _pin(series: Series, request: Pin) -> None:
    books = Books(series)
    manifest = books.manifest(request.id)
    note = books.note(request.id)
    if not note or note.rank != request.rank:
        return
    top = os.path.join(series.folder, manifest.name)
    listing.reclaim(series, top)
    room.make_room(series, request.id, 0, is_needed=False)
    present = listing.files_under(series, top)
    copies = _copies(series, request.id, note).get(request.rank, {})
    for path, stamp in manifest.parts[request.rank].items():
        if stamps.is_file(stamp) and stamps.same(present.get(path), stamp) and not stamps.same(copies.get(path), stamp):
            try:
                placing.link_into_books(series, manifest, request.rank, path, may_copy=False)
            except OSError:
                if not request.may_copy:
                    raise
                room.make_room(series, request.id, stamp.size, is_needed=False)
                placing.link_into_books(series, manifest, request.rank, path, may_copy=True)


def _make_room(series: Series, request: MakeRoom) -> None:
    Books(series).manifest(request.id)  # without it, nobody would find the copies or remove them
    room.make_room(series, request.id, request.nbytes, request.is_needed)


def _settle(series: Series, request: Settle) -> None:
    books = Books(series)
    notes = books.notes()
    note = notes.pop(request.id, None)
    if not note:
        return
    books.set_note(request.id, replace(note, was_safe=True))
    older = {key: each for key, each in notes.items() if not names.is_later(series.pattern, each.name, note.name)}
    safe = [key for key, each in older.items() if each.was_safe and each.name != note.name]
    before = max(safe, key=lambda key: names.order(series.pattern, older[key].name), default=None)
    present = listing.checkpoint_names(series)
    for save_id, other in older.items():
        is_in_folder = other.rank is not None and other.name in present
        is_recent = before is None or names.is_later(series.pattern, other.name, older[before].name)
        if save_id == before:
            continue
        if is_in_folder and not is_recent:
            placing.take_back(series, books.manifest(save_id), other)
        if is_in_folder or (is_recent and other.name != note.name):
            books.drop_copies(save_id)
        else:
            books.forget(save_id)


def _place(series: Series, request: Place) -> None:
    placing.place(series, request)


def _begin(series: Series, request: Begin) -> None:
    books = Books(series)
    books.require_epoch(request.tenant.epoch)
    last = books.start()
    if request.start and _has_begun(books, request.start):
        return  # a node that shares the disk was quicker
    for save_id, note in books.notes().items():
        is_void = survey.is_void(series, request.tenant.cuts, note.name, books.manifest(save_id).epoch)
        if not request.start:
            if is_void:
                books.drop_copies(save_id)
        elif save_id == request.start.base:
            continue
        elif is_void or note.name in request.abandoned or survey.is_beyond(series, note.name, request.name):
            if save_id in request.rescued and books.copied_ranks(save_id):
                placing.move_aside(series, f"{names.BOOKS}/{save_id}", request.aside)
            books.forget(save_id)
    if request.start:
        _begin_job(series, request, request.start, last)
    books.set_tenant(request.tenant)


def _begin_job(series: Series, request: Begin, start: Start, last: Start | None) -> None:
    books = Books(series)
    for name in request.abandoned:
        if not _has_begun(books, start):  # or else the job of a node that shares the disk may be saving already
            placing.move_aside(series, name, request.aside)
    for path, pointer in request.pointers.items():
        placing.set_pointer(series, path, pointer, request.aside)

    leftovers = _leftovers(series, last)
    began_ns = touch(books.path("alive"))
    run_began_ns = last.run_began_ns if last and last.run == start.run else began_ns
    books.set_start(replace(start, began_ns=began_ns, run_began_ns=run_began_ns, leftovers=leftovers))


def _reopen(series: Series, request: Reopen) -> None:
    books = Books(series)
    if books.start() or books.tenant().epoch > request.tenant.epoch:
        return
    os.makedirs(books.folder, exist_ok=True)
    times = [touch(books.path("alive"))]
    for name in listing.checkpoint_names(series):
        if names.is_later(series.pattern, name, request.name):  # any other such was moved aside when the job began
            times.append(stamps.oldest_ns(listing.files_under(series, os.path.join(series.folder, name))))
    began_ns = min(filter(None, times))
    books.set_start(replace(request.start, began_ns=began_ns, run_began_ns=began_ns))
    books.set_tenant(request.tenant)


def _has_begun(books: Books, start: Start) -> bool:
    last = books.start()
    return last is not None and last.epoch == start.epoch


def _leftovers(series: Series, last: Start | None) -> dict[str, int]:
    """Return the saves that earlier jobs began here, and that were never found complete."""
    if not last:
        return {}
    books = Books(series)
    recorded = {note.name for note in books.notes().values() if note.rank is not None}
    window = Holding(start=last, ended_ns=books.job_end(last)[1])
    leftovers = {}
    for name in set(listing.checkpoint_names(series)) - recorded:
        last_ns = stamps.newest_ns(listing.files_under(series, os.path.join(series.folder, name)))
        if survey.was_written_by_job(window, last_ns):
            leftovers[name] = last_ns
        elif name in last.leftovers:
            leftovers[name] = last.leftovers[name]
    return leftovers


def _end(series: Series, request: End) -> None:
    touch(Books(series).path("succeeded" if request.succeeded else "failed"))


def _release(series: Series, request: Release) -> None:
    """A manifest stays for as long as its checkpoint does, since it says which training that is of."""
    books = Books(series)
    tenant = books.tenant()
    notes = books.notes()
    present = listing.checkpoint_names(series)
    is_tenant = tenant.run == request.run or not tenant.run  # a later run has taken over the copies that it needs
    for save_id, note in notes.items() if is_tenant else ():
        if note.name in present:
            books.drop_copies(save_id)
        else:
            books.forget(save_id)


_CHANGES: dict[type, Callable[[Series, Any], Any]] = {
    Claim: _claim,
    Store: _store,
    Tidy: _tidy,
    Pin: _pin,
    MakeRoom: _make_room,
    Settle: _settle,
    Place: _place,
    Begin: _begin,
    Reopen: _reopen,
    End: _end,
    Release: _release,
}
