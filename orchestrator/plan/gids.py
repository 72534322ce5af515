"""RoCE addresses: which subnets a port is on, and whether the library needs to be told the GID index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import IPv6Address, ip_interface

from orchestrator.plan.facts import Facts, Gid, HcaPort
from orchestrator.plan.model import Caution
from orchestrator.plan.settings import Member

IPV4, IPV6, LINK_LOCAL = "IPv4", "IPv6", "link-local"
INDEX = "NCCL_IB_GID_INDEX"
_CHOOSES_SINCE = (2, 21, 5)
_CHOOSES_IN_CONTAINERS_SINCE = (2, 26, 2)
_TUNING = ("NCCL_IB_ADDR_FAMILY", "NCCL_IB_ADDR_RANGE", "NCCL_IB_ROCE_VERSION_NUM")


@dataclass(frozen=True)
class GidChoice:
    reason: str
    index: str | None = None
    also: dict[str, str] = field(default_factory=dict)
    warnings: tuple[Caution, ...] = ()


def family(gid: Gid) -> str:
    return IPV4 if gid.ipv4 else LINK_LOCAL if gid.link_local else IPV6


def routable(port: HcaPort, wanted: str) -> list[Gid]:
    return [gid for gid in port.gids if gid.version == 2 and family(gid) == wanted]


def address(gid: Gid) -> str:
    return gid.ipv4 or str(IPv6Address(gid.value))


def subnet(gid: Gid, facts: Facts) -> str:
    """A GID has no prefix length; its interface has. The usual one stands in where that is out of sight."""
    start = f"{address(gid)}/"
    known = (cidr for nic in facts.nics for cidr in nic.addresses if cidr.startswith(start))
    return _network(next(known, start + ("24" if gid.ipv4 else "64")))


@lru_cache(maxsize=4096)
def _network(cidr: str) -> str:
    return str(ip_interface(cidr).network)


def choose(member: Member, ports: Sequence[HcaPort], good: dict[str, list[Gid]]) -> GidChoice:
    """`good` holds, for each port, the RoCE v2 GIDs through which the other nodes are reached."""
    if setting := member.setting(INDEX):
        return GidChoice(setting.reason, setting.value, warnings=_doubts(member, ports, setting.value))
    if any(port.link_layer != "Ethernet" for port in ports):
        return GidChoice("left unset: InfiniBand needs none")
    if tuned := [name for name in _TUNING if member.value(name)]:
        return GidChoice(f"left unset: {tuned[0]} is set, and steers the library's own choice")
    if not all(good.get(port.name) for port in ports):
        return GidChoice("left unset: not every port shows a RoCE v2 GID")
    kind = family(good[ports[0].name][0])
    view = member.facts.job
    version = tuple(int(part) for part in view.library_version.split(".") if part.isdecimal())
    library = f"{view.library} {view.library_version}"
    picks_well = kind == IPV4 and all(routable(port, IPV4)[0] in good[port.name] for port in ports)
    if picks_well and version >= (_CHOOSES_IN_CONTAINERS_SINCE if member.job.container else _CHOOSES_SINCE):
        return GidChoice(f"left unset: {library} picks each port's IPv4 RoCE v2 GID by itself")
    common = set.intersection(*({gid.index for gid in good[port.name]} for port in ports))
    if not common:
        return _without_common_index(member, kind, picks_well, version)
    if kind != IPV4:
        why = "without IPv4 the library would take index 0"
    elif not picks_well:
        why = "the library would take an address that the other nodes do not share"
    elif not version:
        why = "the library's version is unknown, and an old one would take index 0"
    elif version < _CHOOSES_SINCE:
        why = f"{library} would take index 0"
    else:
        why = f"in a container {library} can fail to choose"
    return GidChoice(f"the {kind} RoCE v2 GID of every chosen port; {why}", str(min(common)))


def _without_common_index(member: Member, kind: str, picks_well: bool, version: tuple[int, ...]) -> GidChoice:
    reason = "left unset: the ports need different indexes, which only the library's own choice can give"
    also = {"NCCL_IB_ADDR_FAMILY": "AF_INET6"} if kind == IPV6 else {}
    if version >= _CHOOSES_SINCE and (picks_well or also):
        return GidChoice(reason, also=also)
    fix = "Use NCCL 2.21.5, ROCm 6.3 or newer, or name ports that agree in `hcas`."
    if not picks_well and not also:
        fix = "Give the ports their addresses in the same order, or set NCCL_IB_ADDR_RANGE."
    warning = Caution("no one GID index fits all of the RoCE ports", fix, (member.name,))
    return GidChoice(reason, also=also, warnings=(warning,))


def _doubts(member: Member, ports: Sequence[HcaPort], index: str) -> tuple[Caution, ...]:
    if not index.isdecimal():
        return ()
    typed = [port for port in ports if port.link_layer == "Ethernet" and any(gid.version == 2 for gid in port.gids)]
    wrong = [port.name for port in typed if not any(str(gid.index) == index and gid.version == 2 for gid in port.gids)]
    if not wrong:
        return ()
    message = f"GID index {index} is not a RoCE v2 address on {', '.join(wrong)}"
    return (Caution(message, "Leave the index out, and orch finds each node's.", (member.name,)),)
