"""The one owner of a worker's last commit.

A commit copies everything except the tensors that an optimizer owns. Those are most of the bytes,
and they change only in the optimizer's step. So the commit is in one of two conditions:

    clean -- mark_dirty(): an optimizer steps, or a restore begins --> dirty
    dirty -- commit(), amend() or replace() -------------------------> clean

While it is clean, the worker can roll back to the commit, and other threads can save it. While it
is dirty, an interrupted worker must get its state from a peer or a snapshot.

Only the training thread changes it. Another thread holds ``lock`` while it looks, and no commit
and no optimizer step can start meanwhile. To go on reading tensors after it releases the lock, it
calls ``lend``. Every change then waits until the loan is released.
"""

import contextlib
import enum
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outlast.checkpoints.shards import Field
from outlast.protocol.values import Metrics
from outlast.worker.fields import kinds
from outlast.worker.fields.gradients import Gradients
from outlast.worker.pytorch import gpu, tensors, torch_private
from outlast.worker.state import per_rank, structure
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.flattening import flatten, has_changed, note_fingerprints
from outlast.worker.state.load_state import arrange, assign
from outlast.worker.state.loan import StateLoan
from outlast.worker.state.mutations import MutationDetector
from outlast.worker.state.state_fields import StateFields

# If a script runs a collective while dirty, one failure can catch every rank dirty at once. When
# its optimizers own no more than this, each step copies their tensors instead, and stays clean.
UNDO_LIMIT_BYTES = 256 * 2**20
_NO_DETECTOR = MutationDetector([], [], [])


class Phase(enum.Enum):
    """Where the training loop is, relative to the last commit."""

    IN_STEP = enum.auto()
    # In a loop over ``Data``, the code between a commit and the next batch is running. A resume
    # does not run that code again, so what it changes will be added to the commit.
    POST_COMMIT = enum.auto()
    BETWEEN_STEPS = enum.auto()


