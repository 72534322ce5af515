"""A small DDP job that knows nothing of orch: each rank sees its own data, and all end with the same weights."""

import hashlib

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the group exists, or this module would hold on to it
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for step in range(1, 201):
    points = torch.rand(128, 2) * 4 - 2
    loss = nn.functional.mse_loss(model(points), points[:, :1].sin() + points[:, 1:].cos())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and (step == 1 or step % 50 == 0):
        print(f"step {step}/200 loss {loss.item():.4f}")

weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:12]
print(f"rank {rank} of {dist.get_world_size()} ends with weights {digest}")
dist.barrier()

# Gloo's threads end only once nothing holds the group. One that still works while Python exits aborts the process.
del model
dist.destroy_process_group()
