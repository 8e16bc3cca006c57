"""Tells of settings about checkpoints that have no effect on this job."""

from outlast.core.checkpointing.catalog import Catalog, has_metric
from outlast.core.context import Context
from outlast.protocol.metrics import scalars
from outlast.protocol.values import Settings

_SCORE = "--score (checkpoint_score_attribute)"


def check_score(context: Context, catalog: Catalog, *, overdue: bool) -> None:
    """Once it is ``overdue``, it waits no longer for a validation to bring the metric."""
    settings, entries = context.settings, catalog.entries
    if settings.score is None or catalog.score_noted:
        return
    metric = settings.score.metric
    catalog.score_noted = any(has_metric(entry.metrics, metric) for entry in entries)
    final = "validated" if settings.validation else "committed"
    if catalog.score_noted or not any(overdue or entry.status == final for entry in entries):
        return
    catalog.score_noted = True
    names = sorted({name for entry in entries for name in scalars(entry.metrics)})
    context.warn(
        f"{_SCORE} names {metric!r}, and no checkpoint has such a number so far, so the newest"
        f" count as the best. They have {', '.join(names[:40]) or 'no metrics'}"
    )


def check_at_start(context: Context) -> None:
    if context.settings.checkpoint_dir is not None:
        _warn_of_all(context, "on the checkpoints that the script saves in --checkpoint-dir")


def check_at_end(context: Context, catalog: Catalog, *, asked_to_validate: bool) -> None:
    """Of a job that has finished."""
    if not catalog.had_any:
        if context.settings.checkpoint_dir is None:
            _warn_of_all(context, "on a script that reports no checkpoint and has no State")
        return
    if not catalog.pending:
        check_score(context, catalog, overdue=True)
    unvalidated = all(e.kind == "files" and e.status == "committed" for e in catalog.entries)
    if context.settings.validation is not None and unvalidated and not asked_to_validate:
        context.warn(
            "--validate (validation_config) had no effect: no report() passed validation=True"
        )


def _warn_of_all(context: Context, where: str) -> None:
    if flags := _given(context.settings):
        context.warn(f"{', '.join(flags)} {'have' if flags[1:] else 'has'} no effect {where}")


def _given(settings: Settings) -> list[str]:
    values = {
        "--keep": settings.keep,
        "--score": settings.score,
        "--validate": settings.validation,
        "--resume-nonfinite": settings.resume_nonfinite,
    }
    return [flag for flag, value in values.items() if value]
