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
from orchestrator.node.files import trees, versions

if TYPE_CHECKING:
    from orchestrator.transfer.gitignore import Ignored

_IGNORED = "git ignores it"
_OURS = "orch itself wrote it here"
_fields_of = attrgetter(*trees.Status._fields)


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
    statuses: dict[str, tuple[int, ...]]  # by name, the fields of a `trees.Status`: a plain tuple is quicker to make
    digest: str  # changes with anything in the batch; empty if that was written just now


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
        found.batches.append(_batch(number, place, name, {"": top}))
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
        place_start = os.path.join(place, "")
        path_start = os.path.join(path, "")
        statuses = trees.look_in(place)
        unwanted = dict.fromkeys(_ignored_in(place, statuses, ignored), _IGNORED)
        for name, status in statuses.items():
            if stat.S_ISDIR(status.st_mode) and name not in unwanted:
                if place_start + name == records or trees.is_written_by_orch(place_start + name):
                    unwanted[name] = _OURS
                else:
                    folders.append((place_start + name, path_start + name))
        for name, why in unwanted.items():
            del statuses[name]
            found.left_out[path_start + name] = why
        yield _batch(number, place_start, path_start, statuses)


def _ignored_in(folder: str, statuses: dict[str, os.stat_result], ignored: "Ignored") -> list[str]:
    if ".git" not in statuses and not ignored.may_ignore_in(folder):
        return []
    start = os.path.join(folder, "")
    return [name for name, status in statuses.items() if ignored(start + name, stat.S_ISDIR(status.st_mode))]


def _batch(origin: int, place_start: str, path_start: str, statuses: dict[str, os.stat_result]) -> Batch:
    fields = dict(zip(statuses, map(_fields_of, statuses.values()), strict=True))
    facts: dict[str, object] = dict(fields)
    newest_ns = 0
    for name, status in statuses.items():
        if stat.S_ISLNK(status.st_mode):
            facts[name] = _target(place_start + name)
        elif not stat.S_ISREG(status.st_mode):
            facts[name] = status.st_mode  # a folder's times change with what git ignores in it
        elif status.st_ctime_ns > newest_ns:
            newest_ns = status.st_ctime_ns
    digest = sha256(marshal.dumps((origin, path_start, facts), trees.PLAIN_MARSHAL)).hexdigest()
    return Batch(origin, place_start, path_start, fields, "" if versions.has_just_changed(newest_ns) else digest)


def fingerprint(found: Walk) -> str:
    """Return a digest that changes with any file that was found. It is empty if one was written just now."""
    digests = [batch.digest for batch in found.batches]
    return sha256(ascii((found.origins, digests)).encode()).hexdigest() if all(digests) else ""


def _target(link: str) -> tuple[str, str, bool] | None:
    """Return what decides how a link is sent: its text, where it leads, and whether a file is there."""
    try:
        return os.readlink(link), os.path.realpath(link), os.path.isfile(link)
    except OSError:
        return None
