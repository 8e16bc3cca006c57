"""Keeps a trainer's job supplied with nodes from a Ray cluster.

The agents run the job, and rule on its failures as under ``outlast run``. The trainer only places
them, and replaces those that are lost. A **round** lasts while some agent knows the job. When none
is left, the trainer counts the failure itself and begins another round.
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
from outlast.protocol.messages import Dismiss
from outlast.protocol.values import ExitCode
from outlast.train.configs import FailureConfig, ScalingConfig
from outlast.train.launch import engines, ray_access
from outlast.train.launch.agent_process import AgentResult
from outlast.train.launch.payloads import Assignment, Work
from outlast.train.on_ray import placement
from outlast.train.on_ray.actor_pool import ActorPool, LostActor, PoolActor

_LOOK_S = 0.25
_LOOK_FOR_MORE_S = 2.0  # While the job has its minimum.
_QUIET_S = 2.0  # A wait shorter than this is not worth a line.
_FAREWELL_S = 60.0
_THREADS = "OMP_NUM_THREADS"


@dataclass(frozen=True)
class ResourceRequest:
    scaling: ScalingConfig
    failures: FailureConfig
    run_dir: str
    assignment: Assignment
    work: Work
    loans: ray_access.Loans


@dataclass
class _Round:
    host: PoolActor
    flags: list[str]
    restarts: int | None = None  # The most that a member has told of.
    stopped: set[PoolActor] = field(default_factory=set)


def run(order: ResourceRequest) -> list[AgentResult]:
    _connect()
    engine = _Engine(order)
    try:
        with engines.on_sigterm(engine.stop), contextlib.closing(engine.fleet):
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
    def __init__(self, order: ResourceRequest) -> None:
        self._order = order
        self._least, self._most = order.scaling.min_workers, order.scaling.max_workers
        self._needs = placement.needs_of(order.scaling)
        # Ray's own default would give each worker the threads of all on its node.
        jobs = ray.get_runtime_context().runtime_env.get("env_vars", {})
        threads = {} if _THREADS in jobs else {_THREADS: str(int(self._needs.get("CPU", 1)) or 1)}
        given = order.assignment.environment
        self._environment = threads | given | {TOKEN_VARIABLE: secrets.token_hex(32)}
        self.fleet = ActorPool(self._needs, order.run_dir, order.work, order.loans.handles, given)
        self._round: _Round | None = None
        self._failures = 0  # In the rounds that are over.
        self._has_begun = False
        self._stopping = False
        self._idle_since = time.monotonic()
        self._hire_at = 0.0
        self._short_since: float | None = None
        self._lack = ""
        self._told = False
        self._last_loss = ""

    def stop(self) -> None:
        self._stopping = True

    def run(self) -> list[AgentResult]:
        while True:
            ending = self._pass_on_stop() if self._stopping else self._staff()
            if ending is not None:
                return [ending]
            for gone in self.fleet.listen(_LOOK_S):
                self._note_progress(gone.member)
                if gone.outcome is not None and self._ends_the_job(gone.outcome.dismiss):
                    patience_s = _FAREWELL_S if _is_final(gone.outcome.dismiss) else 0
                    return [*self.fleet.dismiss_all(patience_s), self._explained(gone.outcome)]
                if ending := self._on_gone(gone):
                    return [ending]
            self._note_progress()

    def _pass_on_stop(self) -> AgentResult | None:
        if self._round is None:
            return AgentResult(Dismiss(ExitCode.STOPPED, "stopped on request"))
        for member in {m for m in self.fleet.members if m.assignment} - self._round.stopped:
            self._round.stopped.add(member)
            member.actor.stop.remote()
        return None

    def _staff(self) -> AgentResult | None:
        fleet, timeout_s = self.fleet, self._order.failures.join_timeout_s
        if self._round is None and fleet.settled:
            if fleet.workers >= self._least:
                self._round = self._new_round(fleet.members[0])
            elif self._short_since and time.monotonic() > self._idle_since + timeout_s:
                text = f"JoinTimeout after {timeout_s:g} s: found no {self._lack}{self._last_loss}"
                if not self._has_begun:
                    raise JoinTimeout(text)
                return AgentResult(Dismiss(ExitCode.FAILED, text))
        for member in fleet.members:
            if self._round is not None and member.port and member.assignment is None:
                fleet.start(member, self._assignment(self._round, member))
        if fleet.workers < self._least or time.monotonic() >= self._hire_at:
            self._hire_at = time.monotonic() + _LOOK_FOR_MORE_S
            self._hire()
        return None

    def _hire(self) -> None:
        fleet = self.fleet
        rooms = fleet.rooms() if fleet.workers < self._most else []
        plan = placement.plan(rooms, self._needs, self._most - fleet.workers)
        if self._round is None and fleet.workers + sum(n for _, n in plan) < self._least:
            plan = []
            fleet.dismiss_all()  # Two trainers that each held a part would wait for each other.
        try:
            for room, workers in plan:
                fleet.hire(room, workers)
        except OSError as error:
            if not self._has_begun:
                raise UsageError(f"storage_path: cannot use {describe(error)}") from None
            self._last_loss = f". The trainer cannot use {describe(error)}"
        missing = self._least - fleet.workers
        fleet.ask_for(max(missing, int(fleet.workers < self._most)))
        if missing <= 0:
            self._short_since, self._told = None, False
            return
        self._lack = placement.shortfall([] if plan else rooms, self._needs, missing)
        self._short_since = self._short_since or time.monotonic()
        if not self._told and time.monotonic() > self._short_since + _QUIET_S:
            self._told = True
            _say(f"waiting up to {self._order.failures.join_timeout_s:g} s for {self._lack}")

    def _new_round(self, host: PoolActor) -> _Round:
        assert host.port is not None
        limit = self._order.failures.max_failures
        flags = {
            "nnodes": f"1:{self._most}",
            "min-workers": self._least,
            "rdzv-backend": "c10d",
            "rdzv-endpoint": Endpoint(host.room.address, host.port),
            "rdzv-id": secrets.token_hex(8),
            "join-timeout": f"{self._order.failures.join_timeout_s:f}",
            "stop-signal": "SIGTERM",
        } | ({"max-restarts": limit - self._failures} if limit >= 0 else {})
        return _Round(host, [f"--{flag}={value}" for flag, value in flags.items()])

    def _assignment(self, round_: _Round, member: PoolActor) -> Assignment:
        """A newcomer must not lead: only those who were there know that a failure is to count."""
        assignment = self._order.assignment
        flags = [
            f"--nproc-per-node={member.workers}",
            f"--local-addr={member.room.address}",
            f"--rdzv-conf=is_host={int(member is round_.host)}",
        ]
        return msgspec.structs.replace(
            assignment,
            flags=[*assignment.flags, *round_.flags, *flags],
            modules=[*assignment.modules, ray_access.__name__],
            environment=self._environment,
            max_workers=self._most,
        )

    def _note_progress(self, *gone: PoolActor) -> None:
        told = [m.restarts for m in (*self.fleet.members, *gone) if m.restarts is not None]
        if self._round is not None and told:
            self._round.restarts = max(self._round.restarts or 0, *told)
            self._has_begun = True

    def _ends_the_job(self, dismiss: Dismiss) -> bool:
        """Once the job has run, a node that is refused is merely a node less."""
        refused = dismiss.code != ExitCode.STOPPED and not (self._has_begun or self._stopping)
        return _is_final(dismiss) or refused

    def _explained(self, outcome: AgentResult) -> AgentResult:
        text = outcome.dismiss.text
        if text.startswith("JoinTimeout") and self._short_since:
            text += f"\n  There was no {self._lack}{self._last_loss}"
        elif self._failures and outcome.dismiss.code == ExitCode.FAILED:
            limit = self._order.failures.max_failures  # The round knows only what was left of it.
            text = text.replace(spent(limit - self._failures), spent(limit))
        return replace(outcome, dismiss=msgspec.structs.replace(outcome.dismiss, text=text))

    def _on_gone(self, gone: LostActor) -> AgentResult | None:
        node, round_ = f"the Ray node at {gone.member.room.address}", self._round
        if gone.unfit and not self._has_begun:
            raise UsageError(f"{node} cannot take part: {gone.why}")
        loss = f"{node} {'is left out' if gone.unfit else 'was lost'}: {gone.why}"
        self._last_loss, self._hire_at = f". Before that, {loss}", 0
        if not self._stopping:
            _say(loss)
        members = self.fleet.members
        if round_ is None or any(m is round_.host or m.restarts is not None for m in members):
            return None
        # A coordinator that Ray has given up on may still hold the run's folder for a while.
        code = gone.outcome.dismiss.code if gone.outcome else ExitCode.FAILED
        failed = code == ExitCode.FAILED and self.fleet.workers < self._least
        self.fleet.dismiss_all()
        self._round, self._failures = None, self._failures + (round_.restarts or 0) + failed
        if round_.restarts is not None:
            self._idle_since = time.monotonic()
        limit = self._order.failures.max_failures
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
