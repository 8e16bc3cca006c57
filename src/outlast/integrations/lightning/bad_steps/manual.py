"""Puts a ``training_step`` that updates or fetches by itself under a ``LoopGuard``.

Each step of an optimizer is one of the run's steps, as it is one of Lightning's.
"""

import functools
from typing import Any

import torch

from outlast.integrations.guarding import Loop, LoopGuard
from outlast.integrations.lightning.bad_steps.base import BadSteps, Method, Parts
from outlast.integrations.recovery import Recovery
from outlast.integrations.run import RunClient
from outlast.worker.guard.options import Guard


class ManualSteps(BadSteps, Loop):
    guard: LoopGuard

    def __init__(self, parts: Parts, run: RunClient, recovery: Recovery, guard: Guard) -> None:
        super().__init__(parts)
        trainer, patches = self._trainer, parts.patches
        self.optimizers, self.scaler = trainer.optimizers, self._scaler
        self.engines = [] if self._engine is None else [self._engine]
        is_automatic = trainer.lightning_module.automatic_optimization
        self.fixed_by = "dataloader_iter" if is_automatic else "manual optimization"
        self.micro_batch_size = 0
        self.guard = LoopGuard(run, recovery, guard, self, [parts.ddp])
        loop = trainer.fit_loop.epoch_loop
        optimization = loop.automatic_optimization if is_automatic else loop.manual_optimization
        patches.wrap(optimization, "run", self._optimize)
        patches.wrap(trainer.strategy, "backward", self._backward)
        if (engine := self._engine) is not None:
            patches.wrap(engine, "step", functools.partial(self.guard.step_engine, engine))
        else:
            patches.wrap(trainer.precision_plugin, "optimizer_step", self._step_optimizer)
            patches.wrap(trainer.precision_plugin, "_after_closure", self._after_closure)

    def next_step(self) -> int:
        return int(self._trainer.global_step) + 1

    def rewind(self) -> None:
        self._take_back_logs()

    def _admit(self, batch: Any) -> Any:
        return self.guard.take_batch(batch)

    def _end_batch(self) -> bool:
        return self.guard.end_step()

    def _optimize(self, optimize: Method, *arguments: Any) -> Any:
        self.guard.begin_batch()
        with self.guard.watching_memory():
            outputs = optimize(*arguments)
        if self.guard.end_batch():
            self._hide_batch()
        return outputs

    def _backward(self, backward: Method, loss: torch.Tensor, *rest: Any, **options: Any) -> Any:
        result = backward(self.guard.before_backward(loss), *rest, **options)
        self.guard.after_backward()
        return result

    def _step_optimizer(self, step: Method, optimizer: Any, **options: Any) -> Any:
        try:
            return step(optimizer, **options)
        finally:
            self.guard.after_update()

    def _after_closure(self, finish: Method, model: Any, optimizer: Any) -> None:
        finish(model, optimizer)
        self.guard.before_update(optimizer)
