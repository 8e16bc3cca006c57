"""Makes TensorBoard, W&B and MLflow go on with the log that the training began."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from transformers import Trainer

from outlast.integrations import patching


def identify(trainer: Trainer) -> dict[str, str]:
    """The folder or id of each log, once rank 0's callbacks have opened them."""
    logs = {}
    for callback in trainer.callback_handler.callbacks:
        if get_folder := getattr(getattr(callback, "tb_writer", None), "get_logdir", None):
            logs["tensorboard"] = str(get_folder())
        if (wandb := getattr(callback, "_wandb", None)) and wandb.run is not None:
            logs["wandb"] = wandb.run.id
        if (mlflow := getattr(callback, "_ml_flow", None)) and (active := mlflow.active_run()):
            logs["mlflow"] = active.info.run_id
    return logs


@contextlib.contextmanager
def continued(trainer: Trainer, logs: dict[str, str], step: int) -> Iterator[None]:
    """Around ``on_train_begin``. A writer or a run that the script has opened is left alone."""
    with contextlib.ExitStack() as stack:
        for callback in (
            trainer.callback_handler.callbacks if trainer.is_world_process_zero() else ()
        ):
            if "tensorboard" in logs and getattr(callback, "tb_writer", callback) is None:
                # TensorBoard then hides what a failed launch has logged beyond this step.
                callback.tb_writer = callback._SummaryWriter(
                    logs["tensorboard"], purge_step=step + 1
                )
            if "wandb" in logs and (wandb := getattr(callback, "_wandb", None)):
                init = functools.partial(wandb.init, id=logs["wandb"], resume="allow")
                stack.enter_context(patching.replaced(wandb, "init", init))
            if "mlflow" in logs and (mlflow := getattr(callback, "_ml_flow", None)):
                resume = functools.partial(_resume_mlflow, stack, mlflow, logs["mlflow"])
                stack.enter_context(patching.wrapped(mlflow, "start_run", resume))
        yield


def _resume_mlflow(
    stack: contextlib.ExitStack, mlflow: Any, run_id: str, start: Any, **options: Any
) -> Any:
    # MLflow refuses a second value for a parameter, and some arguments differ at each launch.
    stack.enter_context(patching.replaced(mlflow, "log_params", lambda *_, **__: None))
    return start(run_id=run_id, **options)
