"""The records and requests that concern a job's checkpoints. `node/checkpoints/__init__.py` explains the words.

`Manifest`, `LocalState`, `AttemptStart`, `Tenant` and what they hold are also stored, so their fields keep their names.
"""

from dataclasses import dataclass, field
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from . import Question
from .commands import Container, Environment
from .loss import Loss
from .runs import Checkpoint
from .transfers import Credentials, Wants

Training = Dict[str, str]  # what makes a training the same: parameters, variables, command and code, by name


class FileInfo(NamedTuple):
    """The size, time and mode of a file, a link or an empty folder."""

    size: int
    mtime_ns: int
    mode: int  # with the bits that give its kind
    link: str = ""


Files = Dict[str, FileInfo]  # by path in the checkpoint; the path of a checkpoint that is one file is empty


@dataclass(frozen=True)
class Series:
    """Describes a job's series of checkpoints on one node: where they are, and how a complete one is known."""

    folder: str  # on the node itself; empty where only the container has it
    seen_as: str  # by the job, which may be in a container
    pattern: str  # of a checkpoint's name, which is its path from the folder
    done: str = ""  # the file that the job writes last; `../NAME` for a pointer
    layout: str = ""  # that of a template's framework
    keep: int = 0  # how many of the run's checkpoints stay; 0 for all
    workdir: str = ""  # on the node itself, where that is known
    container: Optional[Container] = None
    inside: Optional[Environment] = None  # the way to a folder that only the container has


# What is stored.


@dataclass(frozen=True)
class Pointer:
    """A file or link beside the checkpoints that names the newest."""

    text: str
    is_link: bool = False
    mtime_ns: int = field(default=0, compare=False)
    is_ours: bool = field(default=False, compare=False)  # orch wrote it, so it proves nothing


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


class Rollback(NamedTuple):
    """Records that saves were given up on purpose: those from before `epoch` that are beyond the name `after`."""

    epoch: int
    after: str
    reason: str = ""  # to be told whenever a job resumes from `after`


@dataclass(frozen=True)
class AttemptStart:
    """The last attempt whose job wrote to a disk."""

    run: str = ""  # empty for an attempt of an earlier release
    attempt: int = 0
    epoch: int = 0  # orders all attempts of all runs in the folder
    nodes: int = 0
    world_size: int = 0
    training: Training = field(default_factory=dict)
    disks: Tuple[int, ...] = ()  # for each disk, the lowest rank on it
    rank: int = 0  # the one of those that is this disk's
    base: str = ""  # the id of the save that it resumed from
    began_ns: int = 0  # this and the next are on the disk's clock
    run_began_ns: int = 0
    leftovers: Dict[str, int] = field(default_factory=dict)  # unfinished saves, each with the time of its last file


@dataclass(frozen=True)
class Tenant:
    """The last attempt that used a disk, if only for copies. The disk refuses the copiers of earlier ones."""

    run: str = ""
    epoch: int = 0
    node: str = ""  # which answers for the disk; others may share it
    cuts: Tuple[Rollback, ...] = ()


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
class BeginAttempt:
    """Gets a disk ready for an attempt. Without `start`, the disk only holds copies for it."""

    tenant: Tenant
    start: Optional[AttemptStart] = None
    name: str = ""  # of the checkpoint that it resumes from
    abandoned: Tuple[str, ...] = ()  # the names to move aside
    rescued: Tuple[str, ...] = ()  # ids whose copies are moved aside too, as nothing else is left of them
    pointers: Dict[str, Optional[Pointer]] = field(default_factory=dict)  # None for one that must not be there
    aside: str = ""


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


# Between a supervisor and its copier, and among copiers.


@dataclass(frozen=True)
class Resumption:
    """How one node begins an attempt, once its checkpoint is in place."""

    begin: Optional[BeginAttempt] = None  # None where no backup store can be kept
    name: str = ""
    has_older: bool = False  # there is a checkpoint to go back to
    notes: Tuple[str, ...] = ()


@dataclass(frozen=True)
class Copying:
    """The settings of one node's copier."""

    series: Series
    credentials: Credentials
    start: AttemptStart  # of the launch's first attempt
    first: Resumption = Resumption()  # for that attempt
    had: str = ""  # for a node that is taken back after a reboot: a checkpoint that the run has had


@dataclass(frozen=True)
class CopierOrder:
    """An order from a supervisor to its copier."""

    attempt: int = 0
    members: Tuple[str, ...] = ()  # in rank order
    places: Dict[str, Tuple[str, int]] = field(default_factory=dict)  # where the pool's copiers listen
    resume: bool = False  # choose and fetch the attempt's checkpoint
    rejected: str = ""  # with `resume`: a checkpoint that the job could not load
    rollback: Optional[Loss] = None  # with `resume`: take a checkpoint from before this loss became NaN
    loss: Optional[Loss] = None  # alone: the latest of the running attempt
    begin: bool = False  # the job is about to start
    drained: Tuple[str, ...] = ()  # with `begin`: the nodes that get no copies
    finish: bool = False  # the run has ended: make its last checkpoint safe, and leave
    hand_over: bool = False  # the node is shutting down: stay until the others have its last checkpoint, and leave


@dataclass(frozen=True)
class CopierNews:
    """The state that a copier reports to its supervisor."""

    checkpoint: Optional[Checkpoint] = None  # the newest that is safe; only from rank 0
    trouble: str = ""  # why a copy has failed
    warning: str = ""  # why the job's saves do not count
    disk_warning: str = ""  # which disk will fill
    before_nan: str = ""  # while the loss is NaN: the name of the last checkpoint from before
    begun: int = 0  # the last attempt for which the disk is ready
    attempt: int = 0  # the last for which it was asked to resume; the other fields are about that
    name: str = ""
    variables: Dict[str, str] = field(default_factory=dict)  # that tell the job of it
    has_older: bool = False
    notes: Tuple[str, ...] = ()
    refusal: str = ""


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
