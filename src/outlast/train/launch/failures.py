"""Turns a failed job into a trainer's exception, with the workers' exceptions inside."""

import contextlib
import pickle

from outlast.core.failures.policy import spent
from outlast.errors import OutlastError, UsageError
from outlast.protocol.values import ExitCode
from outlast.train.launch.agent_process import AgentResult
from outlast.train.launch.payloads import WorkerException
from outlast.train.result import WorkerGroupError

# Whole phrases, since a line may also quote the script's own error.
_WORDINGS = {
    spent(0): "max_failures is 0",
    "--hang-timeout would kill it": "hang_timeout_s would kill it",
    "The same --run-dir resumes": "The same run resumes",
    "choose another --run-dir": "give RunConfig another name",
    "a --run-dir on shared storage": "a storage_path that all share",
    "--run-dir: ": "RunConfig: ",
}


def reworded(text: str) -> str:
    """Replaces the flags in an agent's message with the config fields that a trainer has."""
    for flag_wording, config_wording in _WORDINGS.items():
        text = text.replace(flag_wording, config_wording)
    return text


def error_of(results: list[AgentResult]) -> OutlastError:
    dismiss = results[-1].dismiss
    if dismiss.code == ExitCode.USAGE and dismiss.rank is None:
        return UsageError(reworded(dismiss.text))
    failures: dict[int, BaseException] = {}
    if dismiss.rank is not None:
        exceptions = [event for result in results for event in result.exceptions]
        raised = dismiss.exit_status.error if dismiss.exit_status else None
        if raised and (own := [event for event in exceptions if event.rank == dismiss.rank]):
            # A resize starts new workers without counting a restart, so the count alone does not
            # identify the last launch.
            last = max(own, key=lambda t: (t.restarts, t.raised.summary == raised.summary))
            for event in exceptions[::-1]:
                same_launch = (event.restarts, event.world_size) == (last.restarts, last.world_size)
                if same_launch and not event.raised.lost_peer:
                    failures[event.rank] = _exception(event)
            failures[dismiss.rank] = _exception(last)
        failures.setdefault(dismiss.rank, OutlastError(dismiss.text.partition("\n")[0]))
    return WorkerGroupError(reworded(dismiss.text), dict(sorted(failures.items())))


def _exception(event: WorkerException) -> BaseException:
    """Not every exception can be unpickled: one with a custom ``__init__``, for example."""
    with contextlib.suppress(Exception):
        error: BaseException = pickle.loads(event.pickled)
        return error
    return OutlastError(event.raised.summary)
