"""Fills in flags from a Slurm allocation: the nodes, the rendezvous, and the run folder."""

import contextlib
import dataclasses
import glob
import hashlib
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from outlast.agent.launch import Launch
from outlast.agent.logs import logger
from outlast.checkpoints.journal.log import Journal
from outlast.coordinator.election.config import DEFAULT_ROOT, may_use_default_root
from outlast.errors import CheckpointError, UsageError
from outlast.platforms import flags
from outlast.platforms.clusters import hostlist, scontrol
from outlast.platforms.flags import variable
from outlast.platforms.request import LaunchRequest, with_rendezvous
from outlast.protocol.values import ExitCode
from outlast.storage.local import LocalStorage
from outlast.system import devices
from outlast.wording import count
from outlast.worker.link import SHIELD_VARIABLE

_PORTS = range(20_000, 29_000)  # Below torch's defaults, and below those that the kernel gives out.
_SPECIAL_STEPS = 0xFFFFFFF0  # From here on: a batch script, salloc's shell, an ssh session.
_SHELL_STEPS = (0xFFFFFFFA, 0xFFFFFFFC)  # The last two of those.
_NO_RUN_DIR = (
    "this job saves checkpoints, and the working folder is read-only, so a requeue would not find"
    " them. Give it a --run-dir on shared storage."
)


@dataclass(frozen=True, slots=True)
class SlurmStep:
    """One ``srun``, as one of its tasks sees it."""

    number: int
    hosts: list[str]
    node: int
    tasks: int
    task: int


def is_here() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def launch(request: LaunchRequest) -> Launch:
    job: int = variable("SLURM_JOB_ID", flags.integer(0, 2**64))
    step = _find_step()
    if step is not None:
        _refuse_several_tasks_per_node(step, request)
        _set_default_workers(step, request)
    launch = (
        request.launch()
        if step is None or request.is_single_node
        else _launch_on(step, job, request)
    )
    settings = launch.settings
    separate_runs = step is not None and step.tasks > 1 and settings.max_nodes == 1
    if launch.rendezvous.run_dir is None and may_use_default_root():
        task = step.task if step and separate_runs else None
        folder = _run_dir(job, task, request.command, step)
        if not (launch.rendezvous.reopen or settings.resume_from or request.values["dry_run"]):
            _refuse_second_run(folder, step, writes=separate_runs or not (step and step.node))
        launch = with_rendezvous(launch, default_run_dir=folder)
    elif launch.rendezvous.run_dir is None:
        launch = dataclasses.replace(launch, cannot_save=_NO_RUN_DIR)
    nodes = variable("SLURM_JOB_NUM_NODES", flags.integer(1)) or 1
    # A requeue restarts the whole allocation and nothing outside it. So requeue only if the
    # allocation holds all of this job, and no other job.
    if settings.max_nodes <= max(nodes, step.tasks if step else 1):
        never = "its tasks are separate runs" if separate_runs else ""
        never = "this run was started interactively" if _is_interactive() else never
        scheduler = scontrol.SlurmScheduler(request.values["stop_before"], never_requeues=never)
        launch = with_rendezvous(launch, scheduler=scheduler)
    # Slurm signals every process of a step, not only the one that it started.
    other_signal = settings.stop_signal not in (None, "SIGUSR1")
    launch.launcher.environment[SHIELD_VARIABLE] = "SIGUSR1" if other_signal else ""
    # srun never restarts a task, so if one leaves, the others would wait for it in vain.
    return dataclasses.replace(
        launch,
        indispensable=step is not None and 1 < step.tasks == settings.min_nodes,
        node_name=launch.node_name or os.environ.get("SLURMD_NODENAME", ""),
    )


def _refuse_several_tasks_per_node(step: SlurmStep, request: LaunchRequest) -> None:
    """Refuses several tasks on one node, unless the flags show that this is intended."""
    nodes = len(step.hosts)
    separate = request.is_single_node and (
        request.values.get("standalone") or "nnodes" not in request.explicit
    )
    counted = request.has_endpoint and request.values["nnodes"][1] >= step.tasks
    if step.tasks > nodes and not (separate or counted):
        raise UsageError(
            f"srun has started {step.tasks} tasks on {count(nodes, 'node')}, and outlast run needs"
            " one on each node: it starts the workers itself, one for each GPU. Use"
            " --ntasks-per-node=1 with --gpus-per-node. For one job in each task, add --standalone."
        )


def _set_default_workers(step: SlurmStep, request: LaunchRequest) -> None:
    """One worker for each GPU, unless tasks share the node or the flags are torchrun's."""
    if request.has_endpoint or request.values["bare"] or step.tasks > len(step.hosts):
        return
    if gpus := variable("SLURM_GPUS_ON_NODE", flags.integer(0, flags.MAX_WORKERS)):
        request.set_default("nproc_per_node", len(devices.gpus()) or gpus)


