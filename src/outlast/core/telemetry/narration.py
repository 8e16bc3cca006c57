"""The console's line for a record."""

from outlast.core.failures import root_cause
from outlast.core.telemetry import decision_text, shortage_text
from outlast.protocol import records as r
from outlast.protocol.entries import CatalogEntry
from outlast.wording import count, size

_SOURCES = {
    "script": "the script's own start",
    "peers": "a peer",
    "memory": "the snapshot in memory",
    "storage": "a checkpoint",
}


def narrate(record: r.Record, *, several_nodes: bool) -> str | None:
    """Returns None for what belongs in the event log alone."""
    match record:
        case r.RunStarted(takeover=True):
            return f"{record.host} has taken over as the coordinator"
        case r.RunStarted():
            return f"run folder: {record.folder}"
        case r.NodeLeft():
            return f"node {record.host} {'was lost' if record.lost else 'left'}: {record.reason}"
        case r.NodeQuarantined(entry=entry):
            return f"node {entry.name} is {'still ' * record.earlier}quarantined: {entry.reason}"
        case r.NodeReadmitted():
            return f"node {record.name} is out of quarantine: {record.reason}"
        case r.NodeBenched():
            return (
                f"node {record.host} has failed {record.failures} times;"
                f" leaving it out for {record.for_s:g} s"
            )
        case r.Waiting():
            return record.reason
        case r.Warned():
            return f"WARNING: {record.text}"
        case r.WorkersLaunched() if several_nodes:
            return f"starting {_size(record.world_size, record.nodes)}"
        case r.WorkerFailed():
            return f"{root_cause.headline(record.failure)}; {record.outcome}"
        case r.StepRaised():
            at = "" if record.step is None else f" at step {record.step}"
            what = root_cause.first_line(record.error.summary)
            return f"rank {record.rank} on {record.host} raised {what}{at}; regrouping"
        case r.StepDecided() if record.decision.action != "stop":  # The job's end says that.
            return decision_text.describe(record.decision)
        case r.ShortageBegan():
            return shortage_text.warning(record)
        case r.ShortageEnded():
            return shortage_text.OVER[record.resource]
        case r.Hung():
            then = "killing it" if record.killed else "--hang-timeout would kill it"
            where = f"rank {record.rank} on {record.host}"
            return f"{where} hangs: {record.reason}; {then}\n{root_cause.indent(record.stack)}"
        case r.GroupFormed(source="storage"):
            workers = _size(record.world_size, record.nodes)
            return f"resuming from the checkpoint of step {record.step} with {workers}"
        case r.GroupFormed() if record.resized:
            return f"going on from step {record.step} with {_size(record.world_size, record.nodes)}"
        case r.Recovered():
            return (
                f"recovered in {record.seconds:.2f} s: step {record.step} is done on"
                f" {count(record.world_size, 'worker')}, with state from"
                f" {_SOURCES[record.source]}"
            )
        case r.StragglerFound():
            return (
                f"rank {record.rank} on {record.host} is a straggler: it works at"
                f" {record.relative_rate:.0%} of the fastest rank's rate"
            )
        case r.CheckpointCommitted():
            flag = "" if record.finite else "; WARNING: its weights are not finite"
            facts = f"{size(record.size_bytes)} in {record.seconds:.2f} s"
            return f"saved checkpoint {record.name} ({facts}){flag}"
        case r.CheckpointValidated(status="validated"):
            shown = ", ".join(f"{name}={value}" for name, value in list(record.metrics.items())[:6])
            return f"validated {record.name} in {record.seconds:.2f} s{shown and ': '}{shown}"
        case r.CheckpointValidated():
            return f"WARNING: {record.name} is not validated: {record.problem}"
        case r.Resumed():
            return f"resuming from {record.name}"
        case r.RunRewound():
            undone = f", which undoes {count(len(record.undone), 'checkpoint')}"
            return (
                f"going back to step {record.step}{undone * bool(record.undone)}, {record.reason}"
            )
        case r.CheckpointFailed():
            return f"WARNING: no checkpoint of step {record.step}: {record.problem}"
        case r.CheckpointRejected():
            return f"WARNING: not using checkpoint {record.name}: {record.problem}"
        case r.JournalDamaged():
            return f"WARNING: skipping a catalog record: {record.problem}"
        case r.ResumeChosen(checkpoint=None):
            return f"{record.folder} has no checkpoint yet: starting from the beginning"
        case r.ResumeChosen():
            return f"resuming from {record.checkpoint}, which verifies"
        case r.StopRequested(by_command=True):
            return f"outlast stop was run on {record.host}: stopping the job"
        case r.StopRequested() if record.reason:
            return f"{record.reason}: stopping the job"
        case r.StopRequested():
            who = "the job" if record.whole_job or not several_nodes else f"node {record.host}"
            return f"{record.signal} received: stopping {who}"
    return None


def failing(count: int, step: int, problem: str) -> str:
    """For the saves that have failed since a run's latest checkpoint."""
    which = "the last save" if count == 1 else f"the last {count:,} saves"
    return f"{which} failed{'' if count == 1 else ', most recently'} at step {step:,}: {problem}"


def _size(workers: int, nodes: int) -> str:
    return count(workers, "worker") + (f" on {nodes} nodes" if nodes > 1 else "")


def resume_hint(latest: CatalogEntry | None, reached_step: int) -> str:
    """For the end of a run that has work left."""
    lost = reached_step - (latest.step if latest else 0)
    if lost <= 0 and latest is None:
        return "There was nothing to save."
    what = f"resumes from {latest.name}" if latest else "starts from the beginning"
    loss = f", which loses {count(lost, 'step')}" if lost > 0 else ""
    return f"The same --run-dir {what}{loss}."
