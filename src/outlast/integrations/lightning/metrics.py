"""One rank's running values: what ``self.log`` has summed, torchmetrics, and best scores.

Lightning's checkpoint holds none of the first two, and only rank 0's scores.
"""

import builtins
import sys
from collections.abc import Callable
from typing import Any

import torch

from outlast.integrations.lightning.hooks import Patches, is_a

_MAX_BYTES_PER_STEP = 64 * 1024  # Of one torchmetric.
_MAX_PARTS_PER_STEP = 256
_SUMS = frozenset({"value", "cumulated_batch_size"})
LOGGED = (*sorted(_SUMS), "_forward_cache")
# By the name of a torchmetric's reduction. A state with any other stays its rank's own.
_MERGES: dict[str, Callable[..., torch.Tensor]] = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
    "dim_zero_cat": lambda *parts: torch.cat(parts),
}
_MONITOR_FIELDS = ("_last_global_step_saved", "_last_checkpoint_saved", "current_score")

UpdateCounts = dict[tuple[str, bool], int]  # By name, and whether it is summed over the epoch.


def monitors(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint", "EarlyStopping")]


class RunningValues:
    def __init__(self, trainer: Any, patches: Patches, warn: Callable[[str], None]) -> None:
        self._trainer, self._patches, self._warn = trainer, patches, warn
        self._results = trainer.fit_loop.epoch_loop._results
        modules = trainer.lightning_module.named_modules()
        self._metrics = {name: each for name, each in modules if is_a(each, "Metric")}
        self._monitors = {each.state_key: each for each in monitors(trainer)}
        self._too_large: set[str] = set()
        self._restored: dict[str, str] = {}  # By the key in the results: the logged name.
        self._is_new_rank = False

    def state_dict(self, *, whole: bool) -> dict[str, Any]:
        """Unless it is ``whole``, it is small enough to be sent at every step."""
        connector = self._trainer._logger_connector
        logged = {
            key: item
            for key, item in self._results.items()
            if not item.has_reset and item.meta.sync.group is None
        }
        state = {
            "log_calls": {key: _arguments(item) for key, item in logged.items()},
            "logged": {key: _sums(item) for key, item in logged.items()},
            "torchmetrics": {
                name: saved
                for name, metric in self._metrics.items()
                if metric._update_count and (saved := self._metric_state(name, whole=whole))
            },
            "callback_metrics": _tensors(connector._callback_metrics),
            "monitors": {key: _monitor_state(each) for key, each in self._monitors.items()},
        }
        return state | ({"logged_metrics": _tensors(connector._logged_metrics)} if whole else {})

    def update_counts(self) -> UpdateCounts:
        logged = {(key, item.meta.on_epoch): item for key, item in self._results.items()}
        metrics = {(name, True): metric for name, metric in self._metrics.items()}
        return {key: each._update_count for key, each in (logged | metrics).items()}

    def restore(self, state: dict[str, Any], *, mid_epoch: bool, is_new_rank: bool) -> None:
        """A new rank has rank 0's state, whose sums must not count twice."""
        connector, device = self._trainer._logger_connector, self._trainer.strategy.root_device
        connector._callback_metrics.update(_moved(state["callback_metrics"], device))
        connector._logged_metrics.update(_moved(state.get("logged_metrics", {}), device))
        for key, (saved, fields) in state["monitors"].items():
            if monitor := self._monitors.get(key):
                monitor.load_state_dict(_moved(saved, device))
                vars(monitor).update(_moved(fields, device))
        for name, saved in state["torchmetrics"].items():
            if metric := self._metrics.get(name):
                for field, value in _moved(saved, device).items():
                    if not (is_new_rank and field in metric._defaults):
                        setattr(metric, field, value)
        if mid_epoch:
            self._results.clear()
            for key, arguments in state["log_calls"].items():
                self._log_again(key, arguments, _moved(state["logged"][key], device))
            self._is_new_rank = is_new_rank
            for item in self._results.values():
                if is_new_rank and item.meta.sync.should and _merge_of(item) is torch.add:
                    vars(item).update({k: 0 * vars(item)[k] for k in _SUMS & vars(item).keys()})
            connector._first_loop_iter = False  # Otherwise the next ``log`` resets the sums.
            self._patches.wrap(self._results, "log", torch.compiler.disable(self._log))

    def absorb(self, state: dict[str, Any]) -> None:
        """Adds the sums of a rank that a smaller job lacks, to keep the epoch's values whole."""
        device = self._trainer.strategy.root_device
        for key, arguments in state["log_calls"].items():
            if arguments["sync"]["_should"] and key in self._results:
                _add_sums(self._results[key], _moved(state["logged"][key], device))
        for name, saved in _moved(state["torchmetrics"], device).items():
            for field, reduce in getattr(self._metrics.get(name), "_reductions", {}).items():
                own = getattr(metric := self._metrics[name], field)
                if isinstance(own, list):
                    setattr(metric, field, own + saved[field])
                elif merge := _MERGES.get(getattr(reduce, "__name__", "")):
                    setattr(metric, field, merge(own, saved[field]))

    def _log(
        self, log: Callable[..., None], fx: str, name: str, *args: Any, **options: Any
    ) -> None:
        """Lightning refuses other arguments than a restored sum has, so that is begun anew.

        ``sync_dist`` changes by itself when one worker becomes several.
        """
        try:
            log(fx, name, *args, **options)
        except Exception as error:
            keys = [key for key, logged in self._restored.items() if logged == name]
            if not (keys and is_a(error, "MisconfigurationException")):
                raise
            stale = {key: self._results.pop(key) for key in keys if self._restored.pop(key)}
            log(fx, name, *args, **options)
            for key in stale.keys() & self._results.keys() if not self._is_new_rank else ():
                if _merge_of(stale[key]) is _merge_of(self._results[key]):
                    _add_sums(self._results[key], _sums(stale[key]))

    def _log_again(self, key: str, arguments: dict[str, Any], sums: dict[str, Any]) -> None:
        result = sys.modules[type(self._results).__module__]
        is_builtin, name = arguments["reduce_fx"]
        meta = result._Metadata(
            **arguments["meta"], reduce_fx=getattr(builtins if is_builtin else torch, name)
        )
        meta.sync = result._Sync(fn=self._trainer.strategy.reduce, **arguments["sync"])
        meta.sync.should &= self._trainer._accelerator_connector.is_distributed
        item = result._ResultMetric(meta, arguments["is_tensor"])
        vars(item).update(sums, _update_count=1)
        if not item.is_tensor:
            if meta.metric_attribute not in self._metrics:
                return
            item.value = self._metrics[meta.metric_attribute]
        self._results[key], self._restored[key] = item, meta.name

    def _metric_state(self, name: str, *, whole: bool) -> dict[str, Any]:
        metric = self._metrics[name]
        values = {field: getattr(metric, field) for field in metric._defaults}
        parts = [t for v in values.values() for t in (v if isinstance(v, list) else [v])]
        if not whole and (
            len(parts) > _MAX_PARTS_PER_STEP
            or sum(getattr(part, "nbytes", 0) for part in parts) > _MAX_BYTES_PER_STEP
        ):
            if name not in self._too_large:
                self._too_large.add(name)
                self._warn(
                    f"the metric {name} is too large to be kept at every step. After a failure, its"
                    " value for that epoch covers only the batches that follow."
                )
            return {}
        copies = {
            field: list(value) if isinstance(value, list) else value.detach().clone()
            for field, value in values.items()
        }
        return copies | {"_update_count": metric._update_count}


def _arguments(item: Any) -> dict[str, Any]:
    """Lightning refuses a later ``self.log`` of that name if these differ."""
    meta, reduce = item.meta, item.meta.reduce_fx
    return {
        "meta": {k: value for k, value in vars(meta).items() if k not in ("_sync", "reduce_fx")},
        "reduce_fx": (reduce in (sum, min, max), reduce.__name__),
        "sync": {"_should": bool(meta.sync.should), "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": item.is_tensor,
    }


def _sums(item: Any) -> dict[str, Any]:
    return _tensors({field: vars(item).get(field) for field in LOGGED})


def _merge_of(item: Any) -> Callable[..., torch.Tensor] | None:
    """How two ranks' sums become one, if ``self.log`` keeps any for the epoch."""
    meta = item.meta
    if not (item.is_tensor and meta.on_epoch):
        return None
    if meta.is_max_reduction or meta.is_min_reduction:
        return torch.maximum if meta.is_max_reduction else torch.minimum
    return torch.add


def _add_sums(item: Any, sums: dict[str, Any]) -> None:
    if merge := _merge_of(item):
        fields = vars(item)
        fields.update(
            {name: merge(fields[name], sums[name]) for name in _SUMS & sums.keys() & fields.keys()}
        )


def _monitor_state(monitor: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    saved = {k: dict(v) if type(v) is dict else v for k, v in monitor.state_dict().items()}
    fields = (*_MONITOR_FIELDS, "_defer_save_until_validation")
    return saved, {name: vars(monitor)[name] for name in fields if name in vars(monitor)}


def _tensors(values: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: each.detach() for name, each in values.items() if isinstance(each, torch.Tensor)}


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
