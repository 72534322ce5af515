"""Walks what `job.sync` names, without what git ignores. It takes one `lstat` for each file, and opens none."""

import marshal
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from orchestrator import files
from orchestrator.errors import InputError
from orchestrator.events import Reporter
from orchestrator.inventory.model import Job
from orchestrator.node.files import trees
from orchestrator.transfer import contents

if TYPE_CHECKING:
    from orchestrator.transfer.gitignore import Ignored

_IGNORED = "git ignores it"
_OURS = "orch itself wrote it here"
_version = attrgetter("st_mode", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


class Origin(NamedTuple):
    """A path that `job.sync` names."""

    place: str
    name: str  # what it arrives as; empty where it means what is inside

    def place_of(self, path: str) -> str:
        """Return where a path of the workdir would be on this machine, if it came from this origin."""
        return os.path.normpath(os.path.join(self.place, os.path.relpath(path, self.name or ".")))


class Batch(NamedTuple):
    """What was found in one folder. An origin with a name is a batch of its own, with one empty name in it."""

    origin: int
    place_start: str  # this and a name make a place
    path_start: str  # this and a name make a path
    statuses: dict[str, os.stat_result]  # by name


@dataclass
class Walk:
    """What a walk has found, and what it has left out."""

    origins: list[Origin]
    batches: list[Batch] = field(default_factory=list)  # parents first
    left_out: dict[str, str] = field(default_factory=dict)  # a path on the node -> why


def check(job: Job) -> None:
    """Raises InputError for a path that is not there. Needs no connection."""
    for path in job.sync:
        if not os.path.exists(_place(job, path)):
            fix = f"Paths in `sync` start at {job.base_dir}."
            raise InputError(f"job.sync: {os.path.normpath(_place(job, path))} does not exist", fix)


def origins_of(job: Job) -> list[Origin]:
    origins = []
    for path in job.sync:
        name = os.path.basename(_place(job, path))
        inside = name in (".", "..")  # as in rsync, these and a last slash mean what is inside
        origins.append(Origin(os.path.realpath(_place(job, path)), "" if inside else name))
    return origins


def _place(job: Job, path: str) -> str:
    return os.path.join(job.base_dir, os.path.expanduser(path))


def walk(job: Job, reporter: Reporter) -> Walk:
    """Find all that `job.sync` names and git does not ignore. Private files are still among them."""
    check(job)
    found = Walk(origins_of(job))
    try:
        for number, path in enumerate(job.sync):
            _walk_origin(found, number, path, reporter)
    except OSError as error:
        raise unreadable(error) from None
    if len(found.origins) > 1:  # one may bring what another has left out
        for batch in found.batches:
            for name in batch.statuses:
                found.left_out.pop(batch.path_start + name, None)
    return found


def unreadable(error: OSError) -> InputError:
    return InputError(f"job.sync: {error.filename}: {error.strerror}", "List it in .gitignore.")


def too_many(folder: str) -> InputError:
    fix = "List data and environments in .gitignore, or name smaller folders."
    return InputError(f"job.sync: more than {trees.MAX_ENTRIES} files, at {folder}", fix)


def _walk_origin(found: Walk, number: int, as_written: str, reporter: Reporter) -> None:
    place, name = found.origins[number]
    top = os.stat(place)
    if not stat.S_ISREG(top.st_mode) and not stat.S_ISDIR(top.st_mode):
        raise InputError(f"job.sync: {place} is neither a file nor a folder")
    if name:
        found.batches.append(Batch(number, place, name, {"": top}))
    if not stat.S_ISDIR(top.st_mode):
        return

    count = 0
    for batch in _batches_below(found, number):
        found.batches.append(batch)
        count += len(batch.statuses)
        if count > trees.MAX_ENTRIES:
            raise too_many(os.path.dirname(batch.place_start))
        reporter.progress(f"{count:,} files")
    if not count and os.listdir(place):
        reporter.warn(f"job.sync: .gitignore leaves out everything in {as_written}", "Name the files that you want.")


def _batches_below(found: Walk, number: int) -> Iterator[Batch]:
    """Yield what is wanted in each folder of an origin, and note what is left out."""
    from orchestrator.transfer.gitignore import Ignored

    origin = found.origins[number]
    ignored = Ignored(origin.place)
    records = os.path.realpath(files.home())
    folders = [(origin.place, origin.name)]
    while folders:
        place, path = folders.pop()
        batch = Batch(number, os.path.join(place, ""), os.path.join(path, ""), trees.look_in(place))
        unwanted = dict.fromkeys(_ignored_in(place, batch, ignored), _IGNORED)
        for name, status in batch.statuses.items():
            if stat.S_ISDIR(status.st_mode) and name not in unwanted:
                inner = batch.place_start + name
                if inner == records or trees.is_written_by_orch(inner):
                    unwanted[name] = _OURS
                else:
                    folders.append((inner, batch.path_start + name))
        for name, why in unwanted.items():
            del batch.statuses[name]
            found.left_out[batch.path_start + name] = why
        yield batch


def _ignored_in(folder: str, batch: Batch, ignored: "Ignored") -> list[str]:
    if ".git" not in batch.statuses and not ignored.may_ignore_in(folder):
        return []
    return [
        name
        for name, status in batch.statuses.items()
        if ignored(batch.place_start + name, stat.S_ISDIR(status.st_mode))
    ]


def fingerprint(found: Walk) -> str:
    """Return a digest that changes with any file that was found. It is empty if one was written just now."""
    total = sha256(ascii(found.origins).encode())
    for batch in found.batches:
        regular = [status for status in batch.statuses.values() if stat.S_ISREG(status.st_mode)]
        if regular and not contents.version_of(max(regular, key=attrgetter("st_ctime_ns"))):
            return ""
        others = [
            (name, status.st_mode, _target(batch.place_start + name) if stat.S_ISLNK(status.st_mode) else None)
            for name, status in batch.statuses.items()
            if not stat.S_ISREG(status.st_mode)
        ]
        facts = (batch.origin, batch.path_start, list(batch.statuses), list(map(_version, regular)), others)
        total.update(marshal.dumps(facts, trees.PLAIN_MARSHAL))
    return total.hexdigest()


def _target(link: str) -> tuple[str, str, bool] | None:
    """Return what decides how a link is sent: its text, where it leads, and whether a file is there."""
    try:
        return os.readlink(link), os.path.realpath(link), os.path.isfile(link)
    except OSError:
        return None
