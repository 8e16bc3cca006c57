"""A run's status as plain data. ``docs/monitoring.md`` lists the keys. None is ever removed."""

import time
from collections import Counter
from typing import Any

import msgspec

from outlast.coordinator.election.liveness import Liveness, RunObserver
from outlast.core.checkpointing.catalog import contenders, score_of
from outlast.core.telemetry.metrics import interval_s
from outlast.history.run_history import CheckpointHistory, Incident, NodeSpan, RunHistory
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.records import HangLimitsSet, Record, ShortageBegan, StepDecided
from outlast.protocol.values import ExitCode

VERSION = 1
MAX_FAILURES = 1000
MAX_WARNINGS = 100  # For each kind, so that a frequent one does not hide the others.
_LATE_S = 20.0  # Events reach object storage late, and clocks differ.
_STATES: dict[int, str] = {ExitCode.FINISHED: "finished", ExitCode.STOPPED: "stopped"}


def state_of(history: RunHistory, observer: RunObserver) -> str:
    """Refreshes the history, and returns running, finished, stopped, failed or crashed.

    It does not wait a lease period to see whether the lease is renewed. If it cannot tell at once,
    it goes by the age of the last event.
    """
    if not observer.journal.length and (start := history.refresh().start) is not None:
        observer.journal.skim(start.term)
    liveness = observer.look()
    history.check_storage()
    resigned = observer.journal.resigned
    if history.end is not None and liveness is not Liveness.LIVE:
        return _STATES.get(history.end.exit_code, "failed")
    if liveness is Liveness.LIVE:
        return "running"
    if resigned is not None:
        code = ExitCode.STOPPED if resigned.exit_code is None else resigned.exit_code
        return _STATES.get(code, "failed")
    # With several nodes, a vacant lease is no crash: a standby may be about to take over.
    dead = liveness is Liveness.CRASHED or (observer.leader_is_gone and len(history.present) < 2)
    return "crashed" if dead or _log_is_overdue(history) else "running"


def _log_is_overdue(history: RunHistory) -> bool:
    return time.time() - history.time > 2 * interval_s(history.time - history.started) + _LATE_S


def describe(history: RunHistory, state: str) -> dict[str, Any]:
    sample = history.sample if state in ("running", "crashed") else None
    spans = [span for span in history.spans if span.joined >= history.launched]
    by_rank = {rank: span for span in history.present.values() for rank in span.ranks}
    failures = [incident for incident in history.incidents if incident.kind == "failure"]
    warnings = [incident for incident in history.incidents if incident.kind == "warning"]
    decisions = [incident for incident in history.incidents if incident.kind == "decision"]
    last = history.curve[-1][1] if history.curve else None
    at_risk = sample.steps_at_risk if sample and state == "running" else None
    shortages = history.shortages.values() if state in ("running", "crashed") else ()
    limits = history.hang_limits if state == "running" else None
    step, step_s = history.step, history.goodput.pace_s
    if sample is not None and sample.activity == "training" and last and step is not None:
        step = max(step, last.step) if history.curve[-1][0] >= history.sampled else step
    return {
        "version": VERSION,
        "run_dir": history.storage.location.encode(errors="backslashreplace").decode(),
        "run_id": history.start.run_id if history.start else None,
        "state": state,
        "exit_code": history.end.exit_code if history.end and state != "running" else None,
        "reason": history.end.reason if history.end and state != "running" else None,
        "began": history.began,
        "as_of": history.time,
        "log_overdue": state == "running" and _log_is_overdue(history),
        "launches": history.launches,
        "activity": sample.activity if sample else None,
        "waiting_for": (sample.waiting_for or None) if sample else None,
        "step": step,
        "steps_per_s": 1 / step_s if step_s else None,
        "stalled_s": sample.stalled_s if sample else None,
        "steps_at_risk": dict(zip(("worker", "node"), at_risk, strict=True)) if at_risk else None,
        "snapshot_steps": sample.snapshot_steps if sample else None,
        "hang_limits": _fields(limits, HangLimitsSet) if limits else None,
        "metrics": last.metrics if last else {},
        "workers": sum(len(span.ranks) for span in spans if _took_part(span, history)),
        "nodes": [_node(span, history) for span in spans],
        "quarantine": [
            {"name": entry.name, "time": at, "cause": entry.cause, "reason": entry.reason}
            for at, entry in history.quarantine.values()
        ],
        "stragglers": [
            {
                "rank": rank,
                "host": by_rank[rank].host if rank in by_rank else None,
                "relative_rate": rate,
            }
            for rank, rate in (sample.stragglers.items() if sample else ())
        ],
        "failure_count": len(failures),
        "failures": [_failure(failure) for failure in failures[-MAX_FAILURES:]],
        "warning_count": len(warnings),
        "warnings": _warnings(warnings),
        "decision_count": len(decisions),
        "decisions": [_decision(each) for each in decisions[-MAX_FAILURES:]],
        "shortages": [{"time": at, **_fields(began, ShortageBegan)} for at, began in shortages],
        "failing_saves": failing_saves(history),
        "missing_checkpoints": sorted(history.missing),
        "score": history.start.score.metric if history.start and history.start.score else None,
        "checkpoints": _checkpoints(history),
        "goodput": goodput(history),
    }


