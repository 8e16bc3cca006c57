"""Moves bytes between the ranks of a new group."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from outlast.errors import Regroup
from outlast.worker.heartbeat import progress
from outlast.worker.pytorch import gpu

T = TypeVar("T")
_SMALL_BYTES = 256 * 1024  # Smaller pieces travel together.
_BUNDLE_BYTES = 8 * 2**20


@dataclass(frozen=True, slots=True)
class Move:
    key: Hashable
    size_bytes: int
    source: int
    targets: frozenset[int]  # It makes no difference whether the source is among them.


class Exchange:
    """All ranks make the same calls in the same order."""

    def __init__(self, aborted: Callable[[], bool] = lambda: False) -> None:
        self._aborted = aborted
        grouped = dist.is_initialized()  # A framework makes no group for a lone worker.
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        self._nccl = gpu.group_uses_nccl()
        self._device = gpu.current_device() if self._nccl else torch.device("cpu")

    def broadcast(self, data: bytes | None, source: int) -> bytes:
        """Returns the ``data`` of rank ``source``. That of the other ranks is ignored."""
        if self.world_size == 1:
            return data or b""
        size = self._number(len(data or b""))
        dist.broadcast(size, source)
        self._synchronize()
        buffer = _tensor(data or b"", int(size)).to(self._device)
        dist.broadcast(buffer, source)
        self._synchronize()
        return buffer.cpu().numpy().tobytes()

    def gather(self, data: bytes) -> list[bytes]:
        """For a few bytes: every rank gets as many from each as the longest has."""
        if self.world_size == 1:
            return [data]
        sizes = self._gather_rows(self._number(len(data))).flatten().tolist()
        rows = self._gather_rows(_tensor(data, max(*sizes, 1))).numpy()
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    def gather_values(self, value: T, kind: type[T]) -> list[T]:
        gathered = self.gather(msgspec.msgpack.encode(value))
        return [msgspec.msgpack.decode(each, type=kind) for each in gathered]

    def shift(self, data: bytes, distance: int) -> bytes:
        """Sends to the rank that far ahead in a ring, and receives from the one that far behind."""
        size = int(self._shift(self._number(len(data)), self._number(0), distance))
        received = self._shift(_tensor(data, len(data) or 1), _tensor(b"", size or 1), distance)
        return received[:size].numpy().tobytes()

    def barrier(self) -> None:
        dist.all_reduce(torch.zeros(1, device=self._device))
        self._synchronize()

    def move(self, moves: list[Move], buffer: Callable[[Any], torch.Tensor]) -> None:
        """``buffer(key)`` is the bytes to send or receive into. Sources send in parallel."""
        pending: list[Any] = []
        moves = [m for m in moves if m.size_bytes and len(m.targets) > (m.source in m.targets)]
        for bundle in _bundles(moves):
            source, targets = bundle[0].source, bundle[0].targets
            if self.rank != source and self.rank not in targets:
                continue
            parts = [buffer(move.key) for move in bundle]
            direct = len(parts) == 1 and parts[0].device == self._device
            if direct:
                data = parts[0]
            elif self.rank == source:
                data = torch.cat([part.to(self._device) for part in parts])
            else:
                data = torch.empty(sum(map(len, parts)), dtype=torch.uint8, device=self._device)
            works = self._post(data, source, targets)
            if direct:
                pending += works
                continue
            self._wait(works)
            if self.rank != source:
                for part, received in zip(parts, data.split(list(map(len, parts))), strict=True):
                    part.copy_(received)
        self._wait(pending)

    def _number(self, value: int) -> torch.Tensor:
        return torch.tensor([value], device=self._device)

    def _gather_rows(self, row: torch.Tensor) -> torch.Tensor:
        rows = row.new_empty((self.world_size, len(row)), device=self._device)
        dist.all_gather(list(rows.unbind()), row.to(self._device))
        self._synchronize()
        return rows.cpu()

    def _shift(self, sent: torch.Tensor, room: torch.Tensor, distance: int) -> torch.Tensor:
        sent, room = sent.to(self._device), room.to(self._device)
        send = dist.P2POp(dist.isend, sent, (self.rank + distance) % self.world_size)
        receive = dist.P2POp(dist.irecv, room, (self.rank - distance) % self.world_size)
        self._wait(list(dist.batch_isend_irecv([send, receive])))
        return room.cpu()

    def _post(self, data: torch.Tensor, source: int, targets: frozenset[int]) -> list[Any]:
        if len(targets) + (source not in targets) == self.world_size > 2:
            return [dist.broadcast(data, source, async_op=True)]
        post = dist.isend if self.rank == source else dist.irecv
        peers = sorted(targets - {source}) if self.rank == source else [source]
        # Outside a batch, NCCL would make a communicator for each pair of ranks.
        return list(dist.batch_isend_irecv([dist.P2POp(post, data, peer) for peer in peers]))

    def _wait(self, works: list[Any]) -> None:
        for work in works:
            work.wait()
            self._synchronize()
            progress.beats += 1

    def _synchronize(self) -> None:
        """NCCL only queues operations, and when it is aborted they end without an error."""
        if self._nccl:
            gpu.current_stream(self._device).synchronize()
            if self._aborted():
                raise Regroup


def _bundles(moves: list[Move]) -> Iterator[list[Move]]:
    """The large ones first, so that they are under way while the small ones are packed."""
    yield from ([move] for move in moves if move.size_bytes >= _SMALL_BYTES)
    routes: dict[tuple[int, frozenset[int]], tuple[list[Move], int]] = {}
    for move in moves:
        if move.size_bytes < _SMALL_BYTES:
            bundle, size_bytes = routes.pop((move.source, move.targets), ([], 0))
            bundle.append(move)
            if size_bytes + move.size_bytes >= _BUNDLE_BYTES:
                yield bundle
            else:
                routes[move.source, move.targets] = bundle, size_bytes + move.size_bytes
    yield from (bundle for bundle, _ in routes.values())


def _tensor(data: bytes, size: int) -> torch.Tensor:
    tensor = torch.zeros(size, dtype=torch.uint8, device="cpu")
    tensor[: len(data)].numpy()[:] = memoryview(data)
    return tensor
