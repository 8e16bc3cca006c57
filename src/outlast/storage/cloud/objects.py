"""Storage in a bucket."""

import contextlib
import errno
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import obstore
import obstore.exceptions

from outlast.storage.base import Chunks, Storage
from outlast.storage.cloud import failures, retries
from outlast.storage.cloud.clients import Clients
from outlast.storage.cloud.failures import Refused
from outlast.storage.cloud.retries import Limits, UploadPace

T = TypeVar("T")
_PART_BYTES = 16 * 2**20
_MAX_PARTS = 9000  # S3 allows 10,000.
_PARALLEL_PARTS = 8
_SMALL_BYTES = 2**20
_DELETED_TOGETHER = 256  # Azure's limit for one request.


class CloudStorage(Storage):
    """Making one asks nothing of the network, and looks for no credentials."""

    is_local = False
    supports_rename = False

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self._clients = Clients(self.location)
        self._pace = UploadPace()
        self._thread = threading.local()
        self._honours_conditions = False

    @contextlib.contextmanager
    def hurry(self, limit_s: float) -> Iterator[None]:
        before = self._limits
        self._thread.limits = Limits(silence_s=limit_s, patience_s=limit_s, announces=False)
        try:
            yield
        finally:
            self._thread.limits = before

    def names(self, folder: str) -> list[str]:
        listing = self._ask(folder, lambda store: store.list_with_delimiter(folder or None))
        paths = [*listing["common_prefixes"], *(item["path"] for item in listing["objects"])]
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def files(self, folder: str) -> Iterator[tuple[str, int]]:
        for item in self._below(folder):
            yield item["path"].removeprefix(f"{folder}/"), item["size"]

    def size(self, path: str) -> int:
        return int(self._ask(path, lambda store: store.head(path))["size"])

    def read(self, path: str) -> bytes:
        return self._ask(path, lambda store: bytes(store.get(path).bytes()))

    def read_into(self, path: str, offset: int, buffer: memoryview) -> None:
        if not buffer:
            return
        data = self._ask(
            path, lambda store: store.get_range(path, start=offset, length=len(buffer))
        )
        if len(data) != len(buffer):
            raise EOFError(path)
        buffer[:] = memoryview(data)

    def create(self, path: str, data: bytes) -> bool:
        if not self._put_if_absent(path, data):
            return self.read(path) == data  # A retry may have found our own first try.
        # Some stores that speak S3 ignore the condition, and there every rival would win.
        if not self._honours_conditions and self._put_if_absent(path, data):
            why = "The store ignores conditional writes, which keep a run to one coordinator"
            raise OSError(errno.ENOTSUP, why, self.location)
        self._honours_conditions = True
        return True

    def overwrite(self, path: str, data: bytes) -> None:
        if len(data) > _SMALL_BYTES:
            self.write(path, memoryview(data))
        else:
            self._ask(path, lambda store: store.put(path, data, use_multipart=False))

    def write(self, path: str, data: memoryview) -> None:
        starts = range(0, len(data), _PART_BYTES)
        self.add(path, lambda: (bytes(data[at : at + _PART_BYTES]) for at in starts), len(data))

    def add(self, path: str, chunks: Chunks, size: int) -> bool:
        part_bytes = max(_PART_BYTES, size // _MAX_PARTS + 1)
        in_parts = size > part_bytes

        def upload(store: Any) -> None:
            if in_parts:
                parts = map(bytes, _of_source(chunks))
                store.put(path, parts, chunk_size=part_bytes, max_concurrency=_PARALLEL_PARTS)
            else:
                store.put(path, b"".join(_of_source(chunks)), use_multipart=False)

        def attempt() -> None:
            timeout_s, began = self._pace.timeout_s, time.monotonic()
            try:
                self._try(path, upload, timeout_s, in_parts=in_parts)
            except failures.TimedOut:
                self._pace.on_timeout(timeout_s)
                raise
            if in_parts:
                waves = max(size / (part_bytes * _PARALLEL_PARTS), 1)
                self._pace.on_success(timeout_s, (time.monotonic() - began) / waves)

        try:
            retries.persist(attempt, self._limits)
        except _SourceFailed as failed:
            raise failed.error from None
        return True

    def remove(self, path: str) -> None:
        def delete(paths: list[str]) -> None:
            try:
                self._ask(path, functools.partial(obstore.delete, paths=paths))
            except FileNotFoundError:  # GCS and Azure then stop, and leave the others.
                for each in paths if len(paths) > 1 else ():
                    delete([each])

        found = [item["path"] for item in self._below(path)] or [path]
        for start in range(0, len(found), _DELETED_TOGETHER):
            delete(found[start : start + _DELETED_TOGETHER])

    @property
    def _limits(self) -> Limits:
        return getattr(self._thread, "limits", retries.PATIENT)

    def _below(self, folder: str) -> Any:
        return self._ask(folder, lambda store: store.list(folder or None).collect())

    def _put_if_absent(self, path: str, data: bytes) -> bool:
        def put(store: Any) -> bool:
            try:
                store.put(path, data, mode="create")
            except obstore.exceptions.AlreadyExistsError:
                # obstore says so of a 409 too, with which S3 means that another request for this
                # name was under way. That one may have failed, and then we must try again.
                with contextlib.suppress(FileNotFoundError):
                    store.head(path)
                    return False
                raise
            return True

        return self._ask(path, put)

    def _ask(self, path: str, request: Callable[[Any], T]) -> T:
        limits = self._limits
        return retries.persist(lambda: self._try(path, request, limits.silence_s), limits)

    def _try(
        self, path: str, request: Callable[[Any], T], silence_s: float, *, in_parts: bool = False
    ) -> T:
        """A refusal may mean that the keys were replaced, or that the region is wrong."""

        def send() -> T:
            with failures.translated(self.locate(path)):
                return request(self._clients.get(silence_s, in_parts=in_parts))

        began = time.monotonic()
        try:
            return send()
        except Refused as refusal:
            if not self._clients.renew_access(refusal, since=began):
                raise
        return send()


class _SourceFailed(Exception):
    """Carries an error of what is being uploaded, so that it is not taken for the store's."""

    def __init__(self, error: OSError) -> None:
        self.error = error


def _of_source(chunks: Chunks) -> Iterator[bytes | bytearray]:
    try:
        yield from chunks()
    except OSError as error:
        raise _SourceFailed(error) from None
