"""Makes a workdir match a snapshot: open, survey, arrange, settle. It deletes nothing.

A ledger in the node's cache lists what orch put there, with each file's size and time. A file that is not in it, or has
changed since, is the node's own. A restart leaves the folder as the job left it.
"""

from __future__ import annotations

import itertools
import os
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Callable, Iterable, Mapping

from ..protocol import Refusal
from ..protocol.files import Entry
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
from . import aside, destination, drafts, history, ledger, live_runs, long_json, packs, summary, trees
from .cache import Cache
from .destination import Verdict
from .home import Home
from .ledger import Put
from .trees import FILE, FOLDER
from .writer import Damaged, Writer, give_up

_SECOND = 10**9
_REPORT_EVERY = 1000  # files
_BYTECODE = "__pycache__"


@dataclass
class _Findings:
    """What the survey has found, for the steps that follow it."""

    asked: SurveyWorkdir
    snapshot: Snapshot
    ledger: dict[str, Put]
    items: list[Item] = field(default_factory=list)  # those that orch answers for here, and the ledger may lack
    write: list[Item] = field(default_factory=list)
    adjust: list[Entry] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)
    absent: set[str] = field(default_factory=set)  # folders that are still to be made
    edited: list[str] = field(default_factory=list)
    hard_linked: list[Entry] = field(default_factory=list)  # data that an earlier release shared between runs
    live_runs: set[str] = field(default_factory=set)  # the others in this folder
    needs: Needs = field(default_factory=Needs)
    has_rechecked: bool = False  # some files were hashed, which the next sync need not do again


class _Sync:
    """The state of one sync of this node's workdir, from `open_` to `leave`."""

    def __init__(self, state_dir: str, request: OpenWorkdir) -> None:
        self.root = trees.absolute(request.workdir)
        self._path_start = os.path.join(self.root, "")
        self.cache = Cache(state_dir)
        self.run = request.holder
        self.code = request.code
        self.mark = live_runs.mark_path(self.root, self.run, self.code.digest, request.token)
        self.aside = aside.new_folder(self.run)
        self.home = Home(self.root)
        self._records = os.path.join(state_dir, "runs", self.run)
        self.made: list[str] = []
        self.settled = False
        self.found: _Findings

    def has_armed(self) -> bool:
        """True if the node has a record of this run."""
        return os.path.isdir(self._records)

    def at(self, *path: str) -> str:
        return self._path_start + "/".join(path)

    def make(self, folder: str) -> None:
        """Make a folder and its parents, and remember them so that `leave` can take them back."""
        if not os.path.isdir(folder):
            self.make(os.path.dirname(folder))
            os.makedirs(folder, exist_ok=True)
            self.made.append(folder)

    def describe(self, path: str) -> Entry | None:
        try:
            return trees.describe(self._path_start + path, path)
        except (FileNotFoundError, NotADirectoryError):
            return None


_current: _Sync  # a helper serves one launch at a time


def open_(call: Call, request: OpenWorkdir) -> Opened:
    global _current
    sync = _Sync(call.state_dir, request)
    _current = sync
    ownership.reclaim(None, [sync.root], deep=False)
    try:
        sync.make(sync.root)
    except OSError as error:
        fix = "Choose a `workdir` that this user can write."
        raise Refusal(f"cannot create {sync.root}: {error.strerror}", fix) from None
    with suppress(OSError):
        sync.make(os.path.dirname(sync.mark))
    mark, signature = live_runs.mark(sync.mark)
    claims.hold("workdir", mark)
    sync.cache.pin(sync.run, sync.code.listing)
    return Opened(signature, sync.cache.contents, has_listing=_is_cached(sync.cache, sync.code.listing))


