"""Takes a snapshot of what `sync` names, and reads one back: from the store here, or from the nodes."""

import hashlib
import os
import socket
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from orchestrator.errors import NodeError, OrchError
from orchestrator.events import QUIET, Reporter
from orchestrator.inventory.model import Job, Node
from orchestrator.node import private
from orchestrator.node.files import batches, long_json, packs, trees
from orchestrator.node.files.outlines import Outline
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.runs import Code
from orchestrator.node.protocol.snapshots import FindContents, Item, Snapshot
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.transfer import contents, git, held_back, sync, walk
from orchestrator.transfer.direct import read_from
from orchestrator.transfer.screened import Screened
from orchestrator.transfer.storing import Storing
from orchestrator.transfer.sync import Found
from orchestrator.transfer.unchanged import LastSnapshot, Stored
from orchestrator.transfer.walk import Origin, Walk

LARGE = 16 << 20  # a file above this is data
MOST_STORED = 256 << 20  # and so are the largest of the others, where together they pass this
_MOST_LEFT_OUT = 2000
_MOST_PULLED = 2 * MOST_STORED
_MOST_AT_HAND = 100_000  # items; more would hold on to too much memory for the rest of the run
# The last snapshot, by its digest and listing. To read and check the listing again takes as long as to take it.
_at_hand: dict[tuple[str, str], Snapshot] = {}


@dataclass(frozen=True)
class Taken:
    """A snapshot, with what only the machine that took it knows."""

    code: Code
    origins: tuple[Origin, ...] = ()
    diff: str = ""  # the digest of git's diff
    left_out: dict[str, str] = field(default_factory=dict)
    told: bool = False  # nodes named it and have not yet shown its contents, so it opens nothing that is stored here
    settings: tuple[str, ...] = ()  # the inventory and the job's file, which may be among the synced files

    def place_of(self, item: Item) -> str | None:
        """Return where an item came from on this machine, or None if the snapshot was taken on another."""
        return self.origins[item.origin].place_of(item.entry.path) if self.origins else None


def take(job: Job, nodes: Sequence[Node], reporter: Reporter = QUIET, *, inventory: str = "") -> Taken:
    """Store the files that `job.sync` names, and their listing. Call it within `contents.in_use`.

    A change to the file `inventory` does not count as an edit of the code.
    """
    project = hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{job.base_dir}")).hexdigest()[:16]
    with reporter.phase("Taking a snapshot"):
        walked = walk.walk(job, reporter)
        stored = _store_unless_unchanged(walked, job, nodes, project, reporter)
        held = [file for file in stored.private_files if file.why]
        left_out = walked.left_out | {file.path: file.why for file in held}
        sync.tell_held_back(left_out, reporter)
        not_code = [file.place for file in held]
        if os.path.isfile(inventory):
            not_code.append(os.path.realpath(inventory))
        commit, dirty, diff = git.revision([origin.place for origin in walked.origins], not_code)

    shallowest_first = sorted(left_out.items(), key=lambda pair: pair[0].count("/"))
    return Taken(
        code=Code(stored.digest, stored.listing, commit, dirty, project),
        origins=tuple(walked.origins),
        diff=contents.put(diff) if diff else "",
        left_out=dict(shallowest_first[:_MOST_LEFT_OUT]),
    )


def _store_unless_unchanged(walked: Walk, job: Job, nodes: Sequence[Node], project: str, reporter: Reporter) -> Stored:
    """Return the project's last snapshot if it still holds and is whole, and else store a new one."""
    last = LastSnapshot(project, job.sync)
    fingerprint = walk.fingerprint(walked)
    stored = last.recall(fingerprint, nodes)
    if stored and _outline_if_whole(Code(stored.digest, stored.listing)):
        return stored

    known = Screened(project, job.sync)
    tree = sync.survey(walked, nodes, known)
    large = _large([found for found in tree.found.values() if found.entry.kind == trees.FILE])
    items, stored_packs = Storing(project, tree, known, reporter).store(large)
    private_files = list(tree.private_files.values())
    held = [file for file in private_files if file.why and file.path in tree.found]
    has_lost_files = len(items) + len(held) < len(tree.found)
    if tree.looks_outside or has_lost_files:
        fingerprint = ""
    tree.found.clear()  # this frees much memory

    snapshot = Snapshot(items, [origin.name for origin in tree.origins], is_screened=True, packs=stored_packs)
    stored = Stored(fingerprint, digest_of(snapshot), _put_listing(snapshot), private_files)
    _keep_at_hand(Code(stored.digest, stored.listing), snapshot)
    last.remember(stored)
    return stored


