"""The steps of one generation: what happens at a commit, and between two of them."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import EllipsisType
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from outlast.drill.hooks import tracing
from outlast.drill.hooks.fingerprints import fingerprint
from outlast.errors import Regroup, StateError, UsageError
from outlast.protocol.messages import (
    Heartbeat,
    InitGroup,
    SnapshotStaged,
    StageSnapshot,
    StateRefused,
    StateRevised,
    Stepped,
    Warn,
)
from outlast.protocol.values import StateVersion
from outlast.worker.checks import declarations, post_commit
from outlast.worker.checks.digest_log import DigestLog
from outlast.worker.checks.unheld import Unheld
from outlast.worker.comm import gpu, torch_private
from outlast.worker.control import Control
from outlast.worker.data import seeding
from outlast.worker.heartbeat import vitals
from outlast.worker.snapshot.staging import Need, Stager
from outlast.worker.state import fields, objects, per_rank
from outlast.worker.state.container import StateFields
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.flattening import survey
from outlast.worker.state.rollback import RollbackState
from outlast.worker.telemetry.metrics import Reading, Recorded, as_number, freeze
from outlast.worker.telemetry.step_timer import StepTimer

current: "Steps | None" = None  # While an @elastic function runs.


class Steps:
    def __init__(
        self,
        state_fields: StateFields,
        form: InitGroup,
        device: torch.device,
        control: Control,
        rollback_state: RollbackState,
        stager: Stager,
        unheld: Unheld,
        *,
        seed: int,
        wait_for_all: bool,
        has_lost_a_peer: Callable[[], bool],
    ) -> None:
        self.state_fields = state_fields
        self.form = form
        self.device = device
        self.pace = StepTimer(device)
        self.active = False
        self.data_loops = 0
        self.uses_data = False
        self.revised = False  # The commit has been amended since any copy of it was made.
        self.reweighted = False  # The last amendment changed weights.
        self.leaving = False  # All ranks park at this boundary, or the script asked to regroup.
        self.recorded: Recorded = {}
        self._control = control
        self._rollback_state = rollback_state
        self._stager = stager
        self._unheld = unheld
        self._loaders = 0  # Those started in this step.
        self._digests = DigestLog(state_fields, form, control.agent)
        self._saved_early = False  # This step was saved before the code after its commit ran.
        self._revision: StageSnapshot | None = None  # It waits for that code.
        self._seed = seed
        self._wait_for_all = wait_for_all
        self._has_lost_a_peer = has_lost_a_peer
        self._tracer = tracing.tracer()
        self._nccl = "nccl" in dist.get_backend()
        self._settled: dict[str, int] | None = None
        self._deferred: Need | None = None
        self._given_rate: float | EllipsisType | None = ...
        self._rate: float | None = None
        self._unreported: deque[tuple[int, Reading]] = deque()
        self._reporting = threading.Lock()

    @property
    def stamp(self) -> StateVersion:
        image = self._rollback_state.image
        return StateVersion(self.form.term, self.form.generation, image.step if image else 0)

    @property
    def relative_rate(self) -> float | None:
        rate = self._rate if isinstance(self._given_rate, EllipsisType) else self._given_rate
        if rate is None:
            return None
        fastest = max(self._control.fastest, rate)
        return rate / fastest if fastest else 1.0

    def begin(self, *, snapshot: bool) -> None:
        self.active = True
        if snapshot:
            self._capture("snapshot")
        self._begin_step()

    def commit(
        self,
        metrics: Mapping[str, Any] | None,
        *,
        checkpoint: bool,
        rate: float | EllipsisType | None,
        regroup: bool,
    ) -> bool:
        form, control = self.form, self._control
        post_commit.forget()
        given = {} if metrics is None else freeze(metrics)
        self._given_rate = rate if rate is None or rate is ... else _checked_rate(rate)
        self.start_deferred_capture()
        self.settle(surely=not self._rollback_state.stepped)
        self.pace.end_step()
        self.state_fields.unapplied.clear()
        for attributes in self.state_fields.attributes() if regroup else ():
            attributes.wrapped = None  # The script asks for a wrapper of the model as it is now.
        with (
            self._rollback_state.lock
        ):  # A reminder must not see the one step counted and not the other.
            step = self.state_fields.step + 1
            image = self._rollback_state.commit(
                self.state_fields, step, form.rank, saved=checkpoint
            )
            image.metrics, image.recorded, self.recorded = given, self.recorded, {}
            self.state_fields.step = step
            self._rollback_state.in_step = self.revised = self._saved_early = False
            self._rollback_state.unfinished = False
            if self.data_loops:
                self._rollback_state.await_rest_of_step(self.state_fields)
        self._refuse_the_unrestorable(image)
        control.agent.publish_step(step)
        purposes = control.pass_boundary()
        reading = Reading(image.recorded, given if form.rank == 0 else {})
        self._unreported.append((step, reading))
        if step == form.step + 1:
            control.send(Stepped(form.generation, step))
            self._stager.prepare(
                image, form.world_size, per_rank.own_fields(self.state_fields, image)
            )
        self.leaving |= regroup or "park" in purposes
        if self._tracer is not None:
            self._trace(self._tracer, step)
        if self._wait_for_all:
            dist.barrier()
        if "checkpoint" in purposes or _is_multiple(step, form.checkpoint_steps):
            self._deferred = "periodic"
        elif "snapshot" in purposes or _is_multiple(step, form.snapshot_steps):
            self._deferred = "snapshot"
        durable = self._checkpoint() if checkpoint else True
        if not self.data_loops:
            if (self.leaving or self._deferred) and self._rollback_state.lacks_gradients:
                self.amend()
            self._go_on(more=True)
            if step.bit_count() == 1:
                post_commit.watch(self._rollback_state, self.state_fields)
        return durable

    def between_steps(self, *, more: bool) -> None:
        """The code after a commit has run. If ``more`` steps follow, here is where to leave."""
        rollback_state = self._rollback_state
        post_commit.forget()
        if (
            not rollback_state.in_step
        ):  # That code is not run again, so what it did belongs to the commit.
            changed = False
            collectives = torch_private.collectives() != self._settled
            if (
                self.leaving
                or self._deferred
                or rollback_state.may_have_changed(self.state_fields, by_collectives=collectives)
            ):
                changed = self.amend()
                rollback_state.trust()
            if self._saved_early:
                self._control.forget_saved(self.stamp)
            with rollback_state.lock:
                rollback_state.unfinished = False
                revision, self._revision = self._revision, None
            if revision is not None:
                self.on_capture_order(revision)
            elif changed and self._saved_early and not self.leaving:
                self._save_again()
            self._saved_early = False
        self._go_on(more=more)

    def _go_on(self, *, more: bool) -> None:
        if (image := self._rollback_state.image) is not None:
            self._digests.add(image)
        self.start_deferred_capture()
        if more and (self.leaving or self._control.interrupted):
            raise Regroup
        if more:
            self._begin_step()

    def amend(self) -> bool:
        """Returns whether anything has changed since the commit."""
        self.settle()
        saved = self.leaving or self._deferred is not None or not self.active
        changed, reweighted = self._rollback_state.amend(self.state_fields, saved=saved)
        self.reweighted = reweighted or (self.reweighted and self.revised)
        self.revised |= changed
        return changed

    def finish(self) -> None:
        """Takes the state as the function left it, unless it walked out of a step it had begun."""
        rollback_state = self._rollback_state
        self.settle()
        if self.uses_data and rollback_state.in_step and rollback_state.intact:
            return
        for attributes in self.state_fields.attributes():
            attributes.held = True  # A reopened run goes on from the end of the loop.
        self.active = False
        try:
            declarations.check_kinds(self.state_fields)
            declarations.check_structure(
                self.state_fields, survey(self.state_fields, 0, 0, rollback_state.image)
            )
        except StateError as error:  # The function has merged adapters, say, to export the model.
            self.state_fields.exported = True
            why = str(error).partition(". ")[0]
            self.warn(f"the last checkpoint can be read, but not trained on: {why}")
        if self.amend() and rollback_state.image is not None:
            rollback_state.image.compared = False
        rollback_state.unfinished = False

    @contextlib.contextmanager
    def starting_loader(self) -> Iterator[None]:
        """A function that is entered again starts its loader in a step where an undisturbed one
        does not. That must not use up the step's random numbers."""
        self._loaders += 1
        with seeding.host_state_kept():
            seeding.seed_host(
                self._seed, self.state_fields.step, self.form.rank, "loader", self._loaders
            )
            yield

    def warn(self, text: str) -> None:
        self._control.send(Warn(text))

    def on_differ(self, names: list[str]) -> None:
        """From another thread."""
        if (image := self._rollback_state.image) is None:
            return
        news = per_rank.notice(self.state_fields, image, names)
        if reason := per_rank.refusal(self.state_fields, image, resizable=self.form.resizable):
            self._control.send(StateRefused(reason))
        elif news and self.form.rank == 0:
            self.warn(per_rank.news_of(news))

    def start_deferred_capture(self) -> None:
        """Not at the commit itself: the code after it may swap weights in and out, unseen."""
        need, self._deferred = self._deferred, None
        if need is not None:
            self._capture(need)

    def check_interruption(self) -> None:
        if self._control.broken:
            raise Regroup

    def settle(self, *, surely: bool = True) -> None:
        """Raises ``Regroup`` unless the collectives so far are known to have succeeded.

        It comes before all that cannot be undone. A script may have swallowed gloo's error, and
        aborting NCCL lets the queued kernels run on unreduced gradients. Unless ``surely``, it
        trusts the count of collectives, which leaves out NCCL's sends.
        """
        entered = torch_private.collectives()
        if entered == self._settled and not (surely and self._nccl):
            return
        if self._nccl:
            on_gpu = self.device.type == "cuda"
            torch.cuda.current_stream(self.device if on_gpu else None).synchronize()
        if self._control.broken or self._has_lost_a_peer():
            raise Regroup
        self._settled = entered

    def on_capture_order(self, order: StageSnapshot) -> None:
        """From another thread."""
        gpu.spare_graph_captures()
        with self._rollback_state.lock:
            if self._stager.last == order.stamp:
                return
            image = self._rollback_state.image
            if self.stamp != order.stamp.state or image is None or not self._rollback_state.intact:
                if order.stamp.copy or not self._control.plan(order.stamp.step, "checkpoint"):
                    self._decline(order, "had gone on; pass checkpoint=True on every rank")
            elif order.revision and self._rollback_state.unfinished:
                self._revision = order
            elif (
                own := per_rank.own_fields(self.state_fields, image)
            ) and order.parts < self.form.world_size:
                self._decline(order, f"has its own {min(own)}, and another rank's is lost")
            else:
                self._deferred = None
                self._saved_early |= self._rollback_state.unfinished and not order.stamp.copy
                self._stager.start(self._rollback_state, self._seed, order, "must", own)

    def _decline(self, order: StageSnapshot, why: str) -> None:
        problem = f"rank {self.form.rank} {why}"
        self._control.send(SnapshotStaged(order.stamp, order.part, order.durable, problem))

    def enrich(self, pulse: Heartbeat, *, last: bool = False) -> Heartbeat:
        """From another thread. Only the ``last`` waits for a GPU: silence is taken for a hang."""
        steps, digests = [], []
        # A broken CUDA context is for the training thread to report.
        with self._reporting, contextlib.suppress(RuntimeError):
            self._rate = self.pace.rate()
            while self._unreported and (last or self._unreported[0][1].ready):
                step, reading = self._unreported.popleft()
                steps.append((step, *reading.read()))
            digests = self._digests.take(last=last)
        return msgspec.structs.replace(
            pulse,
            step=self.state_fields.step,
            generation=self.form.generation,
            rate=self._rate if isinstance(self._given_rate, EllipsisType) else self._given_rate,
            recorded=steps,
            digests=digests,
        )

    def _refuse_the_unrestorable(self, image: FlatState) -> None:
        state_fields = self.state_fields
        self._unheld.check(state_fields, image)
        if image.step.bit_count() == 1:
            for name, declared in state_fields.declared.items():
                objects.rehearse(name, state_fields.values[name], declared.blank, declared.settings)

    def _save_again(self) -> None:
        # A peer that has gone on waits for us on its GPU, where nothing can be read meanwhile.
        self._control.send(StateRevised(self.stamp, waits=not self._nccl))
        if self._nccl:
            return
        with vitals.saving():
            if self._control.await_saved(self.stamp) is None:
                raise Regroup

    def _begin_step(self) -> None:
        self._rollback_state.in_step, self._loaders = True, 0
        if not self.data_loops:
            seeding.seed_step(self._seed, self.state_fields.step, self.form.rank)
        self.pace.begin_step()

    def _trace(self, tracer: tracing.Tracer, step: int) -> None:
        rank, prints = self.form.rank, {}
        for name, value in self.state_fields.values.items():
            kind = fields.kind_of(value)
            state = fields.read(name, value, kind)
            if kind == "module" and rank and name not in self.state_fields.per_rank:
                # Rank 0's buffers win, so this rank's may well differ after a failure.
                state = {key: t for key, t in state.items() if isinstance(t, torch.nn.Parameter)}
            prints[name] = fingerprint(state, rank=rank)
        tracer.note("state", step, (rank, self.form.world_size), prints, last=tracer.ends_at(step))

    def _checkpoint(self) -> bool:
        self._deferred, self._saved_early = None, bool(self.data_loops)
        with vitals.saving():
            self._capture("must")
            saved = self._control.await_saved(self.stamp)
        if saved is None:  # The code after this commit may count on the checkpoint.
            raise Regroup
        self._saved_early &= saved.problem is None
        return saved.problem is None

    def _capture(self, need: Need) -> None:
        form, rollback_state = self.form, self._rollback_state
        with rollback_state.lock:
            if self._stager.last != self.stamp and rollback_state.image is not None:
                declarations.check_structure(self.state_fields, rollback_state.image)
                durable, self.revised = need != "snapshot", False
                order = StageSnapshot(self.stamp, form.rank, form.world_size, durable)
                own = per_rank.own_fields(self.state_fields, rollback_state.image)
                self._stager.start(rollback_state, self._seed, order, need, own)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _checked_rate(rate: Any) -> float:
    number = float(as_number("rate", rate))
    if not 0 <= number < math.inf:
        raise UsageError(f"rate must be a finite number that is not negative, and is {number}")
    return number
