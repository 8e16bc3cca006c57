"""Notices that a job has stopped moving, and finds the ranks that the others wait for."""

from collections.abc import Callable, Collection

from outlast.core.context import Context
from outlast.core.failures.root_cause import name_ranks
from outlast.core.membership.nodes import Worker
from outlast.protocol.messages import DumpStack, Heartbeat, StackDumped
from outlast.protocol.records import Hung

SILENT_S = 1.0  # Several pulses: the process is stopped, or a thread is keeping the GIL.


class HangDetector:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._pulses: dict[Worker, tuple[Heartbeat, float]] = {}
        self._moved_at = context.now
        self._reported = False
        self.distributed = False  # Some worker of this launch has been seen in torch.distributed.

    def restart(self) -> None:
        self._moved_at = self._context.now
        self._reported = False

    def forget(self, worker: Worker) -> None:
        self._pulses.pop(worker, None)

    def on_pulse(self, worker: Worker, pulse: Heartbeat) -> None:
        last, _ = self._pulses.get(worker, (None, 0))
        self._pulses[worker] = pulse, self._context.now
        begins = not self.distributed and bool(pulse.waiting or pulse.collectives or pulse.beats)
        self.distributed |= begins
        if begins or last is None or _position(last) != _position(pulse):
            self.restart()

    def on_inspected(self, worker: Worker, inspected: StackDumped) -> None:
        if worker.hang is not None:
            where = worker.rank, worker.node.host
            self._context.log(Hung(*where, worker.hang, inspected.stack, inspected.killed))
            worker.hang = worker.hang if inspected.killed else None

    def check(
        self,
        workers: Collection[Worker],
        timeout_s: float,
        *,
        kill: bool,
        suspect: Callable[[Worker], bool] = lambda _: True,
    ) -> None:
        """Has the culprits inspected. A mere report is made once for each standstill."""
        context = self._context
        if self._reported or not context.reached("hang", self._moved_at + timeout_s):
            return
        self._reported = not kill
        self._moved_at = context.now  # If killing these does not help, the next ones are due.
        context.reached("hang", context.now + timeout_s)
        culprits = self._culprits(workers, [w for w in workers if suspect(w) and not w.dismissed])
        waiting = set(workers).difference(culprits)
        if not (waiting or kill):
            return  # All are busy outside collectives, which is a script's own business.
        reason = f"no progress for {timeout_s:g} s"
        if waiting:
            verb = "waits" if len(waiting) == 1 else "wait"
            reason += f"; {name_ranks(worker.rank for worker in waiting)} {verb} for it"
        for worker in culprits:
            worker.hang = reason
            context.send(worker.node, DumpStack(worker.id, kill))

    def kill_among(self, suspects: list[Worker], reason: str) -> None:
        if not any(worker.hang for worker in suspects):
            for worker in self._culprits(suspects, suspects):
                worker.hang = reason
                self._context.send(worker.node, DumpStack(worker.id, kill=True))

    def _culprits(self, workers: Collection[Worker], suspects: list[Worker]) -> list[Worker]:
        """Those that are silent; else those that wait for nobody; else all."""
        seen = {worker: self._pulses[worker] for worker in workers if worker in self._pulses}
        least: dict[str, int] = {}
        for pulse, _ in seen.values():
            for group, entered in pulse.collectives.items():
                least[group] = min(least.get(group, entered), entered)
        quiet_s = {w: self._context.now - seen[w][1] for w in suspects if w in seen}
        # Beside one that froze long ago, a survivor's short pause is no evidence.
        limit_s = max(SILENT_S, max(quiet_s.values(), default=0) / 2)
        silent = [w for w in suspects if w not in seen or quiet_s[w] > limit_s]

        def waits(worker: Worker) -> bool:
            pulse = seen[worker][0]
            return pulse.waiting or any(n > least[group] for group, n in pulse.collectives.items())

        return silent or [worker for worker in suspects if not waits(worker)] or suspects


def _position(pulse: Heartbeat) -> object:
    return pulse.step, pulse.beats, pulse.collectives
