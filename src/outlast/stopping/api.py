"""``outlast.stop``: reads the arguments, finds the job, and chooses how to stop it."""

import contextlib
import math
import os
import re
import signal as signals
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from outlast.errors import UsageError, describe
from outlast.platforms import checkpoint_argument, flags
from outlast.platforms.clusters import containers
from outlast.platforms.clusters.containers import Container
from outlast.stopping import agents, state_file
from outlast.stopping.agents import RunningAgent
from outlast.stopping.foreign import ForeignJob
from outlast.stopping.options import StopOptions, StopOutcome, StopResult, result
from outlast.stopping.outlast_run import OutlastRun
from outlast.stopping.paths import PathResolver, folder_identity
from outlast.storage.factory import open_storage
from outlast.system import processes
from outlast.system.processes import Process

_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_START_TOLERANCE_S = 60.0
_LARGEST_PID = 2**31 - 1

Location = str | os.PathLike[str]


def stop(
    run_dir: Location | None = None,
    *,
    pid: int | None = None,
    container: str | None = None,
    state_file: Location | None = None,
    signal: str | int = "TERM",
    workers: int | None = None,
    match: str | None = None,
    discovery_timeout: float | str = 120,
    timeout: float | str = 900,
    checkpoint_dir: Location | None = None,
    no_checkpoint: bool = False,
    kill_after: float | str | None = None,
    progress: Callable[[str], None] | None = None,
) -> StopResult:
    """Stops a training job with a checkpoint, waits for it, and verifies that checkpoint.

    The job is the Outlast run in ``run_dir``, the launcher with ``pid``, or the one in
    ``container``; with none of these, this user's only live run on this machine. The arguments are
    those of ``outlast stop``. Times are seconds, or texts such as ``"15m"``. ``progress`` is called
    with lines of text for a person to read.

    How the stop went is in the result. ``UsageError`` means that the job was left alone.
    """
    options = parse_options(
        signal=signal,
        workers=workers,
        match=match,
        discovery_timeout=discovery_timeout,
        timeout=timeout,
        checkpoint_dir=checkpoint_dir,
        no_checkpoint=no_checkpoint,
        kill_after=kill_after,
    )
    options = options if progress is None else replace(options, say=progress)
    return stop_job(options, run_dir=run_dir, pid=pid, container=container, state=state_file)


def parse_options(**given: Any) -> StopOptions:
    """Takes the flags' texts or a Python caller's values, and raises ``UsageError`` if bad."""

    def read(key: str, parse: Callable[[str], Any]) -> Any:
        value = given[key]
        if isinstance(value, float) and math.isfinite(value):
            value = f"{value:f}"
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        return None if value is None else flags.read(parse, text, f"--{key.replace('_', '-')}")

    for key in ("signal", "timeout", "discovery_timeout"):
        if given[key] is None:
            raise UsageError(f"{key} cannot be None")
    if given["no_checkpoint"] and given["checkpoint_dir"] is not None:
        raise UsageError("--no-checkpoint and --checkpoint-dir cannot be used together")
    return StopOptions(
        signal=read("signal", _signal_name),
        workers=read("workers", flags.integer(1)),
        match=read("match", _pattern),
        discovery_timeout_s=read("discovery_timeout", flags.seconds),
        timeout_s=read("timeout", flags.seconds),
        kill_after_s=read("kill_after", flags.seconds),
        checkpoint_dir=read("checkpoint_dir", _folder),
        no_checkpoint=bool(given["no_checkpoint"]),
        say=lambda _: None,
        verify=lambda examine: examine(None),
    )


def stop_job(
    options: StopOptions,
    *,
    run_dir: Location | None,
    pid: int | str | None,
    container: str | None,
    state: Location | None,
) -> StopResult:
    targets = {"RUN_DIR": run_dir, "--pid": pid, "--container": container}
    if len(named := [name for name, value in targets.items() if value is not None]) > 1:
        raise UsageError(f"{' and '.join(named)} cannot be used together")
    if state is not None and (run_dir is not None or pid is not None):
        options.say(f"{os.fspath(state)} is not used: it is about a container, and none is named")
    with contextlib.ExitStack() as stack:
        if pid is not None:
            number = flags.read(flags.integer(1, _LARGEST_PID), str(pid), "--pid")
            root = processes.look_up_inner(number)
            if root is None or root.zombie:
                return result(StopOutcome.NOT_RUNNING, f"process {number} is not running")
            return _stop_process(root, options, PathResolver(stack, None), is_container=False)
        if run_dir is None and (container is not None or state is not None):
            return _stop_container(container, state, options, stack)
        if options.workers is not None or options.match is not None:
            raise UsageError("--workers and --match go with --pid or --container")
        if run_dir is not None:
            return _stop_folder(os.fspath(run_dir), options, PathResolver(stack, None))
        return _stop_only_run(options, PathResolver(stack, None))


def _stop_folder(location: str, options: StopOptions, paths: PathResolver) -> StopResult:
    if not location or "\0" in location:
        raise UsageError(f"{location!r} is not a run folder")
    folder = open_storage(location).location
    if (run := folder_identity(folder)) is None:
        hint = f"; for a process, write --pid {location}" if location.isdigit() else ""
        raise UsageError(f"the run folder {folder} does not exist{hint}")
    local = [agent.process for agent in agents.of_this_user() if agent.run == run]
    return _stop_run(folder, local, options, paths)


