"""Picklable trees with tensors as a snapshot, for workers that have no ``State``.

One tree is the same on all ranks. In a sharded training, each shard has a tree of its own too.
"""

import io
import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
import torch

from outlast.checkpoints.shards import Field, Layout, Piece, Resize
from outlast.errors import StateError, UsageError
from outlast.protocol.messages import FromMemory
from outlast.storage.base import Storage
from outlast.worker.fields import codec
from outlast.worker.pytorch import tensors, torch_private
from outlast.worker.snapshot import load_plan, unpickling
from outlast.worker.snapshot.load_plan import LoadPlan
from outlast.worker.snapshot.peer_transfer import Exchange
from outlast.worker.snapshot.readers.directory import Directory
from outlast.worker.snapshot.readers.memory import MemoryReader
from outlast.worker.snapshot.readers.stored import StoredReader
from outlast.worker.state import per_rank
from outlast.worker.state.flat_state import FlatState

_LABEL, _TREE, _SHARD, _PLACE = "label", "tree", "shard", "place"
_Boxes = dict[str, tuple[tuple[int, ...], tuple[int, ...]]]  # By name: an origin and a full shape.


@dataclass(frozen=True, slots=True)
class Pieces:
    """Stands for a DTensor in a shard's tree that has been read. ``TreeReader.fill`` loads it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    placements: tuple[Any, ...]


Fill = Callable[[list[tuple[Pieces, torch.Tensor]]], None]


@dataclass(eq=False)
class FlatTree(FlatState):
    """It copies no tensor."""

    checked: set[str] = field(default_factory=set)  # Not shared out, and yet they must be finite.

    @property
    def kept(self) -> dict[str, Resize]:
        """The fields that this rank saves for itself."""
        return dict.fromkeys(self.own, "keep")

    def must_be_finite(self, name: str) -> bool:
        return name in self.owned or name in self.checked

    def add_shared(
        self, tree: Any, label: int, trained: Collection[int], copied: Collection[torch.Size]
    ) -> None:
        """``trained`` has the storage ids of the tensors that all ranks have alike.

        The ranks share those out among their parts, and they must be finite. Part 0 has the rest,
        of which those with a shape in ``copied`` are taken for weights, and must be finite too.
        """

        def put(_path: str, tensor: torch.Tensor) -> str:
            # Ranks may differ in their other tensors, which must not shift the shared ones' names.
            shared = torch_private.storage_id(tensor) in trained
            name = f"trained.{len(self.owned)}" if shared else f"other.{len(self.tensors)}"
            self.tensors[name], self.field_of[name] = tensor.detach(), _TREE
            if shared:
                self.owned.add(name)
            elif tensor.shape in copied and tensor.numel() > 1:
                self.checked.add(name)
            return name

        plain, divided = _take_apart(tree)
        if divided:
            raise StateError("it holds a DTensor outside the model and its optimizers")
        self.shared[_LABEL] = Field("value", label)
        self.shared[_TREE] = Field("value", codec.encode(plain, _TREE, put))

    def add_shard(self, tree: Any, number: int) -> None:
        """The replicas of a shard give the same ``number``."""

        def put(path: str, tensor: torch.Tensor) -> str:
            self.tensors[path], self.field_of[path] = tensors.local(tensor), _SHARD
            if tensor.numel() > 1:
                self.checked.add(path)
            return path

        plain, divided = _take_apart(tree)
        boxes = {}
        for index, tensor in enumerate(divided):
            piece = tensors.piece_of(put(f"{_SHARD}.divided.{index}", tensor), tensor)
            boxes[piece.name] = piece.origin, piece.full_shape
        self.own[_SHARD] = Field("value", codec.encode(plain, _SHARD, put))
        self.own[_PLACE] = Field("value", msgspec.json.encode((number, boxes)).decode())


def _take_apart(tree: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Its plain tensors followed by the pickle of all else, and its DTensors."""
    plain: list[torch.Tensor] = []
    divided: list[torch.Tensor] = []
    keys: dict[int, tuple[Any, ...]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
            if not isinstance(value, torch.Tensor) or id(value) in keys:
                return keys.get(id(value))
            if tensors.is_sharded(value):
                outline = tuple(value.shape), value.dtype, tuple(cast(Any, value).placements)
                keys[id(value)] = f"{_SHARD}.divided.{len(divided)}", *outline
                divided.append(value)
            elif type(value) in (torch.Tensor, torch.nn.Parameter) and _is_dense(value):
                keys[id(value)] = len(plain), isinstance(value, torch.nn.Parameter)
                plain.append(value)
            return keys.get(id(value))

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(tree)
    return [*plain, torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)], divided


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return plain and tensors.can_hold(tensor.dtype)


