"""Keeps a new ``PipelineStage``, or a smaller micro-batch, from changing a pipeline's training."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from outlast.worker.pytorch import meshes, torch_private


@contextlib.contextmanager
def inference_hidden(step: int) -> Iterator[None]:
    """For a training function that is entered after ``step`` steps.

    The pass in which a new stage infers its shapes updates BatchNorm's statistics from
    uninitialized memory, so they are always put back. It also makes DDP reduce the first
    micro-batch too, which rounds differently. An undisturbed run does that only in its first step,
    so it is prevented in all later ones.
    """
    if not meshes.pipelining_is_imported():
        yield
        return
    stage_class = sys.modules["torch.distributed.pipelining"].PipelineStage
    real = stage_class._prepare_forward_infra

    @functools.wraps(real)
    def prepare(stage: Any, *args: Any, **kwargs: Any) -> Any:
        module = stage.submod
        norms = [each for each in module.modules() if getattr(each, "track_running_stats", False)]
        statistics = [buffer for each in norms for buffer in each.buffers(recurse=False)]
        before = [buffer.clone() for buffer in statistics]
        is_ddp = isinstance(module, DistributedDataParallel)
        with module.no_sync() if is_ddp and step else contextlib.nullcontext():
            result = real(stage, *args, **kwargs)
        # A backward pass follows, which would refuse statistics that have been written to since.
        with torch.no_grad(), torch_private.versions_kept(statistics):
            for buffer, values in zip(statistics, before, strict=True):
                buffer.copy_(values)
        return result

    stage_class._prepare_forward_infra = prepare
    try:
        yield
    finally:
        stage_class._prepare_forward_infra = real


@contextlib.contextmanager
def scaling_postponed(postpone: Callable[[], bool]) -> Iterator[None]:
    """A schedule divides the gradients after each of its steps, with all that they held before.

    Where one of those steps has been split into several, only the last may do that.
    """
    if not meshes.pipelining_is_imported():
        yield
        return
    stage_class = sys.modules["torch.distributed.pipelining"].PipelineStage
    real = stage_class.scale_grads
    stage_class.scale_grads = lambda *args: None if postpone() else real(*args)
    try:
        yield
    finally:
        del stage_class.scale_grads  # It is inherited.
