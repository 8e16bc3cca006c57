"""The least that a framework's callback does with ``RunClient``, around a step that adds a rate."""

import json
import os

import safetensors.torch
import torch

import faults
import kit
from outlast.integrations.recipes import Role, Setting, TrainingRecipe
from outlast.integrations.run import RunClient
from outlast.protocol.entries import RetentionHint

RANK, WORKERS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if WORKERS > 1:
    torch.distributed.init_process_group("gloo")


def save(folder, weights, step):
    os.makedirs(folder, exist_ok=True)
    torch.save(weights + RANK, f"{folder}/shard-{RANK}.pt")
    if RANK == 0:
        safetensors.torch.save_file({"weight": weights}, f"{folder}/model.safetensors")
        torch.save(weights * 2, f"{folder}/optimizer.pt")
        with open(f"{folder}/state.json", "w") as file:
            json.dump({"step": step}, file)


def stays(name):
    return name != "optimizer.pt"


def train(rate, steps, out="out", start=0.0, after_save=lambda run, folder: None):
    """Returns the last weight. The first checkpoint is the best."""
    run = RunClient(WORKERS, "", out)
    run.mark_trained()
    recipe, weights, done = TrainingRecipe(run), torch.full((2**19,), start), 0
    if entry := run.latest():
        folder, done = run.fetch(entry, "state.json"), entry.step
        weights = safetensors.torch.load_file(f"{folder}/model.safetensors")["weight"].clone()
        recipe.resume(folder, run.locate(entry))
        run.put_back(entry, f"{out}/checkpoint-{done}", stays)
        run.drop_download()
        assert run.find(entry.wish.best).step == 1
    recipe.add({"rate": Setting(rate, Role.APPLIED), "steps": Setting(steps, Role.LENGTH)})
    recipe.check_changes(finished=done >= steps, overshot=done > steps)
    for step in range(done + 1, steps + 1):
        faults.at(run.run_step(step))
        weights += rate
        kit.note("step", training=run.training, step=step)
        with run.saving(folder := f"{out}/checkpoint-{step}"):
            save(folder, weights, step)
        assert run.is_pending(f"{folder}/shard-{RANK}.pt")
        recipe.write(folder)
        run.upload(step, {"loss": step}, RetentionHint(None, 1, "loss"), folder, keep=stays)
        after_save(run, folder)
    run.close()
    return weights[0].item()
