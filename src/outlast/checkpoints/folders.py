"""Checkpoints that are folders of a script's own files: copying, summing and checking them."""

import errno
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import xxhash

from outlast.checkpoints.manifest import MANIFEST, SEGMENT_BYTES, CheckpointReader
from outlast.checkpoints.storage import Storage
from outlast.core.values import FileSum
from outlast.errors import CheckpointError, UsageError

T = TypeVar("T")
MAX_FILES = 100_000
_THREADS = 8


def listing(storage: Storage, folder: str) -> dict[str, int]:
    """Sizes by name, without the manifest."""
    sizes: dict[str, int] = {}
    for name, size in storage.files(folder):
        if name.encode(errors="replace").decode() != name:
            raise UsageError(
                f"{storage.locate(folder)} has a file whose name is not UTF-8: {name!a}"
            )
        if len(sizes) >= MAX_FILES:
            raise UsageError(f"{storage.locate(folder)} has more than {MAX_FILES} files")
        sizes[name] = size
    sizes.pop(MANIFEST, None)
    return sizes


def upload(
    source: Storage, sizes: dict[str, int], target: Storage, folder: str, tick: Callable[[], None]
) -> dict[str, FileSum]:
    """Merges files into a folder, durably. It replaces none that is there with another."""

    def copy(name: str) -> FileSum:
        path, summed = f"{folder}/{name}", _Summed(source, name, sizes[name], tick)
        if not target.exists(path) and target.add(path, summed.chunks(), sizes[name]):
            return summed.result
        ours = summed.whole()
        if _Summed(target, path, target.size(path), tick).whole() != ours:
            raise UsageError(
                f"{target.locate(path)} was written by another rank or an earlier attempt, with"
                " different contents. Give each rank's files names of their own, or report the"
                " checkpoint from one rank."
            )
        return ours

    files = _each(copy, sizes)
    target.sync(folder, files)
    return files


def download(source: Storage, target: Storage, tick: Callable[[], None]) -> None:
    """Copies a checkpoint out, by its manifest if it has one yet, over files of the same names."""
    reader = CheckpointReader(source, "") if source.exists(MANIFEST) else None
    sizes = listing(source, "")
    listed = reader.manifest.files if reader else {}
    sizes |= {name: file.size for name, file in listed.items()}

    def copy(name: str) -> None:
        plain = _Summed(source, name, sizes[name], tick).chunks()
        if target.names(name):
            raise IsADirectoryError(errno.EISDIR, "A folder is in the way", target.locate(name))
        target.remove(name)
        target.add(
            name, _checked(reader, name, tick) if reader and name in listed else plain, sizes[name]
        )

    _each(copy, sizes)


def scan(
    storage: Storage, folder: str, part: int, parts: int, known: Collection[str]
) -> dict[str, FileSum]:
    """Sums up a share of the files that a script has put in place itself, and syncs them."""
    sizes = listing(storage, folder)
    names = [name for name in _share(sizes, part, parts) if name not in known]
    files = _each(
        lambda name: _Summed(storage, f"{folder}/{name}", sizes[name], lambda: None).whole(), names
    )
    storage.sync(folder, files)
    return files


def check(storage: Storage, folder: str, part: int, parts: int) -> None:
    """Raises ``CheckpointError`` if a share of the files differs from the manifest."""
    reader = CheckpointReader(storage, folder)

    def read(name: str) -> None:
        reader.require_size(name)
        for _ in _checked(reader, name, lambda: None):
            pass

    _each(read, _share(reader.manifest.files, part, parts))


def _share(names: Iterable[str], part: int, parts: int) -> list[str]:
    return [name for name in names if zlib.crc32(name.encode()) % parts == part]


def _each(work: Callable[[str], T], names: Collection[str]) -> dict[str, T]:
    if len(names) < 2:
        return {name: work(name) for name in names}
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(work, names), strict=True))


def _checked(reader: CheckpointReader, name: str, tick: Callable[[], None]) -> Iterator[bytes]:
    offset = 0
    for length, _ in reader.manifest.files[name].segments:
        yield reader.read(name, offset, length)
        offset += length
        tick()


class _Summed:
    """A file, read once, segment by segment."""

    def __init__(self, storage: Storage, path: str, size: int, tick: Callable[[], None]) -> None:
        self._storage, self._path, self._tick = storage, path, tick
        self._read = 0
        self.result = FileSum(size, [])

    def chunks(self) -> Iterator[bytes | bytearray]:
        while self._read < self.result.size:
            chunk = bytearray(min(SEGMENT_BYTES, self.result.size - self._read))
            try:
                self._storage.read_into(self._path, self._read, memoryview(chunk))
            except EOFError:
                where = self._storage.locate(self._path)
                raise CheckpointError(f"{where} shrank while it was being read") from None
            self._read += len(chunk)
            self.result.segments.append((len(chunk), xxhash.xxh3_64_hexdigest(chunk)))
            self._tick()
            yield chunk

    def whole(self) -> FileSum:
        for _ in self.chunks():
            pass
        return self.result
