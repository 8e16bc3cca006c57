"""A tiny training under a callback: ``released_job.py hf|lightning [STOP_AT]``.

Release 1 ran it up to a stop at step 3, to make ``tests/fixtures/{hf,lightning}-v1``.
"""

import os
import signal
import sys
import time

import torch
from torch.utils.data import DataLoader

from outlast import integrations

torch.manual_seed(0)
rows = [{"x": row} for row in torch.randn(16, 2)]
layer = torch.nn.Linear(2, 1)


def loss_of(x, step):
    print("step", step + 1, flush=True)
    if sys.argv[2:] == [str(step + 1)]:
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(2)
    return layer(torch.nn.functional.dropout(x)).square().mean()


if sys.argv[1] == "hf":
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            return {"loss": loss_of(x, trainer.state.global_step)}

    options = {"per_device_train_batch_size": 4, "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments("out", max_steps=6, report_to="none", **options)
    callbacks = [integrations.HuggingFaceCallback()]
    trainer = Trainer(Model(), arguments, train_dataset=rows, callbacks=callbacks)
    trainer.train()
else:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def training_step(self, batch):
            return loss_of(batch["x"], self.global_step)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    callbacks = [integrations.LightningCallback()]
    trainer = lightning.Trainer(max_steps=6, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(Module(), DataLoader(rows, 4, shuffle=True))
print("weights", layer.weight.tolist())