def _place(layout: Layout) -> tuple[int | None, _Boxes]:
    """The number of the part's shard if it has one, and where that shard's DTensors lie."""
    if (saved := layout.contents.own.get(_PLACE)) is None:
        return None, {}
    return msgspec.json.decode(saved.tree, type=tuple[int, _Boxes])


def _tiled(layout: Layout) -> Layout:
    """With only the DTensors' pieces, each at its place in the whole."""
    contents, boxes, pieces = layout.contents, _place(layout)[1], []
    names = {per_rank.ranked_name(name, contents.rank): name for name in boxes}
    for stored, offset in layout.pieces:
        if name := names.get(stored.name):
            piece = Piece(name, stored.dtype, stored.shape, *boxes[name])
            if piece.size_bytes or 0 in piece.full_shape:
                pieces.append((piece, offset))
    return Layout(contents, pieces, layout.size_bytes)


class TreeReader:
    """Every rank of the default process group makes the same calls at the same time."""

    def __init__(self, reader: MemoryReader | StoredReader) -> None:
        self._reader = reader
        self._shared = reader.parts.contents([0])[0].shared
        self.label: int = self._shared[_LABEL].tree

    @classmethod
    def of_memory(cls, source: FromMemory, buffers: dict[int, str]) -> "TreeReader":
        return cls(MemoryReader.of_snapshot(Exchange(), source, buffers))

    @classmethod
    def of_storage(cls, storage: Storage, folder: str) -> "TreeReader":
        return cls(StoredReader(Exchange(), storage, folder))

    def read_shared(self, loads: unpickling.Loads) -> Any:
        """The tree, with its tensors on the CPU. No later call finds the snapshot damaged."""
        reader = self._reader
        # Shards are loaded into the live weights, and from there is no way back.
        if isinstance(reader, StoredReader) and any(head.has_own for head in reader.parts.heads):
            self._reader = reader.into_memory()
        return self._read(self._shared[_TREE], loads)

    def read_shard(self, number: int, loads: unpickling.Loads) -> Any:
        """That shard's tree, with its plain tensors on the CPU, and ``Pieces`` for its DTensors."""
        parts = self._reader.parts
        ours = [(part, _place(layout)[0]) for part, layout in parts.served.items()]
        gathered = parts.exchange.gather_values(ours, list[tuple[int, int | None]])
        holder = min(part for each in gathered for part, held in each if held == number)
        return self._read(parts.contents([holder])[0].own[_SHARD], loads)

    def fill(self, targets: list[tuple[Pieces, torch.Tensor]]) -> None:
        """Loads into these DTensors, however they are sharded."""
        for pieces, target in targets:
            if pieces.shape != tuple(target.shape):
                raise UsageError(
                    f"the snapshot has a weight of the shape {list(pieces.shape)} where the script"
                    f" has one of {list(target.shape)}"
                )
        parts, by_name = self._reader.parts, {pieces.name: target for pieces, target in targets}
        served = {part: _tiled(layout) for part, layout in parts.served.items()}
        directory = Directory(parts.exchange, served, {}, repeats=True)
        plan = LoadPlan(directory, lambda piece, _: by_name[piece.name], {})
        plan.decode({_SHARD: Field("value", [{"tensor": name} for name in by_name])})
        self._reader.fetch(plan.reads)

    def _read(self, saved: Field, loads: unpickling.Loads) -> Any:
        directory = self._reader.parts.directory
        plan = LoadPlan(directory, lambda piece, _: load_plan.new_tensor(piece, ""), {})
        *found, skeleton = plan.decode({_TREE: saved})[_TREE]
        self._reader.fetch(plan.reads)

        def resolve(key: tuple[Any, ...]) -> Any:
            if isinstance(key[0], str):
                return Pieces(*key)
            tensor = found[key[0]]
            return torch.nn.Parameter(tensor, tensor.is_floating_point()) if key[1] else tensor

        return loads(skeleton.numpy().tobytes(), resolve)
