"""One call of an ``@elastic`` function: park, enter a group, train, and again, until released."""

import contextlib
import gc
import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import msgspec
import torch
import torch.distributed as dist

from outlast.errors import CheckpointError, JoinTimeout, Regroup, StateError, Stop, UsageError
from outlast.protocol.messages import (
    FieldsDiffer,
    FoundDamage,
    FromStorage,
    Heartbeat,
    InitGroup,
    QueryState,
    Quiesced,
    Release,
    Signalled,
    StageSnapshot,
    StateOffered,
)
from outlast.protocol.values import ExceptionInfo, ExitCode
from outlast.worker import heartbeat, signals, steps
from outlast.worker.checks import declarations
from outlast.worker.checks.unheld import Unheld
from outlast.worker.comm import gpu, torch_private, waits
from outlast.worker.comm.ddp import Wrappers
from outlast.worker.comm.process_groups import ProcessGroups, end_kept_groups
from outlast.worker.control import AgentConnection, Control
from outlast.worker.local_agent import LocalAgent
from outlast.worker.snapshot.restore import Restorer
from outlast.worker.snapshot.staging import Stager
from outlast.worker.state import fields, per_rank
from outlast.worker.state.container import State, StateFields, default_device, holdings_of
from outlast.worker.state.flattening import survey
from outlast.worker.state.rollback import RollbackState

R = TypeVar("R")
Cause = Literal["start", "planned", "interrupted", "raised", "returned"]


@dataclass(frozen=True, slots=True)
class Options:
    retry_on: tuple[type[Exception], ...]
    max_failures: int
    rollback: bool
    backend: str | None


