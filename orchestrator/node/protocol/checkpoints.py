"""A job's checkpoints. `Start` and `Seal` are also stored, beside them."""

from dataclasses import field
from typing import Dict, List, NamedTuple, Optional, Tuple

from ..frozen import frozen
from . import Question
from .commands import Container, Environment
from .runs import Checkpoint
from .transfers import Credentials, Wants


class Stamp(NamedTuple):
    size: int
    mtime: int  # whole seconds, which every file system keeps
    mode: int


Files = Dict[str, Stamp]  # by path, from the folder that holds the checkpoints


@frozen
class Series:
    """Where one node has a job's checkpoints, and how a whole one is known."""

    folder: str  # on the node itself
    seen_as: str  # by the job, which may be in a container
    pattern: str
    done: str = ""
    layout: str = ""  # that of a template's framework
    world_size: int = 0
    container: Optional[Container] = None


@frozen
class Start:
    """What a disk knows of the last attempt that used it."""

    time: float  # names the attempt
    rank: int  # the one that answers for this disk; others may share it
    disks: Tuple[int, ...]  # all such ranks
    done: str = ""
    stale: Dict[str, Files] = field(default_factory=dict)  # what it found, and passed over


@frozen
class Seal:
    """What belongs to a checkpoint that was once seen whole."""

    name: str
    parts: Dict[int, Files]  # by the rank whose disk they were written to
    writers: int  # how many disks have a part, and how many have the `done` file; 0 for another run's
    markers: int
    is_final: bool = False  # it has been resumed from, so every disk has every part


@frozen
class Holding:
    """What one disk has, by the checkpoint's name."""

    own: Dict[str, Files] = field(default_factory=dict)
    start: Optional[Start] = None  # without `stale`
    seals: Dict[str, Seal] = field(default_factory=dict)
    copies: Dict[str, Dict[int, Files]] = field(default_factory=dict)
    safe: List[str] = field(default_factory=list)  # those that were wholly copied
    promised: Dict[str, List[str]] = field(default_factory=dict)  # the shards that index files name
    planned_steps: Dict[str, int] = field(default_factory=dict)


@frozen
class Errand:
    """One file that a node lacks, and where another has it."""

    path: str
    stamp: Stamp
    holder: int
    place: str  # from the holder's folder


@frozen
class Copying:
    """All that a node's copier needs."""

    series: Series  # without a `folder` where only the container has it
    credentials: Credentials
    start: Optional[Start] = None  # of the run's first attempt; None where no copies can be kept
    inside: Optional[Environment] = None  # where to look at checkpoints that only the container has


@frozen
class CopierOrder:
    """From a supervisor to its copier."""

    attempt: int = 0
    nodes: Tuple[str, ...] = ()  # the attempt's members, in rank order
    places: Tuple[Tuple[str, int], ...] = ()  # where their copiers listen
    resume: bool = False  # choose and fetch the attempt's checkpoint
    is_running: bool = False  # the job
    succeeded: bool = False  # the run


@frozen
class CopierNews:
    """From a copier to its supervisor."""

    checkpoint: Optional[Checkpoint] = None  # the last one that is safe
    trouble: str = ""
    attempt: int = 0  # the last for which it was asked to resume; the other fields are about that
    path: str = ""
    notes: Tuple[str, ...] = ()
    refusal: str = ""


@frozen
class AskCopier:
    """From one node's copier to another's. It asks for one thing."""

    look: int = 0  # at so many of the newest
    claim: float = 0.0  # the disk, for the attempt that begins at this time
    keep: Optional[Seal] = None
    settle: Optional[Seal] = None
    resume: int = 0  # the attempt
    rank: int = 0  # with `resume`: who asks
    read: Wants = field(default_factory=list)
    follow: int = 0  # with `read`: the attempt for which the peer may itself still be fetching the files


@frozen
class Resumption:
    """What one node is to fetch for the next attempt."""

    seal: Optional[Seal]
    errands: List[Errand]
    follows: Dict[str, int]  # by path, a rank that fetches the same file, and passes it on
    start: Optional[Start]  # None where no copies can be kept
    notes: List[str]


@frozen
class Look(Question[Holding]):
    op = "checkpoints.answers.look"
    series: Series
    inside: Optional[Environment] = None  # as in `Copying`


@frozen
class ClaimDisk(Question[bool]):
    """Makes the folder. The reply is whether this node is the first of those that share it."""

    op = "checkpoints.answers.claim"
    series: Series
    time: float


@frozen
class Begin(Question[None]):
    """An attempt is about to start from `seal`, or from nothing."""

    op = "checkpoints.answers.begin"
    series: Series
    start: Start
    seal: Optional[Seal]


@frozen
class OnNode(Question[Optional[str]]):
    """Where a path in the container is on the node; empty where the login cannot reach it, and None where it goes with
    the container."""

    op = "checkpoints.answers.on_node"
    container: Container
    workdir: Optional[str]
    path: str
