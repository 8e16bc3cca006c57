"""Reaches the parts of the Trainer that its callbacks cannot."""

import contextlib
import functools
import logging
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from outlast.errors import UsageError
from outlast.integrations import settings
from outlast.worker.pytorch import tensors

_KNOWN_PACKAGES = ("transformers", "trl", "outlast")


def loop_variables(trainer: Trainer) -> dict[str, Any]:
    """The local variables of the loop over the batches, which must be on this thread's stack.

    Only they hold the epoch, the batch's number, the gradient's norm and the running loss.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and "tr_loss_step" not in frame.f_code.co_varnames:
        frame = frame.f_back
    if frame is None:
        raise UsageError(
            f"{type(trainer).__name__} has a training loop of its own, which HuggingFaceCallback"
            " cannot resume. Train it without the callback and without --attach."
        )
    return dict(frame.f_locals)


def running_loss(trainer: Trainer) -> torch.Tensor:
    """The sum of this rank's losses since the last log. Older releases keep it in a variable."""
    loss: torch.Tensor | None = getattr(trainer, "_tr_loss", None)
    return loop_variables(trainer)["tr_loss"] if loss is None else loss


def is_replicated(trainer: Trainer) -> bool:
    """Whether every rank holds the whole model."""
    sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.is_fsdp_xla_enabled
    return not sharded and not any(map(tensors.is_sharded, trainer.model.parameters()))


def is_trl(trainer: Trainer) -> bool:
    return settings.is_from_package(trainer, "trl")


def optimizer_name(trainer: Trainer) -> str:
    return type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__


def is_custom(function: Any) -> bool:
    """Whether a function or object comes from elsewhere than transformers, TRL and Outlast."""
    return str(getattr(function, "__module__", "")).partition(".")[0] not in _KNOWN_PACKAGES


def listeners(trainer: Trainer, *events: str) -> list[Any]:
    """The callbacks' methods that do something at these events."""
    methods = [
        (getattr(callback, event, None), getattr(TrainerCallback, event))
        for callback in trainer.callback_handler.callbacks
        for event in events
    ]
    return [own for own, base in methods if own and getattr(own, "__func__", own) is not base]


@contextlib.contextmanager
def no_warning_of_empty_epoch() -> Iterator[None]:
    def is_other(record: logging.LogRecord) -> bool:
        return "not to be a single sample" not in str(record.msg)

    logger = logging.getLogger(Trainer.__module__)
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def disable_jit_checkpoints(trainer: Trainer) -> None:
    """Turns off ``enable_jit_checkpoint``, under which ranks save and exit at different steps."""
    for callback in list(trainer.callback_handler.callbacks):
        if manager := getattr(callback, "jit_manager", None):
            trainer.remove_callback(callback)
            signal.signal(signal.SIGTERM, manager._original_sigterm_handler)


@functools.cache
def allow_loading_to_numbered_cpus() -> None:
    """On several CPU workers, transformers 4 loads the optimizer to ``cpu:0``, unknown to torch."""
    torch.serialization.register_package(
        11, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )
