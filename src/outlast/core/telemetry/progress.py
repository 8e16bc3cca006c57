"""Notes in the event log what the job is doing: when that changes, and now and then meanwhile."""

from collections.abc import Callable, Iterable

from outlast.core.context import Context
from outlast.core.membership.nodes import Worker
from outlast.core.telemetry.metrics import interval_s
from outlast.protocol.messages import Heartbeat
from outlast.protocol.records import Activity, RanksAssigned, Sampled

_MIN_INTERVAL_S = 1.0


class ProgressLog:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._began = self._moved_at = context.now
        self._activity: Activity | None = None
        self._step: int | None = None
        self._saving_s: dict[Worker, float] = {}  # Each worker's total, as of its last pulse.
        self._unlogged_s: dict[Worker, float] = {}
        self._ranks: dict[str, list[int]] = {}

    def has_heard_from(self, workers: int) -> bool:
        return len(self._saving_s) >= workers

    def on_pulse(self, worker: Worker, pulse: Heartbeat) -> None:
        more_s = pulse.saving_s - self._saving_s.setdefault(worker, 0.0)
        if more_s > 0:
            self._saving_s[worker] = pulse.saving_s
            self._unlogged_s[worker] = self._unlogged_s.get(worker, 0.0) + more_s

    def forget(self, worker: Worker) -> None:
        self._saving_s.pop(worker, None)

    def note_progress(self) -> None:
        self._moved_at = self._context.now

    def note_ranks(self, members: Iterable[Worker]) -> None:
        """Only the nodes whose ranks have changed are logged."""
        ranks: dict[str, list[int]] = {}
        for worker in members:
            ranks.setdefault(worker.node.id, []).append(worker.rank)
        nodes = self._ranks | ranks
        changed = {n: ranks.get(n, []) for n in nodes if self._ranks.get(n) != ranks.get(n)}
        self._ranks = ranks
        if changed:
            self._context.log(RanksAssigned(self._context.generation, changed))

    def advance(
        self,
        activity: Activity,
        step: int | None,
        details: Callable[[], tuple[str, dict[int, float]]],
        *,
        stepped: bool,
        now: bool,
    ) -> None:
        """``details`` gives what the job waits for, and its stragglers."""
        context, was = self._context, self._activity
        if was == "training" and activity != was and step is not None and self._step is not None:
            step = max(step, self._step)  # How far it had come, even if it has already gone back.
        if step != self._step or was != "training":
            self._moved_at = context.now
        now |= self._step is None and step is not None
        self._activity, self._step = activity, step
        every_s = max(interval_s(context.now - self._began), _MIN_INTERVAL_S)
        if not (context.due("sample", every_s) or activity != was or now):
            return
        context.cancel("sample")
        context.due("sample", every_s)
        waiting_for, stragglers = details()
        saving_s, self._unlogged_s = max(self._unlogged_s.values(), default=0.0), {}
        counts = step is not None or context.settings.checkpoint_dir is not None
        stalled_s = context.now - self._moved_at if counts else 0
        times = round(stalled_s, 4), round(saving_s, 4)
        context.log(Sampled(activity, step, *times, waiting_for, stragglers, stepped))
