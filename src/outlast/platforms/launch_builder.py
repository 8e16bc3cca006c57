"""Turns the flags of ``outlast run`` into a ``Launch``, for the command and for the trainers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from outlast.agent.launch import Launch
from outlast.coordinator import launch_command
from outlast.errors import UsageError
from outlast.platforms import checkpoint_argument, command_line, programs, run_flags, unused_flags
from outlast.platforms.clusters import kubernetes, slurm
from outlast.platforms.flags import positive_seconds, variable
from outlast.platforms.launchers import paddle, torchrun
from outlast.platforms.request import LaunchRequest, with_rendezvous
from outlast.platforms.translated import accelerate, deepspeed
from outlast.protocol.values import Cadence, Score, Settings, Validation

_LAUNCHERS = {"torchrun": torchrun.launch, "paddle": paddle.launch}
TRANSLATORS = {"accelerate": accelerate.translate, "deepspeed": deepspeed.translate}
# A run records these, and warns if a later launch changes one. Its size may change freely.
_REMEMBERED = (
    "checkpoint_every", "snapshot_every", "keep", "score", "validate", "validate_timeout",
    "resume_nonfinite", "hang_timeout", "hang_report", "join_timeout", "node_timeout",
    "regroup_timeout", "failure_grace", "shutdown_timeout", "stop_signal", "stop_before",
)  # fmt: skip


def build_launch(
    argv: list[str],
    *,
    scheduled: bool = False,
    dry_run: bool = False,
    warn: Callable[[str], None] = lambda _: None,
) -> Launch:
    """With ``scheduled``, Slurm or Kubernetes fills in the flags that are left out.

    ``warn`` is called with a message about each flag that can have no effect. ``dry_run`` is
    for a launch that will not be started, and makes no file or folder for it.
    """
    launcher = run_flags.launcher_name(argv)
    if launcher in _LAUNCHERS:
        return _from_flags(launcher, argv, scheduled, dry_run, warn)
    translation = TRANSLATORS[launcher](argv, warn, dry_run=dry_run)
    try:
        launch = _from_flags(
            "torchrun",
            translation.argv,
            scheduled,
            dry_run,
            lambda line: warn(translation.reword(line)),
        )
    except UsageError as error:
        raise UsageError(translation.reword(str(error))) from None
    return translation.apply(launch)


def _from_flags(
    launcher: str, argv: list[str], scheduled: bool, dry_run: bool, warn: Callable[[str], None]
) -> Launch:
    tables = [command_line.LAUNCHER_FLAGS[launcher], run_flags.FLAGS]
    flags = [flag for table in tables for flag in table]
    found, command = command_line.scan(argv, tables)
    values = command_line.values(flags, found, variables_win=launcher == "paddle")
    if not command:
        raise UsageError("no script is named: outlast run [flags] SCRIPT [args]")
    explicit = command_line.explicit_keys(flags, found)
    build = functools.partial(_build, launcher, command, explicit)
    values["dry_run"] = dry_run
    request = LaunchRequest(values, explicit, command, build)
    if scheduled and slurm.is_here():  # Slurm comes first, because its nodes may be pods.
        launch = slurm.launch(request)
    elif scheduled and kubernetes.is_here():
        launch = kubernetes.launch(request)
    else:
        launch = request.launch()
    for line in unused_flags.find(flags, values, explicit, launch):
        warn(line)
    return launch


def _build(launcher: str, command: list[str], explicit: set[str], values: dict[str, Any]) -> Launch:
    settings = Settings(
        min_workers=values["min_workers"],
        checkpoint_every=values["checkpoint_every"],
        checkpoint_every_given="checkpoint_every" in explicit,
        snapshot_every=values["snapshot_every"],
        snapshot_copies=values["snapshot_copies"],
        keep=values["keep"],
        score=values["score"],
        validation=Validation(values["validate_timeout"]) if values["validate"] else None,
        resume_nonfinite=values["resume_nonfinite"],
        resume_from=values["resume_from"],
        skip_steps=values["skip_steps"],
        guard=values["guard"] or (),
        hang_timeout_s=values["hang_timeout"],
        hang_floor_s=variable("OUTLAST_HANG_FLOOR", positive_seconds) or Settings().hang_floor_s,
        hang_report_s=values["hang_report"],
        join_timeout_s=values["join_timeout"] or Settings().join_timeout_s,
        node_timeout_s=values["node_timeout"],
        regroup_timeout_s=values["regroup_timeout"],
        failure_grace_s=values["failure_grace"],
        stop_signal=values["stop_signal"],
        checkpoint_dir=values["checkpoint_dir"],
        passes_checkpoint=checkpoint_argument.is_used(command, values["checkpoint_dir"]),
    )
    if launcher != "torchrun" and values["bare"]:
        raise UsageError(f"--bare and --launcher {launcher} cannot be used together")
    if (settings.resume_from or settings.skip_steps) and (
        values["bare"] or settings.checkpoint_dir
    ):
        raise UsageError(
            "--resume-from and --skip-steps need a script that saves through Outlast. With --bare"
            " or --checkpoint-dir, move the script's later checkpoints away instead"
        )
    launch = _LAUNCHERS[launcher](values, command, settings)
    if launch.settings.max_nodes == 1 and (settings.min_workers or 0) > launch.workers:
        raise UsageError(
            f"--min-workers is {settings.min_workers}, and the job has {launch.workers}"
        )
    if values["attach"]:
        _check_attach(launcher, launch)
    remembered = {
        f"--{key.replace('_', '-')}": _canonical_text(values[key])
        for key in _REMEMBERED
        if values[key] is not None and values[key] is not False
    }
    recipe = launch_command.describe(command, remembered, module=bool(values.get("module")))
    launch = dataclasses.replace(
        with_rendezvous(launch, recipe=recipe),
        metrics_at=values["metrics_port"],
        attach=values["attach"],
        node_name=values["node_name"] or "",
        health_check=values["health_check"] or "",
        health_check_timeout_s=values["health_check_timeout"],
    )
    if values["validate"] is None:
        return launch
    validator = programs.validator(values["validate"], launch.program)
    return dataclasses.replace(launch, validator=validator)


def _check_attach(launcher: str, launch: Launch) -> None:
    if launcher == "paddle":
        raise UsageError("--attach serves torch's frameworks, and not --launcher paddle")
    if not launch.launcher.ranked:
        raise UsageError(
            "--attach and --bare cannot be used together: Outlast must start the workers itself"
        )
    if launch.program.kind == "command":
        raise UsageError(
            "--attach needs a script or a module that Outlast's own Python runs, so it cannot be"
            " used with --no-python or PYTHON_EXEC"
        )


def _canonical_text(value: object) -> str:
    """A flag's value as text, so that ``5m`` and ``300`` compare equal."""
    match value:
        case True:
            return "given"
        case Cadence():
            return _canonical_text(value.steps or float(value.seconds or 0))
        case Score():
            return f"{value.metric}:{value.order}"
        case float():
            return f"{value:g}s"
        case tuple():
            return ":".join(value)
    return str(value)
