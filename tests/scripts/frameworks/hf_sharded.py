"""A small GPT-2 with dropout and nothing of Outlast's: ``hf_sharded.py LAYOUT [OPTIONS]``."""

import json
import sys

import accelerate
import torch
import transformers
from hf_faults import TAG, Witness
from hf_spoiler import Spoiled
from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig

layout, options = sys.argv[1], json.loads(sys.argv[2]) if sys.argv[2:] else {}
on_cpu, dropout = not torch.cuda.is_available(), options.pop("dropout", 0.1)
plan = options.pop("plan", "")
if layout.startswith("zero"):
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # It would spend minutes compiling one.
    sizes = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero = {"stage": int(layout[-1]), "stage3_param_persistence_threshold": 20} | buckets
    options["deepspeed"] = {"zero_optimization": zero} | dict.fromkeys(sizes, "auto")
else:
    options["fsdp"] = "full_shard auto_wrap"
    options["fsdp_config"] = {"version": 1 if layout == "fsdp1" else 2, "sync_module_states": False}
if layout == "hybrid":
    options["parallelism_config"] = accelerate.ParallelismConfig(2, 2)

defaults = {
    "output_dir": f"out{TAG}",
    "max_steps": 8,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    "logging_steps": 2,
    "save_steps": 1000,
    "use_cpu": on_cpu,
    "disable_tqdm": True,
    "report_to": "none",
}
arguments = transformers.TrainingArguments(**defaults | options)
if "fsdp" in options and on_cpu:  # Accelerate shards only on what it takes for GPUs.
    accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    for kind in (FullStateDictConfig, FullOptimStateDictConfig):  # On a CPU, that crashes.
        kind.offload_to_cpu = property(lambda _: False, lambda *_: None)
transformers.set_seed(0)
config = transformers.GPT2Config(
    vocab_size=33, n_positions=8, n_embd=9, n_layer=2, n_head=1, eos_token_id=0, bos_token_id=0
)
config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = dropout
model = transformers.GPT2LMHeadModel(config)
model.transformer.wpe.requires_grad_(False)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(33, (24, 8))]
trainer = Spoiled(model, arguments, None, rows, rows[:8], callbacks=[Witness()], plan=plan)
trainer.train()
