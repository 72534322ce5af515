"""A GPU has one number, the one that `gpus` takes, although KFD does not count in the order of the bus."""

import json
from dataclasses import replace

import pytest

from orchestrator.health import smi
from orchestrator.node.gpu_names import name_several
from orchestrator.node.hardware import gauges, gpus, health
from orchestrator.node.protocol.facts import Card, ToolOutput
from orchestrator.node.supervise.job.kernel import KernelWatch
from orchestrator.plan.model import NodePlan
from tests.health import kit
from tests.support import hardware
from tests.support.base import write


@pytest.fixture
def node(tmp_path):
    """Three GPUs, which KFD counts against the order of the bus."""
    machine = hardware.mi300x(gpus=3, hcas=1)
    return kit.observations(replace(machine, gpus=machine.gpus[::-1]), tmp_path)


def folder_of_gpu_0(root):
    addresses = gpus.addresses(str(root))
    assert addresses[0] == max(addresses)
    return root / "sys/bus/pci/devices" / addresses[0]


@pytest.mark.parametrize("counter", ["umc_err_count", "aca_umc"])
def test_doctor_and_the_kernels_evidence_name_a_broken_card_by_that_number(node, tmp_path, counter):
    folder = folder_of_gpu_0(tmp_path)
    watch = KernelWatch([], str(tmp_path))
    watch.begin()
    write(folder / "ras" / counter, "ue: 3\nce: 0\n")
    node.condition = health.kernel(str(tmp_path))
    [finding] = kit.findings([node], "gpu-ecc")
    assert finding.message == f"uncorrectable ECC errors on GPU 0 ({folder.name})"
    assert any(f"of GPU 0 ({folder.name}) rose by 3" in event.line for event in watch.events())


@pytest.mark.parametrize(("used", "level"), [((1, 2), "warn"), ((0, 1), "fail")])
def test_a_broken_card_fails_doctor_only_if_the_job_uses_it(node, tmp_path, used, level):
    write(folder_of_gpu_0(tmp_path) / "ras/umc_err_count", "ue: 3\nce: 0\n")
    node.condition = health.kernel(str(tmp_path))
    node.plan = NodePlan("gpu1", rank=0, address="127.0.0.1", gpus=used)
    assert [finding.level for finding in kit.findings([node], "gpu-ecc")] == [level]


def test_a_gauge_is_at_the_place_of_that_number(node, tmp_path):
    folder = folder_of_gpu_0(tmp_path)
    write(folder / "gpu_busy_percent", "77\n")
    first = gauges.sample(lambda: 0, str(tmp_path)).gpus[0]
    assert (first.use, first.pci) == (77, folder.name)


def test_partitions_of_a_card_are_named_together():
    assert name_several({0: "a", 1: "a", 2: "b", 5: "b"}) == "GPUs 0-1 (a), GPU 2 (b), GPU 5 (b)"


def test_a_tools_readings_go_to_the_card_with_their_address():
    static = [{"bus": {"bdf": "0000:63:00.0"}}, {"bus": {"bdf": "0000:03:00.0"}}]
    metric = [{"temperature": {"hotspot": 99}}, {"temperature": {"hotspot": 40}}]
    outputs = {"amd-smi static": json.dumps(static), "amd-smi metric": json.dumps(metric)}
    cards = smi.cards([Card(pci="0000:03:00.0"), Card(pci="0000:63:00.0")], outputs)
    assert [card.temperature for card in cards] == [40, 99]


def test_amd_smis_zero_is_no_reading_where_the_kernel_has_no_counters():
    [card] = smi.cards([Card()], {"amd-smi metric": json.dumps([{"ecc": {"total_uncorrectable_count": 0}}])})
    assert card.uncorrectable is None


def test_a_failing_rocminfo_is_reported_by_its_cause(node):
    text = "\x1b[37mROCk module is loaded\x1b[0m\nhsa api call failure at: a.cc:1\nCall returned HSA_STATUS_ERROR\n"
    kit.extra(tools={"rocminfo": ToolOutput(8, text)})(node)
    [finding] = kit.findings([node], "gpu-tools")
    assert finding.message == "rocminfo fails: Call returned HSA_STATUS_ERROR"
