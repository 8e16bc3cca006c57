"""Has the agents write a whole snapshot to storage: one of the two producers of checkpoints."""

from dataclasses import dataclass, field
from functools import partial

from outlast.core.actions import Stage, StagingReady
from outlast.core.checkpointing.manager import CheckpointManager
from outlast.core.context import Context
from outlast.core.nodes import Node
from outlast.core.snapshots.snapshot import Snapshot
from outlast.protocol.agent_messages import (
    PinSnapshot,
    SnapshotWritten,
    UnpinSnapshot,
    WriteSnapshot,
)
from outlast.protocol.entries import CatalogEntry, checkpoint_name
from outlast.protocol.values import FileSum, StateVersion


@dataclass(eq=False)
class _Write:
    snapshot: Snapshot
    awaited: set[Node]
    folder: str | None = None
    files: dict[str, FileSum] = field(default_factory=dict)


class SnapshotWriter:
    def __init__(self, context: Context, checkpoints: CheckpointManager) -> None:
        self._context = context
        self.checkpoints = checkpoints
        self.writes: dict[StateVersion, _Write] = {}  # Until each is committed or has failed.

    def needs(self, node: Node) -> bool:
        return any(node in write.snapshot.holders.values() for write in self.writes.values())

    def write(self, snapshot: Snapshot) -> None:
        version, snapshot.durable = snapshot.version, True
        self.writes[version] = _Write(snapshot, set(snapshot.nodes))
        for node in snapshot.nodes:
            self._context.send(node, PinSnapshot(version))
        self.checkpoints.open_folder(Stage(version, checkpoint_name(version.step)), self._on_folder)

    def fail(self, snapshot: Snapshot, problem: str) -> None:
        """The snapshot was to become a checkpoint, and will not."""
        self.checkpoints.note_failure(snapshot.version.step, problem)
        snapshot.notify(self._context, problem)

    def on_written(self, node: Node, written: SnapshotWritten) -> None:
        write = self.writes.get(written.version)
        if write is None or write.folder != written.folder:
            self.checkpoints.discard(written.folder)  # It was abandoned meanwhile.
        elif node not in write.awaited:
            pass
        elif written.problem is not None:
            self._abandon(write, f"{written.problem} (on {node.host})")
        else:
            write.awaited.remove(node)
            write.files.update(written.files)
            if not write.awaited:
                self._commit(write, written.folder)

    def on_node_gone(self, node: Node) -> None:
        for write in [write for write in self.writes.values() if node in write.awaited]:
            self._abandon(write, f"{node.host} left before it had written its part")

    def _on_folder(self, ready: StagingReady) -> None:
        write = self.writes.get(ready.version)
        if write is None:
            if ready.problem is None:
                self.checkpoints.discard(ready.folder)
        elif ready.problem is not None:
            self._abandon(write, ready.problem)
        elif write.folder is None:
            write.folder = ready.folder
            for node in write.snapshot.nodes:
                self._context.send(node, WriteSnapshot(ready.version, ready.folder))

    def _commit(self, write: _Write, staged_in: str) -> None:
        snapshot, version = write.snapshot, write.snapshot.version
        name, validates = checkpoint_name(version.step), self._context.settings.validation
        entry = CatalogEntry(
            name,
            version.step,
            self.checkpoints.attempt(version),
            # A staging folder outside checkpoints/ is renamed into it at the commit.
            staged_in if staged_in.startswith("checkpoints/") else f"checkpoints/{name}",
            snapshot.metrics.result(),
            snapshot.finite,
            status="committed" if validates is None else "pending_validation",
        )
        done = partial(self._on_committed, write)
        self.checkpoints.commit(version, staged_in, entry, write.files, snapshot.began_at, done)

    def _on_committed(self, write: _Write, problem: str | None) -> None:
        if problem is None:
            del self.writes[write.snapshot.version]
            write.snapshot.notify(self._context, None)
        else:
            write.folder = None  # The commit may have happened after all: the next start decides.
            self._abandon(write, problem)

    def _abandon(self, write: _Write, problem: str) -> None:
        snapshot = write.snapshot
        del self.writes[snapshot.version]
        for node in snapshot.nodes:
            self._context.send(node, UnpinSnapshot(snapshot.version))
        if write.folder is not None:
            self.checkpoints.discard(write.folder)
        self.fail(snapshot, problem)
