"""The callback itself, which hands each call of ``fit`` to a ``Fit``."""

import importlib
import importlib.util
import sys
from typing import Any

from outlast.errors import UsageError
from outlast.integrations import run, settings
from outlast.integrations.lightning import logs
from outlast.integrations.lightning.fit import Fit
from outlast.platforms import flags
from outlast.system.requirements import require_supported
from outlast.worker.guard.options import Guard, checked
from outlast.worker.heartbeat import heartbeat

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _imported() -> list[str]:
    return [name for name in _PACKAGES if name in sys.modules]


def _package() -> str:
    """The one that the script has imported, if it has yet."""
    installed = [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    return [*_imported(), *installed][0]


_Callback: Any = importlib.import_module(_package()).Callback


class LightningCallback(_Callback):  # type: ignore[misc]
    """Makes ``trainer.fit()`` resume the run at the exact batch, and save its checkpoints there.

    It saves every ``checkpoint_every`` (a number of steps, or a time such as ``"10m"``), after each
    validation, at a stop and at the end. The flag ``--checkpoint-every`` overrides the first. Under
    DDP, a worker that fails costs at most one step, whatever was saved.

    A training that the script has ended early stays ended, unless ``resume_after_early_stop``.
    ``guard`` says what a bad step gets. Outside an Outlast run it does nothing.
    """

    def __init__(
        self,
        *,
        checkpoint_every: int | str = "5m",
        guard: Guard | None = None,
        resume_after_early_stop: bool = False,
    ) -> None:
        try:
            self._cadence = flags.cadence(str(checkpoint_every))
        except ValueError as error:
            raise UsageError(f"checkpoint_every is {error}, not {checkpoint_every!r}") from None
        self._guard, self._resume_after_early_stop = checked(guard), resume_after_early_stop
        self._fit: Fit | None = None
        # The script may have imported the other package since. In 2.5, each takes only its own.
        LightningCallback.__bases__ = tuple(sys.modules[name].Callback for name in _imported())
        if run.is_attached():
            for name in _imported():
                logs.install(name, LightningCallback)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The Tuner calls ``fit`` too, and leaves it before the training.
        is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        if stage == "fit" and run.is_attached() and not (trainer.fast_dev_run or is_tuning):
            unified = settings.is_from_package(trainer, "lightning")
            package = "lightning" if unified else "pytorch_lightning"
            require_supported("LightningCallback", "torch", package)
            self._fit = Fit(
                trainer,
                self,
                self._cadence,
                self._guard,
                resume_after_early_stop=self._resume_after_early_stop,
            )

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        heartbeat()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_exception(self, *_: Any, **__: Any) -> None:
        if self._fit is not None:
            self._fit.detach()
            self._fit = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit is not None:
            self._fit.end()
            self._fit = None
