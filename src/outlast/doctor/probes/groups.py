"""The stages of a trial that use torch."""

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from outlast.doctor.messages import TryTorch
from outlast.doctor.probes.progress import Progress
from outlast.doctor.redaction import explain
from outlast.probes import product
from outlast.worker.comm.process_groups import ProcessGroups
from outlast.worker.pytorch import gpu

_ELEMENTS = 2**20


class Ranks:
    """The processes of one group, as they meet in their store."""

    def __init__(self, request: TryTorch, index: int) -> None:
        self.rank, self.size = request.first_rank + index, request.world_size
        self._store = TCPStore(
            request.store_address, request.store_port, self.size, is_master=self.rank == 0
        )

    def form(self, backend: str, name: str) -> None:
        store = PrefixStore(name, self._store)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)

    def agree(self, name: str, yes: bool = True) -> bool:
        """Waits for all ranks, and returns whether all have said yes."""
        self._store.set(f"{name}/{self.rank}", "yes" if yes else "no")
        answers = [self._store.get(f"{name}/{rank}") for rank in range(self.size)]
        return set(answers) == {b"yes"}

    def leave(self) -> None:
        """Rank 0 goes last, because the store ends with it."""
        if self.rank:
            self._store.add(f"left/{self.rank}", 1)
        else:
            self._store.wait([f"left/{rank}" for rank in range(1, self.size)])

    def check_sum(self, device: torch.device) -> None:
        values = torch.full([_ELEMENTS], self.rank + 1.0, device=device)
        dist.all_reduce(values)
        if not bool((values == self.size * (self.size + 1) / 2).all()):
            raise RuntimeError("an all-reduce gave a wrong sum")


def try_all(request: TryTorch, index: int, progress: Progress) -> None:
    progress.note(cuda=torch.version.cuda or torch.version.hip or "")
    progress.begin("gloo")
    ranks = Ranks(request, index)
    ranks.form("gloo", "gloo")
    ranks.check_sum(torch.device("cpu"))
    ranks.agree("summed")
    dist.destroy_process_group()
    if request.on_gpus:
        progress.begin("gpu")
        try:
            _try_gpu(index, progress)
        except Exception as error:  # This rank stays, or its peers would fail and be blamed too.
            progress.note(problem=explain(error))
        if ranks.agree("gpus", yes=not progress.trial.problem):
            try_nccl(ranks, progress)
    if not progress.trial.problem:
        progress.begin("done")
    ranks.leave()


def _try_gpu(index: int, progress: Progress) -> None:
    if not progress.trial.cuda:
        raise RuntimeError("this torch is built for CPUs only")
    torch.cuda.set_device(index)
    nccl = torch.cuda.nccl.version()
    progress.note(gpu=torch.cuda.get_device_name(), nccl=".".join(map(str, nccl)))
    product.check(gpu.current_device())


def try_nccl(ranks: Ranks, progress: Progress) -> None:
    """Does what the survivors of a dead rank do: they abort a collective, and form a new group."""
    groups, device = ProcessGroups(), gpu.current_device()
    progress.begin("nccl")
    groups.nccl.prepare()
    ranks.form("nccl", "first")
    ranks.check_sum(device)
    ranks.agree("connected")

    progress.begin("abort")
    if ranks.rank < ranks.size - 1:  # The last rank never enters it.
        dist.all_reduce(torch.ones(_ELEMENTS, device=device), async_op=True)
    ranks.agree("stuck")
    groups.end()
    gpu.current_stream(device).synchronize()
    ranks.agree("aborted")

    progress.begin("reinit")
    groups.nccl.prepare()
    ranks.form("nccl", "second")
    ranks.check_sum(device)
    ranks.agree("reconnected")
