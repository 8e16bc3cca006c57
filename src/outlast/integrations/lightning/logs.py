"""Makes each logger go on with the log that it began in the run's first launch.

Lightning opens its loggers before it calls any callback, and a ``CSVLogger`` then deletes its old
rows. So ``install`` patches those two places for the whole process. Only rank 0 acts.
"""

import collections
import csv
import functools
import json
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from outlast.integrations.lightning.hooks import Patches, is_a
from outlast.protocol.messages import Warn
from outlast.storage.factory import open_storage
from outlast.worker import link

_FILE = "loggers.json"
_KINDS = ("WandbLogger", "MLFlowLogger", "TensorBoardLogger", "CSVLogger")  # W&B must be first.
_REMEMBERED_SAVES = 64
_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_counts: collections.Counter[str] = collections.Counter()
_trained_with: weakref.WeakSet[Any] = weakref.WeakSet()


class _Ledger:
    """What the run remembers of its loggers. Unlike a checkpoint, it exists from the start."""

    def __init__(self) -> None:
        agent = link.attach()
        assert agent is not None
        self._storage = open_storage(agent.run_dir)
        try:
            self.entries: dict[str, Any] = json.loads(self._storage.read(_FILE))
        except (FileNotFoundError, ValueError):
            self.entries = {}

    def set(self, name: str, value: Any) -> None:
        if self.entries.get(name) != value:
            self.entries[name] = value
            self._storage.replace(_FILE, json.dumps(self.entries, indent=1).encode())


@functools.cache
def install(package: str, callback_class: type) -> None:
    call: Any = sys.modules[f"{package}.trainer.call"]
    writer_class = sys.modules[f"{package}.loggers.csv_logs"].ExperimentWriter
    call_setup, delete_rows = call._call_setup_hook, writer_class._check_log_dir_exists

    def reopen_first(trainer: Any) -> None:
        if any(isinstance(each, callback_class) for each in trainer.callbacks):
            reopen(trainer)
        call_setup(trainer)

    def keep_own_rows(writer: Any) -> None:
        if _rows_entry(writer) not in _Ledger().entries:
            delete_rows(writer)
        elif rows := _read_rows(writer):
            writer.metrics_keys = rows[0]

    call._call_setup_hook, writer_class._check_log_dir_exists = reopen_first, keep_own_rows


def reopen(trainer: Any) -> None:
    """A logger is known by its class, its folder, and how many like it the script has used."""
    if not trainer.is_global_zero or trainer.fast_dev_run:
        return
    for kind in _KINDS:
        for logger in [each for each in trainer.loggers if is_a(each, kind)]:
            if logger in _names:
                continue
            on_disk = kind in ("TensorBoardLogger", "CSVLogger")
            like = f"{kind} in {logger.root_dir}" if on_disk else kind
            _counts[like] += 1
            _names[logger] = name = f"{like} {_counts[like]}"
            ledger = _Ledger()
            if (version := ledger.entries.get(name)) is not None:
                (_reopen_folder if on_disk else _reopen_tracked_run)(logger, version)
            experiment = logger.experiment
            ledger.set(name, logger.version)
            if kind == "CSVLogger":
                ledger.set(_rows_entry(experiment), ledger.entries.get(_rows_entry(experiment), {}))


def _reopen_folder(logger: Any, version: int | str) -> None:
    """A number may be the next free one, or a Slurm job's. A name is the script's own choice."""
    if logger._version != version and not isinstance(logger._version, str):
        if logger._experiment is not None:
            logger.finalize("success")
        logger._version, logger._experiment = version, None


def _reopen_tracked_run(logger: Any, run_id: str) -> None:
    if is_a(logger, "MLFlowLogger"):
        if logger._run_id is None or logger._initialized:
            logger._run_id, logger._initialized = run_id, False
    elif (running := getattr(sys.modules.get("wandb"), "run", None)) is None:
        logger._id = logger._wandb_init["id"] = logger._wandb_init.get("id") or run_id
    elif running.id != run_id and (agent := link.attach()) is not None:
        agent.send(
            Warn(
                f"the script began a new W&B run before fit(), so the log does not go on in"
                f' {run_id}. Give it a fixed id, and resume="allow".'
            )
        )


