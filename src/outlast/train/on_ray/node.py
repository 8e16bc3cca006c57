"""The actor that holds one node's resources, and runs its agent.

Ray repeats a call whose connection broke, so every method may be called twice.
"""

import contextlib
import dataclasses
import os
import sys
import threading
import time
from dataclasses import dataclass

import msgspec
import ray

from outlast.errors import UsageError, describe
from outlast.net.endpoints import reserve_port
from outlast.protocol.messages import Dismiss
from outlast.protocol.values import ExitCode
from outlast.storage.base import open_storage
from outlast.train.launch.agent_process import AgentProcess, AgentResult
from outlast.train.launch.payloads import Assignment, Began, RayAccess, Work

_LOOK_S = 0.05
_STORAGE_LAG_S = 3.0


@dataclass(frozen=True)
class Progress:
    restarts: int | None = None  # When its workers last began; None if they never have.
    outcome: AgentResult | None = None


class NodeActor:
    def __init__(self, name: str, work: Work, handles: list[object]) -> None:
        self._name = name
        self._work = work
        self._handles = handles
        self._port = reserve_port()
        self._changed = threading.Condition()
        self._progress = Progress()
        self._keeper: threading.Thread | None = None
        self._stopping = False
        self._aborting = False

    def __repr__(self) -> str:
        """Ray puts this before each line of output."""
        return "outlast"

    def inspect(self, run_dir: str, probe: str, environment: dict[str, str]) -> int | str:
        """Returns a port for a coordinator, or else why this node cannot use the run's folder."""
        os.environ.update(environment)  # It may hold the credentials.
        deadline = time.monotonic() + _STORAGE_LAG_S
        try:
            storage = open_storage(run_dir)
            while not storage.exists(probe):
                if time.monotonic() > deadline:
                    return f"it does not see what the trainer writes into {run_dir}"
                time.sleep(_LOOK_S)
        except OSError as error:
            return f"it cannot read {describe(error)}"
        except UsageError as error:
            return str(error)
        return int(self._port.getsockname()[1])

    def lend(self) -> list[object]:
        return self._handles

    def watch(self, assignment: Assignment, restarts: int | None) -> Progress:
        """Starts the agent unless it has, and waits for it to end or to get past ``restarts``."""
        with self._changed:
            if self._keeper is None:
                arguments = assignment, self._work_here()
                self._keeper = threading.Thread(target=self._keep, args=arguments, daemon=True)
                self._keeper.start()
            self._changed.wait_for(lambda: self._progress != Progress(restarts))
            return self._progress

    def stop(self) -> None:
        self._stopping = True

    def finish(self, patience_s: float) -> AgentResult | None:
        """Leaves no process. An agent that has had workers gets time to end by itself."""
        with self._changed:
            if self._progress.restarts is not None:
                self._changed.wait_for(lambda: self._progress.outcome, patience_s)
            self._aborting = True
        if self._keeper is not None:
            self._keeper.join()
        return self._progress.outcome

    def _work_here(self) -> Work:
        context = ray.get_runtime_context()
        access = RayAccess(
            context.gcs_address,
            ray.util.get_node_ip_address(),
            context.namespace,
            {k: v for k, v in context.runtime_env.items() if k != "worker_process_setup_hook"},
            self._name,
        )
        # Ours has the runtime environment's folders, and the trainer's may not exist here.
        search_path = [*map(os.path.abspath, sys.path), *self._work.search_path]
        return msgspec.structs.replace(self._work, search_path=search_path, ray=access)

    def _keep(self, assignment: Assignment, work: Work) -> None:
        """The agent dies with this thread, and so with the actor."""
        outcome, problem = None, "the agent was ended"
        try:
            with contextlib.closing(AgentProcess(assignment, work)) as agent:
                while outcome is None and not self._aborting:
                    if self._stopping:
                        self._stopping = False
                        agent.stop(whole_job=True)
                    outcome = agent.wait(_LOOK_S)
                    began = [news.restarts for news in agent.news() if isinstance(news, Began)]
                    self._publish(Progress(max(began, default=None)))
        except OSError as error:
            outcome, problem = None, f"cannot start an agent: {describe(error)}"
        finally:
            outcome = outcome or AgentResult(Dismiss(ExitCode.FAILED, problem))
            self._publish(dataclasses.replace(self._progress, outcome=outcome))

    def _publish(self, progress: Progress) -> None:
        with self._changed:
            self._progress = progress
            self._changed.notify_all()
