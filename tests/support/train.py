"""The smallest real DDP job: every rank prints its first step, then its loss and weights."""

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the group exists, or this module would hold on to it

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(30):
    inputs = torch.randn(32, 4)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for weights in model.parameters():
            weights -= 0.1 * weights.grad
    if step == 0:
        print(f"first step of rank {rank}", flush=True)
print(f"rank {rank} of {dist.get_world_size()} loss {loss:.4f} weights {model.module.weight.sum():.8f}", flush=True)
dist.barrier()
del model  # with nothing left that holds the group, the next line ends its threads
dist.destroy_process_group()
