"""Says which of the flags that were given can have no effect on this kind of script."""

from outlast.core.context import Context
from outlast.core.messages import Report, SaveEvery
from outlast.core.report_messages import Arrived, Enrolled
from outlast.core.roster import Worker
from outlast.core.values import Settings

_FLAGS = {
    "--checkpoint-every": "checkpoint_every",
    "--snapshot-every": "snapshot_every",
    "--regroup-timeout": "regroup_timeout_s",
    "--keep": "keep",
    "--score": "score",
    "--validate": "validation",
    "--resume-nonfinite": "resume_nonfinite",
}
_FOR_A_STATE = ["--snapshot-every", "--regroup-timeout", "--resume-nonfinite"]


class IdleFlags:
    def __init__(self, context: Context) -> None:
        self._context = context
        settings, defaults = context.settings, Settings()
        self._given = [
            flag
            for flag, name in _FLAGS.items()
            if getattr(settings, name) != getattr(defaults, name)
        ]
        self._asked_validation: bool | None = None  # None until a checkpoint is reported.

    def on_report(self, worker: Worker, report: Report) -> None:
        """A callback's reports have the framework's step, and ``report()``'s have none."""
        match report:
            case Enrolled():
                self._say(_FOR_A_STATE, "it is for an @elastic function, and this script has none")
                if "--checkpoint-every" in self._given:
                    self._context.tell(worker, SaveEvery(self._context.settings.checkpoint_every))
            case Arrived(step=None):
                self._say(["--checkpoint-every"], "this script saves when it calls report()")
        if isinstance(report, Arrived) and report.offer is not None:
            self._asked_validation = self._asked_validation or report.offer.task is not None

    def on_finish(self, *, reporting: bool) -> None:
        """Of a script without ``@elastic``. Until now it might have come to use the flags."""
        if not reporting:
            self._say(list(_FLAGS), "this script uses neither @elastic, report() nor a callback")
        elif self._asked_validation is False:
            self._say(["--validate"], "no report() has passed validation=True")

    def _say(self, flags: list[str], why: str) -> None:
        for flag in flags:
            if flag in self._given:
                self._context.warn(f"{flag} has no effect: {why}")
