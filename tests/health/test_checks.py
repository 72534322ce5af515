"""Each check fires on the one node of three that is spoilt, and is quiet on the healthy ones."""

import struct
from dataclasses import replace

import pytest

from orchestrator.cli.views import doctor as doctor_view
from orchestrator.health import checks, network
from orchestrator.health.inside import JobEnvironment
from orchestrator.health.model import Finding
from orchestrator.inventory.model import Container, Job, Node
from orchestrator.node.hardware import cards, health
from orchestrator.node.protocol.facts import Card, ToolOutput
from orchestrator.node.protocol.health import GpuDirect, ImageState, NvSwitches
from orchestrator.plan.facts import Facts, Gid, Nic
from orchestrator.plan.planner import Planner
from orchestrator.plan.proof import ProbeTrial
from tests.health import kit
from tests.health.kit import GIB, SAID, both, card, extra, facts, host, last, own, said, torch, view
from tests.support import CHECKOUT, hardware


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return kit.observations(hardware.mi300x(gpus=2, hcas=2), tmp_path_factory.mktemp("node"))


def python(ending="", **reports):
    return own(inside=JobEnvironment("", dict(SAID), reports, ending))


def tool(code, text=""):
    return extra(tools={"rocm-smi": ToolOutput(code, text)})


def direct(*clients, **found):
    return extra(gpudirect=GpuDirect(*clients, **found))


def classes(*forced):
    return extra(traffic_classes={f"mlx5_{n}:1": number for n, number in enumerate(forced)})


def fabric(second):
    return extra(nvswitches=NvSwitches(4, True, [("Completed", "Success"), second]))


BOTH_TAKE = {"mlx5_0": True, "mlx5_1": True}
NO_GPUS = both(facts(gpus=()), extra(cards=[]))
SHUT_OUT = own(inside=JobEnvironment("setup failed with exit code 1"))
NO_WORKDIR = both(host(workdir_exists=False), own(inside=JobEnvironment("bash: cd: x: No such file or directory")))
NO_SCRIPT = own(inside=JobEnvironment("bash: README.md: No such file or directory"))
ON_RAIL_0 = (Gid(3, "0000:0000:0000:0000:0000:ffff:c0a8:0063", 2),)
IMAGE = Job(container=Container(image="train"))


def sourcing(path):
    return own(job=Job(sync=("README.md",), base_dir=str(CHECKOUT), setup=f"source {path}"))


