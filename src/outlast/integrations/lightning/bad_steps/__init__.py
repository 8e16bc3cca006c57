"""Puts a ``fit`` under its ``Guard``."""

from outlast.integrations.lightning import hooks
from outlast.integrations.lightning.bad_steps.automatic import AutomaticSteps
from outlast.integrations.lightning.bad_steps.base import BadSteps, Parts
from outlast.integrations.lightning.bad_steps.manual import ManualSteps
from outlast.integrations.recovery import Recovery
from outlast.integrations.run import RunClient
from outlast.worker.guard.options import Guard

__all__ = ["BadSteps", "Parts", "guard_steps"]


def guard_steps(parts: Parts, run: RunClient, recovery: Recovery, guard: Guard) -> BadSteps:
    """Call it before ``Commits.install``, so that a step is judged before its state is shared."""
    trainer = parts.trainer
    if trainer.lightning_module.automatic_optimization and not hooks.takes_iterator(trainer):
        return AutomaticSteps(parts, run, recovery, guard)
    return ManualSteps(parts, run, recovery, guard)
