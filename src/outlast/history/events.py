"""Reads ``events.jsonl`` incrementally."""

import contextlib
from collections.abc import Iterator
from typing import Any, Union

import msgspec

from outlast.checkpoints.checksummed import NewerFormat
from outlast.protocol.records import EVENTS, EVENTS_VERSION, Record
from outlast.storage.base import Storage

_REQUEST_BYTES = 16 * 2**20
# A small buffer is reused by the allocator. Fresh pages would cost as much time as decoding.
_LOCAL_READ_BYTES = 2**17
MAX_LINE_BYTES = 16 * 2**20
_LATEST_TIME = 2e11  # Beyond the year 8000, a time is damage.


class _Version(msgspec.Struct):
    v: int


def _as_line(kind: type[Record]) -> type[msgspec.Struct]:
    """Adds a line's time and version to a record's type, so that one pass decodes all of it."""
    fields: list[Any] = [("time", float), ("v", int, EVENTS_VERSION)]
    return msgspec.defstruct(kind.__name__, fields, bases=(kind,), kw_only=True)


_kinds: Any = Union[tuple(map(_as_line, Record.__subclasses__()))]  # noqa: UP007
_lines: msgspec.json.Decoder[Any] = msgspec.json.Decoder(_kinds)
_versions = msgspec.json.Decoder(_Version)
_UNREADABLE = msgspec.MsgspecError, UnicodeError, RecursionError


class EventReader:
    """Skips a line that is cut, damaged, or of a kind that this release does not know."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._offset = 0
        self._partial_line = b""  # A line whose end has not been written yet.
        self._version = EVENTS_VERSION
        self.skipped = 0

    def read(self) -> Iterator[tuple[float, Record]]:
        """Yields the new records with their times.

        Raises ``FileNotFoundError`` with no log, and ``NewerFormat`` from its first such line on.
        """
        self._check_version(self._version)
        size = self._storage.size(EVENTS)
        chunk_bytes = _LOCAL_READ_BYTES if self._storage.is_local else _REQUEST_BYTES
        while self._offset < size:
            chunk = bytearray(min(size - self._offset, chunk_bytes))
            try:
                self._storage.read_into(EVENTS, self._offset, memoryview(chunk))
            except EOFError:
                return
            self._offset += len(chunk)
            *lines, rest = (self._partial_line + chunk).split(b"\n")
            self._partial_line = rest if len(rest) <= MAX_LINE_BYTES else b"?"
            for line in lines:
                try:
                    record = _lines.decode(line)
                except _UNREADABLE:
                    self._skip(line)
                    continue
                if record.v > EVENTS_VERSION:
                    self._check_version(record.v)
                if 0 <= record.time < _LATEST_TIME:
                    yield record.time, record

    def _skip(self, line: bytes) -> None:
        with contextlib.suppress(*_UNREADABLE):
            self._check_version(_versions.decode(line).v)
        self.skipped += bool(line.strip())

    def _check_version(self, version: int) -> None:
        if version > EVENTS_VERSION:
            self._version = version
            raise NewerFormat.of(self._storage.locate(EVENTS), version, EVENTS_VERSION)
