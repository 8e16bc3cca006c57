"""Follows reported files from their upload to their commit, in the order of their steps.

This is one of the two producers of checkpoints.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

from outlast.core.checkpointing.manager import CheckpointManager
from outlast.core.checkpointing.scans import ScanResult, Scans
from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.protocol.entries import CatalogEntry, RetentionHint, ValidationTask, folder_name
from outlast.protocol.report_messages import UploadFinished
from outlast.protocol.values import FileSum, Metrics, StateVersion


@dataclass(eq=False)
class Upload:
    version: StateVersion
    metrics: Metrics
    task: ValidationTask | None
    awaited: set[Worker]
    began_at: float
    hint: RetentionHint | None = None
    reserved: str | None = None  # A folder of our own, which goes unless it is committed.
    folder: str | None = None
    files: dict[str, FileSum] = field(default_factory=dict)
    writers: dict[str, int] = field(default_factory=dict)  # By file: the rank.
    unlisted: bool = False  # It has files that Outlast did not write.
    scanned: bool = False
    nonfinite: str | None = None  # A file and a tensor that are not finite.
    problem: str | None = None
    busy: bool = False  # It waits for its folder, its scan or its commit.


class Uploads:
    def __init__(self, context: Context, checkpoints: CheckpointManager, scans: Scans) -> None:
        self._context = context
        self._checkpoints = checkpoints
        self._catalog = checkpoints.catalog
        self._scans = scans
        self.open: OrderedDict[int, Upload] = OrderedDict()  # By step.
        self.latest: CatalogEntry | None = None  # Of this launch.
        self.asked_to_validate = False
        self.storage_problem: str | None = None  # It fails this launch.
        self._abandoned: list[str] = []  # Folders to remove once no worker can write there.

    @property
    def under_way(self) -> bool:
        """Whether a rank is still uploading a checkpoint that can yet be committed."""
        return any(upload.awaited and upload.problem is None for upload in self.open.values())

    def on_upload_finished(self, worker: Worker, finished: UploadFinished) -> None:
        upload = self.open.get(finished.step)
        if upload is None or worker not in upload.awaited:
            return
        upload.awaited.remove(worker)
        if finished.problem is not None:
            upload.problem = upload.problem or f"rank {worker.rank}: {finished.problem}"
            return
        if upload.folder not in (None, finished.folder):
            self.refuse(
                upload,
                f"the ranks of one report gave different folders: {upload.folder} and"
                f" {finished.folder}",
            )
        upload.folder = finished.folder
        upload.unlisted |= finished.files is None
        for name, file in (finished.files or {}).items():
            writer = upload.writers.setdefault(name, worker.rank)
            if upload.files.setdefault(name, file) != file:
                self.refuse(
                    upload,
                    f"ranks {writer} and {worker.rank} both wrote {name} into {upload.folder},"
                    " with different contents. Give each rank's files names of their own, or"
                    " report the checkpoint from one rank.",
                )

    def on_departure(self, worker: Worker) -> None:
        for upload in self.open.values():
            if worker in upload.awaited:
                upload.awaited.remove(worker)
                upload.problem = upload.problem or f"rank {worker.rank} left during its upload"

    def _on_committed(self, upload: Upload, entry: CatalogEntry, problem: str | None) -> None:
        upload.busy = False
        if problem is not None:
            upload.reserved = (
                None  # The commit may have happened after all: the next start decides.
            )
            self.on_storage_error(upload, f"cannot commit {entry.folder}: {problem}")
            return
        del self.open[entry.step]
        if upload.reserved not in (None, entry.folder):
            self._abandoned.append(str(upload.reserved))
        self.latest = entry
        self.asked_to_validate |= entry.task is not None
        if upload.nonfinite is not None:
            self._context.warn(f"a reported checkpoint is not finite: {upload.nonfinite}")

    def advance(self) -> None:
        while self.open:
            step, upload = next(iter(self.open.items()))
            if upload.awaited or upload.busy:
                return
            if upload.problem is None:
                self._proceed(upload)
                return
            del self.open[step]
            self._abandoned += filter(None, [upload.reserved])
            self._checkpoints.note_failure(step, upload.problem)

    def clear(self) -> None:
        """No worker is left that could still write."""
        in_use = {entry.folder for entry in self._catalog.entries} if self._abandoned else set()
        for folder in self._abandoned:
            if folder not in in_use:
                self._checkpoints.discard(folder)
        self._abandoned, self.latest, self.storage_problem = [], None, None
        self._catalog.pruned.clear()

    def _proceed(self, upload: Upload) -> None:
        folder, version = upload.folder, upload.version
        assert folder is not None
        if folder in self._catalog.pruned and folder != upload.reserved:
            self.refuse(
                upload,
                f"{folder} held an earlier checkpoint, which was deleted while the script may have"
                " been writing there again. Give each checkpoint a folder of its own.",
            )
            self.advance()
            return
        upload.busy = True
        if not upload.scanned:
            self._scans.start(
                folder,
                lambda result: self._on_scanned(upload, result),
                check=False,
                known=list(upload.files),
            )
            return
        entry = CatalogEntry(
            folder_name(folder),
            version.step,
            self._checkpoints.attempt(version),
            folder,
            upload.metrics,
            finite=upload.nonfinite is None,
            kind="files",
            status="committed" if upload.task is None else "pending_validation",
            task=upload.task,
            wish=upload.hint,
        )
        done = partial(self._on_committed, upload, entry)
        self._checkpoints.commit(version, folder, entry, upload.files, upload.began_at, done)

    def _on_scanned(self, upload: Upload, result: ScanResult) -> None:
        upload.busy, upload.scanned = False, not result.lost
        for name, file in sorted(result.files.items()):
            if file.sum is not None and upload.unlisted:
                upload.files[name] = file.sum
            if file.nonfinite is not None and name in upload.files:
                upload.nonfinite = upload.nonfinite or f"{name} {file.nonfinite}"
        if problem := result.problem or result.damage:
            self.refuse(upload, f"cannot commit {upload.folder}: {problem}")

    def on_storage_error(self, upload: Upload, problem: str) -> None:
        """It may pass, as a full disk does. So it costs a restart, as a failed upload does."""
        upload.problem, self.storage_problem = upload.problem or problem, problem
        if self._context.outcome.decided:
            self._context.outcome.fail(problem)

    def refuse(self, upload: Upload, problem: str) -> None:
        upload.problem = upload.problem or problem
        self._context.outcome.fail(problem)
