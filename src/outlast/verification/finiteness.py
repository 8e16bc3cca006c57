"""Whether the weights in a script's own files are finite.

Such files do not tell a parameter from a mask or a best score, so we go by the tensors' keys. A
file that cannot be parsed is no tensor file, and counts as finite.
"""

import contextlib
import functools
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO, Any, NamedTuple

from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats import dcp, loose, safetensors
from outlast.verification.readers import archives, floats
from outlast.verification.readers.archives import Archive, StorageRef
from outlast.verification.readers.files import CHUNK_BYTES, Place, Source, clip
from outlast.verification.readers.floats import NonFinite

_TRAINED = re.compile(
    r"weights?|weight_\w+|(?!class_|pos_|loss_|sample_)\w+_weight|running_(?:mean|var)"
    r"|\w*exp_avg\w*|momentum_buffer|square_avg"
)
_BOOKKEEPING = frozenset({
    "acc", "accuracy", "args", "best", "bound", "bounds", "callbacks", "config", "criterion",
    "eval", "high", "history", "hparams", "hyper", "limit", "loops", "loss", "losses", "low",
    "mask", "masks", "max", "metric", "metrics", "min", "predictions", "score", "scores", "stats",
    "threshold", "val",
})  # fmt: skip
_NO_TENSORS = (".json", ".jsonl", ".txt", ".md", ".yaml", ".yml", ".csv", ".py", ".png", ".jpg")
_PIECE_BYTES = 2**16
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
_NUMPY_HEADER = re.compile(rb"'descr': '<(f[248])'.*'shape': \((\d*)", re.S)


class _Span(NamedTuple):
    """A tensor's bytes in a stream, and what they must not hold."""

    key: str
    dtype: str
    start: int
    end: int
    forbidden: set[NonFinite]


_Search = Callable[[Iterable[memoryview | bytes], list[_Span]], None]


def find(place: Place, names: Collection[str]) -> dict[str, str]:
    """For each of these files that is not finite, words such as "has NaN in head.weight"."""
    inspection, found = Inspection(place, quick=False), dict[str, str]()
    shards = defaultdict(set)
    for name in (name for name in names if name.endswith(".distcp")):
        shards[name[: name.rfind("/") + 1]].add(name)

    def search(name: str, chunks: Iterable[memoryview | bytes], spans: list[_Span]) -> None:
        if name not in found and (words := _first_non_finite(chunks, spans)):
            found[name] = words

    def search_item(name: str, key: str, archive: Archive, source: Source) -> None:
        for stored, spans in _spans(name, key, archive.load()).items():
            search(name, archive.chunks(source, stored), spans)

    def begin(name: str) -> None:
        with inspection.catch_damage(name):
            if name.endswith((".npy", ".npz")):
                _search_numpy(name, place.open(name), functools.partial(search, name))
            elif (kind := loose.kind_of(place, name)) == "safetensors":
                _search_safetensors(inspection, name, functools.partial(search, name))
            elif kind == "torch":
                _search_torch(inspection, name, functools.partial(search, name))

    inspection.each(begin, [n for n in names if not n.endswith((*_NO_TENSORS, ".distcp"))])
    for folder, files in shards.items():
        dcp.visit(inspection, folder, files, search_item)
    inspection.read_deferred(None)
    return found


def _forbidden(file: str, key: str, scalar: bool) -> set[NonFinite]:
    path = key.lower() or loose.stem(file).lower()
    module, _, last = path.rpartition(".")
    if _TRAINED.fullmatch(last) and not module.endswith(("criterion", "loss", "loss_fn")):
        return {"NaN", "inf", "-inf"}
    words, in_name = (set(re.findall("[a-z]+", text)) for text in (path, loose.stem(file).lower()))
    record = in_name <= _BOOKKEEPING and in_name - {"best"}  # `metrics.pt`, but not `best.pt`.
    if scalar or record or words & _BOOKKEEPING:
        return set()
    return {"NaN", "inf"}  # A mask that is added to scores has -inf, under any name.


def _first_non_finite(chunks: Iterable[memoryview | bytes], spans: list[_Span]) -> str | None:
    at, begun = 0, list[_Span]()
    ahead = sorted(spans, key=lambda span: -span.start)
    for data in _aligned(chunks):
        while ahead and ahead[-1].start < at + len(data):
            begun.append(ahead.pop())
        for key, dtype, start, end, forbidden in begun:
            if (
                kinds := floats.non_finite_kinds(data[max(start - at, 0) : end - at], dtype)
                & forbidden
            ):
                return f"has {min(kinds)}" + (f" in {clip(key)}" if key else "")
        at += len(data)
        begun = [span for span in begun if span.end > at]
    return None


def _aligned(chunks: Iterable[memoryview | bytes]) -> Iterator[bytearray]:
    """In pieces that stay in the processor's cache, and cut through no element."""
    rest = bytearray()
    for chunk in chunks:
        for at in range(0, len(chunk), _PIECE_BYTES):
            data = rest + chunk[at : at + _PIECE_BYTES]
            whole = len(data) - len(data) % 8
            rest = data[whole:]
            del data[whole:]
            yield data
    yield rest


def _spans(file: str, prefix: str, value: Any) -> dict[StorageRef, list[_Span]]:
    spans = defaultdict(list)
    for path, view in archives.views(value):
        key = ".".join(filter(None, (prefix, path)))
        if view.dtype in floats.DTYPES and (forbidden := _forbidden(file, key, not view.shape)):
            spans[view.stored].append(_Span(key, view.dtype, view.start, view.end, forbidden))
    return spans


def _search_torch(inspection: Inspection, name: str, search: _Search) -> None:
    source = inspection.open(name)
    archive = Archive(source, 0, source.size)
    spans = _spans(name, "", archive.load())

    def search_storage(source: Source, stored: StorageRef) -> None:
        search(archive.chunks(source, stored), spans[stored])

    extents = sorted((*archive.extent(stored), stored) for stored in spans)
    inspection.defer(name, source, extents, search_storage)


def _search_safetensors(inspection: Inspection, name: str, search: _Search) -> None:
    if (contents := safetensors.check(inspection, name)) is None:
        return
    extents = []
    for key, (start, end) in contents.extents.items():
        dtype, shape, _ = contents.tensors[key]
        if dtype in floats.DTYPES and (forbidden := _forbidden(name, key, not shape)):
            extents.append((start, end, (start, _Span(key, dtype, 0, end - start, forbidden))))

    def search_tensor(source: Source, placed: tuple[int, _Span]) -> None:
        start, span = placed
        search(source.chunks(start, span.end), [span])

    extents.sort(key=lambda extent: extent[:2])
    inspection.defer(name, inspection.open(name), extents, search_tensor)


def _search_numpy(name: str, source: Source, search: _Search) -> None:
    def search_array(key: str, file: IO[bytes] | archives.Window) -> None:
        head = file.read(10)
        head += file.read(int.from_bytes(head[8:], "little"))
        match = _NUMPY_HEADER.search(head) if head.startswith(b"\x93NUMPY\x01") else None
        if match and (forbidden := _forbidden(name, key, not match[2])):
            dtype = f"F{8 * int(match[1][1:])}"
            search(
                iter(lambda: file.read(CHUNK_BYTES), b""), [_Span(key, dtype, 0, 2**63, forbidden)]
            )

    window = archives.Window(source, 0, source.size)
    if name.endswith(".npy"):
        search_array("", window)
        return
    with contextlib.suppress(*_BAD_ZIP), zipfile.ZipFile(window) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                search_array(member.removesuffix(".npy"), file)
