"""Answers workers' questions about the catalog, once it is as they need it."""

import functools

from outlast.core.checkpointing.catalog import Catalog
from outlast.core.checkpointing.scans import ScanResult, Scans
from outlast.core.checkpointing.uploads import Uploads
from outlast.core.context import Context, JobResult
from outlast.core.membership.nodes import Worker
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.records import CheckpointRejected, Resumed
from outlast.protocol.report_messages import CatalogReply, QueryCatalog
from outlast.protocol.values import ExitCode

_ENTRIES_PER_ANSWER = 16  # Each may have 2 MiB of metrics and arguments.


class CatalogQueries:
    def __init__(self, context: Context, catalog: Catalog, uploads: Uploads, scans: Scans) -> None:
        self._context = context
        self._catalog = catalog
        self._uploads = uploads
        self._scans = scans
        self._asked: dict[str, set[tuple[Worker, int]]] = {}
        self._checking = False
        self._checked: CatalogEntry | None = None  # In this launch.

    def clear(self) -> None:
        self._asked.clear()
        self._checked = None

    def on_ask(self, worker: Worker, ask: QueryCatalog) -> None:
        for calls in self._asked.values():
            calls.discard((worker, ask.call))
        if ask.what != "nothing":
            self._asked.setdefault(ask.what, set()).add((worker, ask.call))

    def advance(self) -> None:
        for what in list(self._asked):
            entries = self._latest() if what == "latest" else self._listing(what)
            if entries is not None:
                for worker, call in self._asked.pop(what):
                    self._answer(worker, call, entries)

    def _listing(self, what: str) -> list[CatalogEntry] | None:
        validating = self._context.settings.validation is not None and self._catalog.pending
        if (what != "now" and self._uploads.open) or (what == "validated" and validating):
            return None
        return self._catalog.entries

    def _latest(self) -> list[CatalogEntry] | None:
        context, catalog = self._context, self._catalog
        if trusted := self._uploads.latest or self._checked:
            return [trusted]
        entry = catalog.latest(nonfinite=context.settings.resume_nonfinite)
        if entry is None and not catalog.had_any:
            return []
        if entry is None:
            context.end(JobResult(ExitCode.FAILED, catalog.refusal()))
        elif not self._checking and not context.ending_is(ExitCode.FAILED):
            self._checking = True
            done = functools.partial(self._on_findings, entry)
            self._scans.start(entry.folder, done, check=True, known=[])
        return None

    def _on_findings(self, entry: CatalogEntry, findings: ScanResult) -> None:
        self._checking = False
        if findings.problem is not None:
            self._context.end(JobResult(ExitCode.FAILED, findings.problem))
        elif findings.damage is not None:
            if self._catalog.reject(entry.name):
                self._context.log(CheckpointRejected(entry.name, findings.damage))
        elif not findings.lost and self._asked.get("latest"):
            self._checked = entry
            self._context.log(Resumed(entry.name, entry.step))

    def _answer(self, worker: Worker, call: int, entries: list[CatalogEntry]) -> None:
        for start in range(0, len(entries) or 1, _ENTRIES_PER_ANSWER):
            end = start + _ENTRIES_PER_ANSWER
            self._context.tell(
                worker, CatalogReply(call, entries[start:end], more=end < len(entries))
            )