ODD = [
    ("gpu-driver", both(NO_GPUS, host(amdgpu_loaded=False)), "fail", "amdgpu driver is not loaded"),
    ("gpu-tools", tool(None), "warn", "rocm-smi hangs"),
    ("gpu-tools", tool(1, "Unable to load the library\nmore"), "warn", "fails: Unable to load the library"),
    ("gpu-tools", extra(tools={}), "skipped", "rocm-smi"),
    ("gpu-access", both(view(devices={}), host(groups=("video",))), "fail", "alice is not in the group render"),
    ("gpu-access", last("gpus", device="/dev/dri/renderD200"), "warn", "/dev/dri/renderD200, for GPU 1 (0000:"),
    ("gpu-access", view(devices=None), "skipped", "could not be read"),
    ("rocm-support", last("gpus", target="gfx906"), "warn", "gfx906 is not supported by ROCm 6.3"),
    ("rocm-support", last("gpus", target="gfx950"), "warn", "gfx950 is not supported by ROCm 6.3"),
    ("rocm-support", host(os_version="20.04"), "warn", "ubuntu 20.04 is not supported"),
    ("rocm-support", host(kernel="5.4.0"), "warn", "older than the 6.8"),
    ("rocm-support", both(torch(hip="11.0.1"), last("gpus", target="gfx1300")), "skipped", "ROCm 11.0 is not in"),
    ("rocm-support", both(torch(rocm="10.0.0"), host(os_id="rhel", os_version="9.7")), "warn", "by ROCm 10.0"),
    ("rocm-support", both(torch(hip=None), host(rocm_version="")), "skipped", "no ROCm"),
    ("gpu-count", last("gpus"), "warn", "1 x AMD Instinct MI300X, where gpu[1,3] have 2 x"),
    ("gpu-count", extra(on_bus={"0000:2b:00.0": ("amd", "")}), "fail", "0000:2b:00.0"),
    ("gpu-partition", last("gpus", partition="CPX"), "warn", "CPX mode"),
    ("gpu-partition", card(memory_partition="NPS4"), "warn", "NPS4"),
    ("gpu-ecc", card(uncorrectable=2), "fail", "GPU 1"),
    ("gpu-ecc", card(uncorrectable=None), "skipped", "reading"),
    ("gpu-temperature", card(temperature=98), "warn", ") at up to 98 C"),
    ("gpu-pcie", card(lanes=8), "warn", "GPU 1"),
    ("gpu-memory", both(card(memory_used=90 * GIB), extra(holders=["vllm"])), "warn", "of GPU 1 ("),
    ("gpu-memory", both(card(memory_used=90 * GIB), extra(holders=["vllm"])), "warn", "is held by vllm"),
    ("gpu-memory", extra(runs=["sft-1a2b"]), "warn", "live run sft-1a2b"),
    ("memlock", said(memlock="8192"), "warn", "8 MiB"),
    ("memlock", said(memlock="64", capabilities="000001ffffffffff", users="1"), "warn", "64 KiB"),
    ("memlock", SHUT_OUT, "skipped", "could not be entered"),
    ("shm", said(shm="4096 16384 16384"), "warn", "only 64 MiB"),
    ("shm", said(shm="4096 99999999 10"), "warn", "nearly full"),
    ("numa-balancing", host(numa_balancing=True), "warn", "is on"),
    ("numa-balancing", host(numa_balancing=None), "skipped", "does not show"),
    ("iommu", host(kernel_cmdline="ro amd_iommu=on"), "warn", "iommu=pt"),
    ("iommu", host(kernel_cmdline="iommu=pt iommu=nopt"), "warn", "iommu=pt"),
    ("acs", extra(acs={"0000:10:01.0": True}), "warn", "1 PCIe bridge"),
    ("acs", extra(acs={"0000:10:01.0": None}), "skipped", "root"),
    ("disk", said(disk="4096 99999999 1000000 xfs"), "warn", "3 GiB free"),
    ("disk", host(state_dir_free_bytes=4096), "warn", "logs"),
    ("workdir", said(disk="4096 99999999 99999999 tmpfs"), "warn", "in memory"),
    ("workdir", said(mount="/mnt", temporary="yes"), "warn", "scratch disk"),
    ("workdir", both(said(mount="/", disk="1 1 1 overlayfs"), extra(mounts=["/root/autodl-tmp"])), "warn", "container"),
    ("clock", own(clock_offset=-95.0), "warn", "1m35s behind"),
    ("logind", host(remove_ipc=True), "warn", "RemoveIPC"),
    ("logind", host(kill_user_processes=True), "warn", "KillUserProcesses"),
    ("compiler", said(compiler=""), "warn", "no C compiler"),
    ("compiler", said(compiler="gcc 8.5.0"), "warn", "GCC 9"),
    ("rdma-state", last("hcas", state="DOWN"), "warn", "mlx5_1 DOWN"),
    ("rdma-state", last("hcas", state="INIT"), "warn", "subnet manager"),
    ("rdma-rate", last("hcas", rate_gbps=100.0), "warn", "mlx5_1 at 100 Gb/s, where other nodes have 400"),
    ("rdma-gids", last("hcas", gids=(Gid(1, "fe80" + ":0001" * 7, 2),)), "warn", "mlx5_1"),
    ("rdma-gids", last("hcas", gids=()), "skipped", "GID table"),
    ("rdma-errors", extra(counters={"mlx5_0:1": {"symbol_error": 65535}}), "warn", "mlx5_0 has symbol_error 65535"),
    ("rdma-errors", extra(counters={"mlx5_0:1": {"to_retransmits": 10**6}}), "warn", "to_retransmits 1000000"),
    ("rdma-errors", extra(counters={"mlx5_0:1": {"req_tx_retry_excd_err": 5000}}), "warn", "excd_err 5000"),
    ("rdma-errors", extra(counters={f"mlx5_{n}:1": {"rx_pkts": 9} for n in (0, 1)}), "skipped", "that orch knows"),
    ("rdma-traffic-class", classes(None, None), "warn", "traffic class 0, where gpu[1,3] have traffic class 106"),
    ("rdma-traffic-class", classes(106, 160), "warn", "106 on mlx5_0 and 160 on mlx5_1"),
    ("rdma-traffic-class", said(**{"env.NCCL_IB_TC": "160"}), "warn", "NCCL_IB_TC=160 has no effect"),
    ("gpudirect", direct(dma_buf={**BOTH_TAKE, "mlx5_1": False}), "warn", "mlx5_1 cannot register a DMA-BUF"),
    ("gpudirect", direct(["nv_mem"], kernel_lacks=["CONFIG_PCI_P2PDMA"]), "warn", "CONFIG_PCI_P2PDMA"),
    ("gpudirect", direct(dma_buf=BOTH_TAKE), "warn", "this RCCL leaves DMA-BUF off"),
    ("gpudirect", both(direct(), said(**{"env.NCCL_DMABUF_ENABLE": "0"})), "warn", "NCCL_DMABUF_ENABLE=0"),
    ("gpudirect", direct(takes_peer_memory=True), "skipped", "lists no client"),
    ("gpudirect", both(direct(), torch(collective="2.27.7")), "skipped", "could not ask"),
    ("fabric-manager", fabric(("In Progress", "")), "fail", ") did not join the NVSwitch fabric (In Progress)"),
    ("fabric-manager", fabric(("Completed", "Insufficient Resources")), "fail", "(Insufficient Resources)"),
    ("fabric-manager", both(extra(nvswitches=NvSwitches(6)), torch(gpus=0)), "warn", "no Fabric Manager"),
    ("gpu-pcie", extra(cards=[Card(lanes=4, most_lanes=16)]), "warn", "lost lanes"),
    ("rdma-errors", extra(counters={}), "skipped", "no counters"),
    ("rdma-rails", last("hcas"), "warn", "1 RoCE port, where gpu[1,3] have 2"),
    ("rdma-rails", last("hcas", gids=ON_RAIL_0), "warn", "on 192.168.0.0/24, where most nodes have it on 192.168.1.0"),
    ("rdma-verbs", view(verbs=()), "warn", "fall back to TCP sockets"),
    ("rdma-verbs", view(verbs=None), "skipped", "ibv_devices"),
    ("environment", SHUT_OUT, "fail", "setup failed"),
    ("environment", NO_WORKDIR, "fail", "workdir is missing"),
    ("environment", both(NO_WORKDIR, NO_SCRIPT, sourcing("README.md")), "skipped", "first sync"),
    ("environment", both(NO_WORKDIR, NO_SCRIPT, sourcing("/opt/README.md")), "fail", "No such file"),
    ("environment", own(container=ImageState("", "no container engine works", "Start it.")), "fail", "engine"),
    ("torch", python(absent=True), "fail", "no torch"),
    ("torch", both(python(absent=True), own(job=Job())), "skipped", "no torch"),
    ("torch", python(error="OSError: libamdhip64.so"), "fail", "libamdhip64"),
    ("torch", python("exit code 139", vllm=""), "fail", "exit code 139"),
    ("torch", torch(hip=None, cuda="12.4"), "fail", "CUDA build"),
    ("torch", SHUT_OUT, "skipped", "could not be entered"),
    ("torch-gpus", torch(gpus=0), "fail", "0 of 2 GPUs"),
    ("torch-gpus", torch(targets=["gfx1100"]), "warn", "no kernels for gfx942"),
    ("compute", torch(results=["", "a matrix product came out wrong"]), "fail", "): a matrix"),
    ("compute", torch(results=[""]), "fail", ") never gave a result"),
    (
        "compute-speed",
        kit.timing(tflops=400.0),
        "warn",
        "matrices at 400 TFLOPS, where its equals reach 620",
    ),
    ("compute-speed", kit.timing(copy=2000.0), "warn", "copies memory at 2000 GB/s"),
    ("compute-speed", kit.timing(error="HIP error"), "fail", "failed under load: HIP error"),
    ("compute-agreement", kit.timing(digest="wrong"), "fail", "differs from that of equal GPUs"),
    ("compute-agreement", kit.timing(steady=False), "fail", "the same work gave different results"),
    ("compute", extra(runs=["sft-1a2b"]), "skipped", "left alone"),
    ("vllm", torch(vllm="0.9.2"), "fail", "0.9.2"),
    ("vllm", torch(vllm=""), "fail", "not installed"),
    ("variables", said(**{"env.ROCBLAS_LAYER": "3"}), "warn", "ROCBLAS_LAYER=3"),
    ("variables", said(**{"env.HIP_LAUNCH_BLOCKING": "1"}), "warn", "HIP_LAUNCH_BLOCKING=1"),
    ("same-kernel", host(kernel="6.8.0-51"), "warn", "6.8.0-51, where gpu[1,3] have kernel 6.8.0-45"),
    ("same-driver", host(amdgpu_version="6.8.5"), "warn", "6.8.5"),
    ("same-rocm", host(rocm_version="6.2.4"), "warn", "6.2.4"),
    ("same-vbios", card(firmware="113-OLD"), "warn", "113-OLD"),
    ("same-firmware", last("hcas", firmware="28.39.1002"), "warn", "28.39.1002"),
    ("same-torch", torch(version="2.5.1"), "warn", "torch 2.5.1"),
    ("same-torch", SHUT_OUT, "skipped", "could not be read"),
    ("same-rccl", torch(collective="2.20.5"), "warn", "RCCL 2.20.5"),
    ("same-image", own(container=ImageState("bbbb")), "warn", "image bbbb"),
    (
        "same-settings",
        said(**{"env.NCCL_PROTO": "Simple"}),
        "warn",
        "NCCL_PROTO=Simple, where gpu[1,3] have no NCCL_PR",
    ),
    ("same-settings", view(conf={"/etc/rccl.conf": {"NCCL_ALGO": "Ring"}}), "warn", "NCCL_ALGO=Ring"),
    ("same-code", said(revision="fedcba987654 4294967295 0"), "warn", "commit fedcba987654"),
    ("same-code", said(revision="0123456789ab 1234 56"), "warn", "with edits"),
]

