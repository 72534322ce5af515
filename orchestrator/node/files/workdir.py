"""Makes a workdir match a snapshot: open, survey, arrange, settle. It deletes nothing.

A ledger in the node's cache lists what orch put there, with each file's size and time. A file that is not in it, or has
changed since, is the node's own.
"""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field

from ..protocol import Refusal
from ..protocol.files import Entry, Piece
from ..protocol.snapshots import (
    Arranged,
    ArrangeWorkdir,
    FindContents,
    Item,
    LeaveWorkdir,
    Needs,
    Opened,
    OpenWorkdir,
    SettleWorkdir,
    Snapshot,
    SurveyWorkdir,
)
from ..rpc.helper import Call
from ..runtime import ownership
from ..supervise import claims, store
from . import drafts, sync, trees, users
from .cache import Cache, Put
from .trees import BOOKS, FILE, FOLDER
from .writer import Writer, give_up

_SECOND = 10**9
_BYTECODE = "__pycache__"


@dataclass
class _Findings:
    asked: SurveyWorkdir
    ledger: dict[str, Put]
    items: list[Item] = field(default_factory=list)  # those that orch answers for here
    write: list[Item] = field(default_factory=list)
    adjust: list[Entry] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)
    edited: list[str] = field(default_factory=list)
    needs: Needs = field(default_factory=Needs)


class _Visit:
    def __init__(self, state_dir: str, request: OpenWorkdir) -> None:
        self.root, self.cache = trees.absolute(request.workdir), Cache(state_dir)
        self.run, self.code = request.holder, request.code
        self.mark = users.mark_path(self.root, self.run, self.code.digest, request.token)
        self.aside = os.path.join(BOOKS, "aside", f"{time.strftime('%Y%m%d-%H%M%S')}-{self.run}")
        self.made: list[str] = []
        self.settled = False
        self.found: _Findings

    def at(self, *path: str) -> str:
        return os.path.join(self.root, *path)

    def make(self, folder: str) -> None:
        if not os.path.isdir(folder):
            self.make(os.path.dirname(folder))
            os.makedirs(folder, exist_ok=True)
            self.made.append(folder)

    def describe(self, path: str) -> Entry | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return trees.describe(self.at(path), path)
        return None


_visit: _Visit  # a helper serves one launch at a time


def open_(call: Call, request: OpenWorkdir) -> Opened:
    global _visit
    _visit = visit = _Visit(call.state_dir, request)
    ownership.reclaim(None, [visit.root], deep=False)
    try:
        visit.make(visit.root)
    except OSError as error:
        fix = "Choose a `workdir` that this user can write."
        raise Refusal(f"cannot create {visit.root}: {error.strerror}", fix) from None
    with suppress(OSError):
        visit.make(os.path.dirname(visit.mark))
    mark, signature = users.mark(visit.mark)
    claims.hold("workdir", mark)
    visit.cache.pin(visit.run, visit.code.listing)
    return Opened(signature, visit.cache.contents)


def survey(call: Call, request: SurveyWorkdir) -> Needs:
    visit, snapshot = _visit, request.snapshot
    drafts.remove_abandoned(visit.root, (item.entry for item in snapshot.items))
    visit.found = found = _Findings(request, visit.cache.ledger(visit.root))
    sync.reclaim(visit.root, [*found.ledger, *(item.entry.path for item in snapshot.items)])
    found.dropped = set() if request.untouched else _dropped(visit, snapshot)
    for index, item in enumerate(snapshot.items):
        if call.cancelled.is_set():
            break
        if item.origin not in request.untouched:
            _compare(visit, index, item)
    needs, wanted = found.needs, {visit.code.listing, *(item.digest for item in snapshot.items if item.stored)}
    needs.contents.extend(sorted(wanted.difference(store.names(visit.cache.contents))))
    needs.changes.extend(sorted(found.dropped))
    others = list(users.by_mark(visit.mark))
    # One that is still writing other code may be about to replace what is right now.
    disturbed = {user.run for user in others if not user.settled and not visit.code.digest.startswith(user.digest)}
    if needs.changes:
        same = {user.run for user in others if not user.settled} - disturbed
        disturbed |= {*(user.run for user in others), *users.by_process(visit.root)} - same
    needs.users.extend(sorted(disturbed - {visit.run}))
    return needs


