"""Deletes what the catalog no longer needs."""

from outlast.core.actions import Delete
from outlast.core.catalog import Catalog
from outlast.core.context import Context
from outlast.core.records import CheckpointDeleted


def prune(context: Context, catalog: Catalog) -> None:
    for old in catalog.surplus(context.settings.keep, context.settings.score):
        catalog.remove(old.name)
        if old.kind == "files":
            catalog.pruned.add(old.folder)
        context.actions.append(Delete(old))
        context.log(CheckpointDeleted(old.name))
