"""A tiny GPT-2 under the Trainer. Its argument is JSON, with TrainingArguments of its own."""

import json
import os
import sys

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import faults
import kit
from outlast.integrations import HuggingFaceCallback
from outlast.worker.heartbeat import progress

TAG = os.environ.get("TAG", "")


class OtherCallback(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= faults.at(state.global_step)  # As its own handler would.

    def on_save(self, args, state, control, **_):
        if state.is_world_process_zero:
            with open(f"{args.output_dir}/checkpoint-{state.global_step}/mine.txt", "w") as file:
                file.write("from another callback")


class Noting(Trainer):
    def training_step(self, model, inputs, *rest):
        loss = super().training_step(model, inputs, *rest)
        rows, step = inputs["input_ids"][:, 0].tolist(), self.state.global_step + 1
        kit.note("batch", tag=TAG, step=step, rows=rows, loss=loss.item())
        return loss

    def evaluate(self, **options):
        before, metrics = progress.beats, super().evaluate(**options)
        kit.note("evaluated", tag=TAG, step=self.state.global_step, beats=progress.beats - before)
        return metrics


def make(callbacks, adapt=lambda model: model, **options):
    """20 rows: on two workers, an epoch is 5 batches and 3 steps. The first epoch is the best."""
    set_seed(0)
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    rows = [torch.cat([torch.tensor([n]), torch.randint(32, (7,))]) for n in range(20)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    defaults = {
        "output_dir": f"out{TAG}",
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "use_cpu": not torch.cuda.is_available(),
        "disable_tqdm": True,
        "report_to": "none",
    }
    if not hasattr(TrainingArguments, "enable_jit_checkpoint"):  # It came with transformers 5.
        options.pop("enable_jit_checkpoint", None)
    trainer = Noting(
        adapt(GPT2LMHeadModel(config)),
        TrainingArguments(**defaults | options),
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"age": trainer.state.global_step},
        callbacks=[*callbacks, OtherCallback()],
    )
    return trainer


def main(options):
    trainer = make([HuggingFaceCallback()], **options)
    trainer.train()
    best = trainer.state.best_model_checkpoint
    kit.note("done", tag=TAG, weights=faults.digest(trainer.model), best=best)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
