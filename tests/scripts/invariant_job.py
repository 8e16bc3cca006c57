"""A small transformer that trains with ``Data(invariant=True)``: ``invariant_job.py OPTIONS``.

It has dropout, tied and unused weights, a layer that few micro-batches use, padding, clipping and
an uneven last batch. ``OPTIONS`` is JSON, with keys from ``DEFAULTS``.
"""

import hashlib
import json
import math
import os
import random
import sys
import types

import torch
import torch.nn.functional as F
from torch import nn

import kit
import outlast
from outlast.worker.invariant import passes, plans, reduction

DEFAULTS = {
    "device": "cpu",
    "backend": None,
    "steps": 8,
    "batch": 22,
    "micro": 2,
    "bf16": False,
    "loaders": 0,
    "stream": False,
    "stock": False,  # Torch's own DDP wrapper.
    "compile": False,
    "habits": False,  # See ``other_habits``.
    "kills": [],  # Each is [point, step, rank].
    "hangs": None,  # [rank, step].
    "pause": None,  # [step, flag]: that step waits for ``lab.allow(flag)``.
    "slow": None,  # A rank.
    "flips": None,  # [rank, from step, how many times or None]: it flips a gradient's low bit.
    "drifts": None,  # [rank, step]: after that step's update, it flips a weight's bit.
    "audit_every": None,
    "bad": False,  # A sample cannot be loaded, a batch gives NaN, and another a spike.
}
WORDS, WIDTH, LENGTH = 40, 16, 6


class Sentences:
    """Padded with zeros. Reading one draws random numbers, as an augmentation does."""

    def __init__(self, bad=False):
        self._bad = bad

    def __len__(self):
        return 71

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError(index)
        if self._bad and index == 30:
            raise OSError("a planted error")
        tokens = torch.randint(1, WORDS, (LENGTH + 1,))
        tokens[2 + index % LENGTH :] = 0
        return tokens


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(Sentences())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(WORDS, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0.2, batch_first=True)
        self.rare, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens, rare=False):
        x = self.block(self.tokens(tokens))
        return self.head(self.rare(x) if rare else x)


def build(options):
    torch.manual_seed(0)
    model = Model().to(options["device"])
    critic = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(4, 1))
    critic.to(options["device"], memory_format=torch.channels_last)
    critic.phase = nn.Parameter(torch.ones(3, dtype=torch.cfloat, device=options["device"]))
    data = outlast.Data(
        Stream() if options["stream"] else Sentences(options["bad"]), options["batch"],
        micro_batch_size=options["micro"], epochs=None, steps=options["steps"], invariant=True,
        num_workers=options["loaders"],
    )  # fmt: skip
    return outlast.State(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 0.01),
        critic=critic,
        critic_optimizer=torch.optim.SGD(critic.parameters(), 0.01),
        scaler=torch.amp.GradScaler(options["device"], enabled=options["habits"]),
        data=data,
        losses=[],
        extras=[],
    )


def loss_of(model, tokens, rare=False):
    logits = model(tokens[:, :-1], rare).float()
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)


def count(tokens):
    return (tokens[:, 1:] != 0).sum()


def other_habits(state, step):
    """A second pass with two backward passes, whose gradients add up over three steps."""
    critic = state.critic
    for tokens, weight in step.batches():
        images = torch.randn(len(tokens), 3, 2, 2).to(state.device)
        (weight * critic(images).square().mean()).backward()
        (weight * (critic.phase * critic(images + 1).mean()).abs().sum()).backward()
        if state.step >= 3:
            critic[2].weight.grad.data.clamp_(-0.01, 0.01)
    if state.step % 3 == 2:
        with torch.no_grad():
            critic[2].bias.add_(torch.randn(1).item() / 100)
        state.critic_optimizer.step()
        state.critic_optimizer.zero_grad(set_to_none=False)


