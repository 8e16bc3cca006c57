"""What a Slurm allocation implies: the nodes, where they meet, and the run folder."""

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
from outlast.checkpoints.journal import Journal
from outlast.coordinator.election.leader import DEFAULT_ROOT, may_use_default_root
from outlast.core.failures.root_cause import count
from outlast.errors import CheckpointError, UsageError
from outlast.platforms import devices, flags
from outlast.platforms.clusters import hostlist, scontrol
from outlast.platforms.flags import variable
from outlast.platforms.request import LaunchRequest, with_rendezvous
from outlast.protocol.values import ExitCode
from outlast.storage.local import LocalStorage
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


def launch(given: LaunchRequest) -> Launch:
    job: int = variable("SLURM_JOB_ID", flags.whole(0, 2**64))
    step = _find_step()
    if step is not None:
        _refuse_crowding(step, given)
        _imply_workers(step, given)
    launch = given.launch() if step is None or given.alone else _launch_on(step, job, given)
    settings = launch.settings
    one_of_many = step is not None and step.tasks > 1 and settings.max_nodes == 1
    if launch.rendezvous.run_dir is None and may_use_default_root():
        task = step.task if step and one_of_many else None
        folder = _run_dir(job, task, given.command, step)
        if not launch.rendezvous.reopen:
            _refuse_second_run(folder, step, writes=one_of_many or not (step and step.node))
        launch = with_rendezvous(launch, default_run_dir=folder)
    elif launch.rendezvous.run_dir is None:
        launch = dataclasses.replace(launch, cannot_save=_NO_RUN_DIR)
    nodes = variable("SLURM_JOB_NUM_NODES", flags.whole(1)) or 1
    # A requeue ends the whole allocation, and only that. So it must hold this job, and no other.
    if settings.max_nodes <= max(nodes, step.tasks if step else 1):
        never = "its tasks are separate runs" if one_of_many else ""
        never = "this run was started interactively" if _is_typed() else never
        scheduler = scontrol.SlurmScheduler(given.values["stop_before"], never_requeues=never)
        launch = with_rendezvous(launch, scheduler=scheduler)
    # Slurm signals every process of a step, not only the one that it started.
    other_signal = settings.stop_signal not in (None, "SIGUSR1")
    launch.launcher.environment[SHIELD_VARIABLE] = "SIGUSR1" if other_signal else ""
    # srun starts no task twice, so the others would wait in vain for one that leaves.
    return dataclasses.replace(
        launch, indispensable=step is not None and 1 < step.tasks == settings.min_nodes
    )


def _refuse_crowding(step: SlurmStep, given: LaunchRequest) -> None:
    """Unless the flags show that several tasks on a node are meant."""
    nodes = len(step.hosts)
    separate = given.alone and (given.values.get("standalone") or "nnodes" not in given.named)
    counted = given.names_head and given.values["nnodes"][1] >= step.tasks
    if step.tasks > nodes and not (separate or counted):
        raise UsageError(
            f"srun has started {step.tasks} tasks on {count(nodes, 'node')}, and outlast run needs"
            " one on each node: it starts the workers itself, one for each GPU. Use"
            " --ntasks-per-node=1 with --gpus-per-node. For one job in each task, add --standalone."
        )


def _imply_workers(step: SlurmStep, given: LaunchRequest) -> None:
    """One for each GPU, unless other tasks share the node or the line was written for torchrun."""
    if given.names_head or given.values["bare"] or step.tasks > len(step.hosts):
        return
    if gpus := variable("SLURM_GPUS_ON_NODE", flags.whole(0, flags.MAX_WORKERS)):
        given.imply("nproc_per_node", len(devices.gpus()) or gpus)


def _launch_on(step: SlurmStep, job: int, given: LaunchRequest) -> Launch:
    nodes = len(step.hosts)
    given.imply("nnodes", (nodes, nodes))
    least, most = given.values["nnodes"]
    if least == most == step.tasks:
        given.imply_rank(step.task if step.tasks > nodes else step.node)
    if given.names_head:
        return given.launch()
    if least > nodes:
        raise UsageError(
            f"--nnodes asks for {least} nodes, and srun has started {nodes}. Leave it out, or name"
            " with --rdzv-endpoint where the others will come."
        )
    if most == 1:
        return given.launch()
    if most < nodes:
        given.imply("rdzv_backend", "c10d")  # Spares have no rank.
    head, port = step.hosts[0], _PORTS[(job + 1009 * step.number) % len(_PORTS)]
    launch = given.launch_at(_address(head), port, is_head=step.node == 0)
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
    node = variable("SLURM_NODEID", flags.whole(0, len(hosts) - 1)) or 0
    tasks = variable("SLURM_STEP_NUM_TASKS", flags.whole(1)) or len(hosts)
    return SlurmStep(number, hosts, node, tasks, variable("SLURM_PROCID", flags.whole(0)) or 0)


def _is_in_shell() -> bool:
    """That of ``srun --pty``, or a batch script with the variables of a step that submitted it."""
    task = variable("SLURM_TASK_PID", flags.whole(1))
    name = _step_name()
    return (_has_terminal() and task != os.getpid()) or bool(name and not name.isdigit())


def _is_typed() -> bool:
    """Whether somebody has entered the job to start this run, which a requeue would not repeat."""
    name = _step_name()
    if name and not name.isdigit():  # A batch script may have the variables of such a shell.
        return name != "batch"
    return _has_terminal() or _step_number() in _SHELL_STEPS


def _has_terminal() -> bool:
    return bool(os.environ.get("SLURM_PTY_PORT")) and any(map(os.isatty, range(3)))


def _step_number() -> int | None:
    number = variable("SLURM_STEP_ID", flags.whole(-(2**31), 2**32 - 1))
    return None if number is None else int(number) % 2**32


def _step_name() -> str | None:
    """A number or a word, from the ``slurmstepd`` above this process. No job inherits that."""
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
    """Flags are no part of the name: they hold hosts and ports, which a requeue changes."""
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
    """A requeued batch script passes over a finished run once. Meeting it again means another run.

    That would differ in flags or variables, and be taken for done. So each start of the job notes
    which of its steps was here last. Every node reads the note, and the first one ``writes`` it.
    """
    note = Path(folder, "logs", f"slurm-start-{scontrol.restarts()}")
    ours = f"step {step.number}" if step else f"process {os.getpid()} {os.urandom(4).hex()}"
    with contextlib.suppress(OSError, CheckpointError):  # The launch will meet these itself.
        if note.exists() and note.read_text() not in ("", ours):
            journal = Journal(LocalStorage(folder))
            journal.refresh()
            end = journal.resigned
            if end is not None and end.exit_code == ExitCode.FINISHED and end.keeps_checkpoints:
                raise UsageError(
                    f"this job has already finished the same script and arguments, in {folder}."
                    " Give each run a --run-dir of its own, or train on there with --reopen."
                )
        if writes:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(ours)