def survey(call: Call, request: SurveyWorkdir) -> Needs:
    """Compare the workdir with the snapshot, and return what the node needs. It changes none of the user's files."""
    sync = _current
    if call.blob:
        _store_listing(sync, call.blob)
    short = None if request.untouched else sync.cache.summary(sync.root)
    if short and short.holds(sync.code, sync.root) and (outline := sync.cache.outline(sync.code.listing)):
        sync.found = _Findings(request, Snapshot(items=[], origins=[]), ledger={})
        drafts.remove_abandoned(sync.root)
        destination.reclaim(sync.root, [*short.files, *(entry.path for entry in short.others)])
    else:
        _compare_all(call, sync, request)
        outline = sync.cache.outlines.put(sync.code.listing, sync.found.snapshot)

    found = sync.found
    needs = found.needs
    needs.contents.extend(sorted({sync.code.listing, *outline.contents}.difference(store.names(sync.cache.contents))))
    needs.changes.extend(sorted(found.dropped))
    others = list(live_runs.by_mark(sync.mark))
    found.live_runs = {user.run for user in others}
    needs.users.extend(sorted(_disturbed_runs(sync, others)))
    return needs


def _store_listing(sync: _Sync, compressed: bytes) -> None:
    with Writer(destination.made(sync.cache.contents), give_up) as writer:
        writer.put(Entry(sync.code.listing, FILE, 0o600), zlib.decompress(compressed), sync.code.listing)


def _compare_all(call: Call, sync: _Sync, request: SurveyWorkdir) -> None:
    """Compare each item of the snapshot with the workdir and the ledger, and keep the findings."""
    snapshot = long_json.read_snapshot(sync.cache.place(sync.code.listing))
    drafts.remove_abandoned(sync.root, (item.entry for item in snapshot.items))
    found = _Findings(request, snapshot, sync.cache.ledger(sync.root, snapshot.items))
    sync.found = found
    destination.reclaim(sync.root, itertools.chain(found.ledger, (item.entry.path for item in snapshot.items)))
    found.has_rechecked = ledger.recheck(found.ledger, sync.root, sync.cache.ledger_checked_at(sync.root))
    items = {
        index: item
        for index, item in enumerate(snapshot.items)
        if item.origin not in request.untouched and not _skip_if_login_file(sync, item)
    }
    if request.own:
        found.hard_linked = _hard_linked(sync, items.values())
    if request.attempt > 1 and _was_synced(sync, items.values()):
        items = _missing_data(sync, items)
    elif not request.untouched:
        found.dropped = _dropped(sync, snapshot)
    for index, item in items.items():
        if call.cancelled.is_set():
            break
        _compare(sync, index, item)


def _disturbed_runs(sync: _Sync, others: list[live_runs.User]) -> set[str]:
    """Return the live runs that this sync would disturb, or be disturbed by."""
    # One that is still writing other code may be about to replace what is right now.
    disturbed = {user.run for user in others if not user.settled and not sync.code.digest.startswith(user.digest)}
    if sync.found.needs.changes:
        writing_same_code = {user.run for user in others if not user.settled} - disturbed
        disturbed |= {*sync.found.live_runs, *live_runs.by_process(sync.root)} - writing_same_code
    return disturbed - {sync.run}


def _skip_if_login_file(sync: _Sync, item: Item) -> bool:
    """True if the item would change how the user logs in, or replace a setting of theirs. Notes it, if so."""
    path = item.entry.path
    if not sync.home.is_login_file(path):
        if not sync.home.is_setting(path):
            return False
        is_named = path in sync.found.snapshot.origins and item.entry.kind == FILE
        if is_named or path in sync.found.ledger or not sync.describe(path):
            return False
    if item.entry.kind != FOLDER and not _has_content(sync, item):
        sync.found.needs.login_files.append(path)
    return True


def _has_content(sync: _Sync, item: Item) -> bool:
    there = sync.describe(item.entry.path)
    if not there or (there.kind, there.size, there.link) != (item.entry.kind, item.entry.size, item.entry.link):
        return False
    put = sync.found.ledger.get(there.path)
    return there.kind != FILE or _digest_of(sync.at(there.path), there, put) == item.digest


def _is_data(item: Item) -> bool:
    return item.entry.kind == FILE and not item.stored


def _hard_linked(sync: _Sync, items: Iterable[Item]) -> list[Entry]:
    """Finds the data that is one read-only file in several runs' folders. Each is given with its proper mode."""
    shared = []
    for item in filter(_is_data, items):
        there = sync.describe(item.entry.path)
        if there and there.kind == FILE and not there.mode & 0o222 and os.stat(sync.at(there.path)).st_nlink > 1:
            shared.append(there._replace(mode=item.entry.mode))
    return shared


