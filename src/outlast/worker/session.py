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

from outlast.core.messages import (
    Capture,
    Differ,
    Form,
    FoundDamage,
    FromStorage,
    Offer,
    Offered,
    Parked,
    Pulse,
    Release,
    Signalled,
)
from outlast.core.values import ExitCode, Raised
from outlast.errors import CheckpointError, JoinTimeout, Regroup, StateError, Stop, UsageError
from outlast.worker import (
    declarations,
    fields,
    gpu,
    per_rank,
    probe,
    signals,
    steps,
    torch_private,
    waits,
)
from outlast.worker.capture import Capturer
from outlast.worker.control import Agent, Control
from outlast.worker.groups import Groups, end_kept_groups
from outlast.worker.keeper import Keeper
from outlast.worker.parallel import Wrappers
from outlast.worker.restore import Restorer
from outlast.worker.solo import Solo
from outlast.worker.state import Holdings, State, default_device, holdings_of
from outlast.worker.survey import survey
from outlast.worker.unheld import Unheld

R = TypeVar("R")
Cause = Literal["start", "planned", "interrupted", "raised", "returned"]


@dataclass(frozen=True, slots=True)
class Options:
    retry_on: tuple[type[Exception], ...]
    max_failures: int
    rollback: bool
    backend: str | None


