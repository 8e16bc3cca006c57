"""Carries out ``--resume-from`` and ``--skip-steps`` when a job starts, before any node joins."""

import shlex
from collections.abc import Callable

from outlast.checkpoints import rewinds
from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Decided, Withdrawn
from outlast.checkpoints.store import CheckpointStore
from outlast.core import skips
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.telemetry.decision_text import name_steps
from outlast.errors import UsageError
from outlast.protocol import records
from outlast.protocol.entries import Rewind
from outlast.protocol.metrics import scalars
from outlast.protocol.values import Settings
from outlast.wording import size


def carry_out(
    journal: Journal, store: CheckpointStore, settings: Settings, say: Callable[[str], None]
) -> list[records.Record]:
    """Blocks, and returns what to log. It checks both flags before it changes anything."""
    text, logged = settings.resume_from, list[records.Record]()
    target, again = None, "STEP"
    if text is not None and rewinds.is_done(journal, text):
        again = shlex.quote(rewinds.once_more(journal, text))
        logged.append(
            records.Waiting(
                f"the run has gone back to {text} before, and resumes what followed;"
                f" --resume-from {again} would go back once more"
            )
        )
    elif text is not None:
        target = rewinds.find(journal, text, nonfinite=settings.resume_nonfinite)
    changes = skips.SkipChanges([], [], None)
    if settings.skip_steps is not None:
        made = target.step if target else _step_to_resume(journal, settings)
        changes = skips.changes(settings.skip_steps, journal.decisions, made)
        if changes.too_late is not None:
            advice = "to an earlier step" if target else f"first, with --resume-from {again}"
            raise UsageError(
                f"--skip-steps names step {changes.too_late}, and the run goes on from step"
                f" {made}, which has been trained on that data. Go back {advice}"
            )
    if target is not None:
        copied = (
            sum(f.size for f in target.foreign.manifest.files.values()) if target.foreign else 0
        )
        if target.foreign is not None:
            say(f"copying {target.foreign.locate('')} into the run ({size(copied)})")
        before = set(journal.entries)
        logged += _describe(rewinds.go_back(journal, store, target), before, copied)
    for decision in changes.withdrawn:
        journal.append(Withdrawn(decision))
        logged.append(records.Warned(f"the run forgets that it was to skip {name_steps(decision)}"))
    for decision in changes.added:
        journal.append(Decided(decision))
        logged.append(records.StepDecided(decision))
    return logged


def _step_to_resume(journal: Journal, settings: Settings) -> int:
    latest = Catalog(journal.entries.values()).latest(nonfinite=settings.resume_nonfinite)
    return max(latest.step if latest else 0, rewinds.stored_snapshot_step(journal))


def _describe(rewind: Rewind, before: set[str], copied_bytes: int) -> list[records.Record]:
    assert rewind.request is not None
    why = f"as --resume-from {rewind.request.place} asks"
    undone, revived = before.difference(rewind.kept), set(rewind.kept) - before
    logged: list[records.Record] = []
    if (entry := rewind.imported) is not None:
        facts = entry.name, entry.step, copied_bytes, 0.0, entry.finite
        logged.append(records.CheckpointCommitted(*facts, scalars(entry.metrics)))
    return [*logged, records.RunRewound(rewind.step, why, sorted(undone), sorted(revived))]
