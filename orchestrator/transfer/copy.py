"""`orch copy`: a file or folder, from this machine or from a node, to many nodes. Paths mean what they do in rsync."""

import os
import posixpath
from dataclasses import replace

from orchestrator.errors import InputError
from orchestrator.events import Reporter
from orchestrator.node.files import fetch, trees
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.files import Entry, IsFolder, ListFiles
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import Session
from orchestrator.text import count
from orchestrator.transfer.delivery import Written, deliver
from orchestrator.transfer.distribution import Addresses, Source


def source_of(path: str, node: Session | None) -> Source:
    """On a node the path starts at the home."""
    contents = _means_inside(path)
    try:
        listed = node.ask(ListFiles(None, path, contents)) if node else fetch.found(os.getcwd(), path, contents)
        if listed is None:
            where = f"{node.name} has no {path}" if node else f"{path} does not exist"
            raise InputError(
                where, "A path on a node starts at its home." if node else "For a node's, write NODE:PATH."
            )
        _check_tree([entry for _, entry in listed])
    except Refusal as refusal:
        raise InputError(str(refusal), refusal.fix) from None
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    if not node and (closed := [at for at, entry in listed if entry.kind == trees.FILE and not os.access(at, os.R_OK)]):
        raise InputError(f"{closed[0]} cannot be read", "Change its mode.")
    return Source([entry for _, entry in listed], [place for place, _ in listed], node)


def copy(
    fleet: Fleet, path: str, source: Source, destination: str, addresses: Addresses, reporter: Reporter
) -> Outcomes[Written]:
    if outside := [
        entry.path for entry in source.entries if entry.kind == trees.LINK and not trees.stays_inside(entry)
    ]:
        words = f"{count(len(outside), 'link')}, such as {outside[0]}, will point outside the copy"
        reporter.warn(words, "Copy a folder that holds their targets too.")
    if not _means_inside(path) and _is_renamed(fleet, source, destination):
        destination, name = posixpath.split(destination)
        source = replace(source, entries=[source.entries[0]._replace(path=name)])
    with reporter.phase("Copying"):
        return deliver(fleet, source, dict.fromkeys(fleet.sessions, (destination,)), addresses, reporter)


def _means_inside(path: str) -> bool:
    return os.path.basename(path) in ("", ".", "..", "~")


def _is_renamed(fleet: Fleet, source: Source, destination: str) -> bool:
    """A single file takes the destination's name, unless that ends in a slash or is a folder on some node."""
    if [entry.kind for entry in source.entries] != [trees.FILE] or _means_inside(destination):
        return False
    is_folder = fleet.each(lambda session: session.ask(IsFolder(destination)))
    return not any(is_folder.results.values())


def _check_tree(entries: list[Entry]) -> None:
    """Each lies in a folder of the same listing, so none can be written through a link that it brought."""
    folders = {""}
    for entry in entries:
        if "/".join(trees.split(entry.path)[:-1]) not in folders:
            raise Refusal(f"the path {entry.path!r} would lead out of its folder")
        folders |= {entry.path} if entry.kind == trees.FOLDER else set()
    if len({entry.path for entry in entries}) < len(entries):
        raise Refusal("the listing names a file twice")
