"""Has the checkpoints that await validation validated, one at a time and in order."""

import itertools
from dataclasses import dataclass

import msgspec

from outlast.core.checkpointing.manager import CheckpointManager
from outlast.core.context import Context
from outlast.core.nodes import Node
from outlast.protocol.entries import CatalogEntry, ValidationTask
from outlast.protocol.metrics import scalars
from outlast.protocol.records import CheckpointValidated, Waiting
from outlast.protocol.report_messages import Validate, Validated
from outlast.wording import count


@dataclass(frozen=True, slots=True)
class _Running:
    call: int
    node: Node
    entry: CatalogEntry
    began_at: float


class Validations:
    def __init__(self, context: Context, checkpoints: CheckpointManager) -> None:
        self._context = context
        self._checkpoints = checkpoints
        self._catalog = checkpoints.catalog
        self._calls = itertools.count()
        self._running: _Running | None = None
        self._failures = 0  # Of the first in the queue.
        self._announced = False

    def delay_the_end(self) -> bool:
        """Whether the job must wait for them. After a stop, they are left to the next run."""
        if self._running is None or self._context.membership.draining:
            return False
        if not self._announced:
            self._announced = True
            pending = count(len(self._catalog.pending), "validation")
            self._context.log(Waiting(f"waiting for {pending}"))
        return True

    def advance(self) -> None:
        context, pending = self._context, self._catalog.pending
        running, validation = self._running, context.settings.validation
        if running is not None and pending.get(running.entry.name) is not running.entry:
            self._running, self._failures = None, 0  # It was replaced, or found damaged.
        elif running is not None and running.node.unfit:
            self._running = None  # Its result could not be trusted.
        if validation is None or not pending or self._running is not None:
            return
        nodes = (n for n in context.membership.nodes.values() if n.join.sees_folder)
        able = (node for node in nodes if node.drain_signal is None and not node.unfit)
        if node := min(able, key=lambda node: node.quarantine is not None, default=None):
            entry = next(iter(pending.values()))
            task = entry.task or ValidationTask()
            task = ValidationTask(task.kwargs, task.timeout_s or validation.timeout_s)
            self._running = _Running(next(self._calls), node, entry, context.now)
            context.send(node, Validate(self._running.call, entry.folder, task))

    def on_node_gone(self, node: Node) -> None:
        if self._running is not None and self._running.node is node:
            self._running = None

    def on_validated(self, result: Validated) -> None:
        context, running = self._context, self._running
        if running is None or running.call != result.call:
            return
        assert context.settings.validation is not None
        self._running, entry = None, running.entry
        retries = context.settings.validation.max_retries
        if result.retryable and (retries < 0 or self._failures < retries):
            self._failures += 1
            context.log(Waiting(f"validating {entry.name} again: {result.problem}"))
            return
        self._failures = 0
        entry = msgspec.structs.replace(
            entry, status=result.status, metrics=entry.metrics | result.metrics, task=None
        )
        self._checkpoints.amend(entry)
        seconds = round(context.now - running.began_at, 4)
        context.log(
            CheckpointValidated(
                entry.name, entry.status, seconds, scalars(result.metrics), result.problem
            )
        )
        self._checkpoints.prune()
