"""Folds a run's events into its nodes, incidents, checkpoints, metrics and goodput."""

import contextlib
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from outlast.coordinator.health_records import asked_readmissions
from outlast.core.failures import root_cause
from outlast.core.telemetry.narration import narrate
from outlast.errors import CheckpointError, UsageError, describe
from outlast.history import missing_checkpoints
from outlast.history.events import EventReader
from outlast.history.goodput import Goodput
from outlast.protocol import records as r
from outlast.protocol.health import QuarantineEntry
from outlast.storage.base import Storage

IncidentKind = Literal["failure", "recovery", "warning", "decision", "notice"]


@dataclass(eq=False, slots=True)
class NodeSpan:
    """One node's time in the job. A node that starts again has a new id."""

    node: str
    host: str
    workers: int
    joined: float
    left: float | None = None
    reason: str = ""
    lost: bool = False
    quarantine: str = ""  # The id of its latest entry.
    ranks: list[int] = field(default_factory=list)
    assignments: list[tuple[float, list[int]]] = field(default_factory=list)  # With their times.


@dataclass(slots=True)
class Incident:
    """Something that happened to the run. Its text is made lazily, as few are ever shown."""

    time: float
    kind: IncidentKind
    event: str
    text: str  # If it is empty, the record's narration is used.
    record: r.Record | None = None
    several_nodes: bool = False
    span: NodeSpan | None = None
    rank: int | None = None
    step: int | None = None
    seconds: float | None = None  # A recovery's length; for a failure, that of its recovery.

    @property
    def headline(self) -> str:
        return self._full_text.partition("\n")[0]

    @property
    def detail(self) -> str:
        match self.record:
            case r.WorkerFailed(failure=failure, victims=victims):
                return root_cause.explain(failure, victims).partition("\n")[2]
            case r.StepRaised(error=error):
                return error.traceback
        return self._full_text.partition("\n")[2]

    @property
    def _full_text(self) -> str:
        if self.text or self.record is None:
            return self.text
        return narrate(self.record, several_nodes=self.several_nodes) or ""


class CheckpointHistory(r.CheckpointCommitted, kw_only=True):
    """A committed checkpoint, and what has happened to it since."""

    time: float
    fate: Literal["kept", "deleted", "replaced", "damaged", "undone"] = "kept"
    problem: str = ""


