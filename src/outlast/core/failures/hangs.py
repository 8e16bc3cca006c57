"""Notices that a job has stopped moving, and finds the ranks that the others wait for.

An elastic job also has time limits on starting, regrouping and staging: see ``WorkerGroup.kill``.
"""

from collections.abc import Callable, Collection

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.protocol.agent_messages import DumpStack, StackDumped
from outlast.protocol.batches import heartbeat_delay_s
from outlast.protocol.messages import Heartbeat
from outlast.protocol.records import Hung
from outlast.wording import name_ranks

SILENT_S = 1.0  # Several heartbeats: the process is stopped, or a thread is keeping the GIL.


class HangDetector:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._heartbeats: dict[Worker, tuple[Heartbeat, float]] = {}
        self._moved_at = context.now
        self._reported = False
        self._deadline = context.deadline()
        self._limit = context.deadline()
        self.distributed = False  # Some worker of this launch has been seen in torch.distributed.

    def reset(self) -> None:
        """The job has moved, or has a reason not to have."""
        self._moved_at = self._context.now
        self._reported = False

    def forget(self, worker: Worker) -> None:
        self._heartbeats.pop(worker, None)

    def on_heartbeat(self, worker: Worker, heartbeat: Heartbeat) -> None:
        last, _ = self._heartbeats.get(worker, (None, 0))
        self._heartbeats[worker] = heartbeat, self._context.now
        begins = not self.distributed and bool(
            heartbeat.waiting or heartbeat.collectives or heartbeat.beats
        )
        self.distributed |= begins
        if begins or last is None or _position(last) != _position(heartbeat):
            self.reset()

    def on_stack(self, worker: Worker, dump: StackDumped) -> None:
        if worker.hang is not None:
            where = worker.rank, worker.node.host
            self._context.log(Hung(*where, worker.hang, dump.stack, dump.killed))
            worker.hang = worker.hang if dump.killed else None

    def check(
        self,
        workers: Collection[Worker],
        timeout_s: float,
        *,
        kill: bool,
        suspect: Callable[[Worker], bool] = lambda _: True,
        on_stall: Callable[[str], None] | None = None,
    ) -> None:
        """Has the culprits' stacks read.

        Without ``kill``, each standstill is reported once. In a framework's step it then
        still ends in a kill, after as long as under ``@elastic``. If every rank waits for its
        GPU, nothing shows which GPU holds up the rest, and ``on_stall`` is called instead.
        """
        context, limit_s = self._context, self._context.settings.elastic_hang_timeout_s
        if not kill and self._train(workers) and self._limit.reached(self._moved_at + limit_s):
            kill, timeout_s = True, limit_s
        elif self._reported or not self._deadline.reached(self._moved_at + timeout_s):
            return
        self._reported = not kill
        if kill:
            self._moved_at = context.now  # If killing these does not help, the next ones are due.
            self._deadline.set(context.now + timeout_s)
        suspects = [w for w in workers if suspect(w) and not w.dismissed]
        culprits = self._culprits(workers, suspects)
        waiting = set(workers).difference(culprits)
        if not (waiting or kill):
            return  # All are busy outside collectives, which is a script's own business.
        reason = f"no progress for {timeout_s:g} s"
        if on_stall and len(culprits) == len(suspects) > 1 and all(map(self._stalled, culprits)):
            on_stall(f"{reason}, and every rank waits for its GPU")
            return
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

    def _train(self, workers: Collection[Worker]) -> bool:
        return all(w in self._heartbeats and self._heartbeats[w][0].training for w in workers)

    def _stalled(self, worker: Worker) -> bool:
        return worker in self._heartbeats and self._heartbeats[worker][0].gpu_stalled

    def _culprits(self, workers: Collection[Worker], suspects: list[Worker]) -> list[Worker]:
        """Who is blamed for a hang.

        First, the workers whose heartbeats have stopped. If there are none, those that wait for
        nobody: they have entered no collective that a peer has yet to enter. NCCL counts a
        collective when it is queued, so those with an idle GPU go first. Otherwise all.
        """
        seen = {
            worker: self._heartbeats[worker] for worker in workers if worker in self._heartbeats
        }
        least: dict[str, int] = {}
        for heartbeat, _ in seen.values():
            for group, entered in heartbeat.collectives.items():
                least[group] = min(least.get(group, entered), entered)
        quiet_s = {w: self._context.now - seen[w][1] for w in suspects if w in seen}
        # If one worker has been silent for long, a far shorter silence of another is chance.
        limit_s = max(
            SILENT_S + 2 * heartbeat_delay_s(len(workers)), max(quiet_s.values(), default=0) / 2
        )
        silent = [w for w in suspects if w not in seen or quiet_s[w] > limit_s]

        def waits(worker: Worker) -> bool:
            heartbeat = seen[worker][0]
            return heartbeat.waiting or any(
                n > least[group] for group, n in heartbeat.collectives.items()
            )

        behind = [worker for worker in suspects if worker in seen and not waits(worker)]
        return silent or [w for w in behind if not self._stalled(w)] or behind or suspects


def _position(heartbeat: Heartbeat) -> object:
    return heartbeat.step, heartbeat.beats, heartbeat.collectives