def _was_synced(sync: _Sync, items: Iterable[Item]) -> bool:
    """True if this run has had all its files here, and no other run has taken the folder since."""
    if runs := history.runs(sync.root):
        return sync.run in runs
    # An earlier release left no mark, so only its ledger can tell.
    if not sync.has_armed():
        return False
    puts = [(item, sync.found.ledger.get(item.entry.path)) for item in items]
    return all(put and put.digest == item.digest and sync.describe(item.entry.path) for item, put in puts)


def _missing_data(sync: _Sync, items: dict[int, Item]) -> dict[int, Item]:
    """Picks what a restart sends again: large data that has gone, with its folders. Notes the job's other changes."""
    wanted = set()
    for item in items.values():
        path = item.entry.path
        there = sync.describe(path)
        if _is_data(item) and not there:
            while path and not sync.describe(path):
                wanted.add(path)
                path = os.path.dirname(path)
        elif item.entry.kind == FILE and not _has_content(sync, item):
            sync.found.needs.left_changed.append(path)
    return {index: item for index, item in items.items() if item.entry.path in wanted}


def _dropped(sync: _Sync, snapshot: Snapshot) -> set[str]:
    """Return what orch put here for this project that is unchanged and no longer in it. Folders must be empty."""
    kinds = {item.entry.path: item.entry.kind for item in snapshot.items}
    dropped = set()
    gone = [(path, put) for path, put in sync.found.ledger.items() if kinds.get(path) != put.entry.kind]
    for path, put in sorted(gone, reverse=True):
        is_same_project = put.project and put.project == sync.code.project
        ours = is_same_project or put.origin in snapshot.origins
        if sync.home.is_login_file(path):
            continue
        if ours and _is_unchanged(sync.describe(path), put):
            inside = set(store.names(sync.at(path))) - {_BYTECODE} if put.entry.kind == FOLDER else set()
            if all(f"{path}/{name}" in dropped for name in inside):
                dropped.add("/".join(trees.split(path)))
    return dropped


def _is_unchanged(there: Entry | None, put: Put | None) -> bool:
    return put is not None and put.matches(there)


def _compare(sync: _Sync, index: int, item: Item) -> None:
    """Add to the findings what must be done about one item."""
    found = sync.found
    path = item.entry.path
    if _is_up_to_date(sync, item):
        return
    if _is_within(path, found.dropped) or path.rpartition("/")[0] in found.absent:
        verdict = Verdict.SEND
        there = None
    else:
        verdict = destination.verdict(sync.root, sync.at(path), item.entry)
        there = sync.describe(path)
    if verdict is Verdict.KEEP_FOLDER:
        found.needs.kept.append(index)
        return

    put = found.ledger.get(path)
    if there and there.kind == FILE and item.entry.kind == FILE and there.size == item.entry.size:
        # Times prove nothing here, so the content decides.
        if _digest_of(sync.at(path), there, put) != item.digest:
            verdict = Verdict.SEND
        else:
            verdict = Verdict.SAME if there.mode == item.entry.mode else Verdict.ADJUST
    found.items.append(item)
    if verdict is Verdict.SAME:
        return
    if there and verdict is Verdict.ADJUST:
        found.adjust.append(there._replace(mode=item.entry.mode))
        return

    if not there and item.entry.kind == FOLDER:
        found.absent.add(path)
    if there:
        found.needs.changes.append(path)
        if not _is_unchanged(there, put):
            found.edited.append(path)
    if not _is_data(item) or (found.asked.own and sync.cache.find_large(item.digest)):
        found.write.append(item)
    else:
        found.needs.large.append(index)


def _is_up_to_date(sync: _Sync, item: Item) -> bool:
    """True for a stored file that is here just as the ledger and the snapshot have it, as most files are."""
    entry = item.entry
    put = sync.found.ledger.get(entry.path)
    if not put or not item.stored or put.digest != item.digest or put.entry.mode != entry.mode:
        return False
    if put.origin != sync.found.snapshot.origins[item.origin] or put.project != sync.code.project:
        return False
    if sync.found.dropped and _is_within(entry.path, sync.found.dropped):
        return False
    return sync.describe(entry.path) == put.entry


