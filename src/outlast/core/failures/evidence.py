"""What is known of how a launch went wrong. It is judged once all its workers are gone."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from outlast.core.failures import root_cause
from outlast.core.nodes import Worker
from outlast.protocol.values import Failure


@dataclass(slots=True)
class Evidence:
    """Truthy once a worker has failed, a node is lost or storage has refused a checkpoint."""

    failures: list[tuple[float, Worker, Failure]] = field(default_factory=list)
    clean_exits: list[tuple[Worker, Failure]] = field(default_factory=list)
    lost_node: str | None = None  # As a sentence.
    storage_problem: str | None = None

    def __bool__(self) -> bool:
        return bool(self.failures) or self.outside_cause is not None

    @property
    def outside_cause(self) -> str | None:
        """What has gone wrong that is no worker's failure."""
        return self.lost_node or self.storage_problem

    def add(self, worker: Worker, failure: Failure, now: float) -> None:
        """Dates the failure from the worker's exception, if it raised one, not from its exit."""
        at = now if worker.raised_at is None else worker.raised_at
        self.failures.append((at, worker, failure))

    @property
    def began_at(self) -> float | None:
        return min((at for at, _, _ in self.failures), default=None)

    def in_order(self) -> list[tuple[Worker, Failure]]:
        ordered = sorted(self.failures, key=lambda item: item[0])
        return [(worker, failure) for _, worker, failure in ordered]

    def shows_only_victims(self, running: Iterable[Worker]) -> bool:
        """Whether all that is known so far is that some ranks have lost a peer."""
        raised = any(w.error is not None and not w.error.lost_peer for w in running)
        victims = all(root_cause.is_victim(failure) for _, _, failure in self.failures)
        return victims and not (raised or self.clean_exits or self.outside_cause)

    def blame(self) -> tuple[Worker, Failure, list[int]] | None:
        """The worker at fault, its failure and its victims. None if the cause lies outside."""
        suspects = self.in_order()
        if all(root_cause.is_victim(failure) for _, failure in suspects):
            if self.outside_cause is not None:
                return None
            suspects += self.clean_exits[:1]  # It left while the others still needed it.
        cause, victims = root_cause.first_cause([failure for _, failure in suspects])
        return next(worker for worker, failure in suspects if failure is cause), cause, victims
