"""Real trainers on separate disks lose rank 0's node and its disk, with no controller alive, and end on a spare."""

import re
import shutil
from pathlib import Path

import pytest

from tests.frameworks.jobs import PATIENCE, write_job
from tests.support import wait_for
from tests.support.sandbox import require_namespaces

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1800)]

TRAINERS = Path(__file__).parent / "trainers"
LAST_SAVED_STEP = 6
LAST_STEP = 12
NODES = {"gpu01": {}, "gpu02": {}, "gpu03": {"spare": True}}


@pytest.fixture
def two_hosts_and_a_spare(make_cluster):
    require_namespaces()
    return make_cluster(3)


def output(cluster, attempt):
    lines = cluster.orch("logs", "--json").expect(0).json_lines()
    return "\n".join(f"{line['node']} | {line['text']}" for line in lines if line["attempt"] == attempt)


def status(cluster):
    return cluster.orch("status", "--json").expect(0).json()


def is_safe(cluster, step):
    checkpoint = status(cluster)["checkpoint"]
    return bool(checkpoint) and re.findall(r"\d+", checkpoint["path"])[-1] == str(step)


def lose_rank_0(cluster):
    """Cuts rank 0's power and wipes its disk. Returns once the nodes, left to themselves, have ended the run."""
    wait_for(lambda: not cluster.controller.processes())
    cluster["gpu01"].kill()
    shutil.rmtree(cluster["gpu01"].home)
    wait_for(lambda: not cluster.processes(), timeout=PATIENCE)


def assert_survives(cluster, framework, template, script, checkpoints, env=()):
    """Trains twice, and disturbs the second run just after a save."""
    files = {name: (TRAINERS / name).read_text() for name in (script, "witness.py")}
    job = {"params": {"script": script}, "checkpoints": checkpoints, "restarts": 1, "peer_timeout": 6, "stop_grace": 2}
    write_job(cluster, framework, template, files, env=env, nodes=NODES, **job)
    calm = cluster.orch("up", "--set", "workdir=~/calm", timeout=PATIENCE).expect(0)
    expected = re.findall(r"ends with weights (\w+)", calm.stdout)
    assert len(expected) == 2 and expected[0] == expected[1]

    cluster.orch("up", "-d", "--set", f"env.HOLD_AT={LAST_SAVED_STEP + 1}", timeout=PATIENCE).expect(0)
    wait_for(lambda: output(cluster, attempt=1).count(f"begins step {LAST_SAVED_STEP + 1}") == 2, timeout=PATIENCE)
    wait_for(lambda: is_safe(cluster, LAST_SAVED_STEP))
    lose_rank_0(cluster)

    resumed = output(cluster, attempt=2)
    assert status(cluster)["state"] == "succeeded", resumed
    for node in ("gpu02", "gpu03"):
        steps = [int(step) for step in re.findall(rf"{node} \| .*begins step (\d+)", resumed)]
        assert steps == list(range(LAST_SAVED_STEP + 1, LAST_STEP + 1)), resumed
    assert re.findall(r"ends with weights (\w+)", resumed) == expected


def test_transformers_ends_with_the_same_weights(two_hosts_and_a_spare):
    assert_survives(two_hosts_and_a_spare, "ms-swift", "torchrun", "train_transformers.py", "out/checkpoint-*")


def test_lightning_ends_with_the_same_weights(two_hosts_and_a_spare):
    checkpoints = "lightning_logs/*/checkpoints/*.ckpt"
    assert_survives(two_hosts_and_a_spare, "lightning", "torchrun", "train_lightning.py", checkpoints)


@pytest.mark.parametrize("stage", ["0", "1", "2", "3"])
def test_deepspeed_ends_with_the_same_weights(two_hosts_and_a_spare, stage):
    checkpoints = "out/global_step*"
    assert_survives(two_hosts_and_a_spare, "deepspeed", "deepspeed", "train_deepspeed.py", checkpoints, {"STAGE": stage})


def test_asynchronous_distributed_checkpoints_end_with_the_same_weights(two_hosts_and_a_spare):
    assert_survives(two_hosts_and_a_spare, "lightning", "torchrun", "train_dcp.py", "out/step-*")
