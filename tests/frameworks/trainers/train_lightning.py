"""Lightning with its default checkpoints: rank 0 keeps one file, in a new `version_N` folder at each start."""

import os

import lightning
import torch
import witness


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = witness.small_model()

    def training_step(self, unused_batch, index):
        witness.begin_step(self.global_step + 1)
        # Lightning's own shuffling is not repeated on resuming, so the inputs go by the step.
        inputs = witness.batch(self.global_step + 1)
        return (self.layers(inputs) - inputs).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


model = Autoencoder()
one_epoch = torch.utils.data.DataLoader(range(2 * witness.SAVE_STEPS))  # for two ranks
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, max_steps=witness.STEPS, enable_progress_bar=False
)
trainer.fit(model, one_epoch, ckpt_path=os.environ["ORCH_CHECKPOINT"] or None)
witness.show_weights(model.parameters())
