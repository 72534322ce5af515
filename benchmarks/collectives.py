"""Does orch name a hung rank and a slow one, and nobody else? Run as root: python -m benchmarks.collectives

Real torchrun and Gloo on three test hosts, all of which print all the time. The answer is that of `orch status --json`,
once `up` has given a notice or has had its time. `overhead` measures the hook.
"""

import argparse
import json
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.support import VENV_SETUP, Cluster, training, wait_for

NODES = 3
WATCHED_FOR = 45
# Its steps keep a core busy and hold the GIL as a small model's do. Rank 0 prints what the hook's thread took of them.
TIMED_JOB = """
import json, os, sys, time
before = set(os.listdir("/proc/self/task"))
import torch, torch.distributed as dist
import torch.distributed.nn  # before the group exists, or this module would hold on to it
threads = sorted(set(os.listdir("/proc/self/task")) - before, key=int)
def hook_seconds():
    return sum(int(open(f"/proc/self/task/{task}/schedstat").read().split()[0]) for task in threads) / 1e9
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(4)]))
data, times = torch.ones(1024, 256), []
for step in range(1600):
    if step == 100:
        spent, times = hook_seconds(), []
    began = time.perf_counter()
    model(data).sum().backward()
    times.append(time.perf_counter() - began)
if dist.get_rank() == 0:
    print(json.dumps({"step": sum(times) / len(times), "hook": (hook_seconds() - spent) / sum(times)}))
del model  # with nothing left that holds the group, the next line ends its threads
dist.destroy_process_group()
"""
_loading = threading.Lock()


def watch(scene):
    """The status, the notices, and the seconds until the first."""
    with Cluster(NODES) as cluster:
        cluster.inventory(job=training.job(cluster, scene))
        with _loading:  # one at a time, since importing torch takes every core
            up = cluster.spawn("up")
            up.wait_for_output("training", count=NODES, timeout=300)
        began = time.monotonic()

        def notices():
            return [line for line in up.stderr.splitlines() if "stalled for" in line or "straggler:" in line]

        with suppress(AssertionError):
            wait_for(notices, WATCHED_FOR)
        took = time.monotonic() - began
        return cluster.orch("status", "--json").json(), notices(), took


def hung(chance):
    rank = chance.randrange(NODES)
    status, notices, took = watch({"hang": rank, "how": chance.choice(["sleep", "sleep", "groups", "gil"])})
    stall = status["stall"] or {}
    return (
        (stall.get("rank"), stall.get("node")) == (rank, f"gpu0{rank + 1}") and "train.py" in str(stall["line"]),
        notices,
        took,
    )


def slow(chance):
    rank = chance.randrange(NODES)
    step = chance.choice([0.1, 0.2, 0.3])
    status, notices, took = watch({"slow": rank, "step": step, "checkpoints": chance.choice([0, 25])})
    found = status["straggler"] or {}
    return found.get("rank") == rank and 0.5 < found["delay_ms"] / (200 * step) < 1.5, notices, took


def healthy(chance):
    scene = {
        "step": chance.choice([0.1, 0.2]),
        "jitter": chance.choice([0.1, 0.5]),
        "checkpoints": chance.choice([5, 20]),
    }
    status, notices, took = watch(scene)
    return status["state"] == "running" and not (notices or status["stall"] or status["straggler"]), notices, took


def trials(kind, options, share):
    seeds = range(options.seed, options.seed + options.trials)
    with ThreadPoolExecutor(options.at_once) as pool:
        results = list(pool.map(lambda seed: kind(random.Random(seed)), seeds))
    for seed, (right, notices, _) in zip(seeds, results, strict=True):
        if not right:
            print(f"  seed {seed}: {notices or 'no notice'}")
    right = sum(result[0] for result in results)
    took = statistics.median(result[2] for result in results)
    print(f"{kind.__name__}: right in {right} of {len(results)} trials, after {took:.0f} s (median)", flush=True)
    return right >= share * len(results)


def overhead(options):
    with Cluster(2) as cluster:
        for host in cluster:
            host.write("timed.py", TIMED_JOB)
        cluster.inventory(job={"setup": VENV_SETUP, "command": "torchrun timed.py", "env": {"OMP_NUM_THREADS": "1"}})

        def measure(watched):
            done = cluster.orch("up", "--set", f"env.ORCH_WATCH_COLLECTIVES={watched}", timeout=600).expect()
            return json.loads(done.stdout[done.stdout.index("{") :])

        pairs = [{watched: measure(watched) for watched in (turn % 2, 1 - turn % 2)} for turn in range(options.pairs)]
    ratios = sorted(pair[1]["step"] / pair[0]["step"] for pair in pairs)
    share = max(pair[1]["hook"] for pair in pairs)
    step = statistics.median(pair[0]["step"] for pair in pairs)
    print(f"overhead: the hook's thread takes {share:.2%} of the time at most, with steps of {step * 1000:.0f} ms")
    print(f"  step time with it, to without: {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})")
    return 0 < share < 0.01


def main():
    parts = {
        "hung": lambda options: trials(hung, options, 1),
        "slow": lambda options: trials(slow, options, 0.95),
        "healthy": lambda options: trials(healthy, options, 1),
        "overhead": overhead,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--trials", type=int, default=20, help="of each kind")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--at-once", type=int, default=4, help="trials")
    parser.add_argument("--pairs", type=int, default=5, help="of runs, for the overhead")
    options = parser.parse_args()
    return 0 if all([parts[name](options) for name in options.parts or parts]) else 1  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
