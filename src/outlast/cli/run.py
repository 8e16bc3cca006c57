"""``outlast run``."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from outlast.cli import parsing
from outlast.errors import UsageError
from outlast.platforms import flags, resuming
from outlast.platforms.flags import Flag
from outlast.platforms.launchers import paddle_flags, torchrun_flags
from outlast.protocol.values import Cadence, Score, Settings, Validation
from outlast.storage.base import is_url, open_storage

if TYPE_CHECKING:
    from outlast.agent.launch import Launch


def _score(text: str) -> Score:
    metric, _, order = text.rpartition(":")
    if not metric or order not in ("min", "max"):
        raise ValueError("METRIC:min or METRIC:max")
    return Score(metric, "min" if order == "min" else "max")


def _function(text: str) -> tuple[str, str]:
    module, _, function = text.rpartition(":")
    if not module or not function.isidentifier():
        raise ValueError("MODULE:FUNCTION")
    return module, function


def _address(text: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        host, port = flags.endpoint(f"127.0.0.1:{text}" if text.isdecimal() else text)
        if port is not None:
            return host, port
    raise ValueError("PORT or HOST:PORT, with a port up to 65535")


def _location(text: str) -> str:
    if not text:
        raise ValueError("a path or a URL")
    if is_url(text):
        open_storage(text)  # It refuses a mistyped one.
        return text
    # A shell leaves the ~ of --run-dir=~/run alone.
    return text if os.path.exists(text) else os.path.expanduser(text)


# What a run remembers of its launch. A change of workers or nodes is no news.
_REMEMBERED = (
    "checkpoint_every", "snapshot_every", "keep", "score", "validate", "validate_timeout",
    "resume_nonfinite", "hang_timeout", "hang_report", "join_timeout", "node_timeout",
    "regroup_timeout", "failure_grace", "shutdown_timeout", "stop_signal", "stop_before",
)  # fmt: skip
_time = flags.positive_seconds
FLAGS = [
    Flag("--help", None, "show this; with --launcher paddle, Paddle's flags", aliases=("-h",)),
    Flag(
        "--run-dir",
        _location,
        "checkpoints, events and logs; the same command resumes it (default: a new folder under"
        " ./outlast-runs)",
        metavar="PATH_OR_URL",
    ),
    Flag("--reopen", None, "train on in a run that has finished"),
    Flag(
        "--min-workers",
        flags.whole(1),
        "go on with this few (default: minimum nodes x workers per node)",
        metavar="N",
    ),
    Flag("--checkpoint-every", flags.cadence, "also at a stop and at the end", "5m", "STEPS|T"),
    Flag(
        "--snapshot-every", flags.cadence, "to memory (default: at a cost of 1%)", metavar="STEPS|T"
    ),
    Flag(
        "--keep",
        flags.whole(1),
        "the best N, and the latest (default: 3; all, for report())",
        metavar="N",
    ),
    Flag("--score", _score, "what makes one best (default: being newer)", metavar="METRIC:min|max"),
    Flag("--validate", _function, "validates checkpoints meanwhile", metavar="MODULE:FUNCTION"),
    Flag("--validate-timeout", _time, "a validation that takes longer is killed", metavar="T"),
    Flag("--resume-nonfinite", None, "resume also from a checkpoint with NaN or infinite weights"),
    Flag(
        "--hang-timeout",
        _time,
        "after no progress for this long, kill the culprit (default: 10m under @elastic)",
        metavar="T",
    ),
    Flag("--hang-report", _time, "without that, when to name a plain script's culprit", "60s", "T"),
    Flag("--join-timeout", _time, "waiting for the minimum (default: 10m)", metavar="T"),
    Flag("--node-timeout", _time, "a node that is silent this long is lost", "15s", "T"),
    Flag("--regroup-timeout", _time, "a survivor that takes longer is replaced", "60s", "T"),
    Flag("--failure-grace", flags.seconds, "for the siblings of a failed worker", "30s", "T"),
    Flag(
        "--checkpoint-dir",
        resuming.folder,
        "where a plain script saves; '${checkpoint}' in its arguments becomes the newest one there"
        " that verifies",
        metavar="DIR",
    ),
    Flag(
        "--stop-signal",
        flags.signal_name,
        "what makes a plain script save (default: the signal received)",
        metavar="NAME",
    ),
    Flag(
        "--metrics-port", _address, "for Prometheus; on loopback by default", metavar="[HOST:]PORT"
    ),
    Flag(
        "--stop-before",
        flags.seconds,
        "under Slurm, save and requeue this long before the time limit; 0 for never (default: a"
        " tenth of the limit, at most 5m, for a job that is known to save)",
        metavar="T",
    ),
    Flag("--launcher", flags.one_of("torchrun", "paddle"), "or paddle", "torchrun", "NAME"),
    Flag("--bare", None, "supervise one command that is its own launcher; set no rank variables"),
    Flag("--no-preload", None, "start each worker as a fresh interpreter"),
]


def main(argv: list[str]) -> int:
    paddle = _asks_for_paddle(argv)
    theirs = paddle_flags.FLAGS if paddle else torchrun_flags.FLAGS
    found, _ = parsing.scan(argv, [theirs, FLAGS])
    if any(flag.name == "--help" for flag, _ in found):
        print("usage: outlast run [flags] SCRIPT [args]\n\nTimes are written 90, 90s, 15m or 2h.")
        print("\nOutlast's flags:", *parsing.describe(FLAGS), sep="\n")
        print(
            f"\n{'Paddle' if paddle else 'torchrun'}'s flags:", *parsing.describe(theirs), sep="\n"
        )
        return 0
    from outlast.agent import node
    from outlast.agent.logs import logger
    from outlast.drill.hooks import tracing

    def warn(text: str) -> None:
        logger.say(f"WARNING: {text}")

    # A drill's runs are no business of the scheduler's: one must never requeue the allocation.
    scheduled = tracing.VARIABLE not in os.environ
    return node.run(prepare(argv, scheduled=scheduled, warn=warn)).code


def prepare(
    argv: list[str], *, scheduled: bool = False, warn: Callable[[str], None] = lambda _: None
) -> "Launch":
    """With ``scheduled``, Slurm or Kubernetes fills in the flags that are left out.

    ``warn`` is told of flags that can have no effect.
    """
    from outlast.platforms import idle_flags
    from outlast.platforms.clusters import detection
    from outlast.platforms.given import Given

    paddle = _asks_for_paddle(argv)
    theirs = paddle_flags.FLAGS if paddle else torchrun_flags.FLAGS
    found, command = parsing.scan(argv, [theirs, FLAGS])
    given = parsing.values([*theirs, *FLAGS], found, variables_win=paddle)
    if not command:
        raise UsageError("no script is named: outlast run [flags] SCRIPT [args]")
    build = functools.partial(_launch, command=command, paddle=paddle)
    named = parsing.named([*theirs, *FLAGS], found)
    launch = detection.launch(Given(given, named, command, build)) if scheduled else build(given)
    if "checkpoint_every" in named:
        settings = msgspec.structs.replace(launch.settings, checkpoint_every_given=True)
        launch = dataclasses.replace(launch, settings=settings)
    for line in idle_flags.find([*theirs, *FLAGS], given, named, launch):
        warn(line)
    return launch


def _spelled(value: object) -> str:
    """A flag's value, in one spelling."""
    match value:
        case True:
            return "given"
        case Cadence():
            return _spelled(value.steps or float(value.seconds or 0))
        case Score():
            return f"{value.metric}:{value.order}"
        case float():
            return f"{value:g}s"
        case tuple():
            return ":".join(value)
    return str(value)


