"""Fingerprints the ``State`` of an ``@elastic`` function at each commit of a drill."""

import torch

from outlast.drill.hooks import tracing
from outlast.drill.hooks.fingerprints import fingerprint
from outlast.protocol.messages import InitGroup
from outlast.worker.fields import kinds
from outlast.worker.guard.gradients import NORMS
from outlast.worker.state.state_fields import StateFields

_tracer = tracing.tracer()  # Before the script can start a process that would inherit the plan.


def trace_commit(state_fields: StateFields, spec: InitGroup) -> None:
    if _tracer is None:
        return
    step, fingerprints, invariant = state_fields.step, {}, state_fields.is_invariant
    for name, value in state_fields.values.items():
        if name == NORMS:
            continue
        if invariant and name in state_fields.per_rank:
            continue  # It may depend on which micro-batches the rank was given.
        kind = kinds.kind_of(value)
        state = kinds.read(name, value, kind)
        if kind == "module" and spec.rank and name not in state_fields.per_rank:
            # A restore gives every rank the buffers of rank 0, so this rank's may well differ.
            state = {key: t for key, t in state.items() if isinstance(t, torch.nn.Parameter)}
        fingerprints[name] = fingerprint(state, rank=spec.rank)
    place = spec.rank, spec.world_size
    _tracer.note(
        "state", step, place, fingerprints, last=_tracer.ends_at(step), invariant=invariant
    )
