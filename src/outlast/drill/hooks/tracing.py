"""A worker's part in ``outlast drill``: it records each step, and waits where the fault is due."""

import functools
import os
import time
from typing import Literal

import msgspec

from outlast.drill.hooks.fingerprints import Fingerprint
from outlast.protocol.framing import frame
from outlast.protocol.values import Value
from outlast.worker.heartbeat import progress

VARIABLE = "OUTLAST_DRILL"
TRACE, RELEASED = "trace", "released"
GUARDED, STRUCK = (
    "guarded",
    "struck",
)  # A guarded step has made a backward pass, and one was spoiled.
Strike = Literal["nan", "memory"]


class TracePlan(Value):
    folder: str
    last_step: int | None = None
    gate: tuple[int, int] | None = None  # The step, and the rank that waits after it.
    strike: Strike | None = None  # What befalls that rank's next backward pass.


class Row(Value):
    """Says that a rank has ended a step.

    If it ``holds``, it waits at the gate, or for ever at the end.
    """

    kind: Literal["state", "report"]
    step: int
    rank: int
    size: int
    pid: int
    time: float
    holds: Literal["gate", "end", None]
    fields: dict[str, Fingerprint]
    invariant: bool = False  # The job promises the same bits on any number of workers.


class Tracer:
    def __init__(self, plan: TracePlan) -> None:
        self.plan = plan

    def ends_at(self, step: int) -> bool:
        return self.plan.last_step is not None and step >= self.plan.last_step

    def note(
        self,
        kind: Literal["state", "report"],
        step: int,
        place: tuple[int, int],
        fields: dict[str, Fingerprint],
        *,
        last: bool,
        invariant: bool = False,
    ) -> None:
        """``place`` is the rank and the number of workers."""
        folder = self.plan.folder
        gated = self.plan.gate == (step, place[0]) and not os.path.exists(f"{folder}/{RELEASED}")
        holds: Literal["gate", "end", None] = "end" if last else "gate" if gated else None
        row = Row(kind, step, *place, os.getpid(), time.time(), holds, fields, invariant)
        with open(f"{folder}/{TRACE}", "ab", buffering=0) as file:
            file.write(frame(row))
        while last or (gated and not os.path.exists(f"{folder}/{RELEASED}")):
            progress.beats += 1
            time.sleep(0.002)


@functools.cache
def tracer() -> Tracer | None:
    """None outside a drill."""
    plan = os.environ.pop(VARIABLE, None)  # A trainer that this worker starts is not drilled.
    return Tracer(msgspec.json.decode(plan, type=TracePlan)) if plan else None
