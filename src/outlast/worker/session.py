"""One call of an ``@elastic`` function: quiesce, join a group, train, and repeat until released."""

import contextlib
import functools
import gc
import math
import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar, cast

import msgspec
import torch
import torch.distributed as dist

from outlast.errors import (
    CheckpointError,
    JoinTimeout,
    Regroup,
    StartOver,
    StateError,
    Stop,
    UnfitSize,
    UsageError,
)
from outlast.protocol.messages import (
    Abort,
    FieldsDiffer,
    FoundDamage,
    FromStorage,
    HandOver,
    Heartbeat,
    InitGroup,
    QueryState,
    Quiesced,
    Release,
    StageSnapshot,
    StateOffered,
)
from outlast.protocol.values import ExceptionInfo, ExitCode
from outlast.wording import count
from outlast.worker import heartbeat, signals, steps
from outlast.worker.checks.missing_fields import MissingFieldCheck
from outlast.worker.client import AgentConnection
from outlast.worker.comm.handover import Handover
from outlast.worker.comm.process_groups import ProcessGroups, end_kept_groups
from outlast.worker.ddp import DDPTracker
from outlast.worker.elastic_client import ElasticClient
from outlast.worker.fields import kinds
from outlast.worker.local_agent import LocalAgent
from outlast.worker.pytorch import gpu, patches
from outlast.worker.snapshot.restore import Restorer
from outlast.worker.snapshot.staging import Stager
from outlast.worker.state import initial, per_rank, placement, seeding, structure
from outlast.worker.state.committed import CommittedState, Phase
from outlast.worker.state.container import State, bind, fields_of
from outlast.worker.state.state_fields import StateFields, default_device

R = TypeVar("R")
Cause = Literal["start", "planned", "interrupted", "raised", "returned"]


@dataclass(frozen=True, slots=True)
class ElasticOptions:
    retry_on: tuple[type[Exception], ...]
    max_failures: int
    rollback: bool
    backend: str | None


