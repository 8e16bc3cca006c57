"""All that one rank needs, beside Lightning's own checkpoint, to go on as if undisturbed."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outlast.integrations.ddp_state import DDPState
from outlast.integrations.guarding import BaseGuard
from outlast.integrations.lightning import hooks
from outlast.integrations.lightning.frozen import copy_tree, to_host
from outlast.integrations.lightning.logs import Logs
from outlast.integrations.lightning.metrics import RunningValues, UpdateCounts
from outlast.integrations.lightning.position import LoopPosition
from outlast.integrations.recovery import Shards
from outlast.worker.pytorch import tensors, torch_private

# The parts whose keys change at different times. Each key is sent to the other ranks by itself.
_NESTED = frozenset({"position", "now", "processes", "ddp", "values"})
# A fine-tuning callback would add its parameters again, and the monitor would log a row twice.
_NOT_STARTED_AGAIN = ("BaseFinetuning", "LearningRateMonitor")


class Change(enum.IntEnum):
    NONE = 0
    LOG = 1  # Only values of this step were logged.
    STATE = 2  # Later steps depend on it.


def is_replicated(strategy: Any) -> bool:
    """Whether every rank holds the whole model."""
    is_plain = hooks.is_a(strategy, "DDPStrategy", "SingleDeviceStrategy")
    return is_plain and not hooks.is_a(strategy, "DeepSpeedStrategy", "SingleDeviceXLAStrategy")


class RankState:
    """Make it once the strategy is set up."""

    def __init__(
        self,
        trainer: Any,
        patches: hooks.Patches,
        position: LoopPosition,
        logs: Logs,
        shards: Shards | None,
        warn: Callable[[str], None],
    ) -> None:
        self._trainer, self._position, self._logs = trainer, position, logs
        self._values = RunningValues(trainer, patches, warn)
        self._shards, model = shards, trainer.lightning_module
        wrapped = trainer.strategy.model if is_replicated(trainer.strategy) else model
        # Under manual optimization, DDP broadcasts the buffers only in the first step.
        self.ddp = DDPState(wrapped, every_rank=not model.automatic_optimization)
        self._modes: dict[str, str] = {}
        self.guard: BaseGuard | None = None  # Once the training begins.

    def on_epoch_started(self) -> None:
        """Fine-tuning callbacks freeze and thaw layers there, which no checkpoint records."""
        self._modes = {
            name: "".join("01"[bool(getattr(each, name))] for each in owners)
            for name, owners in self._mode_owners().items()
        }

    def capture(self, *, mid_epoch: bool, whole: bool = False) -> dict[str, Any]:
        return {
            "position": self._position.state_dict(mid_epoch=mid_epoch),
            "values": self._values.state_dict(whole=whole),
            "ddp": self.ddp.capture(),
            "modes": self._modes,
            "rows": self.rows(),
            "guard": self.guard.capture() if self.guard else {},
        }

    def update_counts(self) -> UpdateCounts:
        return self._values.update_counts()

    def change_since(self, own: dict[str, Any], counts: UpdateCounts) -> Change:
        """Since ``capture`` and ``update_counts`` gave these, within one batch."""
        are_summed = [summed for (_, summed), _ in self.update_counts().items() - counts.items()]
        if (
            any(are_summed)
            or self._position.has_drawn_since(own["position"])
            or self.ddp.capture() != own["ddp"]
        ):
            return Change.STATE
        return Change.LOG if are_summed else Change.NONE

    def rows(self) -> list[int] | None:
        """How many rows each ``CSVLogger`` has. Only rank 0 knows."""
        return self._logs.state_dict() if self._trainer.is_global_zero else None

    def restore(
        self,
        first: dict[str, Any],
        own: dict[str, Any] | None,
        inherited: list[dict[str, Any]],
        checkpoint: dict[str, Any],
    ) -> None:
        """A new rank takes rank 0's state, ``first``. Lightning has loaded ``checkpoint``."""
        state = own or first
        self._modes, mid_epoch = state.get("modes", {}), state["mid_epoch"]
        self._position.restore(
            state["position"], mid_epoch=mid_epoch, start_epoch=lambda: self._start(checkpoint)
        )
        for name, owners in self._mode_owners().items():
            if len(modes := self._modes.get(name, "")) == len(owners):
                for owner, mode in zip(owners, modes, strict=True):
                    if getattr(owner, name) != (mode == "1"):
                        setattr(owner, name, mode == "1")
        self._restore_values(first, own)
        if self.guard is not None:
            self.guard.restore(state.get("guard", {}))
        for gone in inherited if mid_epoch else []:
            if "values" in gone:
                self._values.absorb(gone["values"])
        self._logs.begin(first.get("rows", []))

    def restore_result(self, first: dict[str, Any], own: dict[str, Any] | None) -> None:
        """For a finished training: what the rest of the script may read or draw."""
        self._restore_values(first, own)
        self._position.restore_rng_states((own or first)["position"])

    def _restore_values(self, first: dict[str, Any], own: dict[str, Any] | None) -> None:
        state = own or first
        if "values" in state:
            self._values.restore(state["values"], mid_epoch=state["mid_epoch"], is_new_rank=not own)
        self.ddp.restore(first.get("ddp", {}), own and own.get("ddp"))

    def _start(self, checkpoint: dict[str, Any]) -> None:
        """Calls the hooks of the epoch's start, for what they set that no checkpoint holds.

        What a checkpoint does hold has seen them already, so it is loaded again afterwards.
        """
        trainer, call = self._trainer, hooks.module_of(self._trainer, "trainer.call")
        every = trainer.callbacks
        trainer.callbacks = [each for each in every if not hooks.is_a(each, *_NOT_STARTED_AGAIN)]
        may_change = hooks.any_active(trainer, "on_train_epoch_start")
        try:
            with self._keeping_shards() if may_change else contextlib.nullcontext():
                call._call_callback_hooks(trainer, "on_train_epoch_start")
                call._call_lightning_module_hook(trainer, "on_train_epoch_start")
        finally:
            trainer.callbacks = every
        if may_change:
            connector = trainer._checkpoint_connector
            connector._loaded_checkpoint = copy_tree(checkpoint)
            connector.restore_model()
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_optimizers_and_schedulers()
            connector._loaded_checkpoint = {}

    @contextlib.contextmanager
    def _keeping_shards(self) -> Iterator[None]:
        """Takes back what the block does to a sharded state, which Lightning cannot load again."""
        if self._shards is None:
            yield
            return
        optimizers = self._trainer.optimizers
        groups = [group for each in optimizers for group in each.param_groups]
        owners = [each.optim if torch_private.is_zero(each) else each for each in optimizers]
        states = [state for each in owners for state in each.state.values()]
        moments = [v for state in states for v in state.values() if isinstance(v, torch.Tensor)]
        live = [*self._shards.weights(), *map(tensors.local, moments)]
        values, fields = list(map(to_host, live)), [dict(each) for each in groups + states]
        yield
        for tensor, value in zip(live, values, strict=True):
            tensor.detach().copy_(value)
        for each, before in zip(groups + states, fields, strict=True):
            each.update(before)

    def _mode_owners(self) -> dict[str, list[Any]]:
        model = self._trainer.lightning_module
        modules = list(model.modules())
        return {
            "requires_grad": list(model.parameters()),
            "training": modules,
            "track_running_stats": [m for m in modules if hasattr(m, "track_running_stats")],
        }


def flatten(state: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if key in _NESTED and value:
            yield from flatten(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def unflatten(flat: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, key = path.split("/")
        branch = state
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[key] = value
    return state
