"""Takes back what a bad step has added to the logs, the metrics and the script's attributes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from outlast.integrations.lightning import hooks
from outlast.integrations.lightning.metrics import LOGGED

_MODULE_FIELDS = frozenset(vars(torch.nn.Module())) | {"_current_fx_name"}
_METRIC_FIELDS = ("_update_count", "_computed", "_forward_cache", "_is_synced", "_cache")
_SMALL = 64  # In elements. A larger tensor or dict is taken to hold data, and not a running sum.


class Marks:
    """It waits for no GPU."""

    def __init__(self, trainer: Any) -> None:
        self._connector = trainer._logger_connector
        self._results = trainer.fit_loop.epoch_loop._results
        model = trainer.lightning_module
        self._metrics = [each for each in model.modules() if hooks.is_a(each, "Metric")]
        self._owners = [model, *(c for c in trainer.callbacks if not hooks.is_stock(type(c)))]
        self._logged: dict[str, dict[str, Any]] = {}
        self._undo: list[Callable[[], object]] = []

    def mark(self) -> None:
        # ``self.log`` replaces its tensors, and never writes into them.
        self._logged = {
            key: {name: vars(item)[name] for name in (*LOGGED, "has_reset") if name in vars(item)}
            for key, item in self._results.items()
        }
        self._undo = []
        for metric in self._metrics:
            if not metric._update_count:  # Such as those of the validation.
                self._undo.append(metric.reset)
                continue
            self._note(vars(metric), [*metric._defaults, *_METRIC_FIELDS])
            for name in metric._defaults:  # ``update`` adds to them in place, whatever their size.
                if _is_plain(state := getattr(metric, name)) and state.numel() > _SMALL:
                    self._note_tensor(state)
        for owner in self._owners:
            self._note(vars(owner), vars(owner).keys() - _MODULE_FIELDS)

    def rewind(self, *, keeps_names: bool = False) -> None:
        """It may be called several times for one mark. Names that are new go, or start afresh."""
        for undo in self._undo:
            undo()
        for key, item in list(self._results.items()):
            if key in self._logged:
                vars(item).update(self._logged[key])
                continue
            if keeps_names:
                item.reset()
                item.has_reset = False
                continue
            del self._results[key]
            for name in {item.meta.name, item.meta.forked_name(on_step=True)}:
                self._connector._callback_metrics.pop(name, None)
                self._connector._progress_bar_metrics.pop(name, None)
                self._connector._logged_metrics.pop(name, None)

    def _note(self, fields: dict[Any, Any], names: Iterable[Any], *, is_top: bool = True) -> None:
        values = {k: fields[k] for k in names if k in fields and not callable(fields[k])}
        self._undo.append(functools.partial(fields.update, values))
        for value in values.values():
            if type(value) is list:
                self._undo.append(functools.partial(value.__delitem__, slice(len(value), None)))
            elif _is_plain(value) and value.numel() <= _SMALL:
                self._note_tensor(value)
            elif is_top and isinstance(value, dict) and len(value) <= _SMALL:
                self._undo.append(functools.partial(_keep_only, value, set(value)))
                self._note(value, value.keys(), is_top=False)

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        self._undo.append(functools.partial(_put_back, tensor, tensor.clone()))


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided
    return is_dense and not (value.requires_grad or value.is_inference() or value.is_meta)


def _keep_only(mapping: dict[Any, Any], keys: set[Any]) -> None:
    for key in mapping.keys() - keys:
        del mapping[key]


def _put_back(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if tensor.shape == value.shape and not tensor.equal(value):
        tensor.detach().copy_(value)
