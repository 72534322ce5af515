"""What a node has, as it reads it itself. None always means "could not be read", never "no"."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Dict, Optional, Tuple

from . import Question
from .commands import Environment


@dataclass(frozen=True)
class Card:
    """The state of one physical GPU. None and empty mean "could not be read"."""

    model: str = ""
    target: str = ""
    memory_total: Optional[int] = None
    memory_used: Optional[int] = None
    temperature: Optional[int] = None
    slows_at: Optional[int] = None  # the temperature at which it throttles
    uncorrectable: Optional[int] = None  # its count of such memory errors
    firmware: str = ""
    memory_partition: str = ""
    mig: bool = False
    lanes: Optional[int] = None  # of PCIe, in use
    most_lanes: Optional[int] = None
    use: Optional[int] = None  # percent
    watts: Optional[int] = None
    pci: str = ""  # its address, by which it is matched with the GPUs that the job counts


@dataclass(frozen=True)
class Nic:
    """A network interface."""

    name: str
    addresses: Tuple[str, ...] = ()  # as `10.0.0.1/24`, in the kernel's order
    up: bool = True  # up, and with a link
    mtu: Optional[int] = None
    speed_mbps: Optional[int] = None
    kind: str = "ethernet"  # or loopback, infiniband, bridge, bond, vlan, veth, tun, wireguard...
    mac: str = ""
    pci: str = ""
    numa: Optional[int] = None
    gateway: Optional[bool] = None  # whether a route of any table leaves by it for a router; read only beside HCAs


@dataclass(frozen=True)
class Gid:
    """An entry in an RDMA port's table of addresses."""

    index: int
    value: str  # eight groups of four hex digits
    version: Optional[int] = None  # of RoCE; InfiniBand counts as 1
    nic: str = ""

    @cached_property
    def ipv4(self) -> Optional[str]:
        """The IPv4 address that this GID maps, if it is such a one."""
        if not self.value.startswith("0000:0000:0000:0000:0000:ffff:"):
            return None
        return ".".join(str(byte) for byte in bytes.fromhex(self.value[30:].replace(":", "")))

    @property
    def link_local(self) -> bool:
        return self.value.startswith("fe80:")


@dataclass(frozen=True)
class HcaPort:
    """A port of an RDMA adapter (HCA)."""

    device: str
    port: int = 1
    state: str = "ACTIVE"  # or DOWN, INIT, ARMED
    phys_state: str = ""  # LinkUp, Polling, Disabled
    link_layer: str = "InfiniBand"  # or Ethernet, Unknown
    rate_gbps: Optional[float] = None
    gids: Tuple[Gid, ...] = ()
    nics: Tuple[str, ...] = ()
    numa: Optional[int] = None
    pci_path: Tuple[str, ...] = ()  # from the root complex down to the device
    driver: str = ""
    firmware: str = ""
    mtu: Optional[int] = None  # the active RDMA MTU, which only ibv_devinfo tells
    board: str = ""  # the firmware's name for the card, as MT_0000000838
    most_lanes: Optional[int] = None  # of PCIe, whatever its slot gives it

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"


@dataclass(frozen=True)
class Gpu:
    """A GPU as a job sees it, which may be one partition of a card."""

    index: int
    vendor: str  # amd or nvidia
    model: str = ""
    target: str = ""  # gfx942, sm_90
    memory_bytes: Optional[int] = None
    uuid: str = ""  # the partitions of one card share it
    numa: Optional[int] = None
    pci_path: Tuple[str, ...] = ()
    partition: str = ""  # SPX, DPX, QPX or CPX
    link: str = ""  # XGMI or NVLink
    peers: Tuple[int, ...] = ()  # the GPUs that `link` reaches directly
    device: str = ""  # /dev/dri/renderD128, /dev/nvidia0
    near: Tuple[str, ...] = ()  # HCAs on its PCIe switch, where `nvidia-smi topo` was asked
    firmware: Optional[int] = None  # of an AMD GPU's compute engine, the MEC

    @property
    def pci(self) -> str:
        """Its PCI address, or empty text. The partitions of a card share one."""
        return self.pci_path[-1] if self.pci_path else ""


@dataclass(frozen=True)
class Host:
    """The machine, its operating system and the login's limits."""

    hostname: str = ""
    machine_id: str = ""  # a digest, as /etc/machine-id is confidential
    boot_id: str = ""
    net_namespace: str = ""
    kernel: str = ""
    kernel_cmdline: str = ""
    virtual: bool = False
    architecture: str = ""
    os_id: str = ""  # ID, VERSION_ID and PRETTY_NAME of os-release
    os_version: str = ""
    os_name: str = ""
    cpus: Optional[int] = None
    memory_bytes: Optional[int] = None
    numa_cpus: Dict[str, str] = field(default_factory=dict)  # "0" -> "0-47,96-143"
    numa_balancing: Optional[bool] = None
    user: str = ""
    uid: Optional[int] = None
    groups: Tuple[str, ...] = ()
    memlock_soft: Optional[int] = None  # bytes, or -1 for no limit
    memlock_hard: Optional[int] = None
    shm_bytes: Optional[int] = None
    shm_free_bytes: Optional[int] = None
    state_dir: str = ""
    state_dir_free_bytes: Optional[int] = None
    workdir: str = ""  # absolute
    workdir_exists: Optional[bool] = None
    workdir_free_bytes: Optional[int] = None  # of the nearest folder that exists
    logind: bool = False  # systemd-logind runs; the next three are what applies to this user
    remove_ipc: bool = False
    kill_user_processes: bool = False
    linger: bool = False
    devices: Dict[str, bool] = field(default_factory=dict)  # GPU and RDMA device files -> may this user open it?
    amdgpu_loaded: bool = False
    amdgpu_version: str = ""  # empty for the kernel's own module
    rocm_version: str = ""
    nvidia_version: str = ""
    python: str = ""  # the helper's
    ssh_address: str = ""  # this node's end of the SSH session


@dataclass(frozen=True)
class ToolOutput:
    """The exit code and output of a vendor's tool."""

    code: Optional[int] = None  # None: it did not answer in time
    text: str = ""


@dataclass(frozen=True)
class Surroundings:
    """What the job's environment holds and can open."""

    env: Dict[str, str] = field(default_factory=dict)
    files: Dict[str, str] = field(default_factory=dict)  # rccl.conf and nccl.conf: path -> text
    devices: Optional[Dict[str, bool]] = None
    packages: Tuple[str, ...] = ()  # the names of torch's and NCCL's metadata folders
    ibv_devices: Optional[ToolOutput] = None
    trouble: str = ""  # why the rest is not known
    plugins: Optional[Dict[str, bool]] = None  # network plugins: path -> does the loader look there?


@dataclass(frozen=True)
class Readings:
    """The reply to `ReadFacts`."""

    nics: Tuple[Nic, ...]
    hcas: Tuple[HcaPort, ...]
    gpus: Tuple[Gpu, ...]
    host: Host
    view: Surroundings
    tools: Dict[str, ToolOutput]


@dataclass(frozen=True)
class ReadFacts(Question[Readings]):
    """Asks for the node's hardware, and for what the job's environment can see of it."""

    op = "hardware.facts.read"
    environment: Environment
    thorough: bool  # ask the tools even where the kernel leaves no question open
