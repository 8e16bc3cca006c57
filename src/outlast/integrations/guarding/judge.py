"""Has all ranks come to one decision about a step, and tells the coordinator of it."""

import array
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import msgspec
import torch

from outlast.errors import Stop
from outlast.integrations.guarding.probe import Probe
from outlast.integrations.recovery import Recovery
from outlast.integrations.run import RunClient
from outlast.protocol.decisions import Decision, merge
from outlast.protocol.messages import Decided
from outlast.protocol.values import Value
from outlast.worker.guard import spikes
from outlast.worker.guard.options import Guard
from outlast.worker.guard.policy import Policy
from outlast.worker.pytorch import tensors
from outlast.worker.pytorch.norms import Norm


class Shortage(Value):
    """A pass has run out of memory."""

    detail: str
    size: int
    samples: tuple[int, ...]
    fixed_by: str


class Evidence(Value):
    """What a rank knows of a step in which some rank has trouble."""

    samples: tuple[int, ...] = ()
    unloadable: tuple[tuple[int, str], ...] = ()
    shortage: Shortage | None = None
    is_finite: bool = True  # Its gradients after the all-reduce.
    own_norm: float = 0.0  # Theirs before it, where that is known. NaN if its loss is not finite.
    has_finite_weights: bool = True
    can_repeat: bool = True
    collectives: int = 0


