"""The steps of one generation: what happens at a commit, and between two commits."""

import contextlib
import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from types import EllipsisType
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist

from outlast.errors import Regroup, StartOver, StateError, UsageError
from outlast.protocol.messages import Heartbeat, InitGroup, ShardHeld, StateRefused, Stepped, Warn
from outlast.worker.checks import data_mesh, post_commit
from outlast.worker.checks.digest_log import DigestLog
from outlast.worker.checks.missing_fields import MissingFieldCheck
from outlast.worker.comm import updates
from outlast.worker.elastic_client import ElasticClient
from outlast.worker.fields import objects
from outlast.worker.guard.step_guard import GuardSetup, StepGuard
from outlast.worker.invariant.audits import Soundness
from outlast.worker.invariant.passes import Passes
from outlast.worker.pytorch import gpu, meshes, patches, pipelines, torch_private
from outlast.worker.snapshot.peer_transfer import Exchange
from outlast.worker.snapshot.saver import CommitSaver
from outlast.worker.snapshot.staging import Stager
from outlast.worker.state import initial, per_rank, placement, seeding, structure
from outlast.worker.state.committed import CommittedState, Phase
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.flattening import flatten
from outlast.worker.state.state_fields import StateFields
from outlast.worker.telemetry.metrics import Alike, PendingMetrics, Recorded, as_number, freeze
from outlast.worker.telemetry.step_timer import StepTimer

_running: "Steps | None" = None


def running() -> "Steps | None":
    """The steps of the ``@elastic`` function that is running, for ``Data`` and ``ddp`` to find."""
    return _running


