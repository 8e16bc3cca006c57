"""Makes one decision of what the ranks of a group have found wrong with a step."""

import msgspec

from outlast.core.components import Components
from outlast.core.nodes import Worker
from outlast.core.outcome import JobResult
from outlast.core.supervision.elastic.worker_group import WorkerGroup
from outlast.core.telemetry import decision_text
from outlast.protocol import decisions
from outlast.protocol.messages import Quiesced
from outlast.protocol.values import ExitCode, ExitStatus


class Findings:
    """A group that ends over a bad step has not failed, so it uses no restart."""

    def __init__(self, parts: Components, workers: WorkerGroup) -> None:
        self._parts, self._workers = parts, workers
        self._found: dict[Worker, Quiesced] = {}
        self._decision: decisions.Decision | None = None

    @property
    def any(self) -> bool:
        return bool(self._found)

    def begin(self) -> None:
        """A generation starts."""
        self._found.clear()
        self._decision = None

    def add(self, worker: Worker, quiesced: Quiesced) -> None:
        if quiesced.proposal is not None:
            self._found[worker], self._decision = quiesced, None

    def settle(self) -> None:
        """Call it while no worker trains, so that all who have found something have said so."""
        if not self._found:
            return
        if self._decision is None:
            self._decision = self._decide()
        if self._decision.cause == "weights":
            # Only a rank that has proposed something has examined its own weights.
            quiesced = self._workers.quiesced
            for worker, holds in quiesced.items():
                if holds.proposal is None and holds.version is not None:
                    quiesced[worker] = msgspec.structs.replace(holds, version=None)

    def _decide(self) -> decisions.Decision:
        found = [self._found[worker] for worker in sorted(self._found, key=lambda w: w.rank)]
        decision = decisions.merge(
            [each.proposal for each in found if each.proposal], found[0].ranks
        )
        self._parts.decisions.add(decision)
        if decision.action == "stop":
            error = next((each.error for each in found if each.error), None)
            status = ExitStatus(1, error=error) if error else None
            result = JobResult(ExitCode.FAILED, decision_text.describe(decision), status)
            self._parts.context.outcome.decide(result)
        return decision
