"""Keeps the last commit, and knows whether it can still be returned to.

A commit copies everything but what an optimizer owns. That changes only in the optimizer's step,
so from the step's pre-hook to the next commit this rank is dirty, and must take a peer's state if
it is interrupted.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outlast.checkpoints.shards import Field
from outlast.worker.checks import declarations
from outlast.worker.checks.mutations import MutationDetector
from outlast.worker.comm import torch_private
from outlast.worker.state import fields, per_rank
from outlast.worker.state.container import StateFields
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.flattening import has_moved, note_glances, survey
from outlast.worker.state.gradients import Gradients
from outlast.worker.state.load_state import arrange, assign

# A script that runs a collective while dirty could lose all whole states at once. If its optimizer
# owns no more than this, it pays for a copy in each step instead.
UNDO_LIMIT_BYTES = 256 * 2**20
_NO_WITNESS = MutationDetector([], [], [])


class RollbackState:
    def __init__(
        self, before_change: Callable[[], None], before_update: Callable[[], None]
    ) -> None:
        """Both run holding ``lock``: one before any tensor of the image is written, and the other
        ahead of that in an optimizer's step."""
        self._before_update = before_update
        self._before_change = before_change
        self.lock = threading.RLock()
        self.image: FlatState | None = None
        self.in_step = True  # False from a commit until ``Data`` gives the next batch.
        self.unfinished = False  # The code after the commit has yet to run to its end.
        self._dirty = False
        self._detector = _NO_WITNESS
        self._restless: set[int] = set()  # Owned tensors seen to change outside the step.
        self._hooks: dict[torch.optim.Optimizer, Any] = {}
        self._gradients: list[Gradients] = []
        self._state_fields = StateFields()
        self._collectives_at_step: dict[str, int] | None = None
        self._needs_undo = False
        self._undo: FlatState | None = None

    @property
    def intact(self) -> bool:
        """Whether the image's tensors are still those of the commit."""
        return self.image is not None and not self._dirty and not self._changed(wait_for_gpu=True)

    @property
    def whole(self) -> bool:
        """Whether going on from the image is the same as never having been interrupted."""
        return not self.unfinished and all(each.whole for each in self._gradients) and self.intact

    @property
    def lacks_gradients(self) -> bool:
        """Whether the commit has left gradients out, before knowing that it may."""
        return any(each.unknown and not each.kept for each in self._gradients)

    def watch(self, state_fields: StateFields) -> None:
        """Takes up a state that was just declared."""
        self._forget_gradients()
        self._state_fields = state_fields
        self._gradients = [d.gradients for d in state_fields.declared.values() if d.gradients]
        for value in state_fields.values.values():
            for module in value.modules() if isinstance(value, torch.nn.Module) else ():
                if getattr(module, "max_norm", None) is not None:  # It writes in its forward pass.
                    self._restless.update(map(id, module.parameters(recurse=False)))

    def commit(
        self, state_fields: StateFields, step: int, rank: int, *, saved: bool = False
    ) -> FlatState:
        """If reading a field raises, the previous commit stands. It is ``saved`` if a snapshot or
        a checkpoint will be made of it."""
        if not state_fields.exported:
            declarations.check_kinds(state_fields)
        for gradients in self._gradients:
            gradients.commit(saved=saved)
        image = survey(state_fields, step, rank, self.image)
        if not state_fields.exported and (self.image is None or image.bulk is not self.image.bulk):
            declarations.check_structure(state_fields, image)
        if self._restless:
            image.owned -= {n for n in image.owned if id(image.tensors[n]) in self._restless}
        stepped_at, self._collectives_at_step = self._collectives_at_step, None
        if stepped_at is not None and stepped_at != torch_private.collectives():
            self._consider_undo(image)
        with self.lock:
            self._before_change()
            image.copy(image.tensors.keys() - image.owned, self.image)
            self._undo = self.image if self._needs_undo else None
            self.image, self._dirty = image, False
            # Ever more rarely, it looks for writes that leave no trace at all.
            self.trust(audit=step > 1 and step.bit_count() == 1)
        self._hook_optimizers(state_fields)
        return image

    def await_rest_of_step(self, state_fields: StateFields) -> None:
        """The code after the commit is about to run."""
        assert self.image is not None
        note_glances(state_fields, self.image)
        self.unfinished = True

    def may_have_changed(self, state_fields: StateFields, *, by_collectives: bool) -> bool:
        """Since the commit. It is cheap, and waits for no GPU."""
        assert self.image is not None
        if self._dirty or any(each.moved for each in self._gradients):
            return True
        return self._detector.touched(by_collectives=by_collectives) or has_moved(
            state_fields, self.image
        )

    def changed_fields(self, state_fields: StateFields) -> list[str]:
        """Since the commit. Copied tensors are compared byte for byte."""
        before = self.image
        assert before is not None
        now = survey(state_fields, before.step, before.rank, before)
        written = [before.name_of(t, False) for t in self._detector.changed(wait_for_gpu=True)]
        found = {before.field_of[name] for name in [*written, *before.outdated(now)] if name}
        found |= {
            name
            for name, item in now.fields.items()
            if _contents(item) != _contents(before.fields.get(name))
        }
        return sorted(found & state_fields.values.keys())

    def amend(self, state_fields: StateFields, *, saved: bool) -> tuple[bool, bool]:
        """Takes what has changed since the commit into it.

        Returns whether anything has, and whether weights have.
        """
        before, intact = self.image, self.intact
        assert before is not None
        now = survey(state_fields, before.step, before.rank, before)
        outdated = before.outdated(now)
        changed = not intact or bool(outdated) or now.fields != before.fields
        if changed or (saved and self.lacks_gradients):
            image = self.commit(state_fields, before.step, before.rank, saved=saved)
            image.metrics, image.recorded = before.metrics, before.recorded
        return changed, not intact or not outdated.isdisjoint(before.weights)

    @property
    def stepped(self) -> bool:
        """Whether an optimizer has stepped since the commit."""
        return self._collectives_at_step is not None

    def trust(self, *, audit: bool = False) -> None:
        """Takes the tensors that are not copied, as they are now, for those of the commit."""
        if (image := self.image) is not None:
            weights = [image.tensors[name] for name in image.weights - image.copied]
            moments = [image.tensors[name] for name in image.owned - image.weights - image.copied]
            self._detector = MutationDetector(
                weights, moments, list(image.live.values()), audit=audit
            )

    def expose(self, tensor: torch.Tensor) -> None:
        """The script is about to make an alias of this tensor."""
        if not self._dirty:
            self._detector.expose(tensor)

    def on_any_step(self, optimizer: Any) -> None:
        """Before the step of any optimizer, a field or not."""
        for name, declared in self._state_fields.declared.items():
            if declared.gradients is not None:
                ours = declared.optimizers(self._state_fields.values[name])
                if not ours or optimizer in ours:
                    declared.gradients.on_optimizer_step()

    @contextlib.contextmanager
    def rewriting_unchanged(self) -> Iterator[None]:
        """For code that writes to weights the values that they have."""
        with self.lock:
            self._before_change()
            intact = self.intact
            try:
                yield
            finally:
                if intact:
                    self.trust()

    def spoil(self) -> None:
        """The live tensors are about to be overwritten."""
        with self.lock:
            self._before_change()
            self._dirty = True

    def roll_back(self, state_fields: StateFields, *, whole: bool) -> None:
        """Returns to the commit; when it is not ``whole``, at least in the PerRank fields."""
        image = self.image
        self._collectives_at_step = None
        if image is None:
            return
        saved = (
            image.fields
            if whole
            else {n: f for n, f in image.own.items() if n in state_fields.per_rank}
        )
        for name in state_fields.values.keys() - image.fields.keys():
            del state_fields.values[name]
        try:
            live = arrange(state_fields, saved, survey(state_fields, image.step, image.rank))
            assign(state_fields, saved, image.values(saved), live)
        finally:
            if whole:
                self.trust()

    def release(self) -> None:
        self.spoil()
        self._hook_optimizers(StateFields())
        self._forget_gradients()
        self.image = self._undo = None
        self._detector, self._state_fields = _NO_WITNESS, StateFields()

    def _forget_gradients(self) -> None:
        while self._gradients:
            self._gradients.pop().release()

    def _changed(self, *, wait_for_gpu: bool) -> list[torch.Tensor]:
        changed = self._detector.changed(wait_for_gpu=wait_for_gpu)
        if self.in_step and not self._dirty:
            self._restless.update(map(id, changed))
        return changed

    def _hook_optimizers(self, state_fields: StateFields) -> None:
        present = [v for v in state_fields.values.values() if fields.kind_of(v) == "optimizer"]
        for optimizer in self._hooks.keys() - present:
            self._hooks.pop(optimizer).remove()
        for optimizer in present:
            if optimizer not in self._hooks:
                self._hooks[optimizer] = optimizer.register_step_pre_hook(self._before_step)

    def _before_step(self, *_: object) -> None:
        with self.lock:
            # First, while a GPU is still busy.
            changed = not self.stepped and self._changed(wait_for_gpu=False)
            self._before_update()
            self._before_change()
            if self.stepped or self.image is None:
                return  # The second optimizer of this step.
            self._collectives_at_step = torch_private.collectives()
            if self._needs_undo and not changed:
                self.image.copy(self.image.owned, self._undo)
                self._detector = _NO_WITNESS
            else:
                self._dirty = True

    def _consider_undo(self, image: FlatState) -> None:
        if self._needs_undo or per_rank.is_divided(self._state_fields, image):
            return
        self._needs_undo = sum(image.tensors[n].nbytes for n in image.owned) <= UNDO_LIMIT_BYTES
        if not self._needs_undo and image.rank == 0:
            warnings.warn(
                "a collective runs between optimizer.step() and state.commit(). A failure there"
                " costs the steps since the last snapshot: move it before the one or after"
                " the other.",
                stacklevel=1,
            )


def _contents(item: Field | None) -> object:
    """Modes are left out: a loop that evaluates after its commit may set them back at its top."""
    return item and (item.tree, item.members)
