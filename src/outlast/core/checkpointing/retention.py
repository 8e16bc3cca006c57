"""Deletes what the catalog no longer needs."""

from outlast.core.actions import Delete
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.context import Context
from outlast.core.telemetry import unused_settings
from outlast.protocol.records import CheckpointDeleted


def prune(context: Context, catalog: Catalog) -> None:
    surplus = catalog.surplus(context.settings.keep, context.settings.score)
    unused_settings.check_score(context, catalog, overdue=bool(surplus) and not catalog.pending)
    for old in surplus:
        catalog.remove(old.name)
        if old.kind == "files":
            catalog.pruned.add(old.folder)
        context.actions.append(Delete(old))
        context.log(CheckpointDeleted(old.name))
