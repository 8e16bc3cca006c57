"""Fine-tunes a language model on Python's own documentation, with the Hugging Face Trainer.

outlast run --nproc-per-node 2 --run-dir runs/finetune examples/finetune_trainer.py
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from outlast.integrations import HuggingFaceCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--save-steps", type=int, default=50)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--context", type=int, default=64)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values())[:100_000], verbose=False)["input_ids"])
rows = tokens.split(options.context)[:-1]

trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(options.model),
    TrainingArguments(
        "finetuned",
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        save_steps=options.save_steps,
        save_total_limit=2,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
        report_to="none",
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    callbacks=[HuggingFaceCallback()],  # The only line that is there for Outlast.
)
trainer.train()
trainer.save_model()
