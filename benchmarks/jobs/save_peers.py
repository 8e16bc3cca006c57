"""``save_peers.py GIB FOLDER``: torch's distributed checkpoint, and plain writes."""

import json
import mmap
import os
import shutil
import sys

import ballast
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

gib, folder = float(sys.argv[1]), sys.argv[2]
torch.set_num_threads(1)
model, optimizer = ballast.build(gib)
weights = model.state_dict()


def tuned_dcp(*, staged_in_background):
    """A reused stager with pinning off."""
    options = StagingOptions(False, False, staged_in_background, False)
    stager, pending = DefaultStager(options), {}

    def step(save):
        ballast.compute(gib)
        if staged := pending.pop("staged", None):
            staged.result()
        optimizer.step()
        if save:
            started = dcp.async_save(weights, checkpoint_id=f"{folder}/dcp", async_stager=stager)
            pending["staged"] = getattr(started, "staging_completion", None)
            pending["written"] = getattr(started, "upload_completion", started)

    def before_round():
        shutil.rmtree(f"{folder}/dcp", ignore_errors=True)
        ballast.let_the_disk_settle(gib)

    lost_s = ballast.lost_to_a_save(step, lambda: not pending["written"].done(), before_round)
    stager.close()
    return lost_s


def plain_write(flags):
    data = mmap.mmap(-1, int(gib * 2**30))
    torch.frombuffer(data, dtype=torch.float32).fill_(0.5)

    def write():
        fd = os.open(f"{folder}/plain", os.O_WRONLY | os.O_CREAT | flags)
        for start in range(0, len(data), 2**26):
            os.write(fd, memoryview(data)[start : start + 2**26])
        os.fsync(fd)
        os.close(fd)

    def remove():
        if os.path.exists(f"{folder}/plain"):
            os.unlink(f"{folder}/plain")
            ballast.let_the_disk_settle(gib)

    return ballast.median_of(write, remove)


results = {
    "dcp": tuned_dcp(staged_in_background=False),
    "dcp_background": tuned_dcp(staged_in_background=True),
    "load": ballast.median_of(lambda: dcp.load(weights, checkpoint_id=f"{folder}/dcp")),
    "write": min(plain_write(0), plain_write(os.O_DIRECT)),
}
print(json.dumps(results))
