"""A small training with faults on request. Its one argument is a JSON object of options.

A fault is [point, step, rank], perhaps followed by "meet", a kind of ``fail`` or both, and strikes
once. With no kind, the worker dies.
"""

import contextlib
import copy
import hashlib
import json
import os
import random
import signal
import socket
import sys
import time

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import nn

import kit
import outlast
from outlast.worker.comm import nccl
from outlast.worker.pytorch import torch_private

options = json.loads(sys.argv[1]) if sys.argv[1:] else {}
device = torch.device(options.get("device", "cpu"))
now = {"step": 0, "entries": 0}


def at(point, step=None):
    step = now["step"] if step is None else step
    for number, (where, when, rank, *how) in enumerate(options.get("faults", [])):
        due = (where, rank) == (point, int(os.environ.get("RANK", 0))) and when in (step, None)
        if due and (options.get("repeat") or kit.once(f"fault-{number}")):
            if "meet" in how:  # Then fail together with the others that have this point.
                kit.once(f"{point}-{step}-{rank}")
                for other in options["faults"]:
                    if other[:2] == [where, when]:
                        kit.wait_for(f"{point}-{step}-{other[2]}")
            kit.note("fault", point=point, step=step)
            fail(how)


def fail(how):
    if "raise" in how:
        raise RuntimeError("a planted error")
    if "hang" in how:
        kit.sleep_for_ever()
    if "bad index" in how:  # On a GPU, every later call of this process fails too.
        torch.ones(1, device=device)[torch.tensor([7], device=device)].item()
    if "cut" in how:
        cut_connections()
    else:
        os.kill(os.getpid(), signal.SIGSTOP if "freeze" in how else signal.SIGKILL)


