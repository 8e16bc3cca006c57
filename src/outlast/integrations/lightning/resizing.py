"""Keeps the global batch, and an epoch's order of samples, on another number of workers."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from outlast.integrations.lightning.hooks import Patches, is_a
from outlast.integrations.settings import length
from outlast.wording import count, either

_IN_SEQUENCE = "in sequence"
_COUNTED_IN_BATCHES = ("accumulate_grad_batches", "val_check_interval", "limit_train_batches")


class GlobalBatch:
    """Scales the Trainer's numbers of batches, so that each stands for as many samples as before.

    They are the script's as long as the workers are as many as when the script last changed them.
    """

    def __init__(
        self, trainer: Any, patches: Patches, saved: dict[str, Any], warn: Callable[[str], None]
    ) -> None:
        self._trainer, self._patches, self._saved, self._warn = trainer, patches, saved, warn
        self._script = {name: getattr(trainer, name) for name in _COUNTED_IN_BATCHES}
        self._meant: dict[str, Any] = {}
        self._batch_size = self._replicas = 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "meant_for": self._meant,
            "batch_size": self._batch_size,
            "replicas": self._replicas,
        }

    def adapt(self) -> None:
        """Call it when the loaders are made, before Lightning counts their batches."""
        trainer, combined = self._trainer, self._trainer.fit_loop._combined_loader
        loader, accumulation = combined.flattened[0], self._script["accumulate_grad_batches"]
        sizes = (getattr(each, "batch_size", None) for each in (loader, _batch_sampler(loader)))
        self._batch_size = size = next(filter(None, sizes), 1)
        # Under tensor parallelism, several workers take the same batch.
        self._replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        if self._meant:
            return
        now = {"workers": trainer.world_size, "batch_size": size, "accumulation": accumulation}
        now["replicas"] = self._replicas
        meant = self._saved.get("meant_for") or now
        if meant["workers"] == trainer.world_size or meant["accumulation"] != accumulation:
            meant = now
        self._meant = meant
        at_once = meant.get("replicas", meant["workers"]) * meant["batch_size"]
        factor = Fraction(at_once, self._replicas * size)
        if factor == 1:
            return
        if self._can_change_accumulation():
            for name, value in self._script.items():
                if type(value) is int and value > 0:
                    self._patches.set(trainer, name, max(round(value * factor), 1))
            if type(self._script["limit_train_batches"]) is int:
                limit, lengths = trainer.limit_train_batches, map(length, combined.flattened)
                combined.limits = [limit if each is None else min(each, limit) for each in lengths]
        self._explain(at_once * accumulation)

    def rescale(self, world_size: int, began_at: int) -> int:
        """Moves back to the last whole step at which no sample is skipped.

        Returns ``began_at`` in the new batches too.
        """
        trainer, progress = self._trainer, self._trainer.fit_loop.epoch_loop.batch_progress
        before = self._saved.get("replicas", world_size) * self._saved.get(
            "batch_size", self._batch_size
        )
        factor = Fraction(before, self._replicas * self._batch_size)
        done = min(
            math.floor(progress.current.completed * factor), trainer.num_training_batches - 1
        )
        done -= done % trainer.accumulate_grad_batches
        if progress.is_last_batch and math.isfinite(trainer.num_training_batches):
            done = trainer.num_training_batches
        progress.current.increment_by(done - progress.current.completed)
        total = progress.total
        total.increment_by(math.floor(total.completed * factor) - total.completed)
        return min(math.ceil(began_at * factor), int(done))

    def check_accumulation(self) -> None:
        """DeepSpeed carries an epoch's last batches into the next, and saves no gradients."""
        batches, each = self._trainer.num_training_batches, self._trainer.accumulate_grad_batches
        is_uneven = math.isfinite(batches) and batches % each
        if is_uneven and self._trainer.strategy.handles_gradient_accumulation:
            self._warn(
                f"an epoch has {batches} batches, which is no multiple of accumulate_grad_batches."
                " DeepSpeed's updates then drift from Lightning's steps, and a resume from a"
                " checkpoint may drop the gradients of a few batches. To avoid that, set"
                f" limit_train_batches={batches - batches % each or each}."
            )

    def _can_change_accumulation(self) -> bool:
        trainer = self._trainer
        return bool(
            trainer.lightning_module.automatic_optimization
            and not trainer.strategy.handles_gradient_accumulation
            and not any(is_a(each, "GradientAccumulationScheduler") for each in trainer.callbacks)
        )

    def _explain(self, samples: int) -> None:
        trainer, size = self._trainer, self._batch_size
        workers, accumulation = trainer.world_size, trainer.accumulate_grad_batches
        opening = f"on {count(workers, 'worker')}"
        if (now := self._replicas * size * accumulation) == samples:
            self._warn(
                f"{opening}, accumulate_grad_batches is {accumulation}, so that a step still has"
                f" {samples} samples."
            )
            return
        if self._can_change_accumulation():
            replicas = [n for n in range(1, samples // size + 1) if samples % (n * size) == 0]
            fitting = [n * workers // self._replicas for n in replicas]
        else:
            fitting = [self._meant["workers"]]
        advice = f" It would be kept on {either(fitting)} workers." if fitting else ""
        self._warn(
            f"{opening}, a step has {now} samples and not {samples}, which changes the training."
            f"{advice}"
        )


class EpochOrder:
    """Lets the sampler of a resized job finish an epoch in the order in which it was begun.

    Lightning shuffles with a ``RandomSampler`` on one worker and a ``DistributedSampler`` on more.
    Both take a permutation from one seed, and the ranks together go through it from its start.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._seed: int | str | None = None
        self._lent = Patches()
        self._is_lent = False

    def note(self, found: list[Any], at_opening: dict[str, Any], at_batch: dict[str, Any]) -> None:
        """Call it before an epoch's first batch, with the RNG states of those two moments."""
        if self._is_lent:
            return
        loader, sampler = found[0], _sampler(found)
        self._seed = None
        if type(sampler) is SequentialSampler:
            self._seed = _IN_SEQUENCE
        elif type(sampler) is DistributedSampler:
            self._seed = sampler.seed + sampler.epoch if sampler.shuffle else _IN_SEQUENCE
        elif _is_stock_shuffle(sampler) and loader.generator is None:
            generator = torch.Generator()
            generator.set_state((at_opening if loader.num_workers else at_batch)["torch"])
            seeds = [torch.empty((), dtype=torch.int64).random_(generator=generator) for _ in "12"]
            # Processes that were started for this epoch have taken the first.
            self._seed = int(seeds[_has_drawn_seed(loader, seeds[0])])

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "lent": self._is_lent}

    def restore(self, saved: dict[str, Any] | None, found: list[Any], *, resized: bool) -> None:
        if saved is None:
            return
        self._seed, sampler = saved["seed"], _sampler(found)
        if not (resized or saved["lent"]) or self._seed == _IN_SEQUENCE:
            return
        if isinstance(self._seed, int) and type(sampler) is DistributedSampler:
            self._lent.set(sampler, "seed", self._seed - sampler.epoch)
        elif isinstance(self._seed, int) and _is_stock_shuffle(sampler):
            self._lent.set(sampler, "generator", torch.Generator().manual_seed(self._seed))
        else:
            self._warn(
                "the order of this data cannot be kept on another number of workers, so the rest of"
                " this epoch may repeat some samples and leave out others."
            )
            return
        self._is_lent = True

    def give_back(self) -> None:
        self._lent.undo()
        self._is_lent = False


def _batch_sampler(loader: Any) -> Any:
    return getattr(loader, "batch_sampler", None)


def _sampler(found: list[Any]) -> Any:
    return getattr(_batch_sampler(found[0]), "sampler", None) if len(found) == 1 else None


def _is_stock_shuffle(sampler: Any) -> bool:
    return type(sampler) is RandomSampler and not (sampler.replacement or sampler.generator)


def _has_drawn_seed(loader: Any, first: torch.Tensor) -> bool:
    if not loader.num_workers:
        return False
    return loader._iterator is None or loader._iterator._base_seed == int(first)
