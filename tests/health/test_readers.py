"""The vendors' tools are read as they really print, and torch is asked in a way that finds a wrong result."""

import gzip
import json
import subprocess
import sys

import pytest

from orchestrator.health import inside, smi, torch_probe
from orchestrator.health.observations import Observations
from orchestrator.inventory.model import Job
from orchestrator.node.hardware import cards, hcas, health, host
from orchestrator.node.protocol.facts import Card
from orchestrator.plan.facts import Facts
from orchestrator.remote.commands import Completed
from tests.health import fake_torch, kit
from tests.support import hardware
from tests.support.base import write

READERS = {"rocminfo": smi.rocminfo, "rocm-smi": smi.rocm_smi, "amd-smi": smi.amd_smi, "nvidia-smi": smi.nvidia_smi}


@pytest.mark.parametrize(
    ("file", "number", "first"),
    [
        ("rocminfo/apu-gfx1151-npu.txt", 1, {"target": "gfx1151", "model": "Radeon 8060S Graphics"}),
        ("rocminfo/mi210-8gpu-ansi.txt", 8, {"target": "gfx90a", "model": "AMD Instinct MI210"}),
        ("rocminfo/mi25-7gpu.txt", 7, {"target": "gfx900", "model": "Radeon Instinct MI25"}),
        ("rocminfo/mi300x-4gpu.txt", 4, {"target": "gfx942", "model": "AMD Instinct MI300X"}),
        ("rocminfo/rx7900-gfx1100.txt", 1, {"target": "gfx1100", "model": "Radeon RX 7900 XTX"}),
        ("rocm-smi/json-mi100-rocm602.json", 4, {"memory_total": 34342961152, "temperature": 55}),
        ("rocm-smi/json-rx6700xt-rocm430.json", 1, {"memory_total": 12868124672, "model": "0x1002"}),
        ("rocm-smi/json-vega20.json", 1, {"memory_total": 34342961152, "model": "Radeon Instinct MI50 32GB"}),
        ("amd-smi/static-mi210-gpu_data.json", 1, {"target": "gfx90a", "memory_total": 65520 << 20, "slows_at": 100}),
        ("nvidia-smi/query-csv-h100-all-fields.txt", 1, {"model": "NVIDIA H100 80GB HBM3", "uncorrectable": 0}),
    ],
)
def test_captured_output_is_read_as_its_source_says(samples, file, number, first):
    found = READERS[file.partition("/")[0]](samples.read(file))
    assert len(found) == number
    assert {key: getattr(found[0], key) for key in first} == first


def test_of_captured_counters_only_the_flapping_link_is_reported(samples, tmp_path):
    for line in samples.read("sysfs-infiniband/h100-8ib-1bond.txt").splitlines():
        path, _, value = line.partition("\t")
        if "/ports/" in path:
            file = tmp_path / path.lstrip("/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(value)
    node = Observations(Facts("a", hcas=hcas.read(str(tmp_path))), condition=health.kernel(str(tmp_path)))
    assert [finding.message for finding in kit.findings([node], "rdma-errors")] == ["mlx5_1 has link_downed 255"]


@pytest.mark.parametrize("read", READERS.values())
@pytest.mark.parametrize("text", ["", "ERROR:root:Driver not initialized", '{"card0": 1, "gpu_data": 2}', '[{"gpu": '])
def test_text_that_is_no_report_gives_no_cards(read, text):
    assert read(text) == []


@pytest.mark.parametrize(
    "row",
    [
        {
            "temperature": {"edge": "N/A", "hotspot": {"value": 71, "unit": "C"}},
            "ecc": {"total_uncorrectable_count": 2},
        },
        {"temperature": {"hotspot": 71}, "ecc": {"total_uncorrectable": 2}, "mem_usage": "N/A"},
    ],
)
def test_tools_fill_what_the_kernel_leaves_open(row):
    said = {"amd-smi metric": "WARNING: not in the render group\n" + json.dumps([row])}
    [card] = smi.cards([Card(memory_used=0)], said)
    assert (card.memory_used, card.temperature, card.uncorrectable) == (0, 71, 2)


@pytest.mark.parametrize(("faulty", "results"), [("", ["", ""]), ("cuda:1", ["", "a matrix product came out wrong"])])
def test_a_gpu_that_miscalculates_is_found(monkeypatch, faulty, results):
    monkeypatch.setenv("FAKE_TORCH_FAULTY", faulty)
    assert [torch_probe.wrong_result(fake_torch, index) for index in range(2)] == results


def test_the_python_that_the_command_names_is_the_one_asked(tmp_path):
    python = tmp_path / "my venv" / "python"
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    for command in ((str(python), "train.py"), (str(python.with_name("torchrun")), "train.py")):
        python.with_name("torchrun").touch(0o755)
        done = subprocess.run(
            ["bash", "-c", inside.script(Job(command=command), False)], input=b"", capture_output=True
        )
        assert inside.read(Completed(0, done.stdout.decode(), ""), 1, {}).values["python"] == str(python)


def test_a_secret_that_setup_prints_is_not_repeated():
    done = Completed(1, "", "bad token hf_abc\norch: setup failed with exit code 1\n")
    assert inside.read(done, 1, {"HF_TOKEN": "hf_abc"}).trouble == "bad token ***; setup failed with exit code 1"


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({".": "6.3.3-74"}, "6.3.3"),
        ({"core": "7.13.0", "core-7.14": "7.14.0"}, "7.13.0"),
        ({"core-7.9": "7.9.0", "core-7.14": "7.14.0", "core-10.0": "10.0.0"}, "10.0.0"),
        ({}, ""),
    ],
)
def test_rocm_is_found_in_either_layout(tmp_path, versions, expected):
    for folder, version in versions.items():
        write(tmp_path / "opt/rocm" / folder / ".info/version", f"{version}\n")
    assert host.read(str(tmp_path)).rocm_version == expected


