"""``foreign_writers.py WRITER FOLDER``: tiny checkpoints, saved by the real libraries."""

import os
import sys

import torch


def distributed(folder):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    child = os.fork()
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=int(not child), world_size=2
    )
    mesh = init_device_mesh("cpu", (2,))

    def cut(shape, axis):
        whole = torch.arange(shape[0] * shape[1], dtype=torch.float32).reshape(shape)
        return distribute_tensor(whole, mesh, [Shard(axis)])

    tensors = {"rows": cut((7, 4), 0), "columns": cut((3, 5), 1), "one_row": cut((1, 6), 0)}
    state = {"model": tensors | {"bias": torch.ones(3)}, "step": 8}
    dcp.save(state, checkpoint_id=f"{folder}/two-ranks")
    dcp.save(state, checkpoint_id=f"{folder}/per-rank", use_collectives=False)
    writer = dcp.HuggingFaceStorageWriter(f"{folder}/as-safetensors", save_distributed=True)
    dcp.save({"rows": tensors["rows"], "columns": tensors["columns"]}, storage_writer=writer)
    dist.barrier()
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def accelerate(folder):
    import accelerate

    class Progress:
        def state_dict(self):
            return {"epoch": 1}

        load_state_dict = None

    child = os.fork()
    rank = int(not child)
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/accelerate-store", rank=rank, world_size=2
    )
    os.environ.update(RANK=f"{rank}", LOCAL_RANK=f"{rank}", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    naming = accelerate.utils.ProjectConfiguration(f"{folder}/project")
    accelerator = accelerate.Accelerator(cpu=True, project_config=naming)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    accelerator.register_for_checkpointing(Progress(), Progress())
    for step in (2, 4):
        accelerator.backward(model(torch.ones(4)).sum())
        optimizer.step()
        accelerator.save_state(f"{folder}/accelerate/step_{step}")
    accelerator.save_state(f"{folder}/alone")
    naming.automatic_checkpoint_naming = True
    accelerator.save_state()
    accelerator.wait_for_everyone()
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def trainer(folder):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    arguments = transformers.TrainingArguments(
        f"{folder}/trainer", max_steps=4, save_steps=2, logging_steps=1, use_cpu=True, report_to=[]
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 32
    fitter = transformers.Trainer(model, arguments, train_dataset=data)
    fitter.train()
    fitter.save_model()
    fitter.save_state()
    model.save_pretrained(f"{folder}/pretrained", max_shard_size=2000)


def lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 2)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        f"{folder}/lightning", every_n_train_steps=2, save_top_k=-1, save_last=True
    )
    fitter = lightning.Trainer(max_steps=4, accelerator="cpu", logger=False, callbacks=[saver])
    fitter.fit(Module(), torch.utils.data.DataLoader(torch.randn(8, 4)))
    fitter.save_checkpoint(f"{folder}/weights.ckpt", weights_only=True)


if __name__ == "__main__":
    import torch._dynamo  # Once for all writers.

    for name in sys.argv[1].split(","):
        if writer := os.fork():  # Each has process groups and variables of its own.
            assert os.waitpid(writer, 0)[1] == 0
        else:
            globals()[name](sys.argv[2])
            os._exit(0)
