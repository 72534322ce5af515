"""The records and requests of the disks that hold checkpoints. `node/checkpoints/__init__.py` explains the words.

`Manifest`, `LocalState` and what they hold are also stored, so their fields keep their names. `BeginAttempt`, a request
that comes with the launch, is in `copying.py`.
"""

from dataclasses import dataclass, field
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from . import Question
from .commands import Container
from .copying import AttemptStart, Pointer, Tenant, Training
from .series import Series
from .transfers import Wants


class FileInfo(NamedTuple):
    """The size, time and mode of a file, a link or an empty folder."""

    size: int
    mtime_ns: int
    mode: int  # with the bits that give its kind
    link: str = ""


Files = Dict[str, FileInfo]  # by path in the checkpoint; the path of a checkpoint that is one file is empty


# What is stored.


@dataclass(frozen=True)
class OurPointers:
    pointers: Dict[str, Pointer]  # those that orch has written on a disk, by path


@dataclass(frozen=True)
class Manifest:
    """Describes one save: who wrote it, and which files."""

    id: str
    name: str
    parts: Dict[int, Files]  # by the rank of the node that wrote them; the lowest, where nodes share a disk
    revision: int = 0  # it rises when the save grows, or the user changes a file
    run: str = ""  # this and the next four are empty for a save that orch did not see
    attempt: int = 0
    nodes: int = 0
    world_size: int = 0
    training: Training = field(default_factory=dict)
    epoch: int = 0  # see `AttemptStart`
    writers: Dict[int, str] = field(default_factory=dict)  # the nodes' names, by rank
    markers: int = 0  # how many disks said that it is finished
    pointers: Dict[str, Pointer] = field(default_factory=dict)  # by file name
    planned_steps: int = 0
    flaw: str = ""  # why it has turned out not to be complete after all
    is_elastic: bool = False  # see `CheckpointScan`


@dataclass(frozen=True)
class LocalState:
    """What one disk knows of its own files of a save."""

    name: str
    revision: int  # of the stored manifest
    rank: Optional[int] = None  # the files in the job's folder are those that this rank gets
    checked_revision: int = -1  # the last that those files were seen to match
    wrote: bool = False  # the job wrote them here
    was_safe: bool = False
    is_held: bool = False  # its copies stay, in case the loss turns NaN; see `chooser/before_nan.py`
    brought: Files = field(default_factory=dict)  # the files that orch has put into the job's folder


@dataclass(frozen=True)
class FollowUp:
    """A job that ran beside the checkpoints with `up --after`, unwatched. Whatever it may have saved is its training's.

    It is also the request to store that, which holds until the next attempt begins on the disk.
    """

    training: Training
    began_ns: int = 0  # on the disk's clock, which sets it


# What a disk has.


@dataclass(frozen=True)
class CheckpointScan:
    """The files under one checkpoint's name in the job's folder, and what their formats show."""

    files: Files
    truncated: Tuple[str, ...] = ()  # files whose format shows that they are cut short
    intact: Tuple[str, ...] = ()  # files whose format shows that they are not
    indexed_shards: Tuple[str, ...] = ()  # the shards that its index files name
    planned_steps: int = 0
    was_renamed: bool = False  # it got its name after its last file was written
    is_elastic: bool = False  # DeepSpeed wrote it with `elastic_checkpoint`, so every rank loads every shard


@dataclass(frozen=True)
class DiskScan:
    """Everything that one disk holds: the job's checkpoints, and the backup store."""

    names: List[str] = field(default_factory=list)  # all checkpoints in the job's folder, the oldest first
    found: Dict[str, CheckpointScan] = field(default_factory=dict)  # the newest of those, and those that have copies
    pointers: Dict[str, Pointer] = field(default_factory=dict)  # by path from the folder
    weights: List[str] = field(default_factory=list)  # a template's final model, beside the checkpoints
    manifests: List[Manifest] = field(default_factory=list)  # without those that the asker knows
    notes: Dict[str, LocalState] = field(default_factory=dict)  # by id, as are the copies
    copies: Dict[str, Dict[int, Files]] = field(default_factory=dict)
    tenant: Tenant = Tenant()
    start: Optional[AttemptStart] = None
    ended_ns: Optional[int] = None  # the job of `start` wrote nothing later; None where that is not known
    outcome: str = ""  # of that job: succeeded or failed
    is_busy: bool = False  # the tenant still runs
    is_writing: bool = False  # some process has a file of the checkpoint `Scan.writing` open for writing
    old_training: Training = field(default_factory=dict)  # as an earlier release recorded it
    follow_up: Optional[FollowUp] = None
    free_bytes: Optional[int] = field(default=None, compare=False)


# Requests to a disk. `checkpoints/disk/handlers.py` answers them.


