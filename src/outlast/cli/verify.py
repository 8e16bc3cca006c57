"""``outlast verify``."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from outlast.agent.logs import console
from outlast.cli.parsing import Parser
from outlast.errors import UsageError
from outlast.verification.verdict import Verification
from outlast.wording import count, size

if TYPE_CHECKING:
    from outlast.verification.checks.inspection import Progress


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="outlast verify",
        description="Checks a checkpoint, Outlast's or another trainer's. No stored code runs.",
        epilog="Exit codes: 0 good, 1 damaged or incomplete, 2 not a checkpoint.",
    )
    add = parser.add_argument
    add("path", metavar="PATH", help="a checkpoint; or a folder of them: then the one to resume")
    add("--step", type=int, metavar="N", help="it must be of this step")
    add("--require", action="append", default=[], metavar="PREFIX", help="some key must start so")
    add("--expect", action="append", default=[], metavar="KEY=VALUE", help="a value it must hold")
    add("--quick", action="store_true", help="compare sizes only, and read no tensor")
    add("--all", action="store_true", help="judge each checkpoint in the folder")
    add("--json", action="store_true", help="print the verdict as one JSON object")
    args = parser.parse_args(argv)
    expect: dict[str, str] = {}
    for text in args.expect:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not key:
            raise UsageError(f"--expect takes KEY=VALUE, such as progress.step=8, not {text!r}")
        if expect.setdefault(key, value) != value:
            raise UsageError(f"--expect gives {key} two values")

    from outlast.verification.api import examine
    from outlast.verification.expectations import Expectations

    wanted = Expectations.of(args.step, args.require, expect)
    with progress_bar() as progress:
        result = examine(args.path, wanted, quick=args.quick, every=args.all, progress=progress)
    if args.json:
        console.write(1, json.dumps(as_json(result), indent=2).encode() + b"\n")
    else:
        show(result)
    return result.exit_code


def show(result: Verification) -> None:
    for text in describe(result):
        console.write(1, console.line(text.replace("\n", "\\n")))


def as_json(result: Verification) -> dict[str, Any]:
    fields = dataclasses.asdict(dataclasses.replace(result, checkpoints=()))
    fields["checkpoints"] = [as_json(each) for each in result.checkpoints]
    return {"good": result.good, "exit_code": result.exit_code} | fields


def describe(result: Verification) -> Iterator[str]:
    if result.format is None:
        yield from (f"NOT A CHECKPOINT: {problem}" for problem in result.problems)
        return
    verdicts = result.checkpoints or (result,)
    shown_problems = {problem for each in verdicts for problem in each.problems}
    for each in verdicts:
        yield f"{'GOOD' if each.good else 'BAD'}: {each.path} ({_summary(each)})"
        yield from (f"  problem: {problem}" for problem in each.problems)
    yield from (f"BAD: {problem}" for problem in result.problems if problem not in shown_problems)
    yield from (f"  warning: {text}" for text in result.warnings)
    if result.good:
        yield from (f"  checked: {text}" for text in result.checks)
    yield from (f"  not checked: {text}" for text in result.not_checked)
    problems_are_elsewhere = not any(
        problem.file.startswith(result.path) for problem in result.problems
    )
    if not result.good and result.newest_good is None:
        yield "no good checkpoint was found to go back to"
    elif not result.good and (problems_are_elsewhere or result.newest_good != result.path):
        yield f"the newest good checkpoint is {result.newest_good}"


def _summary(result: Verification) -> str:
    step = "" if result.step is None else f", step {result.step}"
    return f"{result.format}{step}, {count(len(result.shards), 'file')}, {size(result.size_bytes)}"


@contextlib.contextmanager
def progress_bar() -> Iterator["Progress | None"]:
    if not os.isatty(2):
        yield None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, shown = bar.add_task("reading metadata", total=None), ""

    def advance(path: str, done: int, total: int) -> None:
        nonlocal shown
        if path != shown:
            shown = path
            name = "".join(c if c.isprintable() else "?" for c in os.path.basename(path))
            bar.reset(task, total=total, description=f"verifying {name}")
        bar.update(task, completed=done)

    with bar:
        yield advance