def _stop_only_run(options: StopOptions, paths: PathResolver) -> StopResult:
    found = agents.of_this_user()
    if not found:
        text = (
            "no run of yours is live on this machine. Name a run's folder, or another launcher's"
            " job with --pid or --container."
        )
        return result(StopOutcome.NOT_RUNNING, text)
    if found[0].record.run_dir or len(found) > 1:
        return _stop_agents(found, options, paths)
    return _stop_process(found[0].process, options, paths, is_container=False)


def _stop_agents(
    found: list[RunningAgent], options: StopOptions, paths: PathResolver
) -> StopResult:
    runs = {agent.run: agent for agent in found}
    if len(runs) > 1:
        lines = [
            f"  {agent.record.run_dir or '(still starting)'} (pid {agent.process.inner_pid()})"
            for agent in runs.values()
        ]
        text = f"{len(runs)} runs are live; name the folder of one, or its --pid:"
        raise UsageError("\n".join([text, *lines]))
    agent = next((agent for agent in found if agent.record.sees_folder), None)
    if agent is None:
        raise UsageError(
            f"this node does not see its job's run folder, {found[0].record.run_dir}."
            " Run outlast stop on the coordinator's machine."
        )
    folder = paths.resolve(agent.record.run_dir, agent.process)
    return _stop_run(folder, [each.process for each in found], options, paths)


def _stop_run(
    folder: str, local: list[Process], options: StopOptions, paths: PathResolver
) -> StopResult:
    viewer = local[0] if local else None
    found = OutlastRun(folder, local, options).stop(lambda path: paths.resolve(path, viewer))
    return paths.to_job_paths(found)


def _stop_process(
    root: Process, options: StopOptions, paths: PathResolver, *, is_container: bool
) -> StopResult:
    job = ForeignJob(root, options, is_container=is_container)
    found = job.discover()
    if isinstance(found, StopResult):
        return found
    if options.checkpoint_dir is not None:
        options = replace(
            options, checkpoint_dir=paths.resolve_argument(options.checkpoint_dir, root)
        )
    if isinstance(found, list):
        return _stop_agents(found, options, paths)
    return paths.to_job_paths(job.stop(found, options.checkpoint_dir))


def _stop_container(
    name: str | None, path: Location | None, options: StopOptions, stack: contextlib.ExitStack
) -> StopResult:
    state = None if path is None else state_file.read(os.fspath(path))
    if path is not None and state is None:
        absent = f"the state file {os.fspath(path)} does not exist"
        if name is None:
            return result(
                StopOutcome.NOT_RUNNING, f"{absent}, so no container is known to be running"
            )
        options.say(absent)
    if name is None and state is not None and (name := state.container) is None:
        raise UsageError(f"--state-file: {state.path} has no container_name= line")
    assert name is not None
    container = containers.inspect(name)
    root = processes.look_up_inner(container.pid) if container and container.pid else None
    if container is None or container.pid is None:
        how = "is not running" if container else "does not exist"
        return result(StopOutcome.NOT_RUNNING, f"the container {name} {how}")
    if root is None or root.zombie or not _is_in_container(root, container):
        if (again := containers.inspect(name)) is None or again.pid != container.pid:
            return result(StopOutcome.NOT_RUNNING, f"the container {name} has just exited")
        raise UsageError(
            f"the container {name} has pid {container.pid}, which is not its process here."
            " Run outlast stop on the engine's own machine, outside any container."
        )
    if state and state.container != name and not container.has_name(state.container or ""):
        options.say(f"{state.path} is not used: it is about {state.container or 'no container'}")
        state = None
    if state and state.checkpoint_dir and options.checkpoint_dir is None:
        source = f"--state-file: {state.path}: checkpoint_dir"
        options = replace(options, checkpoint_dir=flags.read(_folder, state.checkpoint_dir, source))
    found = _stop_process(root, options, PathResolver(stack, container), is_container=True)
    if found and state is not None:
        try:
            if not state.remove():
                options.say(f"{state.path} has been written anew, and stays")
        except OSError as error:
            options.say(f"WARNING: the state file stays: {describe(error)}")
    return found


def _is_in_container(process: Process, container: Container) -> bool:
    """Whether the pid is the container's. That from a VM or a remote engine means nothing here."""
    if container.started_at is None or (container.id and container.id in process.control_groups()):
        return True
    return abs(time.time() - process.age_s() - container.started_at) < _START_TOLERANCE_S


def _signal_name(text: str) -> str:
    with contextlib.suppress(ValueError):
        name = signals.Signals(int(text)).name if text.isdecimal() else flags.signal_name(text)
        if name in _SIGNALS:
            return name
    raise ValueError("INT, TERM, USR1 or USR2")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"a regular expression: {error}") from None


def _folder(text: str) -> str:
    """Keeps a relative path relative, because it may be meant inside a container."""
    checkpoint_argument.parse_folder(text)
    return os.path.expanduser(text)
