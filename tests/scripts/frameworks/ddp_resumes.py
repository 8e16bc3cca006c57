"""On three forked ranks: resumes DDP trainings in new wrappers, with and without a DDPState."""

import copy
import io
import os

import torch
import torch._dynamo  # DDP needs it, so it is imported once for all ranks.
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import kit
from outlast.integrations.ddp_state import DDPState

CASES = {
    "stock": {},
    "small buckets": {"bucket_cap_mb": 0.0005, "gradient_as_bucket_view": True},
    "static graph": {"static_graph": True},
    "own buffers": {"broadcast_buffers": False},
    "hook": {},
    "unused parameters": {"find_unused_parameters": True},
}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = torch.nn.Linear(9, 1), torch.nn.Linear(7, 9)
        self.norm = torch.nn.BatchNorm1d(9)
        self.register_buffer("mask", torch.ones(100_000, dtype=torch.bool))
        self.register_buffer("mean", torch.zeros(9), persistent=False)

    def forward(self, rows):
        hidden = self.norm(self.first(rows)).tanh()
        self.mean.data.lerp_(hidden.detach().mean(0), 0.5)
        return self.last(hidden - self.mean).square().mean()


def train(case, saved=None, *, restore=True):
    """Steps 0 to 4, or 2 to 4 from what was saved."""
    torch.manual_seed(0)
    net = Net()
    wrapper = torch.nn.parallel.DistributedDataParallel(net, **CASES[case])
    if case == "hook":
        wrapper.register_comm_hook(None, fp16_compress_hook)
    state, optimizer = DDPState(wrapper), torch.optim.SGD(net.parameters(), 0.3)
    if saved:
        weights, ranks = saved
        net.load_state_dict(weights)
        first = ranks[0] if restore else ranks[0] | {"gradient_order": []}
        state.restore(first, ranks[dist.get_rank()])
    for step in range(2 if saved else 0, 5):
        torch.manual_seed(10 * step + dist.get_rank())
        optimizer.zero_grad()
        if case != "static graph":
            with wrapper.no_sync():
                wrapper(torch.randn(4, 7)).backward()
        wrapper(torch.randn(4, 7)).backward()
        torch.save(state.capture(), file := io.BytesIO())
        assert len(file.getvalue()) < 5000  # The mask is left out.
        optimizer.step()
        if step == 1:
            dist.all_gather_object(files := [None] * 3, file.getvalue())
            saved = copy.deepcopy(net.state_dict()), [torch.load(io.BytesIO(f)) for f in files]
    return saved, [tensor.tolist() for tensor in (*net.parameters(), net.norm.running_var)]


def main(rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{os.environ['LAB']}/store", rank=rank, world_size=3)
    for case in CASES:
        saved, want = train(case)
        same = [train(case, saved, restore=restore)[1] == want for restore in (True, False)]
        kit.note("resumed", case=case, same=same)
    dist.destroy_process_group()


torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
