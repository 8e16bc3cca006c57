"""Trainings with bad steps. Each argument is one's options, as JSON. See ``hf_spoiler``."""

import json
import sys

import torch
import transformers
from hf_faults import TAG, Witness
from hf_spoiler import Spoiled

import kit
import outlast
from outlast.integrations import HuggingFaceCallback


class Regression(torch.nn.Module):
    """With ``is_random``, all that a step can change beside the weights is changed."""

    def __init__(self, is_random, width):
        super().__init__()
        middle = [torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.2)] * is_random
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(8, width), *middle, torch.nn.Linear(width, 1)
        )

    def forward(self, x, labels):
        return {"loss": (self.layers(x)[:, 0] - labels / 50).square().mean()}


class Rows(torch.utils.data.Dataset):
    """The ``broken`` ones raise, and the ``odd`` ones fit no batch. A calm run drops both."""

    def __init__(self, count, model, broken, odd):
        self.count, self.model, self.broken, self.odd = count, model, broken, odd

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        if (info := torch.utils.data.get_worker_info()) is not None:
            assert info.dataset is self
        if TAG and number in (*self.broken, *self.odd):
            return None
        if number in self.broken:
            raise ValueError("a torn record")
        if number in self.odd:
            return {"x": torch.zeros(3), "labels": 0.0}
        if self.model in ("text", "packed"):
            ids = (torch.arange(8) * (number + 3)) % 31
            return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) < number % 9, -100)}
        noise = torch.rand(8) / 10 if self.model == "random" else 0
        return {"x": torch.arange(8.0).mul(number).sin() + noise, "labels": float(number)}


def collate(rows):
    return transformers.default_data_collator([row for row in rows if row is not None])


def pack(rows):
    """One row for the whole batch."""
    batch = {key: value.view(1, -1).clone() for key, value in collate(rows).items()}
    batch["labels"][:, ::8] = -100
    return batch | {"position_ids": torch.arange(8).repeat(1, len(rows))}


def train(number, model="random", rows=48, broken=(), odd=(), guard=None, scaler=False, **options):
    width = options.pop("width", 32)
    spoiling = {key: options.pop(key) for key in options.keys() & {"plan", "fits", "gathers"}}
    defaults = {
        "output_dir": f"out{TAG}{number}",
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "optim": "adamw_torch" if model == "random" else "sgd",  # Adam would hide a wrong scale.
        "max_grad_norm": 1.0 if model == "random" else 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": not torch.cuda.is_available(),
        "ddp_find_unused_parameters": False,
        "ddp_bucket_cap_mb": 0,
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0.0
    is_text = model in ("text", "packed")
    trainer = Spoiled(
        transformers.GPT2LMHeadModel(config)
        if is_text
        else Regression(model in ("random", "noisy"), width),
        transformers.TrainingArguments(**defaults | options),
        pack if model == "packed" else collate,
        Rows(rows, model, broken, odd),
        callbacks=[Witness(100 * number)],
        **spoiling,
    )
    if guard is not None:
        trainer.add_callback(HuggingFaceCallback(trainer, guard=outlast.Guard(**guard)))
    if scaler:  # Accelerate makes one only on a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type)
    trainer.train()
    values = torch.cat([each.detach().flatten() for each in trainer.model.parameters()])
    kit.note("weights", tag=TAG, number=number, values=values[:2000].tolist())


for place, text in enumerate(sys.argv[1:]):
    train(place, **json.loads(text))
