"""Places an unknown error of NCCL or RCCL by the library's own trail.

The trail is the source file of its warning, the files of the `file:line -> code` lines through which the error was
passed up, the variables that it echoed, and its count of nodes. With debugging off, only the error's words are left.
"""

import re
from collections import deque
from typing import NamedTuple

_WARNING = re.compile(r"(\S+\.(?:cc?|cpp|cu|h)):\d+ (?:\(\w+\) )?NCCL WARN (.*)")
_PASSED_UP = re.compile(r"NCCL INFO (\S+\.(?:cc?|cpp|cu|h)):\d+ (?:\(\w+\) )?-> \d")
_FAILED_TO_START = re.compile(r"NCCL INFO (?:\S*/)?(?:init|group)\.cc:\d+ (?:\(\w+\) )?-> [1-6]")
_QUOTED_WARNING = re.compile(r"Last NCCL warning.{0,60}?'(.+)'")  # as XLA passes it on
_ECHO = re.compile(r"NCCL INFO ([NR]CCL_\w+) set by environment to (\S{1,80}?)\.?$")
_NODES = re.compile(r"NCCL INFO .*\bnNodes (\d{1,7})")
_WRITER = re.compile(r"[\w.-]+:\d+:(?=\d+ \[\d+\] )")  # host and pid
# A rank's proxy thread sets up its connections, and these only say that it has failed.
_FROM_THE_PROXY = re.compile(r"polling for opId|\[(?:Proxy )?Service |Proxy Call to")
_MOST_KEPT = 64


class Place(NamedTuple):
    """A part of the library in which an error can begin."""

    files: str  # a pattern for its source files
    words: str  # a pattern for its messages
    variables: str  # a pattern for the variables that steer it
    failed_to: str
    fix: str
    is_local: bool  # no other node has a part in it


_FABRIC = Place(
    files=r"net_ib|ibvwrap|mlx5|net_socket|\bnet\.cc|coll_net|[_/]ofi|ucx|_plugin\.c",
    words=r"NET/(?!Socket)|\bibv_|\bmlx5|\bbnxt|\bionic|\bQP\b|\bGID\b|RoCE|RDMA|libfabric|\bHCA"
    r"|(?i:network \w+ not found)",
    variables=r"_IB_|_NET|CROSS_NIC|SOCKET_IFNAME",
    failed_to="use the network between the nodes",
    fix="Check the HCAs, their ports and the network plugin with `orch doctor --deep`, and the fabric with "
    "`orch rccl-bench`. NCCL_IB_DISABLE=1 goes on with sockets, more slowly.",
    is_local=False,
)
_TOPOLOGY = Place(
    files=r"graph/|\b(?:paths|topo|search|rings|trees|xml|rome_models)\.cc",
    words=r"(?i)\btopo|\bpath (?:from|computed)|\brev(?:erse)? (?:link|path)|\bring \d|xgmi|nvlink|\bpci|bus ?id|\bxml"
    r"|could not find (?:\w+ ){0,2}(?:gpu|cpu|nic|node|id|path)\b",
    variables=r"TOPO|GRAPH|P2P_LEVEL|ALGO",
    failed_to="work out the topology of this node's GPUs",
    fix="The network is not involved. Make all of the node's GPUs visible, and /sys in a container; unset "
    "NCCL_TOPO_FILE; and compare the links between the GPUs (`amd-smi topology`, `nvidia-smi topo -m`) with a good "
    "node's. A newer RCCL or NCCL may know this machine.",
    is_local=True,
)
_PEER_TO_PEER = Place(
    files=r"\b(?:p2p|shm|shmutils|nvls|\w*ipcsocket)\.cc",
    words=r"(?i)\bp2p\b|peer with|peer access|ipc|\bshm\b|shared memory|nvls|cuMem|no transport found",
    variables=r"P2P|SHM|NVLS|CUMEM",
    failed_to="connect the GPUs within this node (P2P or shared memory)",
    fix="The network is not involved. Check ACS, the IOMMU and /dev/shm with `orch doctor`; a container needs "
    "`--ipc host`. NCCL_P2P_DISABLE=1, or else NCCL_SHM_DISABLE=1, shows which path is broken.",
    is_local=True,
)
_BOOTSTRAP = Place(
    files=r"\b(?:bootstrap|socket)\.cc",
    words=r"(?i)bootstrap|socket|AF_INET|interface|address info|IFNAME|COMM_ID|call to (?:bind|listen|accept)",
    variables=r"SOCKET|COMM_ID|OOB",
    failed_to="set up the sockets over which its ranks find each other",
    fix="NCCL_SOCKET_IFNAME must name an interface that this node has, with an address that the others reach; "
    "`orch discover` lists them. Check the firewall too.",
    is_local=False,
)
_DRIVER = Place(
    files=r"(?:nvml|cuda|rocm|smi)_?wrap\.cc",
    words=r"\bnvml[A-Z]|(?:ROCm|AMD) SMI",
    variables=r"SMI",
    failed_to="ask the driver about this node's GPUs",
    fix="The network is not involved. See whether `amd-smi` or `nvidia-smi` lists every GPU where the job runs, and "
    "read `dmesg -T`. A container needs the GPUs' devices and /sys.",
    is_local=True,
)
_ARGUMENTS = Place(
    files=r"\b(?:argcheck|tuning)\.cc",
    words=r"(?i)algorithm/protocol|\binvalid (?:rank|root|config|type|reduction)",
    variables=r"ALGO|PROTO",
    failed_to="accept a setting or an argument",
    fix="Unset NCCL_ALGO and NCCL_PROTO if you set them, and check the ranks, the world size and the call's arguments.",
    is_local=True,
)
_PROXY = Place(
    files="",
    words="",
    variables=r"P2P|SHM|_IB_",
    failed_to="set up a connection in its proxy thread",
    fix="That follows from an earlier error of some rank on this node, often a lack of GPU memory or of /dev/shm. "
    "Read the node's first NCCL WARN under `--set env.NCCL_DEBUG=INFO`.",
    is_local=False,
)
# The first that fits wins: net_ib/ has a p2p.cc too, and graph/ has tuning.cc.
_PLACES = (_FABRIC, _ARGUMENTS, _TOPOLOGY, _PEER_TO_PEER, _DRIVER, _BOOTSTRAP)


