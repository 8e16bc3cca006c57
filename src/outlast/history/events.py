"""Reads ``events.jsonl``, and again what has been added to it."""

from collections.abc import Iterator
from typing import Any, Union

import msgspec

from outlast.checkpoints.storage import Storage
from outlast.core.records import EVENTS, Record

_CHUNK_BYTES = 16 * 2**20
MAX_LINE_BYTES = 16 * 2**20
_LATEST_TIME = 2e11  # Beyond the year 8000, a time is damage.


class _Time(msgspec.Struct):
    time: float


_times = msgspec.json.Decoder(_Time)
_kinds: Any = Union[tuple(Record.__subclasses__())]  # noqa: UP007
_records: msgspec.json.Decoder[Record] = msgspec.json.Decoder(_kinds)


class Events:
    """A line that is cut or damaged, or of a kind that this release does not know, is skipped."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._offset = 0
        self._rest = b""  # A line whose end has not been written yet.
        self.skipped = 0

    def read(self) -> Iterator[tuple[float, Record]]:
        """Yields the new records with their times. Raises ``FileNotFoundError`` with no log."""
        size = self._storage.size(EVENTS)
        while self._offset < size:
            chunk = bytearray(min(size - self._offset, _CHUNK_BYTES))
            try:
                self._storage.read_into(EVENTS, self._offset, memoryview(chunk))
            except EOFError:
                return
            self._offset += len(chunk)
            *lines, rest = (self._rest + chunk).split(b"\n")
            self._rest = rest if len(rest) <= MAX_LINE_BYTES else b"?"
            for line in lines:
                try:
                    time, record = _times.decode(line).time, _records.decode(line)
                except (msgspec.MsgspecError, UnicodeError, RecursionError):
                    self.skipped += bool(line.strip())
                    continue
                if 0 <= time < _LATEST_TIME:
                    yield time, record
