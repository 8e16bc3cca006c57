"""Answers workers' questions about the catalog, once the commits that they wait for are done."""

import functools

from outlast.core.checkpointing.manager import CheckpointManager
from outlast.core.checkpointing.scans import ScanResult, Scans
from outlast.core.checkpointing.uploads import Uploads
from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.records import Resumed
from outlast.protocol.report_messages import CatalogReply, QueryCatalog

_ENTRIES_PER_ANSWER = 16  # Each may have 2 MiB of metrics and arguments.


class CatalogQueries:
    def __init__(
        self, context: Context, checkpoints: CheckpointManager, uploads: Uploads, scans: Scans
    ) -> None:
        self._context = context
        self._checkpoints = checkpoints
        self._catalog = checkpoints.catalog
        self._uploads = uploads
        self._scans = scans
        # By what is asked for, and of which training.
        self._asked: dict[tuple[str, int | None], set[tuple[Worker, int]]] = {}
        self._checking = False
        self._checked: dict[int | None, CatalogEntry] = {}  # In this launch, by training.

    def clear(self) -> None:
        self._asked.clear()
        self._checked.clear()

    def on_query(self, worker: Worker, query: QueryCatalog) -> None:
        for calls in self._asked.values():
            calls.discard((worker, query.call))
        if query.what != "nothing":
            self._asked.setdefault((query.what, query.training), set()).add((worker, query.call))

    def advance(self) -> None:
        for what, training in list(self._asked):
            entries = self._latest(training) if what == "latest" else self._listing(what)
            if entries is not None:
                for worker, call in self._asked.pop((what, training)):
                    self._answer(worker, call, entries)

    def _listing(self, what: str) -> list[CatalogEntry] | None:
        validating = self._context.settings.validation is not None and self._catalog.pending
        if (what != "now" and self._uploads.open) or (what == "validated" and validating):
            return None
        return self._catalog.entries

    def _latest(self, training: int | None) -> list[CatalogEntry] | None:
        """The checkpoint to resume from, once the nodes have checked it. None means not yet."""
        context, catalog = self._context, self._catalog
        if (new := self._uploads.latest) and training in (None, new.training.number):
            return [new]
        if training in self._checked:
            return [self._checked[training]]
        entry = self._checkpoints.resumable(training)
        if entry is None and not catalog.had_any_of(training):
            return []
        if entry is None:
            context.outcome.fail(catalog.refusal(training))
        elif not self._checking and not context.outcome.failed:
            self._checking = True
            done = functools.partial(self._on_checked, entry, training)
            self._scans.start(entry.folder, done, check=True, known=[])
        return None

    def _on_checked(self, entry: CatalogEntry, training: int | None, result: ScanResult) -> None:
        self._checking = False
        if result.problem is not None:
            self._context.outcome.fail(result.problem)
        elif result.damage is not None:
            self._checkpoints.reject(entry.name, result.damage)
        elif not result.lost and self._asked.get(("latest", training)):
            self._checked[training] = entry
            self._context.log(Resumed(entry.name, entry.step))

    def _answer(self, worker: Worker, call: int, entries: list[CatalogEntry]) -> None:
        for start in range(0, len(entries) or 1, _ENTRIES_PER_ANSWER):
            end = start + _ENTRIES_PER_ANSWER
            more, is_rewound = end < len(entries), self._catalog.is_rewound
            self._context.tell(worker, CatalogReply(call, entries[start:end], more, is_rewound))
