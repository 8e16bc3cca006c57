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
from outlast.errors import StateError
from outlast.protocol.messages import FromMemory
from outlast.storage.base import Storage
from outlast.worker.fields import codec
from outlast.worker.pytorch import tensors, torch_private
from outlast.worker.snapshot import load_plan, unpickling
from outlast.worker.snapshot.load_plan import LoadPlan, ReadItem
from outlast.worker.snapshot.memory_reader import SnapshotReader
from outlast.worker.snapshot.peer_transfer import Exchange
from outlast.worker.snapshot.stored_reader import StoredReader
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


class TreeReader:
    """Every rank of the default process group makes the same calls at the same time."""

    def __init__(self, layouts: list[Layout], fetch: Callable[[list[ReadItem]], None]) -> None:
        self._layouts, self._fetch = layouts, fetch
        self.label: int = layouts[0].contents.shared[_LABEL].tree

    @classmethod
    def of_memory(cls, source: FromMemory, buffers: dict[int, str]) -> "TreeReader":
        reader = SnapshotReader(Exchange(), source, buffers)
        return cls(reader.layouts, reader.fetch)

    @classmethod
    def of_storage(cls, storage: Storage, folder: str) -> "TreeReader":
        reader = StoredReader(Exchange(), storage, folder)
        return cls(reader.layouts, reader.fetch)

    def read_shared(self, loads: unpickling.Loads) -> Any:
        """The tree, with its tensors on the CPU."""
        return self._read(self._layouts[0].contents.shared[_TREE], loads)

    def read_shard(self, number: int, loads: unpickling.Loads) -> Any:
        """That shard's tree, with its plain tensors on the CPU, and ``Pieces`` for its DTensors."""
        holder = next(layout for layout in self._layouts if _place(layout)[0] == number)
        return self._read(holder.contents.own[_SHARD], loads)

    def fill(self, targets: list[tuple[Pieces, torch.Tensor]]) -> None:
        """Loads into these DTensors, however they are sharded."""
        by_name = {pieces.name: target for pieces, target in targets}
        plan = LoadPlan(self._tiled(), lambda piece, _: by_name[piece.name], {})
        plan.decode({_SHARD: Field("value", [{"tensor": name} for name in by_name])})
        self._fetch(plan.reads)

    def _read(self, saved: Field, loads: unpickling.Loads) -> Any:
        plan = LoadPlan(self._layouts, lambda piece, _: load_plan.new_tensor(piece, ""), {})
        *found, skeleton = plan.decode({_TREE: saved})[_TREE]
        self._fetch(plan.reads)

        def resolve(key: tuple[Any, ...]) -> Any:
            if isinstance(key[0], str):
                return Pieces(*key)
            tensor = found[key[0]]
            return torch.nn.Parameter(tensor, tensor.is_floating_point()) if key[1] else tensor

        return loads(skeleton.numpy().tobytes(), resolve)

    def _tiled(self) -> list[Layout]:
        """The layouts with only the DTensors' pieces, each once and at its place in the whole."""
        seen: set[Piece] = set()
        layouts = []
        for layout in self._layouts:
            contents, pieces = layout.contents, []
            boxes = _place(layout)[1]
            names = {per_rank.ranked_name(name, contents.rank): name for name in boxes}
            for stored, offset in layout.pieces:
                if name := names.get(stored.name):
                    piece = Piece(name, stored.dtype, stored.shape, *boxes[name])
                    if piece not in seen and (piece.size_bytes or 0 in piece.full_shape):
                        seen.add(piece)
                        pieces.append((piece, offset))
            layouts.append(Layout(contents, pieces, layout.size_bytes))
        return layouts
