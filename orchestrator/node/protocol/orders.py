"""What a controller asks of a run's supervisors, and what they tell it of the run as a whole."""

import zlib
from dataclasses import dataclass, field
from enum import Enum
from typing import Dict, List, Optional, Tuple

from ..ranges import Ranges
from . import Question, Request
from .commands import Container, KeptResults
from .pool import Ending, Replacement, UserRequest
from .runs import Cause, KnownAttempt, Report, Ticket, Where


@dataclass(frozen=True)
class Directory:
    """The addresses and ports at which the pool's supervisors and copiers listen, in the pool's order."""

    addresses: Ranges = ()
    ports: Ranges = ()
    copier_ports: Ranges = ()

    @property
    def digest(self) -> int:
        """A checksum, by which a controller sees whether a supervisor has this directory."""
        return zlib.crc32(repr((self.addresses, self.ports, self.copier_ports)).encode())


class Verb(str, Enum):
    """The kinds of `Order`, each with the fields that it uses."""

    ASK = "ask"  # send the standing now, and at every change
    INTRODUCE = "introduce"  # with `directory`
    STOP_ATTEMPT = "stop-attempt"  # with `attempt` and `cause`; another attempt may follow
    BREAK_TIE = "break-tie"  # with `attempt` and `node`, which gets the casting vote on the attempt after it
    END = "end"  # with `ending`, which another node has told of
    CALL_OFF = "call-off"  # with `cause` and `force`; the user ends the run
    REQUEST = "request"  # with `request`, which the coordinator carries out in its time
    RELAY = "relay"  # with `line`, a message of another supervisor; without, this controller offers to pass them on


@dataclass(frozen=True)
class Order:
    """A message to a supervisor, which a helper passes on over a Unix socket."""

    verb: Verb
    generation: Optional[int] = None  # a supervisor of any other generation ignores the order
    attempt: int = 0
    node: str = ""
    cause: Optional[Cause] = None
    force: bool = False
    ending: Optional[Ending] = None
    directory: Optional[Directory] = None
    request: Optional[UserRequest] = None
    line: str = ""


@dataclass(frozen=True)
class Standing:
    """How the run stands, as one node knows it. The controller stores what all nodes say in the same form."""

    generation: int = 0
    attempt: int = 0  # the latest that was agreed; 0 where the node knows nothing of the run
    restarts_left: int = 0
    replacements: Tuple[Replacement, ...] = ()  # those made for that attempt
    ending: Optional[Ending] = None
    pending: Tuple[UserRequest, ...] = ()  # what the user has asked for, and is still to be done
    drained: Tuple[str, ...] = ()  # the nodes that the user has taken out of the run
    refused_drains: Tuple[UserRequest, ...] = ()
    may_roll_back: bool = False  # `on_nan: rollback`
    tie_breaker: str = ""  # only in the controller's: the node to which it has given that attempt's casting vote
    is_restart_typed: bool = False  # an `orch restart` has stopped the run, and is preparing its next attempt
    # Where a supervisor lives:
    is_live: bool = False
    is_frozen: bool = False  # it does not answer, so the other fields are from its disk
    is_busy: bool = False  # something of a job may be left on the node
    first_to_arm: int = 0  # it will begin no attempt before this one
    spares: Tuple[str, ...] = ()  # those that stand by
    waits_for: str = ""  # what keeps the next attempt from starting, in words
    port: int = 0  # where it listens to the other supervisors
    copier_port: int = 0
    directory: int = 0  # the digest of the one that it has
    trouble: str = ""  # an error of the supervisor's own

    @property
    def may_go_on(self) -> bool:
        """True if another attempt could follow this one: a restart is left, or a drain or rollback needs none."""
        return self.restarts_left > 0 or self.may_roll_back or any(request.node for request in self.pending)


@dataclass(frozen=True)
class Polled:
    """The reply to `Poll`."""

    standing: Standing
    report: Optional[Report] = None


@dataclass(frozen=True)
class Poll(Question[Polled]):
    """Passes orders to the supervisor, and asks how the run and one attempt stand."""

    op = "supervise.requests.runs.poll"
    where: Where
    is_member: bool  # or else there is no report to ask for
    generation: Optional[int] = None  # None from a command that only reads
    orders: Tuple[Order, ...] = ()
    wait: float = 0.0  # so long at most, for the supervisor to leave or to go on to a later attempt


@dataclass(frozen=True)
class Relay(Request[None, Tuple[str, str]]):
    """Carries the supervisors' messages where they cannot reach each other.

    Each event is a node's name and a line for it. What the controller sends to the call are lines for this node.
    """

    op = "supervise.requests.runs.relay"
    run: str
    node: str

    @property
    def is_idle(self) -> bool:
        return True


@dataclass(frozen=True)
class Holdings:
    """What a node has of one run, or of all."""

    attempts: List[KnownAttempt]
    mark: int  # no controller of a lower generation may start or stop anything here
    time: float  # on the node's wall clock
    tickets: List[Ticket] = field(default_factory=list)
    standings: Dict[str, Standing] = field(default_factory=dict)  # by run


@dataclass(frozen=True)
class Stop(Question[Holdings]):
    """Leaves a stop mark, and ends the run here. A higher mark forbids that, unless the cause is `down`."""

    op = "supervise.requests.runs.stop"
    where: Where  # the latest attempt that the controller knows
    generation: int
    cause: Cause
    grace: Optional[float]
    container: Optional[Container]
    force: bool = False


@dataclass(frozen=True)
class Sweep(Question[Report]):
    """Ends what a supervisor that is gone or frozen has left of an attempt."""

    op = "supervise.requests.runs.sweep"
    where: Where
    cause: Cause
    grace: Optional[float]


@dataclass(frozen=True)
class ListRuns(Question[Holdings]):
    """Asks what a node has of one run, or of all."""

    op = "supervise.requests.runs.holdings"
    node: str
    run: Optional[str] = None
    leave_out: Tuple[str, ...] = ()  # runs of which the controller knows all


@dataclass(frozen=True)
class CompareRuns(Question[Dict[str, bool]]):
    """Asks which runs have gone on since they ended. The reply leaves out those of which the node has nothing."""

    op = "supervise.requests.runs.compare"
    node: str
    last_attempts: Dict[str, int]  # by run


@dataclass(frozen=True)
class Removal:
    """What has become of one run's files on a node."""

    refusal: str = ""  # why they stay
    kept_results: List[KeptResults] = field(default_factory=list)  # what its containers wrote outside their mounts


@dataclass(frozen=True)
class RemoveRuns(Question[Dict[str, Removal]]):
    """Deletes the files of runs that have ended."""

    op = "supervise.requests.cleaning.remove"
    node: str
    runs: List[str]
