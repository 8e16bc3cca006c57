"""Keeps the last whole step at hand, for ``Recovery`` and for a stop during a validation.

A commit usually reads the live weights, which stay as they are until the next update. It holds a
copy instead wherever they may change sooner: during a validation, around an epoch's end, and at
every step under manual optimization, where collectives lie between a batch's updates. Now and then
it checks whether the script changes other weights between updates, as a momentum encoder does, and
if so copies them at every step from then on. A sharded state is never copied: its commit is
withdrawn instead.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist

from outlast.integrations.lightning import hooks, rank_state
from outlast.integrations.lightning.frozen import Commit, Copier, Freezer, Frozen, to_host
from outlast.integrations.lightning.metrics import UpdateCounts
from outlast.integrations.lightning.rank_state import Change
from outlast.integrations.recovery import Recovery, Shards
from outlast.integrations.run import RunClient
from outlast.worker.pytorch import torch_private

# What comes next after a state, if it is not the next batch or the next epoch of a checkpoint.
Unfinished = Literal["batch_end", "validation", "epoch", "training"]
_BEFORE_VALIDATION = (
    "on_validation_model_eval",
    "on_validation_start",
    "on_validation_epoch_start",
)
_BETWEEN_EPOCHS = ("on_train_epoch_end", "on_train_epoch_start", "on_train_end")


class Commits:
    """Every rank makes the same calls. Without a ``Recovery``, it does nothing at a plain step."""

    def __init__(
        self,
        trainer: Any,
        run: RunClient,
        recovery: Recovery | None,
        shards: Shards | None,
        state: rank_state.RankState,
        describe: Callable[[Unfinished], dict[str, Any]],
        before_snapshot: Callable[[], None],
    ) -> None:
        self._trainer, self._run, self._recovery = trainer, run, recovery
        self._state, self._describe, self._before_snapshot = state, describe, before_snapshot
        self._shards, self._freezer, self._copier = shards, Freezer(trainer), Copier(trainer, run)
        self.last: Commit | None = None
        self._step = trainer.global_step
        self._batches: int | None = None  # How many had been begun at the last update.
        self._own: dict[str, Any] | None = None  # What was shared before this step's update.
        self._counts: UpdateCounts = {}  # Of the same moment.
        # What the script's hooks have changed after an update: on this rank in this step, and on
        # any rank in any step.
        self._acted = self._most_acted = Change.NONE
        self._updates, self._next_watch = 0, 1
        self._copies_weights = False
        self._is_proven = not (self._freezer.savers and dist.is_initialized())
        model, optimizers = trainer.lightning_module, trainer.optimizers
        self._is_manual = not model.automatic_optimization or any(
            isinstance(each, torch.optim.LBFGS) for each in optimizers
        )
        self._copies_every_step = self._is_manual and shards is None
        # Such code may log or draw random numbers after the ranks have shared their states.
        self._may_act = hooks.any_active(trainer, "on_train_batch_end", "optimizer_step") or any(
            not type(each).__module__.startswith("torch.optim") for each in optimizers
        )
        self._last_callbacks = _last_callbacks(trainer)

    def install(self, patches: hooks.Patches) -> None:
        if self._recovery is not None and not self._copies_every_step:
            hook = self._withdraw_before_update if self._is_manual else self._before_update
            patches.wrap(self._trainer.precision_plugin, "_after_closure", hook)
            for callback in self._last_callbacks[:1]:
                patches.wrap(callback, "on_train_batch_end", self._before_last_callbacks)

    @property
    def is_at_step(self) -> bool:
        """Whether no batch has been begun since the last update."""
        return self._batches == self._batches_begun()

    @property
    def changes_weights(self) -> bool | None:
        """Whether the script changes weights between updates. None until that has been watched."""
        return self._copies_weights if self._next_watch > 1 else None

    def note_resume(self) -> None:
        self._batches = self._batches_begun()

    def after_batch(self) -> None:
        own, self._own = self._own, None
        if self._trainer.global_step == self._step:
            return
        self._step = self._trainer.global_step
        self.note_resume()
        if self._recovery is None:
            self.last = None
        elif own is None:
            self._commit_anew("validation", copied=False)
        else:
            if self.last is None:
                self._commit_update(own)
            assert self.last is not None
            self.last.stage["logged_rows"] = self._state.rows()
            if self._may_act and self._recovery is not None:
                self._commit_if_acted(self._recovery)

    def end_batch_again(self, stage: dict[str, Any]) -> None:
        """After a resume, does what Lightning does between an update and the validation."""
        trainer, connector = self._trainer, self._trainer._logger_connector
        index = trainer.fit_loop.epoch_loop.batch_idx
        for callback in self._last_callbacks:
            callback.on_train_batch_end(trainer, trainer.lightning_module, None, None, index)
        connector.on_batch_end()
        if stage.get("logged_rows") is None:  # Rank 0 may not have come that far.
            connector.update_train_step_metrics()

    def before_validation(self) -> bool:
        """Returns whether ``last`` will stay whole until the validation is over."""
        is_exposed = hooks.any_active(self._trainer, *_BEFORE_VALIDATION)
        self._protect("validation", is_exposed=is_exposed)
        return self.last is not None

    def after_validation(self) -> None:
        """Call it once the schedulers have seen its metrics."""
        if self._recovery is None:
            self.last = None
        elif self.is_at_step:
            self._commit_anew("epoch", copied=False)

    def before_epoch_end(self) -> None:
        if self._recovery is not None and hooks.any_active(self._trainer, *_BETWEEN_EPOCHS):
            self._protect("epoch", is_exposed=True)

    def after_epoch_end(self) -> None:
        if self._recovery is not None and self.is_at_step:
            if hooks.any_active(self._trainer, *_BETWEEN_EPOCHS):
                self._protect("training", is_exposed=True)
            else:
                self._commit_anew("training", copied=False)

    def _batches_begun(self) -> int:
        return int(self._trainer.fit_loop.epoch_loop.batch_progress.total.ready)

    def _before_update(self, finish_gradients: Callable[..., None], *arguments: Any) -> None:
        finish_gradients(*arguments)
        # DeepSpeed comes here in every batch, and decides by itself when to update.
        if self._trainer.fit_loop._should_accumulate() or self._has_gradients_left(after=1):
            return
        if self._own is None:
            self._end_watch()
            self._own = self._state.capture(mid_epoch=True)
            self._counts = self._state.update_counts()
            self._share(self._own)
        else:  # The optimizer has called its closure again.
            self._may_act = True

    def _withdraw_before_update(self, finish: Callable[..., None], *arguments: Any) -> None:
        finish(*arguments)
        self._withdraw()

    def _has_gradients_left(self, after: int = 0) -> bool:
        """Whether DeepSpeed is within an accumulation, after so many more batches.

        It counts them across epochs, while Lightning begins anew with each.
        """
        batches = getattr(self._trainer.strategy.model, "micro_steps", None)
        if batches is None or not self._trainer.strategy.handles_gradient_accumulation:
            return False
        return bool((batches + after) % self._trainer.accumulate_grad_batches)

    def _end_watch(self) -> None:
        """The steps that are watched lie ever further apart."""
        self._updates += 1
        if (last := self.last) is not None and last.samples is not None and not last.is_copied:
            self._next_watch = 2 * self._updates
            self._copies_weights = any(self._run.gather(self._has_moved(last)))

    def _has_moved(self, commit: Commit) -> bool:
        return commit.samples is not None and commit.samples != commit.sample(self._buffer_names())

    def _buffer_names(self) -> set[str]:
        buffers = self._trainer.lightning_module.named_buffers(remove_duplicate=False)
        return {name for name, _ in buffers}

    def _build(self, commit: Commit) -> dict[str, Any]:
        self._before_snapshot()
        if commit.may_lack_a_rank:
            raise RuntimeError(
                "a worker failed just after an update, where the script changes that worker's"
                " random state, buffers or sums"
            )
        if not commit.is_copied and self._has_moved(commit):
            raise RuntimeError("the script has changed weights since the last update")
        checkpoint = commit.checkpoint(tensors=self._shards is None)
        return {"checkpoint": checkpoint, "stage": dict(commit.stage)}

    def _before_last_callbacks(self, hook: Callable[..., None], *arguments: Any) -> None:
        """They may use collectives, so a rank must have committed before it waits in one."""
        if self._own is not None:
            self._commit_update(self._own)
        hook(*arguments)

    def _protect(self, unfinished: Unfinished, *, is_exposed: bool) -> None:
        """The script's code is about to run, and it may put other weights in place."""
        is_whole = self._shards is None and rank_state.is_replicated(self._trainer.strategy)
        copied = is_whole and self._copier.fits(on_host=True)
        if is_exposed and not copied and not (self.last and self.last.is_copied):
            self._withdraw()
        elif self.is_at_step:
            self._commit_anew(unfinished, copied=copied)
        elif (last := self.last) is not None and copied and not last.is_copied:
            self._share(last.own)
            last.copy(to_host, optimizers=False)
            self._publish(last)

    def _commit_anew(self, unfinished: Unfinished, *, copied: bool) -> None:
        if self._has_gradients_left():
            self._withdraw()
            return
        own = self._state.capture(mid_epoch=unfinished != "training")
        self._share(own)
        commit = Commit(Frozen(self._freezer), own, self._describe(unfinished))
        if self._copies_every_step and self._recovery is not None:
            if not self._copier.fits(on_host=False):
                self._give_up("there is not enough memory for a copy of the model and optimizers")
                return
            commit.copy(self._copier.into_last(), optimizers=True)
        elif copied:
            commit.copy(to_host, optimizers=False)
        self._publish(commit)

    def _commit_update(self, own: dict[str, Any]) -> None:
        """It holds the ranks' states from before the update, and so before the script's hooks."""
        commit = Commit(Frozen(self._freezer), own, self._describe("batch_end"))
        if self._may_act:
            self._acted = self._state.change_since(own, self._counts)
            commit.may_lack_a_rank = Change.STATE in (self._acted, self._most_acted)
        self._publish(commit, is_last=not self._may_act)

    def _commit_if_acted(self, recovery: Recovery) -> None:
        """The ranks share their states again only if the script's hooks have changed one."""
        assert self.last is not None
        acted = Change(recovery.highest(self._acted))
        self._most_acted = max(self._most_acted, acted)
        if acted or recovery.is_snapshot_due(self._step):
            self._commit_anew("validation", copied=False)
        else:
            self.last.may_lack_a_rank = False

    def _share(self, own: dict[str, Any]) -> None:
        if self._recovery is not None:
            self._recovery.before_update(dict(rank_state.flatten(own)))
        self.last = None

    def _withdraw(self) -> None:
        if self._recovery is not None:
            self._recovery.withdraw()
        self.last = None

    def _publish(self, commit: Commit, *, is_last: bool = True) -> None:
        self.last = commit
        if self._recovery is not None and not self._is_proven:
            self._prove(commit)
        if self._recovery is not None:
            if not commit.is_copied and self._copies_weights:
                fits = self._copier.fits(on_host=False)
                commit.copy(self._copier.into_last() if fits else to_host, optimizers=False)
            elif not (commit.is_copied or self._shards) and self._updates >= self._next_watch:
                commit.samples = commit.sample(self._buffer_names())
            build = functools.partial(self._build, commit)
            self._recovery.commit(commit.step, build, copied=commit.is_copied, is_last=is_last)

    def _prove(self, commit: Commit) -> None:
        """A survivor builds its checkpoint alone, so ``on_save_checkpoint`` must need no peer."""
        self._is_proven = True
        before = torch_private.collectives()
        commit.checkpoint(tensors=self._shards is None)
        if any(self._run.gather(torch_private.collectives() != before)):
            self._give_up("on_save_checkpoint uses a collective")

    def _give_up(self, reason: str) -> None:
        self._recovery = None
        if self._run.rank == 0:
            self._run.warn(f"a failure costs the steps since the last checkpoint: {reason}.")


def _last_callbacks(trainer: Any) -> list[Any]:
    """Those that may use collectives at a batch's end, if none of the script's code follows.

    They do not look at the batch, so a resume can call them without it.
    """
    found: list[Any] = []
    for owner in [trainer.lightning_module, *reversed(trainer.callbacks)]:
        if hooks.is_active(owner, "on_train_batch_end"):
            break
        if hooks.is_a(owner, "Timer", "ModelCheckpoint"):
            found.insert(0, owner)
    return found
