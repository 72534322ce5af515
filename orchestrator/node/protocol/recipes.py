"""What a node needs in order to run any attempt of a run. A recipe holds secrets, so it is never stored."""

from dataclasses import dataclass, field
from typing import Any, Dict, Optional, Tuple, Union

from ..ranges import Ranges
from . import Question
from .checks import ExpectedHardware
from .commands import Environment
from .copying import Copying
from .orders import Standing
from .rules import Rules
from .runs import Manifest

Command = Union[str, Tuple[str, ...]]  # shell text, or an argument vector

# The slots in a template's later commands. They need no quoting in a shell, and nor does what takes their place.
ATTEMPT_SLOT = "@orch.attempt@"
CHECKPOINT_SLOT = "@orch.checkpoint@"
NAME_SLOT = "@orch.name.{rank}@"
ADDRESS_SLOT = "@orch.address.{rank}@"
SERVICE_SLOT = "@orch.service.{index}@"  # the address of one of the nodes that the role needs
ANY_RANK = -1


@dataclass(frozen=True)
class Part:
    """A node's part of a plan."""

    environment: Environment
    plan: Any  # the `NodePlan`, which the node only keeps in each attempt's manifest
    gpus: Tuple[int, ...] = ()
    devices: Tuple[str, ...] = ()  # the job's NIC and HCA ports
    sifts_log: bool = False  # RCCL's or NCCL's log goes through orch's filter
    hardware: ExpectedHardware = ExpectedHardware()


@dataclass(frozen=True)
class LaterCommands:
    """A template's commands for the attempts after the first, with slots."""

    fresh: str  # where there is no checkpoint of this run's
    resumed: str = ""


@dataclass(frozen=True)
class Recipe:
    """The command, variables and rules for one node, with slots for what changes from attempt to attempt."""

    node: str
    rules: Rules
    part: Part
    command: Command  # for the first attempt; and for all, unless there are `later_commands`
    part_with_spares: Optional[Part] = None  # for an attempt in which a spare takes part, from the whole pool's plan
    later_commands: Dict[int, LaterCommands] = field(default_factory=dict)  # by rank, or under ANY_RANK
    program: Optional[str] = None  # this and the next two must exist before the command starts
    script: Optional[str] = None
    required_paths: Tuple[Tuple[str, str], ...] = ()  # for later attempts: each with what to say if it is missing
    is_master_port_fixed: bool = False  # the user has chosen it
    shares_gpus: bool = False
    copying: Optional[Copying] = field(default=None, repr=False)

    planned_addresses: Ranges = ()  # of the first attempt's members, on the network of their own plan
    address: str = ""  # where the other supervisors reach this one
    port: int = 0  # all supervisors listen there if they can, and the copiers at the next, which keeps lists short
    key: str = field(default="", repr=False)  # signs the messages between supervisors
    title: str = ""  # of the run, for notifications
    webhook: str = field(default="", repr=False)


@dataclass(frozen=True)
class Spec:
    """A recipe with its slots filled: one attempt on one node."""

    nodes: Tuple[str, ...]  # the members of its role, in rank order
    rank: int
    master_port: int
    command: Command
    environment: Environment
    program: Optional[str] = None
    script: Optional[str] = None
    required_paths: Tuple[Tuple[str, str], ...] = ()
    sifts_log: bool = False
    devices: Tuple[str, ...] = ()


@dataclass(frozen=True)
class Enrol(Question[Optional[Standing]]):
    """Starts the node's supervisor. It may be sent again. The reply is None where a stop mark forbids it."""

    op = "enrol.enrol"
    recipe: Recipe
    manifest: Manifest  # for the first attempt; the node adds the members, and its part of the plan
    pool: Ranges  # the members in rank order, and then the spares
    size: int  # how many are members
    restarts: int
    master_ports: Dict[str, int]  # by role
    missed_attempt: int = 0  # for a node that is taken back: the latest attempt that the controller knows