def _is_within(path: str, paths: set[str]) -> bool:
    """True if the path, or a folder above it, is among these. Raises Refusal if it leads out of the workdir."""
    parts = trees.split(path)
    return bool(paths) and any("/".join(parts[: end + 1]) in paths for end in range(len(parts)))


def _digest_of(place: str, there: Entry, put: Put | None) -> str:
    """Return a file's digest, from the ledger if the file is unchanged; empty if it cannot be read."""
    with suppress(OSError):
        return put.digest if put and _is_unchanged(there, put) else trees.digest(place)
    return ""


def arrange(call: Call, request: ArrangeWorkdir) -> Arranged:
    """Move aside what is dropped or edited, and write every file whose content the node has."""
    sync = _current
    found = sync.found
    packed = packs.locate(found.snapshot, only={item.digest for item in found.write})
    needed = {packed[item.digest].pack if item.digest in packed else item.digest for item in found.write if item.stored}
    lacking = [digest for digest in needed if not _is_cached(sync.cache, digest)]  # checks all, to remove the damaged
    if lacking:
        return Arranged(damaged=True)
    _take_over(sync)
    dropped = sorted(path for path in found.dropped if os.path.dirname(path) not in found.dropped)
    for path in dropped:
        shutil.move(sync.at(path), _aside(sync, path))
    for path in found.edited:
        try:  # it stays in its place until the new one is whole
            os.link(sync.at(path), _aside(sync, path), follow_symlinks=False)
        except OSError:
            shutil.move(sync.at(path), _aside(sync, path))
    written = [item.entry.path for item in found.write if item.entry.kind != FOLDER]
    if not _write_all(sync, packed, report=call.emit):
        return Arranged(written, dropped, found.edited, sync.aside, damaged=True)
    for entry in found.adjust:
        destination.adjust(sync.at(entry.path), entry)
    for index in found.needs.large:  # the copy that follows takes equal size and time for equal content
        entry = found.snapshot.items[index].entry
        there = sync.describe(entry.path)
        if there and there.mtime_ns == entry.mtime_ns:
            destination.adjust(sync.at(entry.path), there._replace(mtime_ns=there.mtime_ns - 2 * _SECOND))
    if not found.needs.large:
        settle(call, SettleWorkdir())
    return Arranged(written, dropped, found.edited, sync.aside)


def _take_over(sync: _Sync) -> None:
    """Notes that earlier runs can no longer count on the folder. A live run can, if none of its files change."""
    earlier = history.runs(sync.root) - {history.HALF_WRITTEN}
    if not sync.found.needs.changes:
        earlier -= {sync.run, *sync.found.live_runs}
    elif sync.found.ledger:
        history.add(sync.root, history.HALF_WRITTEN)
    history.remove(sync.root, earlier)


def _is_cached(cache: Cache, digest: str) -> bool:
    """True if the cache has this content intact. A damaged one is removed, so that it is sent again."""
    with suppress(FileNotFoundError):
        if trees.digest(cache.place(digest)) == digest:
            return True
        os.unlink(cache.place(digest))
    return False


def _aside(sync: _Sync, path: str) -> str:
    sync.make(os.path.dirname(sync.at(sync.aside, path)))
    return sync.at(sync.aside, path)


def _write_all(sync: _Sync, packed: Mapping[str, packs.InPack], report: Callable[[int], None]) -> bool:
    """Writes the files that the node has the contents of. False if another run's copy of some data has changed."""
    found = sync.found
    if not found.write and not found.hard_linked:
        return True
    is_whole = True
    with Writer(sync.root, give_up, follow=True) as writer:
        for entry in found.hard_linked:
            writer.copy(entry, sync.at(entry.path), digest="")
        for number, item in enumerate(found.write, 1):
            if number % _REPORT_EVERY == 0:
                report(number)
            try:
                _write(sync, writer, item, packed.get(item.digest) if item.stored else None)
            except (Damaged, FileNotFoundError, PermissionError):
                if not _is_data(item):
                    raise
                sync.cache.forget_large(item.digest)
                is_whole = False
    return is_whole


