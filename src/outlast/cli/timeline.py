"""``outlast timeline``."""

import os
from pathlib import Path

from outlast.cli.parsing import Parser
from outlast.errors import CheckpointError, UsageError


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="outlast timeline",
        description="Draws a live, ended or crashed run as one HTML file, which needs no network.",
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's folder, or its URL")
    parser.add_argument("-o", "--output", metavar="FILE.html", required=True, help="the page")
    args = parser.parse_args(argv)

    from outlast.agent.logs import console
    from outlast.checkpoints.export import replacing
    from outlast.coordinator.election.liveness import RunObserver
    from outlast.errors import describe
    from outlast.history.run_history import RunHistory
    from outlast.history.status import state_of
    from outlast.storage.factory import open_storage
    from outlast.timeline.document import render
    from outlast.wording import size

    _check_output(args.output)
    history = RunHistory(open_storage(args.run_dir))
    try:
        state = state_of(history, RunObserver(history.storage))
    except OSError as error:
        raise CheckpointError(f"cannot read {describe(error)}") from None
    page = render(history, state)
    with replacing(args.output) as file:
        file.write(page)
    console.write(1, console.line(f"wrote {args.output} ({size(len(page))})"))
    return 0


def _check_output(path: str) -> None:
    """The page may be in a run's folder, but not inside a checkpoint or a run's own subfolder."""
    from outlast.checkpoints.layout import OWN_NAMES
    from outlast.checkpoints.manifest import MANIFEST
    from outlast.protocol.records import EVENTS
    from outlast.storage.base import is_url

    if is_url(path):
        raise UsageError(f"-o {path} must be a local file")
    if not path.lower().endswith((".html", ".htm")):
        raise UsageError(f"-o {path} must end in .html")
    parent = Path(os.path.realpath(os.path.dirname(path)))
    for folder in (parent, *parent.parents):
        if os.path.exists(folder / MANIFEST):
            raise UsageError(f"-o {path} is inside a checkpoint, which must stay as it is")
        if folder.name in OWN_NAMES and os.path.exists(folder.parent / EVENTS):
            raise UsageError(f"-o {path} is inside {folder}, which belongs to a run")