class RunHistory:
    """``refresh`` reads only the new events. Times never go backwards, even if a clock did."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.events = EventReader(storage)
        self.began: float | None = None
        self.time = 0.0  # Of the last event.
        self.start: r.RunStarted | None = None  # The latest, as are the next two.
        self.end: r.RunEnded | None = None
        self.sample: r.Sampled | None = None
        self.started = self.sampled = 0.0  # The times of ``start`` and ``sample``.
        self.launches = 0
        self.launched = 0.0  # When the latest began.
        self.step: int | None = None
        self.spans: list[NodeSpan] = []
        self.present: dict[str, NodeSpan] = {}
        self.incidents: list[Incident] = []
        self.saves: list[CheckpointHistory] = []
        self.failing: list[tuple[float, r.CheckpointFailed]] = []  # Since the latest commit.
        self.missing: set[str] = set()  # Kept according to the log, but not in the folder.
        self.curve: list[tuple[float, r.Progressed]] = []
        self.step_times: list[tuple[float, int, float]] = []  # Time, step, seconds a step.
        self.activities: list[tuple[float, r.Activity | None]] = []  # None: it is not running.
        self.resume_choice: r.ResumeChosen | None = None
        self.hang_limits: r.HangLimitsSet | None = None
        self.shortages: dict[r.Resource, tuple[float, r.ShortageBegan]] = {}  # While they last.
        self.quarantine: dict[str, tuple[float, QuarantineEntry]] = {}  # By id, with its time.
        self.goodput = Goodput()
        self._kept: dict[str, int] = {}  # From a name to its index in ``saves``.
        self._by_rank: dict[int, NodeSpan] = {}
        self._by_host: dict[str, NodeSpan] = {}  # Each host's latest span.
        self._before_takeover: dict[str, NodeSpan] = {}
        self._unrecovered: list[Incident] = []

    @property
    def kept(self) -> dict[str, CheckpointHistory]:
        """The checkpoints still in the folder, also those that do not count, oldest first."""
        return {name: self.saves[at] for name, at in self._kept.items() if name not in self.missing}

    def fate(self, saved: CheckpointHistory) -> str:
        lost = saved.name in self.missing and saved.fate in ("kept", "damaged", "undone")
        return "missing" if lost else saved.fate

    def check_storage(self) -> "RunHistory":
        """Refreshes, and finds what the log does not say: missing checkpoints, and readmissions."""
        before = dict(self.refresh()._kept)
        absent = missing_checkpoints.find(self.storage, before)
        self.refresh()  # A live run may have deleted or replaced one just now.
        self.missing = {name for name in absent if self._kept.get(name) == before[name]}
        with contextlib.suppress(OSError):  # A run that is not live has yet to log these.
            for entry_id in asked_readmissions(self.storage) if self.quarantine else ():
                self.quarantine.pop(entry_id, None)
        return self

    def refresh(self) -> "RunHistory":
        try:
            for time, record in self.events.read():
                self.add(time, record)
        except (FileNotFoundError, NotADirectoryError):
            where = self.storage.location
            raise UsageError(f"{where} is not a run folder: it has no events.jsonl") from None
        except OSError as error:
            raise CheckpointError(f"cannot read {describe(error)}") from None
        return self

    def add(self, time: float, record: r.Record) -> None:
        before = self.time
        if time > before:
            self.time = time
        if self.began is None:
            self.began = time
        # Nine in ten records are one of these two, and ``isinstance`` is several times faster than
        # a class pattern.
        if isinstance(record, r.Sampled):
            self._on_sample(record)
        elif isinstance(record, r.Progressed):
            self.curve.append((self.time, record))
        else:
            self._on_change(record, before)

    def _on_change(self, record: r.Record, before: float) -> None:
        time = self.time
        match record:
            case r.ResumeChosen():
                self.resume_choice = record
            case r.HangLimitsSet():
                self.hang_limits = record
            case r.RunStarted():
                self.hang_limits, self.shortages = None, {}
                self._on_start(record, before)
            case r.RunEnded():
                self.end = record
                self.goodput.end(time)
                self.activities.append((time, None))
                self._leave_all(time, "the run ended")
                self._add_incident("notice", record, record.reason)
            case r.NodeJoined():
                self._on_join(record)
            case r.NodeLeft():
                span = self.present.pop(record.node, None)
                if span is not None:
                    span.left, span.reason, span.lost = time, record.reason, record.lost
                self._add_incident("failure" if record.lost else "notice", record).span = span
            case r.RanksAssigned():
                for node, ranks in record.nodes.items():
                    if span := self.present.get(node):
                        span.ranks = ranks
                        span.assignments.append((time, ranks))
                        self._by_rank.update(dict.fromkeys(ranks, span))
            case r.CheckpointCommitted() | r.CheckpointValidated() | r.CheckpointDeleted():
                self._on_checkpoint(record)
            case _:
                self._on_incident(record)

    def _on_start(self, start: r.RunStarted, before: float) -> None:
        if self.start is not None and self.end is None:
            self.goodput.extend(before)
            self.activities.append((before, "recovery" if start.takeover else None))
            handover = bool(self.incidents) and self.incidents[-1].event == "node_left"
            leader_span = next(
                (s for s in self.present.values() if s.host == self.start.host), None
            )
            self._before_takeover = self.present
            self._leave_all(before, "its coordinator changed")
            if not (start.takeover and handover and self.incidents[-1].kind == "notice"):
                text = f"the coordinator on {self.start.host} vanished"
                failure = Incident(
                    before, "failure", "run_vanished", text, span=leader_span, step=self.step
                )
                self._unrecovered.append(failure)
                self.incidents.append(failure)
                if leader_span is not None:
                    leader_span.lost, leader_span.reason = (
                        True,
                        "it vanished while it was the coordinator",
                    )
        self.start, self.started, self.end, self.sample = start, self.time, None, None
        if not start.takeover:
            self._unrecovered.clear()  # The wait for a new launch is no recovery.
            self.launches, self.launched = self.launches + 1, self.time
            self.activities.append((self.time, "startup"))
        self.goodput.begin(self.time, takeover=start.takeover)
        self._add_incident("notice", start, "" if start.takeover else f"launched on {start.host}")

    def _on_join(self, joined: r.NodeJoined) -> None:
        span = self._before_takeover.pop(joined.node, None)
        if span is None:
            span = NodeSpan(joined.node, joined.host, joined.workers, self.time)
            self.spans.append(span)
        span.left, span.reason, span.lost, span.ranks = None, "", False, []
        self.present[joined.node] = self._by_host[joined.host] = span

    def _on_sample(self, sample: r.Sampled) -> None:
        last, self.sample, self.sampled = self.sample, sample, self.time
        recovery_s = self.goodput.parts["recovery"]
        self.goodput.sample(self.time, sample)
        was_training = last is not None and last.activity == "training"
        if not self.activities or self.activities[-1][1] != sample.activity:
            unnoticed_s = self.goodput.parts["recovery"] - recovery_s
            # Training had stopped earlier, because of a hang or a silent node.
            if was_training and unnoticed_s > 0:
                since = max(self.time - unnoticed_s, self.activities[-1][0])
                self.activities.append((since, "recovery"))
            if not self.activities or self.activities[-1][1] != sample.activity:
                self.activities.append((self.time, sample.activity))
        elif was_training and not sample.waiting_for:
            # Training went on through them: a spare was lost, for example.
            self._unrecovered.clear()
        if sample.step is not None and (was_training or sample.activity == "training"):
            if was_training and sample.step != self.step and self.goodput.step_s:
                self.step_times.append((self.time, sample.step, self.goodput.step_s))
            self.step = sample.step
        if sample.activity == "training" and not was_training:
            for failure in self._unrecovered:
                failure.seconds = self.time - failure.time
            self._unrecovered.clear()

    def _on_checkpoint(
        self, record: r.CheckpointCommitted | r.CheckpointValidated | r.CheckpointDeleted
    ) -> None:
        name = record.name
        if isinstance(record, r.CheckpointValidated):
            if name in self._kept:
                metrics = self.saves[self._kept[name]].metrics | record.metrics
                self._update_checkpoint(
                    name, status=record.status, problem=record.problem, metrics=metrics
                )
            if record.status != "validated":
                self._add_incident("warning", record)
            return
        self._update_checkpoint(
            name, fate="deleted" if isinstance(record, r.CheckpointDeleted) else "replaced"
        )
        self._kept.pop(name, None)
        self.missing.discard(name)
        if isinstance(record, r.CheckpointCommitted):
            self.failing.clear()
            fields = (getattr(record, each) for each in r.CheckpointCommitted.__struct_fields__)
            self._kept[name] = len(self.saves)
            self.saves.append(CheckpointHistory(*fields, time=self.time))

    def _update_checkpoint(self, name: str, **changes: object) -> None:
        if (index := self._kept.get(name)) is not None:
            self.saves[index] = msgspec.structs.replace(self.saves[index], **changes)

    def _on_incident(self, record: r.Record) -> None:
        match record:
            case r.WorkerFailed(failure=failure):
                incident = self._add_incident(
                    "failure", record, rank=failure.rank, host=failure.host
                )
                incident.step = self.step if failure.death.step is None else failure.death.step
            case r.StepRaised():
                incident = self._add_incident("failure", record, rank=record.rank, host=record.host)
                incident.step = self.step if record.step is None else record.step
            case r.Hung() | r.StragglerFound():
                self._add_incident("warning", record, rank=record.rank, host=record.host)
            case r.StepDecided(decision=decision):
                rank = decision.ranks[0] if len(decision.ranks) == 1 else None
                self._add_incident("decision", record, rank=rank).step = decision.step
            case r.NodeQuarantined(entry=entry):
                self.quarantine.setdefault(entry.id, (self.time, entry))
                span = self.present.get(record.node) or self._by_host.get(record.host)
                self._add_incident("notice" if record.earlier else "warning", record).span = span
                if span is not None and span.node == record.node:
                    span.quarantine = entry.id
            case r.NodeReadmitted():
                self.quarantine.pop(record.id, None)
                self._add_incident("notice", record)
            case r.NodeBenched():
                self._add_incident("warning", record, host=record.host)
            case r.ShortageBegan():
                self.shortages[record.resource] = self.time, record
                self._add_incident("warning", record, host=record.host or None)
            case r.ShortageEnded():
                self.shortages.pop(record.resource, None)
                self._add_incident("notice", record)
            case r.Recovered():
                incident = self._add_incident("recovery", record)
                incident.seconds, incident.step = record.seconds, record.step
            case r.RunRewound():
                for name in record.undone:
                    self._update_checkpoint(name, fate="undone")
                for name in record.revived:
                    self._update_checkpoint(name, fate="kept")
                self._add_incident("warning", record).step = self.step = record.step
            case r.CheckpointRejected():
                self._update_checkpoint(record.name, fate="damaged", problem=record.problem)
                self._add_incident("warning", record)
            case r.CheckpointFailed():
                self.failing.append((self.time, record))
                self._add_incident("warning", record)
            case r.JournalDamaged() | r.Warned():
                self._add_incident("warning", record)
            case r.GroupFormed(resized=True) | r.StopRequested() | r.Resumed():
                self._add_incident("notice", record)

    def _add_incident(
        self,
        kind: IncidentKind,
        record: r.Record,
        text: str = "",
        rank: int | None = None,
        host: str | None = None,
    ) -> Incident:
        event = str(record.__struct_config__.tag)
        span = self._by_rank.get(-1 if rank is None else rank)
        if host is not None and (span is None or span.host != host):  # It had no rank yet.
            span = self._by_host.get(host)
        several = len(self.present) > 1
        incident = Incident(self.time, kind, event, text, record, several, span, rank, self.step)
        self.incidents.append(incident)
        if kind == "failure":
            self._unrecovered.append(incident)
        return incident

    def _leave_all(self, time: float, reason: str) -> None:
        for span in self.present.values():
            span.left, span.reason = time, reason
        self.present, self._by_rank = {}, {}
