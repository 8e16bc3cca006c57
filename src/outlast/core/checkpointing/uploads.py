"""Follows the checkpoints of reports from the ranks' uploads to their commits, in order."""

from collections import OrderedDict
from dataclasses import dataclass, field

from outlast.core.actions import Commit, CommitFinished, Discard
from outlast.core.checkpointing import retention
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.checkpointing.scans import ScanResult, Scans
from outlast.core.context import Context, JobResult
from outlast.core.membership.nodes import Worker
from outlast.core.telemetry.metrics import scalars
from outlast.protocol.entries import CatalogEntry, RetentionHint, ValidationTask, folder_name
from outlast.protocol.records import CheckpointCommitted, CheckpointFailed
from outlast.protocol.report_messages import UploadFinished
from outlast.protocol.values import ExitCode, FileSum, Metrics, StateVersion


@dataclass(eq=False)
class Upload:
    stamp: StateVersion
    metrics: Metrics
    task: ValidationTask | None
    awaited: set[Worker]
    began_at: float
    wish: RetentionHint | None = None
    reserved: str | None = None  # A folder of our own, which goes unless it is committed.
    folder: str | None = None
    files: dict[str, FileSum] = field(default_factory=dict)
    writers: dict[str, int] = field(default_factory=dict)  # By file: the rank.
    unlisted: bool = False  # It has files that Outlast did not write.
    scanned: bool = False
    nonfinite: str | None = None  # A file and a tensor that are not finite.
    problem: str | None = None
    busy: bool = False  # A scan or the commit is under way.
    entry: CatalogEntry | None = None


class Uploads:
    def __init__(self, context: Context, catalog: Catalog, scans: Scans) -> None:
        self._context = context
        self._catalog = catalog
        self._scans = scans
        self.open: OrderedDict[int, Upload] = OrderedDict()  # By step.
        self.latest: CatalogEntry | None = None  # Of this launch.
        self.asked_to_validate = False
        self._debris: list[str] = []

    @property
    def under_way(self) -> bool:
        """Whether a rank is still uploading a checkpoint that can yet be committed."""
        return any(upload.awaited and upload.problem is None for upload in self.open.values())

    def on_delivered(self, worker: Worker, delivered: UploadFinished) -> None:
        upload = self.open.get(delivered.step)
        if upload is None or worker not in upload.awaited:
            return
        upload.awaited.remove(worker)
        if delivered.problem is not None:
            upload.problem = upload.problem or f"rank {worker.rank}: {delivered.problem}"
            return
        if upload.folder not in (None, delivered.folder):
            self._refuse(
                upload,
                f"the ranks of one report gave different folders: {upload.folder} and"
                f" {delivered.folder}",
            )
        upload.folder = delivered.folder
        upload.unlisted |= delivered.files is None
        for name, file in (delivered.files or {}).items():
            writer = upload.writers.setdefault(name, worker.rank)
            if upload.files.setdefault(name, file) != file:
                self._refuse(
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

    def on_committed(self, committed: CommitFinished) -> None:
        context, upload = self._context, self.open[committed.stamp.step]
        upload.busy, entry = False, upload.entry
        assert entry is not None
        if committed.problem is not None:
            upload.reserved = None  # The commit may have happened after all.
            self._refuse(upload, f"cannot commit {entry.folder}: {committed.problem}")
            return
        del self.open[entry.step]
        if upload.reserved not in (None, entry.folder):
            self._debris.append(str(upload.reserved))
        self._catalog.add(entry)  # One that it replaces had the same folder.
        self.latest = entry
        self.asked_to_validate |= entry.task is not None
        size = sum(file.size for file in upload.files.values())
        seconds = round(context.now - upload.began_at, 4)
        facts = entry.finite, scalars(entry.metrics), entry.status
        context.log(CheckpointCommitted(entry.name, entry.step, size, seconds, *facts))
        if upload.nonfinite is not None:
            context.warn(f"a reported checkpoint is not finite: {upload.nonfinite}")
        retention.prune(context, self._catalog)

    def advance(self) -> None:
        while self.open:
            step, upload = next(iter(self.open.items()))
            if upload.awaited or upload.busy:
                return
            if upload.problem is None:
                self._proceed(upload)
                return
            del self.open[step]
            self._debris += filter(None, [upload.reserved])
            self._context.log(CheckpointFailed(step, upload.problem))

    def clear(self) -> None:
        """No worker is left that could still write."""
        in_use = {entry.folder for entry in self._catalog.entries} if self._debris else set()
        self._context.actions += [Discard(f) for f in self._debris if f not in in_use]
        self._debris, self.latest = [], None
        self._catalog.pruned.clear()

    def _proceed(self, upload: Upload) -> None:
        folder, stamp = upload.folder, upload.stamp
        assert folder is not None
        if folder in self._catalog.pruned and folder != upload.reserved:
            self._refuse(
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
                lambda findings: self._on_findings(upload, findings),
                check=False,
                known=list(upload.files),
            )
            return
        upload.entry = CatalogEntry(
            folder_name(folder),
            stamp.step,
            f"{self._context.term}.{stamp}",
            folder,
            upload.metrics,
            finite=upload.nonfinite is None,
            kind="files",
            status="committed" if upload.task is None else "pending_validation",
            task=upload.task,
            wish=upload.wish,
        )
        commit = Commit(stamp, folder, upload.entry, upload.files, self._catalog.rejected)
        self._context.actions.append(commit)

    def _on_findings(self, upload: Upload, findings: ScanResult) -> None:
        upload.busy, upload.scanned = False, not findings.lost
        for name, file in sorted(findings.files.items()):
            if file.sum is not None and upload.unlisted:
                upload.files[name] = file.sum
            if file.nonfinite is not None and name in upload.files:
                upload.nonfinite = upload.nonfinite or f"{name} {file.nonfinite}"
        if problem := findings.problem or findings.damage:
            self._refuse(upload, f"cannot commit {upload.folder}: {problem}")

    def _refuse(self, upload: Upload, problem: str) -> None:
        upload.problem = upload.problem or problem
        self._context.end(JobResult(ExitCode.FAILED, problem))
