"""Turns ``torch.save`` and safetensors' ``save_file`` into copies to memory, to be written later.

Each captured file is created at once, empty, and is kept open. So it can be listed, renamed and
linked meanwhile, and its contents arrive wherever it then is.
"""

import builtins
import contextlib
import functools
import inspect
import io
import itertools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import safetensors.torch
import torch

from outlast.integrations.saving.buffers import BufferPool, MemoryShort
from outlast.storage.base import lies_in
from outlast.worker.heartbeat import heartbeat
from outlast.worker.pytorch import patches, tensors

LARGE_BYTES = 2**20  # A smaller file is written at once.
_SAVE_FILE = safetensors.torch.save_file
_IMPORT_SAVE_FILE = ("safetensors", "transformers", "accelerate", "peft", "diffusers", "trl")
# safetensors lays tensors out by their types in this order, and then by their names.
_TYPE_ORDER = "U64 I64 F64 F32 U32 I32 BF16 F16 U16 I16 F8_E4M3 F8_E5M2 I8 U8 BOOL"
_TYPES = {tensors.DTYPES[code]: (rank, code) for rank, code in enumerate(_TYPE_ORDER.split())}

Identity = tuple[int, int]


def identity_of(path: Any) -> Identity | None:
    """What a file keeps when it is renamed or linked."""
    try:
        status = os.stat(path)
    except (OSError, TypeError, ValueError):
        return None
    return status.st_dev, status.st_ino


class PendingFile:
    def __init__(self, path: str, write: Callable[[BinaryIO], None]) -> None:
        self._path, self._write = path, write
        self._file = open(path, "wb")  # noqa: SIM115
        self.identity = identity_of(self._file.fileno())

    @property
    def is_written(self) -> bool:
        return self._file.closed

    def write(self) -> None:
        if not self.is_written:
            try:
                with self._file:
                    self._write(self._file)
            except (OSError, RuntimeError) as error:
                raise OSError(f"cannot write {self._path}: {_first_cause(error)}") from error
            finally:
                del self._write  # It holds the buffers.


