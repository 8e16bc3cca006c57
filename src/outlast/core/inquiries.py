"""Answers workers' questions about the catalog, once it is as they need it."""

import functools

from outlast.core.catalog import Catalog, Entry
from outlast.core.context import Context, Ending
from outlast.core.records import CheckpointRejected, Resumed
from outlast.core.report_messages import Answer, Ask
from outlast.core.roster import Worker
from outlast.core.scans import Findings, Scans
from outlast.core.uploads import Uploads
from outlast.core.values import ExitCode

_ENTRIES_PER_ANSWER = 16  # Each may have 2 MiB of metrics and arguments.


class Inquiries:
    def __init__(self, context: Context, catalog: Catalog, uploads: Uploads, scans: Scans) -> None:
        self._context = context
        self._catalog = catalog
        self._uploads = uploads
        self._scans = scans
        self._asked: dict[str, set[tuple[Worker, int]]] = {}
        self._checking = False
        self._checked: Entry | None = None  # In this launch.

    def clear(self) -> None:
        self._asked.clear()
        self._checked = None

    def on_ask(self, worker: Worker, ask: Ask) -> None:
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

    def _listing(self, what: str) -> list[Entry] | None:
        validating = self._context.settings.validation is not None and self._catalog.pending
        if (what != "now" and self._uploads.open) or (what == "validated" and validating):
            return None
        return self._catalog.entries

    def _latest(self) -> list[Entry] | None:
        context, catalog = self._context, self._catalog
        if trusted := self._uploads.latest or self._checked:
            return [trusted]
        entry = catalog.latest(nonfinite=context.settings.resume_nonfinite)
        if entry is None and not catalog.had_any:
            return []
        if entry is None:
            context.end(Ending(ExitCode.FAILED, catalog.refusal()))
        elif not self._checking and not context.ending_is(ExitCode.FAILED):
            self._checking = True
            done = functools.partial(self._on_findings, entry)
            self._scans.start(entry.folder, done, check=True, known=[])
        return None

    def _on_findings(self, entry: Entry, findings: Findings) -> None:
        self._checking = False
        if findings.problem is not None:
            self._context.end(Ending(ExitCode.FAILED, findings.problem))
        elif findings.damage is not None:
            if self._catalog.reject(entry.name):
                self._context.log(CheckpointRejected(entry.name, findings.damage))
        elif not findings.lost and self._asked.get("latest"):
            self._checked = entry
            self._context.log(Resumed(entry.name, entry.step))

    def _answer(self, worker: Worker, call: int, entries: list[Entry]) -> None:
        for start in range(0, len(entries) or 1, _ENTRIES_PER_ANSWER):
            end = start + _ENTRIES_PER_ANSWER
            self._context.tell(worker, Answer(call, entries[start:end], more=end < len(entries)))
