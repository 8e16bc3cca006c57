"""A script that saves by itself: ``by_hand.py reporting`` or ``by_hand.py plain [CHECKPOINT]``."""

import itertools
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import soaking
from outlast import train

REPORTS = sys.argv[1] == "reporting" and not soaking.IS_REFERENCE
EVERY, KEEP = 5, 3


def load():
    if REPORTS and (checkpoint := train.get_checkpoint()):
        with checkpoint.as_directory() as folder:
            return torch.load(Path(folder, "state.pt"))
    return torch.load(sys.argv[2]) if sys.argv[2:] else None


def report(state):
    with tempfile.TemporaryDirectory(dir=soaking.LAB) as folder:
        if state["step"] // EVERY % size == rank:
            torch.save(state, Path(folder, "state.pt"))
        train.report({"step": state["step"]}, train.Checkpoint(folder))


def save(state):
    """In place, so a kill leaves half a file for ``${checkpoint}`` to pass over."""
    folder = Path(os.environ["SAVES"])
    path = folder / f"step_{state['step']:08}.pt"
    try:
        with path.open("wb") as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:
        print("not saved:", error, error.__context__, flush=True)
        path.unlink(missing_ok=True)
    for old in sorted(folder.glob("step_*.pt"))[:-KEEP]:
        old.unlink(missing_ok=True)


soaking.announce()
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
model, rows, done = soaking.make_model(), soaking.make_rows(), 0
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
if saved := load():
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
for step in itertools.count(done + 1):
    soaking.begin(step, rank, size, model)
    if soaking.is_last(step):
        break
    torch.manual_seed(step * size + rank)
    optimizer.zero_grad()
    soaking.loss_of(model, rows[torch.randint(len(rows), (4,))]).backward()
    # DDP would add in another order in its first step after a restart.
    gradients = [each.grad for each in model.parameters()]
    total = torch.nn.utils.parameters_to_vector(gradients)
    dist.all_reduce(total)
    torch.nn.utils.vector_to_parameters(total, gradients)
    optimizer.step()
    if step % EVERY == 0 and not soaking.IS_REFERENCE:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        if REPORTS:
            report(state)
        elif rank == 0:
            save(state)
dist.destroy_process_group()
