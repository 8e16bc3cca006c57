"""A script for ``transformers.Trainer`` that knows nothing of Outlast."""

import sys

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import soaking

sys.modules["deepspeed"] = None  # If it is installed, each worker would take seconds to import it.


class Soaked(Trainer):
    def training_step(self, model, inputs, *rest):
        if soaking.is_left_out(self.state.global_step + 1):
            return torch.zeros(())
        return super().training_step(model, inputs, *rest)

    def compute_loss(self, model, inputs, **_):
        step, args = self.state.global_step + 1, self.args
        factor = soaking.factor(step, holds_poison=args.process_index == step % args.world_size)
        return factor * soaking.loss_of(model, inputs["rows"])


class Noting(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        soaking.begin(state.global_step + 1, args.process_index, args.world_size, model)

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= soaking.is_last(state.global_step + 1)

    def on_train_end(self, args, state, control, model, **_):
        soaking.note(state.global_step + 1, args.process_index, args.world_size, model)


soaking.announce()
arguments = TrainingArguments(
    "out",
    max_steps=soaking.FOR_EVER,
    per_device_train_batch_size=4,
    learning_rate=0.01,
    save_strategy="no",
    use_cpu=True,
    ddp_find_unused_parameters=False,
    remove_unused_columns=False,
    disable_tqdm=True,
    report_to="none",
)
data = [{"rows": row} for row in soaking.make_rows()]
Soaked(soaking.make_model(), arguments, train_dataset=data, callbacks=[Noting()]).train()
