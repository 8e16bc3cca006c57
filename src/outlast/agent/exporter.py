"""``--metrics-port``: the run's status for Prometheus, read from the event log at each scrape."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from outlast.errors import OutlastError
from outlast.history import status
from outlast.history.run_history import RunHistory
from outlast.protocol.metrics import scalars
from outlast.storage.base import Storage


class Exporter:
    """``storage`` gives the run's folder once this node knows it. It is called from a thread."""

    def __init__(self, host: str, port: int, storage: Callable[[], Storage | None]) -> None:
        self._storage = storage
        self._history: RunHistory | None = None
        self._lock = threading.Lock()
        registry = CollectorRegistry()
        registry.register(self)
        self.port = start_http_server(port, host, registry)[0].server_port

    def collect(self) -> list[Metric]:
        with self._lock:
            if self._history is None and (storage := self._storage()) is not None:
                self._history = RunHistory(storage)
            history = self._history
            with contextlib.suppress(OutlastError):  # Stale data shows in its timestamp.
                history = history and history.check_storage()
            return list(_metrics(history)) if history and history.start else []


def _metrics(history: RunHistory) -> Iterator[Metric]:
    now = status.describe(history, "running")
    usable = [saved for saved in history.kept.values() if saved.fate == "kept" and saved.finite]
    latest = usable[-1] if usable else None
    pending = sum(saved.status == "pending_validation" for saved in history.kept.values())
    gauges = {
        "step": ("Steps committed, or reports made", now["step"]),
        "steps_per_second": ("The recent rate", now["steps_per_s"]),
        "stalled_seconds": ("For how long the step has not moved", now["stalled_s"]),
        "workers": ("Workers that have a rank", now["workers"]),
        "nodes": ("Nodes in the job, spares too", len(history.present)),
        "stragglers": ("Ranks that lag, up to 16", len(now["stragglers"])),
        "goodput_ratio": ("The share of wall time in useful steps", now["goodput"]["ratio"]),
        "checkpoint_step": ("The latest usable checkpoint's step", latest and latest.step),
        "checkpoint_timestamp_seconds": ("When that was committed", latest and latest.time),
        "checkpoints_usable": ("Kept, present, finite and not known to be damaged", len(usable)),
        "checkpoints_missing": ("Gone from the folder, but not by retention", len(history.missing)),
        "failing_saves": ("Saves that have failed since the latest commit", len(history.failing)),
        "validations_pending": ("Checkpoints that await validation", pending),
        "last_event_timestamp_seconds": ("When all this was true", now["as_of"]),
    }
    for name, (text, value) in gauges.items():
        if value is not None:
            yield GaugeMetricFamily(f"outlast_{name}", text, value)
    failed = sum(incident.event == "checkpoint_failed" for incident in history.incidents)
    counters = {
        "failures": ("Workers, nodes and steps that failed", now["failure_count"]),
        "checkpoints": ("Checkpoints committed", len(history.saves)),
        "checkpoint_failures": ("Checkpoints that were skipped or failed", failed),
        "warnings": ("Hangs, stragglers, failed saves and the like", now["warning_count"]),
        "steps_redone": ("Committed steps that were made again", history.goodput.steps_redone),
    }
    for name, (text, value) in counters.items():
        yield CounterMetricFamily(f"outlast_{name}", text, value)
    labelled = {
        "time_seconds": ("Wall time, by what it went to", "part", now["goodput"]["parts_s"]),
        "activity": ("1 for what the job is doing", "activity", {now["activity"] or "startup": 1}),
        "steps_at_risk": ("What a failure would cost now", "failure", now["steps_at_risk"] or {}),
        "metric": ("What the script has recorded last", "name", scalars(now["metrics"])),
    }
    for name, (text, label, values) in labelled.items():
        family = GaugeMetricFamily(f"outlast_{name}", text, labels=[label])
        for key, value in values.items():
            family.add_metric([key], float(value))
        yield family
