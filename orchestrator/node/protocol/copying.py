"""What a launch and a supervisor tell a node's copier of checkpoints, and what it answers.

`AttemptStart`, `Tenant` and `Pointer` are also stored, so their fields keep their names.
"""

from dataclasses import dataclass, field
from typing import Dict, NamedTuple, Optional, Tuple

from .credentials import Credentials
from .loss import Loss
from .runs import Checkpoint
from .series import Series

Training = Dict[str, str]  # what makes a training the same: parameters, variables, command and code, by name


@dataclass(frozen=True)
class Pointer:
    """A file or link beside the checkpoints that names the newest."""

    text: str
    is_link: bool = False
    mtime_ns: int = field(default=0, compare=False)
    is_ours: bool = field(default=False, compare=False)  # orch wrote it, so it proves nothing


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
