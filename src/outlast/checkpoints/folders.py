"""Checkpoints that are folders of a script's own files: copying and checksumming them."""

import errno
import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import xxhash

from outlast.checkpoints.manifest import MANIFEST, SEGMENT_BYTES, CheckpointReader
from outlast.errors import CheckpointError, UsageError
from outlast.protocol.values import FileSum
from outlast.storage.base import Chunks, Storage

T = TypeVar("T")
MAX_FILES = 100_000
_THREADS = 8


def _no_tick() -> None:
    pass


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
    source: Storage,
    sizes: dict[str, int],
    target: Storage,
    folder: str,
    tick: Callable[[], None],
) -> dict[str, FileSum]:
    """Adds files to a folder, durably. A file that is already there must be identical."""

    def copy(name: str) -> FileSum:
        path, file = f"{folder}/{name}", _ChecksummedFile(source, name, sizes[name], tick)
        if not target.exists(path) and target.add(path, file.chunks, sizes[name]):
            return file.result
        ours = file.checksum()
        if _ChecksummedFile(target, path, target.size(path), tick).checksum() != ours:
            raise UsageError(
                f"{target.locate(path)} was written by another rank or an earlier attempt, with"
                " different contents. Give each rank's files names of their own, or report the"
                " checkpoint from one rank."
            )
        return ours

    files = _map_parallel(copy, sizes)
    target.sync(folder, files)
    return files


def download(
    source: Storage,
    target: Storage,
    reader: CheckpointReader | None,
    tick: Callable[[], None],
) -> None:
    """Copies a checkpoint, and verifies it if it has a manifest. Existing files are replaced."""
    sizes = listing(source, "")
    listed = reader.manifest.files if reader else {}
    sizes |= {name: file.size for name, file in listed.items()}

    def copy(name: str) -> None:
        chunks: Chunks = _ChecksummedFile(source, name, sizes[name], tick).chunks
        if target.names(name):
            raise IsADirectoryError(errno.EISDIR, "A folder is in the way", target.locate(name))
        if reader and name in listed:
            reader.require_size(name)
            chunks = functools.partial(_verified_chunks, reader, name, tick)
        target.remove(name)
        target.add(name, chunks, sizes[name])

    _map_parallel(copy, sizes)


def copy_verified(reader: CheckpointReader, target: Storage, folder: str) -> None:
    """Copies the files that a manifest lists into an empty folder, durably."""
    files = reader.manifest.files

    def copy(name: str) -> None:
        chunks = functools.partial(_verified_chunks, reader, name, _no_tick)
        target.add(f"{folder}/{name}", chunks, files[name].size)

    _map_parallel(copy, files)
    target.sync(folder, files)


def checksum_and_sync(
    storage: Storage, folder: str, sizes: dict[str, int], known: Collection[str]
) -> dict[str, FileSum]:
    """For the files that a script has put in place itself: those that are not ``known``."""
    sums = _map_parallel(
        lambda name: _ChecksummedFile(
            storage, f"{folder}/{name}", sizes[name], _no_tick
        ).checksum(),
        [name for name in sizes if name not in known],
    )
    if sums or not known:
        storage.sync(folder, sums)
    return sums


def check(
    storage: Storage,
    folder: str,
    part: int = 0,
    parts: int = 1,
    tick: Callable[[], None] = _no_tick,
) -> None:
    """Raises ``CheckpointError`` if a share of the files differs from the manifest."""
    reader = CheckpointReader(storage, folder)

    def read(name: str) -> None:
        reader.require_size(name)
        for _ in _verified_chunks(reader, name, tick):
            pass

    _map_parallel(read, names_of_part(reader.manifest.files, part, parts))


def check_sizes(reader: CheckpointReader) -> None:
    _map_parallel(reader.require_size, reader.manifest.files)


def names_of_part(names: Iterable[str], part: int, parts: int) -> list[str]:
    return [name for name in names if zlib.crc32(name.encode()) % parts == part]


def _map_parallel(work: Callable[[str], T], names: Collection[str]) -> dict[str, T]:
    if len(names) < 2:
        return {name: work(name) for name in names}
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(work, names), strict=True))


def _verified_chunks(
    reader: CheckpointReader, name: str, tick: Callable[[], None]
) -> Iterator[bytes]:
    offset = 0
    for length, _ in reader.manifest.files[name].segments:
        yield reader.read(name, offset, length)
        offset += length
        tick()


class _ChecksummedFile:
    """Reads a file, and computes each segment's checksum on the way."""

    def __init__(self, storage: Storage, path: str, size: int, tick: Callable[[], None]) -> None:
        self._storage, self._path, self._tick = storage, path, tick
        self.result = FileSum(size, [])

    def chunks(self) -> Iterator[bytes | bytearray]:
        self.result = FileSum(self.result.size, [])
        for offset in range(0, self.result.size, SEGMENT_BYTES):
            chunk = bytearray(min(SEGMENT_BYTES, self.result.size - offset))
            try:
                self._storage.read_into(self._path, offset, memoryview(chunk))
            except EOFError:
                where = self._storage.locate(self._path)
                raise CheckpointError(f"{where} shrank while it was being read") from None
            self.result.segments.append((len(chunk), xxhash.xxh3_64_hexdigest(chunk)))
            self._tick()
            yield chunk

    def checksum(self) -> FileSum:
        for _ in self.chunks():
            pass
        return self.result
