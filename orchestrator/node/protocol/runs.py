"""The life of a run. `Report`, `Manifest` and `Order` are also what format 1 stored and its supervisors speak."""

from dataclasses import field
from enum import Enum
from typing import Any, Dict, List, Optional, Tuple, Union

from ..frozen import frozen
from ..ranges import Ranges
from . import Question, Request
from .commands import Container, Environment, KeptResults, StackDump
from .overrides import Override
from .ranks import RankNews, Stall, Straggler
from .samples import Sample

SILENT_AFTER = 6.0
STALL_AFTER = 30.0
ARMING_A_NODE = 0.2  # the limits on arming grow by this, as one controller has to get round to every node
ATTEMPT, STEP = "918273645001", "918273645002"  # in the commands of `Again`, these stand for the numbers


class NodeState(str, Enum):
    ARMING = "arming"
    ARMED = "armed"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"  # its own command or `setup` ended badly
    STOPPED = "stopped"  # orch ended it
    UNKNOWN = "unknown"


FINAL = frozenset((NodeState.SUCCEEDED, NodeState.FAILED, NodeState.STOPPED))
UNSTARTED = frozenset((NodeState.ARMING, NodeState.ARMED))
ACTIVE = UNSTARTED | {NodeState.RUNNING, NodeState.STOPPING}


class Reason(str, Enum):
    FAILED = "failed"
    LOST = "lost"
    HANG = "hang"
    SIGNAL = "signal"
    EXPIRED = "expired"
    DOWN = "down"
    RESTART = "restart"
    TIME_LIMIT = "time-limit"


@frozen
class Cause:
    """Why an attempt is being stopped."""

    kind: Reason
    node: Optional[str] = None
    detail: str = field(default="", compare=False)  # for a notification: the exit code and the last error

    @property
    def on_purpose(self) -> bool:
        return self.kind in (Reason.DOWN, Reason.RESTART, Reason.TIME_LIMIT)


DOWN, RESTART = Cause(Reason.DOWN), Cause(Reason.RESTART)


@frozen
class Problem:
    message: str
    fix: str = ""


class Trouble(str, Enum):
    OUT_OF_MEMORY = "out-of-memory"
    GPU_HARDWARE = "gpu-hardware"
    GPU_FAULT = "gpu-fault"  # one that a program can cause
    LINK = "link"


@frozen
class KernelEvent:
    kind: Trouble
    line: str


class Sequel(str, Enum):
    """Whether the supervisors make the next attempt by themselves."""

    NONE = "none"
    POSSIBLE = "possible"
    BEGUN = "begun"


@frozen
class Checkpoint:
    path: str
    saved: float
    kept: str  # copied: on two disks; shared: on storage that all nodes see; alone: on the only node


