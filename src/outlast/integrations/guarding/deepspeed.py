"""The gradients that DeepSpeed's engine holds between a backward pass and its update."""

import itertools
from typing import Any

import torch

from outlast.integrations.patching import replaced


def gradients(engine: Any) -> list[torch.Tensor]:
    """This rank's share. Of those that have gone to the host, only their norms."""
    fields = vars(engine.optimizer)
    if fields.get("cpu_offload") or fields.get("offload_optimizer"):
        return [torch.as_tensor(each) for each in fields["norm_for_param_grads"].values()]
    if "averaged_gradients" in fields:
        return [*itertools.chain(*filter(None, fields["averaged_gradients"].values()))]
    plain = [each.grad for each in engine.parameters() if each.grad is not None]
    return fields.get("fp32_groups_gradients_flat") or plain


def loss_scale(engine: Any) -> float:
    return float(getattr(engine.optimizer, "cur_scale", 1.0))


def can_discard(engine: Any) -> bool:
    return hasattr(engine.optimizer, "averaged_gradients")


def discard(engine: Any) -> None:
    """Does what ZeRO does after an overflow, but leaves its loss scale and its counters alone."""
    zero = engine.optimizer
    if engine.zero_optimization_partition_weights():
        zero._pre_step()
        zero._partition_all_parameters()
        zero._overflow_clean_up(zero.loss_scale)
        return
    with (
        replaced(zero, "check_grad_overflow", True),
        replaced(zero, "has_overflow", lambda *_, **__: True),
        replaced(zero, "_update_scale", lambda *_: None),
    ):
        zero.step()


def pass_over(engine: Any) -> None:
    """In place of the update of a step that is skipped."""
    vars(engine.optimizer)["overflow"] = False
    engine.global_steps += 1
    if engine.lr_scheduler is not None:
        engine.lr_scheduler.step()


def drop(engine: Any) -> None:
    """The gradients of a step whose passes are all done, with or without ZeRO."""
    if can_discard(engine):
        discard(engine)
    else:
        engine.optimizer.zero_grad()
        engine.zero_grad()


def pass_over_batch(engine: Any) -> None:
    """In place of ``step``, which counts every batch of a step that is skipped."""
    if engine.is_gradient_accumulation_boundary():
        pass_over(engine)
    engine.micro_steps += 1