@pytest.mark.parametrize(("slot", "lanes"), [((4, 16), (4, 16)), ((16, 16), (16, 16)), ((4, 4), (4, 4))])
def test_lanes_are_counted_at_the_slot_and_not_behind_the_cards_own_bridges(tmp_path, slot, lanes):
    folder = tmp_path
    for vendor, now, most in (("0x1022", *slot), ("0x1002", slot[0], 16), ("0x1002", 16, 16), ("0x1002", 16, 16)):
        folder /= "device"
        for name, value in {"vendor": vendor, "current_link_width": now, "max_link_width": most}.items():
            write(folder / name, f"{value}\n")
    card = cards.amd_condition(str(folder))
    assert (card.lanes, card.most_lanes) == lanes


@pytest.mark.parametrize(
    ("path", "text", "level", "words"),
    [
        ("sys/module/nvidia_peermem/version", "550.54", "ok", "nvidia_peermem"),
        ("sys/kernel/mm/memory_peers/nv_mem/version", "1.3", "ok", "nv_mem"),
        ("sys/kernel/mm/memory_peers/amdkfd/version", "1.0", "warn", "no peer memory"),
        ("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550", "warn", "open kernel"),
        ("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64", "skipped", "ask"),
    ],
)
def test_gpudirect_on_nvidia_follows_the_kernels_files(tmp_path, path, text, level, words):
    node = kit.observations(hardware.h100(gpus=1, hcas=1), tmp_path)
    write(tmp_path / path, text)
    node.condition = health.kernel(str(tmp_path))
    [finding] = kit.findings([node], "gpudirect")
    assert (finding.level, words in finding.message) == (level, True)


def test_the_kernels_options_traffic_classes_and_nvswitches_are_read(tmp_path):
    hardware.mi300x(gpus=1, hcas=3).build(tmp_path)
    for path, text in {
        "sys/class/infiniband/mlx5_0/tc/1/traffic_class": "Global tclass=106\n",
        "sys/class/infiniband/mlx5_1/tc/1/traffic_class": "",
        "proc/driver/nvidia-nvswitch/devices/0000:0c:09.0/information": "",
        "proc/77/comm": "nv-fabricmanage\n",
    }.items():
        write(tmp_path / path, text)
    (tmp_path / "proc/config.gz").write_bytes(gzip.compress(b"CONFIG_PCI_P2PDMA=y\n# CONFIG_DMABUF_MOVE_NOTIFY is not"))
    found = health.kernel(str(tmp_path))
    assert found.traffic_classes == {"mlx5_0:1": 106, "mlx5_1:1": None}
    assert found.gpudirect.kernel_lacks == ["CONFIG_DMABUF_MOVE_NOTIFY"]
    assert (found.nvswitches.number, found.nvswitches.manager_runs) == (1, True)
