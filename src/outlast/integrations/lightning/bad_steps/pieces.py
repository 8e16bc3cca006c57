"""Makes the outputs and the logged values of a batch's pieces those of the whole batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from outlast.integrations.lightning.bad_steps.marks import Marks


class Pieces:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self.has_more = False  # Whether another piece follows the present one.
        self._outputs: list[tuple[float, dict[str, Any]]] = []  # With their shares.
        self._logged: list[tuple[float, dict[str, torch.Tensor]]] = []

    def forget(self) -> None:
        self._outputs, self._logged = [], []

    @contextlib.contextmanager
    def logging(self, piece: Any, share: float) -> Iterator[None]:
        """Around a pass. One without a share is only made for its collectives, and logs nothing."""
        if share == 1 and not self.has_more:
            yield
            return
        results, marks = self._results, None if share else Marks(self._trainer)
        if marks:
            marks.mark()
        whole, before = results.batch, self._step_values()
        results.batch, results.batch_size = piece, None  # The epoch's means weigh it by its size.
        try:
            yield
        finally:
            results.batch, results.batch_size = whole, None
        if marks:
            # A rank that lacked a value would not enter the collective that reduces it.
            marks.rewind(keeps_names=True)
        else:
            now = self._step_values()
            self._logged.append((share, {k: v for k, v in now.items() if v is not before.get(k)}))

    def join(
        self, loss: torch.Tensor | None, extra: dict[str, Any], share: float
    ) -> tuple[torch.Tensor | None, dict[str, Any]]:
        """The loss and the other outputs of the batch's pieces so far."""
        if share or not self._outputs:
            self._outputs.append((share, extra | {"loss": loss}))
        outputs = _joined(self._outputs)
        if not self.has_more:
            for key, value in _joined(self._logged).items() if self._logged else ():
                self._results[key]._forward_cache = value
            self.forget()
        return outputs.pop("loss"), outputs

    def _step_values(self) -> dict[str, torch.Tensor]:
        return {
            key: item._forward_cache
            for key, item in self._results.items()
            if item.meta.is_mean_reduction and isinstance(item._forward_cache, torch.Tensor)
        }


def _joined(parts: list[tuple[float, Any]]) -> Any:
    """Numbers get their mean and rows are put together. Of anything else, the last counts."""
    last = parts[-1][1]
    if len(parts) == 1 or any(type(value) is not type(last) for _, value in parts):
        return last
    if type(last) is dict:
        return {key: _joined([(s, each[key]) for s, each in parts if key in each]) for key in last}
    if not isinstance(last, torch.Tensor):
        return last
    if not last.ndim and last.is_floating_point():
        return sum(value.detach() * share for share, value in parts)
    if all(value.ndim == last.ndim > 0 and value.shape[1:] == last.shape[1:] for _, value in parts):
        return torch.cat([value.detach() for _, value in parts])
    return last