class CommittedState:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.flat: FlatState | None = None
        self.phase = Phase.IN_STEP
        self.ready: gpu.Marks = {}  # Once they are reached, any stream can read the commit.
        self._fields = StateFields()
        self._dirty = False
        self._loans: list[StateLoan] = []
        self._detector = _NO_DETECTOR
        # The ids of optimizer-owned tensors that also change outside its step. Commits copy these.
        self._mutated: set[int] = set()
        self._hooks: dict[torch.optim.Optimizer, Any] = {}
        self._before_update: Callable[[], None] | None = None
        self._gradients: list[Gradients] = []
        self._collectives_at_step: dict[str, int] | None = None
        self._needs_undo = False
        self._undo: FlatState | None = None  # An earlier commit, whose copies' memory is reused.

    # For any thread. All but the training thread hold ``lock``.

    def is_clean(self) -> bool:
        """Whether the tensors still have the values of the commit. It may wait for a GPU."""
        return self.flat is not None and not self._dirty and not self._written(wait_for_gpu=True)

    def lend(self) -> StateLoan:
        """Lets another thread read the commit. The caller holds ``lock``."""
        assert self.flat is not None
        self._loans.append(StateLoan(self.flat, self._is_still_clean))
        return self._loans[-1]

    def _is_still_clean(self) -> bool:
        """It looks from a side stream first, since the training's may be stuck in a collective.

        There a checksum that is still queued would pass for a change, so a no is checked again.
        """
        with gpu.side_stream(self.ready, "snapshot"):
            unchanged = not self._dirty and not self._detector.changed(wait_for_gpu=True)
        return unchanged or self.is_clean()

    # Questions of the training thread.

    def is_resumable(self) -> bool:
        """Whether going on from the commit is the same as never having been interrupted."""
        return (
            self.phase is not Phase.POST_COMMIT
            and all(each.is_complete() for each in self._gradients)
            and self.is_clean()
        )

    @property
    def lacks_gradients(self) -> bool:
        """Whether the commit left out gradients that the next step might still add to."""
        return any(each.unknown and not each.kept for each in self._gradients)

    @property
    def optimizer_has_stepped(self) -> bool:
        return self._collectives_at_step is not None

    def may_have_changed(self, *, by_collectives: bool) -> bool:
        """Whether a field may have changed since the commit. It is cheap, and waits for no GPU."""
        assert self.flat is not None
        if self._dirty or any(each.changed for each in self._gradients):
            return True
        touched = self._detector.touched(by_collectives=by_collectives)
        return touched or has_changed(self._fields, self.flat)

    def changed_fields(self) -> list[str]:
        """The fields that have changed since the commit, compared byte for byte where copied."""
        before = self.flat
        assert before is not None
        now = flatten(self._fields, before.step, before.rank, before)
        written = [before.name_of(t, False) for t in self._detector.changed(wait_for_gpu=True)]
        found = {before.field_of[name] for name in [*written, *before.outdated(now)] if name}
        found |= {
            name
            for name, item in now.fields.items()
            if _contents(item) != _contents(before.fields.get(name))
        }
        return sorted(found & self._fields.values.keys())

    # Transitions, on the training thread.

    def track(self, state_fields: StateFields) -> None:
        """Takes over a state that has just been declared."""
        self._forget_gradients()
        self._fields = state_fields
        self._gradients = [d.gradients for d in state_fields.declared.values() if d.gradients]
        for value in state_fields.values.values():
            for module in value.modules() if isinstance(value, torch.nn.Module) else ():
                if getattr(module, "max_norm", None) is not None:  # Its forward pass writes.
                    self._mutated.update(map(id, module.parameters(recurse=False)))

    def begin_step(self) -> None:
        self.phase = Phase.IN_STEP

    def commit(
        self, metrics: Metrics, recorded: dict[str, Any], *, saved: bool, post_commit: bool
    ) -> FlatState:
        """Ends a step. If reading a field raises, the previous commit stands.

        ``saved`` says that a snapshot will be made of it. ``post_commit`` says that code follows
        which still belongs to this step.
        """
        with self.lock:  # Another thread must see the new step, tensors and phase together.
            assert self.flat is not None
            flat = self._take(self._fields.step + 1, self.flat.rank, saved=saved)
            flat.metrics, flat.recorded = metrics, recorded
            self.phase = Phase.BETWEEN_STEPS
            if post_commit:
                note_fingerprints(self._fields, flat)
                self.phase = Phase.POST_COMMIT
        return flat

    def amend(self, *, saved: bool) -> tuple[bool, bool]:
        """Adds to the commit what has changed since.

        Returns whether anything had changed, and whether weights had.
        """
        before, clean = self.flat, self.is_clean()
        assert before is not None
        now = flatten(self._fields, before.step, before.rank, before)
        outdated = before.outdated(now)
        changed = not clean or bool(outdated) or now.fields != before.fields
        if changed or (saved and self.lacks_gradients):
            with self.lock:
                flat = self._take(before.step, before.rank, saved=saved)
                flat.metrics, flat.recorded = before.metrics, before.recorded
        return changed, not clean or not outdated.isdisjoint(before.weights)

    def end_post_commit(self) -> None:
        with self.lock:
            if self.phase is Phase.POST_COMMIT:
                self.phase = Phase.BETWEEN_STEPS

    def replace(self, step: int, rank: int, reported: tuple[Metrics, dict[str, Any]]) -> FlatState:
        """Makes the live state the commit of ``step``, after a restore or a step that failed."""
        with self.lock:
            flat = self._take(step, rank, saved=False)
            flat.metrics, flat.recorded = reported
            self.end_post_commit()
        return flat

    def mark_dirty(self) -> None:
        """Call it before the live tensors are overwritten."""
        with self.lock:
            self._await_readers()
            self._dirty = True

    def roll_back(self, *, only_per_rank: bool) -> None:
        """Puts the commit back into the live state.

        A commit that is not resumable still gives back its ``PerRank`` fields, which no peer has.
        """
        flat, state_fields = self.flat, self._fields
        self._collectives_at_step = None
        if flat is None:
            return
        saved = flat.fields
        if only_per_rank:
            saved = {name: item for name, item in flat.own.items() if name in state_fields.per_rank}
        for name in state_fields.values.keys() - flat.fields.keys():
            del state_fields.values[name]
        try:
            live = arrange(state_fields, saved, flatten(state_fields, flat.step, flat.rank))
            assign(state_fields, saved, flat.values(saved), live)
        finally:
            if not only_per_rank:
                self.reset_detector()

    @contextlib.contextmanager
    def rewriting_unchanged(self) -> Iterator[None]:
        """For code that overwrites weights with the values that they already have."""
        with self.lock:
            self._await_readers()
            clean = self.is_clean()
            try:
                yield
            finally:
                if clean:
                    self.reset_detector()

    def reset_detector(self, *, audit: bool = False) -> None:
        """From now on, only later writes to the tensors count as changes since the commit."""
        if (flat := self.flat) is not None:
            weights = [flat.tensors[name] for name in flat.weights - flat.copied]
            moments = [flat.tensors[name] for name in flat.owned - flat.weights - flat.copied]
            copied = list(flat.live.values())
            self._detector = MutationDetector(weights, moments, copied, audit=audit)
            self.ready = gpu.mark(flat.tensors.values())

    def release(self) -> None:
        """Drops the commit and all references to the state, so that their memory is freed."""
        self.mark_dirty()
        self._fields = StateFields()
        self._hook_optimizers()
        self._forget_gradients()
        self.flat = self._undo = None
        self._detector = _NO_DETECTOR

    # Hooks into the script.

    @contextlib.contextmanager
    def before_optimizer_steps(self, call: Callable[[], None]) -> Iterator[None]:
        """``call`` runs at the last moment at which the commit is clean, and without ``lock``."""
        self._before_update = call
        try:
            yield
        finally:
            self._before_update = None

    def on_alias(self, tensor: torch.Tensor) -> None:
        """The script is about to make an alias of this tensor."""
        if not self._dirty:
            self._detector.on_alias(tensor)

    def on_any_step(self, optimizer: Any) -> None:
        """Any optimizer is about to step, whether it is a field or not."""
        for name, declared in self._fields.declared.items():
            if declared.gradients is not None:
                ours = declared.optimizers(self._fields.values[name])
                if not ours or optimizer in ours:
                    declared.gradients.on_optimizer_step()

    def _on_field_step(self, *_: object) -> None:
        with self.lock:
            # This check comes first, so that it overlaps with the work that a GPU still has queued.
            written = not self.optimizer_has_stepped and self._written(wait_for_gpu=False)
        if self._before_update is not None:
            self._before_update()  # It may wait for ever, and the commit must then be handed over.
        with self.lock:
            self._await_readers()
            if self.optimizer_has_stepped or self.flat is None:
                return  # Another optimizer has already stepped since the commit.
            self._collectives_at_step = torch_private.collectives()
            if self._needs_undo and not written:
                self.flat.copy(self.flat.owned, self._undo)
                self._detector, self.ready = _NO_DETECTOR, gpu.mark(self.flat.tensors.values())
            else:
                self.mark_dirty()

    def _take(self, step: int, rank: int, *, saved: bool) -> FlatState:
        """The only way to become clean. The caller holds ``lock``."""
        state_fields, before = self._fields, self.flat
        if not state_fields.exported:
            structure.check_kinds(state_fields)
        for gradients in self._gradients:
            gradients.commit(saved=saved)
        flat = flatten(state_fields, step, rank, before)
        if not state_fields.exported and (before is None or flat.cache is not before.cache):
            structure.check_structure(state_fields, flat)
        if self._mutated:
            flat.owned -= {name for name in flat.owned if id(flat.tensors[name]) in self._mutated}
        stepped_at, self._collectives_at_step = self._collectives_at_step, None
        if stepped_at is not None and stepped_at != torch_private.collectives():
            self._consider_undo(flat)
        self._await_readers()  # The copies below reuse the memory of the previous commit's.
        flat.copy(flat.tensors.keys() - flat.owned, before)
        self._undo = before if self._needs_undo else None
        self.flat, self._dirty, state_fields.step = flat, False, step
        # At steps 2, 4, 8 and so on, checksums look for writes that leave no other trace.
        self.reset_detector(audit=step > 1 and step.bit_count() == 1)
        self._hook_optimizers()
        return flat

    def _await_readers(self) -> None:
        while self._loans:
            self._loans[-1].wait()
            self._loans.pop()

    def _written(self, *, wait_for_gpu: bool) -> list[torch.Tensor]:
        written = self._detector.changed(wait_for_gpu=wait_for_gpu)
        if written and self.phase is Phase.IN_STEP and not self._dirty:
            self._mutated.update(map(id, written))
        return written

    def _forget_gradients(self) -> None:
        while self._gradients:
            self._gradients.pop().release()

    def _hook_optimizers(self) -> None:
        present = [v for v in self._fields.values.values() if kinds.kind_of(v) == "optimizer"]
        for optimizer in self._hooks.keys() - present:
            self._hooks.pop(optimizer).remove()
        for optimizer in present:
            if optimizer not in self._hooks:
                hook = torch_private.never_compiled(self._on_field_step)
                self._hooks[optimizer] = optimizer.register_step_pre_hook(hook)

    def _consider_undo(self, flat: FlatState) -> None:
        irreplaceable = (
            per_rank.is_divided(self._fields, flat) and not flat.partition.steps_together
        )
        if self._needs_undo or irreplaceable:
            return
        owned = (tensors.local(flat.tensors[name]).nbytes for name in flat.owned)
        self._needs_undo = sum(owned) <= UNDO_LIMIT_BYTES
        if not self._needs_undo and flat.rank == 0:
            warnings.warn(
                "a collective runs between optimizer.step() and state.commit(). A failure there"
                " costs the steps since the last snapshot: move it before the one or after"
                " the other.",
                stacklevel=1,
            )


def _contents(item: Field | None) -> object:
    """Leaves out train and eval modes, which a loop may switch after its commit and back later."""
    return item and (item.tree, item.members)
