"""As ``guarded.py``, for a small GPT-2 under the Trainer."""

import functools
import json
import tempfile
import time

import torch
import transformers

from outlast.integrations import HuggingFaceCallback, guarding
from outlast.integrations.guarding import probe, samples
from outlast.integrations.hugging_face.bad_steps import BadSteps

STEPS, WARM_STEPS = 60, 5
spent_s, is_guard, since = 0.0, False, 0.0


def switch(to_guard):
    global spent_s, is_guard, since
    was_guard, now = is_guard, time.thread_time()
    spent_s, is_guard, since = spent_s + (now - since) * was_guard, to_guard, now
    return was_guard


def count(owner, names, *, for_guard):
    """The guard's calls hold the Trainer's and the other way round, so each has its own time."""

    for name in names.split():
        setattr(owner, name, timed(getattr(owner, name), for_guard))


def timed(function, for_guard):
    @functools.wraps(function)
    def call(*args, **kwargs):
        outer = switch(for_guard)
        result = function(*args, **kwargs)
        switch(outer)
        return result

    return call


count(BadSteps, "_training_step before_update after_update end_step gradients", for_guard=True)
count(guarding.StepGuard, "admit before_backward capture", for_guard=True)
count(probe.Probe, "measure", for_guard=True)
count(samples._Samples, "__getitems__", for_guard=True)
count(transformers.Trainer, "training_step", for_guard=False)


class Clock(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == WARM_STEPS:
            self.began = time.process_time(), spent_s
        if state.global_step == STEPS and state.is_world_process_zero:
            step_s, guard_s = time.process_time() - self.began[0], spent_s - self.began[1]
            steps = STEPS - WARM_STEPS
            print(json.dumps({"step_s": step_s / steps, "guard_s": guard_s / steps}))


transformers.set_seed(0)
sizes = {"vocab_size": 1024, "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1024, (2048, 64))]
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS + 1,
        per_device_train_batch_size=4,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    callbacks = [HuggingFaceCallback(), Clock()]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
