"""The readers, on the project's own fixtures. tests/support/hardware.py makes its trees of sysfs."""

import pytest

from orchestrator.hardware import tools
from orchestrator.health import smi
from orchestrator.node.protocol.facts import Card
from tests.support.samples import fixture

BOTH = ("192.0.2.7/24", "2001:db8::7/64")


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (
            "net-tools-2",
            [
                ("br-lab", "ethernet", False, 1500, ("198.51.100.1/25",)),
                ("ibp7s0", "infiniband", True, 4092, BOTH),
                ("lo", "loopback", True, 16436, ("127.0.0.1/8",)),
            ],
        ),
        ("net-tools-1-and-busybox", [("eno3", "ethernet", True, 9000, BOTH), ("eno3.40", "ethernet", False, 1496, ())]),
        ("net-tools-1-french", [("eno3", "ethernet", True, 9000, BOTH)]),
    ],
)
def test_ifconfig(layout, expected):
    nics = tools.ifconfig(fixture(f"ifconfig/{layout}.txt"))
    assert [(nic.name, nic.kind, nic.up, nic.mtu, nic.addresses) for nic in nics] == expected


def test_ibv_devices():
    found = tools.ibv_devices(fixture("ibv_devices.txt"))
    assert found == {"ibp7s0": "02005e0300100007", "rocep9s0": "02005e0300100009"}


def test_ibv_devinfo():
    ports = tools.ibv_devinfo(fixture("ibv_devinfo.txt"))
    assert [(port.name, port.state, port.phys_state, port.link_layer, port.mtu, port.rate_gbps) for port in ports] == [
        ("ibp7s0:1", "DOWN", "Polling", "InfiniBand", 4096, 400),
        ("rocep9s0:1", "ACTIVE", "LinkUp", "Ethernet", 2048, 100),
    ]
    routable = [(gid.index, gid.version, gid.ipv4) for port in ports for gid in port.gids if gid.ipv4]
    assert routable == [(2, 1, "192.0.2.9"), (3, 2, "192.0.2.9")]


def test_nvidia_query_with_units_and_a_missing_value():
    text = fixture("nvidia-smi/query.csv")
    (gpu,) = tools.nvidia_gpus(text)
    assert (gpu.model, gpu.memory_bytes, gpu.pci_path) == ("NVIDIA L40S", 46068 << 20, ("0000:3b:00.0",))
    assert smi.nvidia_smi(text) == [
        Card("NVIDIA L40S", memory_total=46068 << 20, uncorrectable=3, watts=82, pci="0000:3b:00.0")
    ]


def test_nvidia_topology():
    assert tools.nvidia_topology(fixture("nvidia-smi/topo.txt")) == {
        0: tools.NvidiaPlace({1: "NV4"}, {"ibp7s0": "PXB", "rocep9s0": "SYS"}, "0-11,24-35", 0),
        1: tools.NvidiaPlace({0: "NV4"}, {"ibp7s0": "SYS", "rocep9s0": "PIX"}, "12-23,36-47", 1),
    }


def test_rocminfo_gives_only_the_gpus():
    assert smi.rocminfo(fixture("rocminfo.txt")) == [Card("AMD Instinct MI355X", "gfx950")]


def test_rocm_smi_in_both_spellings():
    assert smi.rocm_smi(fixture("rocm-smi.json")) == [
        Card("AMD Instinct MI250X", memory_total=68702699520, temperature=47),
        Card("AMD Instinct MI250X", "gfx90a", temperature=43),
    ]


def test_amd_smi():
    found = smi.amd_smi(fixture("amd-smi-static.json"))
    assert found == [Card("AMD Instinct MI325X", "gfx942", memory_total=262128 << 20, slows_at=95)]
