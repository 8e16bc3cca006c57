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

from outlast.worker import fields, torch_private
from outlast.worker.fitting import arrange, assign
from outlast.worker.image import Image
from outlast.worker.state import Holdings
from outlast.worker.survey import survey
from outlast.worker.witness import Witness

# A script that runs a collective while dirty could lose all whole states at once. If its optimizer
# owns no more than this, it pays for a copy in each step instead.
UNDO_LIMIT_BYTES = 256 * 2**20


class Keeper:
    def __init__(
        self, before_change: Callable[[], None], before_update: Callable[[], None]
    ) -> None:
        """Both run holding ``lock``: one before any tensor of the image is written, and the other
        ahead of that in an optimizer's step."""
        self._before_update = before_update
        self._before_change = before_change
        self.lock = threading.RLock()
        self.image: Image | None = None
        self.in_step = True  # False from a commit until ``Data`` gives the next batch.
        self._dirty = False
        self._witness = Witness([])
        self._restless: set[int] = set()  # Owned parameters seen to change outside the step.
        self._hooks: dict[torch.optim.Optimizer, Any] = {}
        self._collectives_at_step: dict[str, int] | None = None
        self._needs_undo = False
        self._undo: Image | None = None

    @property
    def whole(self) -> bool:
        return self.image is not None and not self._dirty and not self._changed(wait_for_gpu=True)

    def watch(self, holdings: Holdings) -> None:
        for value in holdings.values.values():
            for module in value.modules() if isinstance(value, torch.nn.Module) else ():
                if getattr(module, "max_norm", None) is not None:  # It writes in its forward pass.
                    self._restless.update(map(id, module.parameters(recurse=False)))

    def commit(self, holdings: Holdings, step: int, rank: int) -> Image:
        """If reading a field raises, the previous commit stands."""
        image = survey(holdings, step, rank, self.image)
        if self._restless:
            image.owned -= {n for n in image.weights if id(image.tensors[n]) in self._restless}
        stepped_at, self._collectives_at_step = self._collectives_at_step, None
        if stepped_at is not None and stepped_at != torch_private.collectives():
            self._consider_undo(image)
        with self.lock:
            self._before_change()
            image.copy(image.tensors.keys() - image.owned, self.image)
            self._undo = self.image if self._needs_undo else None
            self.image, self._dirty = image, False
            self.trust()
        self._hook_optimizers(holdings)
        return image

    def amend(self, holdings: Holdings) -> bool:
        """Takes what has changed since the commit into it. Returns whether anything has."""
        before, whole = self.image, self.whole
        assert before is not None
        now = survey(holdings, before.step, before.rank, before)
        if whole and (now.shared, now.own) == (before.shared, before.own) and before.equals(now):
            return False
        image = self.commit(holdings, before.step, before.rank)
        image.metrics, image.recorded = before.metrics, before.recorded
        return True

    @property
    def stepped(self) -> bool:
        """Whether an optimizer has stepped since the commit."""
        return self._collectives_at_step is not None

    def trust(self) -> None:
        """Takes the owned weights as they are now for those of the commit."""
        image = self.image
        weights = [image.tensors[n] for n in image.weights - image.copied] if image else []
        self._witness = Witness(weights)

    @contextlib.contextmanager
    def rewriting_unchanged(self) -> Iterator[None]:
        """For code that writes to weights the values that they have."""
        with self.lock:
            self._before_change()
            whole = self.whole
            try:
                yield
            finally:
                if whole:
                    self.trust()

    def drop_shared(self) -> None:
        """Lets go of all but the PerRank fields."""
        self.spoil()
        self._hook_optimizers(Holdings())
        self._witness, self._undo = Witness([]), None
        if image := self.image:
            image.tensors = {name: image.tensors[name] for name in image.private}
            image.weights &= image.private
            image.bulk = None

    def spoil(self) -> None:
        """The live tensors are about to be overwritten."""
        with self.lock:
            self._before_change()
            self._dirty = True

    def roll_back(self, holdings: Holdings) -> None:
        """Returns to the commit; when it is not whole, at least in the PerRank fields."""
        image, whole = self.image, self.whole
        self._collectives_at_step = None
        if image is None:
            return
        saved = image.shared | image.own if whole else image.own
        try:
            if whole:
                arrange(holdings, saved, exactly=True)
            assign(holdings, saved, image.values(saved))
        finally:
            if whole:
                self.trust()
        for name in holdings.values.keys() - image.shared.keys() - image.own.keys():
            del holdings.values[name]

    def release(self) -> None:
        self._hook_optimizers(Holdings())
        self.image = self._undo = None
        self._witness = Witness([])

    def _changed(self, *, wait_for_gpu: bool) -> list[torch.Tensor]:
        changed = self._witness.changed(wait_for_gpu=wait_for_gpu)
        if self.in_step and not self._dirty:
            self._restless.update(map(id, changed))
        return changed

    def _hook_optimizers(self, holdings: Holdings) -> None:
        present = [v for v in holdings.values.values() if fields.kind_of(v) == "optimizer"]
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
                self._witness = Witness([])
            else:
                self._dirty = True

    def _consider_undo(self, image: Image) -> None:
        if self._needs_undo or image.sharded:
            return
        self._needs_undo = sum(image.tensors[n].nbytes for n in image.owned) <= UNDO_LIMIT_BYTES
        if not self._needs_undo and image.rank == 0:
            warnings.warn(
                "a collective runs between optimizer.step() and state.commit(). A failure there"
                " costs the steps since the last snapshot: move it before the one or after"
                " the other.",
                stacklevel=1,
            )
