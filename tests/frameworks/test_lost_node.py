"""Real trainers on separate disks lose rank 0's node and its disk, with no controller alive, and end on a spare."""

import re
import shutil
from pathlib import Path

import pytest

from tests.frameworks.jobs import MESSAGES, PATIENCE, write_job
from tests.support import wait_for
from tests.support.sandbox import require_namespaces
from tests.templates.kit import provided

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1800)]

TRAINERS = Path(__file__).parent / "trainers"
LAST_SAVED_STEP = 6
LAST_STEP = 12
NODES = {"gpu01": {}, "gpu02": {}, "gpu03": {"spare": True}}


@pytest.fixture
def pool(make_cluster):
    """Two hosts and a spare, with separate disks."""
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
    wait_for(lambda: not cluster.controller.processes(), what="no controller to be alive")
    cluster["gpu01"].kill()
    shutil.rmtree(cluster["gpu01"].home)
    wait_for(lambda: not cluster.processes(), timeout=300, what="the nodes to end the run")


def write_training(cluster, framework, script, checkpoints, *, template=None, env=()):
    """Writes a job that has no `done`, so orch must know the layout. With no template, torchrun starts the script."""
    files = {name: (TRAINERS / name).read_text() for name in (script, "witness.py")}
    write_job(
        cluster,
        framework,
        template,
        {"train.jsonl": MESSAGES, **files},
        env=env,
        nodes=NODES,
        command=script if template else f"torchrun {script}",
        checkpoints=checkpoints,
        restarts=1,
        peer_timeout=6,
        stop_grace=2,
    )


def assert_ends_with_the_same_weights(cluster):
    """Trains twice, and disturbs the second run just after a save."""
    calm = cluster.orch("up", "--set", "workdir=~/calm", timeout=PATIENCE).expect(0)
    expected = re.findall(r"ends with weights (\w+)", calm.stdout)
    assert len(expected) == 2 and expected[0] == expected[1]

    up = cluster.spawn("up", "--set", f"env.HOLD_AT={LAST_SAVED_STEP + 1}")
    up.wait_for_output(f"begins step {LAST_SAVED_STEP + 1}", count=2, timeout=PATIENCE)
    up.kill()
    wait_for(lambda: is_safe(cluster, LAST_SAVED_STEP), what="the newest checkpoint to be safe")
    lose_rank_0(cluster)

    assert status(cluster)["state"] == "succeeded", cluster.orch("why").output
    resumed = output(cluster, attempt=2)
    for node in ("gpu02", "gpu03"):
        steps = [int(step) for step in re.findall(rf"{node} \| .*begins step (\d+)", resumed)]
        assert steps == list(range(LAST_SAVED_STEP + 1, LAST_STEP + 1)), resumed
    assert re.findall(r"ends with weights (\w+)", resumed) == expected


def test_transformers_keeping_one_checkpoint(pool):
    write_training(pool, "ms-swift", "train_transformers.py", "out/checkpoint-*")
    assert_ends_with_the_same_weights(pool)


def test_ms_swift_in_dated_folders(pool):
    write_training(pool, "ms-swift", "train_swift.py", "out/*/checkpoint-*", env={"MODEL": str(provided("model"))})
    assert_ends_with_the_same_weights(pool)


def test_lightning_keeping_one_file(pool):
    write_training(pool, "lightning", "train_lightning.py", "lightning_logs/*/checkpoints/*.ckpt")
    assert_ends_with_the_same_weights(pool)


@pytest.mark.parametrize("stage", ["0", "1", "2", "3"])
def test_deepspeed_following_its_pointer_file(pool, stage):
    script = "train_deepspeed.py"
    write_training(pool, "deepspeed", script, "out/global_step*", template="deepspeed", env={"STAGE": stage})
    assert_ends_with_the_same_weights(pool)


def test_asynchronous_distributed_checkpoints(pool):
    write_training(pool, "deepspeed", "train_dcp.py", "out/step-*")  # any environment with PyTorch will do
    assert_ends_with_the_same_weights(pool)
    pool.orch("fetch", f"out/step-{LAST_STEP}/", "--merge", "--node", "gpu[02-03]", "--out", "merged").expect(0)
    merged = {path.name for path in (pool.cwd / "merged").iterdir() if path.is_file()}
    assert merged == {".metadata", "__0_0.distcp", "__1_0.distcp"}
