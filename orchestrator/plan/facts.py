"""What is known about one node. None always means "could not be read", never "no"."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

T = TypeVar("T")
UNLIMITED = -1
HUNG = "{} did not answer in time"
UNINSPECTED = "the job's environment could not be inspected"


def from_fields(kind: type[T], data: dict[str, Any], **nested: Any) -> T:
    """A dataclass from JSON. Lists become tuples, and keys that a newer version added are passed over."""
    known = {item.name for item in fields(kind)}  # type: ignore[arg-type]
    plain = {key: tuple(value) if isinstance(value, list) else value for key, value in data.items() if key in known}
    return kind(**{**plain, **nested})


@dataclass(frozen=True)
class Nic:
    name: str
    addresses: tuple[str, ...] = ()  # as `10.0.0.1/24`, in the kernel's order
    up: bool = True  # up, and with a link
    mtu: int | None = None
    speed_mbps: int | None = None
    kind: str = "ethernet"  # or loopback, infiniband, bridge, bond, vlan, veth, tun, wireguard...
    mac: str = ""
    pci: str = ""
    numa: int | None = None


@dataclass(frozen=True)
class Gid:
    index: int
    value: str  # eight groups of four hex digits
    version: int | None = None  # of RoCE; InfiniBand counts as 1
    nic: str = ""

    @property
    def ipv4(self) -> str | None:
        if not self.value.startswith("0000:0000:0000:0000:0000:ffff:"):
            return None
        return ".".join(str(byte) for byte in bytes.fromhex(self.value[30:].replace(":", "")))

    @property
    def link_local(self) -> bool:
        return self.value.startswith("fe80:")


@dataclass(frozen=True)
class HcaPort:
    device: str
    port: int = 1
    state: str = "ACTIVE"  # or DOWN, INIT, ARMED
    phys_state: str = ""  # LinkUp, Polling, Disabled
    link_layer: str = "InfiniBand"  # or Ethernet, Unknown
    rate_gbps: float | None = None
    gids: tuple[Gid, ...] = ()
    nics: tuple[str, ...] = ()
    numa: int | None = None
    pci_path: tuple[str, ...] = ()  # from the root complex down to the device
    driver: str = ""
    firmware: str = ""
    mtu: int | None = None  # the active RDMA MTU, which only ibv_devinfo tells

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"


@dataclass(frozen=True)
class Gpu:
    index: int
    vendor: str  # amd or nvidia
    model: str = ""
    target: str = ""  # gfx942, sm_90
    memory_bytes: int | None = None
    uuid: str = ""  # the partitions of one card share it
    numa: int | None = None
    pci_path: tuple[str, ...] = ()
    partition: str = ""  # SPX, DPX, QPX or CPX
    link: str = ""  # XGMI or NVLink
    peers: tuple[int, ...] = ()  # the GPUs that `link` reaches directly
    device: str = ""  # /dev/dri/renderD128, /dev/nvidia0
    near: tuple[str, ...] = ()  # HCAs on its PCIe switch, where `nvidia-smi topo` was asked


@dataclass(frozen=True)
class Host:
    hostname: str = ""
    machine_id: str = ""  # a digest, as /etc/machine-id is confidential
    boot_id: str = ""
    net_namespace: str = ""
    kernel: str = ""
    kernel_cmdline: str = ""
    architecture: str = ""
    os_id: str = ""  # ID, VERSION_ID and PRETTY_NAME of os-release
    os_version: str = ""
    os_name: str = ""
    cpus: int | None = None
    memory_bytes: int | None = None
    numa_cpus: dict[str, str] = field(default_factory=dict)  # "0" -> "0-47,96-143"
    numa_balancing: bool | None = None
    user: str = ""
    uid: int | None = None
    groups: tuple[str, ...] = ()
    memlock_soft: int | None = None  # bytes, or UNLIMITED
    memlock_hard: int | None = None
    shm_bytes: int | None = None
    shm_free_bytes: int | None = None
    state_dir: str = ""
    state_dir_free_bytes: int | None = None
    workdir: str = ""  # absolute
    workdir_exists: bool | None = None
    workdir_free_bytes: int | None = None  # of the nearest folder that exists
    logind: bool = False  # systemd-logind runs; the next three are what applies to this user
    remove_ipc: bool = False
    kill_user_processes: bool = False
    linger: bool = False
    devices: dict[str, bool] = field(default_factory=dict)  # GPU and RDMA device files -> may this user open it?
    amdgpu_loaded: bool = False
    amdgpu_version: str = ""  # empty for the kernel's own module
    rocm_version: str = ""
    nvidia_version: str = ""
    python: str = ""  # the helper's
    ssh_address: str = ""  # this node's end of the SSH session


@dataclass(frozen=True)
class JobView:
    """The node as the job will find it: in its container if it has one, and before its `setup`."""

    env: dict[str, str] = field(default_factory=dict)  # only the variables of GPU and collective libraries
    conf: dict[str, dict[str, str]] = field(default_factory=dict)  # rccl.conf or nccl.conf -> variables; first wins
    devices: dict[str, bool] | None = None  # as Host.devices
    verbs: tuple[str, ...] | None = None  # what `ibv_devices` lists
    library: str = ""  # RCCL or NCCL
    library_version: str = ""  # 2.21.5; empty where unknown
    torch_version: str = ""


@dataclass(frozen=True)
class Facts:
    name: str
    nics: tuple[Nic, ...] = ()
    hcas: tuple[HcaPort, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    host: Host = field(default_factory=Host)
    job: JobView = field(default_factory=JobView)
    notes: tuple[str, ...] = ()  # what could not be read, and where two sources disagree

    def nic(self, name: str) -> Nic | None:
        return next((nic for nic in self.nics if nic.name == name), None)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Facts:
        return from_fields(
            cls,
            data,
            nics=tuple(from_fields(Nic, nic) for nic in data.get("nics", ())),
            hcas=tuple(_port_from_json(port) for port in data.get("hcas", ())),
            gpus=tuple(from_fields(Gpu, gpu) for gpu in data.get("gpus", ())),
            host=from_fields(Host, data.get("host", {})),
            job=from_fields(JobView, data.get("job", {})),
        )


def _port_from_json(data: dict[str, Any]) -> HcaPort:
    return from_fields(HcaPort, data, gids=tuple(from_fields(Gid, gid) for gid in data.get("gids", ())))