class LibraryTrail:
    """What the collective library has printed in one log about where it was when it failed."""

    def __init__(self) -> None:
        self._warnings: deque[tuple[str, str]] = deque(maxlen=_MOST_KEPT)  # each one's source file and message
        self._passed_through: deque[str] = deque(maxlen=_MOST_KEPT)  # source files, the innermost first
        self._variables: dict[str, str] = {}
        self._nodes = 0  # of the largest communicator; 0 if no line has said

    def read(self, text: str) -> None:
        if "NCCL " not in text:
            return
        if found := _WARNING.search(text):
            self._warnings.append((found[1], found[2].strip()))
        elif found := _PASSED_UP.search(text):
            self._passed_through.append(found[1])
        elif found := _ECHO.search(text):
            if len(self._variables) < _MOST_KEPT:
                self._variables[found[1]] = found[2]
        elif found := _NODES.search(text):
            self._nodes = max(self._nodes, int(found[1]))
        elif "Init COMPLETE" in text:  # what failed before was optional
            self._passed_through.clear()

    def place(self, message: str) -> Place | None:
        """Return the part of the library in which the error with this message began, if anything shows it."""
        if _FROM_THE_PROXY.search(message):
            earlier = [file for file, warning in self._warnings if not _FROM_THE_PROXY.search(warning)]
            files = [file for file in [*self._passed_through, *earlier[-1:]] if not file.endswith("/socket.cc")]
            return _place_of_files(files) or _PROXY
        own_files = [file for file, warning in self._warnings if warning and warning in message]
        place = _place_of_files(own_files[-1:])
        place = place or next((each for each in _PLACES if re.search(each.words, message)), None)
        caller = _place_of_files([file for file in self._passed_through if not file.endswith("/socket.cc")])
        if place is _BOOTSTRAP and caller is _FABRIC and "socket" not in message.lower():
            return caller  # the transports use sockets too
        return place or caller or _place_of_files(list(self._passed_through))

    def advice(self, place: Place | None) -> str | None:
        """Return what to do about an error in this place, with the settings that bear on it."""
        if not place:
            if self._nodes != 1:
                return None
            return (
                "The job is on one node, so the network is not involved. Try NCCL_P2P_DISABLE=1, check the GPUs with "
                "`orch doctor`, and read the lines before the error under `--set env.NCCL_DEBUG=INFO`."
            )
        fix = place.fix
        if self._nodes == 1 and place is _BOOTSTRAP:
            fix += " On a single node, `lo` will do."
        settings = [f"{name}={value}" for name, value in self._variables.items() if re.search(place.variables, name)]
        if settings:
            fix += f" It ran with {', '.join(settings)}."
        return fix


def reached_the_caller(text: str) -> bool:
    """Return True if the line shows an error that was passed all the way up, so that the library gave up."""
    return "NCCL INFO" in text and bool(_FAILED_TO_START.search(text))


def same_writer(line: str, other: str) -> bool:
    """Return True if both are lines of the library, from one process."""
    writer = _WRITER.match(line)
    return bool(writer and other.startswith(writer[0]))


def warning_quoted_in(text: str) -> str:
    """Return the library's last warning if a framework's error quotes it, or else ""."""
    found = _QUOTED_WARNING.search(text)
    return found[1] if found else ""


def _place_of_files(files: list[str]) -> Place | None:
    """Return the place of the first file that has one. Only the end of a path counts: a build's folder is any."""
    ends = ("/".join(file.split("/")[-2:]) for file in files)
    return next((place for end in ends for place in _PLACES if re.search(place.files, end)), None)