def _launch_on(step: SlurmStep, job: int, request: LaunchRequest) -> Launch:
    nodes = len(step.hosts)
    request.set_default("nnodes", (nodes, nodes))
    min_nodes, max_nodes = request.values["nnodes"]
    if min_nodes == max_nodes == step.tasks:
        request.set_default_rank(step.task if step.tasks > nodes else step.node)
    if request.has_endpoint:
        return request.launch()
    if min_nodes > nodes:
        raise UsageError(
            f"--nnodes asks for {min_nodes} nodes, and srun has started {nodes}. Leave it out,"
            " or name with --rdzv-endpoint where the others will come."
        )
    if max_nodes == 1:
        return request.launch()
    if max_nodes < nodes:
        request.set_default("rdzv_backend", "c10d")  # Spares have no rank.
    head, port = step.hosts[0], _PORTS[(job + 1009 * step.number) % len(_PORTS)]
    launch = request.launch_at(_address(head), port, is_head=step.node == 0)
    return with_rendezvous(launch, job=f"slurm-{job}.{step.number}@{head}")


def _find_step() -> SlurmStep | None:
    """None in a batch script or an interactive shell, which run on one node of many."""
    number = _step_number()
    if number is None or number >= _SPECIAL_STEPS or _is_in_shell():
        return None
    hosts = variable("SLURM_STEP_NODELIST", hostlist.expand)
    if hosts is None:
        return None
    hosts = list(dict.fromkeys(hosts))
    node = variable("SLURM_NODEID", flags.integer(0, len(hosts) - 1)) or 0
    tasks = variable("SLURM_STEP_NUM_TASKS", flags.integer(1)) or len(hosts)
    return SlurmStep(number, hosts, node, tasks, variable("SLURM_PROCID", flags.integer(0)) or 0)


def _is_in_shell() -> bool:
    """Whether the step variables were only inherited, and this process is no task of ``srun``.

    That is so in the shell of ``srun --pty``, and in a batch script that a step has submitted.
    """
    task = variable("SLURM_TASK_PID", flags.integer(1))
    name = _step_name()
    return (_has_terminal() and task != os.getpid()) or bool(name and not name.isdigit())


def _is_interactive() -> bool:
    """Whether the run was started by hand inside the job. A requeue would not start it again.

    A further ``srun`` from such a shell looks like one of the batch script's, and is not detected.
    """
    name = _step_name()
    if name and not name.isdigit():  # A batch script may have the variables of such a shell.
        return name != "batch"
    return _has_terminal() or _step_number() in _SHELL_STEPS


def _has_terminal() -> bool:
    return bool(os.environ.get("SLURM_PTY_PORT")) and any(map(os.isatty, range(3)))


def _step_number() -> int | None:
    number = variable("SLURM_STEP_ID", flags.integer(-(2**31), 2**32 - 1))
    return None if number is None else int(number) % 2**32


def _step_name() -> str | None:
    """The step's number or name, from the title of the ``slurmstepd`` above this process.

    Unlike a variable, that cannot be inherited from another job.
    """
    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if title := re.match(r"slurmstepd: \[[^.]+\.(\w+)", " ".join(ancestor.cmdline())):
                return title[1]
    return None


def _address(node: str) -> str:
    """Slurm's names for its nodes need not be known to DNS."""
    try:
        socket.getaddrinfo(node, None)
    except (OSError, UnicodeError):
        return scontrol.node_address(node) or node
    return node


def _run_dir(job: int, task: int | None, command: list[str], step: SlurmStep | None) -> str:
    """Names the folder by the job and the script. Flags may hold hosts, which a requeue changes."""
    words = [os.environ.get("SLURM_CLUSTER_NAME", ""), *command]
    digest = hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:8]
    script = re.sub(r"[^\w.-]", "_", os.path.basename(command[0]).removesuffix(".py"), flags=re.A)
    stem, end = f"{DEFAULT_ROOT}/slurm-{job}-{script[:40]}", "" if task is None else f"-task{task}"
    folder = f"{stem}-{digest}{end}"
    if scontrol.restarts() and not (step and step.node) and not os.path.exists(folder):
        for other in glob.glob(f"{stem}-{'?' * len(digest)}{end}")[:1]:
            text = (
                f"WARNING: this requeued job begins a new run, as {other} was made by other"
                " arguments. If they change from one start to the next, name a --run-dir."
            )
            logger.say(text)
    return os.path.abspath(folder)


def _refuse_second_run(folder: str, step: SlurmStep | None, *, writes: bool) -> None:
    """Refuses to run the same script twice in one job, without a ``--run-dir``.

    The two runs may differ only in flags or variables. They would share the default folder, and the
    second would find it finished and train nothing. But after a requeue, the batch script rightly
    comes to a finished run once more. So a file for each start of the job records which step last
    used the folder. Every node reads it, and the one with ``writes`` updates it.
    """
    marker = Path(folder, "logs", f"slurm-start-{scontrol.restarts()}")
    this_step = f"step {step.number}" if step else f"process {os.getpid()} {os.urandom(4).hex()}"
    with contextlib.suppress(OSError, CheckpointError):  # The launch will meet these itself.
        if marker.exists() and marker.read_text() not in ("", this_step):
            journal = Journal(LocalStorage(folder))
            journal.refresh()
            end = journal.resigned
            if end is not None and end.exit_code == ExitCode.FINISHED and end.keeps_checkpoints:
                raise UsageError(
                    f"this job has already finished the same script and arguments, in {folder}."
                    " Give each run a --run-dir of its own, or train on there with --reopen."
                )
        if writes:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.write_text(this_step)
