"""The torch engine over Gloo."""

import pytest

from orchestrator.bench.options import COLLECTIVES
from tests.support import VENV_BIN, VENV_SETUP

# Loading PyTorch is the dear part, so one engine serves every case.
MANY_SWEEPS = """
import json
from dataclasses import replace
from orchestrator.bench import run
from orchestrator.bench.modes import Watcher
from orchestrator.bench.options import COLLECTIVES, Options
from orchestrator.inventory.load import load

options = Options(engine="torch", max_bytes=1 << 18, factor=32, iters=2, warmup=1)
with run.opened(load(), options) as ready:
    for collective, dtype in zip(COLLECTIVES, ["bfloat16", "float", "int8", "double", "half"]):
        ready.engine.options = replace(options, collective=collective, dtype=dtype)
        print(json.dumps(ready.measure(Watcher()).to_json()))
"""
CORRUPTING = """
import torch.distributed as dist
real = dist.broadcast
def broadcast(tensor, source):
    real(tensor, source)
    tensor[0] += dist.get_rank()
dist.broadcast = broadcast
"""


@pytest.mark.namespaces
def test_busbw_is_the_shaped_rate(make_cluster):
    cluster = make_cluster(3)
    for host in cluster:
        host.shape("24mbit")
    cluster.inventory(job={"setup": VENV_SETUP})
    result = cluster.orch("rccl-bench", "-b", "2M", "-e", "2M", "-w", "0", "--json").expect(0).json()
    assert (result["engine"], result["backend"], result["ranks"]) == ("torch", "gloo", 3)
    assert result["rows"][-1]["busbw"] == pytest.approx(24e6 / 8e9, rel=0.2)
    assert not cluster.processes()


def test_every_collective_delivers_the_right_values(local):
    local.inventory(job={"setup": VENV_SETUP}, nodes={"node1": {"nproc_per_node": 1}, "node2": {"nproc_per_node": 10}})
    results = local.run([VENV_BIN / "python", "-c", MANY_SWEEPS]).expect(0).json_lines()
    assert [result["collective"] for result in results] == list(COLLECTIVES)
    for result, factor in zip(results, [20 / 11, 10 / 11, 10 / 11, 1, 10 / 11], strict=True):
        last = result["rows"][-1]
        assert {row["wrong"] for row in result["rows"]} == {0}
        assert last["bytes"] == pytest.approx(1 << 18, abs=88)
        assert last["busbw"] == pytest.approx(last["bytes"] / last["time_us"] / 1e3 * factor, rel=0.01)


def test_wrong_values_are_caught_and_are_no_result(local):
    folder = local.write(
        "broken/sitecustomize.py", "import sys\nif 'exec(' in sys.orig_argv[-1]: import corrupt"
    ).parent
    local.write("broken/corrupt.py", CORRUPTING)
    job = {"setup": VENV_SETUP, "env": {"PYTHONPATH": str(folder)}, "nproc_per_node": 2}
    local.inventory(job=job)
    done = local.orch("rccl-bench", "-l", "node1", "--collective", "broadcast", "-e", "8").expect(1)
    assert "1 value arrived wrong at 8 B" in done.stderr
    assert not local.orch("rccl-bench", "--history", "--json").json()["results"]