HARMLESS = [
    ("rocm-support", host(os_id="rhel", os_version="8.10", kernel="4.18.0-553")),
    ("rocm-support", both(torch(hip="7.2.1"), last("gpus", target="gfx950"))),
    ("gpu-access", host(groups=())),
    ("gpu-temperature", card(temperature=98, slows_at=110)),
    ("gpu-memory", card(memory_used=297611264)),
    ("memlock", said(memlock="8192", capabilities="000001ffffffffff", users="4294967295")),
    ("iommu", host(kernel_cmdline="amd_iommu=off")),
    ("acs", both(extra(acs={"0000:10:01.0": True}), host(virtual=True))),
    ("iommu", host(kernel_cmdline="ro", virtual=True)),
    ("iommu", host(kernel_cmdline="iommu.passthrough=1")),
    (
        "rocm-support",
        both(torch(hip="7.14.1"), host(os_version="26.04", kernel="7.0.0"), last("gpus", target="gfx1151")),
    ),
    ("gpudirect", both(direct(dma_buf=BOTH_TAKE), torch(collective="2.27.7"))),
    ("gpudirect", both(direct(dma_buf=BOTH_TAKE), said(**{"env.NCCL_DMABUF_ENABLE": "1"}))),
    ("gpudirect", both(direct(), said(**{"env.NCCL_NET_GDR_LEVEL": "LOC"}))),
    ("fabric-manager", extra(nvswitches=NvSwitches(0, False, [("Completed", "Success")] * 2))),
    ("fabric-manager", extra(nvswitches=NvSwitches(0, False, [("", ""), ("Not Supported", "")]))),
    ("fabric-manager", extra(nvswitches=NvSwitches(6, False))),
    ("rdma-traffic-class", classes(104, 106)),
    ("rdma-traffic-class", both(classes(None, None), said(**{"env.NCCL_IB_TC": "106"}))),
    ("logind", host(remove_ipc=True, linger=True)),
    ("clock", own(clock_offset=0.4)),
    ("rdma-state", lambda n: facts(hcas=(*n.facts.hcas, replace(n.facts.hcas[0], device="mlx5_9", state="DOWN")))(n)),
    ("variables", said(**{"env.HIP_LAUNCH_BLOCKING": "0"})),
    ("same-settings", said(**{"env.NCCL_SOCKET_IFNAME": "=eth7", "env.NCCL_DEBUG": "INFO"})),
]