def goodput(history: RunHistory) -> dict[str, Any]:
    parts, wall_s = history.goodput.parts, history.goodput.wall_s
    return {
        "ratio": parts["useful"] / wall_s if wall_s else None,
        "wall_s": wall_s,
        "parts_s": dict(parts),
        "not_running_s": max(history.time - (history.began or history.time) - wall_s, 0.0),
        "steps_redone": history.goodput.steps_redone,
    }


def failing_saves(history: RunHistory) -> dict[str, Any] | None:
    """How many saves have failed since the latest checkpoint, and why the last one did."""
    if not history.failing:
        return None
    at, last = history.failing[-1]
    return {"count": len(history.failing), "time": at, "step": last.step, "problem": last.problem}


def _warnings(incidents: list[Incident]) -> list[dict[str, Any]]:
    seen = Counter[str]()
    newest = []
    for each in reversed(incidents):
        seen[each.event] += 1
        if seen[each.event] <= MAX_WARNINGS:
            text = each.headline.removeprefix("WARNING: ")
            newest.append(
                {"time": each.time, "event": each.event, "text": text, "detail": each.detail}
            )
    return newest[::-1]


def _took_part(span: NodeSpan, history: RunHistory) -> bool:
    """Whether the node is in the job, or was when the job ended."""
    return span.left is None or (
        history.end is not None and span.left >= history.time and not span.lost
    )


def _node(span: NodeSpan, history: RunHistory) -> dict[str, Any]:
    if _took_part(span, history):
        idle = "quarantined" if span.quarantine in history.quarantine else "spare"
        state = "working" if span.ranks else idle
    else:
        state = "lost" if span.lost else "left"
    return {
        "node": span.node,
        "host": span.host,
        "state": state,
        "ranks": span.ranks if state == "working" else [],
        "joined": span.joined,
        "left": span.left,
        "reason": span.reason or None,
    }


def _failure(incident: Incident) -> dict[str, Any]:
    return {
        "time": incident.time,
        "event": incident.event,
        "rank": incident.rank,
        "host": incident.span.host if incident.span else None,
        "step": incident.step,
        "cause": incident.headline,
        "detail": incident.detail,
        "recovery_s": incident.seconds,
    }


def _fields(record: Record, kind: type[Record]) -> dict[str, Any]:
    """A record that was read from the log has further fields, for its line's envelope."""
    return {name: getattr(record, name) for name in kind.__struct_fields__}


def _decision(incident: Incident) -> dict[str, Any]:
    assert isinstance(incident.record, StepDecided)
    fields = msgspec.structs.asdict(incident.record.decision)
    return {"time": incident.time, "text": incident.headline, **fields}


def _checkpoints(history: RunHistory) -> list[dict[str, Any]]:
    """Each training has its own best: by ``--score``, or else as its framework says."""
    score = history.start.score if history.start else None
    kept = list(history.kept.values())
    intact = [saved for saved in kept if saved.fate == "kept"]
    latest = {saved.training: saved for saved in sorted(kept, key=lambda s: s.fate != "undone")}
    if score is None:
        best = {s.training: s.name for s in intact if s.step == latest[s.training].best_step}
    else:
        entries = (CatalogEntry(s.name, s.step, "", "", s.metrics, s.finite) for s in intact)
        trainings = {saved.name: saved.training for saved in kept}
        best = {trainings[entry.name]: entry.name for entry in contenders(entries, score)}
    return [
        _checkpoint(saved, score.metric if score else latest[saved.training].best_by)
        | {"best": best.get(saved.training) == saved.name}
        for saved in kept
    ]


def _checkpoint(saved: CheckpointHistory, metric: str | None) -> dict[str, Any]:
    return {
        "name": saved.name,
        "step": saved.step,
        "time": saved.time,
        "size_bytes": saved.size_bytes,
        "training": saved.training,
        "score": score_of(saved.metrics, metric) if metric else None,
        "score_metric": metric,
        "status": saved.status.upper(),
        "finite": saved.finite,
        "damaged": saved.fate == "damaged",
        "undone": saved.fate == "undone",
        "problem": saved.problem or None,
        "metrics": saved.metrics,
    }
