"""The contract of ``accelerate launch``. Its own code reads its flags and its configuration.

That code imports torch, which the agent must not. So it runs in ``accelerate_main``, a process
that ends before the agent starts. A launch pays for that import once, as it does under
``accelerate launch``, and a restart never does.
"""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from outlast.agent.launch import Launch, Launcher, WorkerPlan
from outlast.errors import OutlastError, UsageError
from outlast.platforms import checkpoint_argument
from outlast.platforms.clusters import kubernetes, slurm
from outlast.platforms.translated import deepspeed
from outlast.platforms.translated.translation import Translation
from outlast.protocol.agent_messages import Spawn
from outlast.protocol.values import ExitStatus, Settings

_SPELLINGS = {
    "--nnodes": "--num_machines",
    "--nproc-per-node": "--num_processes",
    "--node-rank": "--machine_rank",
    "--master-addr": "--main_process_ip",
    "--master-port": "--main_process_port",
    "--rdzv-endpoint": "--main_process_ip",
}


@dataclass(kw_only=True)
class Answer:
    """What ``accelerate_main`` has made of the command line."""

    error: str = ""
    warnings: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # Outlast's, and torchrun's or DeepSpeed's.
    command: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)  # Only what Accelerate changes.
    through_deepspeed: bool = False  # Accelerate would start the workers with ``deepspeed``.
    distributed: bool = True  # Otherwise it is one process, which gets no rank variables.
    lacks_address: bool = False  # There are several machines, and none is named to meet at.


def translate(
    argv: list[str], warn: Callable[[str], None], *, dry_run: bool = False
) -> Translation:
    answer = _ask_accelerate(argv)
    if answer.error:
        raise UsageError(answer.error)
    if answer.lacks_address and not (slurm.is_here() or kubernetes.is_here()):
        raise UsageError("--num_machines above 1 needs --main_process_ip, the address of machine 0")
    for line in answer.warnings:
        warn(line)
    translation = Translation(
        flags=answer.flags,
        command=answer.command,
        spellings=_SPELLINGS,
        launcher=(lambda launch: launch.launcher) if answer.distributed else SingleProcess,
    )
    if answer.through_deepspeed:
        translation = deepspeed.translate(translation.argv, warn, dry_run=dry_run)

    def launcher(launch: Launch) -> Launcher:
        inner = translation.launcher(launch)
        # The slots that ``deepspeed`` selects win over --gpu_ids, because it runs second.
        kept = set(inner.environment) if answer.through_deepspeed else set()
        inner.environment |= {k: v for k, v in answer.environment.items() if k not in kept}
        return inner

    return dataclasses.replace(translation, spellings=_SPELLINGS, launcher=launcher)


def _ask_accelerate(argv: list[str]) -> Answer:
    if importlib.util.find_spec("accelerate") is None:
        raise UsageError(f"--launcher accelerate needs the package accelerate in {sys.executable}")
    # With -P, a folder here that is named like a package does not shadow it.
    command = [sys.executable, "-P", "-m", f"{__name__}_main", str(os.getpid())]
    timeout_s = Settings().join_timeout_s
    try:
        done = subprocess.run(
            command, input=json.dumps(argv).encode(), stdout=subprocess.PIPE, timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        raise OutlastError(f"Accelerate has not read its flags in {timeout_s:g} s") from None
    if done.returncode:
        raise OutlastError(f"the process that reads Accelerate's flags exited {done.returncode}")
    return Answer(**json.loads(done.stdout))


class SingleProcess:
    """Accelerate takes ``LOCAL_RANK`` to mean a distributed job, and would wrap the model."""

    ranked = True

    def __init__(self, launch: Launch) -> None:
        self._torchrun = launch.launcher
        self._argv = launch.program.argv
        self.environment = launch.launcher.environment

    def plan(self, spawn: Spawn, scratch: str) -> WorkerPlan:
        plan = self._torchrun.plan(spawn, scratch)
        argv = checkpoint_argument.fill(self._argv, spawn.checkpoint)
        return WorkerPlan(argv=argv, stdout=plan.stdout, stderr=plan.stderr)

    def record_failure(self, status: ExitStatus) -> None:
        self._torchrun.record_failure(status)
