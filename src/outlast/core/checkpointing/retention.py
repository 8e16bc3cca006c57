"""The retention policy: when a checkpoint is deleted.

``CheckpointManager.prune`` asks it after each commit and each validation, so a checkpoint goes only
once a newer one is durable. ``checkpoints/deletion.py`` then removes the files.
"""

from collections import defaultdict

from outlast.core.checkpointing.catalog import Catalog, ranked
from outlast.protocol.entries import CatalogEntry, RetentionHint
from outlast.protocol.values import Score

DEFAULT_KEEP = 3
ALWAYS_KEPT = 2  # So that there is one to fall back to when the latest is damaged.


def surplus(catalog: Catalog, keep: int | None, score: Score | None) -> list[CatalogEntry]:
    """All but the best ``keep``, the latest, a framework's best, and those awaiting validation.

    A checkpoint with NaN or infinite weights takes no finite one's place. Each of a script's
    trainings counts for itself, since a resume needs the result of every finished one.
    """
    trainings = defaultdict(list)
    for entry in catalog.entries:
        trainings[entry.training.number].append(entry)
    return [
        entry
        for entries in trainings.values()
        for entry in _surplus_of_training(catalog, entries, keep, score)
    ]


def overtaken(catalog: Catalog, new: CatalogEntry, keep: int | None) -> list[CatalogEntry]:
    """The checkpoints that a rewind has undone, and that ``new`` makes needless."""
    if not new.finite or _keeps_all(new, keep):
        return []
    return [entry for entry in catalog.undone.values() if entry.step <= new.step]


def _keeps_all(last: CatalogEntry, keep: int | None) -> bool:
    """As in Ray Train, reported checkpoints all stay unless a limit is set."""
    return last.kind == "files" and not (keep or (last.wish or RetentionHint()).keep)


def _surplus_of_training(
    catalog: Catalog, entries: list[CatalogEntry], keep: int | None, score: Score | None
) -> list[CatalogEntry]:
    last = entries[-1]
    if _keeps_all(last, keep):
        return []
    keep = keep or (last.wish or RetentionHint()).keep
    finite = [entry for entry in entries if entry.finite]
    kept = [*ranked(finite, score)[-(keep or DEFAULT_KEEP) :], last, *catalog.pending.values()]
    kept += finite[-ALWAYS_KEPT if last.kind == "state" else -1 :]
    kept += _frameworks_best(entries)
    if (vouched := catalog.vouched_step) is not None:
        kept += [entry for entry in finite if entry.step <= vouched][-1:]
    names = {entry.name for entry in kept}
    return [entry for entry in entries if entry.name not in names]


def _frameworks_best(entries: list[CatalogEntry]) -> list[CatalogEntry]:
    """The checkpoint that the framework calls best, or if that is not finite its previous best."""
    for best in (entry.wish and entry.wish.best for entry in reversed(entries)):
        named = [entry for entry in entries if entry.step == best]
        if (finite := [entry for entry in named if entry.finite]) or best is None:
            return finite
    return []
