"""Puts a loop on an ``Accelerator`` under a ``LoopGuard``."""

from outlast.integrations.accelerate.bad_steps.feed import Feed
from outlast.integrations.accelerate.bad_steps.steps import BadSteps

__all__ = ["BadSteps", "Feed"]
