"""The state that a worker holds from one generation to the next, and what it can say of it."""

import gc
from collections.abc import Callable
from typing import Literal

import torch

from outlast.errors import StateError, UsageError
from outlast.protocol.messages import InitGroup, Quiesced
from outlast.worker import steps
from outlast.worker.elastic_client import ElasticClient
from outlast.worker.fields import kinds
from outlast.worker.guard import weights
from outlast.worker.snapshot.restore import Restorer
from outlast.worker.state import initial, per_rank, placement, seeding, structure
from outlast.worker.state.committed import CommittedState
from outlast.worker.state.container import State, bind, fields_of
from outlast.worker.state.state_fields import StateFields, default_device

Cause = Literal["start", "planned", "interrupted", "raised", "returned"]
# It gets the restored fields and the run's seed.
MakeSteps = Callable[[StateFields, int], steps.Steps]


class StateHolder:
    def __init__(self, given: State | Callable[[], State], *, local: bool, own_group: bool) -> None:
        self.committed = CommittedState()
        self.steps: steps.Steps | None = None  # Of the last generation that this rank trained in.
        self.trial = initial.Trial()
        self.pristine = True  # The state is still as the script built it.
        self._build = None if isinstance(given, State) else given
        self._state = given if isinstance(given, State) else None
        self._local, self._own_group = local, own_group
        self._seed = torch.initial_seed()
        self._declared = False
        self._first_random_state: Callable[[], None] | None = None
        self._multiple = 1

    @property
    def builds(self) -> bool:
        """Whether a function builds the state anew in each generation."""
        return self._build is not None

    def first_device(self) -> torch.device:
        """Survivors must pick the same backend as a replacement, which has built no state yet."""
        given = None if self._build else self._state
        return default_device() if given is None else fields_of(given).device()

    def steps_of(self, spec: InitGroup | None) -> steps.Steps | None:
        """None if this rank did not get as far as training in that generation."""
        return self.steps if self.steps is not None and self.steps.spec is spec else None

    def begin_generation(self) -> None:
        if self.trial.pending and self._build is not None:
            self.committed.release()  # It may hold another rank's first weights.
        self.trial = initial.Trial()

    def enter(
        self, spec: InitGroup, client: ElasticClient, make_steps: MakeSteps, *, rebuild: bool
    ) -> tuple[State, steps.Steps]:
        """Brings the state to the step that the generation starts from."""
        committed, build = self.committed, self._build if rebuild else None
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
            state_fields.masks = weights.built_infinite(state_fields)
            self._declared = True
        _drop_gradients(state_fields)
        committed.roll_back(only_per_rank=not resumable)
        pristine = self.pristine or build is not None
        if state_fields.as_built is not None:
            committed.mark_dirty()
            initial.put_back(state_fields, state_fields.as_built)
        restorer = Restorer(state_fields, client, spec.step, self._before_restore)
        seed = restorer.restore(
            spec.source, spec.buffers, self._seed, pristine=pristine, trial=self.trial
        )
        if not self.trial.pending:
            state_fields.as_built = None
        self._multiple = max(self._multiple, state_fields.partition.multiple)
        entered = make_steps(state_fields, seed)
        entered.sync_collectives()
        flat = committed.replace(spec.step, spec.rank, reported)
        if reason := per_rank.refusal(state_fields, flat, resizable=spec.resizable):
            raise StateError(reason)
        bind(state, entered)
        self.steps, self._seed, self.pristine = entered, seed, False
        client.agent.publish_step(spec.step)
        restorer.await_all()
        return state, entered

    def describe(self, cause: Cause, *, usable: bool) -> Quiesced:
        entered, flat = self.steps, self.committed.flat
        usable &= not self.trial.pending  # It may yet turn out to hold the wrong first weights.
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

    def _rebuild(self, build: Callable[[], State]) -> State:
        had_state = self.committed.flat is not None
        if self._is_divided() and not self._local:  # All of it comes back from a snapshot.
            self.committed.release()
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
        self.committed.mark_dirty()
        self.pristine = False

    def _is_as_built(self) -> bool:
        has_copy = self._state is not None and fields_of(self._state).as_built is not None
        return self.pristine or self._build is not None or has_copy

    def _is_divided(self) -> bool:
        if self._state is None:
            return False
        state_fields, flat = fields_of(self._state), self.committed.flat
        if flat is None:
            return bool(state_fields.differing)
        return per_rank.is_divided(state_fields, flat)


def _drop_gradients(state_fields: StateFields) -> None:
    """The gradients that a later step adds to are part of the commit, and come back with it."""
    for value in state_fields.values.values():
        for parameter in kinds.parameters(value, kinds.kind_of(value)):
            parameter.grad = None
