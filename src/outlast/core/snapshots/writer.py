"""Has the agents write a whole snapshot to storage: one of the two producers of checkpoints."""

from collections.abc import Callable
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
    pinned: dict[Node, None] = field(default_factory=dict)  # The holders that it can count on.
    shares: dict[Node, list[int]] = field(default_factory=dict)  # The parts that each is to write.
    awaited: set[Node] = field(default_factory=set)
    folder: str | None = None
    files: dict[str, FileSum] = field(default_factory=dict)


class SnapshotWriter:
    def __init__(self, context: Context, checkpoints: CheckpointManager) -> None:
        self._context = context
        self.checkpoints = checkpoints
        self.writes: dict[StateVersion, _Write] = {}  # Until each is committed or has failed.

    def needs(self, node: Node) -> bool:
        return any(node in write.shares for write in self.writes.values())

    def write(self, snapshot: Snapshot) -> None:
        snapshot.durable = True
        write = self.writes[snapshot.version] = _Write(snapshot)
        for node in snapshot.held:
            self._pin(write, node)
        self._share_out(write)
        self._open_folder(write)

    def on_copied(self, snapshot: Snapshot, node: Node) -> None:
        write = self.writes.get(snapshot.version)
        if write is not None and write.awaited:
            self._pin(write, node)

    def fail(self, snapshot: Snapshot, problem: str) -> None:
        """The snapshot was to become a checkpoint, and will not."""
        self.checkpoints.note_failure(snapshot.version.step, problem)
        snapshot.notify(self._context, problem)

    def abandon_if(self, unwanted: Callable[[StateVersion], bool], problem: str) -> None:
        """It is too late for a write that is being committed."""
        for version, write in list(self.writes.items()):
            if unwanted(version) and not self.checkpoints.is_committing(version):
                self._abandon(write, problem)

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
                self._unpin(write)
                self._commit(write, written.folder)

    def on_node_gone(self, node: Node) -> None:
        """Another holder writes the node's parts, if there is one."""
        for write in list(self.writes.values()):
            write.pinned.pop(node, None)
            write.snapshot.remove_holder(node)
            if node not in write.awaited:
                continue
            if not self._share_out(write):
                self._abandon(write, f"{node.host} left before it had written its part")
            elif write.folder is not None:
                # The node may only be cut off, and still write its files. So all start again in a
                # folder that it does not know.
                self.checkpoints.discard(write.folder)
                write.folder, write.files = None, {}
                self._open_folder(write)

    def _pin(self, write: _Write, node: Node) -> None:
        if node not in write.pinned:
            write.pinned[node] = None
            self._context.send(node, PinSnapshot(write.snapshot.version))

    def _unpin(self, write: _Write) -> None:
        for node in write.pinned:
            self._context.send(node, UnpinSnapshot(write.snapshot.version))
        write.pinned.clear()

    def _share_out(self, write: _Write) -> bool:
        """Gives each part to its first holder. Returns whether all have one."""
        snapshot, write.shares = write.snapshot, {}
        for part in range(snapshot.parts):
            node = next((n for n in snapshot.holders.get(part, ()) if n in write.pinned), None)
            if node is None:
                return False
            write.shares.setdefault(node, []).append(part)
        write.awaited = set(write.shares)
        return True

    def _open_folder(self, write: _Write) -> None:
        version = write.snapshot.version
        self.checkpoints.open_folder(Stage(version, checkpoint_name(version.step)), self._on_folder)

    def _on_folder(self, ready: StagingReady) -> None:
        write = self.writes.get(ready.version)
        if write is None:
            if ready.problem is None:
                self.checkpoints.discard(ready.folder)
        elif ready.problem is not None:
            self._abandon(write, ready.problem)
        elif write.folder is None:
            write.folder = ready.folder
            for node, parts in write.shares.items():
                self._context.send(node, WriteSnapshot(ready.version, ready.folder, parts))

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
        self._unpin(write)
        if write.folder is not None:
            self.checkpoints.discard(write.folder)
        self.fail(snapshot, problem)
