"""``outlast drill``."""

import contextlib
import dataclasses
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from outlast.core.failures.root_cause import count
from outlast.errors import UsageError
from outlast.platforms import command_line, flags, run_flags
from outlast.platforms.flags import Flag
from outlast.platforms.launchers import torchrun_flags

if TYPE_CHECKING:
    from outlast.drill.command import DrillCommand
    from outlast.drill.runner import DrillRunner, FaultResult

_FAULTS = ("kill", "freeze", "stop", "crash", "damage", "shrink")
FLAGS = [
    Flag("--faults", flags.listed(flags.one_of(*_FAULTS)), ", ".join(_FAULTS), metavar="NAME,..."),
    Flag("--steps", flags.whole(1), "end each run after this step or report", metavar="N"),
    Flag("--seed", flags.whole(0), "chooses the steps and ranks to strike", "0", "N"),
    Flag("--scratch", flags.name, "work in here, and keep the runs to look at", metavar="DIR"),
    Flag("--json", None, "print the results as one JSON object"),
]
# What belongs to the real run, or to its other nodes.
_DROPPED = (
    "--run-dir", "--reopen", "--log-dir", "--metrics-port", "--validate", "--keep", "--score",
    "--nnodes", "--node-rank", "--rdzv-", "--master-", "--local-addr", "--min-workers",
    *(flag.name for flag in FLAGS),
)  # fmt: skip


def main(argv: list[str]) -> int:
    tables = [torchrun_flags.FLAGS, run_flags.FLAGS, FLAGS]
    found, command = command_line.scan(argv, tables)
    if any(flag.name == "--help" for flag, _ in found):
        print("usage: outlast drill [flags] [run flags] SCRIPT [args]\n")
        print("Runs a job undisturbed and under faults, in scratch folders, and compares.")
        print("Exit codes: 0 all hold, 1 one does not, 2 bad usage.\n")
        print(*command_line.describe(FLAGS), sep="\n")
        return 0
    given = command_line.values([f for table in tables for f in table], found, variables_win=False)
    if not command:
        raise UsageError("no script is named: outlast drill [flags] [run flags] SCRIPT [args]")
    subject = _subject(given, found, command)

    from outlast.drill.runner import DrillRunner
    from outlast.system import processes

    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # To tidy up.
    say = _sayer(2 if given["json"] else 1)
    with contextlib.ExitStack() as stack:
        scratch = _scratch(stack, given["scratch"])
        say(f"Running {command[0]} undisturbed, on {count(subject.workers, 'worker')}", "dim")
        options = {"steps": given["steps"], "seed": given["seed"], "keep": bool(given["scratch"])}
        rehearsal = DrillRunner(
            subject, scratch, say=lambda words: _sayer(2)(words, "dim"), **options
        )
        for name in given["faults"] or ():
            if reason := rehearsal.why_not(name):
                raise UsageError(f"--faults {name}: {reason}")
        say(_calm_line(rehearsal), "")
        say(f"\n{'fault':8}{'strikes':24}{'recovery':>9}{'redone':>8}  verdict", "bold")
        outcomes = []
        for name in dict.fromkeys(given["faults"] or _FAULTS):
            outcomes.append(outcome := rehearsal.try_fault(name))
            say(
                _row(outcome),
                "dim" if outcome.verdict == "skipped" else "" if outcome.holds else "red",
            )
    say("\n" + _conclusion(rehearsal, outcomes, scratch if given["scratch"] else None), "")
    if given["json"]:
        document = _as_json(rehearsal, outcomes, given["seed"])
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    return 0 if all(outcome.holds for outcome in outcomes) else 1


def _subject(
    given: dict[str, Any], found: list[tuple[Flag, str]], command: list[str]
) -> "DrillCommand":
    from outlast.drill.command import DrillCommand
    from outlast.platforms.launch_builder import build_launch

    if given["launcher"] != "torchrun":
        raise UsageError("a drill takes torchrun's flags, and no --launcher")
    kept = {
        f.name: text if f.parse else None for f, text in found if not f.name.startswith(_DROPPED)
    }
    kept |= {"--standalone": None, "--log-dir": os.devnull}
    words = [name if text is None else f"{name}={text}" for name, text in kept.items()]
    launch = build_launch([*words, "--", *command])
    least, most = given["nnodes"]
    shrinks = launch.workers > 1 and (
        least < most or (given["min_workers"] or sys.maxsize) < launch.workers * most
    )
    probed = launch.program.kind != "command" and launch.launcher.ranked
    subject = DrillCommand(kept, command, launch.workers, shrinks, probed, given["checkpoint_dir"])
    subject.check()
    return subject


