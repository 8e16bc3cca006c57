"""Keeps a copy of each rank's own small state on every rank, so that it outlives its rank."""

import io
import pickle
import struct
from typing import Any

import torch
import torch.distributed as dist

_LENGTH = struct.Struct("<Q")
Records = list[dict[str, bytes]]  # By rank, then by key: a pickled value.


class RankRecords:
    def __init__(self, world_size: int) -> None:
        self.records: Records = [{} for _ in range(world_size)]
        self._own: dict[str, bytes] = {}
        self._capacity = 256
        # gloo needs no GPU, and fails at once when a peer dies.
        separate = world_size > 1 and "gloo" not in dist.get_backend()
        self._group = dist.new_group(backend="gloo") if separate else None

    def share(self, own: dict[str, Any], flag: bool) -> bool:
        """All-gathers the values that have changed, and returns rank 0's ``flag``.

        ``records`` is replaced and never changed, so an earlier step's stay as they were.
        """
        before, self._own = self._own, {key: _dumps(value) for key, value in own.items()}
        changes: dict[str, bytes | None] = dict.fromkeys(before.keys() - own.keys())
        changes |= {key: data for key, data in self._own.items() if before.get(key) != data}
        gathered = [pickle.loads(data) for data in self._gather(pickle.dumps((flag, changes)))]
        self.records = [
            {key: data for key, data in (known | news).items() if data is not None}
            for known, (_, news) in zip(self.records, gathered, strict=True)
        ]
        return bool(gathered[0][0])

    def _gather(self, data: bytes) -> list[bytes]:
        """It usually takes one collective, with room for a little more than the last one needed."""
        if len(self.records) == 1:
            return [data]
        while True:
            size = self._capacity
            own = bytearray((_LENGTH.pack(len(data)) + data)[:size].ljust(size, b"\0"))
            slots = torch.empty(len(self.records), size, dtype=torch.uint8)
            dist.all_gather(list(slots), torch.frombuffer(own, dtype=torch.uint8), self._group)
            rows = slots.numpy()
            ends = [_LENGTH.size + _LENGTH.unpack_from(row)[0] for row in rows]
            self._capacity = max(ends) + 256
            if max(ends) <= size:
                return [bytes(row[_LENGTH.size : end]) for row, end in zip(rows, ends, strict=True)]


def loads(record: dict[str, bytes]) -> dict[str, Any]:
    return {key: pickle.loads(data) for key, data in record.items()}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own pickle of a tensor is slow, and differs for equal tensors."""
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return _tensor, (data, value.dtype, tuple(value.shape))


def _dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape)
