"""One worker saves 1 GiB of weights and Adam's moments: ``framework_save.py trainer|lightning``.

It prints how much longer the pause between two steps was at each save than without one. The forward
pass sleeps, as while a GPU is at work. Outside an Outlast run the callbacks do nothing.
"""

import json
import statistics
import sys
import time

import torch

SAVES, SAVE_EVERY, FORWARD_S, LAYERS, WIDTH = 4, 4, 2, 85, 1024
STEPS = SAVES * SAVE_EVERY + 1
rows = [{"x": torch.ones(WIDTH)}] * STEPS
layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
optimizer = torch.optim.AdamW(layers.parameters(), fused=True)
began, ended = [], []
optimizer.register_step_post_hook(lambda *_: ended.append(time.perf_counter()))


def loss_of(x):
    began.append(time.perf_counter())
    time.sleep(FORWARD_S)
    return sum(layer(x).mean() for layer in layers)


def under_trainer():
    import transformers

    from outlast.integrations import HuggingFaceCallback

    class Model(torch.nn.Module):
        def forward(self, x):
            return {"loss": loss_of(x)}

    (model := Model()).layers = layers
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=STEPS,
        save_steps=SAVE_EVERY,
        save_total_limit=2,
        per_device_train_batch_size=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    options = {"callbacks": [HuggingFaceCallback()], "optimizers": (optimizer, None)}
    transformers.Trainer(model, arguments, None, rows, **options).train()


def under_lightning():
    import lightning

    from outlast.integrations import LightningCallback

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(batch["x"])

        def configure_optimizers(self):
            return optimizer

    (model := Model()).layers = layers
    saves = lightning.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=SAVE_EVERY)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=STEPS, callbacks=[saves, LightningCallback()], **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(rows))


{"trainer": under_trainer, "lightning": under_lightning}[sys.argv[1]]()
pauses = [start - end for end, start in zip(ended, began[1:], strict=False)]
usual = statistics.median(pauses)  # Most steps have no save.
print(json.dumps([pause - usual for pause in pauses[SAVE_EVERY - 1 :: SAVE_EVERY]]))
