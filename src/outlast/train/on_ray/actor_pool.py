"""A trainer's Ray actors, one for each node: starting, polling and shutting them down."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from outlast.checkpoints.journal.log import Journal
from outlast.coordinator.health_records import asked_readmissions
from outlast.errors import OutlastError
from outlast.storage.factory import open_storage
from outlast.train.launch.agent_process import AgentResult
from outlast.train.launch.payloads import AgentSpec, FunctionPayload
from outlast.train.on_ray import placement
from outlast.train.on_ray.backoff import Backoff
from outlast.train.on_ray.node import AgentProgress, NodeActor
from outlast.train.on_ray.placement import RayNode, Resources

_START_S = 60.0  # Doubled whenever it runs out: a runtime environment can take long to install.
_FINISH_S = 20.0
_JOURNAL_S = 2.0
_REQUEST_AFTER_S = 2.0  # Ray's count of free resources lags, so wait before asking for more.


@dataclass(eq=False)
class PoolActor:
    node_info: RayNode
    workers: int
    actor: Any
    call: Any  # The pending remote call, if any.
    ready_by: float
    port: int | None = None  # Once it is ready.
    spec: AgentSpec | None = field(default=None, repr=False)  # Once its agent is started.
    restarts: int | None = None  # Once its workers have begun.


@dataclass(frozen=True)
class LostActor:
    """An actor that has left the pool, and why."""

    member: PoolActor
    reason: str
    result: AgentResult | None = None  # If the agent ended before the actor did.
    unfit: bool = False  # That node cannot take part, and is not tried again.


class ActorPool:
    def __init__(
        self,
        needs: Resources,
        run_dir: str,
        work: FunctionPayload,
        handles: list[object],
        environment: dict[str, str],
    ) -> None:
        self._needs = needs
        self._storage = open_storage(run_dir)
        self._journal = Journal(self._storage)
        self._arguments = work, handles
        self._environment = environment
        self._class: Any = ray.remote(NodeActor)
        self._backoff = Backoff()
        self._quarantined: dict[str, bool] = {}
        self._unfit: set[str] = set()
        self._start_s = _START_S
        self._probe: str | None = None
        self._request: PlacementGroup | None = None
        self._request_at: float | None = None
        self.members: list[PoolActor] = []

    @property
    def workers(self) -> int:
        return sum(member.workers for member in self.members)

    @property
    def all_ready(self) -> bool:
        return all(member.port is not None for member in self.members)

    def quarantined(self) -> dict[str, bool]:
        """By the names of the run's quarantined nodes: whether each is unfit."""
        with contextlib.suppress(OSError, OutlastError), self._storage.hurry(_JOURNAL_S):
            self._journal.refresh()
            entries = self._journal.quarantine
            readmitted = asked_readmissions(self._storage) if entries else []
            self._quarantined = {
                e.machine: e.unfit for e in entries.values() if e.id not in readmitted
            }
        return self._quarantined

    def free_nodes(self) -> list[RayNode]:
        """The nodes that may get an actor now, with their free resources."""
        try:
            nodes, free = ray.nodes(), available_resources_per_node()
        except RayError:  # The head may be restarting, and the job does not need it.
            return []
        now = time.monotonic()
        busy = self._unfit | {
            member.node_info.node for member in self.members if member.port is None
        }
        return [
            RayNode(name, node["NodeManagerAddress"], free.get(name, {}))
            for node in nodes
            if node["Alive"] and (name := node["NodeID"]) not in busy
            if self._backoff.until(name) <= now
        ]

    def add_actor(self, node_info: RayNode, workers: int) -> None:
        """Starts an actor on a node. Raises ``OSError`` if the run's folder cannot be written."""
        if self._probe is None:
            probe = f".probe-{secrets.token_hex(8)}"
            self._storage.create(probe, b"")
            self._probe = probe
        name, claim = f"outlast-{secrets.token_hex(8)}", placement.claim(self._needs, workers)
        actor = self._class.options(
            name=name,
            max_concurrency=8,
            max_task_retries=-1,  # Of a broken connection only, as the actor never restarts.
            num_cpus=claim.pop("CPU", 0),
            num_gpus=claim.pop("GPU", 0),
            memory=claim.pop("memory", None),
            resources=claim,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_info.node, soft=False),
        ).remote(name, *self._arguments)
        inspect = actor.inspect.options(max_task_retries=0)
        call = inspect.remote(self._storage.location, self._probe, self._environment)
        self.members.append(
            PoolActor(node_info, workers, actor, call, time.monotonic() + self._start_s)
        )

    def request_nodes(self, workers: int) -> None:
        """Keeps a placement group pending, which makes an autoscaler add nodes.

        The group is removed as soon as it is placed, to free its resources for our actors.
        """
        now, request = time.monotonic(), self._request
        with contextlib.suppress(RayError):
            if request is not None and (
                request.bundle_count != workers
                or ray.util.placement_group_table(request)["state"] != "PENDING"
            ):
                ray.util.remove_placement_group(request)
                self._request = self._request_at = None
            elif not workers or not self._needs:
                self._request_at = None
            elif self._request_at is None:
                self._request_at = now + _REQUEST_AFTER_S
            elif request is None and now >= self._request_at:
                self._request = ray.util.placement_group([self._needs] * workers)

    def start(self, member: PoolActor, spec: AgentSpec) -> None:
        member.spec = spec
        member.call = member.actor.watch.remote(spec, member.restarts)

    def poll(self, timeout_s: float) -> Iterator[LostActor]:
        """Waits for the first reply, handles all that have come, and yields the actors lost."""
        calls = {member.call: member for member in self.members if member.call is not None}
        answered: list[Any] = []
        if not calls:
            time.sleep(timeout_s)
        elif ray.wait(list(calls), timeout=timeout_s)[0]:
            answered = ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]
        for call, member in calls.items():
            if member in self.members and (lost := self._handle_reply(member, call in answered)):
                self._backoff.strike(member.node_info.node, time.monotonic())
                self._unfit.update([member.node_info.node] * lost.unfit)
                self._remove(member)
                yield lost
        if self.all_ready:
            self._remove_probe()

    def shut_down(self, grace_s: float = 0) -> list[AgentResult]:
        """When it returns, no process is left on any node that answers."""
        results = []
        try:
            calls = [m.actor.finish.remote(grace_s) for m in self.members if m.spec]
            # Wait for the pending calls too. Ray prints a warning for each one that a kill
            # interrupts.
            every = calls + [m.call for m in self.members if m.spec and m.call is not None]
            limit_s = grace_s + _FINISH_S
            done = ray.wait(every, num_returns=len(every), timeout=limit_s)[0] if every else []
            for call in set(calls) & set(done):
                with contextlib.suppress(RayError):
                    results.append(ray.get(call))
        finally:
            for member in list(self.members):
                self._remove(member)
        return [result for result in results if result is not None]

    def close(self) -> None:
        self._remove_probe()
        self.request_nodes(0)
        self.shut_down()

    def _handle_reply(self, member: PoolActor, answered: bool) -> LostActor | None:
        if not answered:
            if member.port is not None or time.monotonic() < member.ready_by:
                return None
            self._start_s *= 2
            return LostActor(member, "Ray did not start its actor in time")
        call, member.call = member.call, None
        try:
            answer: int | str | AgentProgress = ray.get(call)
        except RayError as error:
            broken = isinstance(error, RayTaskError | RuntimeEnvSetupError)
            if member.port is None and (broken or getattr(error, "actor_init_failed", False)):
                return LostActor(member, f"its actor cannot start: {error}", unfit=True)
            return LostActor(
                member, f"its actor has died: {str(error).strip().splitlines()[-1].strip()}"
            )
        if isinstance(answer, str):
            advice = "Give RunConfig a storage_path that the trainer and every node share."
            return LostActor(member, f"{answer}. {advice}", unfit=True)
        if isinstance(answer, int):
            member.port = answer
            return None
        member.restarts = answer.restarts
        if answer.result is not None:
            return LostActor(member, answer.result.dismiss.text, answer.result)
        assert member.spec is not None
        self.start(member, member.spec)
        return None

    def _remove(self, member: PoolActor) -> None:
        self.members.remove(member)
        with contextlib.suppress(RayError):
            ray.kill(member.actor)

    def _remove_probe(self) -> None:
        if self._probe is not None:
            with contextlib.suppress(OSError):
                self._storage.remove(self._probe)
            self._probe = None
