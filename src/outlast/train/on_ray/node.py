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
from outlast.protocol.agent_messages import Dismiss
from outlast.protocol.values import ExitCode
from outlast.storage.factory import open_storage
from outlast.train.launch.agent_process import AgentProcess, AgentResult
from outlast.train.launch.payloads import AgentSpec, FunctionPayload, RayAccess, WorkersStarted

_POLL_S = 0.05
_STORAGE_LAG_S = 3.0


@dataclass(frozen=True)
class AgentProgress:
    # The restart count at its workers' last start, if they have started.
    restarts: int | None = None
    result: AgentResult | None = None


class NodeActor:
    def __init__(self, name: str, work: FunctionPayload, handles: list[object]) -> None:
        self._name = name
        self._work = work
        self._handles = handles
        self._port = reserve_port()
        self._changed = threading.Condition()
        self._progress = AgentProgress()
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._aborting = False

    def __repr__(self) -> str:
        """Ray puts this before each line of output."""
        return "outlast"

    def inspect(self, run_dir: str, probe: str, environment: dict[str, str]) -> int | str:
        """Returns a port for a coordinator, or else why this node cannot use the run folder."""
        os.environ.update(environment)  # It may hold the credentials.
        deadline = time.monotonic() + _STORAGE_LAG_S
        try:
            storage = open_storage(run_dir)
            while not storage.exists(probe):
                if time.monotonic() > deadline:
                    return f"it does not see what the trainer writes into {run_dir}"
                time.sleep(_POLL_S)
        except OSError as error:
            return f"it cannot read {describe(error)}"
        except UsageError as error:
            return str(error)
        return int(self._port.getsockname()[1])

    def get_handles(self) -> list[object]:
        return self._handles

    def watch(self, spec: AgentSpec, restarts: int | None) -> AgentProgress:
        """Starts the agent on the first call. Returns when it ends or its restart count changes."""
        with self._changed:
            if self._thread is None:
                arguments = spec, self._with_ray_access()
                self._thread = threading.Thread(target=self._run_agent, args=arguments, daemon=True)
                self._thread.start()
            self._changed.wait_for(lambda: self._progress != AgentProgress(restarts))
            return self._progress

    def stop(self) -> None:
        self._stopping = True

    def finish(self, grace_s: float) -> AgentResult | None:
        """Ends the agent. One that has had workers first gets ``grace_s`` to exit by itself."""
        with self._changed:
            if self._progress.restarts is not None:
                self._changed.wait_for(lambda: self._progress.result, grace_s)
            self._aborting = True
        if self._thread is not None:
            self._thread.join()
        return self._progress.result

    def _with_ray_access(self) -> FunctionPayload:
        context = ray.get_runtime_context()
        access = RayAccess(
            context.gcs_address,
            ray.util.get_node_ip_address(),
            context.namespace,
            {k: v for k, v in context.runtime_env.items() if k != "worker_process_setup_hook"},
            self._name,
        )
        # This actor's path comes first. It has the runtime environment's folders, and the trainer's
        # folders may not exist on this node.
        search_path = [*map(os.path.abspath, sys.path), *self._work.search_path]
        return msgspec.structs.replace(self._work, search_path=search_path, ray=access)

    def _run_agent(self, spec: AgentSpec, work: FunctionPayload) -> None:
        """Runs the agent, which the kernel kills if this thread or the actor dies."""
        result, problem = None, "the agent was ended"
        try:
            with contextlib.closing(AgentProcess(spec, work)) as agent:
                while result is None and not self._aborting:
                    if self._stopping:
                        self._stopping = False
                        agent.stop(whole_job=True)
                    result = agent.wait(_POLL_S)
                    began = [
                        event.restarts
                        for event in agent.events()
                        if isinstance(event, WorkersStarted)
                    ]
                    self._publish(AgentProgress(max(began, default=None)))
        except OSError as error:
            result, problem = None, f"cannot start an agent: {describe(error)}"
        finally:
            result = result or AgentResult(Dismiss(ExitCode.FAILED, problem))
            self._publish(dataclasses.replace(self._progress, result=result))

    def _publish(self, progress: AgentProgress) -> None:
        with self._changed:
            self._progress = progress
            self._changed.notify_all()
