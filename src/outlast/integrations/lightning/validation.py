"""Lets a stop interrupt a validation, and tells which metrics describe the present weights."""

from collections.abc import Callable
from typing import Any

from outlast.integrations.lightning.hooks import Patches
from outlast.integrations.run import RunClient


class Validations:
    def __init__(self, trainer: Any, run: RunClient) -> None:
        self._trainer, self._run = trainer, run
        self.step: int | None = None  # Of the last one.
        self._names: set[str] = set()
        self._before: dict[str, Any] = {}
        self._batches = 0
        self._on_stop: Callable[[dict[str, Any]], None] | None = None

    def install(self, patches: Patches) -> None:
        loop = self._trainer.fit_loop.epoch_loop.val_loop
        patches.wrap(loop, "_evaluation_step", self._after_batch)
        patches.wrap(loop, "_store_dataloader_outputs", self._after_loader)

    def state_dict(self) -> dict[str, Any]:
        return {"validated_step": self.step, "validation_names": sorted(self._names)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.step, self._names = saved.get("validated_step"), {*saved.get("validation_names", ())}

    def metrics(self) -> dict[str, Any]:
        """Leaves out an earlier step's validation metrics, which describe other weights."""
        fresh = self.step == self._trainer.global_step
        metrics = self._trainer.callback_metrics.items()
        return {name: value for name, value in metrics if fresh or name not in self._names}

    def run(
        self, validate: Callable[[], Any], on_stop: Callable[[dict[str, Any]], None] | None
    ) -> Any:
        """At a stop, all ranks call ``on_stop`` with the training's metrics."""
        self._before, self._on_stop = (
            dict(self._trainer._logger_connector._callback_metrics),
            on_stop,
        )
        try:
            outputs = validate()
        finally:
            self._on_stop = None
        now = self._trainer._logger_connector._callback_metrics
        self._names |= {name for name in now if now[name] is not self._before.get(name)}
        self.step = self._trainer.global_step
        return outputs

    def _after_batch(self, evaluate: Callable[..., None], *arguments: Any) -> None:
        evaluate(*arguments)
        self._run.watch_for_hangs(True)  # A loader's first batch may be compiling.
        if self._on_stop is not None:
            self._batches += 1
            if self._run.should_stop():
                self._meet(is_stopping=True)

    def _after_loader(self, store_outputs: Callable[[], None]) -> None:
        if self._on_stop is not None:
            self._meet(is_stopping=False)
        self._run.watch_for_hangs(False)
        store_outputs()

    def _meet(self, *, is_stopping: bool) -> None:
        """Each rank comes here once for each loader: at the agreed stop, or at the loader's end.

        The ranks agree on a stop by counting their calls of ``should_stop``. One with fewer batches
        makes up the difference here, and learns of a stop that lay beyond its last batch.
        """
        ranks = self._run.gather((self._batches, is_stopping))
        for _ in range(max(batches for batches, _ in ranks) - self._batches):
            self._run.should_stop()
        self._batches = 0
        if self._on_stop is not None and any(stopping for _, stopping in ranks):
            self._on_stop({k: v for k, v in self._before.items() if k not in self._names})
