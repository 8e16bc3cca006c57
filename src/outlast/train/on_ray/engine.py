"""Keeps a trainer's job supplied with nodes from a Ray cluster.

The agents run the job and handle its failures, as under ``outlast run``. The trainer only places
them, and replaces those that are lost. An **attempt** lasts as long as some agent holds the job's
state. When none is left, the trainer counts the failure itself and begins another attempt.
"""

import contextlib
import secrets
import sys
import time
from dataclasses import dataclass, field, replace

import msgspec
import ray
import ray.util.client

from outlast.agent.logs import logger
from outlast.core.failures.policy import spent
from outlast.errors import JoinTimeout, UsageError, describe
from outlast.net.endpoints import Endpoint
from outlast.net.handshake import TOKEN_VARIABLE
from outlast.protocol.agent_messages import Dismiss
from outlast.protocol.values import ExitCode
from outlast.train.configs import FailureConfig, ScalingConfig
from outlast.train.launch import engines, ray_access
from outlast.train.launch.agent_process import AgentResult
from outlast.train.launch.payloads import AgentSpec, FunctionPayload
from outlast.train.on_ray import placement
from outlast.train.on_ray.actor_pool import ActorPool, LostActor, PoolActor

_POLL_S = 0.25
_SCALE_UP_EVERY_S = 2.0  # While the job has its minimum.
_QUIET_S = 2.0  # Shorter waits are not logged.
_EXIT_GRACE_S = 60.0
_THREADS = "OMP_NUM_THREADS"


@dataclass(frozen=True)
class RayJob:
    scaling: ScalingConfig
    failures: FailureConfig
    run_dir: str
    spec: AgentSpec
    work: FunctionPayload
    ray_handles: ray_access.RayHandles


@dataclass
class _Attempt:
    host: PoolActor
    flags: list[str]
    restarts: int | None = None  # The highest count that an agent has reported.
    stopped: set[PoolActor] = field(default_factory=set)


def run(job: RayJob) -> list[AgentResult]:
    _connect()
    engine = _Engine(job)
    try:
        with engines.on_sigterm(engine.stop), contextlib.closing(engine.pool):
            return engine.run()
    finally:
        logger.drain()


def _connect() -> None:
    if not ray.is_initialized():
        try:
            ray.init("auto")  # Without an address, Ray would start a cluster.
        except ConnectionError as error:
            raise UsageError(
                "engine='ray' found no Ray cluster: run this on one of its nodes, or call"
                f" ray.init() first. Ray says: {error}"
            ) from None
    if ray.util.client.ray.is_connected():
        raise UsageError(
            "engine='ray' does not work through Ray Client (ray://): run this on a node of the"
            " cluster, with `ray job submit` for one"
        )


