"""DeepSpeed at the ZeRO stage that `STAGE` names. Each rank finds its checkpoint by the `latest` on its own disk."""

import os

import deepspeed
import torch
import witness

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes a minute to compile
deepspeed.init_distributed("gloo")
model = witness.small_model()
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
    config={
        "train_batch_size": 8,
        "zero_optimization": {"stage": int(os.environ["STAGE"]), "reduce_bucket_size": 1000},
    },
)
engine.load_checkpoint("out")
for step in range(engine.global_steps + 1, witness.STEPS + 1):
    witness.begin_step(step)
    inputs = witness.batch(step)
    engine.backward((engine(inputs) - inputs).square().mean())
    engine.step()
    if step % witness.SAVE_STEPS == 0:
        engine.save_checkpoint("out")
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    witness.show_weights(model.parameters())
