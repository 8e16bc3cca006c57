"""``outlast readmit``."""

from outlast.agent.logs import console
from outlast.checkpoints.journal.log import Journal
from outlast.cli.parsing import Parser
from outlast.coordinator import health_records
from outlast.errors import CheckpointError, UsageError, describe
from outlast.protocol.health import QuarantineEntry
from outlast.storage.factory import open_storage


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="outlast readmit",
        description="Lets quarantined nodes back into a run: at once if it is live, and otherwise"
        " when it next starts. It works from any machine that sees the run's folder.",
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the folder or URL of an Outlast run")
    parser.add_argument("nodes", metavar="NODE", nargs="*", help="as outlast status names it")
    parser.add_argument("--all", action="store_true", help="every quarantined node")
    args = parser.parse_args(argv)
    if bool(args.nodes) == args.all:
        raise UsageError("name the nodes to readmit, or give --all")
    storage = open_storage(args.run_dir)
    try:
        journal = Journal(storage)
        journal.refresh()
        if not journal.length:
            raise UsageError(f"{storage.location} is not a run folder: it has no journal")
        entries = _choose(list(journal.quarantine.values()), args.nodes)
        for entry in entries:
            health_records.ask_readmission(storage, entry.id)
    except OSError as error:
        raise CheckpointError(f"cannot use {describe(error)}") from None
    lines = [f"readmitted {entry.name}, which was quarantined: {entry.reason}" for entry in entries]
    for line in lines or ["no node is quarantined"]:
        console.write(1, console.line(line))
    return 0


def _choose(entries: list[QuarantineEntry], names: list[str]) -> list[QuarantineEntry]:
    """A machine's name means all agents on it. With no name, all are meant."""
    known = {name for entry in entries for name in (entry.name, entry.machine)}
    if unknown := [name for name in names if name not in known]:
        listed = ", ".join(sorted({entry.name for entry in entries}))
        others = f"these are: {listed}" if listed else "no node of this run is"
        raise UsageError(f"{unknown[0]} is not quarantined; {others}")
    return [entry for entry in entries if not names or {entry.name, entry.machine} & set(names)]