def _dropped(visit: _Visit, snapshot: Snapshot) -> set[str]:
    """What orch put there for this project and is still as it was. A folder counts once nothing else is in it."""
    kinds, dropped = {item.entry.path: item.entry.kind for item in snapshot.items}, set()
    for path, put in sorted(visit.found.ledger.items(), reverse=True):
        ours = put.origin in snapshot.origins or put.project == visit.code.project != ""
        if ours and kinds.get(path) != put.entry.kind and _is_as_put(visit.describe(path), put):
            inside = set(store.names(visit.at(path))) - {_BYTECODE} if put.entry.kind == FOLDER else set()
            if all(f"{path}/{name}" in dropped for name in inside):
                dropped.add("/".join(trees.split(path)))
    return dropped


def _is_as_put(there: Entry | None, put: Put | None) -> bool:
    return bool(there and put and there._replace(mode=0) == put.entry._replace(mode=0))


def _compare(visit: _Visit, index: int, item: Item) -> None:
    found, path = visit.found, item.entry.path
    if found.asked.own and item.entry.kind == FILE and not item.stored:  # other runs get links to it
        item = item._replace(entry=item.entry._replace(mode=item.entry.mode & ~0o222))
    parts = trees.split(path)
    makes_way = found.dropped and any("/".join(parts[: end + 1]) in found.dropped for end in range(len(parts)))
    verdict = "send" if makes_way else sync.verdict(visit.root, visit.at(path), item.entry)
    if verdict == "kept":
        found.needs.kept.append(index)
        return
    there, put = None if makes_way else visit.describe(path), found.ledger.get(path)
    if there and there.kind == FILE == item.entry.kind and there.size == item.entry.size:
        same = _digest_of(visit.at(path), there, put) == item.digest
        verdict = "send" if not same else "adjust" if there.mode != item.entry.mode else "same"
    found.items.append(item)
    if verdict == "adjust" and there:
        found.adjust.append(there._replace(mode=item.entry.mode))
    elif verdict != "same":
        if there:
            found.needs.changes.append(path)
            found.edited += [] if _is_as_put(there, put) else [path]
        if item.entry.kind != FILE or item.stored or found.asked.own and visit.cache.find_large(item.digest):
            found.write.append(item)
        else:
            found.needs.large.append(index)


def _digest_of(place: str, there: Entry, put: Put | None) -> str:
    with suppress(OSError):
        return put.digest if put and _is_as_put(there, put) else trees.digest(place)
    return ""


def arrange(call: Call, request: ArrangeWorkdir) -> Arranged:
    visit, found = _visit, _visit.found
    if [
        digest for digest in {item.digest for item in found.write if item.stored} if not _is_cached(visit.cache, digest)
    ]:
        return Arranged(damaged=True)
    dropped = sorted(path for path in found.dropped if os.path.dirname(path) not in found.dropped)
    for path in dropped:
        shutil.move(visit.at(path), _aside(visit, path))
    for path in found.edited:
        try:  # it stays in its place until the new one is whole
            os.link(visit.at(path), _aside(visit, path), follow_symlinks=False)
        except OSError:
            shutil.move(visit.at(path), _aside(visit, path))
    if found.write:
        with Writer(visit.root, give_up, follow=True) as writer:
            for item in found.write:
                _write(visit, writer, item)
    for entry in found.adjust:
        sync.adjust(visit.at(entry.path), entry)
    for index in found.needs.large:  # the copy that follows takes equal size and time for equal content
        entry = found.asked.snapshot.items[index].entry
        if (there := visit.describe(entry.path)) and there.mtime_ns == entry.mtime_ns:
            sync.adjust(visit.at(entry.path), there._replace(mtime_ns=there.mtime_ns - 2 * _SECOND))
    if not found.needs.large:
        settle(call, SettleWorkdir())
    written = [item.entry.path for item in found.write if item.entry.kind != FOLDER]
    return Arranged(written, dropped, found.edited, visit.aside)


