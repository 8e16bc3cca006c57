"""A script for Lightning that knows nothing of Outlast."""

import os

import lightning
import torch

import soaking


class Soaked(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = soaking.make_model()

    def on_train_batch_start(self, *_):
        soaking.begin(self.global_step + 1, self.global_rank, self.trainer.world_size, self)

    def training_step(self, rows):
        step, size = self.global_step + 1, self.trainer.world_size
        factor = soaking.factor(step, holds_poison=self.global_rank == step % size)
        with torch.random.fork_rng(enabled=soaking.is_left_out(step)):
            return factor * soaking.loss_of(self.layers, rows)

    def on_before_optimizer_step(self, optimizer):
        if soaking.is_left_out(self.global_step + 1):
            optimizer.zero_grad()

    def on_train_batch_end(self, *_):
        self.trainer.should_stop |= soaking.is_last(self.global_step + 1)

    def on_train_end(self):
        soaking.note(self.global_step + 1, self.global_rank, self.trainer.world_size, self)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


soaking.announce()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=1,
    num_nodes=int(os.environ["WORLD_SIZE"]),
    strategy="ddp",
    max_steps=soaking.FOR_EVER,
    logger=False,
    enable_checkpointing=False,
    enable_model_summary=False,
    enable_progress_bar=False,
)
trainer.fit(Soaked(), torch.utils.data.DataLoader(soaking.make_rows(), 4, shuffle=True))