def cut_connections():
    """Breaks every TCP connection and kills no process, as a network failure would."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr:
            with socket.socket(fileno=os.dup(connection.fd)) as sock, contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


class Noisy(torch.utils.data.Dataset):
    """Draws from all three generators, as augmentation does."""

    def __len__(self):
        return options.get("samples", 50)

    def __getitem__(self, index):
        x = torch.randn(8) + random.random() + np.random.rand()
        return x, x.sum().tanh().unsqueeze(0), index


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        width = options.get("width", 32)
        self.first = nn.Linear(8, width)
        self.norm = nn.BatchNorm1d(width) if options.get("batchnorm") else nn.Identity()
        self.dropout = nn.Dropout(options.get("dropout", 0.2))
        self.middle = nn.Linear(width, width)
        self.last = nn.Linear(width, 1)

    def forward(self, x):
        x = self.dropout(self.norm(self.first(x)).relu())
        at("forward")
        if x.requires_grad:
            x.register_hook(lambda _: at("backward"))
        return self.last(self.middle(x).relu())


class FaultOnLoad:
    """A field whose loading shows that a state is being passed on."""

    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        at("restore")


class Adam(torch.optim.AdamW):
    def _init_group(self, group, *args):
        if group is self.param_groups[1]:  # The first group has been updated by now.
            at("optimizer")
        return super()._init_group(group, *args)


def build():
    torch.manual_seed(int(os.environ.get("RANK", 0)))  # Rank 0's weights must win.
    model = Model().to(device)
    if options.get("fsdp"):
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        model = Model()
        mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
        fully_shard(model.middle, mesh=mesh)
        fully_shard(model, mesh=mesh)
    parameters = list(model.parameters())
    groups = [{"params": parameters[:2]}, {"params": parameters[2:]}]
    optimizer = Adam(groups, lr=0.01, fused=options.get("fused"))
    extras = {}
    if options.get("ema"):
        extras["ema"] = copy.deepcopy(model).requires_grad_(False)
    if options.get("scaler"):
        extras["scaler"] = torch.amp.GradScaler(device.type, growth_interval=3)
    data = outlast.Data(
        Noisy(),
        options.get("batch", 16),
        micro_batch_size=options.get("micro", 2),
        epochs=None,
        steps=options.get("steps", 12),
        num_workers=options.get("loaders", 0),
    )
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6], 0.5)
    return outlast.State(
        model=model, optimizer=optimizer, schedule=schedule, data=data, spy=FaultOnLoad(), **extras
    )


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def flat(tensors):
    return torch.cat([whole(tensor).flatten() for tensor in tensors])


def digest(state):
    ema = list(state.ema.parameters()) if options.get("ema") else []
    moments = [s[key] for s in state.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    data = flat([*state.model.parameters(), *ema, *moments]).numpy().tobytes()
    return hashlib.sha256(data).hexdigest()


def update(state):
    if options.get("scaler"):
        state.scaler.unscale_(state.optimizer)
        dist.barrier()
        at("unscaled")
        dist.barrier()
        state.scaler.step(state.optimizer)
        state.scaler.update()
    else:
        state.optimizer.step()
    state.schedule.step()


@outlast.elastic(
    backend=options.get("backend"),
    guard=outlast.Guard(nonfinite="ignore" if "nan_at" in options else "skip"),
)
def train(state):
    now["step"] = state.step
    process = psutil.Process()
    usage = {"fds": process.num_fds(), "threads": process.num_threads()}
    kit.note(
        "entered", step=state.step, size=state.world_size, rss=process.memory_info().rss, **usage
    )
    if options.get("digest_on_entry"):
        kit.note("loaded", digest=digest(state))
    at("entry")
    if options.get("fsdp"):
        model = state.model
    elif options.get("stock"):
        model = nn.parallel.DistributedDataParallel(state.model)
        now.setdefault("wrappers", []).append(model)  # As a traceback would keep them.
    else:
        model = outlast.ddp(state.model, bucket_cap_mb=0.002)
    for step in state.data:
        now["step"] = state.step
        if options.get("lockstep"):  # At a fault, all are in one step with their snapshots staged.
            state._steps._stager.finish()
            dist.barrier()
        if state.step == options.get("pause_at"):
            kit.note("paused")
            kit.wait_for("go")
        if options.get("ema"):  # Early in the step and through .data: the worst case.
            for mean, weight in zip(state.ema.parameters(), state.model.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.1)
        state.optimizer.zero_grad()
        seen = []
        for (x, y, index), weight in step.batches(model):
            loss = weight * nn.functional.mse_loss(model(x.to(device)), y.to(device))
            (state.scaler.scale(loss) if options.get("scaler") else loss).backward()
            step.record(loss=loss)
            seen += index.tolist() if weight else []
        gradient = options.get("gradients") and flat(p.grad for p in model.parameters()).tolist()
        update(state)
        at("updated")
        if options.get("late_collective"):
            dist.all_reduce(torch.ones(1, device=device))
        if state.step + 1 == options.get("nan_at") and kit.once(f"nan-{state.rank}"):
            state.model.last.bias.data.fill_(float("nan"))
        saved = state.commit({"lr": 0.01}, checkpoint=state.step + 1 in options.get("save_at", []))
        kit.note(
            "step",
            step=state.step,
            seen=seen,
            size=state.world_size,
            gradient=gradient,
            saved=saved,
        )
        at("committed")
        if not kit.allowed("hurry"):
            time.sleep(options.get("slow", 0))
    at("end", 0)
    kit.note("ended", collectives=torch_private.collectives())
    weights = flat(state.model.parameters()).tolist() if options.get("width", 32) < 100 else None
    scale = state.scaler.get_scale() if options.get("scaler") else None
    return {"digest": digest(state), "weights": weights, "scale": scale, "step": state.step}


def die_while_forming():
    """Adds fault points after this rank has published its address and before it has connected."""
    from outlast.worker.comm.store import GenerationStore

    wait = GenerationStore.wait

    def wait_or_die(store, keys, *rest):
        if any(key.rpartition("/")[2].isdigit() for key in keys):
            at("forming")
        return wait(store, keys, *rest)

    GenerationStore.wait = wait_or_die
    connect = nccl._connect
    nccl._connect = lambda *args: (at("connecting"), connect(*args))


if __name__ == "__main__":
    kit.note("started")
    at("script")
    die_while_forming()
    if options.get("aborts_hang"):
        nccl._abort = lambda _: kit.sleep_for_ever()
    if options.get("own_group"):
        dist.init_process_group(options.get("backend", "gloo"))
    kit.note("result", **train(build if options.get("fsdp") or options.get("factory") else build()))
    if options.get("own_group"):
        dist.destroy_process_group()
