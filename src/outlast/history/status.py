"""A run's status as plain data, as ``docs/status.md`` has it. Keys are only ever added."""

import time
from collections import Counter
from typing import Any

from outlast.coordinator.election.observer import Liveness, RunObserver
from outlast.core.checkpointing.catalog import score_of
from outlast.core.telemetry.metrics import interval_s
from outlast.history.run_history import CheckpointHistory, Incident, NodeSpan, RunHistory
from outlast.protocol.values import ExitCode

VERSION = 1
MAX_FAILURES = 1000
MAX_WARNINGS = 100  # Of each kind, so that one that recurs hides no other.
_LATE_S = 20.0  # Events reach object storage late, and clocks differ.
_STATES: dict[int, str] = {ExitCode.FINISHED: "finished", ExitCode.STOPPED: "stopped"}


def state_of(story: RunHistory, observer: RunObserver) -> str:
    """Refreshes the story. It never waits for a lease to move, so it may go by the log's age."""
    if not observer.journal.length and (start := story.refresh().start) is not None:
        observer.journal.skim(start.term)
    liveness = observer.look()
    story.take_stock()
    resigned = observer.journal.resigned
    if story.end is not None and liveness is not Liveness.LIVE:
        return _STATES.get(story.end.exit_code, "failed")
    if liveness is Liveness.LIVE:
        return "running"
    if resigned is not None:
        code = ExitCode.STOPPED if resigned.exit_code is None else resigned.exit_code
        return _STATES.get(code, "failed")
    # Another node may be about to take over.
    dead = liveness is Liveness.CRASHED or (observer.seat_is_vacant and len(story.present) < 2)
    return "crashed" if dead or _log_is_overdue(story) else "running"


def _log_is_overdue(story: RunHistory) -> bool:
    return time.time() - story.time > 2 * interval_s(story.time - story.started) + _LATE_S


def describe(story: RunHistory, state: str) -> dict[str, Any]:
    sample = story.sample if state in ("running", "crashed") else None
    stays = [stay for stay in story.stays if stay.joined >= story.launched]
    by_rank = {rank: stay for stay in story.present.values() for rank in stay.ranks}
    failures = [incident for incident in story.incidents if incident.kind == "failure"]
    warnings = [incident for incident in story.incidents if incident.kind == "warning"]
    last = story.curve[-1][1] if story.curve else None
    step, step_s = story.step, story.goodput.pace_s
    if sample is not None and sample.activity == "training" and last and step is not None:
        step = max(step, last.step) if story.curve[-1][0] >= story.sampled else step
    return {
        "version": VERSION,
        "run_dir": story.storage.location.encode(errors="backslashreplace").decode(),
        "run_id": story.start.run_id if story.start else None,
        "state": state,
        "exit_code": story.end.exit_code if story.end and state != "running" else None,
        "reason": story.end.reason if story.end and state != "running" else None,
        "began": story.began,
        "as_of": story.time,
        "log_overdue": state == "running" and _log_is_overdue(story),
        "launches": story.launches,
        "activity": sample.activity if sample else None,
        "waiting_for": (sample.waiting_for or None) if sample else None,
        "step": step,
        "steps_per_s": 1 / step_s if step_s else None,
        "stalled_s": sample.stalled_s if sample else None,
        "metrics": last.metrics if last else {},
        "workers": sum(len(stay.ranks) for stay in stays if _took_part(stay, story)),
        "nodes": [_node(stay, story) for stay in stays],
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
        "failing_saves": failing_saves(story),
        "missing_checkpoints": sorted(story.missing),
        "score": story.start.score.metric if story.start and story.start.score else None,
        "checkpoints": [_checkpoint(saved, story) for saved in story.kept.values()],
        "goodput": goodput(story),
    }


def goodput(story: RunHistory) -> dict[str, Any]:
    parts, wall_s = story.goodput.parts, story.goodput.wall_s
    return {
        "ratio": parts["useful"] / wall_s if wall_s else None,
        "wall_s": wall_s,
        "parts_s": dict(parts),
        "not_running_s": max(story.time - (story.began or story.time) - wall_s, 0.0),
        "steps_redone": story.goodput.steps_redone,
    }


def failing_saves(story: RunHistory) -> dict[str, Any] | None:
    """The saves that have failed since the latest checkpoint, by the last of them."""
    if not story.failing:
        return None
    at, last = story.failing[-1]
    return {"count": len(story.failing), "time": at, "step": last.step, "problem": last.problem}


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


def _took_part(stay: NodeSpan, story: RunHistory) -> bool:
    """Whether it is in the job, or was when that ended."""
    return stay.left is None or (
        story.end is not None and stay.left >= story.time and not stay.lost
    )


def _node(stay: NodeSpan, story: RunHistory) -> dict[str, Any]:
    if _took_part(stay, story):
        state = "working" if stay.ranks else "spare"
    else:
        state = "lost" if stay.lost else "left"
    return {
        "node": stay.node,
        "host": stay.host,
        "state": state,
        "ranks": stay.ranks if state == "working" else [],
        "joined": stay.joined,
        "left": stay.left,
        "reason": stay.reason or None,
    }


def _failure(incident: Incident) -> dict[str, Any]:
    return {
        "time": incident.time,
        "event": incident.event,
        "rank": incident.rank,
        "host": incident.stay.host if incident.stay else None,
        "step": incident.step,
        "cause": incident.headline,
        "detail": incident.detail,
        "recovery_s": incident.seconds,
    }


def _checkpoint(saved: CheckpointHistory, story: RunHistory) -> dict[str, Any]:
    score = story.start.score if story.start else None
    return {
        "name": saved.name,
        "step": saved.step,
        "time": saved.time,
        "size_bytes": saved.size_bytes,
        "score": score_of(saved.metrics, score.metric) if score else None,
        "status": saved.status.upper(),
        "finite": saved.finite,
        "damaged": saved.fate == "damaged",
        "problem": saved.problem or None,
        "metrics": saved.metrics,
    }
