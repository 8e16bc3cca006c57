"""Notices that a job has stopped moving, and finds the ranks that the others wait for."""

from collections.abc import Collection

from outlast.core.blame import name_ranks
from outlast.core.context import Context
from outlast.core.messages import Inspect, Pulse
from outlast.core.roster import Worker

SILENT_S = 1.5  # Several pulses: the process is stopped, or a thread is keeping the GIL.


class HangWatch:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._pulses: dict[Worker, tuple[Pulse, float]] = {}
        self._moved_at = context.now
        self._judged = False
        self.distributed = False  # Some worker has been seen in torch.distributed.

    def restart(self) -> None:
        self._moved_at = self._context.now
        self._judged = False

    def forget(self, worker: Worker) -> None:
        self._pulses.pop(worker, None)

    def on_pulse(self, worker: Worker, pulse: Pulse) -> None:
        last, _ = self._pulses.get(worker, (None, 0))
        self._pulses[worker] = pulse, self._context.now
        self.distributed |= pulse.waiting or bool(pulse.collectives) or pulse.beats > 0
        if last is None or _position(last) != _position(pulse):
            self.restart()

    def check(self, workers: Collection[Worker], timeout_s: float, *, kill: bool) -> None:
        """Has the culprits inspected, once for each standstill."""
        context = self._context
        if self._judged or not context.reached("hang", self._moved_at + timeout_s):
            return
        self._judged = True
        culprits, waiting = self._divide(workers)
        if not (waiting or kill):
            return  # All are busy outside collectives, which is a script's own business.
        reason = f"no progress for {timeout_s:g} s"
        if waiting:
            verb = "waits" if len(waiting) == 1 else "wait"
            reason += f"; {name_ranks(worker.rank for worker in waiting)} {verb} for it"
        for worker in culprits:
            worker.hang = reason
            context.send(worker.node, Inspect(worker.id, kill))

    def _divide(self, workers: Collection[Worker]) -> tuple[list[Worker], list[Worker]]:
        """The culprits, and those that wait for them."""
        seen = {worker: self._pulses[worker] for worker in workers if worker in self._pulses}
        least: dict[str, int] = {}
        for pulse, _ in seen.values():
            for group, entered in pulse.collectives.items():
                least[group] = min(least.get(group, entered), entered)
        latest = max((at for _, at in seen.values()), default=0.0)
        silent_before = max(latest, self._context.now - SILENT_S) - SILENT_S / 2
        culprits = [worker for worker, (_, at) in seen.items() if at < silent_before]
        culprits = culprits or [
            worker
            for worker, (pulse, _) in seen.items()
            if not pulse.waiting and all(n == least[g] for g, n in pulse.collectives.items())
        ]
        guilty = set(culprits or workers)
        return [w for w in workers if w in guilty], [w for w in workers if w not in guilty]


def _position(pulse: Pulse) -> object:
    return pulse.step, pulse.beats, pulse.collectives
