"""Simulated GPUs and HCAs: the files that their drivers show, and stand-ins for their tools.

Describe a node with `Hardware`, or start from a preset and change its fields. Then pass it to a test host as
`hardware=`, or `build` it under a plain folder.
"""

import json
import os
import stat
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import sysfs
from .base import write, write_program

GIB = 2**30


@dataclass
class Gpu:
    vendor: str = "amd"  # or "nvidia"
    name: str = "AMD Instinct MI300X"
    device_id: int = 0x74A1
    gfx: int = 90402
    memory: int = 192 * GIB
    memory_used: int = 0
    busy: int = 0
    celsius: int = 40
    watts: int = 140
    uncorrectable: int = 0
    partition: str = "SPX"  # DPX, QPX and CPX show one card as 2, 4 and 8 GPUs
    xgmi: bool = True
    numa: int = 0
    switch: int = 0  # devices with the same number share a PCIe switch
    pcie_width: int = 16


@dataclass
class Hca:
    name: str
    link_layer: str = "Ethernet"  # or "InfiniBand"
    state: str = "ACTIVE"  # or DOWN, INIT, ARMED
    rate: int = 400
    network: str | None = None  # on a host that has this network, its NIC and address replace the next two
    netdev: str | None = None
    address: str | None = None  # `{node}` stands for the node's number
    gids: dict[int, tuple[str, str]] | None = None  # index: (address, type); left out, as the kernel fills them
    subnet_prefix: str = "fe80::"
    sm_lid: int = 1
    counters: dict[str, int] = field(default_factory=dict)
    firmware: str = "28.41.1000"
    driver: str = "mlx5_core"
    opens: bool = True  # whether ibv_devices lists it
    numa: int = 0
    switch: int = 0
    pcie_width: int = 16


@dataclass
class Hardware:
    gpus: list[Gpu] = field(default_factory=list)
    hcas: list[Hca] = field(default_factory=list)
    driver_version: str = "6.10.5"

    def hca(self, name):
        return {hca.name: hca for hca in self.hcas}[name]

    def build(self, root, node=11):
        """Write sys/, dev/ and proc/ under `root`, and the tools into `root`/bin. Returns `root`."""
        root = Path(root)
        for path, content in sysfs.tree(self, node).items():
            _create(root / path.lstrip("/"), content)
        self._write_tools(root / "bin", node)
        return root

    def install(self, host):
        """Show this hardware on a test host. Its containers see the devices, but the kernel's own /sys."""
        assert host.namespace
        node = next(iter(host.links.values())).seat + 11
        wired = replace(self, hcas=[_wired(hca, host) for hca in self.hcas])
        for path, content in sysfs.tree(wired, node).items():
            path = Path(path)
            if path.parts[1] == "sys":
                _create(host.own_sysfs(path.parent) / path.name, content)
            else:
                _create(host.layer(path), content, devices=True)
        host.make_private("/dev")
        if host.layer("/proc/driver").exists():
            host.bind(host.layer("/proc/driver"), "/proc/driver")
        wired._write_tools(host.bin, node)

    def _write_tools(self, folder, node):
        if self.hcas:
            rows = [("device          ", "   node GUID"), ("------          ", "-" * 16)]
            rows += [(hca.name, f"{sysfs.guid(node, n):016x}") for n, hca in enumerate(self.hcas) if hca.opens]
            table = "".join(f"    {name:<16}\t{guid}\n" for name, guid in rows)
            write_program(folder / "ibv_devices", f"cat <<'END'\n{table}END")
        if cards := [self._card(n, gpu, node) for n, gpu in enumerate(self.gpus) if gpu.vendor == "nvidia"]:
            write(folder / "nvidia-smi.json", json.dumps(cards, indent=1))
            script = Path(__file__).with_name("nvidia_smi.py").read_text()
            write_program(folder / "nvidia-smi", f"#!/usr/bin/env python3\n{script}")

    def _card(self, number, gpu, node):
        return {
            "index": number,
            "count": len(self.gpus),
            "name": gpu.name,
            "uuid": sysfs.nvidia_uuid(node, number),
            "pci.bus_id": "0000" + sysfs.gpu_address(self, number).upper(),
            "driver_version": self.driver_version,
            "compute_cap": "9.0",
            "persistence_mode": "Enabled",
            "memory.total": [gpu.memory >> 20, "MiB"],
            "memory.used": [gpu.memory_used >> 20, "MiB"],
            "memory.free": [(gpu.memory - gpu.memory_used) >> 20, "MiB"],
            "utilization.gpu": [gpu.busy, "%"],
            "temperature.gpu": gpu.celsius,
            "power.draw": [f"{gpu.watts:.2f}", "W"],
            "pcie.link.width.current": gpu.pcie_width,
            "pcie.link.width.max": 16,
            "ecc.errors.uncorrected.volatile.total": gpu.uncorrectable,
        }


def _wired(hca, host):
    if link := host.links.get(hca.network):
        return replace(hca, netdev=link.nic, address=link.address)
    return hca


def _create(path, content, devices=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        path.unlink()
    if isinstance(content, sysfs.Symlink):
        path.symlink_to(content.target)
    elif content is sysfs.FOLDER:
        path.mkdir(exist_ok=True)
    elif content is not sysfs.DEVICE:
        write(path, f"{content}\n")
    elif devices:
        os.mknod(path, stat.S_IFCHR, os.stat("/dev/null").st_rdev)
        path.chmod(0o666)
    else:
        write(path, "", 0o666)


def _place(number):
    return {"numa": number // 4 % 2, "switch": number % 8}


def mi300x(gpus=8, hcas=8):
    """MI300X cards on XGMI, each beside a 400 Gb/s RoCE HCA. `mlx5_N` is on the network `railN` (see RAILS)."""
    return Hardware(
        [Gpu(**_place(n)) for n in range(gpus)],
        [
            Hca(f"mlx5_{n}", network=f"rail{n}", netdev=f"rail{n}", address=f"192.168.{n}.{{node}}", **_place(n))
            for n in range(hcas)
        ],
    )


def h100(gpus=8, hcas=8):
    """H100 cards, each beside a 400 Gb/s InfiniBand HCA."""
    return Hardware(
        [Gpu("nvidia", "NVIDIA H100 80GB HBM3", 0x2330, memory=81559 << 20, **_place(n)) for n in range(gpus)],
        [Hca(f"mlx5_{n}", "InfiniBand", **_place(n)) for n in range(hcas)],
        driver_version="550.90.07",
    )