def _is_cached(cache: Cache, digest: str) -> bool:
    """A damaged content is removed, so that it is sent again."""
    with suppress(FileNotFoundError):
        if trees.digest(cache.place(digest)) == digest:
            return True
        os.unlink(cache.place(digest))
    return False


def _aside(visit: _Visit, path: str) -> str:
    visit.make(os.path.dirname(visit.at(visit.aside, path)))
    return visit.at(visit.aside, path)


def _write(visit: _Visit, writer: Writer, item: Item) -> None:
    entry, there = item.entry, visit.describe(item.entry.path)
    if entry.kind != FILE:
        writer.make(entry)
        return
    if there and there.mtime_ns // _SECOND == entry.mtime_ns // _SECOND:  # or Python would trust its old bytecode
        entry = entry._replace(mtime_ns=entry.mtime_ns + _SECOND)
    source = visit.cache.place(item.digest) if item.stored else visit.cache.find_large(item.digest)
    if not source:
        raise Refusal(f"the node's copy of {entry.path} changed meanwhile", "Try again.")
    if not item.stored:
        with suppress(OSError):  # another file system, or something is in its place
            os.link(source, visit.at(entry.path))
            return
    with open(source, "rb") as file:
        left = entry.size
        while left >= 0:
            block = file.read(1 << 20)
            left = left - len(block) if block and len(block) < left else -1
            writer.write([entry], [Piece(0, len(block), left < 0)], b"=" + block)


def settle(call: Call, request: SettleWorkdir) -> None:
    """The files are right whether or not this can be written."""
    visit, found = _visit, _visit.found
    origins, visit.settled = found.asked.snapshot.origins, True
    files = {path: put for path, put in found.ledger.items() if path not in found.dropped}
    for item in found.items:
        if there := visit.describe(item.entry.path):
            if found.asked.own and there.kind == FILE and not item.stored:
                with suppress(OSError):
                    os.chmod(visit.at(there.path), item.entry.mode)
                    visit.cache.note_large(item.digest, visit.at(there.path))
            if there.kind == item.entry.kind:
                files[there.path] = Put(there, item.digest, origins[item.origin], visit.code.project)
    with suppress(OSError):
        if files != found.ledger:
            visit.cache.save_ledger(visit.root, files)
    with suppress(OSError), open(visit.at(BOOKS, "aside", ".gitignore"), "x") as ignore:  # if anything was put there
        ignore.write("*\n")
    users.settle(visit.mark)
    with suppress(OSError):
        if found.asked.own:  # it may lie inside the project
            os.mkdir(visit.at(trees.NOT_CODE))


def leave(call: Call, request: LeaveWorkdir) -> None:
    visit = _visit
    claims.hold("workdir", None)
    with suppress(OSError):
        os.unlink(visit.mark)
    if not os.path.isdir(os.path.join(call.state_dir, "runs", visit.run)):
        visit.cache.unpin(visit.run)
    for path in visit.found.edited if hasattr(visit, "found") and not visit.settled else ():
        with suppress(OSError):  # it was not replaced after all
            if os.path.samestat(os.lstat(visit.at(path)), os.lstat(visit.at(visit.aside, path))):
                os.unlink(visit.at(visit.aside, path))
    for folder in reversed(visit.made):
        if not (visit.settled and folder == visit.root):
            with suppress(OSError):
                os.rmdir(folder)


def find(call: Call, request: FindContents) -> dict[str, str]:
    cache, root, places = Cache(call.state_dir), trees.absolute(request.workdir), {}
    ledger = cache.ledger(root)
    for digest, path in request.wanted:
        with suppress(OSError):
            if os.path.isfile(cache.place(digest)):
                places[digest] = cache.place(digest)
            elif path and (there := trees.describe(os.path.join(root, path), path)) and there.kind == FILE:
                if _digest_of(os.path.join(root, path), there, ledger.get(path)) == digest:
                    places[digest] = os.path.join(root, path)
    return places
