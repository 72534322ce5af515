"""`orch copy`: a file or folder, from this machine or from a node, to many nodes. Paths mean what they do in rsync."""

import os
import posixpath
from dataclasses import dataclass, replace

from orchestrator.errors import InputError
from orchestrator.events import Reporter
from orchestrator.node.files import aside, trees
from orchestrator.node.files.copy import to_copy
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.files import Entry, IsFolder, ListFiles, ListToCopy, ToCopy
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import Session
from orchestrator.transfer import dangling, held_back
from orchestrator.transfer.delivery import Written, deliver
from orchestrator.transfer.receipts import Originals
from orchestrator.transfer.relay import Addresses, Source


@dataclass(frozen=True)
class Copied:
    """What the copy did on one node."""

    written: Written
    replaced: tuple[str, ...]  # the node had other contents at these paths
    aside: str  # the folder that now has those contents


def source_of(path: str, node: Session | None, reporter: Reporter) -> Source:
    """List what is to be copied, from a node or else from this machine. On a node the path starts at the home."""
    try:
        listing = _list_on_node(node, path) if node else _list_here(path)
    except Refusal as refusal:
        raise InputError(str(refusal), refusal.fix) from None
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    held_back.tell(reporter, listing.held_back, remedy="To send one, copy it by its own name.")
    entries = [entry for _, entry in listing.files]
    return Source(entries, places=[place for place, _ in listing.files], node=node)


def _list_on_node(node: Session, path: str) -> ToCopy:
    listing = node.ask(ListToCopy(path, contents=_means_inside(path)))
    if listing is None:
        raise InputError(f"{node.name} has no {path}", "A path on a node starts at its home.")
    _check_tree([entry for _, entry in listing.files])
    return listing


def _list_here(path: str) -> ToCopy:
    listing = to_copy(os.getcwd(), path, contents=_means_inside(path))
    if listing is None:
        raise InputError(f"{path} does not exist", "For a node's, write NODE:PATH.")
    _check_tree([entry for _, entry in listing.files])
    for place, entry in listing.files:
        if entry.kind == trees.FILE and not os.access(place, os.R_OK):
            raise InputError(f"{place} cannot be read", "Change its mode.")
    return listing


def copy(
    fleet: Fleet, path: str, source: Source, destination: str, addresses: Addresses, reporter: Reporter
) -> Outcomes[Copied]:
    """Copy the source to `destination` on every node. What it replaces there is kept aside."""
    if not _means_inside(path) and _is_renamed(fleet, source, destination):
        destination, name = posixpath.split(destination)
        source = replace(source, entries=[source.entries[0]._replace(path=name)])
    folders = dict.fromkeys(fleet.sessions, (destination,))
    aside_folder = aside.new_folder(os.urandom(4).hex())
    with reporter.phase("Copying"):
        listed = zip(source.entries, source.places, strict=True)
        originals = Originals(source.node, {entry.path: place for entry, place in listed if entry.kind == trees.FILE})
        written = deliver(fleet, source, folders, addresses, reporter, aside=aside_folder, originals=originals)

    def account(session: Session) -> Copied:
        result = written.results[session.name]
        kept = session.ask(ListFiles(destination, aside_folder, contents=True)) if result.paths else None
        replaced = sorted(entry.path for _, entry in kept or () if entry.kind != trees.FOLDER)
        return Copied(result, tuple(replaced), posixpath.join(destination, aside_folder))

    reached = fleet.only(written.results)
    fix = "Copy each target too. A link that you name as the source is followed."
    dangling.warn(reached, source.entries, lambda session: (destination,), reporter, fix=fix)
    outcomes = reached.each(account)
    return Outcomes(outcomes.results, written.errors | outcomes.errors)


def _means_inside(path: str) -> bool:
    """True for a path that stands for a folder's contents, as `data/` does."""
    return os.path.basename(path) in ("", ".", "..", "~")


def _is_renamed(fleet: Fleet, source: Source, destination: str) -> bool:
    """True if a single file takes the destination's name: that ends in no slash, and is a folder on no node."""
    if [entry.kind for entry in source.entries] != [trees.FILE] or _means_inside(destination):
        return False
    is_folder = fleet.each(lambda session: session.ask(IsFolder(destination)))
    return not any(is_folder.results.values())


def _check_tree(entries: list[Entry]) -> None:
    """Refuse a listing with an entry outside its own folders, which could be written through one of its links."""
    folders = {""}
    for entry in entries:
        if "/".join(trees.split(entry.path)[:-1]) not in folders:
            raise Refusal(f"the path {entry.path!r} would lead out of its folder")
        if entry.kind == trees.FOLDER:
            folders.add(entry.path)
    if len({entry.path for entry in entries}) < len(entries):
        raise Refusal("the listing names a file twice")