class Judge:
    """Steps are the run's."""

    def __init__(
        self,
        run: RunClient,
        recovery: Recovery,
        guard: Guard,
        weights: Callable[[], list[torch.Tensor]],
    ) -> None:
        self._run, self._recovery, self._guard, self._weights = run, recovery, guard, weights
        # A weight that has an infinity from the start, as a learned mask does, may keep it.
        self._masks = {n: t.shape for n, t in _not_finite(weights()) if not t.isnan().any()}
        recovery.masks = {str(place): shape for place, shape in self._masks.items()}
        # An earlier training's samples and micro-batches are not this one's.
        base, lasting = run.place.training.base, ("memory", "unloadable")
        ours = (
            each for each in recovery.decisions if each.step > base or each.cause not in lasting
        )
        self.policy = Policy(guard, ours)
        self.probe = Probe(is_thorough=any(each.action == "redo" for each in recovery.decisions))
        self.window = b""  # The recent norms.
        self._norm = 0.0  # Of the last exchange, over all ranks.
        self._spike: str | None = None

    def exchange(
        self,
        norm: float,
        own: Callable[[], Evidence],
        *,
        has_trouble: bool,
        patience_s: float | None = None,
    ) -> list[Evidence]:
        """All ranks call it. Returns the evidence of each, or nothing if all is well.

        A ``norm`` that is not finite is compared with no other.
        """
        gathered = self._recovery.gather(struct.pack("dd", norm, has_trouble), patience_s)
        numbers = array.array("d", b"".join(gathered))
        # Of shards' norms this is a fixed fraction of the whole, which serves to find spikes.
        self._norm, self._spike = math.hypot(*numbers[::2]) / math.sqrt(len(gathered)), None
        if self._guard.spike and math.isfinite(self._norm):
            self._spike = spikes.spike(self.window, self._norm, self._guard.spike)
        if not (any(numbers[1::2]) or self._spike):
            return []
        gathered = self._recovery.gather(msgspec.msgpack.encode(own()))
        return [msgspec.msgpack.decode(data, type=Evidence) for data in gathered]

    def decide(self, step: int, ranks: list[Evidence], *, redo: bool = True) -> Decision | None:
        """What becomes of the step's gradients. With None, they are applied."""
        for rank, evidence in enumerate(ranks):
            for failure in evidence.unloadable:
                self.take(self.on_unloadable(step, rank, *failure))
        self._require_finite(step - 1, [each.has_finite_weights for each in ranks], made_here=False)
        short = [self.on_shortage(step, n, e.shortage) for n, e in enumerate(ranks) if e.shortage]
        if short:
            return merge(short, len(ranks))
        is_finite = all(each.is_finite for each in ranks)
        if is_finite and not self._spike:
            return None
        self.probe.is_thorough = True
        found: dict[str, Any] = {
            "samples": tuple(dict.fromkeys(sample for each in ranks for sample in each.samples)),
            "ranks": _culprits(ranks, is_spike=is_finite),
            "detail": self._spike or "",
        }
        cause: Literal["spike", "nonfinite"] = "spike" if is_finite else "nonfinite"
        return self.policy.on_gradients(step, cause, redo=redo, **found)

    def on_shortage(self, step: int, rank: int, shortage: Shortage) -> Decision:
        found = {"ranks": (rank,), "samples": shortage.samples, "detail": shortage.detail}
        return self.policy.on_out_of_memory(
            step, shortage.size, fixed_by=shortage.fixed_by, **found
        )

    def on_unloadable(
        self, step: int, rank: int, sample: int, why: str, needed: str = ""
    ) -> Decision:
        found = {"ranks": (rank,), "detail": why}
        return self.policy.on_unloadable(step, (sample,), redo=False, needed=needed, **found)

    def has_finite_weights(self, statistics: Sequence[torch.Tensor] = ()) -> bool:
        """If not, this rank gives up its commit before any peer can ask for a restart."""
        if self._guard.nonfinite == "ignore":
            return True
        found = _not_finite([*self._weights(), *statistics])
        if all(place in self._masks and not each.isnan().any() for place, each in found):
            return True
        self._recovery.withdraw()
        return False

    def examine(self, step: int, statistics: Sequence[torch.Tensor], *, made_here: bool) -> None:
        """All ranks call it. Unless their weights are finite, they go back or stop."""
        verdicts = self._recovery.gather(bytes([self.has_finite_weights(statistics)]))
        self._require_finite(step, [bool(each[0]) for each in verdicts], made_here=made_here)
        self.end_step(step, updated=False)  # A restart may have mended them, with no step left.

    def take(self, decision: Decision) -> None:
        """All ranks call it, with the same decision."""
        if decision.action == "stop":
            self.leave(decision)
        self.policy.learn(decision)
        self._tell(decision)

    def keep_norm(self) -> None:
        """The step of the last exchange is to be applied."""
        if self._guard.spike and math.isfinite(self._norm):
            self.window = spikes.extended(self.window, self._norm)

    def end_step(self, step: int, *, updated: bool) -> None:
        for decision in self.policy.on_step_end(step, updated=updated):
            self._tell(decision)

    def leave(self, decision: Decision) -> NoReturn:
        """Ends all workers once their last commit is safe. Unless the job stops, they restart.

        One rank can do so alone, whatever the others are waiting for.
        """
        self._run.await_checkpoints()
        if decision.action == "stop":  # A job that has failed would rescue nothing.
            self._recovery.await_rescue()
            self._run.channel.send(Decided(decision, leaves=True))
            raise Stop(1)
        self._run.channel.send(Decided(decision, leaves=True))
        self._recovery.await_rescue()
        raise Stop

    def _tell(self, decision: Decision) -> None:
        # Rank 0 might die before its message is out, while a peer's state of this step survives.
        self._run.channel.send(Decided(decision))

    def _require_finite(self, step: int, verdicts: list[bool], *, made_here: bool) -> None:
        if spoiled := [rank for rank, is_finite in enumerate(verdicts) if not is_finite]:
            proposals = [
                self.policy.on_weights(step, made_here=made_here, ranks=(rank,)) for rank in spoiled
            ]
            self.leave(merge(proposals, len(verdicts)))


def _not_finite(values: list[torch.Tensor]) -> list[tuple[int, torch.Tensor]]:
    """Each with its place in the list."""
    if math.isfinite(Norm(each for each in values if each.is_floating_point()).read()):
        return []
    return [
        (n, each)
        for n, each in enumerate(map(tensors.local, values))
        if not tensors.is_finite(each)
    ]


def _culprits(ranks: list[Evidence], *, is_spike: bool) -> tuple[int, ...]:
    """The all-reduce spreads a fault to all ranks, so what they had before it counts first."""
    if is_spike:
        largest = max(each.own_norm for each in ranks)
        found = [n for n, each in enumerate(ranks) if each.own_norm >= largest / 2]
    else:
        found = [n for n, each in enumerate(ranks) if not math.isfinite(each.own_norm)]
        found = found or [n for n, each in enumerate(ranks) if not each.is_finite]
    return () if len(found) == len(ranks) > 1 else tuple(found)
