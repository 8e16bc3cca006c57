"""Wraps methods of Lightning's objects, and tells which hooks hold the script's own code."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from outlast.errors import UsageError

# The hooks of these classes change no tensor of the training and draw no random number.
_PASSIVE = frozenset(
    {"Callback", "ModelHooks", "CheckpointHooks", "LightningModule", "LightningCallback"}
    | {"ProgressBar", "TQDMProgressBar", "RichProgressBar", "ModelSummary", "RichModelSummary"}
    | {"LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor"}
    | {"ModelCheckpoint", "EarlyStopping", "Timer"}
)
_PACKAGES = ("lightning.", "pytorch_lightning.", "outlast.")
_ABSENT = object()


class Patches:
    """Changes to single objects, which ``undo`` takes back."""

    def __init__(self) -> None:
        self._before: list[tuple[object, str, object]] = []
        self._actions: list[Callable[[], None]] = []

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a method. The wrapper gets the original, then the arguments."""
        if (method := getattr(owner, name, None)) is None:
            raise UsageError(
                f"this release of Lightning has no {type(owner).__name__}.{name}, which"
                " LightningCallback needs. It is tested with Lightning 2.5 and 2.6."
            )
        self.set(owner, name, functools.partial(wrapper, method))

    def set(self, owner: object, name: str, value: object) -> None:
        self._before.append((owner, name, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value

    def on_undo(self, action: Callable[[], None]) -> None:
        self._actions.append(action)

    def undo(self) -> None:
        while self._actions:
            self._actions.pop()()
        while self._before:
            owner, name, value = self._before.pop()
            if value is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


def is_active(owner: object, *hooks: str) -> bool:
    """Whether one of these hooks of a callback or a module may do anything at all."""
    for name in hooks:
        hook = getattr(owner, name, None)
        while isinstance(hook, functools.partial) and hook.args and callable(hook.args[0]):
            hook = hook.args[0]  # ``Patches`` has wrapped it.
        kind = getattr(hook, "__qualname__", "").partition(".")[0]
        if hook is not None and not (is_stock(hook) and kind in _PASSIVE):
            return True
    return False


def is_stock(value: object) -> bool:
    """Whether a class or a function is Lightning's or Outlast's, and not the script's."""
    return str(getattr(value, "__module__", "")).startswith(_PACKAGES)


def any_active(trainer: Any, *hooks: str) -> bool:
    return any(is_active(each, *hooks) for each in (trainer.lightning_module, *trainer.callbacks))


def takes_iterator(trainer: Any) -> bool:
    """Whether ``training_step`` fetches its batches itself."""
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters


def is_a(value: object, *classes: str) -> bool:
    """Goes by the names, because each of Lightning's two packages has classes of its own."""
    return any(kind.__name__ in classes for kind in type(value).__mro__)


def module_of(trainer: Any, name: str = "") -> Any:
    """A module of the package that this Trainer comes from."""
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    return sys.modules[f"{package}.{name}" if name else package]
