"""ms-swift with its default output: a new dated folder at each start, with the checkpoints inside."""

import os

import witness
from swift import SftArguments, sft_main
from swift.callbacks import TrainerCallback, callbacks_map


class Witness(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        witness.begin_step(state.global_step + 1)

    def on_train_end(self, args, state, control, model, **kwargs):
        witness.show_weights(parameter for parameter in model.parameters() if parameter.requires_grad)


callbacks_map["witness"] = Witness
arguments = SftArguments(
    model=os.environ["MODEL"],
    model_type="llama",
    template="chatml",
    check_model=False,
    dataset=["train.jsonl"],
    dataloader_num_workers=0,
    torch_dtype="float32",
    use_cpu=True,
    ddp_backend="gloo",
    gradient_accumulation_steps=1,
    gradient_checkpointing=False,
    max_steps=witness.STEPS,
    save_steps=witness.SAVE_STEPS,
    output_dir="out",
    resume_from_checkpoint=os.environ["ORCH_CHECKPOINT"] or None,
    callbacks=["witness"],
    report_to=["none"],
)
sft_main(arguments)
