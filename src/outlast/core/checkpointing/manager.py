"""The one way into the catalog, and out of it.

Two producers bring checkpoints: ``SnapshotWriter`` a State's shards, and ``Uploads`` the files that
a script reports. Each opens a folder, has it filled, and asks for the commit.

A framework's snapshot takes the same way when its job ends, and yet is no checkpoint: only the
callback can read it. So it stays out of the catalog, and goes once a checkpoint has overtaken it.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from outlast.core import actions as a
from outlast.core.checkpointing import retention, unused_settings
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.context import Context
from outlast.protocol.entries import LAST_SNAPSHOT, CatalogEntry, RetentionHint, Rewind
from outlast.protocol.metrics import scalars
from outlast.protocol.records import (
    CheckpointCommitted,
    CheckpointDeleted,
    CheckpointFailed,
    CheckpointRejected,
)
from outlast.protocol.values import FileSum, StateVersion


@dataclass(frozen=True, slots=True)
class _PendingCommit:
    entry: CatalogEntry
    size_bytes: int
    began_at: float
    done: Callable[[str | None], None]


class CheckpointManager:
    def __init__(self, context: Context, catalog: Catalog) -> None:
        self._context = context
        self.catalog = catalog
        self.last_problem: str | None = None  # Why the latest checkpoint failed, if it did.
        self._last_snapshot: CatalogEntry | None = None
        self._folders = itertools.count()  # A node that was cut off may still write into one.
        self._opening: list[tuple[StateVersion, Callable[[a.StagingReady], None]]] = []
        self._committing: dict[StateVersion, _PendingCommit] = {}
        self._rewinding: list[Callable[[], None]] = []

    def resumable(self, training: int | None = None) -> CatalogEntry | None:
        """The checkpoint that a resume would take, of the run or of one of its trainings."""
        nonfinite = self._context.settings.resume_nonfinite
        if training is not None:  # One that the script has left behind stays as it ended.
            nonfinite |= any(e.training.number > training for e in self.catalog.entries)
        return self.catalog.latest(nonfinite=nonfinite, training=training)

    def attempt(self, version: StateVersion) -> str:
        """Tells this checkpoint from any other that has had its name."""
        return f"{self._context.term}.{version}"

    def open_folder(
        self, request: a.Stage | a.Reserve, ready: Callable[[a.StagingReady], None]
    ) -> None:
        script = self._context.script
        if isinstance(request, a.Stage) and script.reports and not script.is_elastic:
            folder = f"{LAST_SNAPSHOT}/{request.version}-{self._context.term}-{next(self._folders)}"
            ready(a.StagingReady(request.version, folder))
            return
        self._opening.append((request.version, ready))
        self._context.actions.append(request)

    def on_staging_ready(self, event: a.StagingReady) -> None:
        # A snapshot whose write failed may be written again, so a version can be listed twice.
        index = [version for version, _ in self._opening].index(event.version)
        _, ready = self._opening.pop(index)
        ready(event)

    def commit(
        self,
        version: StateVersion,
        folder: str,
        entry: CatalogEntry,
        files: dict[str, FileSum],
        began_at: float,
        done: Callable[[str | None], None],
    ) -> None:
        """Publishes the files in ``folder``. ``done`` gets the problem, if there is one."""
        if folder.startswith(f"{LAST_SNAPSHOT}/"):
            entry = msgspec.structs.replace(entry, folder=folder)
        if self.catalog.vouched_step is not None:
            entry = msgspec.structs.replace(
                entry, vouched=min(self.catalog.vouched_step, entry.step)
            )
        size = sum(file.size for file in files.values())
        self._committing[version] = _PendingCommit(entry, size, began_at, done)
        self._context.actions.append(a.Commit(version, folder, entry, files, self.catalog.rejected))

    def on_commit_finished(self, event: a.CommitFinished) -> None:
        context, commit = self._context, self._committing.pop(event.version)
        if event.problem is None and commit.entry.folder.startswith(f"{LAST_SNAPSHOT}/"):
            self.note_last_snapshot(commit.entry.folder, commit.entry.step)
        elif event.problem is None and self.catalog.is_abandoned(event.version):
            self.catalog.remove(commit.entry.name)
            self.catalog.undone[commit.entry.name] = commit.entry  # The rewind's record follows.
        elif event.problem is None:
            entry, self.last_problem = commit.entry, None
            reported = entry.kind == "files"
            replaced = self.catalog.add(entry)
            if replaced and not reported:  # A report replaces only one that had its very folder.
                context.actions.append(a.Delete(replaced))
            cost = commit.size_bytes, round(context.now - commit.began_at, 4)
            metrics = scalars(entry.metrics) if reported else entry.metrics
            hint = entry.wish or RetentionHint()
            context.log(
                CheckpointCommitted(
                    entry.name,
                    entry.step,
                    *cost,
                    entry.finite,
                    metrics,
                    entry.status,
                    training=entry.training.number + 1,
                    best_step=hint.best,
                    best_by=hint.metric,
                )
            )
            self._delete(retention.overtaken(self.catalog, entry, context.settings.keep))
            self.prune()
            self._drop_overtaken_snapshot()
        commit.done(event.problem)

    def is_committing(self, version: StateVersion) -> bool:
        return version in self._committing

    @property
    def is_rewinding(self) -> bool:
        """Whether a successor might not know of the last rewind."""
        return bool(self._rewinding)

    def rewind(self, abandoned: StateVersion, recorded: Callable[[], None]) -> list[str]:
        """Gives up the steps after that one. Returns the names of the undone checkpoints."""
        self._rewinding.append(recorded)
        undone = self.catalog.rewind(abandoned)
        coming = [commit.entry for commit in self._committing.values()]  # Their records come first.
        kept = [e.name for e in [*self.catalog.entries, *coming] if e.step <= abandoned.step]
        self._context.actions.append(a.Remember(Rewind(abandoned.step, kept, abandoned=abandoned)))
        return undone

    def on_rewind_recorded(self, event: a.RewindRecorded) -> None:
        recorded = self._rewinding.pop(0)
        if event.problem is None:
            recorded()
            return
        # Training on would hide that the journal still lists spoilt checkpoints.
        sound = event.rewind.kept[-1] if event.rewind.kept else 0
        self._context.outcome.fail(
            f"cannot record that the steps after {event.rewind.step} are spoilt: {event.problem}."
            f" Launch again with --resume-from {sound}, whatever checkpoint is newer"
        )

    def note_last_snapshot(self, folder: str, step: int) -> CatalogEntry:
        entry = self._last_snapshot = CatalogEntry(f"the snapshot of step {step}", step, "", folder)
        self._drop_overtaken_snapshot()
        return entry

    def furthest(self) -> CatalogEntry | None:
        """What the next job would go on from."""
        return self._last_snapshot or self.catalog.latest()

    def _drop_overtaken_snapshot(self) -> None:
        snapshot, latest = self._last_snapshot, self.catalog.latest()
        if snapshot is not None and latest is not None and latest.step >= snapshot.step:
            self._last_snapshot = None
            self.discard(snapshot.folder)

    def note_failure(self, step: int, problem: str) -> None:
        self.last_problem = problem
        self._context.log(CheckpointFailed(step, problem))

    def discard(self, folder: str) -> None:
        self._context.actions.append(a.Discard(folder))

    def amend(self, entry: CatalogEntry) -> None:
        self.catalog.amend(entry)
        self._context.actions.append(a.Amend(entry))

    def reject(self, name: str, damage: str) -> bool:
        """Stops counting on a damaged checkpoint. Returns whether that is news."""
        if news := self.catalog.reject(name):
            self._context.log(CheckpointRejected(name, damage))
        return news

    def prune(self) -> None:
        """Deletes what the retention policy no longer keeps."""
        context, catalog = self._context, self.catalog
        surplus = retention.surplus(catalog, context.settings.keep, context.settings.score)
        unused_settings.check_score(context, catalog, overdue=bool(surplus) and not catalog.pending)
        self._delete(surplus)

    def _delete(self, entries: list[CatalogEntry]) -> None:
        context, catalog = self._context, self.catalog
        for old in entries:
            catalog.remove(old.name)
            if old.kind == "files":
                catalog.pruned.add(old.folder)
            context.actions.append(a.Delete(old))
            context.log(CheckpointDeleted(old.name))
