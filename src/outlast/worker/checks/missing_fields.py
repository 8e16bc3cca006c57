"""Refuses an optimizer, scheduler or similar object that training uses and no field holds.

After a failure it would start anew on a replacement, and be a step ahead on a survivor.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel

from outlast.errors import StateError
from outlast.worker.fields import kinds, nested, optimizers
from outlast.worker.pytorch import torch_private
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.state_fields import StateFields

_WATCHED = (LRScheduler, torch.amp.GradScaler, AveragedModel)
_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)


class MissingFieldCheck:
    """An object that is used in only one step, or one evaluation, is allowed."""

    def __init__(self) -> None:
        self._stepping: list[weakref.ref[Any]] = []
        self._stepped: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._watched: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._held: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextlib.contextmanager
    def watching(self, on_step: Callable[[Any], None]) -> Iterator[None]:
        def note(optimizer: Any, *_: object) -> None:
            on_step(optimizer)
            if optimizer not in self._held:
                self._stepping.append(weakref.ref(optimizer))

        with register_optimizer_step_pre_hook(note):
            yield

    def check(self, state_fields: StateFields, flat: FlatState) -> None:
        """Runs at each commit, and raises ``StateError``."""
        stepping, self._stepping = self._stepping, []
        for optimizer in {each for reference in stepping if (each := reference()) is not None}:
            if any(optimizer is each for each in _optimizers(state_fields)):
                self._held.add(optimizer)
            elif self._stepped.setdefault(optimizer, flat.step) != flat.step:
                _check_optimizer(optimizer, flat)
        for candidate, before in list(self._watched.items()) if self._watched else ():
            now = _progress(candidate)
            moved = now != before if isinstance(now, int) else now is not before
            if moved and not _is_held(candidate, state_fields):
                raise _refusal(candidate)
        if flat.step.bit_count() == 1 and flat.step.bit_length() % 2:  # Steps 1, 4, 16 and so on.
            self._search(state_fields, flat)

    def _search(self, state_fields: StateFields, flat: FlatState) -> None:
        """Asks the garbage collector for schedulers and the like, which have no hook."""
        loose = {id(t) for name, t in (flat.tensors | flat.live).items() if ":parameters." in name}
        classes = _with_subclasses([*_WATCHED, *(_NORMS if loose else ())])
        # Not gc.get_objects(): its list would refer to tuples that other threads are still
        # building, and CPython fails to resize a tuple that has a second reference.
        for candidate in [each for each in gc.get_referrers(*classes) if type(each) in classes]:
            if isinstance(candidate, _NORMS):
                if candidate.track_running_stats and id(candidate.weight) in loose:
                    raise _refusal(candidate)
            elif _progress(candidate) is not None and not _is_held(candidate, state_fields):
                self._watched[candidate] = _progress(candidate)


def _with_subclasses(classes: list[type]) -> set[type]:
    return set(classes).union(*(_with_subclasses(kind.__subclasses__()) for kind in classes))


def _optimizers(state_fields: StateFields) -> Iterator[Any]:
    for name, declared in state_fields.declared.items():
        yield from declared.optimizers(state_fields.values[name])


def _check_optimizer(optimizer: Any, flat: FlatState) -> None:
    entries = optimizer.state.values()
    moments = [item for entry in entries for item in entry.values() if torch.is_tensor(item)]
    if not all(flat.name_of(t, False) for t in [*moments, *optimizers.parameters(optimizer)]):
        raise _refusal(optimizer)


def _progress(candidate: Any) -> object:
    """A value that changes whenever the object is used, or None for other kinds of object."""
    if isinstance(candidate, LRScheduler):
        return getattr(candidate, "last_epoch", None)
    if isinstance(candidate, AveragedModel):
        return (
            torch_private.version(candidate.n_averaged)
            if hasattr(candidate, "n_averaged")
            else None
        )
    return (
        torch_private.scaler_updates(candidate)
        if isinstance(candidate, torch.amp.GradScaler)
        else None
    )


def _is_held(candidate: Any, state_fields: StateFields) -> bool:
    for value in state_fields.values.values():
        kind = kinds.kind_of(value)
        if value is candidate or (
            kind == "module" and any(part is candidate for part in value.modules())
        ):
            return True
        if kind == "object" and any(part is candidate for _, part in nested.inside(value)):
            return True
    return False


def _refusal(candidate: Any) -> StateError:
    return StateError(
        f"training uses a {type(candidate).__name__} that no field of the State holds, so a failure"
        " would lose its state. Make it a field"
    )
