"""How far a training has come, in all that the Trainer's own checkpoint leaves out."""

import copy
import dataclasses
import json
import os
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import msgspec
import torch
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from outlast.integrations import settings
from outlast.integrations.hugging_face import private
from outlast.integrations.hugging_face.global_batch import GlobalBatch

FILE = "outlast_progress.json"
_GRADIENTS = "outlast_gradients.pt"
_TRL_METRICS = ("_metrics", "_stored_metrics")  # By mode and name: the values since the last log.
_COUNTERS = (
    "_globalstep_last_logged",
    "_total_loss_scalar",
    "_initial_global_step",
    "_total_train_tokens",  # TRL's.
)

RankState = dict[str, Any]  # Only of types that torch.load takes with weights_only.


class Stage(StrEnum):
    """What has last happened. Logging, evaluation and saving are left to ``Progress.control``."""

    UPDATED = "updated"  # The optimizer has stepped.
    STEP_ENDED = "step_ended"  # The callbacks have had on_step_end.
    EPOCH_ENDED = "epoch_ended"  # They have had on_epoch_end.


@dataclass(slots=True)
class Progress:
    """The same on every rank. A checkpoint stores it as JSON."""

    stage: Stage = Stage.STEP_ENDED
    epoch: int = 0
    steps_in_epoch: int = 0
    steps_per_epoch: int | None = None  # None for a stream.
    batch: GlobalBatch | None = None
    control: dict[str, bool] = field(default_factory=dict)
    save_at_epoch_end: bool = False
    grad_norm: Any = None  # These two are the last step's, for its log.
    learning_rate: Any = None
    seconds: float = 0.0  # Spent in training, in all launches.
    counters: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, list[Any]] = field(default_factory=dict)  # Their states, by class.
    eval_loaders: list[str] = field(default_factory=list)  # Those whose processes persist.
    logs: dict[str, str] = field(default_factory=dict)
    in_output_dir: bool = False  # The checkpoint was also left there.

    def capture(self, trainer: Trainer) -> "Progress":
        """A copy with the Trainer's present flags, counters and callbacks."""
        return dataclasses.replace(
            self,
            control=dict(vars(trainer.control)),
            counters={name: getattr(trainer, name) for name in _COUNTERS if hasattr(trainer, name)},
            callbacks={
                name: [copy.deepcopy(callback.state()) for callback in callbacks]
                for name, callbacks in _stateful_callbacks(trainer).items()
            },
            eval_loaders=list(getattr(trainer, "_eval_dataloaders", ())),
        )

    @property
    def had_last_step(self) -> bool:
        """Of its epoch."""
        return self.steps_per_epoch is not None and self.steps_in_epoch >= self.steps_per_epoch

    def ends_epoch(self, control: Any) -> bool:
        return bool(self.had_last_step or control.should_training_stop or control.should_epoch_stop)

    def restore(self, trainer: Trainer) -> None:
        vars(trainer.control).update(self.control)
        vars(trainer).update(self.counters)


def restore_callbacks(trainer: Trainer, states: dict[str, Any]) -> None:
    """Sets the attributes of the script's own callback objects, whose arguments stay.

    The Trainer stores one state as it is, and for several of a class it appends at each save.
    """
    for name, callbacks in _stateful_callbacks(trainer).items():
        saved = states.get(name, [])
        saved = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]
        for callback, state in zip(callbacks, saved, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, copy.deepcopy(value))


def capture_sums(trainer: Trainer) -> RankState:
    """What this rank has summed up since the last log."""
    sums = {"loss": private.running_loss(trainer).item(), "flos": float(trainer.current_flos)}
    return sums | {
        name: {
            mode: {
                key: [each if type(each) is float else settings.plain(each) for each in values]
                for key, values in metrics.items()
            }
            for mode, metrics in by_mode.items()
        }
        for name, by_mode in _trl_metrics(trainer).items()
    }


def restore_sums(trainer: Trainer, own: RankState) -> None:
    private.running_loss(trainer).fill_(own["loss"])
    trainer.current_flos = own["flos"]
    for name, by_mode in _trl_metrics(trainer).items():
        for metrics in by_mode.values():
            metrics.clear()
        for mode, metrics in own.get(name, {}).items():
            by_mode[mode].update(copy.deepcopy(metrics))


def count_metrics(trainer: Trainer) -> dict[tuple[str, str, str], int]:
    """How many values TRL has of each."""
    return {
        (name, mode, key): len(values)
        for name, by_mode in _trl_metrics(trainer).items()
        for mode, metrics in by_mode.items()
        for key, values in metrics.items()
    }


def drop_later_metrics(trainer: Trainer, counts: dict[tuple[str, str, str], int]) -> None:
    for name, mode, key in count_metrics(trainer):
        metrics = getattr(trainer, name)[mode]
        del metrics[key][counts.get((name, mode, key), 0) :]
        if not metrics[key]:
            del metrics[key]


def share_of(ranks: list[RankState], rank: int, world_size: int) -> RankState:
    """A rank's state. On another number of workers, the sums over all ranks stay as they were."""
    if len(ranks) == world_size:
        return ranks[rank]
    return ranks[rank % len(ranks)] | {
        "loss": sum(own["loss"] for own in ranks) / len(ranks),
        "flos": sum(own["flos"] for own in ranks) / world_size,
    }


def write(folder: str, progress: Progress, rank: int, own: RankState) -> None:
    os.makedirs(folder, exist_ok=True)
    torch.save(own, _rank_file(folder, rank))
    if rank == 0:
        with open(f"{folder}/{FILE}", "w") as file:
            json.dump(dataclasses.asdict(progress), file, indent=1, default=settings.plain)


def read(folder: str) -> Progress | None:
    """None for a checkpoint that has only the Trainer's files."""
    if not os.path.exists(f"{folder}/{FILE}"):
        return None
    with open(f"{folder}/{FILE}") as file:
        return msgspec.convert(json.load(file), Progress)


def read_rank(folder: str, rank: int) -> RankState:
    own: RankState = torch.load(_rank_file(folder, rank), weights_only=True)
    return own


def write_gradients(folder: str, trainer: Trainer) -> None:
    named = trainer.model.named_parameters()
    torch.save({name: each.grad for name, each in named}, f"{folder}/{_GRADIENTS}")


def restore_gradients(folder: str, trainer: Trainer) -> None:
    """If the checkpoint has any."""
    if os.path.exists(path := f"{folder}/{_GRADIENTS}"):
        saved = torch.load(path, "cpu", weights_only=True).values()
        for parameter, gradient in zip(trainer.model.parameters(), saved, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)


def _rank_file(folder: str, rank: int) -> str:
    return f"{folder}/outlast_rank_{rank}.pt"


def _stateful_callbacks(trainer: Trainer) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            found.setdefault(type(callback).__name__, []).append(callback)
    return found


def _trl_metrics(trainer: Trainer) -> dict[str, Any]:
    if not private.is_trl(trainer):
        return {}
    return {name: getattr(trainer, name) for name in _TRL_METRICS if hasattr(trainer, name)}
