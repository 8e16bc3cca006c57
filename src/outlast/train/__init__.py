"""Report checkpoints, have them uploaded and validated in the background, and keep the best.

The names and meanings are those of Ray Train v2. The names in ``__all__`` and the module
``outlast.train.torch`` are public; the other submodules are internal. Nothing here imports torch.
"""

from outlast.train.checkpoint import Checkpoint, ReportedCheckpoint, ReportedCheckpointStatus
from outlast.train.configs import (
    CheckpointConfig,
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    TorchConfig,
    ValidationConfig,
    ValidationTaskConfig,
)
from outlast.train.context import LocalTrainContext, TrainContext
from outlast.train.functions import (
    get_all_reported_checkpoints,
    get_checkpoint,
    get_context,
    report,
    should_stop,
)
from outlast.train.result import Result, TrainingFailedError, WorkerGroupError
from outlast.train.trainer import DataParallelTrainer, TorchTrainer

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointConsistencyMode",
    "CheckpointUploadMode",
    "DataParallelTrainer",
    "FailureConfig",
    "LocalTrainContext",
    "ReportedCheckpoint",
    "ReportedCheckpointStatus",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "TorchConfig",
    "TorchTrainer",
    "TrainContext",
    "TrainingFailedError",
    "ValidationConfig",
    "ValidationTaskConfig",
    "WorkerGroupError",
    "get_all_reported_checkpoints",
    "get_checkpoint",
    "get_context",
    "report",
    "should_stop",
]


def __dir__() -> list[str]:
    return list(__all__)