class Session:
    def __init__(self, agent: Agent, options: Options, given: State | Callable[[], State]) -> None:
        if steps.current is not None:
            raise UsageError("an @elastic function cannot be called from another")
        end_kept_groups()
        self._options = options
        self._solo = isinstance(agent, Solo)
        self._build = None if isinstance(given, State) else given
        self._state = given if isinstance(given, State) else None
        self._own_group = dist.is_initialized()
        self._groups = Groups()
        self._control = Control(agent, self._groups.interrupt, self._serve, self._on_differ)
        self._capturer = Capturer(self._control)
        self._keeper = Keeper(self._capturer.wait, self._before_update)
        self._wrappers = Wrappers(self._keeper)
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
                self._control.agent.leave(probe.describe(error))
            self._groups.in_step = _is_clean_exit(error)
            raise
        finally:
            self._capturer.close()
            self._keeper.release()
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
    def _training(self, form: Form) -> Iterator[State]:
        state, entered = self._enter(form)
        work: Any = dist.Work
        wait = work.wait
        work.wait = entered.pace.waiting(wait)
        steps.current, probe.vitals.on_heartbeat = entered, entered.check_interruption
        try:
            entered.begin(snapshot=form.snapshot_first)
            with torch_private.loaders_started_in(entered.starting_loader):
                yield state
        finally:
            entered.active, work.wait = False, wait
            steps.current = probe.vitals.on_heartbeat = None
            entered.start_deferred_capture()
            self._capturer.finish()

    def _enter(self, form: Form) -> tuple[State, steps.Steps]:
        control, keeper = self._control, self._keeper
        self._capturer.finish()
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
        whole, image = keeper.whole, keeper.image
        reported = (
            (image.metrics, image.recorded) if image and image.step == form.step else ({}, {})
        )
        del image
        if not whole:
            keeper.spoil()
        state = self._rebuild(self._build) if self._build is not None else self._state
        assert state is not None
        holdings = holdings_of(state)
        if self._build is not None or not self._declared:
            self._declare(holdings, form)
        _drop_gradients(holdings)
        keeper.roll_back(holdings, whole=whole)
        with _collector_paused():
            restorer = Restorer(holdings, form, control, self._before_restore)
            seed = restorer.restore(self._seed, pristine=self._pristine or self._build is not None)
        entered = steps.Steps(
            holdings,
            form,
            holdings.device() if self._build else device,
            control,
            keeper,
            self._capturer,
            self._unheld,
            seed=seed,
            wait_for_all=not self._options.rollback,
            has_lost_a_peer=self._groups.has_lost_a_peer,
        )
        entered.settle()
        image = keeper.commit(holdings, form.step, form.rank)
        image.metrics, image.recorded, keeper.unfinished = *reported, False
        if reason := per_rank.refusal(holdings, image, resizable=form.resizable):
            raise StateError(reason)
        holdings.step, holdings.steps = form.step, entered
        self._steps, self._seed, self._pristine = entered, seed, False
        control.agent.publish_step(form.step)
        restorer.await_all()
        return state, entered

    def _rebuild(self, build: Callable[[], State]) -> State:
        had_state = self._keeper.image is not None
        if self._is_divided() and not self._solo:  # It all comes back through a snapshot.
            self._keeper.release()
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

    def _declare(self, holdings: Holdings, form: Form) -> None:
        declarations.declare(holdings)
        declarations.note_image(holdings, survey(holdings, 0, form.rank))
        self._keeper.watch(holdings)
        self._declared = True

    def _is_divided(self) -> bool:
        if self._state is None:
            return False
        holdings, image = holdings_of(self._state), self._keeper.image
        return bool(holdings.differing) if image is None else per_rank.is_divided(holdings, image)

    def _leave_group(self) -> None:
        if not self._own_group:
            self._groups.interrupt()
            self._wrappers.retire()
            self._groups.end()

    def _recommit(self, entered: steps.Steps, step: int) -> None:
        self._keeper.commit(entered.holdings, step, entered.form.rank)
        entered.holdings.step, self._keeper.unfinished = step, False

    def _judge(self, error: Exception, form: Form) -> Parked:
        """Parks for another try, or raises."""
        entered = self._steps if self._steps is not None and self._steps.form is form else None
        stepped = entered is not None and entered.holdings.step > form.step
        if stepped and not self._solo and probe.lost_peer(error):
            return self._parked("interrupted")  # The usual way. A traceback takes milliseconds.
        options, raised = self._options, probe.describe(error)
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
        step = entered.holdings.step if entered else form.step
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
            self._recommit(entered, step + self._keeper.in_step)
        if self._solo and not (self._keeper.whole or self._pristine):
            raise error  # It struck between the optimizer's step and the next batch.
        traceback.print_exception(error)
        return self._parked("raised", raised, kept=kept)

    def _parked(self, cause: Cause, error: Raised | None = None, *, kept: bool = False) -> Parked:
        self._send_last_pulse()
        holds = self._holds(cause, whole=self._keeper.whole)
        return msgspec.structs.replace(holds, kept=kept, error=error)

    def _holds(self, cause: Cause, *, whole: bool) -> Parked:
        entered, image = self._steps, self._keeper.image
        return Parked(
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
            last = Pulse(beats=probe.vitals.beats, waiting=True, saving_s=probe.vitals.saving_s)
            self._control.send(self._steps.enrich(last, last=True))

    def _before_restore(self) -> None:
        self._keeper.spoil()
        self._pristine = False

    def _before_update(self) -> None:
        if steps.current is not None:
            steps.current.start_deferred_capture()
            steps.current.settle()

    def _serve(self, order: Capture | Offer) -> None:
        if isinstance(order, Offer):
            gpu.spare_graph_captures()
            with self._keeper.lock:
                self._control.send(Offered(self._holds("planned", whole=self._keeper.intact)))
                if self._keeper.unfinished and self._keeper.intact and self._steps is not None:
                    self._steps.warn(
                        f"saving step {self._steps.stamp.step} while the code after its commit"
                        " still runs. If the job is killed first, no resume runs the rest of it"
                    )
        elif self._steps is not None:
            self._steps.on_capture_order(order)

    def _on_differ(self, order: Differ) -> None:
        entered, stamp = self._steps, order.stamp
        if entered is None or entered.form is not self._control.form:
            return
        if (entered.form.term, entered.form.generation) == (stamp.term, stamp.generation):
            entered.on_differ(order.fields)

    def _enrich(self, pulse: Pulse) -> Pulse:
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
            stack.enter_context(self._unheld.watching(self._keeper.on_any_step))
            stack.enter_context(torch_private.aliases_announced(self._keeper.expose))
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
                probe.vitals.enrich = self._enrich
                stack.callback(setattr, probe.vitals, "enrich", None)
            elif "GLOO_SOCKET_IFNAME" not in os.environ:
                # A job that this process starts later would be held to loopback.
                stack.callback(os.environ.pop, "GLOO_SOCKET_IFNAME", None)
            yield


def _drop_gradients(holdings: Holdings) -> None:
    """Those that a later step adds to are in the commit."""
    for value in holdings.values.values():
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


def _renew_rank_variables(form: Form) -> None:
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