def _scratch(stack: contextlib.ExitStack, parent: str | None) -> str:
    if parent is None:
        return stack.enter_context(tempfile.TemporaryDirectory(prefix="outlast-drill-"))
    from outlast.platforms.programs import make_folder

    make_folder(parent, "--scratch")
    return tempfile.mkdtemp(prefix="drill-", dir=os.path.abspath(parent))


def _sayer(fd: int) -> Callable[[str, str], None]:
    from outlast.cli import text

    return lambda words, style: text.show((text.text(w, style) for w in words.split("\n")), fd)


def _calm_line(rehearsal: "DrillRunner") -> str:
    calm = rehearsal.calm
    what = "reports" if calm.kind == "report" else "steps"
    line = f"{calm.steps[-1]} {what} of {calm.step_s:.3g} s, after {calm.start_s:.1f} s to start"
    return line + (f"; loss {calm.losses[0]:.3g} -> {calm.losses[-1]:.3g}" if calm.losses else "")


def _row(outcome: "FaultResult") -> str:
    where = "" if outcome.at_step is None else f"after step {outcome.at_step}"
    where = where if outcome.rank is None else f"rank {outcome.rank} {where}"
    recovery = "" if outcome.recovery_s is None else f"{outcome.recovery_s:.2f} s"
    redone = "" if outcome.steps_redone is None else outcome.steps_redone
    verdict = outcome.verdict if outcome.holds else outcome.verdict.upper()
    if outcome.reason is not None:
        verdict += f": {outcome.reason}"
    elif outcome.verdict == "diverged":
        verdict += f" at step {outcome.first_step}: {_listed(outcome.fields)}"
    elif outcome.distance:
        verdict += f" (off by up to {outcome.distance:.1e})"
    return f"{outcome.fault:8}{where:24}{recovery:>9}{redone:>8}  {verdict}"


def _conclusion(rehearsal: "DrillRunner", outcomes: list["FaultResult"], kept: str | None) -> str:
    lines, noise = [], rehearsal.noise.finding if rehearsal.noise else None
    if noise is not None and noise.step is not None:
        lines.append(
            f"The script is not deterministic: two undisturbed runs differ from step {noise.step}"
            f" on, in {_listed(noise.fields)}, by up to {noise.distance:.1e}. A wrong resume shows"
            " only if it is larger; seed the script for a sharper drill."
        )
    broken = [outcome for outcome in outcomes if not outcome.holds]
    if any(outcome.verdict == "diverged" for outcome in broken):
        place = "the State" if rehearsal.calm.kind == "state" else "what it saves and loads"
        lines.append(
            f"The script resumes wrongly. Something that a step depends on is not in {place}: look"
            " at the optimizer, the schedule, the position in the data, and random generators."
        )
    tried = sum(outcome.verdict != "skipped" for outcome in outcomes)
    lines.append(f"{tried - len(broken)} of {tried} faults hold.")
    return "\n".join(lines + [f"The runs are in {kept}"] * bool(kept))


def _as_json(rehearsal: "DrillRunner", outcomes: list["FaultResult"], seed: int) -> dict[str, Any]:
    calm, noise = rehearsal.calm, rehearsal.noise.finding if rehearsal.noise else None
    identical = any(outcome.verdict == "bit-identical" for outcome in outcomes) or None
    return {
        "version": 1,
        "holds": all(outcome.holds for outcome in outcomes),
        "kind": calm.kind,
        "seed": seed,
        "steps": calm.steps[-1],
        "step_s": calm.step_s,
        "deterministic": identical if noise is None else noise.step is None,
        "faults": [dataclasses.asdict(outcome) for outcome in outcomes],
    }


def _listed(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
