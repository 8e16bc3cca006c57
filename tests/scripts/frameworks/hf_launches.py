"""Launches one Trainer run again and again, each time a little changed, in one process."""

import dataclasses
import math
import os
import pathlib

import hf_job
from transformers import TrainerCallback

import faults
import kit
from outlast import UsageError
from outlast.integrations import HuggingFaceCallback, recipes

CHECKPOINTS = pathlib.Path(os.environ["LAB"], "run/checkpoints")
OPTIONS = {
    "num_train_epochs": 1,
    "lr_scheduler_type": "constant",
    "eval_strategy": "steps",
    "eval_steps": 1,
    "per_device_eval_batch_size": 20,
    "save_steps": 1000,
    "load_best_model_at_end": True,
    "metric_for_best_model": "age",
    "greater_is_better": False,
}


@dataclasses.dataclass
class Adapter:
    """Has what Outlast reads of PEFT's configurations."""

    __module__ = "peft.config"
    lora_alpha: int
    to_dict = dataclasses.asdict


class StepRecorder(TrainerCallback):
    def __init__(self):
        self.steps, self.rates = [], []

    def on_step_end(self, args, state, control, model, optimizer, **_):
        self.steps.append(state.global_step)
        self.rates.append(optimizer.param_groups[0]["lr"])
        kit.note("weights", step=state.global_step, weights=faults.digest(model))


def launch(name, change=lambda trainer: None, alpha=8, **options):
    faults.forget_trainings()
    recorder, error = StepRecorder(), None
    trainer = hf_job.make([HuggingFaceCallback(), recorder], **OPTIONS | options)
    trainer.compute_metrics = lambda _: {"age": trainer.state.global_step - 1 or math.nan}
    trainer.model.transformer.peft_config = {"default": Adapter(alpha)}
    change(trainer)
    try:
        trainer.train()
    except UsageError as refusal:
        error = str(refusal)
    weights, best = faults.digest(trainer.model), trainer.state.best_model_checkpoint
    kit.note("launch", name=name, error=error, weights=weights, best=best, **vars(recorder))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def save_no_model(trainer):
    trainer.save_model = lambda folder, **_: os.makedirs(folder)


def configure(**values):
    return lambda trainer: trainer.model.config.update(values)


launch("first")
launch("again", logging_steps=3)
launch("other data", lambda trainer: trainer.train_dataset[7]["input_ids"].fill_(1))
launch("more data", lambda trainer: trainer.train_dataset.extend(list(trainer.train_dataset)))
launch("other rate", learning_rate=0.5)
launch("shorter", max_steps=3)
launch("other model", configure(activation_function="relu"), max_steps=9)
launch("frozen", lambda trainer: trainer.model.transformer.wpe.requires_grad_(False), max_steps=9)
launch("other alpha", alpha=32, max_steps=9)
flip_a_bit(CHECKPOINTS / "checkpoint-2/model.safetensors")
launch("damaged best")
launch("last weights", load_best_model_at_end=False)
flip_a_bit(CHECKPOINTS / "checkpoint-2/model.safetensors")
for name in ("longer", "longer again"):
    launch(name, configure(resid_pdrop=0.0), max_steps=7, learning_rate=0.5, max_grad_norm=0.5)
recipes.FILE = "another.json"  # As if its checkpoints were from before there were recipes.
launch("no recipe", alpha=32, max_steps=8)
launch("no weights", save_no_model, alpha=32, max_steps=9)