class ElasticSession:
    def __init__(
        self, agent: AgentConnection, options: Options, given: State | Callable[[], State]
    ) -> None:
        if steps.current is not None:
            raise UsageError("an @elastic function cannot be called from another")
        end_kept_groups()
        self._options = options
        self._solo = isinstance(agent, LocalAgent)
        self._build = None if isinstance(given, State) else given
        self._state = given if isinstance(given, State) else None
        self._own_group = dist.is_initialized()
        self._groups = ProcessGroups()
        self._control = Control(agent, self._groups.interrupt, self._serve, self._on_differ)
        self._stager = Stager(self._control)
        self._rollback_state = RollbackState(self._stager.wait, self._before_update)
        self._wrappers = Wrappers(self._rollback_state)
        self._steps: steps.Steps | None = None  # Of the last generation that this rank trained in.
        self._seed = torch.initial_seed()
        self._pristine = True
        self._unheld = Unheld()
        self._declared = False
        self._failures = 0
        self._failed_step = 0

    def run(self, function: Callable[[State], R]) -> R:
        try:
            with self._installed():
                return self._loop(function)
        except BaseException as error:
            if not isinstance(error, Stop | JoinTimeout) and not _is_clean_exit(error):
                self._send_last_pulse()
                self._control.agent.leave(heartbeat.describe(error))
            self._groups.in_step = _is_clean_exit(error)
            raise
        finally:
            self._stager.close()
            self._rollback_state.release()
            self._wrappers.unhook()
            self._groups.keep_until_exit()

    def _loop(self, function: Callable[[State], R]) -> R:
        parked = self._parked("start")
        result: R | None = None
        clean_exit: BaseException | None = None
        while True:
            if self._control.broken and self._groups.nccl:
                self._leave_group()  # Its abort can hang, and only the unparked have a deadline.
            self._control.send(parked)
            if self._control.broken:
                self._leave_group()  # Now, while the others park and the replacement starts.
            order = self._control.next_order()
            if isinstance(order, Release):
                if order.join_timeout is not None:
                    raise JoinTimeout(order.join_timeout)
                if order.code != ExitCode.FINISHED or parked.cause != "returned":
                    raise Stop(order.code)
                if clean_exit is not None:
                    raise clean_exit
                return cast(R, result)
            result = clean_exit = None
            try:
                with self._training(order) as state:
                    try:
                        result = function(state)
                    except SystemExit as error:
                        if not _is_clean_exit(error):
                            raise
                        clean_exit = error
                    assert self._steps is not None
                    self._steps.finish()
                parked = self._parked("returned")
            except Regroup:
                planned = (
                    self._steps is not None and self._steps.form is order and self._steps.leaving
                )
                parked = self._parked("planned" if planned else "interrupted")
            except Exception as error:
                parked = self._judge(error, order)

    @contextlib.contextmanager
    def _training(self, form: InitGroup) -> Iterator[State]:
        state, entered = self._enter(form)
        work: Any = dist.Work
        wait = work.wait
        work.wait = entered.pace.waiting(wait)
        steps.current, heartbeat.vitals.on_heartbeat = entered, entered.check_interruption
        try:
            entered.begin(snapshot=form.snapshot_first)
            with torch_private.loaders_started_in(entered.starting_loader):
                yield state
        finally:
            entered.active, work.wait = False, wait
            steps.current = heartbeat.vitals.on_heartbeat = None
            entered.start_deferred_capture()
            self._stager.finish()

    def _enter(self, form: InitGroup) -> tuple[State, steps.Steps]:
        control, rollback_state = self._control, self._rollback_state
        self._stager.finish()
        self._leave_group()
        if not self._solo:
            _renew_rank_variables(form)
        # A survivor must choose as a newcomer does, which has built nothing yet.
        given = None if self._build else self._state
        device = default_device() if given is None else holdings_of(given).device()
        if self._own_group and (dist.get_rank(), dist.get_world_size()) != (
            form.rank,
            form.world_size,
        ):
            raise UsageError(
                "the process group that the script made does not span this job's workers"
            )
        if not self._own_group:
            self._groups.form(control, form, self._options.backend, device)
        whole, image = rollback_state.whole, rollback_state.image
        reported = (
            (image.metrics, image.recorded) if image and image.step == form.step else ({}, {})
        )
        del image
        if not whole:
            rollback_state.spoil()
        state = self._rebuild(self._build) if self._build is not None else self._state
        assert state is not None
        state_fields = holdings_of(state)
        if self._build is not None or not self._declared:
            self._declare(state_fields, form)
        _drop_gradients(state_fields)
        rollback_state.roll_back(state_fields, whole=whole)
        with _collector_paused():
            restorer = Restorer(state_fields, form, control, self._before_restore)
            seed = restorer.restore(self._seed, pristine=self._pristine or self._build is not None)
        entered = steps.Steps(
            state_fields,
            form,
            state_fields.device() if self._build else device,
            control,
            rollback_state,
            self._stager,
            self._unheld,
            seed=seed,
            wait_for_all=not self._options.rollback,
            has_lost_a_peer=self._groups.has_lost_a_peer,
        )
        entered.settle()
        image = rollback_state.commit(state_fields, form.step, form.rank)
        image.metrics, image.recorded, rollback_state.unfinished = *reported, False
        if reason := per_rank.refusal(state_fields, image, resizable=form.resizable):
            raise StateError(reason)
        state_fields.step, state_fields.steps = form.step, entered
        self._steps, self._seed, self._pristine = entered, seed, False
        control.agent.publish_step(form.step)
        restorer.await_all()
        return state, entered

    def _rebuild(self, build: Callable[[], State]) -> State:
        had_state = self._rollback_state.image is not None
        if self._is_divided() and not self._solo:  # It all comes back through a snapshot.
            self._rollback_state.release()
        self._state = None
        if had_state:
            gc.collect()  # Free the old model before the new one is allocated.
        state = build()
        if not isinstance(state, State):
            raise UsageError(
                f"the function that builds the State returned a {type(state).__name__}"
            )
        self._state = state
        return state

    def _declare(self, state_fields: StateFields, form: InitGroup) -> None:
        declarations.declare(state_fields)
        declarations.note_image(state_fields, survey(state_fields, 0, form.rank))
        self._rollback_state.watch(state_fields)
        self._declared = True

    def _is_divided(self) -> bool:
        if self._state is None:
            return False
        state_fields, image = holdings_of(self._state), self._rollback_state.image
        return (
            bool(state_fields.differing)
            if image is None
            else per_rank.is_divided(state_fields, image)
        )

    def _leave_group(self) -> None:
        if not self._own_group:
            self._groups.interrupt()
            self._wrappers.retire()
            self._groups.end()

    def _recommit(self, entered: steps.Steps, step: int) -> None:
        self._rollback_state.commit(entered.state_fields, step, entered.form.rank)
        entered.state_fields.step, self._rollback_state.unfinished = step, False

    def _judge(self, error: Exception, form: InitGroup) -> Quiesced:
        """Parks for another try, or raises."""
        entered = self._steps if self._steps is not None and self._steps.form is form else None
        stepped = entered is not None and entered.state_fields.step > form.step
        if stepped and not self._solo and heartbeat.lost_peer(error):
            return self._parked("interrupted")  # The usual way. A traceback takes milliseconds.
        options, raised = self._options, heartbeat.describe(error)
        if (
            type(error) is CheckpointError
            and entered is None
            and isinstance(form.source, FromStorage)
        ):
            self._control.send(FoundDamage(form.source.checkpoint, str(error)))
            return self._parked("interrupted")
        # An aborted NCCL collective raises nothing itself, and its result may cause any error.
        if (raised.lost_peer or (self._groups.nccl and self._control.broken)) and not self._solo:
            return self._parked("interrupted", raised)
        if raised.refusal or not isinstance(error, options.retry_on):
            raise error
        step = entered.state_fields.step if entered else form.step
        # Steps that are made again after a fall-back do not break a run of failures.
        if step > self._failed_step:
            self._failures = 0
        self._failures += 1
        kept = not options.rollback and entered is not None
        self._failed_step = max(self._failed_step, step + kept)
        if self._failures > options.max_failures:
            limit = f"Exceeded max number of recoverable failures: {options.max_failures}"
            raise RuntimeError(limit) from error
        if entered is not None and kept:
            self._recommit(entered, step + self._rollback_state.in_step)
        if self._solo and not (self._rollback_state.whole or self._pristine):
            raise error  # It struck between the optimizer's step and the next batch.
        traceback.print_exception(error)
        return self._parked("raised", raised, kept=kept)

    def _parked(
        self, cause: Cause, error: ExceptionInfo | None = None, *, kept: bool = False
    ) -> Quiesced:
        self._send_last_pulse()
        holds = self._holds(cause, whole=self._rollback_state.whole)
        return msgspec.structs.replace(holds, kept=kept, error=error)

    def _holds(self, cause: Cause, *, whole: bool) -> Quiesced:
        entered, image = self._steps, self._rollback_state.image
        return Quiesced(
            cause,
            stamp=entered.stamp if entered and whole else None,
            pristine=self._pristine or self._build is not None,
            ranks=entered.form.world_size if entered else 0,
            divided=self._is_divided(),
            own_group=self._own_group,
            private=bool(image and image.own),
            revised=entered is not None and entered.revised,
            reweighted=entered is not None and entered.revised and entered.reweighted,
        )

    def _send_last_pulse(self) -> None:
        if self._steps is not None and not self._solo:
            last = Heartbeat(
                beats=heartbeat.vitals.beats, waiting=True, saving_s=heartbeat.vitals.saving_s
            )
            self._control.send(self._steps.enrich(last, last=True))

    def _before_restore(self) -> None:
        self._rollback_state.spoil()
        self._pristine = False

    def _before_update(self) -> None:
        if steps.current is not None:
            steps.current.start_deferred_capture()
            steps.current.settle()

    def _serve(self, order: StageSnapshot | QueryState) -> None:
        if isinstance(order, QueryState):
            gpu.spare_graph_captures()
            with self._rollback_state.lock:
                self._control.send(
                    StateOffered(self._holds("planned", whole=self._rollback_state.intact))
                )
                if (
                    self._rollback_state.unfinished
                    and self._rollback_state.intact
                    and self._steps is not None
                ):
                    self._steps.warn(
                        f"saving step {self._steps.stamp.step} while the code after its commit"
                        " still runs. If the job is killed first, no resume runs the rest of it"
                    )
        elif self._steps is not None:
            self._steps.on_capture_order(order)

    def _on_differ(self, order: FieldsDiffer) -> None:
        entered, stamp = self._steps, order.stamp
        if entered is None or entered.form is not self._control.form:
            return
        if (entered.form.term, entered.form.generation) == (stamp.term, stamp.generation):
            entered.on_differ(order.fields)

    def _enrich(self, pulse: Heartbeat) -> Heartbeat:
        while signals.received:
            self._control.send(Signalled(signals.received.popleft()))
        self._groups.break_if_nccl_failed(self._control)
        if self._steps is not None:
            gpu.spare_graph_captures()
            pulse = self._steps.enrich(pulse)
        return msgspec.structs.replace(pulse, waiting=pulse.waiting or self._control.waiting)

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._wrappers.tracked())
            stack.enter_context(self._unheld.watching(self._rollback_state.on_any_step))
            stack.enter_context(torch_private.aliases_announced(self._rollback_state.expose))
            if not self._own_group:
                work: Any = dist.Work
                stack.callback(setattr, work, "wait", work.wait)
                work.wait = waits.interruptible(self._control, work.wait, lambda: self._groups.nccl)
                stack.enter_context(
                    torch_private.gloo_made_by(
                        lambda make: self._groups.make_gloo(self._control, make)
                    )
                )
            if not self._solo:
                stack.enter_context(signals.noted())
                heartbeat.vitals.enrich = self._enrich
                stack.callback(setattr, heartbeat.vitals, "enrich", None)
            elif "GLOO_SOCKET_IFNAME" not in os.environ:
                # A job that this process starts later would be held to loopback.
                stack.callback(os.environ.pop, "GLOO_SOCKET_IFNAME", None)
            yield


def _drop_gradients(state_fields: StateFields) -> None:
    """Those that a later step adds to are in the commit."""
    for value in state_fields.values.values():
        for parameter in fields.parameters(value, fields.kind_of(value)):
            parameter.grad = None


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A restore makes many objects for each tensor and no cycle, so scanning them is time lost."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _renew_rank_variables(form: InitGroup) -> None:
    """All but ``LOCAL_RANK``, which names the worker's GPU."""
    variables = {
        "RANK": form.rank,
        "ROLE_RANK": form.rank,
        "WORLD_SIZE": form.world_size,
        "ROLE_WORLD_SIZE": form.world_size,
        "GROUP_RANK": form.node_rank,
        "GROUP_WORLD_SIZE": form.nodes,
        "LOCAL_WORLD_SIZE": form.local_size,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not isinstance(error, Stop) and error.code in (None, 0)
