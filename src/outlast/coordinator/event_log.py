"""``events.jsonl``. Writing it never holds up a decision, and failing to never ends a run."""

import asyncio
import contextlib
import os
import time

import msgspec

from outlast.checkpoints.journal.log import Journal
from outlast.protocol.records import EVENTS, EVENTS_VERSION, Record
from outlast.system.executor import SerialExecutor

_BACKLOG_LIMIT = 100_000
_UPLOAD_EVERY_S = 10.0


class EventLog:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._storage = journal.storage
        self._executor = SerialExecutor("outlast-events")
        self._torn = True  # The file may end in a cut line.
        self._text: bytearray | None = None  # An object cannot be appended to, so it is put whole.
        self._uploaded_at = 0.0

    def append(self, record: Record) -> None:
        fields = {"v": EVENTS_VERSION, "time": round(time.time(), 4), **msgspec.to_builtins(record)}
        line = msgspec.json.encode(fields) + b"\n"
        if self._executor.backlog < _BACKLOG_LIMIT:
            self._executor.run(lambda: self._write(line))

    async def flush(self, timeout_s: float) -> None:
        await asyncio.wait([self._executor.run(self._upload)], timeout=timeout_s)

    async def close(self, timeout_s: float) -> None:
        await self._executor.finish(timeout_s)

    def _write(self, line: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._storage.is_local:
                self._append_to_file(line)
                return
            if self._text is None:
                exists = self._storage.exists(EVENTS)
                self._text = bytearray(self._storage.read(EVENTS) if exists else b"")
            self._text += line
            if time.monotonic() - self._uploaded_at > _UPLOAD_EVERY_S:
                self._upload()

    def _append_to_file(self, line: bytes) -> None:
        self._journal.require_same_run()
        with open(self._storage.locate(EVENTS), "a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if self._torn and size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                line = b"\n" + line
            self._torn = True
            self._torn = file.write(line) != len(line)

    def _upload(self) -> None:
        if self._text is not None:
            self._uploaded_at = time.monotonic()
            with contextlib.suppress(OSError):
                self._journal.require_same_run()
                self._storage.overwrite(EVENTS, bytes(self._text))
