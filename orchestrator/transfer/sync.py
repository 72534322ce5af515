"""`job.sync`: which of the user's files it sends."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.events import QUIET, Reporter
from orchestrator.hosts import fold_machines
from orchestrator.inventory.model import Job, Node
from orchestrator.node import private
from orchestrator.node.files import links, trees
from orchestrator.node.protocol.files import Entry
from orchestrator.text import count, size
from orchestrator.transfer import held_back, walk
from orchestrator.transfer.delivery import Written
from orchestrator.transfer.screened import Screened, key_of
from orchestrator.transfer.walk import Batch, Origin, Walk

PRIVATE = "it is private"
LOGIN_KEY = "it holds the key that orch logs in with"
_REPORT_EVERY = 1000  # files


class Found(NamedTuple):
    """A file, link or folder that is to be sent, with the number of the origin that it came from."""

    place: str
    entry: Entry
    origin: int
    key: str = ""  # of a file; see `screened.key_of`
    digest: str = ""  # where the file is known to be unchanged, and not private


class PrivateFile(NamedTuple):
    place: str
    path: str
    why: str  # it is held back; empty for one that is sent, as the user has named it


@dataclass
class Tree:
    """What `job.sync` sends."""

    origins: list[Origin]
    found: dict[str, Found] = field(default_factory=dict)  # by path on the node, parents first
    private_files: list[PrivateFile] = field(default_factory=list)
    looks_outside: bool = False  # a link stands for a file that the walk has not seen


def survey(walked: Walk, nodes: Sequence[Node], reporter: Reporter = QUIET, screened: Screened | None = None) -> Tree:
    """Lists what `job.sync` sends to these nodes. Where two paths give the same file, the later one wins.

    `screened` knows the files that an earlier snapshot found not to be private. Those that are unchanged are not read.
    The walk's batches are used up, which frees much memory.
    """
    tree = Tree(walked.origins)
    try:
        for batch in walked.batches:
            _admit_batch(tree, batch, screened)
            batch.statuses.clear()
        _make_links_portable(tree)
    except OSError as error:
        raise walk.unreadable(error) from None
    _hold_back(tree, held_back.LoginKeys(nodes), reporter)
    return tree


def _admit_batch(tree: Tree, batch: Batch, screened: Screened | None) -> None:
    for name, fields in batch.statuses.items():
        status = trees.Status(*fields)
        place = batch.place_start + name
        try:
            entry = trees.entry_of(status, place, batch.path_start + name)
        except FileNotFoundError:
            continue
        if entry:
            key = key_of(place, status) if entry.kind == trees.FILE else ""
            digest = screened.recall(key) if screened else ""
            _admit(tree.found, Found(place, entry, batch.origin, key, digest))


def _make_links_portable(tree: Tree) -> None:
    """Rewrites or follows the links that would dangle on a node. No link brings in a file that git ignores."""
    from orchestrator.transfer.gitignore import Ignored, repository_of

    found_links = [found for found in tree.found.values() if found.entry.kind == trees.LINK]
    if not found_links:
        return
    ignored_below = cache(Ignored)

    def is_ignored(target: str, origin: Origin) -> bool:
        root = repository_of(os.path.dirname(target))
        return bool(root and ignored_below(root).hides(target) and not ignored_below(origin.place).top_is_ignored)

    sent = {origin.place: origin.name for origin in tree.origins if origin.name or os.path.isdir(origin.place)}
    sent |= {found.place: path for path, found in tree.found.items() if found.entry.kind != trees.LINK}
    for found in found_links:
        origin = tree.origins[found.origin]
        entry = links.portable(found.place, found.entry, sent, has_top_name=bool(origin.name))
        if entry.kind != trees.LINK:
            tree.looks_outside = True
        if entry.kind == trees.LINK or not is_ignored(os.path.realpath(found.place), origin):
            _admit(tree.found, found._replace(entry=entry))


def _hold_back(tree: Tree, login_keys: held_back.LoginKeys, reporter: Reporter) -> None:
    """Takes out the private files that the user has not named, and the login's keys in any case."""
    named = {origin.place for origin in tree.origins}
    behind_private_links = {
        os.path.realpath(found.place)
        for found in tree.found.values()
        if found.entry.kind == trees.LINK and private.is_private(found.place)
    }
    suspects = [found for found in tree.found.values() if not found.digest or found.place in behind_private_links]
    for number, found in enumerate(suspects, 1):
        if number % _REPORT_EVERY == 0:
            reporter.progress(f"looking for private files, {number:,} of {len(suspects):,}")
        path = found.entry.path
        if found.entry.kind != trees.FILE:
            continue
        if found.place not in behind_private_links and not private.is_private(found.place):
            continue
        if login_keys.are_in(private.read_if_small(found.place)):
            why = LOGIN_KEY
        elif os.path.realpath(found.place) in named:
            why = ""
        else:
            why = PRIVATE
        tree.private_files.append(PrivateFile(found.place, path, why))
        if why:
            del tree.found[path]


def tell_held_back(left_out: dict[str, str], reporter: Reporter) -> None:
    held_back.tell(
        reporter,
        secrets=[path for path, why in left_out.items() if why == PRIVATE],
        login_keys=[path for path, why in left_out.items() if why == LOGIN_KEY],
        remedy="To send one, name it in `sync`.",
    )


def brings(job: Job, path: str) -> bool:
    """True if this path of the workdir would come from this machine."""
    from orchestrator.transfer.gitignore import Ignored

    for origin in walk.origins_of(job):
        place = origin.place_of(path)
        if os.path.exists(place) and os.path.commonpath([origin.place, place]) == origin.place:
            if place == origin.place or not (Ignored(origin.place).hides(place) or private.is_private(place)):
                return True
    return False


def _admit(found: dict[str, Found], new: Found) -> None:
    """Add an entry to those found. Raises InputError if it is unreadable, clashes, or is one too many."""
    place, entry = new.place, new.entry
    if entry.kind == trees.FILE and not new.digest and not os.access(place, os.R_OK):
        raise InputError(f"job.sync: {place} cannot be read", "Change its mode, or list it in .gitignore.")
    if earlier := found.get(entry.path):
        replaces_folder = earlier.entry.kind == trees.FOLDER and entry.kind != trees.FOLDER
        is_folder_over_file = earlier.entry.kind == trees.FILE and entry.kind == trees.FOLDER
        if replaces_folder or is_folder_over_file:
            raise InputError(f"job.sync: {earlier.place} and {place} would both become {entry.path}", "Leave one out.")
    found[entry.path] = new
    if len(found) > trees.MAX_ENTRIES:
        raise walk.too_many(os.path.dirname(place))


def report(written: dict[str, Written], reporter: Reporter) -> None:
    """Tell the user what a sync has written."""
    for path in sorted({path for result in written.values() for path in result.kept}):
        names = fold_machines([name for name, result in written.items() if path in result.kept])
        reporter.warn(f"{path} is a link here and a folder on {names}; the folder is kept")
    changed = {name: result for name, result in written.items() if result.paths}
    if changed:
        number = count(len({path for result in changed.values() for path in result.paths}), "file")
        nbytes = sum(result.nbytes for result in changed.values())
        nodes = fold_machines(list(changed))
        reporter.note(f"Synced {number} to {nodes} ({size(nbytes)})" if nbytes else f"Code is up to date on {nodes}")
