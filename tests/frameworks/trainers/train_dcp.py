"""A sharded model that `torch.distributed.checkpoint` saves in the background, while the next steps run."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import witness
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
saving_group = dist.new_group()  # the saving thread's collectives must not mix with those of training
model = fully_shard(witness.small_model(), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def state_at(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"weights": weights, "moments": moments, "step": step}


state = state_at(0)
if os.environ["ORCH_CHECKPOINT"]:
    dcp.load(state, checkpoint_id=os.environ["ORCH_CHECKPOINT"])
    set_state_dict(model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"])
saving = None
for step in range(state["step"] + 1, witness.STEPS + 1):
    witness.begin_step(step)
    inputs = witness.batch(step)
    (model(inputs) - inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % witness.SAVE_STEPS == 0:
        if saving:
            saving.result()
        saving = dcp.async_save(state_at(step), checkpoint_id=f"out/step-{step}", process_group=saving_group)
saving.result()
witness.show_weights(parameter.full_tensor() for parameter in model.parameters())
dist.barrier()
dist.destroy_process_group()