def _write(sync: _Sync, writer: Writer, item: Item, in_pack: packs.InPack | None) -> None:
    entry = item.entry
    there = None if entry.path.rpartition("/")[0] in sync.found.absent else sync.describe(entry.path)
    if entry.kind != FILE:
        writer.make(entry)
        return
    if there and there.mtime_ns // _SECOND == entry.mtime_ns // _SECOND:  # or Python would trust its old bytecode
        entry = entry._replace(mtime_ns=entry.mtime_ns + _SECOND)
    if in_pack:
        writer.put(entry, in_pack.read(sync.cache.contents), item.digest)
        return
    source = sync.cache.place(item.digest) if item.stored else sync.cache.find_large(item.digest)
    if not source:
        raise Damaged(f"the node's copy of {entry.path} changed meanwhile")
    writer.copy(entry, source, item.digest)


def settle(call: Call, request: SettleWorkdir) -> None:
    """Record what orch has put in the workdir. The files are right whether or not that can be written."""
    sync = _current
    found = sync.found
    sync.settled = True
    origins = found.snapshot.origins
    news = {}
    for item in found.items:
        if there := sync.describe(item.entry.path):
            if found.asked.own and there.kind == FILE and not item.stored:
                with suppress(OSError):
                    sync.cache.note_large(item.digest, sync.at(there.path))
            if there.kind == item.entry.kind:
                news[there.path] = Put(there, item.digest, origins[item.origin], sync.code.project)
    with suppress(OSError):
        _save_books(sync, news)
    aside.hide_from_git(sync.root)
    if found.asked.attempt:
        history.add(sync.root, sync.run)
    history.remove(sync.root, [history.HALF_WRITTEN])
    live_runs.settle(sync.mark)
    with suppress(OSError):
        if found.asked.own:  # it may lie inside the project
            os.makedirs(sync.at(trees.NOT_CODE))


def _save_books(sync: _Sync, news: dict[str, Put]) -> None:
    """Bring the ledger and its summary up to date. The findings lose their long lists, which frees much memory."""
    found = sync.found
    checked_ns = live_runs.time_at(sync.mark)
    if found.dropped or found.has_rechecked or not news.items() <= found.ledger.items():
        for path in found.dropped:
            found.ledger.pop(path, None)
        found.ledger.update(news)
        sync.cache.save_ledger(sync.root, found.ledger, checked_ns)
    was_all_compared = not found.needs.login_files and not found.asked.untouched
    short = summary.of(found.snapshot, sync.code, found.ledger, checked_ns) if was_all_compared else None
    for long_list in (found.ledger, found.snapshot.items, found.items, found.write):
        long_list.clear()
    if short:
        sync.cache.save_summary(sync.root, short)


def leave(call: Call, request: LeaveWorkdir) -> None:
    """Give the workdir up, and undo what an unfinished sync has left in it."""
    sync = _current
    claims.hold("workdir", None)
    with suppress(OSError):
        os.unlink(sync.mark)
    if not sync.has_armed():
        sync.cache.unpin(sync.run)
    was_surveyed = hasattr(sync, "found")
    if was_surveyed and not sync.settled:
        _undo_unfinished(sync)
    for folder in reversed(sync.made):
        if not (sync.settled and folder == sync.root):
            with suppress(OSError):
                os.rmdir(folder)


def _undo_unfinished(sync: _Sync) -> None:
    for path in sync.found.edited:
        with suppress(OSError):  # it was not replaced after all
            if os.path.samestat(os.lstat(sync.at(path)), os.lstat(sync.at(sync.aside, path))):
                os.unlink(sync.at(sync.aside, path))
    if sync.found.asked.own and sync.root in sync.made:
        shutil.rmtree(sync.root, ignore_errors=True)  # this sync made the folder, and nothing has run in it


def find(call: Call, request: FindContents) -> dict[str, str]:
    cache = Cache(call.state_dir)
    root = trees.absolute(request.workdir)
    places = {}
    puts = cache.ledger(root)
    for digest, path in request.wanted:
        with suppress(OSError):
            if os.path.isfile(cache.place(digest)):
                places[digest] = cache.place(digest)
            elif path and (there := trees.describe(os.path.join(root, path), path)) and there.kind == FILE:
                if _digest_of(os.path.join(root, path), there, puts.get(path)) == digest:
                    places[digest] = os.path.join(root, path)
    return places