def spoilt(healthy, check, change):
    nodes = kit.three(healthy)
    for node in nodes if check == "same-image" else ():
        own(job=IMAGE, container=ImageState("aaaa"))(node)
    change(nodes[1])
    return kit.findings(nodes, check)


@pytest.mark.parametrize(("check", "change", "level", "words"), ODD, ids=[f"{row[0]}: {row[3]}" for row in ODD])
def test_a_check_names_the_odd_node_and_passes_the_others(healthy, check, change, level, words):
    found = spoilt(healthy, check, change)
    [odd] = [finding for finding in found if finding.level != "ok"]
    assert (odd.level, odd.nodes) == (level, ("gpu2",))
    assert words in odd.message
    assert odd.fix or level == "skipped"
    assert {"gpu1", "gpu3"} <= {name for finding in found if finding.level == "ok" for name in finding.nodes}


@pytest.mark.parametrize(("check", "change"), HARMLESS, ids=[row[0] for row in HARMLESS])
def test_what_only_looks_odd_passes(healthy, check, change):
    assert {finding.level for finding in spoilt(healthy, check, change)} == {"ok"}


def test_rdma_that_the_user_turned_off_is_not_held_against_a_node(healthy):
    [node] = nodes = kit.three(healthy)[:1]
    both(said(memlock="64"), view(verbs=()), last("hcas", gids=(Gid(1, "fe80" + ":0001" * 7, 2),)))(node)
    node.plan = Planner([Node("gpu1", "gpu1", hcas=())], Job(), {"gpu1": node.facts}).plan({"main": 29500})["gpu1"]
    assert {finding.level for finding in checks.findings(nodes, {})} == {"ok"}


