"""`job.sync`: which of the user's files it names, and a plain copy of them that keeps no record."""

import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from orchestrator import files
from orchestrator.errors import InputError
from orchestrator.events import QUIET, Reporter
from orchestrator.hosts import fold
from orchestrator.inventory.model import Job
from orchestrator.inventory.workdir import NO_RUN
from orchestrator.node.files import trees
from orchestrator.node.protocol.files import Entry
from orchestrator.remote.fleet import Fleet
from orchestrator.text import count, size
from orchestrator.transfer.delivery import Written, deliver
from orchestrator.transfer.distribution import Addresses, Source


class Origin(NamedTuple):
    """One path of `sync`."""

    place: str
    name: str  # what it arrives as; empty where it means what is inside

    def place_of(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.place, os.path.relpath(path, self.name or ".")))


class Found(NamedTuple):
    place: str
    entry: Entry
    origin: int


@dataclass
class Tree:
    origins: list[Origin]
    found: dict[str, Found] = field(default_factory=dict)  # by path on the node, parents first
    left_out: dict[str, str] = field(default_factory=dict)  # such a path -> why


def check(job: Job) -> None:
    """Raises InputError for a path that is not there. Needs no connection."""
    for path in job.sync:
        if not os.path.exists(_place(job, path)):
            fix = f"Paths in `sync` start at {job.base_dir}."
            raise InputError(f"job.sync: {os.path.normpath(_place(job, path))} does not exist", fix)


def sync(fleet: Fleet, job: Job, reporter: Reporter = QUIET, addresses: Addresses = dict) -> dict[str, Written]:
    """Raises InputError before any node is touched, or NotReady with each node's cause."""
    if not job.sync and not any(NO_RUN in (node.workdir or "") for node in fleet.nodes):
        return {}
    with reporter.phase("Syncing"):
        folders = {session.name: (session.node.workdir,) for session in fleet}
        written = deliver(fleet, scan(job, reporter), folders, addresses, reporter).require("cannot be synced")
    report(written, reporter)
    return written


def survey(job: Job, reporter: Reporter = QUIET) -> Tree:
    """What `job.sync` names. Where two paths give the same file, the later one wins."""
    check(job)
    tree = Tree([_origin(job, path) for path in job.sync])
    try:
        for number, path in enumerate(job.sync):
            for place, entry in _scan_one(tree, number, path, reporter):
                _admit(tree.found, Found(place, entry, number))
    except OSError as error:
        raise InputError(f"job.sync: {error.filename}: {error.strerror}", "List it in .gitignore.") from None
    return tree


def scan(job: Job, reporter: Reporter = QUIET) -> Source:
    found = survey(job, reporter).found.values()
    one_at_a_time, remembered = threading.Lock(), cache(trees.digest)

    def digest(place: str) -> str:
        with one_at_a_time:
            try:
                return remembered(place)
            except OSError:  # it has gone since the scan, which sending it will report
                return ""

    return Source([each.entry for each in found], [each.place for each in found], digest=digest)


def brings(job: Job, path: str) -> bool:
    """Whether this path of the workdir would come from here."""
    from orchestrator.transfer.gitignore import Ignored

    for origin in (_origin(job, each) for each in job.sync):
        place = origin.place_of(path)
        if os.path.exists(place) and os.path.commonpath([origin.place, place]) == origin.place:
            above = [str(each) for each in Path(place).parents if len(str(each)) > len(origin.place)]
            ignored = Ignored(origin.place) if place != origin.place else None
            if not (ignored and any(ignored(each, os.path.isdir(each)) for each in (*reversed(above), place))):
                return True
    return False


def _place(job: Job, path: str) -> str:
    return os.path.join(job.base_dir, os.path.expanduser(path))


def _origin(job: Job, path: str) -> Origin:
    name = os.path.basename(_place(job, path))
    inside = name in (".", "..")  # as in rsync, these and a last slash mean what is inside
    return Origin(os.path.realpath(_place(job, path)), "" if inside else name)


def _scan_one(tree: Tree, number: int, path: str, reporter: Reporter) -> Iterator[tuple[str, Entry]]:
    from orchestrator.transfer.gitignore import Ignored

    place, name = tree.origins[number]
    top = trees.describe(place, name)
    if not top:
        raise InputError(f"job.sync: {place} is neither a file nor a folder")
    if name:
        yield place, top
    if top.kind != trees.FOLDER:
        return
    ignored, empty, records = Ignored(place), True, os.path.realpath(files.home())

    def wanted(place: str, entry: Entry) -> bool:
        is_folder = entry.kind == trees.FOLDER
        if ignored(place, is_folder):
            tree.left_out[entry.path] = "git ignores it"
        elif is_folder and (place == records or os.path.isdir(os.path.join(place, trees.NOT_CODE))):
            tree.left_out[entry.path] = "orch itself wrote it here"
        else:
            return True
        return False

    for item in trees.walk(place, name, wanted):
        empty = False
        yield item
    if empty and os.listdir(place):
        reporter.warn(f"job.sync: .gitignore leaves out everything in {path}", "Name the files that you want.")


def _admit(found: dict[str, Found], new: Found) -> None:
    place, entry, _ = new
    if entry.kind == trees.FILE and not os.access(place, os.R_OK):
        raise InputError(f"job.sync: {place} cannot be read", "Change its mode, or list it in .gitignore.")
    earlier_place, earlier, _ = found.get(entry.path, new)
    if earlier.kind == trees.FOLDER != entry.kind or earlier.kind == trees.FILE and entry.kind == trees.FOLDER:
        raise InputError(f"job.sync: {earlier_place} and {place} would both become {entry.path}", "Leave one out.")
    found[entry.path] = new
    if len(found) > trees.MAX_ENTRIES:
        fix = "List data and environments in .gitignore, or name smaller folders."
        raise InputError(f"job.sync: more than {trees.MAX_ENTRIES} files, at {os.path.dirname(place)}", fix)


def report(written: dict[str, Written], reporter: Reporter) -> None:
    for path in sorted({path for result in written.values() for path in result.kept}):
        names = fold([name for name, result in written.items() if path in result.kept])
        reporter.warn(f"{path} is a link here and a folder on {names}; the folder is kept")
    changed = {name: result for name, result in written.items() if result.paths}
    if changed:
        number = count(len({path for result in changed.values() for path in result.paths}), "file")
        nbytes = sum(result.nbytes for result in changed.values())
        reporter.note(f"Synced {number} to {fold(list(changed))} ({size(nbytes) if nbytes else 'from the cache'})")
