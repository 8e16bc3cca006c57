"""Notes in the event log what the job is doing: when that changes, and now and then meanwhile.

The log must not grow with the steps, so the intervals grow, and readers work out the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Protocol

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.core.telemetry.metrics import interval_s
from outlast.protocol.messages import Heartbeat
from outlast.protocol.records import Activity, RanksAssigned, Sampled

_MIN_INTERVAL_S = 1.0


class ProgressSource(ABC):
    """What the log asks the job's supervisor."""

    @property
    @abstractmethod
    def step(self) -> int | None: ...

    @property
    @abstractmethod
    def counts_steps(self) -> bool:
        """A plain script shows no steps."""

    @property
    @abstractmethod
    def members(self) -> Collection[Worker]:
        """Those of the latest generation. It is the same object until their ranks change."""

    @abstractmethod
    def activity(self, *, in_rendezvous: bool) -> Activity: ...

    @abstractmethod
    def waiting_for(self, activity: Activity) -> str:
        """As in "ranks 2, 3 to start", or empty."""

    def stragglers(self) -> dict[int, float]:
        return {}


class SnapshotSource(Protocol):
    """What the log asks of the job's snapshots."""

    @property
    def snapshot_steps(self) -> int | None: ...

    def steps_at_risk(self, step: int) -> tuple[int, int]: ...


class ProgressLog:
    def __init__(self, context: Context, snapshots: SnapshotSource) -> None:
        self._context = context
        self._snapshots = snapshots
        self._began = self._moved_at = context.now
        self._activity: Activity | None = None
        self._step: int | None = None
        self._saving_s: dict[Worker, float] = {}  # Each worker's total so far.
        self._unlogged_s: dict[Worker, float] = {}
        self._ranks: dict[str, list[int]] = {}
        self._members: Collection[Worker] = ()
        self._last_step: int | None = None
        self._next = context.deadline()
        self.recovering = False  # There was a failure or a takeover, and no training since.

    def has_heard_from(self, workers: int) -> bool:
        return len(self._saving_s) >= workers

    def on_heartbeat(self, worker: Worker, heartbeat: Heartbeat) -> None:
        more_s = heartbeat.saving_s - self._saving_s.setdefault(worker, 0.0)
        if more_s > 0:
            self._saving_s[worker] = heartbeat.saving_s
            self._unlogged_s[worker] = self._unlogged_s.get(worker, 0.0) + more_s

    def forget(self, worker: Worker) -> None:
        self._saving_s.pop(worker, None)

    def note_progress(self) -> None:
        self._moved_at = self._context.now

    def note_last_step(self, step: int | None) -> None:
        """A supervisor is done. The next record still shows how far its workers had come."""
        self._last_step = step

    def advance(self, source: ProgressSource, in_rendezvous: bool, *, force: bool) -> None:
        context, was = self._context, self._activity
        self._log_ranks(source.members)
        activity = source.activity(in_rendezvous=in_rendezvous)
        self.recovering = activity == "recovery" or (self.recovering and activity != "training")
        step = source.step if self._last_step is None else self._last_step
        if was == "training" and activity != was and step is not None and self._step is not None:
            step = max(step, self._step)  # How far it had come, even if it has already gone back.
        if step != self._step or was != "training":
            self._moved_at = context.now
        force |= activity != was or (self._step is None and step is not None)
        self._activity, self._step, self._last_step = activity, step, None
        every_s = max(interval_s(context.now - self._began), _MIN_INTERVAL_S)
        if self._next.waited(every_s) or force:
            self._next.set(context.now + every_s)
            self._log_sample(source, activity, step)

    def _log_sample(self, source: ProgressSource, activity: Activity, step: int | None) -> None:
        context, training = self._context, activity == "training"
        if activity == "checkpoint":
            waiting_for = "a checkpoint to be written"
        else:
            stopping = training and context.outcome.stopped
            waiting_for = source.waiting_for(activity) or ("a checkpoint, to stop" * stopping)
        stragglers = source.stragglers() if training else {}
        saving_s, self._unlogged_s = max(self._unlogged_s.values(), default=0.0), {}
        shows_progress = step is not None or context.settings.checkpoint_dir is not None
        stalled_s = context.now - self._moved_at if shows_progress else 0
        times = round(stalled_s, 4), round(saving_s, 4)
        at_risk = self._snapshots.steps_at_risk(step) if training and step is not None else None
        every = self._snapshots.snapshot_steps if at_risk else None
        rest = *times, waiting_for, stragglers, source.counts_steps, at_risk, every
        context.log(Sampled(activity, step, *rest))

    def _log_ranks(self, members: Collection[Worker]) -> None:
        """Only the nodes whose ranks have changed are logged."""
        if members is self._members or not members:
            return
        ranks: dict[str, list[int]] = {}
        for worker in members:
            ranks.setdefault(worker.node.id, []).append(worker.rank)
        nodes = self._ranks | ranks
        changed = {n: ranks.get(n, []) for n in nodes if self._ranks.get(n) != ranks.get(n)}
        self._members, self._ranks = members, ranks
        if changed:
            self._context.log(RanksAssigned(self._context.generation, changed))
