"""Fits a line on a Ray cluster: ``python ray_cluster.py SHARED_FOLDER``, on one of its nodes.

The workers tell an actor of their progress, and each checkpoint is validated on data that lies in
Ray's object store. Take a node away meanwhile, and the run goes on from its latest checkpoint.
"""

import argparse
import os
import tempfile

import ray
import torch

from outlast import train
from outlast.train.torch import prepare_model


@ray.remote(num_cpus=0)
class Board:
    def __init__(self):
        self.epochs = {}

    def note(self, node, epoch):
        self.epochs[node] = epoch

    def read(self):
        return self.epochs


def samples(seed):
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(seed))
    return x, x.sum(dim=1, keepdim=True)


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return torch.load(os.path.join(folder, "state.pt"))


def train_loop(config):
    context, model, first = train.get_context(), torch.nn.Linear(4, 1), 0
    if checkpoint := train.get_checkpoint():
        saved = load(checkpoint)
        model.load_state_dict(saved["model"])
        first = saved["epoch"] + 1
    wrapped, optimizer = prepare_model(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(first, config["epochs"]):
        x, y = samples(epoch * context.get_world_size() + context.get_world_rank())
        for batch in torch.arange(64).split(8):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(wrapped(x[batch]), y[batch])
            loss.backward()
            optimizer.step()
        ray.get(config["board"].note.remote(ray.util.get_node_ip_address(), epoch))
        if context.get_world_rank() != 0:
            train.report({})
            continue
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"model": model.state_dict(), "epoch": epoch}, f"{folder}/state.pt")
            checkpoint = train.Checkpoint.from_directory(folder)
            train.report({"loss": loss.item()}, checkpoint, validation=True)


def validate(checkpoint, held_out):
    x, y = ray.get(held_out)
    model = torch.nn.Linear(4, 1)
    model.load_state_dict(load(checkpoint)["model"])
    return {"held_out_loss": torch.nn.functional.mse_loss(model(x), y).item()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("storage", help="a folder or URL that all nodes share")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()

    ray.init("auto")
    board = Board.remote()
    result = train.TorchTrainer(
        train_loop,
        train_loop_config={"epochs": arguments.epochs, "board": board},
        scaling_config=train.ScalingConfig(arguments.workers),
        run_config=train.RunConfig(
            "line", arguments.storage, failure_config=train.FailureConfig(max_failures=3)
        ),
        validation_config=train.ValidationConfig(
            validate, train.ValidationTaskConfig({"held_out": ray.put(samples(-1))})
        ),
        engine="ray",
    ).fit()
    print("Nodes that trained:", *sorted(ray.get(board.read.remote())))
    print(f"Held-out loss: {result.metrics['held_out_loss']:.6f}")
