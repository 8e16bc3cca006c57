"""The model's weights in a framework's checkpoint, for ``outlast export``. No stored code runs."""

import bisect
import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator

from outlast.checkpoints.checksummed import FORMAT_VERSION
from outlast.checkpoints.manifest import CheckpointReader
from outlast.checkpoints.shards import ITEM_BYTES, Contents, Field, Layout, Piece
from outlast.errors import CheckpointError, UsageError
from outlast.verification.checks import naming
from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats import safetensors
from outlast.verification.readers import archives, trees
from outlast.verification.readers.archives import Archive, StorageRef, TensorView
from outlast.verification.readers.files import Damage, Place, Source, clip
from outlast.verification.readers.pickles import InertObject

# In the order of preference. Accelerate numbers its models after the first.
_FILES = (
    "model{}.safetensors",
    "model{}.safetensors.index.json",
    "adapter_model{}.safetensors",
    "pytorch_model{}.bin",
    "pytorch_model{}.bin.index.json",
    "adapter_model{}.bin",
    "pytorch_model_fsdp{}.bin",
    "checkpoint{}.ckpt",
)
_FORMATS = {1: "B", 2: "H", 4: "I", 8: "Q"}
Read = Callable[[int, int], bytes]  # Takes an offset within a tensor, and a length.


def lies_at(place: Place) -> bool:
    """Whether this is a framework's checkpoint that belongs to no run."""
    if place.is_folder:
        return any(pattern.format("") in place.names for pattern in _FILES)
    return place.name.endswith(".ckpt") and place.name in place.parent.names


