"""Finds the workers among the processes of another launcher's job.

They are the launcher's direct children. A launcher is recognised by its name, or by having given
its children ranks. If neither works, the topmost program is taken to be the launcher.
"""

import os
import re
from dataclasses import dataclass, field

from outlast.system.processes import Process

SETTLED_S = 10.0  # By this age a program has started its children, and set its signal handlers.

_RANKS = (
    "LOCAL_RANK",
    "RANK",
    "PADDLE_TRAINER_ID",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
)
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "PADDLE_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|paddle\.distributed\.launch|ft_launcher"
    r"|deepspeed(\.launcher\.\w+)?|accelerate(\.commands\.\w+)?"
    r"|mpirun|mpiexec(\.hydra)?|hydra_pmi_proxy|[op]rte(run|d)"
)
_WRAPPER = re.compile(
    r"tini(-static)?|(docker|dumb|podman)-init|catatonit|timeout|time|sudo|su|runuser|unshare"
    r"|nsenter|setsid|flock|uv"
)
_UTILITY = re.compile(r"tee|cat|tail|sleep|grep|sed|[gm]?awk|ts|nvidia-smi|wandb.*")
_PYTHON_HELPER = re.compile(
    r"multiprocessing\.(resource_tracker|forkserver)|_inductor[./]compile_worker| -m wandb "
)
_LOADER = "pt_data_worker"  # The name that torch gives its loader processes.


@dataclass
class WorkerSet:
    launchers: list[Process] = field(default_factory=list)  # A lone program is its own.
    workers: list[Process] = field(default_factory=list)

    def __add__(self, other: "WorkerSet") -> "WorkerSet":
        return WorkerSet(self.launchers + other.launchers, self.workers + other.workers)

    @property
    def expected_count(self) -> int | None:
        """How many workers the launcher starts, according to their environment."""
        if len(self.launchers) != 1 or not self.workers or self.workers == self.launchers:
            return None
        given, own = self.workers[0].environment(), self.launchers[0].environment()
        sizes = (given.get(name, "") for name in _LOCAL_SIZES if given.get(name) != own.get(name))
        return next((int(size) for size in sizes if re.fullmatch("[0-9]{1,9}", size)), None)


class WorkerSearch:
    """Searches one listing of a job's processes."""

    def __init__(self, members: list[Process], match: re.Pattern[str] | None) -> None:
        self._match = match
        self._children: dict[int, list[Process]] = {process.pid: [] for process in members}
        self._tops = [process for process in members if process.parent not in self._children]
        for process in members:
            self._children.get(process.parent, []).append(process)

    def find(self) -> WorkerSet:
        found = sum(map(self._below, self._tops), WorkerSet())
        if found.launchers:
            return found
        programs = [program for top in self._tops for program in self._programs(top)]
        return sum(map(self._guess, programs), WorkerSet())

    def _below(self, process: Process) -> WorkerSet:
        children = self._candidates(process)
        inner = [
            program
            for child in children
            for program in self._programs(child)
            if _is_launcher(program) and program.command() != process.command()
        ]
        if inner:
            return sum(map(self._below, inner), WorkerSet())
        own = _ranks(process)
        ranked = [child for child in children if _ranks(child) not in (own, {})]
        if _is_launcher(process):  # Ranks that are set after a fork cannot be seen.
            return WorkerSet([process], self._targets(ranked or list(filter(_is_python, children))))
        if not ranked:
            return sum(map(self._below, children), WorkerSet())
        # Lightning's first process is rank 0, and starts the others as copies of itself.
        first = min(_ranks(child).get("LOCAL_RANK", "0") for child in ranked)
        if first == "1" and _program_name(process) == _program_name(ranked[0]):
            return WorkerSet([process], [process, *self._targets(ranked)])
        return WorkerSet([process], self._targets(ranked))

    def _guess(self, program: Process) -> WorkerSet:
        loads = any(child.name == _LOADER for child in self._children[program.pid])
        trains = loads or "LOCAL_RANK" in _ranks(program)
        children = self._targets(self._candidates(program))
        children = [child for child in children if self._match or _is_python(child)]
        if children and not trains:
            return WorkerSet([program], children)
        eligible = self._matches(program) if self._match else _is_python(program)
        if eligible and (trains or program.age_s() >= SETTLED_S):
            return WorkerSet([program], [program])
        return WorkerSet()

    def _targets(self, children: list[Process]) -> list[Process]:
        """The programs to signal: those inside any wrapper shell, if they pass ``--match``.

        A shell would die of the signal, and its launcher would then kill the rest in mid-save.
        """
        return [
            program
            for child in children
            for program in self._programs(child) or [child]
            if self._matches(child) or self._matches(program)
        ]

    def _programs(self, process: Process) -> list[Process]:
        """The process itself, or what it runs if it is a shell or the like."""
        if not (process.is_shell() or _WRAPPER.fullmatch(_program_name(process))):
            return [process]
        return [program for child in self._candidates(process) for program in self._programs(child)]

    def _candidates(self, parent: Process) -> list[Process]:
        return [child for child in self._children[parent.pid] if not _is_helper(child)]

    def _matches(self, process: Process) -> bool:
        return self._match is None or bool(self._match.search(" ".join(process.command())))


def _ranks(process: Process) -> dict[str, str]:
    environment = process.environment()
    return {name: environment[name] for name in _RANKS if name in environment}


def _is_python(process: Process) -> bool:
    return any(os.path.basename(word).startswith("python") for word in process.command()[:1])


def _program_name(process: Process) -> str:
    """For Python, that of its script or module."""
    words = process.command()
    if _is_python(process):
        rest = iter(words[1:])
        for word in rest:
            if word in ("-W", "-X"):
                next(rest, None)
            elif word == "-c" or not word.startswith("-"):
                return os.path.basename(word)
    return os.path.basename(words[0]) if words else process.name


def _is_launcher(process: Process) -> bool:
    return bool(_LAUNCHER.fullmatch(_program_name(process)))


def _is_helper(process: Process) -> bool:
    if process.name == _LOADER or _UTILITY.fullmatch(process.name):
        return True
    return bool(_PYTHON_HELPER.search(" ".join(process.command()[:5])))
