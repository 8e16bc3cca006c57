"""Fine-tunes as people do, with nothing of Outlast's. The first argument says how."""

import sys

import accelerate
import torch
import transformers
from hf_faults import TAG, Witness

kind, name = sys.argv[1:]
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
texts = [f"The number {n} comes after {n - 1}" + ", and so on" * (n % 3) for n in range(12)]
options = {
    "output_dir": f"out{TAG}",
    "max_steps": 6,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "logging_steps": 2,
    "save_steps": 1000,
    "use_cpu": not torch.cuda.is_available(),
    "bf16": False,
    "disable_tqdm": True,
    "report_to": "none",
}


def tiny():
    config = transformers.GPT2Config(n_positions=32, n_embd=8, n_layer=2, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder := f"tiny{TAG}-{id(config)}")
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def plain(model, **more):
    arguments = transformers.TrainingArguments(**options | more)
    if arguments.fsdp and arguments.use_cpu:  # Accelerate shards only on what it takes for GPUs.
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    return transformers.Trainer(
        model,
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [tokenizer(text) for text in texts],
        callbacks=[Witness()],
    )


if kind == "lora":
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, fan_in_fan_out=True)
    plain(peft.get_peft_model(base, lora)).train()
elif kind == "trl":
    import datasets
    import trl

    model, reference = tiny(), tiny()
    trl.SFTTrainer(
        model,
        trl.SFTConfig(**options),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        processing_class=tokenizer,
        callbacks=[Witness()],
    ).train()
    pairs = {"prompt": texts, "chosen": [" Yes."] * 12, "rejected": [" Not at all."] * 12}
    trl.DPOTrainer(
        model,
        reference,
        trl.DPOConfig(**options | {"output_dir": f"dpo{TAG}"}),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=tokenizer,
        callbacks=[Witness(100)],
    ).train()
elif kind == "fsdp":
    plain(tiny(), save_steps=2, fsdp="full_shard auto_wrap", fsdp_config={"version": 2}).train()
elif kind == "zero":
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # It would spend minutes compiling one.
    sizes = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    config = {"zero_optimization": {"stage": 2}} | dict.fromkeys(sizes, "auto")
    plain(tiny(), save_steps=2, deepspeed=config).train()
