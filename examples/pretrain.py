"""Pre-trains a small Llama on a stream of tokens, sharded over a two-dimensional mesh.

    outlast run --nproc-per-node 4 --run-dir runs/pretrain examples/pretrain.py

Each ``--shards`` neighbouring workers share one copy of the weights and of Adam's state, and the
other dimension replicates them (HSDP). Give a node whole copies. If it is lost, the other nodes
then hold every shard.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from pydoc_data import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import outlast

VOCABULARY, HEADS = 256, 4  # A token is a byte.

parser = argparse.ArgumentParser(description="Pre-trains a small Llama.")
parser.add_argument("--text", type=Path, default=Path(topics.__file__), help="a file of any size")
parser.add_argument("--shards", type=int, default=2, help="workers for each copy of the model")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch-size", type=int, default=16, help="sequences, on all workers together")
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--lr", type=float, default=3e-3)
args = parser.parse_args()


class Tokens(torch.utils.data.IterableDataset):
    """Reads the file round and round. Its place is its state, so a resume reads nothing twice."""

    def __init__(self, path: Path, length: int) -> None:
        self.path, self.length, self.offset = path, length, 0
        if not path.is_file() or path.stat().st_size < length:
            raise outlast.UsageError(f"--text: {path} is not a file of {length} bytes or more")

    def __iter__(self) -> Iterator[torch.Tensor]:
        with self.path.open("rb") as file:
            while True:
                file.seek(self.offset)
                if len(data := file.read(self.length)) == self.length:
                    self.offset += self.length
                    yield torch.tensor(list(data))
                else:
                    self.offset = 0

    def state_dict(self) -> dict[str, int]:
        return {"offset": self.offset}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.offset = state["offset"]


def rotate(x: torch.Tensor) -> torch.Tensor:
    """Rotary position embeddings."""
    length, half = x.shape[-2], x.shape[-1] // 2
    speeds = 10_000 ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(length, device=x.device).outer(speeds)
    cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 6 * width, False), nn.Linear(3 * width, width, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


def rate(step: int) -> float:
    """It warms up for a tenth of the steps, stays, and decays over the last half."""
    return min((step + 1) / (args.steps / 10), 1, (args.steps - step) / (args.steps / 2))


def build() -> outlast.State:
    """Sharding needs the process group, so this is called again for each new one."""
    replicas, rest = divmod(dist.get_world_size(), args.shards)
    if rest:
        raise outlast.UsageError(f"the number of workers must be a multiple of {args.shards}")
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    mesh = dist.init_device_mesh(
        "cuda" if has_gpus else "cpu", (replicas, args.shards), mesh_dim_names=("replica", "shard")
    )
    torch.manual_seed(0)
    blocks = [Block(args.width) for _ in range(args.layers)]
    head = nn.RMSNorm(args.width), nn.Linear(args.width, VOCABULARY, False)
    model = nn.Sequential(nn.Embedding(VOCABULARY, args.width), *blocks, *head)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, (0.9, 0.95), weight_decay=0.1)
    tokens = Tokens(args.text, args.context + 1)
    return outlast.State(
        model=model,
        optimizer=optimizer,
        schedule=torch.optim.lr_scheduler.LambdaLR(optimizer, rate),
        data=outlast.Data(tokens, args.batch_size, epochs=None, steps=args.steps, mesh=mesh),
    )


@outlast.elastic
def train(state: outlast.State) -> None:
    for step in state.data:
        state.optimizer.zero_grad()
        for tokens, weight in step.batches(state.model):
            tokens = tokens.to(state.device)
            logits = state.model(tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            (weight * loss).backward()
            step.record(loss=weight * loss)
        nn.utils.clip_grad_norm_(state.model.parameters(), 1.0)
        state.optimizer.step()
        state.schedule.step()
        state.commit()
        if state.rank == 0 and (state.step == 1 or state.step % 10 == 0):
            print(f"step {state.step:4}  loss {loss.item():.3f}")


if __name__ == "__main__":
    train(build)
