"""The flags that steer an ``@elastic`` function, in a job that has none.

A framework's callback follows ``--checkpoint-every``. For the rest, the user is told.
"""

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.protocol.messages import SaveEvery, WorkerMessage
from outlast.protocol.report_messages import BarrierReached, Registered
from outlast.protocol.values import Settings

_DEFAULTS = Settings()


def on_message(
    context: Context, worker: Worker, message: WorkerMessage, *, takes_snapshots: bool
) -> None:
    settings = context.settings
    match message:
        case Registered():
            _warn_of_regroup_timeout(context)
            if settings.checkpoint_every_given:
                context.tell(worker, SaveEvery(settings.checkpoint_every))
        case BarrierReached():
            if not takes_snapshots:
                _warn_of_callback_flags(context)
            if settings.checkpoint_every_given and message.step is None:  # A callback gives a step.
                context.warn(
                    "--checkpoint-every has no effect: this script saves by its own report()"
                )


def on_plain_end(context: Context) -> None:
    """Until it ends, a script may yet come to use Outlast."""
    _warn_of_callback_flags(context)
    _warn_of_regroup_timeout(context)
    if context.settings.checkpoint_every_given:
        context.warn("--checkpoint-every has no effect without an @elastic function or a callback")


def _warn_of_callback_flags(context: Context) -> None:
    settings = context.settings
    given = {
        "--snapshot-every": settings.snapshot_every,
        "--skip-steps": settings.skip_steps,
        "--guard": settings.guard or None,
    }
    for flag in (flag for flag, value in given.items() if value is not None):
        context.warn(f"{flag} has no effect without an @elastic function or a callback")


def _warn_of_regroup_timeout(context: Context) -> None:
    if context.settings.regroup_timeout_s != _DEFAULTS.regroup_timeout_s:
        context.warn("--regroup-timeout has no effect without an @elastic function")
