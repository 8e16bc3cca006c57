"""Learns to tell two spirals apart, with Lightning. No line is there for Outlast.

outlast run --attach --nproc-per-node 2 --run-dir runs/spirals examples/lightning_classifier.py
"""

import argparse
import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def spirals(count: int) -> TensorDataset:
    labels, radii = torch.randint(2, (count,)), torch.rand(count) + 0.2
    angles = 6 * radii + torch.pi * labels
    return TensorDataset(torch.stack([radii * angles.cos(), radii * angles.sin()], 1), labels)


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2)
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        right = self.layers(batch[0]).argmax(1) == batch[1]
        self.log("accuracy", right.float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()

lightning.seed_everything(0)
workers, local = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
trainer = lightning.Trainer(
    max_epochs=options.epochs,
    devices=local,
    num_nodes=workers // local,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
model, held_out = Classifier(), DataLoader(spirals(512), 64)
trainer.fit(model, DataLoader(spirals(4096), 32, shuffle=True), held_out)
trainer.validate(model, held_out)
