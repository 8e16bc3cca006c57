"""Keeps a copy of each rank's own small state on every rank, so that it outlives its rank."""

import copyreg
import io
import pickle
from collections.abc import Callable
from typing import Any

import msgspec
import torch

Records = list[dict[str, bytes]]  # By rank, then by key: a pickled value.
_CHANGES = msgspec.msgpack.Decoder(tuple[bool, dict[str, bytes | None]])


class RankRecords:
    def __init__(self, world_size: int, gather: Callable[[bytes], list[bytes]]) -> None:
        self.records: Records = [{} for _ in range(world_size)]
        self._own: dict[str, bytes] = {}
        self._gather = gather
        self._file = io.BytesIO()
        self._pickler = pickle.Pickler(self._file, pickle.HIGHEST_PROTOCOL)
        self._pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _reduce_tensor}

    def share(self, own: dict[str, Any], flag: bool) -> bool:
        """All-gathers the values that have changed, and returns rank 0's ``flag``.

        ``records`` is replaced and never changed, so an earlier step's stay as they were.
        """
        before, self._own = self._own, {key: self._dumps(value) for key, value in own.items()}
        changes: dict[str, bytes | None] = dict.fromkeys(before.keys() - own.keys())
        changes |= {key: data for key, data in self._own.items() if before.get(key) != data}
        gathered = list(map(_CHANGES.decode, self._gather(msgspec.msgpack.encode((flag, changes)))))
        self.records = [
            {key: data for key, data in (known | news).items() if data is not None}
            if news
            else known
            for known, (_, news) in zip(self.records, gathered, strict=True)
        ]
        return gathered[0][0]

    def _dumps(self, value: Any) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        self._pickler.clear_memo()
        self._pickler.dump(value)
        return self._file.getvalue()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """torch's own pickle of a tensor is slow, and differs for equal tensors."""
    if tensor.layout != torch.strided:
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    flat = tensor if tensor.dtype is torch.uint8 else tensor.detach().reshape(-1).contiguous()
    data = flat.view(torch.uint8).numpy(force=True).tobytes()
    return tensor_of_bytes, (data, tensor.dtype, tuple(tensor.shape))


def tensor_of_bytes(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Stored snapshots refer to it by this name."""
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape)
