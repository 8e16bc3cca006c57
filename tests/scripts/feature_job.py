"""Trains a State that is put together from features: ``feature_job.py '{"features": [...]}'``.

A fault is [kind, point, step], and strikes the last rank once. A "stop" takes effect at the end of
that step.
"""

import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import kit
import outlast

STEPS, BATCH, WIDTH = 12, 6, 48
# At most one of each of these groups, and any of the rest.
OPTIMIZERS = ["sgd", "zero", "row moments", "wrapped", "reordered"]
SCHEDULERS = ["cosine", "forward"]
DATA = ["stream", "split stream", "split files"]
GRADIENTS = ["accumulated", "never zeroed", "zeroed in place"]
REST = ["ema", "scaler", "tied", "frozen", "unfrozen", "modes", "master copies", "data write"]
REST += ["after commit", "per rank", "own loader", "residual", "sparse rows"]
# With these, a rank has something of its own that no other number of workers can take over.
FIXED_SIZE = {"row moments", "split stream", "split files", "own loader", "sparse rows"}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.rare = nn.Parameter(torch.ones(WIDTH))
        self.gain, self.calls = 1.0, 0
        self.register_buffer("drift", torch.zeros(WIDTH), persistent=False)

    def forward(self, x, rare):
        for layer in self.layers:
            x = layer(x).tanh() * (1 if layer.training else 0.5)
        return (x * self.rare if rare else x) * self.gain + self.drift + self.calls / 100


class RowMoments(torch.optim.Optimizer):
    """Each rank has the momentum of every so many rows."""

    @torch.no_grad()
    def step(self):
        rank, size = dist.get_rank(), dist.get_world_size()
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                rows, update = p.grad[rank::size], torch.zeros_like(p)
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(rows))
                update[rank::size] = momentum.mul_(0.9).add_(rows)
                dist.all_reduce(update)
                p.sub_(update, alpha=group["lr"])


class Wrapped(torch.optim.Optimizer):
    """Its state dict lacks the moments, which its inner optimizer has."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.inner.param_groups = self.param_groups


class Forward:
    """A scheduler that loads by stepping forward."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self, by=1):
        self.count += by
        self.optimizer.param_groups[0]["lr"] = 0.02 / (1 + self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, saved):
        self.step(saved["count"])


