"""Storage in S3, GCS or Azure. Credentials and endpoints come from the usual variables."""

import contextlib
import errno
from collections.abc import Iterator
from datetime import timedelta

import obstore
import obstore.exceptions
import obstore.store

from outlast.errors import UsageError
from outlast.storage.base import Storage

_PART_BYTES = 16 * 2**20
_MAX_PARTS = 9000  # S3 allows 10,000.
_PARALLEL_PARTS = 8


class CloudStorage(Storage):
    is_local = False
    supports_rename = False

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        try:
            self._store = obstore.store.from_url(
                self.location,
                retry_config={
                    "max_retries": 5,
                    "retry_timeout": timedelta(seconds=60),
                    "backoff": {
                        "init_backoff": timedelta(milliseconds=100),
                        "max_backoff": timedelta(seconds=5),
                        "base": 2,
                    },
                },
            )
        except (obstore.exceptions.BaseError, ValueError) as error:
            raise UsageError(f"{url}: {_first_line(error)}") from None

    def names(self, folder: str) -> list[str]:
        with self._errors(folder):
            listing = obstore.list_with_delimiter(self._store, folder or None)
        paths = [*listing["common_prefixes"], *(item["path"] for item in listing["objects"])]
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def files(self, folder: str) -> Iterator[tuple[str, int]]:
        with self._errors(folder):
            for batch in obstore.list(self._store, folder or None):
                for item in batch:
                    yield item["path"].removeprefix(f"{folder}/"), item["size"]

    def size(self, path: str) -> int:
        with self._errors(path):
            return obstore.head(self._store, path)["size"]

    def read(self, path: str) -> bytes:
        with self._errors(path):
            return bytes(obstore.get(self._store, path).bytes())

    def read_into(self, path: str, offset: int, buffer: memoryview) -> None:
        with self._errors(path):
            data = memoryview(
                obstore.get_range(self._store, path, start=offset, length=len(buffer))
            )
        if len(data) != len(buffer):
            raise EOFError(path)
        buffer[:] = data

    def create(self, path: str, data: bytes) -> bool:
        with self._errors(path):
            try:
                obstore.put(self._store, path, data, mode="create")
            except obstore.exceptions.AlreadyExistsError:
                return self.read(path) == data  # A retry may have found our own first try.
        return True

    def overwrite(self, path: str, data: bytes) -> None:
        with self._errors(path):
            obstore.put(self._store, path, data)

    def write(self, path: str, data: memoryview) -> None:
        chunks = (bytes(data[i : i + _PART_BYTES]) for i in range(0, len(data), _PART_BYTES))
        self.add(path, chunks, len(data))

    def add(self, path: str, chunks: Iterator[bytes | bytearray], size: int) -> bool:
        part_bytes = max(_PART_BYTES, size // _MAX_PARTS + 1)
        with self._errors(path):
            if size <= part_bytes:
                obstore.put(self._store, path, b"".join(chunks), use_multipart=False)
            else:
                parts = map(bytes, chunks)
                obstore.put(
                    self._store, path, parts, chunk_size=part_bytes, max_concurrency=_PARALLEL_PARTS
                )
        return True

    def remove(self, path: str) -> None:
        with self._errors(path):
            paths = [item["path"] for batch in obstore.list(self._store, path) for item in batch]
            for each in paths or [path]:
                with contextlib.suppress(FileNotFoundError):
                    obstore.delete(self._store, each)

    @contextlib.contextmanager
    def _errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, obstore.exceptions.NotFoundError):
            raise FileNotFoundError(errno.ENOENT, "No such object", self.locate(path)) from None
        except obstore.exceptions.BaseError as error:
            raise OSError(errno.EIO, _first_line(error), self.locate(path)) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
