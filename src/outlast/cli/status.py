"""``outlast status``."""

import contextlib
import gc
import glob
import os
import select
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from outlast.agent.logs import console
from outlast.cli.parsing import Parser
from outlast.errors import CheckpointError, OutlastError, UsageError, describe

_POLL_S = 1.0


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="outlast status",
        description="Shows a live, ended or crashed run, from any machine that sees its folder.",
    )
    add = parser.add_argument
    add("run_dir", metavar="RUN_DIR", nargs="?", help="default: your only live run, or the newest")
    add("--watch", action="store_true", help="keep showing it, until the run ends")
    add("--json", action="store_true", help="as JSON; with --watch, one object to a line")
    add("--stacks", action="store_true", help="with each rank's Python stack, as it is now")
    args = parser.parse_args(argv)
    gc.set_threshold(1_000_000)  # The history has no cycles, so collecting is wasted time.
    read_status = status_reader(args.run_dir or _default_run(), with_stacks=args.stacks)
    if args.json:
        for status in _changes(read_status) if args.watch else [read_status()]:
            data = msgspec.json.encode(status)
            console.write(1, (data if args.watch else msgspec.json.format(data)) + b"\n")
        return 0

    from outlast.cli import status_view, text

    if args.watch and os.isatty(1):
        _watch_on_terminal(read_status)
    for status in _changes(read_status) if args.watch and not os.isatty(1) else [read_status()]:
        text.show([*status_view.lines(status), *[text.text("")] * args.watch])
    return 0


def _default_run() -> str:
    from outlast.stopping import agents

    live = {
        agent.run: agent.record.run_dir for agent in agents.of_this_user() if agent.record.run_dir
    }
    if len(live) > 1:
        raise UsageError("name one of your live runs:\n  " + "\n  ".join(sorted(live.values())))
    logs = glob.glob("outlast-runs/*/events.jsonl")
    if not live and not logs:
        raise UsageError("no run is live here, and none is in ./outlast-runs: name its folder")
    return live.popitem()[1] if live else os.path.dirname(max(logs, key=os.path.getmtime))


def status_reader(run_dir: str, *, with_stacks: bool) -> Callable[[], dict[str, Any]]:
    """Returns a function that reads the run's new events, and gives its status."""
    from outlast.coordinator.election.liveness import RunObserver
    from outlast.history import status
    from outlast.history.run_history import RunHistory
    from outlast.storage.factory import open_storage

    storage = open_storage(run_dir)
    history, observer = RunHistory(storage), RunObserver(storage)

    def read_status() -> dict[str, Any]:
        first = history.began is None
        try:
            found = status.describe(history, status.state_of(history, observer))
        except OSError as error:
            raise CheckpointError(f"cannot read {describe(error)}") from None
        if history.began is None:
            raise UsageError(f"{storage.location} has an event log with no event in it yet")
        live = found["state"] == "running" and observer.journal.leader is not None
        if with_stacks and live:
            from outlast.history import stacks

            asked = stacks.ask(observer.journal)
            found["stacks"] = [{"rank": s.rank, "host": s.host, "stack": s.text} for s in asked]
        elif with_stacks and first:
            raise OutlastError(f"--stacks needs a live run, and this one has {found['state']}")
        return found

    return read_status


def _changes(read_status: Callable[[], dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields each new status, until the run ends or the reader closes our standard output."""
    reader, last = select.poll(), None
    reader.register(1, select.POLLERR)
    while True:
        status = read_status()
        if status != last:
            yield status
        if status["state"] != "running" or reader.poll(_POLL_S * 1000):
            return
        last = status


def _watch_on_terminal(read_status: Callable[[], dict[str, Any]]) -> None:
    from rich.live import Live
    from rich.text import Text

    from outlast.cli import status_view, text

    status = read_status()
    screen = Live(console=text.terminal(), screen=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), screen:
        while status["state"] == "running":
            page = Text("\n", no_wrap=True, overflow="ellipsis").join(status_view.lines(status))
            screen.update(page, refresh=True)
            time.sleep(_POLL_S)
            status = read_status()