def _asks_for_paddle(argv: list[str]) -> bool:
    """Scripts have a --launcher of their own often enough, so only what precedes them counts."""
    for end in range(len(argv)):
        if argv[end] == "paddle" or argv[end].endswith("=paddle"):
            with contextlib.suppress(UsageError):
                tables = [paddle_flags.FLAGS, torchrun_flags.FLAGS, FLAGS]
                found, rest = parsing.scan(argv[: end + 1], tables)
                if not rest and found[-1][0].name == "--launcher":
                    return True
    return False


def _launch(given: dict[str, Any], command: list[str], *, paddle: bool) -> "Launch":
    from outlast.coordinator import recipes
    from outlast.coordinator.election.leader import RendezvousConfig
    from outlast.platforms import programs
    from outlast.platforms.given import amend
    from outlast.platforms.launchers import paddle as paddle_contract
    from outlast.platforms.launchers import torchrun

    settings = Settings(
        min_workers=given["min_workers"],
        checkpoint_every=given["checkpoint_every"],
        snapshot_every=given["snapshot_every"],
        keep=given["keep"],
        score=given["score"],
        validation=Validation(given["validate_timeout"]) if given["validate"] else None,
        resume_nonfinite=given["resume_nonfinite"],
        hang_timeout_s=given["hang_timeout"],
        hang_report_s=given["hang_report"],
        join_timeout_s=given["join_timeout"] or Settings().join_timeout_s,
        node_timeout_s=given["node_timeout"],
        regroup_timeout_s=given["regroup_timeout"],
        failure_grace_s=given["failure_grace"],
        stop_signal=given["stop_signal"],
        checkpoint_dir=given["checkpoint_dir"],
        passes_checkpoint=resuming.is_asked_for(command, given["checkpoint_dir"]),
    )
    if paddle and given["bare"]:
        raise UsageError("--bare and --launcher paddle cannot be used together")
    base = RendezvousConfig(run_dir=given["run_dir"], reopen=given["reopen"])
    launch: Launch = (paddle_contract if paddle else torchrun).launch(
        given, command, settings, base
    )
    if launch.settings.max_nodes == 1 and (settings.min_workers or 0) > launch.workers:
        raise UsageError(
            f"--min-workers is {settings.min_workers}, and the job has {launch.workers}"
        )
    remembered = {
        f"--{key.replace('_', '-')}": _spelled(given[key])
        for key in _REMEMBERED
        if given[key] is not None and given[key] is not False
    }
    recipe = recipes.describe(command, remembered, module=bool(given.get("module")))
    launch = dataclasses.replace(amend(launch, recipe=recipe), metrics_at=given["metrics_port"])
    if given["validate"] is None:
        return launch
    validator = programs.validator(given["validate"], launch.program)
    return dataclasses.replace(launch, validator=validator)
