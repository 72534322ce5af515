"""Transformers' Trainer, keeping one checkpoint. With dropout, the weights depend on each rank's own random state."""

import os

import torch
import transformers
import witness


class Witness(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        witness.begin_step(state.global_step + 1)


torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0.2)
model = transformers.GPT2LMHeadModel(config)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (128, 8))]
arguments = transformers.TrainingArguments(
    output_dir="out",
    max_steps=witness.STEPS,
    save_steps=witness.SAVE_STEPS,
    save_total_limit=1,
    per_device_train_batch_size=2,
    learning_rate=0.01,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    report_to="none",
)
trainer = transformers.Trainer(model=model, args=arguments, train_dataset=rows, callbacks=[Witness()])
torch.manual_seed(1 + witness.RANK)  # Trainer has just given every rank the same seed
trainer.train(resume_from_checkpoint=os.environ["ORCH_CHECKPOINT"] or None)
witness.show_weights(model.parameters())
