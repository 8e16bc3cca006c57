"""What a training function calls."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, TypeVar

from outlast.errors import NotInRun, UsageError
from outlast.protocol.entries import ValidationTask
from outlast.protocol.metrics import freeze
from outlast.train import configs
from outlast.train.checkpoint import Checkpoint, ReportedCheckpoint
from outlast.train.configs import (
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    ValidationTaskConfig,
)
from outlast.train.context import TrainContext
from outlast.train.session import LocalSession, ReportRequest, TrainSession
from outlast.worker import link

E = TypeVar("E", bound=Enum)

local_sessions: list[LocalSession] = []  # Of the trainers with num_workers=0; innermost last.
_session: TrainSession | None = None
_session_lock = threading.Lock()


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    checkpoint_upload_fn: Callable[[Checkpoint, str], Checkpoint] | None = None,
    validation: bool | ValidationTaskConfig = False,
) -> None:
    """Reports metrics, and perhaps this rank's files of a checkpoint. Every rank must call it.

    It waits for all ranks to call it, and with ``SYNC`` for this rank's upload. The checkpoint is
    committed once every rank has delivered its files, with rank 0's metrics. When the job is to
    stop, the next report with a checkpoint raises ``outlast.Stop`` after its upload.
    """
    configs.require_type("checkpoint", checkpoint, Checkpoint)
    if checkpoint_dir_name is not None:
        configs.require_folder_name("checkpoint_dir_name", checkpoint_dir_name)
    if checkpoint_upload_fn is not None and not callable(checkpoint_upload_fn):
        raise UsageError(f"checkpoint_upload_fn must be a function, not {checkpoint_upload_fn!r}")
    if validation and checkpoint is None:
        raise UsageError("Validation requires a checkpoint to be provided.")
    mode = _as_enum("checkpoint_upload_mode", checkpoint_upload_mode, CheckpointUploadMode)
    delete = delete_local_checkpoint_after_upload
    delete = mode is CheckpointUploadMode.ASYNC if delete is None else delete
    request = ReportRequest(
        metrics=freeze(metrics, "metrics", plain_value),
        given_metrics=dict(metrics),
        checkpoint=checkpoint and Checkpoint(_absolute(checkpoint.path)),
        name=checkpoint_dir_name,
        mode=mode,
        delete=delete and mode is not CheckpointUploadMode.NO_UPLOAD,
        upload_fn=checkpoint_upload_fn,
        task=_validation_task(validation),
    )
    _current().report(request)


def get_checkpoint() -> Checkpoint | None:
    """The newest checkpoint that this worker knows of; at the start, the newest that verifies."""
    return _current().get_checkpoint()


def get_all_reported_checkpoints(
    consistency_mode: CheckpointConsistencyMode = CheckpointConsistencyMode.VALIDATED,
    timeout_s: float | None = None,
) -> list[ReportedCheckpoint]:
    """The checkpoints that are kept, oldest first.

    It waits for the commits of the reports so far, and with ``VALIDATED`` for their validations. At
    the timeout it returns what stands.
    """
    if timeout_s != 0:
        configs.require_time("timeout_s", timeout_s)
    mode = _as_enum("consistency_mode", consistency_mode, CheckpointConsistencyMode)
    return _current().get_all(mode, timeout_s)


def get_context() -> TrainContext:
    """This worker's context. It also works in a forked process, such as a data loader's."""
    return (_session if _session and not local_sessions else _current()).context


def should_stop() -> bool:
    """Whether to report a checkpoint now, because the job is to stop or change its size.

    Call it once a step on every rank: it turns true at the same call on all. It does not wait,
    but for one round trip when a stop is being agreed.
    """
    return _current().should_stop()


def worker_session() -> TrainSession | None:
    """This process's session, started on first use. None outside an Outlast worker."""
    global _session
    agent = link.attach()
    with _session_lock:
        if agent is not None and _session is None:
            _session = TrainSession(agent)
    return _session if agent is not None else None


def plain_value(name: str, value: object) -> object:
    """Converts a path among the metrics to text, and refuses any other unknown type."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value).encode(errors="backslashreplace").decode()
    torch = sys.modules.get("torch")
    hint = "Use numbers, strings, lists and dicts: what is stored is never pickled."
    if torch is not None and isinstance(value, torch.Tensor):
        hint = "Pass tensor.item() or tensor.tolist(), or put it into the checkpoint."
    raise UsageError(f"{name!r} is a {type(value).__name__}, which cannot be stored. {hint}")


def _current() -> TrainSession | LocalSession:
    session = local_sessions[-1] if local_sessions else worker_session()
    if session is None:
        raise NotInRun(
            "outlast.train's functions work in a trainer's training function, and in a script"
            " that `outlast run` starts; this process is neither"
        )
    return session


def _absolute(path: str) -> str:
    """The script may change its folder before the upload is done."""
    return path if "://" in path else os.path.join(os.getcwd(), path)


def _as_enum(name: str, value: object, kind: type[E]) -> E:
    try:
        return kind(value)
    except ValueError:
        raise UsageError(f"{name} must be a {kind.__name__}, and is {value!r}") from None


def _validation_task(validation: object) -> ValidationTask | None:
    if isinstance(validation, ValidationTaskConfig):
        return ValidationTask(
            freeze(validation.fn_kwargs, "fn_kwargs", plain_value), validation.timeout_s
        )
    if validation not in (True, False, None):
        raise UsageError(f"validation must be True or a ValidationTaskConfig, not {validation!r}")
    return ValidationTask() if validation else None
