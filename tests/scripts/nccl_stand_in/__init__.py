"""A process-group backend for CPU tensors that fails the way NCCL does.

- A call returns at once. Its kernel finishes when the peers' data has come.
- A dead peer raises nothing. The kernel never finishes, and holds up the stream behind it. The host
  runs ahead of such a kernel on garbage until it synchronizes, or reads an integer result.
- A communicator connects in its first call, and its transports in its first real collective. Both
  block the caller, and no abort ends them.
- An abort lets this rank's kernels finish on garbage, and those of its peers too, on any node.
- An abort then waits until the CUDA graphs with collectives are reset, the peers on its node have
  aborted as well, and no other communicator has a kernel left. So groups deadlock if they are
  aborted in turn.
- After ``lab.allow("aborts-hang")``, or ``"aborts-hang-RANK"``, an abort frees nothing and never
  returns.

It does not model NCCL's own errors, torch's watchdog, the driver's locks, or GPU memory.
``on_stand_in.py`` runs a script on it.
"""

import torch
import torch.distributed as dist

from nccl_stand_in.device import Graph, stream
from nccl_stand_in.group import NAME, Group
from outlast.worker.comm.process_groups import ProcessGroups
from outlast.worker.pytorch import gpu


def install():
    """Every process group of this process is then a stand-in, whatever backend it asks for."""
    dist.Backend.register_backend(NAME, Group, devices=["cpu"])
    gpu.current_device = lambda: torch.device("cpu")
    gpu.current_stream = lambda _device=None: stream
    torch.cuda.CUDAGraph = Graph
    form, init = ProcessGroups.form, dist.init_process_group
    ProcessGroups.form = lambda self, client, spec, _, to: form(self, client, spec, NAME, to)
    dist.init_process_group = lambda _backend=None, **options: init(NAME, **options)
