"""The options of ``@elastic``, and which of a worker's errors they allow another try."""

from dataclasses import dataclass

from outlast.worker.guard import unloadable
from outlast.worker.guard.options import Guard


@dataclass(frozen=True, slots=True)
class ElasticOptions:
    retry_on: tuple[type[Exception], ...]
    max_failures: int
    rollback: bool
    backend: str | None
    guard: Guard


class Retries:
    """Counts a worker's own failures in a row."""

    def __init__(self, options: ElasticOptions) -> None:
        self._options = options
        self._failures = 0
        self._failed_step = 0

    def note_step(self, step: int) -> None:
        """Only new progress resets the count, and not steps that are redone after a fall-back."""
        if step > self._failed_step:
            self._failures = 0

    def leaves_to_guard(self, error: Exception) -> bool:
        """Not if the script has asked to go on after such an error, or to try loading again."""
        options = self._options
        if not isinstance(error, options.retry_on):
            return True
        retries_loading = options.retry_on != (RuntimeError,) and unloadable.find(error) is not None
        return options.rollback and not (retries_loading and self._failures < options.max_failures)

    def spend(self, error: Exception, step: int) -> None:
        """Raises unless the error gets another try, which starts after ``step``."""
        options = self._options
        if not isinstance(error, options.retry_on):
            raise error
        self._failures += 1
        self._failed_step = max(self._failed_step, step)
        if self._failures > options.max_failures:
            limit = f"Exceeded max number of recoverable failures: {options.max_failures}"
            raise RuntimeError(limit) from error
