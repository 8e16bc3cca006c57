"""What the ranks tell each other at the end of a pass, besides their gradients."""

from collections.abc import Callable

import msgspec
import torch
import torch.distributed as dist

from outlast.errors import Regroup
from outlast.worker.pytorch import gpu, tensors

_HEADER_BYTES = 4


class Report(msgspec.Struct, array_like=True):
    recorded: list[dict[str, float]]  # For each micro-batch of the rank's share.
    seconds: float = 0.0  # For one micro-batch.
    checksums: list[tuple[int, int]] = []  # Each after its micro-batch.
    errors: int = 0  # That earlier audits have found in this process.
    # The parameters that got a gradient here and are not in the layout, or the other way round.
    surprises: list[int] = []
    guessed_wrong: bool = False  # It sent a gradient that was not final.
    earlier: int = 0  # A checksum of the gradients from before the generation's first pass.
    sound_at: int | None = None  # The last step after which this process was shown to be sound.


_decoder = msgspec.msgpack.Decoder(Report)


class Reports:
    """Gathers them in one collective, unless one is longer than any before."""

    def __init__(self, aborted: Callable[[], bool]) -> None:
        self._aborted, self._size = aborted, dist.get_world_size()
        self._nccl = gpu.group_uses_nccl()
        self._device = gpu.current_device() if self._nccl else torch.device("cpu")
        self._room_bytes = 256

    def gather(self, report: Report) -> list[Report]:
        if self._size == 1:
            return [report]
        data = msgspec.msgpack.encode(report)
        while True:
            rows = self._gather_rows(len(data).to_bytes(_HEADER_BYTES) + data)
            ends = [_HEADER_BYTES + int.from_bytes(row[:_HEADER_BYTES]) for row in rows]
            longest, room = max(ends), self._room_bytes
            if not room // 8 <= longest <= room:
                self._room_bytes = 1 << longest.bit_length()
            if longest <= room:
                pairs = zip(rows, ends, strict=True)
                return [_decoder.decode(row[_HEADER_BYTES:end]) for row, end in pairs]

    def sum(self, numbers: list[float]) -> list[float]:
        if self._size == 1:
            return numbers
        total = torch.tensor(numbers, dtype=torch.float64, device=self._device)
        dist.all_reduce(total)
        self._synchronize()
        return total.tolist()

    def _gather_rows(self, data: bytes) -> list[memoryview]:
        room = self._room_bytes
        ours = torch.frombuffer(bytearray(data[:room].ljust(room) * self._size), dtype=torch.uint8)
        every = torch.empty_like(ours, device=self._device)
        dist.all_to_all_single(every, ours.to(self._device))  # One hop, where a ring takes many.
        self._synchronize()
        memory = tensors.as_memory(every.cpu())
        return [memory[at : at + room] for at in range(0, len(memory), room)]

    def _synchronize(self) -> None:
        if self._nccl:
            gpu.current_stream(self._device).synchronize()
            if self._aborted():  # An aborted collective ends without an error, on garbage.
                raise Regroup
