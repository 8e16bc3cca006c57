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

from outlast.errors import UsageError
from outlast.platforms import command_line, flags, run_flags
from outlast.platforms.flags import Flag
from outlast.platforms.launchers import torchrun_flags
from outlast.wording import count

if TYPE_CHECKING:
    from outlast.drill.runner import DrillRunner, FaultResult

_FAULTS = ("kill", "freeze", "node", "stop", "crash", "damage", "nan", "memory", "shrink")
FLAGS = [
    Flag("--faults", flags.list_of(flags.one_of(*_FAULTS)), ", ".join(_FAULTS), metavar="NAME,..."),
    Flag("--steps", flags.integer(1), "end each run after this step or report", metavar="N"),
    Flag("--seed", flags.integer(0), "chooses the step and the rank of each fault", "0", "N"),
    Flag("--scratch", flags.name, "work in here, and keep the runs to look at", metavar="DIR"),
    Flag("--json", None, "print the results as one JSON object"),
]


def main(argv: list[str]) -> int:
    from outlast.drill.command import CommandLine, DrillCommand

    line = CommandLine.parse(argv, FLAGS)
    found, command = line.found, line.command
    if any(flag.name == "--help" for flag, _ in found):
        print("usage: outlast drill [flags] [run flags] SCRIPT [args]\n")
        print("Runs a job undisturbed and under faults, in scratch folders, and compares.")
        print("Exit codes: 0 all hold, 1 one does not, 2 bad usage.\n")
        print(*command_line.describe(FLAGS), sep="\n")
        return 0
    known = [*torchrun_flags.FLAGS, *run_flags.FLAGS, *FLAGS]
    values = command_line.values(known, found, variables_win=False)
    if not command:
        raise UsageError("no script is named: outlast drill [flags] [run flags] SCRIPT [args]")
    job = DrillCommand.of(line, values)

    from outlast.drill.runner import DrillRunner
    from outlast.system import processes

    processes.adopt_orphans()
    # Exit through ``finally``.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    say = _printer(2 if values["json"] else 1)
    with contextlib.ExitStack() as stack:
        scratch = _scratch(stack, values["scratch"])
        say(f"Running {command[0]} undisturbed, on {count(job.workers, 'worker')}", "dim")
        options = {
            "steps": values["steps"],
            "seed": values["seed"],
            "keep": bool(values["scratch"]),
        }
        runner = DrillRunner(job, scratch, say=lambda words: _printer(2)(words, "dim"), **options)
        for name in values["faults"] or ():
            if reason := runner.skip_reason(name):
                raise UsageError(f"--faults {name}: {reason}")
        say(_baseline_line(runner), "")
        say(f"\n{'fault':8}{'injected':24}{'recovery':>9}{'redone':>8}  {'from':9}verdict", "bold")
        results = []
        for name in dict.fromkeys(values["faults"] or _FAULTS):
            results.append(result := runner.try_fault(name))
            say(
                _row(result),
                "dim" if result.verdict == "skipped" else "" if result.holds else "red",
            )
    say("\n" + _conclusion(runner, results, scratch if values["scratch"] else None), "")
    if values["json"]:
        document = _as_json(runner, results, values["seed"])
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    return 0 if all(result.holds for result in results) else 1


def _scratch(stack: contextlib.ExitStack, parent: str | None) -> str:
    if parent is None:
        return stack.enter_context(tempfile.TemporaryDirectory(prefix="outlast-drill-"))
    from outlast.platforms.programs import make_folder

    make_folder(parent, "--scratch")
    return tempfile.mkdtemp(prefix="drill-", dir=os.path.abspath(parent))


def _printer(fd: int) -> Callable[[str, str], None]:
    from outlast.cli import text

    return lambda words, style: text.show((text.text(w, style) for w in words.split("\n")), fd)


def _baseline_line(runner: "DrillRunner") -> str:
    baseline = runner.baseline
    what = "reports" if baseline.kind == "report" else "steps"
    line = f"{baseline.steps[-1]} {what} of {baseline.step_s:.3g} s"
    line += f", after {baseline.start_s:.1f} s to start"
    return line + (
        f"; loss {baseline.losses[0]:.3g} -> {baseline.losses[-1]:.3g}" if baseline.losses else ""
    )


def _row(result: "FaultResult") -> str:
    where = "" if result.at_step is None else f"after step {result.at_step}"
    where = where if result.rank is None else f"rank {result.rank} {where}"
    recovery = "" if result.recovery_s is None else f"{result.recovery_s:.2f} s"
    redone = "" if result.steps_redone is None else result.steps_redone
    verdict = result.verdict if result.holds else result.verdict.upper()
    if result.reason is not None:
        verdict += f": {result.reason}"
    elif result.verdict == "diverged":
        verdict += f" at step {result.first_step}: {_first_few(result.fields)}"
    elif result.distance:
        verdict += f" (off by up to {result.distance:.1e})"
    return f"{result.fault:8}{where:24}{recovery:>9}{redone:>8}  {result.source or '':9}{verdict}"


def _conclusion(runner: "DrillRunner", results: list["FaultResult"], kept: str | None) -> str:
    lines, noise = [], runner.noise.comparison if runner.noise else None
    if noise is not None and noise.step is not None:
        lines.append(
            f"The script is not deterministic: two undisturbed runs differ from step {noise.step}"
            f" on, in {_first_few(noise.fields)}, by up to {noise.distance:.1e}. A wrong resume"
            " shows only if it is larger; seed the script for a sharper drill."
        )
    elif any(
        r.verdict == "within tolerance" and r.fault not in ("shrink", "memory") for r in results
    ):
        lines.append(
            "Undisturbed runs are identical, and these are only close. On three or more workers,"
            " DDP's first step after a restart sums in another order, but a small value that is not"
            " saved would look the same. Drill on two workers to tell."
        )
    broken = [result for result in results if not result.holds]
    if any(result.verdict == "diverged" for result in broken):
        place = "the State" if runner.baseline.kind == "state" else "what it saves and loads"
        lines.append(
            f"The script resumes wrongly. Something that a step depends on is not in {place}: look"
            " at the optimizer, the schedule, the position in the data, and random generators."
        )
    tried = sum(result.verdict != "skipped" for result in results)
    lines.append(f"{tried - len(broken)} of {tried} faults hold.")
    return "\n".join(lines + [f"The runs are in {kept}"] * bool(kept))


def _as_json(runner: "DrillRunner", results: list["FaultResult"], seed: int) -> dict[str, Any]:
    baseline, noise = runner.baseline, runner.noise.comparison if runner.noise else None
    identical = any(result.verdict == "bit-identical" for result in results) or None
    return {
        "version": 1,
        "holds": all(result.holds for result in results),
        "kind": baseline.kind,
        "seed": seed,
        "steps": baseline.steps[-1],
        "step_s": baseline.step_s,
        "deterministic": identical if noise is None else noise.step is None,
        "faults": [dataclasses.asdict(result) for result in results],
    }


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