def evaluate(state):
    data = outlast.Data(Sentences(), 5, micro_batch_size=2, steps=1, invariant=True)
    for step in data:
        for tokens, weight in step.batches(count=count):
            with torch.no_grad():
                step.record(held_out=weight * loss_of(state.model, tokens.to(state.device)))
        state.extras.append(step.totals["held_out"] + random.random())


class Faults:
    def __init__(self, options):
        self._options, self._flips = options, options["flips"]
        if self._flips and not (os.environ["RANK"] == str(self._flips[0]) and kit.once("flips")):
            self._flips = None
        self._now = 0  # A clock on which only the slow rank is slow, however busy the machine is.
        passes.time = types.SimpleNamespace(perf_counter=lambda: self._now)

    def at(self, point, state):
        options = self._options
        if [point, state.step, state.rank] in options["kills"] and kit.once(f"{point}{state.step}"):
            kit.die()
        if options["hangs"] == [state.rank, state.step] and kit.once("hangs"):
            kit.sleep_for_ever()
        if point == "forward":
            self._now += 3000 if state.rank == options["slow"] else 1000
        if (
            point == "updated"
            and options["drifts"] == [state.rank, state.step]
            and kit.once("drifts")
        ):
            kit.note("fault")
            state.model.tokens.weight.detach().view(torch.int32)[1, 0] ^= 1 << 12
        if point == "committed" and options["pause"] and state.step >= options["pause"][0]:
            kit.note("paused")
            kit.wait_for(options["pause"][1])

    def on_gradient(self, state, gradient):
        self.at("backward", state)
        if self._flips and state.step >= self._flips[1] and self._flips[2] != 0:
            self._flips[2] = self._flips[2] and self._flips[2] - 1
            kit.note("fault", step=state.step)
            gradient = gradient.clone()
            gradient.view(torch.int32)[0] ^= 1
        return gradient


def train(state, options, faults):
    wrap = nn.parallel.DistributedDataParallel if options["stock"] else outlast.ddp
    model, scaler = wrap(state.model), state.scaler
    if options["compile"]:
        model = torch.compile(model, backend="aot_eager")
    with state.model.block.linear1.bias.register_hook(lambda g: faults.on_gradient(state, g)):
        for step in state.data:
            state.optimizer.zero_grad()
            for tokens, weight in step.batches(model, count=count):
                faults.at("forward", state)
                with torch.autocast(options["device"], torch.bfloat16, enabled=options["bf16"]):
                    loss = weight * loss_of(model, tokens.to(state.device), random.random() < 0.1)
                if options["bad"] and random.random() < 0.2:
                    loss = loss * {2: math.nan, 21: 1000}.get(state.step, 1)
                scaler.scale(loss).backward()
                step.record(loss=loss)
            scaler.unscale_(state.optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            step.record(norm=norm, tenth=0.1)
            if options["habits"]:
                other_habits(state, step)
                torch.rand(state.rank)  # As a sample that only some ranks log would.
            scaler.step(state.optimizer)
            scaler.update()
            faults.at("updated", state)
            state.losses.append(step.totals["loss"])
            if options["habits"]:
                state.extras.append(random.random())
                evaluate(state)
            state.commit()
            kit.note("step", step=state.step, size=state.world_size, samples=len(step.indices))
            faults.at("committed", state)


def main():
    options = DEFAULTS | json.loads(sys.argv[1])
    reduction.chunk_bytes = lambda _device, _ranks: 4096  # So that even this model has several.
    plans.AUDIT_EVERY = options["audit_every"] or plans.AUDIT_EVERY
    kit.note("started")
    state = build(options)
    guard = outlast.Guard(spike=6, skip_samples=1) if options["bad"] else None
    outlast.elastic(backend=options["backend"], guard=guard)(train)(state, options, Faults(options))
    assert state.model.unused.weight.grad is None
    weights = [*state.model.parameters(), *state.critic.parameters()]
    data = b"".join(weight.detach().cpu().numpy().tobytes() for weight in weights)
    digest = hashlib.sha256(data + repr(state.extras).encode()).hexdigest()
    kit.note("result", digest=digest, losses=state.losses)


if __name__ == "__main__":
    main()