def test_the_table_above_covers_every_check_of_single_nodes():
    assert {row[0] for row in ODD} == {name for area in checks.AREAS.values() for name in area if area[name].run}


def test_healthy_nodes_pass_everything_in_one_finding_a_check(healthy):
    found = checks.findings(kit.three(healthy), {})
    assert {(finding.level, finding.nodes) for finding in found} == {("ok", ("gpu1", "gpu2", "gpu3"))}


def test_of_two_nodes_the_one_with_fewer_gpus_is_odd(healthy):
    nodes = kit.three(healthy)[:2]
    last("gpus")(nodes[0])
    assert [f.nodes for f in kit.findings(nodes, "gpu-count") if f.level == "warn"] == [("gpu1",)]


@pytest.mark.parametrize(
    ("check", "row", "level"),
    [
        ("gpu-ecc", "0, H100, 81559, 0, 40, 3, 96.00, Disabled, 16, 16", "fail"),
        ("gpu-ecc", "0, H100, 81559, 0, 40, 0, 96.00, Disabled, 16, 16", "ok"),
        ("gpu-ecc", "0, RTX 4090, 24564, 0, 40, [N/A], 95.02, [N/A], 16, 16", "skipped"),
        ("gpu-temperature", "0, H100, 81559, 0, 88, 0, 96.00, Disabled, 16, 16", "warn"),
        ("gpu-partition", "0, H100, 81559, 0, 40, 0, 96.00, Enabled, 16, 16", "warn"),
        ("gpu-memory", "0, H100, 81559, 70000, 40, 0, 96.00, Disabled, 16, 16", "warn"),
        ("torch", "", "fail"),
    ],
)
def test_nvidia_gpus_get_the_same_checks(tmp_path, check, row, level):
    node = kit.observations(hardware.h100(gpus=1, hcas=0), tmp_path)
    extra(tools={"nvidia-smi": ToolOutput(0, row)})(node)
    assert [finding.level for finding in kit.findings([node], check)] == [level]


