"""The GPT of ``gpt.py``, with its weights and Adam's state sharded by FSDP2.

    outlast run --nproc-per-node 4 --run-dir runs/fsdp examples/fsdp.py

No survivor holds a dead worker's shard, so after a kill all go back to the last snapshot in the
agent's memory. With ``--max-restarts 0 --min-workers 2`` the job shrinks instead, and reshards.
"""

import os

import gpt
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import outlast

args = gpt.parse_arguments()
windows, vocabulary = gpt.load_windows(args)


def build() -> outlast.State:
    """Sharding needs the process group, so this is called again for each new one."""
    torch.manual_seed(0)
    model = gpt.GPT(vocabulary, args.context, args.width, args.layers)
    mesh = dist.init_device_mesh(gpt.pick_device().type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    data = outlast.Data(windows, args.batch_size, epochs=None, steps=args.steps, mesh=mesh)
    return outlast.State(model=model, data=data, **gpt.make_optimizer(model, args))


@outlast.elastic
def train(state: outlast.State) -> None:
    print(f"rank {state.rank} of {state.world_size} (pid {os.getpid()}) is at step {state.step}")
    gpt.run_steps(state, state.model)


if __name__ == "__main__":
    train(build)
