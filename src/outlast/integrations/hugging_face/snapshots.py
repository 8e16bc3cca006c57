"""The replicated state of a Trainer, for ``Recovery``, and its way back into a new Trainer."""

import contextlib
import copy
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import Trainer

from outlast.integrations.hugging_face import private
from outlast.integrations.hugging_face.checkpoints import STATE
from outlast.integrations.hugging_face.progress import Progress

# These change the weights outside their ``step``, or each rank holds only a part of their state.
_UNSUITABLE_OPTIMIZERS = ("ScheduleFree", "Lomo", "LayerWise", "ZeroRedundancy")


@dataclass(slots=True)
class Snapshot:
    progress: Progress
    state: Any  # The TrainerState.
    recipe: dict[str, str]  # Its files, by name.
    saved_step: int
    best_step: int | None
    weights: dict[str, torch.Tensor]
    optimizer: dict[str, Any]
    scheduler: dict[str, Any]
    scaler: dict[str, Any] | None


def is_replicated(trainer: Trainer) -> bool:
    """Whether every rank holds the whole model."""
    sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.is_fsdp_xla_enabled
    return not sharded and not any(isinstance(p, DTensor) for p in trainer.model.parameters())


def unsuitable_optimizer(trainer: Trainer) -> str | None:
    name = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
    return name if any(part in name for part in _UNSUITABLE_OPTIMIZERS) else None


class Snapshots:
    def __init__(self, trainer: Trainer, recipe: dict[str, str]) -> None:
        self._trainer, self._recipe = trainer, recipe

    def prepare(
        self, progress: Progress, saved_step: int, best_step: int | None
    ) -> Callable[[], dict[str, Any]]:
        """Copies the small parts. The result adds the live tensors, and may run on any thread."""
        trainer = self._trainer
        state, logged = copy.copy(trainer.state), len(trainer.state.log_history)
        groups = [
            {key: copy.copy(value) for key, value in group.items() if key != "params"}
            for group in trainer.optimizer.param_groups
        ]
        scheduler = copy.deepcopy(trainer.lr_scheduler.state_dict())
        scaler = trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict()

        def build() -> dict[str, Any]:
            optimizer = trainer.optimizer.state_dict()
            packed = zip(optimizer["param_groups"], groups, strict=False)
            return {
                "progress": progress,
                "state": dataclasses.replace(
                    state, log_history=state.log_history[:logged], stateful_callbacks={}
                ),
                "recipe": self._recipe,
                "saved_step": saved_step,
                "best_step": best_step,
                "weights": _weights(trainer.model),
                "optimizer": optimizer | {"param_groups": [live | then for live, then in packed]},
                "scheduler": scheduler,
                "scaler": scaler,
            }

        return build


@contextlib.contextmanager
def as_checkpoint(trainer: Trainer, snapshot: Snapshot) -> Iterator[str]:
    """A folder to resume from. It has only the small files, and the rest is loaded from memory."""

    def load_weights(*_: Any) -> None:
        _unwrap(trainer.model).load_state_dict(snapshot.weights, strict=False)

    def load_optimizer(_: str) -> None:
        trainer.optimizer.load_state_dict(snapshot.optimizer)
        trainer.lr_scheduler.load_state_dict(snapshot.scheduler)
        if snapshot.scaler:
            trainer.accelerator.scaler.load_state_dict(snapshot.scaler)
        if not trainer.args.auto_find_batch_size:  # That may load everything once more.
            snapshot.weights, snapshot.optimizer = {}, {}

    with (
        tempfile.TemporaryDirectory(prefix="outlast-") as folder,
        private.replaced(trainer, "_load_from_checkpoint", load_weights),
        private.replaced(trainer, "_load_optimizer_and_scheduler", load_optimizer),
    ):
        # JSON may not hold what was logged, so those fields are set once the state is loaded.
        brief = dataclasses.replace(snapshot.state, log_history=[], best_metric=None)
        brief.save_to_json(f"{folder}/{STATE}")
        for name, text in snapshot.recipe.items():
            Path(folder, name).write_text(text)
        yield folder


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Like the Trainer's checkpoint, a PEFT model's snapshot has no frozen base weights."""
    model = _unwrap(model)
    if isinstance(adapters := getattr(model, "peft_config", None), dict):
        return {
            name: parameter.detach()
            for name, parameter in model.named_parameters()
            if parameter.requires_grad or not adapters.keys().isdisjoint(name.split("."))
        }
    tied: dict[int, tuple[str, Any]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        is_tensor = isinstance(value, torch.Tensor)
        key = id(value) if isinstance(value, torch.nn.Parameter) else -len(tied)
        tied.setdefault(key, (name, value.detach() if is_tensor else value))
    return dict(tied.values())


def _unwrap(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)
