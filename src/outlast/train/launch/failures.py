"""How a trainer tells of a failure: with its workers' exceptions, and by its configs' names."""

import contextlib
import pickle

from outlast.core.failures.policy import spent
from outlast.errors import OutlastError, UsageError
from outlast.protocol.values import ExitCode
from outlast.train.launch.agent_process import AgentResult
from outlast.train.launch.payloads import Threw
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
    """An agent names the flags of ``outlast run``, which a trainer's user has never given."""
    for theirs, ours in _WORDINGS.items():
        text = text.replace(theirs, ours)
    return text


def error_of(outcomes: list[AgentResult]) -> OutlastError:
    dismiss = outcomes[-1].dismiss
    if dismiss.code == ExitCode.USAGE and dismiss.rank is None:
        return UsageError(reworded(dismiss.text))
    failures: dict[int, BaseException] = {}
    if dismiss.rank is not None:
        thrown = [threw for outcome in outcomes for threw in outcome.thrown]
        raised = dismiss.death.error if dismiss.death else None
        if raised and (own := [threw for threw in thrown if threw.rank == dismiss.rank]):
            # A change of size is a new launch too, and spends no restart.
            last = max(own, key=lambda t: (t.restarts, t.raised.summary == raised.summary))
            for threw in thrown[::-1]:
                alike = (threw.restarts, threw.world_size) == (last.restarts, last.world_size)
                if alike and not threw.raised.lost_peer:
                    failures[threw.rank] = _exception(threw)
            failures[dismiss.rank] = _exception(last)
        failures.setdefault(dismiss.rank, OutlastError(dismiss.text.partition("\n")[0]))
    return WorkerGroupError(reworded(dismiss.text), dict(sorted(failures.items())))


def _exception(threw: Threw) -> BaseException:
    """Not every exception survives pickling: one with arguments of its own making, say."""
    with contextlib.suppress(Exception):
        error: BaseException = pickle.loads(threw.pickled)
        return error
    return OutlastError(threw.raised.summary)