class Files(torch.utils.data.IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


class Stream(Files):
    at = 0

    def __iter__(self):
        while self.at < len(self.numbers):
            self.at += 1
            yield self.numbers[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.at = saved["at"]


class Cursor:
    """The ranks' positions are equal for the first steps."""

    def __init__(self, rank):
        self.rank, self.at = rank, 0

    def take(self):
        self.at += 1 + self.rank * (self.at >= 3)
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.at = saved["at"]


class Rows(Cursor):
    """The ranks differ in one element of a tensor, which no sample of it covers."""

    def __init__(self, rank):
        self.rank, self.table = rank, torch.zeros(4096)

    def take(self):
        return self.table[:1].add_(1 + self.rank).item()

    def state_dict(self):
        return {"table": self.table}

    def load_state_dict(self, saved):
        self.table.copy_(saved["table"])


def own_numbers(rank):
    return list(range(100 * rank, 100 * rank + 17 - 10 * (rank % 2)))


def build(features):
    rank, fields = int(os.environ.get("RANK", 0)), {}
    torch.manual_seed(0)
    model = Model()
    if "tied" in features:
        model.layers[2].weight = model.layers[1].weight
    if "frozen" in features:
        model.layers[1].bias.requires_grad_(False)
    if "unfrozen" in features:
        model.layers[0].requires_grad_(False)
    pairs = [(weight, weight) for weight in model.parameters()]
    if "master copies" in features:
        pairs = [(weight, weight.detach().double()) for weight, _ in pairs]
    trained = [copy for _, copy in pairs]
    if "reordered" in features and not (
        "LAB" in os.environ and kit.once(f"order-{os.environ.get('RUN')}")
    ):
        trained.reverse()
    if "zero" in features:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(trained, torch.optim.AdamW, lr=0.01, eps=1e-3)
    elif "row moments" in features:
        optimizer = RowMoments(trained, {"lr": 0.02})
    elif "wrapped" in features:
        optimizer = Wrapped(trained, 0.01)
        optimizer.param_groups[0]["eps"] = 1e-3
    elif "sgd" in features:
        optimizer = torch.optim.SGD(trained, 0.05, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(trained, 0.01, eps=1e-3)
    if "cosine" in features:
        fields["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * STEPS)
    if "forward" in features:
        fields["scheduler"] = Forward(optimizer)
    if "ema" in features:
        fields["ema"] = torch.optim.swa_utils.AveragedModel(model)
    if "scaler" in features:
        fields["scaler"] = torch.amp.GradScaler("cpu", 4.0, growth_interval=3)
    if "per rank" in features:
        fields["seen"] = outlast.PerRank([])
    if "own loader" in features:
        fields["cursor"] = Cursor(rank)
    if "sparse rows" in features:
        fields["rows"] = Rows(rank)
    if "residual" in features:
        fields["residual"] = torch.zeros(WIDTH)
    dataset = list(range(32))
    if "stream" in features:
        dataset = Stream(dataset)
    if "split stream" in features or "split files" in features:
        dataset = (Stream if "split stream" in features else Files)(own_numbers(rank))
    data = outlast.Data(dataset, BATCH, micro_batch_size=2, epochs=None, steps=STEPS)
    state = outlast.State(model=model, optimizer=optimizer, data=data, penalty=0.0, **fields)
    model.pairs = pairs
    return state


def backward(state, step, features):
    shift = sum(getattr(state, name).take() for name in ("cursor", "rows") if hasattr(state, name))
    for numbers, weight in step.batches():
        x = (numbers[:, None] + shift + torch.arange(WIDTH)).sin()
        if "residual" in features:
            x = x + state.residual
        loss = (
            weight * (state.model(x, state.step % 3 == 0) - x.cos() - state.penalty).square().mean()
        )
        (state.scaler.scale(loss) if "scaler" in features else loss).backward()
        if "per rank" in features and weight:
            state.seen += [[step.epoch, number] for number in numbers.tolist()]
    if "residual" in features:
        state.residual += x.detach().mean(0) / 10


def update(state, features):
    for weight, copy in state.model.pairs:
        if weight.grad is not None:
            dist.all_reduce(weight.grad.div_(state.world_size))
        if copy is not weight:
            copy.grad = None if weight.grad is None else weight.grad.double()
    if "scaler" in features:
        state.scaler.step(state.optimizer)
        state.scaler.update()
    else:
        state.optimizer.step()
    with torch.no_grad():
        for weight, copy in state.model.pairs if "master copies" in features else ():
            weight.copy_(copy)


def train(state, features, strike):
    model = state.model
    model.train()
    for step in state.data:
        now = state.step
        if "unfrozen" in features and now == 2:
            model.layers[0].requires_grad_(True)
        if "modes" in features:
            model.calls += 1
            model.drift += 0.01
            if now == 2:
                model.layers[1].eval()
                model.gain = 0.9
        if "data write" in features and now in (3, 5, 6):
            model.layers[2].weight.data[1, 3] *= 0.5
        begins, ends = (now % 3 == 0, now % 3 == 2) if "accumulated" in features else (True, True)
        if begins and "never zeroed" not in features:
            model.zero_grad(set_to_none="zeroed in place" not in features)
        strike("forward", state)
        backward(state, step, features)
        strike("backward", state)
        if ends:
            update(state, features)
            if "ema" in features:
                state.ema.update_parameters(model)
            if hasattr(state, "scheduler") and "after commit" not in features:
                state.scheduler.step()
        else:
            dist.barrier()
        strike("updated", state)
        state.commit(checkpoint=strike("save", state))
        if "after commit" in features:
            dist.barrier()
            strike("evaluation", state)
            dist.barrier()
            state.penalty += 0.01
            if ends and hasattr(state, "scheduler"):
                state.scheduler.step()
    modules = [model, *([state.ema] if "ema" in features else [])]
    weights = torch.cat([p.detach().flatten() for module in modules for p in module.parameters()])
    return {"weights": weights.tolist(), "seen": getattr(state, "seen", None)}


def strike(point, state):
    for number, (kind, where, step) in enumerate(options.get("faults", [])):
        if (where, step) != (point, state.step):
            continue
        if kind == "save":
            return True
        if kind == "stop":
            dist.barrier()  # A rank that is to die in this step has done so.
        if kind == "stop" and kit.once(f"fault-{number}-{state.rank}"):
            kit.note("fault", kind=kind)
            os.kill(os.getpid(), signal.SIGTERM)
            while not any("quiesce" in plan for plan in list(state._steps._client._plans.values())):
                time.sleep(0.005)
        last = state.rank == state.world_size - 1
        if kind == "kill" and last and kit.once(f"fault-{number}"):
            kit.die(kind=kind)
        if kind == "raise" and last and kit.once(f"fault-{number}"):
            kit.note("fault", kind=kind)
            raise RuntimeError("a planted error")
    return False


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    chosen = options["features"]
    given = (lambda: build(chosen)) if "zero" in chosen else build(chosen)
    kit.note("result", **outlast.elastic(train)(given, chosen, strike))