class Capture:
    """Captures what the calling thread saves below ``root``, and adds it to ``files``."""

    def __init__(self, root: str, pool: BufferPool, files: list[PendingFile]) -> None:
        self._root, self._pool, self._files = os.path.abspath(root), pool, files
        self._thread = threading.get_ident()
        self._open = builtins.open

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        replacements: list[tuple[Any, str, Any]] = [
            (builtins, "open", self._open_file),
            (io, "open", self._open_file),
            *((module, name, self._save_file) for module, name in _names_of_save_file()),
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_thread", None)  # A module may have imported ours.
            stack.enter_context(
                patches.archives_opened_by(lambda real: functools.partial(self._open_archive, real))
            )
            for owner, name, replacement in replacements:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
            yield

    def _open_file(self, file: Any, *arguments: Any, **options: Any) -> Any:
        self._write_now(file)
        return self._open(file, *arguments, **options)

    def _write_now(self, path: Any) -> None:
        """The save opens this file again, so it must find what it has saved there."""
        if threading.get_ident() == self._thread and self._files:
            identity = identity_of(path)
            for file in [file for file in self._files if file.identity == identity]:
                self._files.remove(file)
                file.write()

    def _takes(self, path: Any) -> bool:
        if threading.get_ident() != self._thread or not isinstance(path, str | os.PathLike):
            return False
        self._write_now(path)
        return lies_in(os.path.abspath(path), self._root)

    def _defer(self, path: str, write: Callable[[BinaryIO], None]) -> None:
        file = PendingFile(path, write)
        probe = f"{path}.{os.urandom(4).hex()}.link"
        try:
            os.link(path, probe)
        except OSError:  # Such as on a mounted bucket, where an open file cannot move either.
            file.write()
        else:
            os.unlink(probe)
            self._files.append(file)

    @contextlib.contextmanager
    def _open_archive(self, open_archive: Callable[[Any], Any], path: Any) -> Iterator[Any]:
        if not self._takes(path):
            with open_archive(path) as archive:
                yield archive
            return
        with contextlib.ExitStack() as stack:
            recorder = _Recorder(self._pool, lambda: stack.enter_context(open_archive(path)))
            yield recorder
            self._pool.finish()
            if recorder.is_bypassed or recorder.size_bytes < LARGE_BYTES:
                recorder.bypass()
            else:
                self._defer(path, functools.partial(recorder.write, open_archive))

    def _save_file(self, *arguments: Any, **options: Any) -> None:
        given = inspect.signature(_SAVE_FILE).bind(*arguments, **options).arguments
        values, path, metadata = given.pop("tensors"), given.pop("filename"), given.get("metadata")
        is_usual = given.keys() <= {"metadata"} and _is_plain(values, metadata)
        if self._takes(path) and is_usual and sum(v.nbytes for v in values.values()) >= LARGE_BYTES:
            with contextlib.suppress(MemoryShort):
                self._defer(os.fspath(path), _copy_safetensors(values, metadata, self._pool))
                return
        _SAVE_FILE(*arguments, **options)


class _Recorder:
    """Stands in for the zip file that ``torch.save`` writes its pickle and its storages to."""

    def __init__(self, pool: BufferPool, open_archive: Callable[[], Any]) -> None:
        self._pool, self._open_archive = pool, open_archive
        self._records: list[tuple[str, Any, int]] = []
        self._archive: Any = None
        self.size_bytes = 0

    @property
    def is_bypassed(self) -> bool:
        return self._archive is not None

    def write_record(self, name: str, data: Any, size: int) -> None:
        if not self.is_bypassed:
            try:
                if isinstance(data, torch.UntypedStorage):
                    flat = torch.empty(0, dtype=torch.uint8, device="cpu").set_(data)
                    data = self._pool.copy(flat)
                self._records.append((name, data, size))
                self.size_bytes += size
                return
            except MemoryShort:
                pass
        self.bypass().write_record(name, data, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.bypass(), name)

    def bypass(self) -> Any:
        """Writes what it has to the real file, and returns that for the rest."""
        if self._archive is None:
            self._pool.finish()
            self._archive = self._open_archive()
            self._replay(self._archive)
        return self._archive

    def write(self, open_archive: Callable[[Any], Any], file: BinaryIO) -> None:
        with open_archive(file) as archive:
            self._replay(archive)

    def _replay(self, archive: Any) -> None:
        for name, data, size in self._records:
            if isinstance(data, torch.Tensor):
                archive.write_record(name, data.untyped_storage(), size)
                self._pool.give_back(data)
            else:
                archive.write_record(name, data, size)
            heartbeat()
        self._records.clear()


def _is_plain(values: Any, metadata: Any) -> bool:
    """Whether safetensors is sure to take these. Anything else is left for it to judge."""
    texts = (
        [*metadata.keys(), *metadata.values()] if isinstance(metadata, dict) else [metadata or ""]
    )
    if not isinstance(values, dict) or not all(type(text) is str for text in [*texts, *values]):
        return False
    for value in values.values():
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.dtype not in _TYPES:
            return False
        if value.layout != torch.strided or value.is_meta or not value.is_contiguous():
            return False
    spans = sorted((v.data_ptr(), v.data_ptr() + v.nbytes) for v in values.values())
    return all(one[1] <= other[0] for one, other in itertools.pairwise(spans))


def _copy_safetensors(
    values: dict[str, torch.Tensor], metadata: dict[str, str] | None, pool: BufferPool
) -> Callable[[BinaryIO], None]:
    """Returns what writes the file. The library cannot write to one that is already open."""
    entries: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
    copies, end = [], 0
    for name in sorted(values, key=lambda name: (_TYPES[values[name].dtype], name)):
        value = values[name]
        extent = end, (end := end + value.nbytes)
        code = _TYPES[value.dtype][1]
        entries[name] = {"dtype": code, "shape": list(value.shape), "data_offsets": extent}
        copies.append(pool.copy(tensors.as_bytes(value)))
    pool.finish()
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)

    def write(file: BinaryIO) -> None:
        file.write(len(header).to_bytes(8, "little") + header)
        for copy in copies:
            file.write(copy.numpy().data)
            pool.give_back(copy)
            heartbeat()

    return write


def _names_of_save_file() -> Iterator[tuple[Any, str]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _IMPORT_SAVE_FILE:
            for alias in ("save_file", "safe_save_file"):
                if getattr(module, "__dict__", {}).get(alias) is _SAVE_FILE:
                    yield module, alias


def _first_cause(error: BaseException) -> BaseException:
    """torch covers an error of the file, such as a full disk, with one of its own."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause or error
