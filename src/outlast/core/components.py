"""The long-lived parts of a job, which ``Job`` and both supervisors share."""

from collections.abc import Iterable

from outlast.core.checkpointing.catalog import Catalog
from outlast.core.checkpointing.manager import CheckpointManager
from outlast.core.checkpointing.scans import Scans
from outlast.core.checkpointing.script_checkpoints import ScriptCheckpoints
from outlast.core.checkpointing.uploads import Uploads
from outlast.core.checkpointing.validations import Validations
from outlast.core.context import Context
from outlast.core.decisions import Decisions
from outlast.core.failures.handler import FailureHandler
from outlast.core.failures.hangs import HangDetector
from outlast.core.health.checks import HealthChecks
from outlast.core.health.quarantine import Quarantine
from outlast.core.health.shortages import Shortages
from outlast.core.health.strikes import Dated, Strikes
from outlast.core.membership.drain import Drains
from outlast.core.membership.failover import Failover, Succession
from outlast.core.membership.placement import Placement
from outlast.core.membership.rendezvous import Rendezvous
from outlast.core.membership.store import RendezvousStore
from outlast.core.snapshots.pacing.pace import SnapshotPace
from outlast.core.snapshots.schedule import TimedSaves
from outlast.core.snapshots.tracker import SnapshotTracker
from outlast.core.snapshots.writer import SnapshotWriter
from outlast.core.telemetry.progress import ProgressLog
from outlast.core.telemetry.stacks import StackCollector
from outlast.protocol.decisions import Decision
from outlast.protocol.hangs import HangLessons
from outlast.protocol.health import QuarantineEntry


class Components:
    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        succession: Succession,
        decisions: Iterable[Decision],
        quarantine: Iterable[QuarantineEntry],
        strikes: Iterable[Dated],
        hang_lessons: HangLessons | None,
    ) -> None:
        self.context = context
        self.decisions = Decisions(context, decisions)

        self.quarantine = Quarantine(context, quarantine)
        self.strikes = Strikes(context, self.quarantine, strikes)
        self.shortages = Shortages(context)
        self.checks = HealthChecks(context, self.quarantine)

        self.failover = Failover(context, succession)
        self.placement = Placement(context, self.failover, self.checks)
        self.rendezvous = Rendezvous(context, self.placement)
        # It outlasts the @elastic function, since the script may go on using the last group.
        self.store = RendezvousStore()
        self.drains = Drains(context, self.failover)

        self.hangs = HangDetector(context, hang_lessons or HangLessons())
        self.failures = FailureHandler(
            context, self.placement, self.failover, self.checks, self.strikes
        )

        # One checkpoint manager, and its two producers: reported files and written snapshots.
        self.checkpoints = CheckpointManager(context, catalog)
        self.scans = Scans(context)
        self.uploads = Uploads(context, self.checkpoints, self.scans)
        self.writer = SnapshotWriter(context, self.checkpoints)
        self.validations = Validations(context, self.checkpoints)
        self.script_checkpoints = ScriptCheckpoints(context)

        self.snapshots = SnapshotTracker(context, self.writer)
        self.pace = SnapshotPace(context, self.snapshots)
        self.schedule = TimedSaves(context, self.snapshots, self.pace, self.shortages)

        self.progress = ProgressLog(context, self.pace)
        self.stacks = StackCollector(context)

    @property
    def committing(self) -> bool:
        """Whether a checkpoint of either producer is on its way to storage."""
        return bool(self.writer.writes or self.uploads.open)
