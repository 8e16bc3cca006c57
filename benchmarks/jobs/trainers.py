"""A small GPT-2 with no line for Outlast: ``trainers.py transformers|lightning FOLDER``.

It logs the end of each step. It saves nothing, so a restart under torchrun has nothing to load.
"""

import os
import sys
import time

import torch
import transformers

framework, folder = sys.argv[1:]
if framework == "lightning":
    import lightning
log = os.open(f"{folder}/steps", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
transformers.set_seed(0)
sizes = {"vocab_size": 1024, "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1024, (2048, 64))]


def done(step):
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    os.write(log, f"{time.time()} {rank} {os.getpid()} {step} {size}\n".encode())


def train_with_transformers():
    class Log(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            done(state.global_step)

    arguments = transformers.TrainingArguments(
        f"{folder}/out",
        use_cpu=True,
        max_steps=10**6,
        per_device_train_batch_size=4,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Log()]).train()


def train_with_lightning():
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, *_):
            done(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = model
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        max_steps=10**6,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(rows, 4))


{"transformers": train_with_transformers, "lightning": train_with_lightning}[framework]()
