"""`job.sync`: which of the user's files it sends."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.events import Reporter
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
    """What `job.sync` names. Private files are among them until `storing.py` has read them."""

    origins: list[Origin]
    login_keys: held_back.LoginKeys
    found: dict[str, Found] = field(default_factory=dict)  # by path on the node, parents first
    private_files: dict[str, PrivateFile] = field(default_factory=dict)  # by path
    looks_outside: bool = False  # a link stands for a file that the walk has not seen

    def holds_back(self, found: Found, content: bytes) -> bool:
        """Note a private file. True unless the user has named it; a key that orch logs in with is held back even so."""
        if self.login_keys.are_in(content):
            why = LOGIN_KEY
        elif any(os.path.realpath(found.place) == origin.place for origin in self.origins):
            why = ""
        else:
            why = PRIVATE
        self.private_files[found.entry.path] = PrivateFile(found.place, found.entry.path, why)
        return bool(why)


def survey(walked: Walk, nodes: Sequence[Node], screened: Screened) -> Tree:
    """List what `job.sync` names for these nodes. Where two paths give the same file, the later one wins.

    `screened` knows the files that an earlier snapshot found not to be private. Those that are unchanged are not read.
    The walk's batches are used up, which frees much memory.
    """
    tree = Tree(walked.origins, held_back.LoginKeys(nodes))
    try:
        for batch in walked.batches:
            _admit_batch(tree, batch, screened)
            batch.statuses.clear()
        found_links = [found for found in tree.found.values() if found.entry.kind == trees.LINK]
        if found_links:
            _make_links_portable(tree, found_links)
            _hold_back_what_links_make_private(tree, [found.place for found in found_links])
    except OSError as error:
        raise walk.unreadable(error) from None
    return tree


def _admit_batch(tree: Tree, batch: Batch, screened: Screened) -> None:
    for name, fields in batch.statuses.items():
        status = trees.Status(*fields)
        place = batch.place_start + name
        try:
            entry = trees.entry_of(status, place, batch.path_start + name)
        except FileNotFoundError:
            continue
        if entry:
            key = key_of(place, status) if entry.kind == trees.FILE else ""
            _admit(tree.found, Found(place, entry, batch.origin, key, screened.recall(key)))


def _make_links_portable(tree: Tree, found_links: list[Found]) -> None:
    """Rewrites or follows the links that would dangle on a node. No link brings in a file that git ignores."""
    from orchestrator.transfer.gitignore import Ignored, repository_of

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


def _hold_back_what_links_make_private(tree: Tree, link_places: list[str]) -> None:
    """Take out the files that are private under a link's name, and those that a link brings in and that are private."""
    private_links = [place for place in link_places if private.is_private(place)]
    places = {*private_links, *map(os.path.realpath, private_links)}
    for found in [found for found in tree.found.values() if found.place in places]:
        if found.entry.kind == trees.FILE and tree.holds_back(found, private.read_if_small(found.place)):
            del tree.found[found.entry.path]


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
    place = new.place
    entry = new.entry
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
