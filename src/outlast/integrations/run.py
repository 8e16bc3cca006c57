"""A framework callback's access to the run: fetching, saving and reporting checkpoints."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import xxhash

from outlast.checkpoints import folders
from outlast.errors import CheckpointError, Unreadable, UsageError
from outlast.protocol.entries import CatalogEntry, RetentionHint, ValidationTask
from outlast.protocol.messages import Warn
from outlast.protocol.metrics import freeze
from outlast.protocol.report_messages import MetricsLogged
from outlast.protocol.values import Cadence, Metrics
from outlast.storage.base import is_url
from outlast.storage.factory import open_storage
from outlast.train import functions
from outlast.train.checkpoint import Checkpoint, stored
from outlast.train.configs import CheckpointUploadMode
from outlast.train.session import ReportRequest, TrainSession
from outlast.worker import link
from outlast.worker.heartbeat import heartbeat
from outlast.worker.snapshot.peer_transfer import Exchange

T = TypeVar("T")
_claimed = False


def is_attached() -> bool:
    """Whether there is a run. False under plain ``python``, torchrun and ``num_workers=0``."""
    return not functions.local_sessions and link.attach() is not None


class RunClient:
    """Every rank must make the same calls in the same order, except for ``log``."""

    def __init__(self, world_size: int, advice: str, work_dir: str) -> None:
        """``world_size`` is the framework's. Downloads and uploads are staged in ``work_dir``."""
        session = functions.worker_session()
        assert session is not None
        self._session: TrainSession = session
        self.should_stop, self.is_stopping = session.should_stop, session.is_stopping
        context = session.context
        self.rank, self.world_size = context.get_world_rank(), context.get_world_size()
        if world_size != self.world_size:
            raise UsageError(
                f"the job has {self.world_size} workers, and the Trainer counts {world_size}, so"
                f" they would not train together. {advice}"
            )
        if _claimed:
            raise UsageError(
                "this script has trained once already, and a second training would resume from the"
                " first one's checkpoints. Give each training a run of its own."
            )
        self._storage = context.get_storage()
        self._location = self._storage.experiment_fs_path
        self._is_local_leader = context.get_local_rank() == 0
        tag = xxhash.xxh3_64_hexdigest(self._location.encode())[:8]
        work_dir = os.path.abspath("." if is_url(work_dir) else work_dir)
        self._scratch = f"{work_dir}/.outlast-{tag}-{context.get_node_rank()}"
        self._remove(self._scratch)  # Left by an earlier launch.

    @property
    def training(self) -> int:
        """Which of the script's trainings this is, from 0."""
        return 0

    def run_step(self, step: int) -> int:
        """The run's number for a step of this training. It rises through all the trainings."""
        return step

    def mark_trained(self) -> None:
        """Marks this process as having trained, so that a second training is refused."""
        global _claimed
        _claimed = True

    def explain_early_stop(self, step: int) -> None:
        """Tells the user that nothing is trained, because the script ended the run early."""
        if self.rank == 0:
            print(
                f"outlast: not training: the script ended this run early, at step {step}. To train"
                " on, give the callback resume_after_early_stop=True.",
                file=sys.stderr,
                flush=True,
            )

    @property
    def checkpoint_every(self) -> Cadence | None:
        """The flag, if it was given. Known after ``latest``."""
        return self._session.checkpoint_every

    def warn(self, text: str) -> None:
        self._session.send(Warn(text))

    def gather(self, value: T) -> list[T]:
        """All-gathers a value that JSON can hold."""
        if not dist.is_initialized():
            return [value]
        return [json.loads(data) for data in Exchange().gather(json.dumps(value).encode())]

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        return self.gather(value)[0]

    def latest(self) -> CatalogEntry | None:
        """The newest checkpoint that verifies."""
        return next(iter(self._session.ask("latest") or []), None)

    def find(self, step: int) -> CatalogEntry | None:
        entries = self._session.ask("committed") or []
        return next((entry for entry in entries[::-1] if entry.step == step), None)

    def locate(self, entry: CatalogEntry) -> str:
        return f"{self._location}/{entry.folder}"

    def destination(self, step: int) -> str:
        return self._storage.build_checkpoint_path_from_name(f"checkpoint-{step}")

    def fetch(self, entry: CatalogEntry, needed: str) -> str:
        """A local folder: the checkpoint itself, or its node's download until ``drop_download``.

        A download is checked on the way. So is any local checkpoint that ``latest`` has chosen.
        """
        folder = path = self.locate(entry)
        if is_url(path):
            folder = f"{self._scratch}/download/{entry.name}"
            self._read_together(lambda: self._is_local_leader and stored(path).to_directory(folder))
        if not os.path.exists(f"{folder}/{needed}"):
            raise UsageError(
                f"{path} has no {needed}, so this callback did not save it and cannot resume from"
                " it. Choose another --run-dir."
            )
        return folder

    def check(self, entry: CatalogEntry) -> None:
        """Verifies a local checkpoint, on all ranks together. ``fetch`` verifies remote ones."""
        if not is_url(self._location):
            share = open_storage(self._location), entry.folder, self.rank, self.world_size
            self._read_together(lambda: folders.check(*share, heartbeat))

    def drop_download(self) -> None:
        if is_url(self._location):
            self._barrier()
            self._remove(f"{self._scratch}/download")

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self.rank == 0:
            self._session.send(MetricsLogged(step, _numbers(metrics)))

    def save(
        self,
        step: int,
        metrics: Mapping[str, Any],
        retention: RetentionHint,
        write: Callable[[str], None],
    ) -> None:
        """Has all ranks ``write`` into one folder: in a local run, the checkpoint's final one.

        Like ``upload``, it then raises ``Stop`` if the job is stopping.
        """
        if not is_url(self._location):
            self._report(step, metrics, retention, Checkpoint(self._scratch), write)
            return
        folder = f"{self.gather(self._scratch)[0]}/saving"  # Sharded saves insist on rank 0's path.
        os.makedirs(folder, exist_ok=True)
        write(folder)
        self.upload(step, metrics, retention, folder)

    def upload(
        self,
        step: int,
        metrics: Mapping[str, Any],
        retention: RetentionHint,
        folder: str,
        require: Callable[[set[str]], None] = lambda _: None,
    ) -> None:
        """Moves a folder that the ranks have written into the run. Nodes may or may not share it.

        Within one file system nothing is copied. Otherwise the upload goes on in the background.
        ``require`` first gets the names of all the nodes' files, and may refuse them.
        """
        self._session.flush()  # So that slow uploads do not pile up on the disk.
        self._barrier()
        staging = f"{self._scratch}/upload-{step}"
        names = self._files_to_upload(folder, require)
        _move(names, folder, staging)
        self._barrier()
        self._remove(folder)
        self._barrier()
        if names and not is_url(self._location) and _can_rename(staging, self._location):

            def move(target: str) -> None:
                _move(names, staging, target)
                self._remove(staging)

            self._report(step, metrics, retention, Checkpoint(staging), move)
        else:
            self._report(step, metrics, retention, Checkpoint(staging) if names else None, None)

    def close(self) -> None:
        """Waits until all checkpoints are committed."""
        self._session.flush()
        self._session.ask("committed")
        self._barrier()
        self._remove(self._scratch)

    def _files_to_upload(self, folder: str, require: Callable[[set[str]], None]) -> list[str]:
        """The files that this rank uploads. If several nodes have a file, the newest is used."""
        names = folders.listing(open_storage(folder), "") if self._is_local_leader else {}
        seen = self.gather({name: os.path.getmtime(f"{folder}/{name}") for name in names})
        require({name for times in seen for name in times})

        def owner(name: str) -> int:
            newest = max(times[name] for times in seen if name in times)
            ranks = [rank for rank, times in enumerate(seen) if times.get(name) == newest]
            return ranks[xxhash.xxh3_64_intdigest(name.encode()) % len(ranks)]

        return [name for name in names if owner(name) == self.rank]

    def _report(
        self,
        step: int,
        metrics: Mapping[str, Any],
        retention: RetentionHint,
        checkpoint: Checkpoint | None,
        write: Callable[[str], None] | None,
    ) -> None:
        def in_place(_: Checkpoint, name: str) -> Checkpoint:
            assert write is not None
            folder = self._storage.build_checkpoint_path_from_name(name)
            os.makedirs(folder, exist_ok=True)
            write(folder)
            return Checkpoint(folder)

        request = ReportRequest(
            given_metrics={},
            metrics=_numbers(metrics),
            checkpoint=checkpoint,
            name=f"checkpoint-{step}",
            mode=CheckpointUploadMode.SYNC if write else CheckpointUploadMode.ASYNC,
            delete=not write,
            upload_fn=in_place if write else None,
            task=ValidationTask() if self._session.validates else None,
            step=step,
            retention=retention,
        )
        self._session.report(request)

    def _barrier(self) -> None:
        self.gather(None)  # Unlike dist.barrier, this needs no device to be named.

    def _read_together(self, read: Callable[[], object]) -> None:
        """Each rank reads its share. If one raises ``CheckpointError``, all of them do."""
        own = None
        try:
            read()
        except CheckpointError as error:
            own = isinstance(error, Unreadable), str(error)
        for unreadable, problem in filter(None, self.gather(own)):
            raise (Unreadable if unreadable else CheckpointError)(problem)

    def _remove(self, folder: str) -> None:
        if self._is_local_leader:
            shutil.rmtree(folder, ignore_errors=True)


def _move(names: list[str], source: str, target: str) -> None:
    for name in names:
        os.makedirs(os.path.dirname(f"{target}/{name}"), exist_ok=True)
        shutil.move(f"{source}/{name}", f"{target}/{name}")


def _can_rename(folder: str, run_dir: str) -> bool:
    return os.stat(folder).st_dev == os.stat(run_dir).st_dev


def _numbers(metrics: Mapping[str, Any]) -> Metrics:
    """Keeps only the numbers. A framework's log may hold anything, and must not fail the run."""
    numbers = {}
    for name, value in metrics.items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, Real):
            numbers[name] = value
    return freeze(numbers, "metrics", functions.plain_value)
