"""Collects the evidence on a job's failures, and gives the account that ends a failed run."""

from outlast.core import blame
from outlast.core.catalog import Catalog
from outlast.core.roster import Worker
from outlast.core.values import Failure


class Inquest:
    def __init__(self) -> None:
        self.pending: list[tuple[float, Worker, Failure]] = []  # Since the gang last started.
        self.lost_node: str | None = None
        self.restarted_at: float | None = None  # When the failure behind a restart was noticed.
        self._first: str | None = None
        self._latest = "a step raised, and no worker holds a whole state to redo it from"
        self._latest_headline = self._first_headline = ""

    def add(self, worker: Worker, failure: Failure, now: float) -> None:
        """A worker that raised failed then, however long it took to exit."""
        self.pending.append((now if worker.left_at is None else worker.left_at, worker, failure))

    def take_pending(self) -> list[tuple[Worker, Failure]]:
        pending, self.pending = sorted(self.pending, key=lambda item: item[0]), []
        return [(worker, failure) for _, worker, failure in pending]

    def close(self) -> tuple[Worker | None, Failure | None, list[int]]:
        """The worker that brought the gang down, unless a lost node did, and its victims."""
        self.restarted_at = min((at for at, _, _ in self.pending), default=None)
        pending, lost_node, self.lost_node = self.take_pending(), self.lost_node, None
        failures = [failure for _, failure in pending]
        if lost_node is not None and all(map(blame.is_victim, failures)):
            self._note(lost_node, lost_node)
            return None, None, []
        cause, victims = blame.first_cause(failures)
        self.conclude(cause, victims)
        return next(worker for worker, failure in pending if failure is cause), cause, victims

    def conclude(self, cause: Failure, victims: list[int]) -> None:
        self._note(blame.headline(cause), blame.explain(cause, victims))

    def account(self, why_no_restart: str) -> str:
        """The latest failure in full, and the original one if it was another."""
        text = f"{self._latest}\n  No restart: {why_no_restart}."
        if self._first is not None and self._first_headline != self._latest_headline:
            text += f"\n  The run's first failure: {self._first}"
        return text

    @staticmethod
    def resume_hint(catalog: Catalog, own_line: bool) -> str:
        latest = catalog.latest()
        hint = (
            "There was nothing to save."
            if latest is None and not catalog.had_any
            else f"The same --run-dir resumes from {latest.name}."
            if latest is not None
            else ""
        )
        return hint and (f"\n  {hint}" if own_line else f". {hint}")

    def _note(self, headline: str, explanation: str) -> None:
        self._latest_headline, self._latest = headline, explanation
        if self._first is None:
            self._first_headline, self._first = headline, explanation
