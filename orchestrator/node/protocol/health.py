"""How a node is doing: its condition for `orch doctor`, and its load for `orch top` and the report."""

from dataclasses import dataclass, field
from typing import Dict, List, Optional, Tuple

from . import Question
from .commands import Container
from .facts import Card, ToolOutput
from .ranks import Stall, Straggler
from .roles import ONLY_ROLE
from .samples import Sample

LogPosition = Tuple[str, int, str, int]  # a run, its attempt, a role, and how far that output has been read


@dataclass(frozen=True)
class GpuDirect:
    """The kernel's support for RDMA straight into GPU memory."""

    peer_memory: List[str] = field(default_factory=list)  # the clients that are loaded
    takes_peer_memory: bool = False  # the kernel has the interface for them
    kernel_lacks: List[str] = field(default_factory=list)  # options that RCCL wants for DMA-BUF
    open_driver: Optional[bool] = None  # whether NVIDIA's kernel module is the open one
    dma_buf: Dict[str, bool] = field(default_factory=dict)  # HCA that could be asked -> whether it takes one


@dataclass(frozen=True)
class NvSwitches:
    """The node's NVSwitches, and the state of their fabric manager."""

    number: int = 0
    manager_runs: bool = False  # as far as this user can see processes
    fabric: List[Tuple[str, str]] = field(default_factory=list)  # each GPU's state and status; empty where it has none


@dataclass(frozen=True)
class Condition:
    """The reply to `ReadCondition`."""

    cards: List[Card] = field(default_factory=list)  # AMD's, in the bus's order
    on_bus: Dict[str, Tuple[str, str]] = field(default_factory=dict)  # compute card -> its vendor and its driver
    acs: Dict[str, Optional[bool]] = field(default_factory=dict)  # bridge above a GPU -> whether ACS is on
    gpudirect: GpuDirect = field(default_factory=GpuDirect)
    nvswitches: NvSwitches = field(default_factory=NvSwitches)
    traffic_classes: Dict[str, Optional[int]] = field(default_factory=dict)  # of the HCA ports that can force one
    counters: Dict[str, Dict[str, int]] = field(default_factory=dict)  # of each HCA port
    runs: List[str] = field(default_factory=list)  # those that have claimed GPUs, whoever started them
    holders: List[str] = field(default_factory=list)  # the names of the processes that have an AMD GPU open
    mounts: List[str] = field(default_factory=list)
    tools: Dict[str, ToolOutput] = field(default_factory=dict)


@dataclass(frozen=True)
class ReadCondition(Question[Condition]):
    """Asks for the state of the node's hardware, for `orch doctor`."""

    op = "hardware.health.read"
    limit: float  # for each tool
    hung: List[str]  # tools that have had their time-out already


@dataclass(frozen=True)
class ImageState:
    """The reply to `InspectImage`: the image's id, or what is wrong and how to mend it."""

    id: str = ""
    trouble: str = ""
    fix: str = ""


@dataclass(frozen=True)
class InspectImage(Question[ImageState]):
    """Asks whether the node has a container's image."""

    op = "hardware.health.image"
    container: Container


@dataclass(frozen=True)
class LiveRun:
    """A run that has a supervisor on the node, with its latest output."""

    run: str
    attempt: int
    owner: str
    gpus: Tuple[int, ...] = ()
    seen: Optional[int] = None  # where its output ends; None where this login has no files of it
    output: Tuple[Tuple[float, str], ...] = ()  # its last pieces since the request's `seen`, each with its time
    stall: Optional[Stall] = None
    straggler: Optional[Straggler] = None
    is_restarting: bool = False  # its attempt has ended here, and another may follow
    role: str = ONLY_ROLE
    is_service: bool = False


@dataclass(frozen=True)
class Activity:
    """The reply to `ReadActivity`."""

    sample: Sample
    runs: Tuple[LiveRun, ...] = ()  # the oldest first


@dataclass(frozen=True)
class ReadActivity(Question[Activity]):
    """Asks for the node's load and its live runs, for `orch top`."""

    op = "activity.read"
    node: str
    seen: Tuple[LogPosition, ...]
