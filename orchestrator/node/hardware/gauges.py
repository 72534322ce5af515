"""How busy the node is at this moment: GPU gauges, and byte counters from which a reader takes rates."""

from __future__ import annotations

import os
from typing import Callable

from .. import sysfs
from ..protocol.facts import Card
from ..protocol.samples import Counters, Gauge, Sample
from . import cards, gpus, nvidia, tools

_MIB = 1 << 20
_NVIDIA_SECONDS = 4.0
_NOT_TRAFFIC = ("lo", "docker", "veth", "br-", "virbr", "cni", "podman", "cali", "flannel", "bonding_masters")


def sample(clock: Callable[[], float], root: str = "") -> Sample:
    """Reads the node's load. Each GPU's gauge is at the place of its number."""
    gauges = [] if gpus.nvidia_addresses(root) else _amd_gauges(root)
    return Sample(clock(), gauges or _nvidia_gauges(), _nics(f"{root}/sys/class"), _rdma(f"{root}/sys/class"))


def _amd_gauges(root: str) -> list[Gauge]:
    loads = {os.path.basename(folder): cards.amd_load(folder) for folder in cards.amd_folders(root)}
    addresses = gpus.addresses(root) or list(loads)
    return [_gauge(loads.get(address, Card()), address, partitions=addresses.count(address)) for address in addresses]


def _gauge(card: Card, address: str, partitions: int = 1) -> Gauge:
    """Returns a GPU's gauge. The kernel measures whole cards, so a partition gets an equal part of memory and power."""

    def part(whole: int | None, unit: int = 1) -> int | None:
        return None if whole is None else whole // partitions // unit

    return Gauge(
        use=card.use,
        memory_used=part(card.memory_used, _MIB),
        memory_total=part(card.memory_total, _MIB),
        temperature=card.temperature,
        power=part(card.watts),
        pci=address,
    )


def _nvidia_gauges() -> list[Gauge]:
    commands = tools.installed({"load": nvidia.query(nvidia.LOAD)}, os.environ)
    answer = tools.start(commands, os.environ, _NVIDIA_SECONDS)().get("load")
    found = nvidia.cards(f"{nvidia.LOAD}\n{answer.text}") if answer else []
    return [_gauge(card, card.pci) for card in found]


def _nics(root: str) -> Counters:
    counters = {}
    for name in sysfs.names(f"{root}/net"):
        folder = f"{root}/net/{name}"
        # A bond or bridge counts its members' bytes again, and a VLAN its parent's.
        stacked = any(entry.startswith("lower_") for entry in sysfs.names(folder))
        if not stacked and not name.startswith(_NOT_TRAFFIC):
            received, sent = (sysfs.natural(f"{folder}/statistics/{way}_bytes") for way in ("rx", "tx"))
            if received is not None and sent is not None:
                counters[name] = received, sent
    return counters


def _rdma(root: str) -> Counters:
    counters = {}
    for device in sysfs.names(f"{root}/infiniband"):
        for port in sysfs.names(f"{root}/infiniband/{device}/ports"):
            folder = f"{root}/infiniband/{device}/ports/{port}"
            received, sent = (sysfs.natural(f"{folder}/counters/port_{way}_data") for way in ("rcv", "xmit"))
            scale = 4  # those count words of four bytes
            if received is None:
                received, sent = (sysfs.natural(f"{folder}/hw_counters/{way}_bytes") for way in ("rx", "tx"))
                scale = 1
            if received is not None and sent is not None:
                counters[f"{device}:{port}"] = received * scale, sent * scale
    return counters
