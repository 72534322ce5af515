import os
import re
import signal

import pytest

from tests.frameworks.jobs import PATIENCE, write_job
from tests.support import wait_for

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1800)]

# Each rank has data of its own, so their weights agree only if they trained together.
ACCELERATE = """
import sys, torch
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
torch.manual_seed(accelerator.process_index)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for _ in range(3):
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(8, 4)).pow(2).mean())
    optimizer.step()
weights = sum(each.sum().item() for each in model.parameters())
print(f"rank {accelerator.process_index}/{accelerator.num_processes} weights {weights:.6f} {sys.argv[1:]}")
"""
DEEPSPEED = """
import sys, torch, deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes a minute to compile
deepspeed.init_distributed("gloo")
rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
torch.manual_seed(rank)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 16})
for _ in range(3):
    engine.backward(engine(torch.randn(8, 4)).pow(2).mean())
    engine.step()
print(f"rank {rank}/{size} weights {sum(each.sum().item() for each in model.parameters()):.6f} {sys.argv[1:]}")
"""
SAYS_ITS_LAUNCHER = """
import os, psutil, time
if os.environ["RANK"] == "1":
    print("launcher", psutil.Process().parent().ppid(), "has GPUs", os.environ["CUDA_VISIBLE_DEVICES"])
    time.sleep(600)
"""
RAY = """
import os, socket, sys, ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init()
where = ray.remote(lambda: socket.gethostname())
hosts = ray.get([where.options(scheduling_strategy=On(node["NodeID"], False)).remote() for node in ray.nodes()])
print("ran on", sorted(hosts), "with", [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")])
sys.exit(int(sys.argv[1]))
"""


def assert_trained_together(output, arguments):
    results = sorted(re.findall(r"rank (\d/\d) weights (\S+) (.*)", output))
    assert results == [(rank, results[0][1], repr(arguments)) for rank in ("0/2", "1/2")]


def test_accelerate_trains_on_two_hosts(two_hosts):
    write_job(two_hosts, "ms-swift", "accelerate", {"train.py": ACCELERATE})
    done = two_hosts.orch("up", "--", "train.py", "--name", "two words", timeout=PATIENCE).expect(0)
    assert_trained_together(done.stdout, ["--name", "two words"])


def test_deepspeed_trains_on_two_hosts(two_hosts):
    write_job(two_hosts, "deepspeed", "deepspeed", {"train.py": DEEPSPEED})
    done = two_hosts.orch("up", "--", "train.py", "--name", "two words", timeout=PATIENCE).expect(0)
    assert_trained_together(done.stdout, ["--local_rank=0", "--name", "two words"])


def test_a_killed_deepspeed_launcher_fails_the_run(two_hosts):
    write_job(two_hosts, "deepspeed", "deepspeed", {"t.py": SAYS_ITS_LAUNCHER}, env={"CUDA_VISIBLE_DEVICES": "5"})
    up = two_hosts.spawn("up", "--", "t.py")
    up.wait_for_output("has GPUs 5", timeout=PATIENCE)
    os.kill(int(re.search(r"launcher (\d+) has", up.stdout)[1]), signal.SIGKILL)
    assert "launcher was killed" in up.wait(timeout=PATIENCE).expect(1).output
    wait_for(lambda: not two_hosts.processes())


@pytest.mark.parametrize("code", [0, 7])
def test_ray_spans_two_hosts_and_ends_with_its_driver(two_hosts, code):
    small = ["--num-cpus", "1", "--object-store-memory", "100000000"]
    params = {"script": "driver.py", "options": small, "head_options": ["--temp-dir", "/dev/shm/ray"]}  # /tmp is shared
    write_job(two_hosts, "ray", "ray", {"driver.py": RAY}, params=params)
    done = two_hosts.orch("up", "--", str(code), timeout=PATIENCE).expect(1 if code else 0)
    assert "ran on ['gpu01', 'gpu02'] with []" in done.stdout, done.output
    head, worker = two_hosts.orch("status", "--json").json()["nodes"]
    assert head["exit_code"] == code
    assert worker["state"] != "failed"
    wait_for(lambda: not two_hosts.processes())
