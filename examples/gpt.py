"""A small character-level GPT that trains through failures.

    outlast run --nproc-per-node 4 --run-dir runs/gpt examples/gpt.py

Kill any worker while it runs, or stop it and run the same command again: the final weights come
out the same. It also runs under plain ``python``, as one worker. With ``--invariant``, the weights
are the same on any number of workers too.
"""

import argparse
import hashlib
import math
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import outlast


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads=4, dropout=0.1) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(
            torch.arange(tokens.shape[1], device=tokens.device)
        )
        return self.head(self.norm(self.blocks(x)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a character-level GPT.")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's documentation)")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--invariant", action="store_true", help="in micro-batches of 4 samples")
    return parser.parse_args()


def load_windows(args: argparse.Namespace) -> tuple[torch.Tensor, int]:
    """Overlapping runs of ``context + 1`` characters, and the size of the alphabet."""
    try:
        text = (
            args.text.read_text("utf-8-sig", "replace") if args.text else "".join(topics.values())
        )
    except OSError as error:
        raise outlast.UsageError(f"--text: cannot read {args.text}: {error.strerror}") from None
    if len(text) <= args.context:
        raise outlast.UsageError(f"--text needs more than {args.context} characters")
    codes = torch.frombuffer(bytearray(text, "utf-32-le"), dtype=torch.int32)
    present = torch.bincount(codes) > 0
    tokens = (present.cumsum(0) - 1)[codes]
    return tokens.unfold(0, args.context + 1, 1), int(present.sum())


def make_optimizer(model: nn.Module, args: argparse.Namespace) -> dict[str, object]:
    """AdamW, with a warm-up and a cosine decay."""

    def factor(step: int) -> float:
        return min((step + 1) / 10, 0.55 + 0.45 * math.cos(math.pi * step / args.steps))

    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.1)
    return {
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.LambdaLR(optimizer, factor),
    }


def pick_device() -> torch.device:
    """A GPU for each worker, if there are enough."""
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def run_steps(state: outlast.State, model: nn.Module) -> None:
    for step in state.data:
        state.optimizer.zero_grad()
        for windows, weight in step.batches(model):
            windows = windows.to(state.device)
            loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
            (weight * loss).backward()
            step.record(loss=weight * loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        state.optimizer.step()
        state.schedule.step()
        state.commit()
        if state.rank == 0 and (state.step == 1 or state.step % 20 == 0):
            print(f"step {state.step:4}  loss {loss.item():.3f}")


@outlast.elastic
def train(state: outlast.State) -> None:
    print(f"rank {state.rank} of {state.world_size} (pid {os.getpid()}) is at step {state.step}")
    run_steps(state, outlast.ddp(state.model))


def main() -> None:
    args = parse_arguments()
    windows, vocabulary = load_windows(args)
    torch.manual_seed(0)
    model = GPT(vocabulary, args.context, args.width, args.layers).to(pick_device())
    options = {"invariant": True, "micro_batch_size": 4} if args.invariant else {}
    data = outlast.Data(windows, args.batch_size, epochs=None, steps=args.steps, **options)
    state = outlast.State(model=model, data=data, **make_optimizer(model, args))
    train(state)
    if state.rank == 0:
        weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
        print(f"final weights: sha256 {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
