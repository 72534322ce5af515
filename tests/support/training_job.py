"""A data-parallel job for torchrun whose ranks hang, lag or disagree on demand. It knows nothing of orch.

Its argument is JSON: `hang` (a rank) and `how`, `slow` (a rank), `checkpoints` (steps between two), `jitter`, `step`
and `seconds`. A plain hang ends when the file `~/data-came` appears.
"""

import ctypes
import json
import os
import random
import sys
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the group exists, or this module would hold on to it


def chatter():
    while True:
        print("still here", flush=True)
        time.sleep(0.5)


def wait_for_data(scene):
    if scene.get("how") == "gil":
        ctypes.PyDLL(None).sleep(600)  # HOLDS THE GIL
    if scene.get("how") == "mismatch":
        dist.broadcast(torch.ones(3), 0)  # CALLS ANOTHER
    while not os.path.exists(os.path.expanduser("~/data-came")):
        time.sleep(0.1)  # HANGS


def play(scene, model, pairs):
    rank, chance = dist.get_rank(), random.Random(f"{scene}{dist.get_rank()}")
    step, jitter, began = scene.get("step", 0.1), scene.get("jitter", 0.05), time.monotonic()
    for number in range(1, 10**9):
        time.sleep(step * chance.uniform(1 - jitter, 1 + jitter) * (1.2 if rank == scene.get("slow") else 1))
        if rank == scene.get("hang") and number == 5:
            wait_for_data(scene)
        if scene.get("how") == "groups":
            dist.all_reduce(torch.ones(8), group=pairs[rank // 2])
        model(torch.ones(4, 64)).sum().backward()
        if scene.get("checkpoints") and number % scene["checkpoints"] == 0:
            time.sleep(5 * step if rank == 0 else 0)
            dist.barrier()
        over = torch.tensor([float(time.monotonic() - began > scene.get("seconds", 600))])
        dist.all_reduce(over)
        if over:
            return


def main():
    threading.Thread(target=chatter, daemon=True).start()
    dist.init_process_group("gloo")
    size = dist.get_world_size()
    pairs = [dist.new_group(range(first, min(first + 2, size))) for first in range(0, size, 2)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    print("training", flush=True)
    play(json.loads(sys.argv[1]), model, pairs)
    del model, pairs  # with nothing left that holds a group, the next line ends their threads
    dist.destroy_process_group()


main()
