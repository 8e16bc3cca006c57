"""``outlast doctor``."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
from rich.text import Text

from outlast import __version__
from outlast.agent.logs import console, logger
from outlast.cli.text import show, text
from outlast.doctor import examination
from outlast.doctor.findings import judgement
from outlast.doctor.record import Finding, Record
from outlast.platforms import command_line, flags, run_flags
from outlast.platforms.flags import Flag
from outlast.platforms.launch_builder import build_launch
from outlast.platforms.launchers import torchrun_flags

FLAGS = [
    Flag("--help", None, "show this", aliases=("-h",)),
    Flag(
        "--state-size",
        flags.size_bytes,
        "of one checkpoint, such as 80GiB: memory and storage are held against it",
        metavar="SIZE",
    ),
    Flag("--timeout", flags.positive_seconds, "for the nodes to come, and each trial", "3m", "T"),
    Flag("--json", None, "print the findings and all that was measured, without secrets"),
]
_USAGE = """usage: outlast doctor [flags] [run flags] [SCRIPT [args]]

Tries this machine, its peers and the run folder as a job would use them. Run it on every node, with
the flags of outlast run. The script is not run. Exits 0 if a job can run, and 1 if not.
"""
_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}
_NAMED_NODES = 8


def main(argv: list[str]) -> int:
    values, rest = _split(argv)
    if values["help"]:
        print(_USAGE, *command_line.describe(FLAGS), sep="\n")
        return 0
    # A launch needs a script. If the user has named one, this file only becomes its last argument.
    launch = build_launch(
        [*rest, __file__],
        scheduled=True,
        dry_run=True,
        warn=lambda line: logger.say(f"WARNING: {line}"),
    )

    def report(record: Record, found: list[Finding]) -> None:
        findings = [
            msgspec.structs.replace(f, text=launch.reword(f.text), advice=launch.reword(f.advice))
            for f in found
        ]
        logger.drain()
        if not values["json"]:
            show(_lines(findings))
            return
        document = {
            "outlast": __version__,
            "can_run": judgement.can_run(findings),
            "findings": [msgspec.structs.asdict(finding) for finding in findings],
            "state_bytes": values["state_size"],
            **msgspec.to_builtins(record),
        }
        console.write(1, json.dumps(document).encode() + b"\n")

    code = examination.Examination(
        launch,
        state_bytes=values["state_size"],
        timeout_s=values["timeout"],
        say=logger.say,
        show=report,
    ).run()
    logger.drain()
    return code


def _split(argv: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the values of the doctor's own flags, and the words for ``outlast run``."""
    found, others = command_line.pick(argv, FLAGS)
    rest = [argv[place] for place in others]
    if (launcher := run_flags.launcher_name(rest)) != "accelerate":  # Its flags are not known yet.
        tables = [command_line.LAUNCHER_FLAGS[launcher], run_flags.FLAGS]
        tables += [torchrun_flags.SHARED] * (launcher == "deepspeed")
        if command := command_line.scan(rest, tables)[1]:  # It may have flags of the same names.
            found, _ = command_line.pick(argv[: others[-len(command)]], FLAGS)
    return command_line.values(FLAGS, found, variables_win=False), rest


def _lines(findings: list[Finding]) -> Iterator[Text]:
    for finding in findings:
        more = len(finding.nodes) - _NAMED_NODES
        names = ", ".join(finding.nodes[:_NAMED_NODES]) + f" and {more} more" * (more > 0)
        yield Text.assemble(
            text(f"{finding.level:9}", _STYLES[finding.level]),
            text(f"{finding.topic:9}"),
            text(f"{names}: " if names else "", "bold"),
            text(finding.text),
        )
        if finding.advice:
            yield text(f"{'':18}{finding.advice}")
    yield text(judgement.summary(findings), "bold")