def _put_listing(snapshot: Snapshot) -> str:
    listing = contents.put_parts(long_json.snapshot_parts(snapshot))
    contents.outlines().put(listing, snapshot)
    return listing


def _keep_at_hand(code: Code, snapshot: Snapshot) -> None:
    _at_hand.clear()
    if len(snapshot.items) <= _MOST_AT_HAND:
        _at_hand[code.digest, code.listing] = snapshot


def screened(snapshot: Snapshot, nodes: Sequence[Node]) -> tuple[Snapshot, dict[str, str]]:
    """Takes out of an earlier release's snapshot what `take` holds back. Also returns those paths, each with why."""
    if snapshot.is_screened:
        return snapshot, {}
    login_keys = held_back.LoginKeys(nodes)
    left_out = {}
    for digest, path in [(item.digest, item.entry.path) for item in snapshot.items if item.stored]:
        content = private.read_if_small(contents.place(digest))
        if login_keys.are_in(content):
            left_out[path] = sync.LOGIN_KEY
        elif private.looks_private(path, content) and path not in snapshot.origins:
            left_out[path] = sync.PRIVATE
    items = [item for item in snapshot.items if item.entry.path not in left_out]
    return replace(snapshot, items=items, is_screened=True), left_out


def relisted(taken: Taken, snapshot: Snapshot, left_out: dict[str, str]) -> Taken:
    """Stores the listing of a snapshot that has lost some files. Call it within `contents.in_use`."""
    code = replace(taken.code, digest=digest_of(snapshot), listing=_put_listing(snapshot))
    return replace(taken, code=code, diff="", left_out=taken.left_out | left_out)


def _large(regular: list[Found]) -> set[str]:
    """Return the paths of the files that count as data, of which only the digest is kept."""
    large = set()
    total = 0
    for found in sorted(regular, key=lambda found: found.entry.size):
        total += found.entry.size
        if found.entry.size > LARGE or total > MOST_STORED:
            large.add(found.entry.path)
    return large


def code_identity(item: Item) -> tuple[str, str, bool]:
    """Return what makes two items of one path the same code: the kind, the content, and whether it is executable."""
    is_executable = bool(item.digest and item.entry.mode & stat.S_IXUSR)
    return item.entry.kind.value, item.digest or item.entry.link, is_executable


def digest_of(snapshot: Snapshot) -> str:
    """Return the digest that names this code. Files' times and the umask do not change it."""
    return long_json.list_digest(sorted((item.entry.path, *code_identity(item)) for item in snapshot.items))


def read(taken: Taken) -> Snapshot | None:
    """Return the snapshot, or None if the store here lacks a part of it."""
    snapshot = None if taken.told else listed(taken.code)
    return snapshot if snapshot and packs.stored(snapshot).keys() <= contents.digests() else None


def outline(taken: Taken) -> Outline | None:
    """Return the snapshot's outline, or None if the store here lacks a part of the snapshot."""
    return None if taken.told else _outline_if_whole(taken.code)


def _outline_if_whole(code: Code) -> Outline | None:
    found = outline_of(code)
    return found if found and contents.has(code.listing) and contents.digests().issuperset(found.contents) else None


def outline_of(code: Code) -> Outline | None:
    """Return the outline of a listing, which is read only if none has been kept. None if it is missing or not valid."""
    if not contents.DIGEST.fullmatch(code.listing):
        return None
    if kept := contents.outlines().get(code.listing):
        return kept
    snapshot = listed(code)
    return contents.outlines().put(code.listing, snapshot) if snapshot else None