class ElasticSession:
    def __init__(
        self, agent: AgentConnection, options: ElasticOptions, given: State | Callable[[], State]
    ) -> None:
        if steps.running() is not None:
            raise UsageError("an @elastic function cannot be called from another")
        end_kept_groups()
        self._options = options
        self._local = isinstance(agent, LocalAgent)
        self._build = None if isinstance(given, State) else given
        self._state = given if isinstance(given, State) else None
        self._own_group = dist.is_initialized()
        self._groups = ProcessGroups()
        self._committed = CommittedState()
        self._ddp = DDPTracker(self._committed)
        self._missing_fields = MissingFieldCheck()
        self._steps: steps.Steps | None = None  # Of the last generation that this rank trained in.
        self._seed = torch.initial_seed()
        self._pristine = True  # The state is still as the script built it.
        self._declared = False
        self._trial = initial.Trial()
        self._first_random_state: Callable[[], None] | None = None
        self._mesh_dimensions: set[str] = set()  # The names of those with several ranks.
        self._multiple = 1
        self._failures = 0
        self._failed_step = 0
        self._client = ElasticClient(
            agent, self._groups, self._settled_step, self._serve, self._on_fields_differ
        )
        self._handover = Handover(
            self._client, self._groups.nccl, self._describe_aside, own_group=self._own_group
        )
        self._stager = Stager(self._client)

    def run(self, function: Callable[[State], R]) -> R:
        try:
            with self._installed():
                return self._loop(function)
        except BaseException as error:
            if not isinstance(error, Stop | JoinTimeout) and not _is_clean_exit(error):
                self._leave_with(error)
            self._groups.clean_exit = _is_clean_exit(error)
            raise
        finally:
            self._stager.close()
            self._committed.release()
            self._ddp.unhook()
            self._groups.keep_until_exit()

    def _leave_with(self, error: BaseException) -> None:
        client = self._client
        self._send_last_heartbeat()
        if self._groups.uses_nccl:
            client.break_group(client.spec)
        client.agent.leave(heartbeat.describe(error))
        client.await_abort_permission()  # The end of this process aborts its communicators.

    def _loop(self, function: Callable[[State], R]) -> R:
        quiesced = self._quiesce("start")
        result: R | None = None
        clean_exit: BaseException | None = None
        while True:
            if self._client.broken and self._groups.uses_nccl:
                self._leave_group()  # An abort can hang, and no new group should count on us then.
            self._handover.quiesce(quiesced)
            if self._client.broken:
                self._leave_group()  # Meanwhile the others quiesce, and the replacement starts.
            while isinstance(command := self._client.next_command(), Abort):
                self._leave_group()
            if isinstance(command, Release):
                if command.join_timeout is not None:
                    raise JoinTimeout(command.join_timeout)
                if command.code != ExitCode.FINISHED or quiesced.cause != "returned":
                    raise Stop(command.code)
                if clean_exit is not None:
                    raise clean_exit
                return cast(R, result)
            result = clean_exit = None
            try:
                result, clean_exit = self._train(function, command)
                quiesced = self._quiesce("returned")
            except Regroup:
                entered = self._steps_of(command)
                quiesced = self._quiesce(
                    "planned" if entered and entered.leaving else "interrupted"
                )
            except Exception as error:
                quiesced = self._on_error(error, command)

    def _train(
        self, function: Callable[[State], R], spec: InitGroup
    ) -> tuple[R | None, BaseException | None]:
        """Returns the function's result, or the ``SystemExit(0)`` that it ended with."""
        self._handover.on_join()
        self._stager.finish()
        device = self._join_group(spec)
        if self._trial.pending and self._build is not None:
            self._committed.release()  # It may hold another rank's first weights.
        self._trial = initial.Trial()
        enter = functools.partial(self._enter, spec, device)
        state, entered = enter(self._build)
        while True:
            try:
                return self._call(function, state, entered)
            except StartOver:
                self._ddp.retire()
                state, entered = enter(None)

    def _call(
        self, function: Callable[[State], R], state: State, entered: steps.Steps
    ) -> tuple[R | None, BaseException | None]:
        with entered.run():
            outcome: tuple[R | None, BaseException | None]
            try:
                outcome = function(state), None
            except SystemExit as error:
                if not _is_clean_exit(error):
                    raise
                outcome = None, error
            entered.finish()
        return outcome

    def _enter(
        self, spec: InitGroup, device: torch.device, build: Callable[[], State] | None
    ) -> tuple[State, steps.Steps]:
        """Brings the state to the step that the generation starts from."""
        client, committed = self._client, self._committed
        resumable = committed.is_resumable()
        # The step may be staged again, with the metrics that it was committed with.
        reported = committed.flat.reported(spec.step) if committed.flat else ({}, {})
        if not resumable:
            committed.mark_dirty()
        state = self._rebuild(build) if build is not None else self._state
        assert state is not None
        state_fields = fields_of(state)
        if build is not None or not self._declared:
            structure.declare(state_fields, spec.rank)
            committed.track(state_fields)
            self._declared = True
        _drop_gradients(state_fields)
        committed.roll_back(only_per_rank=not resumable)
        pristine = self._pristine or build is not None
        if state_fields.as_built is not None:
            committed.mark_dirty()
            initial.put_back(state_fields, state_fields.as_built)
        restorer = Restorer(state_fields, client, spec.step, self._before_restore)
        seed = restorer.restore(
            spec.source, spec.buffers, self._seed, pristine=pristine, trial=self._trial
        )
        if not self._trial.pending:
            state_fields.as_built = None
        self._multiple = max(self._multiple, state_fields.partition.multiple)
        entered = steps.Steps(
            state_fields,
            spec,
            state_fields.device() if self._build else device,
            client,
            committed,
            self._stager,
            self._missing_fields,
            seed=seed,
            wait_for_all=not self._options.rollback,
            has_lost_a_peer=self._groups.has_lost_a_peer,
            trial=self._trial,
            mesh_dimensions=self._mesh_dimensions,
            steps_together=state_fields.partition.steps_together,
        )
        entered.sync_collectives()
        flat = committed.replace(spec.step, spec.rank, reported)
        if reason := per_rank.refusal(state_fields, flat, resizable=spec.resizable):
            raise StateError(reason)
        bind(state, entered)
        self._steps, self._seed, self._pristine = entered, seed, False
        client.agent.publish_step(spec.step)
        restorer.await_all()
        return state, entered

    def _join_group(self, spec: InitGroup) -> torch.device:
        self._leave_group()
        self._mesh_dimensions.clear()
        if not self._local:
            _update_rank_variables(spec)
        # Survivors must pick the same backend as a replacement, which has not built its state yet.
        given = None if self._build else self._state
        device = default_device() if given is None else fields_of(given).device()
        if not self._own_group:
            self._groups.form(self._client, spec, self._options.backend, device)
        elif (dist.get_rank(), dist.get_world_size()) != (spec.rank, spec.world_size):
            raise UsageError(
                "the process group that the script made does not span this job's workers"
            )
        else:
            self._groups.nccl.watch_own_group(spec)
        return device

    def _leave_group(self) -> None:
        if not self._own_group:
            self._groups.interrupt()
            self._client.await_abort_permission()
            self._groups.abort()
            self._ddp.retire()
            self._groups.end()

    def _rebuild(self, build: Callable[[], State]) -> State:
        had_state = self._committed.flat is not None
        if self._is_divided() and not self._local:  # All of it comes back from a snapshot.
            self._committed.release()
        self._state = None
        if had_state:
            gc.collect()  # Free the old model before the new one is allocated.
        # It may draw a dataset or first weights, and must draw the same as in a new process.
        self._first_random_state = self._first_random_state or seeding.checkpoint_rng()
        self._first_random_state()
        state = build()
        if not isinstance(state, State):
            raise UsageError(
                f"the function that builds the State returned a {type(state).__name__}"
            )
        self._state = state
        return state

    def _before_restore(self) -> None:
        self._committed.mark_dirty()
        self._pristine = False

    def _is_as_built(self) -> bool:
        has_copy = self._state is not None and fields_of(self._state).as_built is not None
        return self._pristine or self._build is not None or has_copy

    def _is_divided(self) -> bool:
        if self._state is None:
            return False
        state_fields, flat = fields_of(self._state), self._committed.flat
        if flat is None:
            return bool(state_fields.differing)
        return per_rank.is_divided(state_fields, flat)

    def _steps_of(self, spec: InitGroup | None) -> steps.Steps | None:
        """None if this rank did not get as far as training in that generation."""
        return self._steps if self._steps is not None and self._steps.spec is spec else None

    def _on_error(self, error: Exception, spec: InitGroup) -> Quiesced:
        """Quiesces for another attempt, or raises."""
        entered, committed = self._steps_of(spec), self._committed
        stepped = entered is not None and entered.state_fields.step > spec.step
        if stepped and not self._local and heartbeat.lost_peer(error):
            # The usual case. It skips formatting the traceback, which takes milliseconds.
            return self._quiesce("interrupted")
        options, raised = self._options, heartbeat.describe(error)
        if isinstance(error, UnfitSize) and not (self._local or self._own_group):
            why = ExceptionInfo(str(error))
            return msgspec.structs.replace(self._quiesce("start", why), unfit_size=spec.world_size)
        restoring = entered is None and type(error) is CheckpointError
        if restoring and isinstance(spec.source, FromStorage):
            self._client.send(FoundDamage(spec.source.checkpoint, str(error)))
            return self._quiesce("interrupted")
        # An aborted NCCL collective raises nothing itself, and its result may cause any error.
        aborted = self._groups.uses_nccl and self._client.broken
        if (raised.lost_peer or aborted) and not self._local:
            return self._quiesce("interrupted", raised)
        if raised.refusal or not isinstance(error, options.retry_on):
            raise error
        step = entered.state_fields.step if entered else spec.step
        # Only new progress resets the count, and not steps that are redone after a fall-back.
        if step > self._failed_step:
            self._failures = 0
        self._failures += 1
        kept = not options.rollback and entered is not None
        self._failed_step = max(self._failed_step, step + kept)
        if self._failures > options.max_failures:
            limit = f"Exceeded max number of recoverable failures: {options.max_failures}"
            raise RuntimeError(limit) from error
        if kept:
            committed.replace(step + (committed.phase is Phase.IN_STEP), spec.rank, ({}, {}))
        if self._local and not (committed.is_resumable() or self._pristine):
            raise error  # The commit is dirty, and there is no peer or snapshot to restore from.
        traceback.print_exception(error)
        return self._quiesce("raised", raised, kept=kept)

    def _quiesce(
        self, cause: Cause, error: ExceptionInfo | None = None, *, kept: bool = False
    ) -> Quiesced:
        self._send_last_heartbeat()
        held = self._describe_state(cause, usable=self._committed.is_resumable())
        return msgspec.structs.replace(held, no_rollback=kept, error=error)

    def _describe_state(self, cause: Cause, *, usable: bool) -> Quiesced:
        entered, flat = self._steps, self._committed.flat
        usable &= not self._trial.pending  # It may yet turn out to hold the wrong first weights.
        return Quiesced(
            cause,
            version=entered.saver.version if entered and usable else None,
            pristine=self._is_as_built(),
            ranks=entered.spec.world_size if entered else 0,
            divided=self._is_divided(),
            own_group=self._own_group,
            per_rank=bool(flat and flat.own),
            revised=entered is not None and entered.saver.revised,
            weights_revised=entered is not None
            and entered.saver.revised
            and entered.saver.weights_revised,
            replica=placement.replica(entered.state_fields, flat) if entered and flat else None,
            multiple=self._multiple,
        )

    def _send_last_heartbeat(self) -> None:
        if self._steps is not None and not self._local:
            progress = heartbeat.progress
            last = Heartbeat(beats=progress.beats, waiting=True, saving_s=progress.saving_s)
            self._client.send(self._steps.extend_heartbeat(last, last=True))

    def _on_mesh(self, shape: tuple[int, ...], names: tuple[str, ...]) -> None:
        if math.prod(shape) != (workers := dist.get_world_size()):
            raise UnfitSize(
                f"on {count(workers, 'worker')} the script asks for a device mesh of the shape"
                f" {shape}, which has {count(math.prod(shape), 'place')}"
            )
        self._mesh_dimensions.update(n for n, size in zip(names, shape, strict=False) if size > 1)

    def check_interruption(self) -> None:
        if (entered := steps.running()) is not None:
            entered.check_interruption()

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._ddp.tracking())
            stack.enter_context(self._missing_fields.watching(self._committed.on_any_step))
            stack.enter_context(patches.aliases_announced(self._committed.on_alias))
            stack.enter_context(patches.meshes_announced(self._on_mesh))
            stack.enter_context(heartbeat.reporting(self))
            if not self._own_group:
                stack.enter_context(self._groups.made_interruptible(self._client))
            if not self._local:
                stack.enter_context(signals.noted())
            elif "GLOO_SOCKET_IFNAME" not in os.environ:
                # If it stayed set, a job that this process starts later could use only loopback.
                stack.callback(os.environ.pop, "GLOO_SOCKET_IFNAME", None)
            yield

    # These run on other threads.

    def extend_heartbeat(self, beat: Heartbeat) -> Heartbeat:
        gpu.allow_graph_capture()
        self._groups.nccl.break_if_failed(self._client)
        self._client.ask_to_abort()
        beat = self._client.extend_heartbeat(self._handover.watch(beat))
        return beat if self._steps is None else self._steps.extend_heartbeat(beat)

    def _settled_step(self) -> int:
        """The last step of this generation of which no collective is still under way."""
        client = self._client
        entered = self._steps_of(client.spec) is not None and steps.running() is not None
        return client.step - (not entered or self._committed.phase is Phase.POST_COMMIT)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Locks the commit. In a broken group the training's stream may be stuck, so leaves it."""
        gpu.allow_graph_capture()
        with self._committed.lock:
            marks = self._committed.ready if self._client.broken else {}
            with gpu.side_stream(marks, "snapshot"):
                yield

    def _describe_aside(self) -> Quiesced:
        with self._aside():
            return self._describe_state("interrupted", usable=self._committed.is_resumable())

    def _serve(self, command: StageSnapshot | QueryState | HandOver) -> None:
        if isinstance(command, HandOver):
            self._handover.on_request()
            return
        with self._aside():
            if isinstance(command, StageSnapshot):
                if self._steps is not None:
                    self._steps.saver.on_command(command)
                return
            clean = self._committed.is_clean()
            self._client.send(StateOffered(self._describe_state("planned", usable=clean)))
            if clean and self._committed.phase is Phase.POST_COMMIT and self._steps is not None:
                self._steps.warn(
                    f"saving step {self._steps.saver.version.step} while the code after its commit"
                    " still runs. If the job is killed first, no resume runs the rest of it"
                )

    def _on_fields_differ(self, message: FieldsDiffer) -> None:
        entered, version = self._steps_of(self._client.spec), message.version
        if entered is None:
            return
        if (entered.spec.term, entered.spec.generation) == (version.term, version.generation):
            entered.on_fields_differ(message.fields)


def _drop_gradients(state_fields: StateFields) -> None:
    """The gradients that a later step adds to are part of the commit, and come back with it."""
    for value in state_fields.values.values():
        for parameter in kinds.parameters(value, kinds.kind_of(value)):
            parameter.grad = None


def _update_rank_variables(spec: InitGroup) -> None:
    """``LOCAL_RANK`` stays as it is, since it names the worker's GPU."""
    variables = {
        "RANK": spec.rank,
        "ROLE_RANK": spec.rank,
        "WORLD_SIZE": spec.world_size,
        "ROLE_WORLD_SIZE": spec.world_size,
        "GROUP_RANK": spec.node_rank,
        "GROUP_WORLD_SIZE": spec.nodes,
        "LOCAL_WORLD_SIZE": spec.local_size,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not isinstance(error, Stop) and error.code in (None, 0)
