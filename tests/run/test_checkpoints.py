import re
import shutil

import pytest

from tests.support import VENV_SETUP, wait_for, wait_until_clean

TRAINING = """
import os, time
import torch, torch.distributed as dist
import torch.distributed.nn  # before the group exists, or this module would hold on to it

dist.init_process_group("gloo")
rank, checkpoint = dist.get_rank(), os.environ["ORCH_CHECKPOINT"]
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, first, data = torch.optim.Adam(model.parameters(), lr=0.05), 0, torch.Generator().manual_seed(rank)
if checkpoint:
    weights, moments, first = torch.load(f"{checkpoint}/model.pt")
    model.load_state_dict(weights), optimizer.load_state_dict(moments)
    data.set_state(torch.load(f"{checkpoint}/data.pt"))
print("from step", first, flush=True)
for step in range(first + 1, 21):
    if step == 13 and os.environ["ORCH_ATTEMPT"] == os.environ.get("PAUSE_IN"):
        print("paused", flush=True), time.sleep(600)
    inputs = torch.randn(8, 4, generator=data)
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if step % 5 == 0:
        os.makedirs(folder := f"{os.environ['OUT']}/checkpoint-{step}", exist_ok=True)
        torch.save(data.get_state(), f"{folder}/data.pt")  # one name, and another content on each node
        dist.barrier()
        if rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), f"{folder}/model.pt")
            open(f"{folder}/done", "w").close()
print("weights", model.module.weight.tolist(), flush=True)
dist.barrier()
del model  # with nothing left that holds the group, the next line ends its threads
dist.destroy_process_group()
"""
SAVE = "mkdir -p out/step-$ORCH_ATTEMPT; echo $NODE_RANK >out/step-$ORCH_ATTEMPT/shard$NODE_RANK"
STEPS = {"path": "out/step-*", "done": "shard0"}


def safe(cluster):
    return cluster.orch("status", "--json").expect().json()["checkpoint"] or {"path": ""}


@pytest.mark.namespaces
def test_ddp_loses_rank_0s_node_and_disk_and_ends_on_a_spare_with_the_same_weights(make_cluster):
    cluster = make_cluster(3)
    for host in cluster:
        host.write("train.py", TRAINING)
    job = {"setup": VENV_SETUP, "command": "torchrun train.py", "restarts": 1, "stop_grace": 2, "env": {"OUT": "out"}}
    job["checkpoints"] = {"path": "out/checkpoint-*", "done": "done"}
    cluster.inventory(job=job, nodes={"gpu01": {}, "gpu02": {}, "gpu03": {"spare": True}})
    undisturbed = cluster.orch("up", "--set", "env.OUT=calm", "--set", "checkpoints.path=calm/checkpoint-*").expect()
    up = cluster.spawn("up", "--set", "env.PAUSE_IN=1", "--set", "peer_timeout=6")
    up.wait_for_output("paused", count=2)
    wait_for(lambda: safe(cluster)["path"].endswith("checkpoint-10"))
    assert re.search(r"checkpoint \S+/checkpoint-10, .* old, safe on two nodes", cluster.orch("status").stdout)
    cluster["gpu01"].kill()
    shutil.rmtree(cluster["gpu01"].home)
    disturbed = up.wait().expect()
    assert "gpu03 takes the place of gpu01" in disturbed.stderr and "gpu03 | from step 10" in disturbed.stdout
    (weights,) = set(re.findall(r"weights .*", undisturbed.stdout))
    assert re.findall(r"weights .*", disturbed.stdout) == [weights] * 2
    wait_until_clean(cluster)
    [last, *_] = cluster.orch("checkpoints", "--json").expect().json()["checkpoints"]
    assert last == {"name": "checkpoint-20", "step": 20, "attempt": 2, "kept": "copied", "nodes": ["gpu02", "gpu03"]}
    cluster.orch("clean", "--all", "--force").expect()
    assert not [path for host in cluster[1:] for path in host.home.glob("out/.orch-sync-copies/*/[0-9]*")]


@pytest.mark.namespaces
def test_on_shared_storage_nothing_is_copied(make_cluster):
    cluster = make_cluster(2, shared_home=True)
    cluster.inventory(job={"command": f"{SAVE}; sleep 600", "checkpoints": STEPS})
    cluster.orch("up", "-d").expect()
    wait_for(lambda: safe(cluster)["path"])
    assert safe(cluster)["kept"] == "shared"
    again = cluster.orch("restart", "-d").expect().stderr
    assert "Resuming from" in again and "Copying" not in again
    cluster.orch("down").expect()
    assert sorted(path.name for path in cluster[0].home.rglob("shard0")) == ["shard0"] * 2


@pytest.mark.namespaces
def test_a_full_disk_on_the_other_node_costs_a_warning(make_cluster):
    cluster = make_cluster(2)
    cluster[1].small_disk("out", "64k")
    save = "[ $NODE_RANK = 1 ] || (mkdir out/step-1; cd out/step-1; head -c 200000 /dev/urandom >w; touch shard0)"
    cluster.inventory(job={"command": f"{save}; until [ -e stop ]; do sleep 0.1; done", "checkpoints": STEPS})
    up = cluster.spawn("up")
    up.wait_for_output("a checkpoint could not be copied: gpu02: [Errno 28] No space left")
    assert not safe(cluster)["path"]
    for host in cluster:
        host.write("stop", "")
    up.wait().expect()


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("checkpoints=out/last", "must have a single * for the step"),
        ("checkpoints=runs/*/../step-*", "hidden or empty name"),
        ("checkpoints.keep=0", "keep"),
        ("checkpoints.done=done", "checkpoints has no path"),
        ("checkpoints.done=../../x", "one file inside a checkpoint"),
    ],
)
def test_a_wrong_pattern_is_refused(local, setting, said):
    local.inventory()
    assert said in local.orch("up", "--set", setting, "--", "true").expect(2).stderr