@frozen
class Report:
    """One node's part in one attempt. Times are on the node's wall clock."""

    sparse_but = ("state",)  # as the first release wrote it
    state: NodeState = NodeState.UNKNOWN
    cause: Optional[Cause] = None
    problem: Optional[Problem] = None  # why it could not arm
    exit_code: Optional[int] = None
    started: Optional[float] = None
    stopped_at: Optional[float] = None
    ended: Optional[float] = None
    clock: Optional[float] = None  # the supervisor's own, as it reports; a controller's proof is dated by it
    leased: bool = False  # it stops by itself without proof that the others live
    paused: bool = False
    stood_still: float = 0.0  # seconds, shortly before it stopped
    silent: Tuple[str, ...] = ()
    silent_at_stop: Tuple[str, ...] = ()
    heard_at_stop: Dict[str, float] = field(default_factory=dict)  # how long before it had last heard each node
    finished_ranks: Tuple[int, ...] = ()
    survivors: Tuple[int, ...] = ()
    stall: Optional[Stall] = None  # only from rank 0, as is `straggler`
    sequel: Sequel = Sequel.NONE
    gave_up: str = ""  # why there is no sequel, though a restart was left
    # From the supervisor's driver:
    port: int = 0
    folder: str = ""
    supervisor: Optional[Tuple[int, Optional[int]]] = None  # pid and start time
    shell: Optional[Tuple[int, Optional[int]]] = None
    container: Optional[Tuple[str, str, Optional[str]]] = None  # engine, marker and name
    kept_results: Optional[KeptResults] = None
    entries: int = 0  # in the log, at the end
    gap: str = ""  # the notice of lost output that the log itself could not take
    dropped: bool = False
    trouble: str = ""  # an error of the supervisor's own
    torch: bool = False
    joined: bool = False
    overrides: Tuple[Override, ...] = ()
    ranks: Tuple[int, ...] = ()  # those whose output has streams of its own in the log, in the order of those
    straggler: Optional[Straggler] = None
    kernel: Tuple[KernelEvent, ...] = ()  # after a failure
    boot: str = ""  # the kernel's boot id
    copier_port: int = 0
    checkpoint: Optional[Checkpoint] = None  # the last one that is safe
    copier_trouble: str = ""
    # From the helper, where no supervisor answers:
    rebooted: bool = False
    frozen: bool = False
    lost: bool = False  # it is gone, and recorded no end
    absent: bool = False  # nor are there any files
    processes: Optional[int] = None
    # From the controller:
    unreachable: str = ""
    offset: Optional[float] = None  # of the node's clock

    @property
    def finished(self) -> bool:
        """Its command has exited with 0 by itself."""
        return self.state is NodeState.SUCCEEDED or (self.state is NodeState.RUNNING and self.exit_code == 0)

    @property
    def over(self) -> bool:
        """Nothing of the job runs there."""
        return self.state in FINAL or self.processes == 0


SUPERSEDED = Report(NodeState.STOPPED, DOWN, absent=True)  # the answer to a controller that a stop mark forbids


@frozen
class Rules:
    """Seconds; None is off."""

    peer_timeout: Optional[float]
    hang_timeout: Optional[float]
    stop_grace: Optional[float]
    proved: bool = True  # that the nodes reach each other
    leased: bool = False
    time_limit: Optional[float] = None  # what is left of it
    keeps_gpus: bool = False  # after a failure, for the attempt that is to follow
    collective_timeout: Optional[float] = None
    notifies: bool = False
    copies: bool = False  # checkpoints, so a node that has finished stays for the others
    restarts: int = 0  # that the supervisors may still make by themselves
    pauses: int = 0  # before restarts so far; each is twice as long as the last
    in_place: int = 0  # restarts since a controller armed the nodes
    last_error: str = ""  # with which every node failed in the attempt before

    @property
    def lingers(self) -> bool:
        """After a failure the supervisors stay, until they hear that no attempt follows."""
        return self.keeps_gpus or self.restarts > 0

    @property
    def pause(self) -> float:
        return min(2.0 ** min(self.pauses, 10), 60.0)

    @property
    def patience(self) -> float:
        """With a node that is not heard, before a restart is given up."""
        return min(max(self.silence_limit, 15.0), 300.0)

    @property
    def silence_limit(self) -> float:
        return float("inf") if self.peer_timeout is None else max(self.peer_timeout, SILENT_AFTER)

    @property
    def grace(self) -> float:
        return float("inf") if self.stop_grace is None else self.stop_grace


class Verb(str, Enum):
    WATCH = "watch"  # send a report now, and at every change
    WAIT = "wait"  # stay armed; with what the controller knows of the others
    GO = "go"
    OUTPUT = "output"  # a node that this one may not hear has written
    STOP = "stop"
    LEAVE = "leave"  # nobody needs to hear from this supervisor any more