class _Engine:
    def __init__(self, job: RayJob) -> None:
        self._job = job
        self._min_workers, self._max_workers = job.scaling.min_workers, job.scaling.max_workers
        self._needs = placement.needs_of(job.scaling)
        # Ray's own default would give each worker the threads of all on its node.
        job_env = ray.get_runtime_context().runtime_env.get("env_vars", {})
        threads = (
            {} if _THREADS in job_env else {_THREADS: str(int(self._needs.get("CPU", 1)) or 1)}
        )
        given = job.spec.environment
        self._environment = threads | given | {TOKEN_VARIABLE: secrets.token_hex(32)}
        self.pool = ActorPool(self._needs, job.run_dir, job.work, job.ray_handles.handles, given)
        self._attempt: _Attempt | None = None
        self._failures = 0  # In earlier attempts.
        self._has_begun = False
        self._stopping = False
        self._idle_since = time.monotonic()
        self._scale_up_at = 0.0
        self._short_since: float | None = None
        self._shortfall = ""
        self._logged_wait = False
        self._last_loss = ""

    def stop(self) -> None:
        self._stopping = True

    def run(self) -> list[AgentResult]:
        while True:
            final = self._forward_stop() if self._stopping else self._reconcile()
            if final is not None:
                return [final]
            for lost in self.pool.poll(_POLL_S):
                self._note_progress(lost.member)
                if lost.result is not None and self._ends_the_job(lost.result.dismiss):
                    grace_s = _EXIT_GRACE_S if _is_final(lost.result.dismiss) else 0
                    return [*self.pool.shut_down(grace_s), self._with_context(lost.result)]
                if final := self._on_lost(lost):
                    return [final]
            self._note_progress()

    def _forward_stop(self) -> AgentResult | None:
        if self._attempt is None:
            return AgentResult(Dismiss(ExitCode.STOPPED, "stopped on request"))
        for member in {m for m in self.pool.members if m.spec} - self._attempt.stopped:
            self._attempt.stopped.add(member)
            member.actor.stop.remote()
        return None

    def _reconcile(self) -> AgentResult | None:
        pool, timeout_s = self.pool, self._job.failures.join_timeout_s
        if self._attempt is None and pool.all_ready:
            if pool.workers >= self._min_workers:
                self._attempt = self._new_attempt(pool.members[0])
            elif self._short_since and time.monotonic() > self._idle_since + timeout_s:
                text = f"JoinTimeout after {timeout_s:g} s: found no {self._shortfall}"
                text += self._last_loss
                if not self._has_begun:
                    raise JoinTimeout(text)
                return AgentResult(Dismiss(ExitCode.FAILED, text))
        for member in pool.members:
            if self._attempt is not None and member.port and member.spec is None:
                pool.start(member, self._agent_spec(self._attempt, member))
        if pool.workers < self._min_workers or time.monotonic() >= self._scale_up_at:
            self._scale_up_at = time.monotonic() + _SCALE_UP_EVERY_S
            self._scale_up()
        return None

    def _scale_up(self) -> None:
        pool = self.pool
        # A quarantined node's agent stays, and works only until others can take its place.
        sick = pool.quarantined()
        sound = sum(m.workers for m in pool.members if m.node_info.name not in sick)
        nodes = pool.free_nodes() if sound < self._max_workers else []
        choice = [node_info for node_info in nodes if node_info.name not in sick]
        plan = placement.plan(choice, self._needs, self._max_workers - sound)
        reserve = [node_info for node_info in nodes if sick.get(node_info.name) is False]
        lacking = self._min_workers - pool.workers - sum(n for _, n in plan)
        plan += placement.plan(reserve, self._needs, max(lacking, 0))
        if self._attempt is None and pool.workers + sum(n for _, n in plan) < self._min_workers:
            plan = []
            pool.shut_down()  # Two trainers that each held a part would wait for each other.
        try:
            for node_info, workers in plan:
                pool.add_actor(node_info, workers)
        except OSError as error:
            if not self._has_begun:
                raise UsageError(f"storage_path: cannot use {describe(error)}") from None
            self._last_loss = f". The trainer cannot use {describe(error)}"
        missing = self._min_workers - pool.workers
        pool.request_nodes(max(missing, int(sound + sum(n for _, n in plan) < self._max_workers)))
        if missing <= 0:
            self._short_since, self._logged_wait = None, False
            return
        self._shortfall = placement.shortfall([] if plan else nodes, self._needs, missing)
        self._short_since = self._short_since or time.monotonic()
        if not self._logged_wait and time.monotonic() > self._short_since + _QUIET_S:
            self._logged_wait = True
            _say(f"waiting up to {self._job.failures.join_timeout_s:g} s for {self._shortfall}")

    def _new_attempt(self, host: PoolActor) -> _Attempt:
        assert host.port is not None
        limit = self._job.failures.max_failures
        flags = {
            "nnodes": f"1:{self._max_workers}",
            "min-workers": self._min_workers,
            "rdzv-backend": "c10d",
            "rdzv-endpoint": Endpoint(host.node_info.address, host.port),
            "rdzv-id": secrets.token_hex(8),
            "join-timeout": f"{self._job.failures.join_timeout_s:f}",
            "stop-signal": "SIGTERM",
        } | ({"max-restarts": limit - self._failures} if limit >= 0 else {})
        return _Attempt(host, [f"--{flag}={value}" for flag, value in flags.items()])

    def _agent_spec(self, attempt: _Attempt, member: PoolActor) -> AgentSpec:
        """Only the attempt's first agent hosts the coordinator at the start.

        If a replacement could host it, it would begin a new job and the failure would not be
        counted.
        """
        spec = self._job.spec
        flags = [
            f"--nproc-per-node={member.workers}",
            f"--local-addr={member.node_info.address}",
            f"--node-name={member.node_info.name}",
            f"--rdzv-conf=is_host={int(member is attempt.host)}",
        ]
        return msgspec.structs.replace(
            spec,
            flags=[*spec.flags, *attempt.flags, *flags],
            modules=[*spec.modules, ray_access.__name__],
            environment=self._environment,
            max_workers=self._max_workers,
        )

    def _note_progress(self, *lost: PoolActor) -> None:
        counts = [m.restarts for m in (*self.pool.members, *lost) if m.restarts is not None]
        if self._attempt is not None and counts:
            self._attempt.restarts = max(self._attempt.restarts or 0, *counts)
            self._has_begun = True

    def _ends_the_job(self, dismiss: Dismiss) -> bool:
        """An agent that fails before any worker has started ends the job. Later, it is replaced."""
        refused = dismiss.code != ExitCode.STOPPED and not (self._has_begun or self._stopping)
        return _is_final(dismiss) or refused

    def _with_context(self, result: AgentResult) -> AgentResult:
        text = result.dismiss.text
        if text.startswith("JoinTimeout") and self._short_since:
            text += f"\n  There was no {self._shortfall}{self._last_loss}"
        elif self._failures and result.dismiss.code == ExitCode.FAILED:
            # The attempt was only told the restarts that were left.
            limit = self._job.failures.max_failures
            text = text.replace(spent(limit - self._failures), spent(limit))
        return replace(result, dismiss=msgspec.structs.replace(result.dismiss, text=text))

    def _on_lost(self, lost: LostActor) -> AgentResult | None:
        node, attempt = f"the Ray node at {lost.member.node_info.address}", self._attempt
        if lost.unfit and not self._has_begun:
            raise UsageError(f"{node} cannot take part: {lost.reason}")
        loss = f"{node} {'is left out' if lost.unfit else 'was lost'}: {lost.reason}"
        self._last_loss, self._scale_up_at = f". Before that, {loss}", 0
        if not self._stopping:
            _say(loss)
        members = self.pool.members
        if attempt is None or any(m is attempt.host or m.restarts is not None for m in members):
            return None
        # No agent has the job's state any more, so the attempt is over. An agent that was only
        # refused is no failure: a coordinator that Ray has given up on may hold the run's folder a
        # while longer.
        code = lost.result.dismiss.code if lost.result else ExitCode.FAILED
        failed = code == ExitCode.FAILED and self.pool.workers < self._min_workers
        self.pool.shut_down()
        self._attempt, self._failures = None, self._failures + (attempt.restarts or 0) + failed
        if attempt.restarts is not None:
            self._idle_since = time.monotonic()
        limit = self._job.failures.max_failures
        if 0 <= limit < self._failures and not self._stopping:
            return AgentResult(Dismiss(ExitCode.FAILED, f"{loss}\n  No restart: {spent(limit)}."))
        return None


def _is_final(dismiss: Dismiss) -> bool:
    return dismiss.whole_job or dismiss.code == ExitCode.FINISHED


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is sys.__stderr__:
            logger.say(text)
        else:  # A notebook shows only what goes this way.
            print(f"outlast: {text}", file=sys.stderr, flush=True)
