"""The responses in a golden trace: a line for each of the core's actions.

``Interrupt a0 b0`` is a command to two workers, and ``Spawn a0=0 b0=1`` also gives their ranks.
``say:`` is a line on the console. The kinds in ``ROUTINE``, and records that the console does not
show, appear only after ``show KIND``. ``show KIND.FIELD`` adds a field to the lines of that kind.
"""

import msgspec

from outlast.core import actions as a
from outlast.core.telemetry.narration import narrate
from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol import report_messages as r
from outlast.protocol.entries import Rewind
from outlast.protocol.values import ExitCode, StateVersion

ROUTINE = {
    *("FailoverState", "KeepSnapshot", "PinSnapshot", "UnpinSnapshot", "SaveFinished"),
    *("ReleaseSnapshot", "OpenCopyPort", "Stage", "WriteSnapshot", "Reserve", "Scan", "Commit"),
    "RecordHealth",
    *("Examine", "RememberHangs"),
}


def lines_of(actions, names, shown, *, several_nodes):
    """``names`` maps the ids of workers to their names in the trace."""
    recipients = {}  # Like commands to several recipients share a line.
    for action in actions:
        match action:
            case a.Send(_, am.ToWorker(worker, what)):
                to = names[worker]
            case a.Send(node, what):
                to = names[what.worker] if hasattr(what, "worker") else node
            case a.Log(what):
                to = ""
            case what:
                to = ""
        kind = type(what).__name__
        if isinstance(action, a.Log) and kind not in shown:
            text = narrate(what, several_nodes=several_nodes)
            if text and kind != "WorkersLaunched":  # The line of Spawn says as much.
                recipients["say", text, len(recipients)] = []
        elif kind in shown or kind not in ROUTINE:
            asked = [name.partition(".")[2] for name in shown if name.startswith(f"{kind}.")]
            text = _listed(_describe(what), *(f"{name}={getattr(what, name)}" for name in asked))
            to += f"={what.rank}" if isinstance(what, am.Spawn | m.InitGroup | m.Restore) else ""
            recipients.setdefault((kind, text, None if to else len(recipients)), []).append(to)
    lines = []
    for (kind, text, _), to in recipients.items():
        head = " ".join([kind, *sorted(to)]).strip()
        lines += (f"{head}: {text}" if text else head).splitlines()
    return lines


def _describe(what):
    match what:
        case am.Spawn():
            return _listed(
                f"world size {what.world_size}",
                what.restarts and f"restart {what.restarts}",
                what.elastic and "into the running job",
                what.checkpoint and f"from {what.checkpoint}",
            )
        case am.StopWorker(_, signal, grace_s):
            return _listed(signal, f"kill after {grace_s:g} s" if grace_s else "kill now")
        case am.DumpStack(_, kill):
            return "then kill" if kill else ""
        case m.InitGroup():
            start = f"generation {what.generation}, step {what.step} from {_source(what.source)}"
            return _listed(
                start, what.snapshot_first and "snapshot first", _decided(what.decisions)
            )
        case m.Restore():
            start = f"generation {what.generation}, from {_source(what.source)}"
            return _listed(start, _decided(what.decisions))
        case a.Remember(Rewind(step, kept)):
            return _listed(f"rewind to step {step}", *(f"keep {name}" for name in kept))
        case a.Remember(decision):
            return _decided([decision])
        case am.CheckHealth(checks):
            return _listed(*checks)
        case a.RememberHangs(lessons):
            return _describe(lessons)
        case m.ProposeStep() | am.Examine():
            return ""
        case m.DecideStep(_, step, purposes, cadence):
            purposes = [*purposes, f"snapshots every {cadence.steps}"] if cadence else purposes
            return f"{' and '.join(purposes)} at step {step}" if step else "expired"
        case m.StageSnapshot(version, _, parts):
            flags = [flag for flag in ("durable", "undivided", "revision") if getattr(what, flag)]
            flags += [f"also for ranks {what.absent}"] * bool(what.absent)
            return _listed(f"step {version.step} in {parts} part{'s' * (parts > 1)}", *flags)
        case am.FetchCopies(wanted, source):
            return f"parts {wanted.parts} of step {wanted.version.step} from {source}"
        case am.WriteSnapshot(version, folder, parts):
            return f"parts {parts} of step {version.step} to {folder}"
        case m.Release(code, join_timeout):
            return _listed(ExitCode(code).name, join_timeout and "raise JoinTimeout")
        case am.Dismiss(code, text):
            return f"{ExitCode(code).name}: {text}"
        case r.BarrierPassed(step, folder, last):
            return _listed(f"step {step}" if step else "leave now", folder, last and "then leave")
        case r.CatalogReply(_, entries):
            return _listed(*map(_entry, entries)) or "no checkpoint"
        case r.Scan(_, folder, _, _, check):
            return f"{'check' if check else 'list'} {folder}"
        case r.Validate(_, folder, task):
            return _listed(folder, task.timeout_s and f"within {task.timeout_s:g} s")
        case a.Stage(_, name) | a.Reserve(_, name) | a.Discard(name):
            return name
        case a.Commit(_, _, entry, files, rejected):
            return _listed(_entry(entry), " ".join(files), *(f"forget {n}" for n in rejected))
        case a.Amend(entry) | a.Delete(entry):
            return _entry(entry)
        case a.Reply(_, stacks):
            return "; ".join(f"rank {stack.rank}: {stack.text}" for stack in stacks)
        case a.MarkFinished():
            return ""
        case a.Close(None):
            return "another node takes over"
        case a.Close(_, farewell):
            return _describe(farewell)
        case a.VerifyScriptCheckpoints(occasion, _, workers):
            return _listed(f"for a {occasion}", workers and f"workers={workers}")
    return _listed(
        *(
            f"step {value.step}" if isinstance(value, StateVersion) else f"{field.name}={value}"
            for field in msgspec.structs.fields(what)
            if (value := getattr(what, field.name)) != field.default
        )
    )


def _source(source):
    match source:
        case m.FromPeers(holders, True):
            return f"the script of rank {holders[0]}"
        case m.FromPeers(holders):
            return f"peers {holders}"
        case m.FromMemory(version, servers):
            return f"memory (step {version.step}, served by {servers})"
        case m.FromStorage(checkpoint):
            return f"storage ({checkpoint})"
    return "the script's own checkpoint"


def _decided(decisions):
    return _listed(*(f"{each.action} step {each.step}" for each in decisions))


def _entry(entry):
    notes = _listed(entry.status != "committed" and entry.status, not entry.finite and "not finite")
    return f"{entry.name} ({notes})" if notes else entry.name


def _listed(*items):
    return ", ".join(filter(None, items))
