"""Everything that the page draws, as plain data of bounded size. Time 0 is the first event."""

import itertools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from outlast.core.telemetry.narration import failing
from outlast.history import status
from outlast.history.goodput import PARTS
from outlast.history.run_history import CheckpointHistory, Incident, NodeSpan, RunHistory
from outlast.protocol.metrics import scalars
from outlast.timeline import curves
from outlast.timeline.lanes import Lane, lanes_of
from outlast.timeline.text import sanitize
from outlast.wording import count, duration, name_ranks, size

T = TypeVar("T")

MAX_INCIDENTS = 15_000
MAX_CHECKPOINTS = 5_000
MAX_PAUSES = 20_000
MAX_NODE_SPANS = 30_000
MAX_RANK_CHANGES = 20_000  # With more, only changes between working and spare are shown.
MAX_ALARMS = 8  # Warnings at the top of the page. All are also listed as incidents.
MAX_DETAIL = 4_000  # Characters for one incident's details.
MAX_DETAILS = 1_500_000  # And for all of them together.
_WEIGHTS = {"failure": 3, "warning": 2, "decision": 2, "recovery": 1, "notice": 0}


def describe(history: RunHistory, state: str) -> dict[str, Any]:
    return _PageData(history, state).build()


class _PageData:
    def __init__(self, history: RunHistory, state: str) -> None:
        self._history, self._state = history, state
        self._began = history.began or 0.0
        self._left_out: list[str] = []

    def build(self) -> dict[str, Any]:
        history, location = self._history, self._history.storage.location
        spans = self._at_most(history.spans, MAX_NODE_SPANS, "node lifetimes", lambda s: s.joined)
        lanes = lanes_of(spans)
        metrics, more = curves.metrics(history)
        if more:
            self._left_out.append(count(more, "metric"))
        if history.events.skipped:
            self._left_out.append(count(history.events.skipped, "unreadable or unknown event"))
        steps = (history.step, history.curve[-1][1].step if history.curve else None)
        sample = history.sample if self._state == "running" else None
        return {
            "name": sanitize(location.rstrip("/").rpartition("/")[2] or location),
            "location": sanitize(location),
            "state": "empty" if history.began is None else self._state,
            "reason": sanitize(history.end.reason, MAX_DETAIL) if history.end else "",
            "waiting_for": sanitize(sample.waiting_for) if sample else "",
            "alarms": [sanitize(alarm, MAX_DETAIL) for alarm in self._alarms()],
            "began": self._began,
            "length": self._offset(history.time),
            "launches": history.launches,
            "step": next((step for step in steps if step is not None), None),
            "failures": sum(incident.kind == "failure" for incident in history.incidents),
            "saves": len(history.saves),
            "goodput": status.goodput(history),
            "parts": PARTS,
            **self._activities(),
            "lanes": self._lanes(lanes),
            **self._incidents(lanes),
            "checkpoints": self._checkpoints(),
            "metrics": metrics,
            "step_times": curves.step_times(history),
            "left_out": self._left_out,
        }

    def _alarms(self) -> Iterator[str]:
        history = self._history
        if history.failing:
            last = history.failing[-1][1]
            yield f"Saving fails: {failing(len(history.failing), last.step, last.problem)}"
        if history.missing:
            yield f"No longer in the run folder: {count(len(history.missing), 'checkpoint')}"
        for _, entry in list(history.quarantine.values())[-MAX_ALARMS:]:
            yield f"In quarantine: {entry.name}: {entry.reason}"
        warnings = (each for each in history.incidents if each.event == "warned")
        yield from list(dict.fromkeys(each.headline for each in warnings))[-MAX_ALARMS:]

    def _offset(self, time: float) -> float:
        return round(time - self._began, 4)

    def _at_most(
        self, items: list[T], limit: int, what: str, priority: Callable[[T], Any]
    ) -> list[T]:
        """Keeps the items of highest priority, in their order, and notes how many are left out."""
        if len(items) <= limit:
            return items
        self._left_out.append(f"{len(items) - limit:,} of {len(items):,} {what}")
        best = sorted(range(len(items)), key=lambda index: priority(items[index]))[-limit:]
        return [items[index] for index in sorted(best)]

    def _activities(self) -> dict[str, Any]:
        """The pauses, and the gaps between launches. At all other times the job is training."""
        changes = [*self._history.activities, (self._history.time, None)]
        intervals = [
            (self._offset(start), self._offset(end), activity)
            for (start, activity), (end, _) in itertools.pairwise(changes)
            if end > start and activity != "training"
        ]
        pauses = [interval for interval in intervals if interval[2] is not None]
        return {
            "gaps": [interval[:2] for interval in intervals if interval[2] is None],
            "pauses": self._at_most(pauses, MAX_PAUSES, "pauses", lambda p: p[1] - p[0]),
            "sampled": self._history.sampled > 0,
        }

    def _lanes(self, lanes: list[Lane]) -> list[dict[str, Any]]:
        changes = [len(span.assignments) for lane in lanes for span in lane.spans]
        brief = sum(max(n - 1, 0) for n in changes) > MAX_RANK_CHANGES
        shared = {lane.host for lane in lanes if lane.number > 1}
        return [
            {
                "name": sanitize(lane.host, 120) + f" #{lane.number}" * (lane.host in shared),
                "spans": [self._span(span, brief=brief) for span in lane.spans],
            }
            for lane in lanes
        ]

    def _span(self, span: NodeSpan, *, brief: bool) -> dict[str, Any]:
        roles: list[tuple[float, str]] = []
        for time, ranks in span.assignments:
            role = sanitize(name_ranks(ranks), 120) if ranks else ""
            role = "working" if role and brief else role
            if not roles or roles[-1][1] != role:
                roles.append((self._offset(time), role))
        return {
            "joined": self._offset(span.joined),
            "left": None if span.left is None else self._offset(span.left),
            "reason": sanitize(span.reason, 120),
            "lost": span.lost,
            "roles": roles,
        }

    def _incidents(self, lanes: list[Lane]) -> dict[str, Any]:
        history, lane_of = self._history, {s: n for n, lane in enumerate(lanes) for s in lane.spans}
        found = self._at_most(
            history.incidents, MAX_INCIDENTS, "incidents", lambda each: _WEIGHTS[each.kind]
        )
        if self._state == "crashed" and history.began is not None:
            text = "the last sign of life: the run crashed at some time after this"
            found = [*found, Incident(history.time, "warning", "crashed", text, step=history.step)]
        details, room, dropped = {"": 0}, MAX_DETAILS, 0
        rows = []
        # If there is not room for all details, the newest are kept.
        for incident in reversed(found):
            detail = textwrap.dedent(sanitize(incident.detail, MAX_DETAIL))
            if detail not in details and len(detail) <= room:
                details[detail], room = len(details), room - len(detail)
            dropped += detail not in details
            rows.append(
                {
                    "time": self._offset(incident.time),
                    "kind": incident.kind,
                    "text": sanitize(incident.headline) or incident.event.replace("_", " "),
                    "detail": details.get(detail),
                    "lane": lane_of.get(incident.span) if incident.span else None,
                    "step": incident.step,
                    "seconds": None if incident.seconds is None else round(incident.seconds, 4),
                }
            )
        if dropped:
            self._left_out.append(f"the details of {count(dropped, 'older incident')}")
        return {"incidents": rows[::-1], "details": list(details)}

    def _checkpoints(self) -> list[dict[str, Any]]:
        def priority(pair: tuple[int, CheckpointHistory]) -> tuple[bool, bool, int]:
            number, saved = pair  # The lowest set bit spreads the ordinary ones evenly.
            return bool(_trouble(saved)), self._history.fate(saved) == "kept", number & -number

        saves = list(enumerate(self._history.saves, 1))
        return [
            {
                "time": self._offset(saved.time),
                "name": sanitize(saved.name, 120),
                "step": saved.step,
                "facts": f"{size(saved.size_bytes)} in {duration(saved.seconds)}",
                "status": saved.status.replace("_", " "),
                "fate": self._history.fate(saved),
                "trouble": sanitize(_trouble(saved)),
                "metrics": sanitize(_some_metrics(saved), 240),
            }
            for _, saved in self._at_most(saves, MAX_CHECKPOINTS, "checkpoints", priority)
        ]


def _trouble(saved: CheckpointHistory) -> str:
    return saved.problem or ("" if saved.finite else "its weights are not finite")


def _some_metrics(saved: CheckpointHistory) -> str:
    first = itertools.islice(scalars(saved.metrics).items(), 6)
    return ", ".join(f"{k} {v:.5g}" if isinstance(v, float) else f"{k} {v}" for k, v in first)