class Weights:
    """Presents them as a State with one field, in one shard.

    With a ``reader``, every byte is checked against the checkpoint's manifest.
    """

    def __init__(self, place: Place, field: str, reader: CheckpointReader | None = None) -> None:
        if not re.fullmatch(r"model(_\d+)?", field):
            raise UsageError(
                f"--field: there is no {field!r}; of a framework's checkpoint, only model can be"
                " exported, or model_1 and so on if Accelerate has saved several"
            )
        self._place, self._field, self._reader = place, field, reader
        self._name = place.name
        self._tensors: dict[str, tuple[Piece, str, Read]] = {}
        if place.is_folder:
            self.file = self._choose_file()
        else:
            self._place, self.file = place.parent, place.name
        for name in self._parts():
            with self._blaming(name):
                (self._add_safetensors if name.endswith(".safetensors") else self._add_torch)(name)
        self._listed = list(self._tensors.values())
        sizes = (piece.size_bytes for piece, _, _ in self._listed)
        self._starts = [0, *itertools.accumulate(sizes)]

    def layouts(self) -> dict[str, Layout]:
        pairs = [[key, {"tensor": piece.name}] for key, (piece, _, _) in self._tensors.items()]
        step = self._reader.manifest.step if self._reader else naming.step_in(self._name) or 0
        fields = {self._field: Field("module", {"dict": pairs})}
        pieces = [(each[0], at) for each, at in zip(self._listed, self._starts, strict=False)]
        contents = Contents(FORMAT_VERSION, step, 0, 0, fields)
        return {self.file: Layout(contents, pieces, self._starts[-1])}

    def read(self, name: str, offset: int, length: int) -> bytes:
        index = bisect.bisect_right(self._starts, offset) - 1
        _, file, read = self._listed[index]
        with self._blaming(file):
            return read(offset - self._starts[index], length)

    def _choose_file(self) -> str:
        names = self._reader.manifest.files if self._reader else self._place.names
        wanted = [pattern.format(self._field.removeprefix("model")) for pattern in _FILES]
        if found := next((name for name in wanted if name in names), None):
            return found
        raise UsageError(
            f"{self._place.location} holds a script's own files, and not a State, nor whole weights"
            f" in a file such as {wanted[0]} or {wanted[-1]}. outlast.train.Checkpoint reads the"
            " files; sharded weights must be merged by their framework's own tool."
        )

    def _parts(self) -> list[str]:
        if not self.file.endswith(".index.json"):
            return [self.file]
        with self._blaming(self.file):
            match self._open(self.file).json():
                case {"weight_map": dict(files)} if all(type(f) is str for f in files.values()):
                    return sorted(set(files.values()))
            raise Damage("has no weight_map")

    def _open(self, name: str) -> Source:
        if (reader := self._reader) is None:
            return self._place.open(name)
        if name not in reader.manifest.files:
            raise Damage("is missing")
        reader.require_size(name)

        def fetch(offset: int, buffer: memoryview) -> None:
            buffer[:] = reader.read(name, offset, len(buffer))

        return Source(fetch, reader.manifest.files[name].size)

    def _add(self, key: str, dtype: str, shape: tuple[int, ...], file: str, read: Read) -> None:
        if dtype not in ITEM_BYTES:
            raise UsageError(f"{clip(key)} in {file} is of a type that cannot be exported")
        piece = Piece(f"{self._field}.{key}", dtype, shape, (0,) * len(shape), shape)
        self._tensors[key] = piece, file, read

    def _add_safetensors(self, name: str) -> None:
        source, inspection = self._open(name), Inspection(self._place, quick=True)
        header = safetensors.read_header(inspection, name, source)
        if inspection.problems:
            raise Damage("has a header that does not fit its tensors")

        def read(start: int, offset: int, length: int) -> bytes:
            return b"".join(map(bytes, source.chunks(start + offset, length)))

        for key, (dtype, shape, _) in header.tensors.items():
            self._add(key, dtype, shape, name, functools.partial(read, header.extents[key][0]))

    def _add_torch(self, name: str) -> None:
        source = self._open(name)
        archive = Archive(source, 0, source.size)
        saved = trees.unwrap(archive.load())
        if name.endswith(".ckpt") and type(saved) is dict:
            saved = trees.unwrap(saved.get("state_dict"))
        if type(saved) is not dict:
            raise UsageError(f"{self._place.location}/{name} holds no state dict")

        @functools.lru_cache(1)  # Many tensors may lie in one.
        def storage(stored: StorageRef) -> bytes:
            return b"".join(map(bytes, archive.chunks(source, stored)))

        @functools.lru_cache(1)
        def dense(view: TensorView) -> memoryview:
            return _dense(memoryview(storage(view.stored)), view)

        def read(view: TensorView, offset: int, length: int) -> bytes:
            return bytes(dense(view)[offset : offset + length])

        for key, value in trees.branches(saved):
            if view := archives.view_of(value):
                self._add(key, view.dtype, view.shape, name, functools.partial(read, view))
            elif key.endswith("_extra_state") or type(value) is not InertObject:
                warnings.warn(f"{clip(key)} is no tensor, and is left out", stacklevel=1)
            else:
                raise UsageError(f"{clip(key)} in {name} is {trees.show(value)}, not a tensor")

    @contextlib.contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Damage as damage:
            raise CheckpointError(f"{self._place.location}/{clip(name)} {damage}") from None


def _dense(storage: memoryview, view: TensorView) -> memoryview:
    """A tensor's bytes in row-major order. A weight may be stored otherwise, say channels last."""
    if view.end > len(storage) or len(view.strides) != len(view.shape):
        raise Damage(f"has a tensor that lies outside its storage data/{view.stored.key}")
    data, axes = storage[view.start : view.end], list(zip(view.shape, view.strides, strict=True))
    axes = [(size, stride) for size, stride in axes if size != 1]
    run = 1
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    if not axes or not data:
        return data
    step = 1
    if run == 1 and axes[-1][1]:
        run, step = axes.pop()
    items = data.cast(_FORMATS[ITEM_BYTES[view.dtype]])  # type: ignore[call-overload]
    offsets = ([index * stride for index in range(size)] for size, stride in axes)
    result = bytearray()
    for start in map(sum, itertools.product(*offsets)):
        result += items[start : start + run * step : step].tobytes()
    return memoryview(result)