def listed(code: Code) -> Snapshot | None:
    """Return the snapshot's listing, or None if it is missing or not valid. It may have come from a node."""
    if not contents.DIGEST.fullmatch(code.listing) or not contents.has(code.listing):
        return None
    if known := _at_hand.get((code.digest, code.listing)):
        return known
    with suppress(FileNotFoundError, ValueError, Refusal, RecursionError):
        snapshot = long_json.read_snapshot(contents.place(code.listing))
        if snapshot.format > Snapshot.format:
            raise OrchError(f"the snapshot {code.digest[:12]} was taken by a newer orch", "Upgrade orch to read it.")
        is_valid = all(_is_valid(item, snapshot) for item in snapshot.items) and _are_packs_valid(snapshot)
        if is_valid and digest_of(snapshot) == code.digest:
            _keep_at_hand(code, snapshot)
            return snapshot
    return None


def _is_valid(item: Item, snapshot: Snapshot) -> bool:
    """True if the item's origin and digest make sense. Raises Refusal if its path leads out of the workdir."""
    trees.split(item.entry.path)
    if not 0 <= item.origin < len(snapshot.origins):
        return False
    if item.entry.kind == trees.FILE:
        return bool(contents.DIGEST.fullmatch(item.digest))
    return not item.digest and not item.stored


def _are_packs_valid(snapshot: Snapshot) -> bool:
    """True if the packs are named by digests, and cover the last items without a gap."""
    stop = len(snapshot.items)
    for pack in reversed(snapshot.packs):
        if not contents.DIGEST.fullmatch(pack.digest) or not 0 <= pack.start <= pack.stop == stop:
            return False
        stop = pack.start
    return all(item.stored and item.entry.size >= 0 for item in snapshot.items[stop:])


def content_reader(snapshot: Snapshot) -> Callable[[str], bytes | None]:
    """Return a function that gives a stored file's content by its digest, or None if that is missing or damaged."""
    packed = packs.locate(snapshot)

    def content_of(digest: str) -> bytes | None:
        if digest not in packed:
            return contents.get(digest)
        with suppress(FileNotFoundError):
            data = packed[digest].read(str(contents.folder()))
            return data if hashlib.sha256(data).hexdigest() == digest else None
        return None

    return content_of


def pull(code: Code, fleet: Fleet, workdirs: Mapping[str, str | None]) -> Snapshot | None:
    """Stores here what the nodes have of it; None unless that is all. Call it within `contents.in_use`.

    Every content must come from a node, so that none can get a file of this machine by naming its digest.
    """

    def gather(wanted: dict[str, str | None]) -> bool:
        for session in fleet:
            if wanted:
                with suppress(NodeError, ValueError, zlib.error):
                    places = session.ask(FindContents(workdirs[session.name], list(wanted.items())))
                    for data in _receive(session, list(places.values())):
                        if hashlib.sha256(data).hexdigest() in wanted:
                            del wanted[contents.put(data)]
        return not wanted

    if not contents.DIGEST.fullmatch(code.listing) or not gather({code.listing: None}):
        return None
    snapshot = listed(code)
    return snapshot if snapshot and gather(packs.stored(snapshot)) else None


def _receive(session: Session, places: list[str]) -> Iterator[bytes]:
    """Yield the content of each of these files that the node can read. It stops at `_MOST_PULLED` bytes."""
    data = bytearray()
    total = 0
    with closing(read_from(session, places)) as arriving:
        for pieces, blob in arriving:
            batch = batches.unpack(blob)
            total += len(batch)
            if total > _MOST_PULLED:
                return
            offset = 0
            for _, length, is_last, _ in pieces:
                if length is None:  # the sender takes the file back
                    data.clear()
                    continue
                data += batch[offset : offset + length]
                offset += length
                if is_last:
                    yield bytes(data)
                    data.clear()
