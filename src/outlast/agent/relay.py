"""Passes a node's messages on to the coordinator. In a large job, routine ones travel together."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol.batches import heartbeat_delay_s
from outlast.protocol.values import Metrics

# All of a node's workers send one of these at about the same moment. Each waits this many seconds
# for the others. A worker makes many store calls in a row, so those cannot wait for long.
_LINGER_S: dict[type, float] = {
    m.StoreCall: 0.002,
    m.StepHeld: 0.005,
    **dict.fromkeys((m.Stepped, m.ShardHeld, m.SnapshotStaged, m.DigestsReported), 0.02),
}


class Relay:
    """Any other message is sent at once, after all that was held back."""

    def __init__(
        self,
        send: Callable[[am.NodeMessage], None],
        call_later: Callable[[float, Callable[[], None]], asyncio.TimerHandle],
    ) -> None:
        self._call_later = call_later
        self._send = send
        self._delay_s = 0.0
        self._workers = 1
        self._heartbeats: dict[str, list[m.Heartbeat]] = {}
        self._lingering: list[am.FromWorker] = []
        self._summary: asyncio.TimerHandle | None = None
        self._linger: asyncio.TimerHandle | None = None

    def resize(self, ranks: int, workers: int) -> None:
        """``workers`` are those of this node."""
        self._delay_s, self._workers = heartbeat_delay_s(ranks), workers

    def report(self, message: am.NodeMessage) -> None:
        inner = message.message if self._delay_s and isinstance(message, am.FromWorker) else None
        if isinstance(message, am.FromWorker) and isinstance(inner, m.Heartbeat):
            held = self._heartbeats.get(message.worker)
            if held and held[-1].generation != inner.generation:
                self._send_summary()
            self._heartbeats.setdefault(message.worker, []).append(inner)
            self._summary = self._summary or self._call_later(self._delay_s, self._send_summary)
        elif isinstance(message, am.FromWorker) and (wait_s := _LINGER_S.get(type(inner))):
            self._lingering.append(message)
            self._linger = self._linger or self._call_later(wait_s, self._send_lingering)
            if len(self._lingering) >= self._workers:
                self._send_lingering()
        else:
            self.flush()
            self._send(message)

    def flush(self) -> None:
        self._send_lingering()
        self._send_summary()

    def _send_lingering(self) -> None:
        if self._linger is not None:
            self._linger.cancel()
            messages, self._lingering, self._linger = self._lingering, [], None
            self._send(am.FromWorkers(messages))

    def _send_summary(self) -> None:
        if self._summary is not None:
            self._summary.cancel()
            heartbeats, self._heartbeats, self._summary = self._heartbeats, {}, None
            self._send(summarize(heartbeats))


def summarize(by_worker: dict[str, list[m.Heartbeat]]) -> am.FromWorkers:
    """One heartbeat for each worker. The first of a generation has the sums of all the metrics."""
    # By generation and step: the number of ranks, their sums, and what rank 0 gave.
    sums: dict[int, dict[int, tuple[int, dict[str, float], Metrics]]] = {}
    seen: list[object] = []
    merged: dict[str, m.Heartbeat] = {}
    for worker, beats in by_worker.items():
        by_step = sums.setdefault(beats[-1].generation, {})
        for step, values, given in (each for beat in beats for each in beat.recorded):
            ranks, total, all_given = by_step.get(step, (0, {}, {}))
            total |= {name: total.get(name, 0.0) + value for name, value in values.items()}
            by_step[step] = ranks + 1, total, all_given | given
        # Only a difference is news, and at step 1 that a second rank has got that far.
        digests = [d for beat in beats for d in beat.digests if d[0].step == 1 or d not in seen]
        seen += digests
        timed = [each for beat in beats for each in beat.timed]
        merged[worker] = replace(beats[-1], recorded=[], digests=digests, timed=timed)
    for worker, beat in merged.items():
        if by_step := sums.pop(beat.generation, {}):
            recorded = [(step, total, given) for step, (_, total, given) in sorted(by_step.items())]
            summed = {step: ranks for step, (ranks, _, _) in by_step.items()}
            merged[worker] = replace(beat, recorded=recorded, summed=summed)
    return am.FromWorkers([am.FromWorker(worker, beat) for worker, beat in merged.items()])
