"""How the job ends. Any part may give a reason to end; only ``Job`` closes it, once all is over."""

from dataclasses import dataclass

from outlast.protocol.values import ExitCode, ExitStatus

_ERRORS = (ExitCode.FAILED, ExitCode.USAGE)


@dataclass(frozen=True, slots=True)
class JobResult:
    code: ExitCode
    reason: str
    exit_status: ExitStatus | None = None  # Of the worker that is to blame.
    rank: int | None = None  # That worker's.
    join_timeout: bool = False


class Outcome:
    """Holds the rules for which of several reasons to end the job counts."""

    def __init__(self) -> None:
        self._result: JobResult | None = None

    def decide(self, result: JobResult) -> None:
        """The first result stands, except that an error overrides a finish or a stop."""
        if self._result is None or (not self.failed and result.code in _ERRORS):
            self._result = result

    def fail(self, reason: str) -> None:
        self.decide(JobResult(ExitCode.FAILED, reason))

    def refuse(self, reason: str) -> None:
        """The user asked for something that cannot work, so a restart would not help."""
        self.decide(JobResult(ExitCode.USAGE, reason))

    def correct(self, result: JobResult) -> None:
        """Changes a stop into a finish, or back, as it turns out which came first."""
        if not self.failed:
            self._result = result

    @property
    def result(self) -> JobResult | None:
        return self._result

    @property
    def decided(self) -> bool:
        return self._result is not None

    @property
    def finished(self) -> bool:
        return self._result is not None and self._result.code == ExitCode.FINISHED

    @property
    def stopped(self) -> bool:
        return self._result is not None and self._result.code == ExitCode.STOPPED

    @property
    def failed(self) -> bool:
        """Whether the job ends with an error, a refusal included."""
        return self._result is not None and self._result.code in _ERRORS

    @property
    def refused(self) -> bool:
        """Whether the job ends with a refusal, which also explains its workers' exits."""
        if self._result is None:
            return False
        error = self._result.exit_status and self._result.exit_status.error
        return self._result.code == ExitCode.USAGE or bool(error and error.refusal)