@dataclass(frozen=True)
class Scan:
    """Asks for a `DiskScan`. It changes nothing."""

    newest: int  # how many checkpoints; 0 for all
    known: Dict[str, int] = field(default_factory=dict)  # revisions, by id
    writing: str = ""  # a checkpoint to check for files that are open for writing


@dataclass(frozen=True)
class Claim:
    """Asks which node answers for the disk: the first to claim it in this epoch."""

    epoch: int
    run: str
    node: str


@dataclass(frozen=True)
class StoreManifest:
    """Puts a manifest into the disk's backup store, unless a later revision is there."""

    epoch: int
    manifest: Manifest
    rank: Optional[int] = None  # the job wrote that rank's part here


@dataclass(frozen=True)
class LinkNewSave:
    """Hard-links one rank's files into the backup store, before their manifest is there. It waits for no flush."""

    epoch: int
    manifest: Manifest
    rank: int


@dataclass(frozen=True)
class DropNewLinks:
    """Undoes `LinkNewSave`, for a save that is not to be recorded after all."""

    epoch: int


@dataclass(frozen=True)
class Rotate:
    """Points the disk's pointers at a new save, and removes what `keep` asks for."""

    epoch: int
    run: str
    pointers: Dict[str, Pointer]
    remove_before: str = ""


@dataclass(frozen=True)
class Pin:
    """Makes sure that one rank's files are in the backup store, so that they stay when the job deletes them."""

    epoch: int
    id: str
    rank: int
    may_copy: bool  # where the disk has no hard links


@dataclass(frozen=True)
class MakeRoom:
    """Frees space for files that are about to be fetched.

    Files that a job needs may fill the disk; a backup may not.
    """

    epoch: int
    id: str
    nbytes: int
    is_needed: bool
    spared: str = ""  # another save that keeps its copies, though that may make four


@dataclass(frozen=True)
class MarkSafe:
    """Marks a save as safe. The copies of all saves but it and the one before may then go."""

    epoch: int
    id: str


@dataclass(frozen=True)
class Hold:
    """Keeps the copies of a save that is known to be sound, in place of those of the last such."""

    epoch: int
    id: str


@dataclass(frozen=True)
class Place:
    """Puts a save into the job's folder, out of the backup store, as one rank is to have it."""

    epoch: int
    id: str
    rank: int
    paths: List[str]  # those that are missing or wrong there
    aside: str  # the folder for what is in the way
    was_rank: Optional[int] = None  # whose files are there now
    placeholders: Tuple[str, ...] = ()  # those of `paths` that the rank never reads: each becomes a link to /dev/null


@dataclass(frozen=True)
class ReopenStore:
    """Makes a new backup store on a disk where the running job has deleted it, as with `rm -rf output`."""

    tenant: Tenant
    start: AttemptStart
    name: str  # of the checkpoint that the job has resumed from


@dataclass(frozen=True)
class EndAttempt:
    """Records that the job has ended on this node."""

    succeeded: bool


@dataclass(frozen=True)
class Release:
    """Removes a run's copies."""

    run: str
    keeps_held: bool = False


@dataclass(frozen=True)
class FileToFetch:
    """A file of a save, and the node that it is to come from."""

    rank: int  # whose file it is
    path: str
    info: FileInfo
    holder: str
    place: str  # from the holder's folder
    follows: str = ""  # a node that fetches the same file, and passes it on as it arrives


@dataclass(frozen=True)
class Fetch:
    """Brings files into the backup store. A copier or the controller does it, as a disk knows no other."""

    epoch: int
    id: str
    name: str
    files: List[FileToFetch]


@dataclass(frozen=True)
class AskDisk(Question[Any]):
    """Carries one of the requests above from the controller to a node's disk."""

    op = "checkpoints.helper_requests.ask_disk"
    series: Series
    kind: str
    body: Any


@dataclass(frozen=True)
class OnNode(Question[Optional[str]]):
    """Asks where a path that the job sees is on the node itself.

    The answer is empty where the login cannot reach the path, and None where it is deleted with the container.
    """

    op = "checkpoints.helper_requests.on_node"
    container: Optional[Container]
    workdir: Optional[str]
    path: str


# Among copiers.


@dataclass(frozen=True)
class AskCopier:
    """A request from one node's copier to another's. One of `kind`, `resume`, `read` and `leave` is set."""

    kind: str = ""  # of a request to its disk, which `body` has
    body: Any = None
    places: Dict[str, Tuple[str, int]] = field(default_factory=dict)  # with a `Fetch`: those of the holders
    resume: int = 0  # the attempt
    node: str = ""  # with `resume`: who asks
    read: Wants = field(default_factory=list)
    expected: Files = field(default_factory=dict)  # with `read`: the size and time that each file must have
    follow: int = 0  # with `read`: the epoch for which the peer may itself still be fetching the files
    leave: bool = False  # the run's last checkpoint needs it no more
