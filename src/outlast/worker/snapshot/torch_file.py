"""A checkpoint as one file for ``torch.load``, without ever holding a whole tensor."""

import io
import pickle
import struct
import zipfile
from typing import Any, BinaryIO

import torch

from outlast.checkpoints.export import WholeTensors
from outlast.checkpoints.shards import Piece
from outlast.worker.fields import codec
from outlast.worker.pytorch import tensors, torch_private
from outlast.worker.snapshot import loading

_ALIGNMENT = 64  # For torch.load(mmap=True).


class _Tensor:
    def __init__(self, piece: Piece) -> None:
        self.piece = piece

    def __reduce__(self) -> Any:
        piece = self.piece
        return torch_private.pickled_tensor(piece, piece.shape, tensors.DTYPES[piece.dtype])


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=2)
        self.keys: dict[str, str] = {}

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Piece):
            return None
        key = self.keys.setdefault(value.name, str(len(self.keys)))
        return "storage", torch.UntypedStorage, key, "cpu", value.size_bytes


def write_pt(source: WholeTensors, file: BinaryIO, field: str | None) -> None:
    def get(name: str, device: str) -> Any:
        piece = source.whole(name)
        if device != "numpy":
            return _Tensor(piece)
        data = bytearray().join(source.chunks(name))
        flat = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0)
        return tensors.typed(flat, piece)

    fields = loading.decode_fields(source, lambda saved: codec.decode_fields(saved, get))
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(fields if field is None else fields[field])
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickled.getvalue())
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")
        for name, key in pickler.keys.items():
            entry = zipfile.ZipInfo(f"archive/data/{key}")
            # The fixed header, its zip64 field, and the head of the field that pads.
            padding = -(file.tell() + 30 + 20 + 4 + len(entry.filename)) % _ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as member:
                member.writelines(source.chunks(name))
