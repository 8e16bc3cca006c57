"""A GPT of GPT-2's size on a GPU, which logs its steps: ``transformer.py plain|elastic FOLDER``.

``FOLDER/options.json`` may give the plain script a ``save_every``, and ``dcp`` for how it saves.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

mode, folder = sys.argv[1:]
options = json.loads(Path(folder, "options.json").read_text())
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
with torch.device("cuda"):
    blocks = [
        nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, norm_first=True)
        for _ in range(12)
    ]
    model = nn.Sequential(nn.Embedding(50304, 768), *blocks, nn.Linear(768, 50304))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
log = os.open(f"{folder}/steps", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def backward(wrapped):
    tokens = torch.randint(50304, (16, 1024), device="cuda")
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.cross_entropy(wrapped(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    return loss.detach()


def done(step):
    place = f"{dist.get_rank()} {os.getpid()} {step} {dist.get_world_size()}"
    os.write(log, f"{time.time()} {place}\n".encode())


def plain():
    dist.init_process_group("cpu:gloo,cuda:nccl")
    saved, staged, written = {"step": 0}, None, None
    if options.get("dcp"):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.staging import DefaultStager

        stager = DefaultStager()  # Pinned, and in the background.
    if os.path.exists(f"{folder}/saved.pt"):
        saved = torch.load(f"{folder}/saved.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    wrapped = nn.parallel.DistributedDataParallel(model)
    for step in itertools.count(saved["step"] + 1):
        backward(wrapped)
        if staged is not None:
            staged.result()
        optimizer.step()
        done(step)
        if step % options.get("save_every", sys.maxsize) == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            if not options.get("dcp"):
                torch.save(state, f"{folder}/new")
                os.replace(f"{folder}/new", f"{folder}/saved.pt")
            else:
                if written is not None:
                    written.result()
                save = dcp.async_save(state, checkpoint_id=f"{folder}/dcp", async_stager=stager)
                staged, written = save.staging_completion, save.upload_completion


def elastic():
    import outlast

    @outlast.elastic
    def train(state):
        wrapped = outlast.ddp(state.model)
        while True:
            loss = backward(wrapped)
            optimizer.step()
            state.commit({"loss": loss})
            done(state.step)

    train(outlast.State(model=model, optimizer=optimizer))


{"plain": plain, "elastic": elastic}[mode]()
