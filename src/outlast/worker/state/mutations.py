"""Notices that tensors have been written to since a commit, without reading them all.

Nearly every write raises the tensor's version counter. ``.data`` and ``.numpy()`` give aliases
whose writes do not. So a tensor gets a checksum when such an alias is made, before anything can be
written through it, and at the commit if an alias is still alive. A few bytes of each weight are
kept as well, for kernels that write through a bare pointer: collectives, and CUDA graphs.
"""

import ctypes
import functools
import itertools
import operator
from collections import Counter, defaultdict
from typing import Any

import torch

from outlast.worker.pytorch import checksums, tensors, torch_private

_SAMPLE = checksums.SAMPLE_BYTES
_IS_CPU, _IS_CUDA, _NBYTES = map(operator.attrgetter, ("is_cpu", "is_cuda", "nbytes"))


class MutationDetector:
    """It runs for every tensor in every step, so it uses ``map`` on lists and no Python loops."""

    def __init__(
        self,
        weights: list[torch.Tensor],
        moments: list[torch.Tensor],
        copied: list[torch.Tensor],
        *,
        audit: bool = False,
        aliases: bool = True,
    ) -> None:
        """``copied`` are the live tensors that the commit has a copy of.

        With ``audit``, every weight gets a checksum. Without ``aliases``, none does.
        """
        self._weights, self._moments = weights, moments
        self._copied = [tensor for tensor in copied if not tensor.is_inference()]
        self._all = [*weights, *moments, *self._copied]
        self._versions = torch_private.versions(self._all)
        self._plain = set(map(type, weights)) <= {torch.nn.Parameter, torch.Tensor}
        self._marks = self._mark()
        self._on_gpu = list(filter(_IS_CUDA, weights))
        self._gpu_samples = _gpu_samples(self._on_gpu)
        summed = weights if audit else _aliased(weights) if aliases else []
        self._checksums = {id(weight): (weight, checksums.checksum(weight)) for weight in summed}
        self._aliased_since = False
        self._by_storage: dict[int, list[tuple[torch.Tensor, bool]]] | None = None

    def on_alias(self, tensor: torch.Tensor) -> None:
        """An alias of this tensor is about to be made, and writes through it raise no version."""
        for watched, is_copied in self._sharing(tensor):
            self._aliased_since = True
            if not is_copied and id(watched) not in self._checksums:
                self._checksums[id(watched)] = watched, checksums.checksum(watched)

    def changed(self, *, wait_for_gpu: bool) -> list[torch.Tensor]:
        """The tensors that have been written to, among those that the commit has no copy of."""
        uncopied = self._all[: len(self._weights) + len(self._moments)]
        versions, marks = torch_private.versions(uncopied), self._mark()
        found = list(itertools.compress(uncopied, map(operator.ne, versions, self._versions)))
        found += itertools.compress(self._weights, map(operator.ne, marks, self._marks))
        for tensor, checksum in list(self._checksums.values()):
            readable = wait_for_gpu or tensor.is_cpu
            if readable and checksums.read(checksums.checksum(tensor)) != checksums.read(checksum):
                found.append(tensor)
        if self._on_gpu and wait_for_gpu and not found:
            before, now = self._gpu_samples.cpu(), _gpu_samples(self._on_gpu).cpu()
            sizes = [checksums.window(_data(weight)).nbytes for weight in self._on_gpu]
            differences = zip(self._on_gpu, (before != now).split(sizes), strict=True)
            found = [weight for weight, difference in differences if difference.any()]
        return found

    def touched(self, *, by_collectives: bool) -> bool:
        """Whether any tensor may have changed. It waits for no GPU."""
        if self._aliased_since or torch_private.versions(self._all) != self._versions:
            return True
        return (by_collectives or bool(self._checksums)) and bool(self.changed(wait_for_gpu=False))

    def _mark(self) -> list[object]:
        """Each weight's address and sample."""
        data = self._weights if self._plain else list(map(_data, self._weights))
        addresses = tuple(map(torch.Tensor.data_ptr, data))
        readable = map(operator.and_, map(_IS_CPU, data), map(torch.Tensor.is_contiguous, data))
        spans = _spans(addresses, tuple(map(operator.mul, map(_NBYTES, data), readable)))
        samples = map(bytes, spans)
        # FSDP2 may move a shard, in its first forward pass, without changing it.
        return list(zip(addresses, samples, strict=True) if self._plain else samples)

    def _sharing(self, tensor: torch.Tensor) -> list[tuple[torch.Tensor, bool]]:
        """The watched tensors in its memory, each with whether it is copied."""
        # This is not a cached_property. If a loader process were forked while another thread held
        # that property's lock, the lock would stay held in the child.
        if self._by_storage is None:
            found = defaultdict(list)
            for watched in (self._weights, self._moments, self._copied):
                for each in watched:
                    found[torch_private.storage_id(each)].append((each, watched is self._copied))
            found.pop(0, None)
            self._by_storage = found
        return self._by_storage.get(torch_private.storage_id(tensor), [])


def _aliased(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """The weights whose storage is shared with a tensor that is not a weight."""
    weights = [weight for weight in weights if type(weight) in (torch.nn.Parameter, torch.Tensor)]
    users = torch_private.storage_users(weights)
    shared = [(weight, count) for weight, count in zip(weights, users, strict=True) if count > 1]
    ours = Counter(torch_private.storage_id(weight) for weight, _ in shared)
    return [weight for weight, count in shared if count > ours[torch_private.storage_id(weight)]]


@functools.lru_cache(maxsize=1)
def _spans(addresses: tuple[int, ...], sizes: tuple[int, ...]) -> list[Any]:
    """Views of a few bytes in the middle of each tensor, valid while it stays at its address."""
    return [
        (ctypes.c_char * min(size, _SAMPLE)).from_address(address + max(size - _SAMPLE, 0) // 2)
        if address
        else b""
        for address, size in zip(addresses, sizes, strict=True)
    ]


def _data(weight: torch.Tensor) -> torch.Tensor:
    return weight if type(weight) is torch.nn.Parameter else tensors.local(weight)


def _gpu_samples(weights: list[torch.Tensor]) -> torch.Tensor:
    if not weights:
        return _NOTHING
    windows = [checksums.window(_data(weight)) for weight in weights]
    if len({(window.dtype, window.get_device()) for window in windows}) > 1:
        windows = [window.view(torch.uint8).to(windows[0].device) for window in windows]
    return torch.cat(windows).view(torch.uint8)


_NOTHING = torch.empty(0)