@frozen
class Order:
    do: Verb
    cause: Optional[Cause] = None
    force: bool = False
    proof: Optional[float] = None  # every unfinished node was alive at this reading of the supervisor's clock
    done: Tuple[int, ...] = ()
    addresses: Ranges = ()  # of every supervisor, as are the ports
    ports: Ranges = ()
    at: float = 0.0  # the moment of the start
    lead: float = 0.0  # the longest wait for it, should the clock be wrong
    posts: Optional[bool] = None  # whether its sender takes the notifications upon itself
    posted: bool = False  # and has come to that of this attempt's end
    takes_over: bool = False  # its sender makes the next attempt, so the supervisors never may
    copier_ports: Ranges = ()


@frozen
class Beat:
    """From one supervisor to another: all that the sender knows."""

    clock: float
    echo: Optional[float]  # the receiver's last `clock`
    lag: Optional[float]  # how long before `echo` arrived every unfinished node was alive
    activity: int  # rises whenever any node writes output
    done: Tuple[int, ...]
    cause: Optional[Cause]
    unheard: Dict[int, float]
    in_place: int = 0  # as in the sender's rules, which tells its attempt
    ready: bool = False  # for a restart in place: from rank 0 that it has started, from the others that they are armed
    # From the driver:
    ranks: Tuple[RankNews, ...] = ()  # to rank 0
    unplaced: Optional[int] = None  # from rank 0: a rank that holds up the others, and whose line is not known


class Standing(str, Enum):
    BUSY = "busy"  # something of the job is left
    HELD = "held"  # a controller has taken up the failure
    READY = "ready"
    OUT = "out"  # it will make no further attempt
    SUCCEEDED = "succeeded"  # as every node has


@frozen
class Roll:
    """Between rank 0 and another supervisor: where the sender stands on a restart in place."""

    in_place: int
    standing: Standing
    started: bool
    error: str


@frozen
class Again:
    """For a template, how a later attempt differs."""

    command: str = ""  # where there is no checkpoint of this run's
    resumed: str = ""
    required: Tuple[Tuple[str, str], ...] = ()  # paths, each with what to say if it is missing


@frozen
class CopierOrder:
    places: Tuple[Tuple[str, int], ...] = ()  # of all copiers
    resume: int = 0  # fetch the checkpoint for this attempt
    succeeded: bool = False


@frozen
class CopierNews:
    checkpoint: Optional[Checkpoint] = None
    trouble: str = ""
    attempt: int = 0  # the last that it was asked to resume; with the checkpoint's place and name, or why it cannot
    path: str = ""
    refusal: str = ""


@frozen
class Spec:
    """All that a supervisor needs. It holds secrets, so it is never stored."""

    nodes: Tuple[str, ...]
    rank: int
    rules: Rules
    key: str = field(repr=False)  # signs the beats
    address: str
    master_port: int
    command: Union[str, Tuple[str, ...]]
    environment: Environment
    program: Optional[str]
    script: Optional[str]
    sifts_log: bool = False
    devices: Tuple[str, ...] = ()  # the job's NIC and HCA ports
    title: str = ""  # of the run, for notifications
    webhook: str = field(default="", repr=False)
    again: Again = Again()
    copying: Any = field(default=None, repr=False)  # a `checkpoints.Copying`, which only the copier reads
    port: int = 0  # all supervisors listen there if they can, and the copiers at the next, which keeps "go" short


@frozen
class Code:
    """Which code a run has."""

    digest: str  # of the names, the contents and what may be executed
    listing: str  # the digest of its `Snapshot`, which is stored like a file's content
    commit: Optional[str] = None
    dirty: Optional[bool] = None  # None outside a repository
    project: str = ""  # tells one project's files from another's in a workdir that they share


@frozen
class Manifest:
    """What a controller with only the inventory needs to take up a run. The node just keeps `job` and `plan`."""

    run: str
    created: float
    attempt: int
    attempt_created: float
    nodes: Tuple[str, ...]
    job: Any
    plan: Any
    generation: int = 0
    owner: str = ""
    workdir: Optional[str] = None
    code: Optional[Code] = None


