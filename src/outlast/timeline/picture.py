"""All that the page draws, as plain data of a bounded size. Times count from the first event."""

import itertools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from outlast.core.failures.root_cause import count, name_ranks
from outlast.core.telemetry.metrics import scalars
from outlast.core.telemetry.narration import duration, failing, size
from outlast.history import status
from outlast.history.goodput import PARTS
from outlast.history.run_history import CheckpointHistory, Incident, NodeSpan, RunHistory
from outlast.timeline import curves
from outlast.timeline.lanes import Lane, lanes_of
from outlast.timeline.words import shown

T = TypeVar("T")

MAX_INCIDENTS = 15_000
MAX_CHECKPOINTS = 5_000
MAX_PAUSES = 20_000
MAX_STAYS = 30_000
MAX_RANK_CHANGES = 20_000  # With more, only those from or to being a spare are told.
MAX_ALARMS = 8  # Warnings that stand above the page. All are among the incidents.
MAX_DETAIL = 4_000  # Characters, as is the next.
MAX_DETAILS = 1_500_000
_WEIGHTS = {"failure": 3, "warning": 2, "recovery": 1, "notice": 0}


def describe(story: RunHistory, state: str) -> dict[str, Any]:
    return _Picture(story, state).whole()


class _Picture:
    def __init__(self, story: RunHistory, state: str) -> None:
        self._story, self._state = story, state
        self._began = story.began or 0.0
        self._left_out: list[str] = []

    def whole(self) -> dict[str, Any]:
        story, location = self._story, self._story.storage.location
        stays = self._at_most(story.stays, MAX_STAYS, "stays of nodes", lambda s: s.joined)
        lanes = lanes_of(stays)
        metrics, more = curves.metrics(story)
        if more:
            self._left_out.append(count(more, "metric"))
        if story.events.skipped:
            self._left_out.append(count(story.events.skipped, "unreadable or unknown event"))
        steps = (story.step, story.curve[-1][1].step if story.curve else None)
        sample = story.sample if self._state == "running" else None
        return {
            "name": shown(location.rstrip("/").rpartition("/")[2] or location),
            "location": shown(location),
            "state": "empty" if story.began is None else self._state,
            "reason": shown(story.end.reason, MAX_DETAIL) if story.end else "",
            "waiting_for": shown(sample.waiting_for) if sample else "",
            "alarms": [shown(alarm, MAX_DETAIL) for alarm in self._alarms()],
            "began": self._began,
            "length": self._at(story.time),
            "launches": story.launches,
            "step": next((step for step in steps if step is not None), None),
            "failures": sum(incident.kind == "failure" for incident in story.incidents),
            "saves": len(story.saves),
            "goodput": status.goodput(story),
            "parts": PARTS,
            **self._activities(),
            "lanes": self._lanes(lanes),
            **self._incidents(lanes),
            "checkpoints": self._checkpoints(),
            "metrics": metrics,
            "step_times": curves.step_times(story),
            "left_out": self._left_out,
        }

    def _alarms(self) -> Iterator[str]:
        story = self._story
        if story.failing:
            last = story.failing[-1][1]
            yield f"Saving fails: {failing(len(story.failing), last.step, last.problem)}"
        if story.missing:
            yield f"No longer in the run folder: {count(len(story.missing), 'checkpoint')}"
        said = (each for each in story.incidents if each.event == "warned")
        yield from list(dict.fromkeys(each.headline for each in said))[-MAX_ALARMS:]

    def _at(self, time: float) -> float:
        return round(time - self._began, 4)

    def _at_most(self, items: list[T], limit: int, what: str, worth: Callable[[T], Any]) -> list[T]:
        """Those that are worth most, in their order. The page says how many are missing."""
        if len(items) <= limit:
            return items
        self._left_out.append(f"{len(items) - limit:,} of {len(items):,} {what}")
        best = sorted(range(len(items)), key=lambda index: worth(items[index]))[-limit:]
        return [items[index] for index in sorted(best)]

    def _activities(self) -> dict[str, Any]:
        """The job trains whenever it is in no pause, and in no gap between launches."""
        changes = [*self._story.activities, (self._story.time, None)]
        spells = [
            (self._at(start), self._at(end), activity)
            for (start, activity), (end, _) in itertools.pairwise(changes)
            if end > start and activity != "training"
        ]
        pauses = [spell for spell in spells if spell[2] is not None]
        return {
            "gaps": [spell[:2] for spell in spells if spell[2] is None],
            "pauses": self._at_most(pauses, MAX_PAUSES, "pauses", lambda p: p[1] - p[0]),
            "sampled": self._story.sampled > 0,
        }

    def _lanes(self, lanes: list[Lane]) -> list[dict[str, Any]]:
        changes = [len(stay.assignments) for lane in lanes for stay in lane.stays]
        brief = sum(max(n - 1, 0) for n in changes) > MAX_RANK_CHANGES
        shared = {lane.host for lane in lanes if lane.number > 1}
        return [
            {
                "name": shown(lane.host, 120) + f" #{lane.number}" * (lane.host in shared),
                "stays": [self._stay(stay, brief=brief) for stay in lane.stays],
            }
            for lane in lanes
        ]

    def _stay(self, stay: NodeSpan, *, brief: bool) -> dict[str, Any]:
        roles: list[tuple[float, str]] = []
        for time, ranks in stay.assignments:
            role = shown(name_ranks(ranks), 120) if ranks else ""
            role = "working" if role and brief else role
            if not roles or roles[-1][1] != role:
                roles.append((self._at(time), role))
        return {
            "joined": self._at(stay.joined),
            "left": None if stay.left is None else self._at(stay.left),
            "reason": shown(stay.reason, 120),
            "lost": stay.lost,
            "roles": roles,
        }

    def _incidents(self, lanes: list[Lane]) -> dict[str, Any]:
        story, places = self._story, {s: n for n, lane in enumerate(lanes) for s in lane.stays}
        found = self._at_most(
            story.incidents, MAX_INCIDENTS, "incidents", lambda each: _WEIGHTS[each.kind]
        )
        if self._state == "crashed" and story.began is not None:
            text = "the last sign of life: the run crashed at some time after this"
            found = [*found, Incident(story.time, "warning", "crashed", text, step=story.step)]
        details, room, dropped = {"": 0}, MAX_DETAILS, 0
        rows = []
        for incident in reversed(found):  # The newest get what room there is.
            detail = textwrap.dedent(shown(incident.detail, MAX_DETAIL))
            if detail not in details and len(detail) <= room:
                details[detail], room = len(details), room - len(detail)
            dropped += detail not in details
            rows.append(
                {
                    "time": self._at(incident.time),
                    "kind": incident.kind,
                    "text": shown(incident.headline) or incident.event.replace("_", " "),
                    "detail": details.get(detail),
                    "lane": places.get(incident.stay) if incident.stay else None,
                    "step": incident.step,
                    "seconds": None if incident.seconds is None else round(incident.seconds, 4),
                }
            )
        if dropped:
            self._left_out.append(f"the details of {count(dropped, 'older incident')}")
        return {"incidents": rows[::-1], "details": list(details)}

    def _checkpoints(self) -> list[dict[str, Any]]:
        def worth(pair: tuple[int, CheckpointHistory]) -> tuple[bool, bool, int]:
            number, saved = pair  # The lowest set bit spreads the ordinary ones evenly.
            return bool(_trouble(saved)), self._story.fate(saved) == "kept", number & -number

        saves = list(enumerate(self._story.saves, 1))
        return [
            {
                "time": self._at(saved.time),
                "name": shown(saved.name, 120),
                "step": saved.step,
                "facts": f"{size(saved.size_bytes)} in {duration(saved.seconds)}",
                "status": saved.status.replace("_", " "),
                "fate": self._story.fate(saved),
                "trouble": shown(_trouble(saved)),
                "metrics": shown(_some_metrics(saved), 240),
            }
            for _, saved in self._at_most(saves, MAX_CHECKPOINTS, "checkpoints", worth)
        ]


def _trouble(saved: CheckpointHistory) -> str:
    return saved.problem or ("" if saved.finite else "its weights are not finite")


def _some_metrics(saved: CheckpointHistory) -> str:
    first = itertools.islice(scalars(saved.metrics).items(), 6)
    return ", ".join(f"{k} {v:.5g}" if isinstance(v, float) else f"{k} {v}" for k, v in first)