class Logs:
    """Takes back what was logged and saved after the state that a ``fit`` resumes from."""

    def __init__(self, trainer: Any, patches: Patches, training: int) -> None:
        reopen(trainer)  # ``install`` has not run if the callback was made in another process.
        self._trainer, self._patches, self._training = trainer, patches, str(training)
        own = trainer.loggers if trainer.is_global_zero else []
        self._writers = [each.experiment for each in own if is_a(each, "CSVLogger")]
        boards = [each for each in own if is_a(each, "TensorBoardLogger")]
        self._boards = [each for each in boards if each not in _trained_with]
        _trained_with.update(boards)
        self._rows = [0] * len(self._writers)
        self._saved_before: list[list[Any]] | None = None

    def state_dict(self) -> list[int]:
        return list(self._rows)

    def begin(self, rows: list[int] | None) -> None:
        """``rows`` is what was saved, or None if the training starts from its beginning."""
        for number, writer in enumerate(self._writers):
            writer.save()
            ledger, entry = _Ledger(), _rows_entry(writer)
            starts = ledger.entries.get(entry, {})  # By training: how many rows it found.
            wanted = (
                starts.get(self._training) if rows is None else dict(enumerate(rows)).get(number)
            )
            self._rows[number] = _keep_rows(writer, wanted)
            ledger.set(entry, {self._training: self._rows[number]} | starts)
            self._patches.wrap(writer, "log_metrics", functools.partial(self._count_row, number))
        loop = self._trainer.fit_loop.epoch_loop
        axes = loop.global_step, loop._batches_that_stepped
        last = max(*axes, *loop.val_loop._seen_batches_per_dataloader.values())
        for board in self._boards:
            if sum(".tfevents." in name for name in board._fs.ls(board.log_dir, detail=False)) > 1:
                board.experiment.close()
                board.experiment.purge_step = last + 1  # It takes effect as the file is opened.
                board.experiment._get_file_writer()
        for callback in self._trainer.callbacks:
            if is_a(callback, "ModelCheckpoint"):
                self._patches.wrap(callback, "file_exists", self._is_taken)
                self._patches.wrap(callback, "_save_checkpoint", self._note_save)

    def _count_row(self, number: int, log: Callable[..., None], *args: Any, **options: Any) -> None:
        log(*args, **options)
        self._rows[number] += 1

    def _is_taken(self, exists: Callable[..., bool], path: str, trainer: Any) -> bool:
        """A step that is done again writes over its own file, and does not add a ``-v1``."""
        if not exists(path, trainer):
            return False
        is_own = trainer.is_global_zero and self._save_entry(path) in self._earlier_saves()
        return not trainer.strategy.broadcast(is_own)

    def _note_save(self, save: Callable[..., None], trainer: Any, path: str) -> None:
        if trainer.is_global_zero:
            entry, earlier = self._save_entry(path), self._earlier_saves()
            earlier[:] = [each for each in earlier if each != entry]
            ledger = _Ledger()
            saves = [*ledger.entries.get("ModelCheckpoint", []), entry]
            ledger.set("ModelCheckpoint", saves[-_REMEMBERED_SAVES:])
        save(trainer, path)

    def _earlier_saves(self) -> list[list[Any]]:
        if self._saved_before is None:
            self._saved_before = _Ledger().entries.get("ModelCheckpoint", [])
        return self._saved_before

    def _save_entry(self, path: str) -> list[Any]:
        return [self._training, self._trainer.global_step, str(path)]


def _rows_entry(writer: Any) -> str:
    path = writer.metrics_file_path
    return f"rows of {path if '://' in path else os.path.abspath(path)}"


def _read_rows(writer: Any) -> list[list[str]]:
    if not writer._fs.isfile(writer.metrics_file_path):
        return []
    with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
        return list(csv.reader(file))


def _keep_rows(writer: Any, count: int | None) -> int:
    """Cuts the file after that many rows below its header, and returns how many are left."""
    rows, path = _read_rows(writer), writer.metrics_file_path
    if count is not None and len(rows) > count + 1:
        del rows[count + 1 :]
        with writer._fs.open(f"{path}.new", "w", newline="") as file:
            csv.writer(file).writerows(rows)
        writer._fs.mv(f"{path}.new", path)
    return max(len(rows) - 1, 0)