def test_the_kernels_readings_reach_the_checks(tmp_path):
    node = hardware.mi300x(gpus=2, hcas=1)
    node.gpus[1] = replace(node.gpus[1], uncorrectable=4, celsius=99, memory_used=50 * GIB, pcie_width=4)
    node.hcas[0].counters = {"link_downed": 40}
    found = checks.findings([kit.observations(node, tmp_path)], {})
    fired = {finding.check for finding in found if finding.level in ("warn", "fail")}
    assert fired == {"gpu-ecc", "gpu-temperature", "gpu-memory", "gpu-pcie", "rdma-errors"}


@pytest.mark.parametrize(("control", "length", "state"), [(0x1D, 4096, True), (0, 4096, False), (0x1D, 64, None)])
def test_acs_is_read_from_a_bridges_configuration(tmp_path, control, length, state):
    hardware.mi300x(gpus=1, hcas=0).build(tmp_path)
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x0001 | 0x148 << 20)
    struct.pack_into("<IHH", config, 0x148, 0x000D, 0x1F, control)
    (tmp_path / "sys/devices/pci0000:10/0000:10:01.0/config").write_bytes(config[:length])
    assert cards.acs(str(tmp_path))["0000:10:01.0"] is state


def test_processes_with_a_gpu_open_are_named(tmp_path):
    (tmp_path / "sys/class/kfd/kfd/proc/77").mkdir(parents=True)
    (tmp_path / "proc/77").mkdir(parents=True)
    (tmp_path / "proc/77/comm").write_text("vllm\n")
    assert health.kernel(str(tmp_path)).holders == ["vllm"]


def probed(lost, mtus=(9000,) * 4):
    names = [f"gpu{n}" for n in range(1, 5)]
    nics = {name: Nic("eth0", (f"10.0.0.{n + 1}/24",), mtu=mtus[n]) for n, name in enumerate(names)}
    known = {name: Facts(name, (nic,)) for name, nic in nics.items()}
    proofs = Planner([Node(name, name) for name in names], Job(), known, every_pair=True).contest.proofs
    return names, proofs, {leg: ProbeTrial("silent" if lost(leg) else "ok") for leg in proofs[0].legs}


@pytest.mark.parametrize(
    ("lost", "blamed", "words"),
    [
        (lambda leg: leg.target == "gpu3", ["gpu3"], "cannot be reached from gpu[1-2,4] on 10.0.0.0/24"),
        (lambda leg: leg.source == "gpu3", ["gpu3"], "cannot reach gpu[1-2,4]"),
        (lambda leg: "gpu1" in leg, ["gpu1"], "is cut off from gpu[2-4]"),
        (lambda leg: leg[:2] == ("gpu2", "gpu4"), ["gpu4"], "cannot be reached from gpu2"),
        (lambda leg: True, ["gpu1", "gpu2", "gpu3", "gpu4"], "no pair connects"),
    ],
)
def test_lost_probes_are_laid_on_the_fewest_nodes(lost, blamed, words):
    answers = list(network.pairs(*probed(lost)))
    assert [name for name, _ in answers] == blamed
    assert all(answer.level == "fail" and words in answer.message for _, answer in answers)


def test_the_node_with_another_mtu_is_named(healthy):
    _, proofs, _ = probed(lambda leg: False, mtus=(9000, 1500, 9000, 9000))
    levels = {name: answer.level for name, answer in network.mtu(kit.three(healthy), proofs)}
    assert levels == {"gpu1": "ok", "gpu2": "warn", "gpu3": "ok"}


def test_one_odd_host_of_64_stands_out_at_80_columns():
    names = [f"gpu{n:02}" for n in range(1, 65)]
    found = [
        Finding("gpu-count", "ok", tuple(name for name in names if name != "gpu17"), "8 GPUs"),
        Finding("gpu-count", "warn", ("gpu17",), "7 GPUs\x1b]0;title\x07", "Look. " * 11 + "`orch play rocm`"),
        Finding("shm", "ok", tuple(names), "1 TiB"),
    ]
    lines = list(doctor_view.lines(found, names, 80))
    assert {"gpu[01-16,18-64] ok", "gpu17: 7 GPUs", "`orch play rocm`"} <= {line.strip() for line in lines}
    assert len(lines) < 10
    assert max(map(len, lines)) <= 80