@frozen
class Where:
    run: str
    node: str
    attempt: int


@frozen
class History:
    samples: List[Sample]


@frozen
class Stacks:
    dumps: List[StackDump]


@frozen
class News:
    """Output, in the blob, or a report; with the last report come the other files."""

    sparse_but = ()
    report: Optional[Report] = None
    position: int = 0
    count: int = 0
    tail: str = ""
    history: Optional[History] = None
    stacks: Optional[Stacks] = None


@frozen
class KnownAttempt:
    run: str
    number: int
    manifest: Optional[Manifest]
    report: Report
    owner: str = ""  # known while it lives, even with its files gone


@frozen
class Ticket:
    """A run's place in a node's queue."""

    arrival: int  # the lowest goes first
    run: str
    indexes: Tuple[int, ...]  # the GPUs that it could take here
    name: str = ""
    owner: str = ""


@frozen
class Occupancy:
    """Who has a node's GPUs, and who waits for them."""

    held: Dict[str, Tuple[int, ...]]
    tickets: List[Ticket]
    owners: Dict[str, str] = field(default_factory=dict)  # of all that live or wait here
    mark: int = 0  # as in Holdings, for the run that asked


@frozen
class Holdings:
    """What a node has of one run, or of all."""

    attempts: List[KnownAttempt]
    mark: int  # no controller of a lower generation may start or stop anything here
    time: float
    tickets: List[Ticket] = field(default_factory=list)


@frozen
class StandInLine(Question[Occupancy]):
    """Places or renews a ticket. It goes with the helper, when the run arms, or after a minute."""

    op = "supervise.attempts.stand_in_line"
    node: str
    ticket: Ticket


@frozen
class ClaimPort(Question[Optional[int]]):
    """`wanted`, or else the first free port from 29500 up. None means taken."""

    op = "supervise.claims.port"
    wanted: Optional[int] = None


@frozen
class ClaimGpus(Question[None]):
    op = "supervise.claims.gpus"
    indexes: Tuple[int, ...]
    holder: str  # the id of a run or benchmark
    share: bool
    owner: str = ""
    arrival: Optional[int] = None  # that of its ticket; without one it comes last


@frozen
class Arm(Question[Report]):
    """It may be sent again. `nodes` stands for those of the spec and the manifest."""

    op = "arm.arm"
    spec: Spec
    manifest: Manifest
    claim: ClaimGpus
    nodes: Ranges


@frozen
class Poll(Question[Report]):
    op = "supervise.attempts.poll"
    where: Where
    generation: int
    orders: Tuple[Order, ...]


@frozen
class Stop(Question[Holdings]):
    """Leave a stop mark, and end every attempt. A higher mark forbids that, unless the cause is `down`."""

    op = "supervise.attempts.stop"
    where: Where  # the latest attempt that the controller knows
    generation: int
    cause: Cause
    grace: Optional[float]
    container: Optional[Container]
    force: bool = False


@frozen
class Watch(Request[None, News]):
    """Output from a position on. With `follow`, until the supervisor is gone."""

    op = "supervise.watching.watch"
    where: Where
    position: int
    follow: bool = True
    is_starter: bool = False  # its sender arms and starts the node, and the replies to that say enough until then

    @property
    def is_idle(self) -> bool:
        return self.follow


@frozen
class Peek(Question[News]):
    op = "supervise.watching.peek"
    where: Where
    tail: int  # bytes


@frozen
class ReadStacks(Question[List[StackDump]]):
    op = "supervise.watching.stacks"
    where: Where


@frozen
class ListRuns(Question[Holdings]):
    op = "supervise.attempts.holdings"
    node: str
    run: Optional[str] = None


@frozen
class RemoveRun(Question[List[KeptResults]]):
    """The reply is what the run's containers wrote outside their mounts, which stays."""

    op = "supervise.attempts.remove"
    node: str
    run: str