class Steps:
    """Its methods are for the training thread, unless they say otherwise."""

    def __init__(
        self,
        state_fields: StateFields,
        spec: InitGroup,
        device: torch.device,
        client: ElasticClient,
        committed: CommittedState,
        stager: Stager,
        missing_fields: MissingFieldCheck,
        *,
        seed: int,
        guard: GuardSetup,
        wait_for_all: bool,
        has_lost_a_peer: Callable[[], bool],
        trial: initial.Trial,
        mesh_dimensions: Collection[str],
        steps_together: bool,
        soundness: Soundness,
    ) -> None:
        self.state_fields = state_fields
        self.spec = spec
        self.device = device
        self.timer = StepTimer(device)
        self.saver = CommitSaver(state_fields, spec, client, committed, stager, seed)
        self.passes: Passes | None = None
        if state_fields.is_invariant:
            self.passes = Passes(
                state_fields, spec, device, client, committed, self.timer, soundness,
                on_sent=lambda total: self.guard.evidence.note(total),
            )  # fmt: skip
        self.check_interruption = client.check_interruption
        self.active = False  # The function is running, and its commits count.
        self.data_loops = 0  # How many loops over a ``Data`` field are open.
        self.leaving = False  # All ranks quiesce after this step, or the script asked to regroup.
        self._client = client
        self._committed = committed
        self._stager = stager
        self._missing_fields = missing_fields
        self._seed, self._seed_rank = seed, 0 if self.passes else spec.rank
        self._wait_for_all = wait_for_all
        self._has_lost_a_peer = has_lost_a_peer
        self._trial = trial
        self._mesh_dimensions = mesh_dimensions
        self._steps_together = steps_together
        self._agreed = False  # All ranks are to complete this step.
        self._exchange = Exchange(lambda: client.broken)
        self._uses_data = False
        self._recorded: Recorded = {}
        self._loaders_in_step = 0
        self._digests = DigestLog(state_fields, spec, client.agent)
        self._drill = _drill_hooks()
        self._nccl = gpu.group_uses_nccl()
        self._synced_collectives: dict[str, int] | None = None
        self._given_rate: float | EllipsisType | None = ...
        self._measured_rate: float | None = None
        self._unreported: deque[tuple[int, PendingMetrics]] = deque()
        self._reporting = threading.Lock()
        self.guard = StepGuard(guard, self, client, committed)

    @property
    def in_trial(self) -> bool:
        """Whether this step's gradients will show whose first weights the ranks keep."""
        return self._trial.pending

    @property
    def relative_rate(self) -> float | None:
        if (rate := self._rate) is None:
            return None
        fastest = max(self._client.fastest_rate, rate)
        return rate / fastest if fastest else 1.0

    @property
    def _rate(self) -> float | None:
        given = self._given_rate
        if not isinstance(given, EllipsisType):
            return given
        # A slow rank that has been given fewer micro-batches is still slow.
        rate = self._measured_rate
        return rate * self.passes.load if rate and self.passes else rate

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """The training function runs inside this block."""
        global _running
        try:
            with (
                patches.work_wait_wrapped(self._wrap_wait),
                patches.loaders_started_in(self._starting_loader),
                self.guard.watching(),
                pipelines.inference_hidden(self.spec.step),
                self._committed.before_optimizer_steps(self.prepare_update),
                self.passes.running() if self.passes else contextlib.nullcontext(),
            ):
                _running, self.active = self, True
                if self.spec.snapshot_first and not self._trial.pending:
                    self.saver.stage("snapshot")
                self._begin_step()
                yield
        finally:
            _running, self.active = None, False
            self.saver.stage_if_due()
            self._stager.finish()

    @contextlib.contextmanager
    def data_loop(self) -> Iterator[None]:
        """Inside a loop over ``Data``, a step ends at ``between_steps`` and not at its commit."""
        if not self._uses_data:
            data_mesh.check(self.state_fields, self._mesh_dimensions)
        self.data_loops, self._uses_data = self.data_loops + 1, True
        try:
            yield
        finally:
            self.data_loops -= 1

    def record(self, name: str, value: torch.Tensor | float) -> None:
        if self.passes is not None and self.passes.noted is not None:
            self.passes.noted.setdefault(name, []).append(value)
        else:
            self._recorded.setdefault(name, Alike() if self.passes else []).append(value)

    def commit(
        self,
        metrics: Mapping[str, Any] | None,
        *,
        checkpoint: bool,
        rate: float | EllipsisType | None,
        regroup: bool,
    ) -> bool:
        spec, client, committed, saver = self.spec, self._client, self._committed, self.saver
        if self.passes is not None:
            self.passes.before_commit()
        post_commit.forget()
        given = {} if metrics is None else freeze(metrics)
        self._given_rate = rate if rate is None or rate is ... else _checked_rate(rate)
        saver.stage_if_due()
        self.guard.before_commit()
        self.sync_collectives(always=not committed.optimizer_has_stepped)
        self.guard.judge()
        self._agree_on_step()
        self.guard.on_commit()
        if self.guard.skipping:
            self._recorded = {}
        self.timer.end_step()
        self.state_fields.unapplied.clear()
        for attributes in self.state_fields.attributes() if regroup else ():
            attributes.wrapped = None  # The next DDP wrapper is for the model as it is now.
        with committed.lock:  # A save that starts right after the commit must not be forgotten.
            flat = committed.commit(
                given, self._recorded, saved=checkpoint, post_commit=bool(self.data_loops)
            )
            saver.on_commit()
        step, self._recorded, self._agreed = flat.step, {}, False
        self.guard.after_commit()
        self._check_restorable(flat)
        client.agent.publish_step(step)
        purposes = client.pass_boundary()
        if spec.rank == 0:
            client.time_step(step)
        self._unreported.append(
            (step, PendingMetrics(flat.recorded, given if spec.rank == 0 else {}))
        )
        if step == spec.step + 1:
            self._report_shard(flat)
            client.send(Stepped(spec.generation, step))
            own = per_rank.own_fields(self.state_fields, flat)
            self._stager.prepare(flat, spec.world_size, own)
        self.leaving |= regroup or "quiesce" in purposes
        if self.guard.ends_split and meshes.pipelining_is_imported():
            self.leaving = True  # A stage keeps the shapes of its first micro-batch.
        if self._drill is not None:
            self._drill.trace_commit(self.state_fields, spec)
        if self._wait_for_all:
            dist.barrier()
        if "checkpoint" in purposes or _is_multiple(step, spec.checkpoint_steps):
            saver.schedule("periodic")
        elif "snapshot" in purposes:
            saver.schedule("snapshot")
        durable = saver.checkpoint() if checkpoint else True
        if not self.data_loops:
            if (self.leaving or saver.is_due) and committed.lacks_gradients:
                self._amend()
            self._end_step(more=True)
            if step.bit_count() == 1:
                post_commit.watch(committed, self.state_fields)
        return durable

    def between_steps(self, *, more: bool) -> None:
        """``Data`` calls it before each batch, and at its end with ``more`` false."""
        committed = self._committed
        post_commit.forget()
        if committed.phase is not Phase.IN_STEP:
            changed = False
            collectives = torch_private.collectives() != self._synced_collectives
            if (
                self.leaving
                or self.saver.is_due
                or committed.may_have_changed(by_collectives=collectives)
            ):
                changed = self._amend()
                committed.reset_detector()
            # Under NCCL, a peer that has gone on waits for us on its GPU. Nothing can be read from
            # that GPU meanwhile, so waiting for a save here would be a deadlock.
            self.saver.end_post_commit(
                save_changes=changed and not self.leaving, can_wait=not self._nccl
            )
        self._end_step(more=more)

    def finish(self) -> None:
        """Commits the state as the function left it, unless it returned in the middle of a step."""
        committed, state_fields = self._committed, self.state_fields
        self.sync_collectives()
        self._trial.pending, state_fields.as_built = False, None
        if self._uses_data and committed.phase is Phase.IN_STEP and committed.is_clean():
            self.guard.finish()
            return
        for attributes in state_fields.attributes():
            attributes.frozen = True  # A reopened run continues from the end of the loop.
        self.active = False
        try:
            structure.check_kinds(state_fields)
            structure.check_structure(state_fields, flatten(state_fields, 0, 0, committed.flat))
        except StateError as error:  # The function merged adapters to export the model, say.
            state_fields.exported = True
            why = str(error).partition(". ")[0]
            self.warn(f"the last checkpoint can be read, but not trained on: {why}")
        if self._amend() and committed.flat is not None:
            committed.flat.compared = False
        committed.end_post_commit()
        self.guard.finish()

    def sync_collectives(self, *, always: bool = True) -> None:
        """Raises ``Regroup`` unless all collectives so far are known to have succeeded.

        Call it before anything that cannot be undone. A script may have swallowed gloo's error,
        and aborting NCCL lets the queued kernels run on unreduced gradients. Unless ``always``, it
        does nothing if no collective was counted or waited for since the last call.
        """
        entered = torch_private.collectives()
        if entered == self._synced_collectives and not (always and self._nccl):
            return
        if self._nccl:
            gpu.current_stream(self.device).synchronize()
        if self._client.broken or self._has_lost_a_peer():
            raise Regroup
        self._synced_collectives = entered

    def is_so_on_any_rank(self, fact: bool) -> bool:
        return any(self._exchange.gather_values(fact, bool))

    def warn(self, text: str) -> None:
        self._client.send(Warn(text))

    def on_fields_differ(self, names: list[str]) -> None:
        """Runs on the control thread. It reads names only, and no tensors, so it needs no lock."""
        if (flat := self._committed.flat) is None:
            return
        new = per_rank.mark_differing(self.state_fields, flat, names)
        self._report_shard(flat)
        if reason := per_rank.refusal(self.state_fields, flat, resizable=self.spec.resizable):
            self._client.send(StateRefused(reason))
        elif new and self.spec.rank == 0:
            self.warn(per_rank.differing_warning(new))

    def extend_heartbeat(self, beat: Heartbeat, *, last: bool = False) -> Heartbeat:
        """For any thread. Only the ``last`` waits for a GPU: a late heartbeat looks like a hang."""
        steps, digests = [], []
        if not self._reporting.acquire(blocking=last):
            return msgspec.structs.replace(beat, step=self.state_fields.step)
        # If the CUDA context is broken, the training thread reports that.
        with contextlib.ExitStack() as stack, contextlib.suppress(RuntimeError):
            stack.callback(self._reporting.release)
            self._measured_rate = self.timer.rate()
            while self._unreported and (last or self._unreported[0][1].ready):
                step, metrics = self._unreported.popleft()
                steps.append((step, *metrics.read()))
            digests = self._digests.take(last=last)
        return msgspec.structs.replace(
            beat,
            step=self.state_fields.step,
            generation=self.spec.generation,
            rate=self._rate,
            recorded=steps,
            digests=digests,
        )

    def _report_shard(self, flat: FlatState) -> None:
        replica = placement.replica(self.state_fields, flat)
        alone = flat.own or per_rank.is_divided(self.state_fields, flat)
        shard = replica.shard if replica else -1 - self.spec.rank if alone else 0
        self._client.send(ShardHeld(shard))

    def _wrap_wait(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._synced_collectives = None  # NCCL does not count sends and receives.
            return wait(*args, **kwargs)

        return self.timer.waiting(noted if self._nccl else wait)

    def _begin_step(self) -> None:
        self._committed.begin_step()
        self.guard.begin_step()
        self._loaders_in_step = 0
        if self.passes is not None:
            self.passes.begin_step()
        if self._drill is not None and not self._wait_for_all:
            self._drill.arm(self.state_fields.step + 1, self.spec.rank)
        if not self.data_loops:
            seeding.seed_step(self._seed, self.state_fields.step, self._seed_rank)
        self.timer.begin_step()

    def prepare_update(self) -> None:
        if self.passes is not None:
            self.passes.before_update()
        self.saver.stage_if_due()
        self.sync_collectives(always=not (self._agreed and self._steps_together))
        self.guard.judge()
        self._agree_on_step()

    def _agree_on_step(self) -> None:
        """Runs once in each step, at the last moment at which the step can be given up."""
        if self._agreed:
            return
        if self._trial.pending:
            self._judge_first_step()
        if self._steps_together:
            updates.agree(self._client, self._exchange.barrier, self.state_fields.step)
            self._synced_collectives = torch_private.collectives()
        self._agreed = True

    def _judge_first_step(self) -> None:
        ours = initial.first_gradients(self.state_fields)
        if not self._trial.judge(self._exchange.gather_values(ours, initial.Gradients)):
            raise StartOver
        self.state_fields.as_built = None
        self.sync_collectives()
        if self.spec.snapshot_first and self._committed.is_clean():
            self.saver.stage("snapshot")

    def _end_step(self, *, more: bool) -> None:
        """The commit is final now. This is the only place where a rank leaves its group by plan."""
        self.guard.end_step()
        if (flat := self._committed.flat) is not None:
            self._digests.add(flat)
        self.saver.stage_if_due()
        if more and (self.leaving or self._client.interrupted):
            raise Regroup
        if more:
            self._begin_step()

    def _amend(self) -> bool:
        """Returns whether anything had changed since the commit."""
        self.sync_collectives()
        saved = self.leaving or self.saver.is_due or not self.active
        changed, weights_revised = self._committed.amend(saved=saved)
        self.saver.on_amendment(changed=changed, weights_revised=weights_revised)
        return changed

    @contextlib.contextmanager
    def _starting_loader(self) -> Iterator[None]:
        """Keeps the start of a ``DataLoader`` from using up the step's random numbers.

        After a regroup the function starts its loader in a step where an undisturbed run does not.
        """
        self._loaders_in_step += 1
        with seeding.preserving_host_rng():
            step = self.state_fields.step
            seeding.seed_host(self._seed, step, self._seed_rank, "loader", self._loaders_in_step)
            yield

    def _check_restorable(self, flat: FlatState) -> None:
        state_fields = self.state_fields
        self._missing_fields.check(state_fields, flat)
        if flat.step == self.spec.step + 1:  # The step itself may have made a pipeline.
            data_mesh.check(state_fields, self._mesh_dimensions)
        if flat.step.bit_count() == 1:
            for name, declared in state_fields.declared.items():
                value = state_fields.values[name]
                objects.trial_load(name, value, declared.initial_vars, declared.settings)


class _DrillHooks(NamedTuple):
    arm: Callable[[int, int], None]
    trace_commit: Callable[[StateFields, InitGroup], None]


@functools.cache
def _drill_hooks() -> _DrillHooks | None:
    if "OUTLAST_DRILL" not in os.environ:
        return None
    from outlast.drill.hooks.bad_steps import arm
    from outlast.drill.hooks.commits import trace_commit

    return _DrillHooks(arm, trace_commit)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _checked_rate(rate: Any) -> float:
    number = float(as_number("rate", rate))
    if not 0 <= number < math.inf:
        raise UsageError(f"rate must be a finite number that is not negative, and is {number}")
    return number
