"""Finds the snapshot that a training goes on from: in the agents' memory, or else in storage.

A job that ends with steps that no checkpoint has leaves its last snapshot in the run's folder.
"""

from dataclasses import dataclass
from typing import Any

import torch

from outlast.checkpoints.manifest import MANIFEST, CheckpointReader
from outlast.errors import CheckpointError, Unreadable, UsageError
from outlast.integrations.recovery.records import Records, tensor_of_bytes
from outlast.integrations.recovery.shards import Shards
from outlast.integrations.run import RunClient
from outlast.protocol.entries import LAST_SNAPSHOT
from outlast.protocol.messages import Restore
from outlast.protocol.report_messages import SnapshotFound
from outlast.worker.snapshot import unpickling
from outlast.worker.snapshot.trees import TreeReader


@dataclass(frozen=True)
class Sharding:
    """Stored snapshots refer to it by this name."""

    kind: str
    total: int  # The number of shards.
    workers: int | None  # Set if they fit no other number.
    replicated: dict[str, torch.Tensor]


@dataclass(frozen=True)
class Contents:
    """What a snapshot holds beside its shards. Stored snapshots refer to it by this name."""

    step: int
    shared: Any
    records: Records
    sharding: Sharding | None = None


class Restored:
    def __init__(self, contents: Contents, reader: TreeReader, loads: unpickling.Loads) -> None:
        self.step = contents.step
        self.shared = contents.shared  # What ``build`` returned, with its tensors on the CPU.
        # By old rank: what each gave to ``before_update`` in that step.
        self.ranks: list[dict[str, Any]] = [
            {key: loads(data, None) for key, data in each.items()} for each in contents.records
        ]
        self.is_sharded = contents.sharding is not None
        self._unloaded = (contents.sharding, reader, loads) if contents.sharding else None

    def load_shards(self, shards: Shards | None) -> None:
        """All ranks call it, once, if it ``is_sharded``. It writes into the live weights."""
        assert self._unloaded is not None
        (saved, reader, loads), self._unloaded = self._unloaded, None
        if shards is None or shards.kind != saved.kind:
            raise self.misfit(f"shards of {saved.kind}")
        number = shards.place.number if shards.place.total == saved.total else 0
        with torch.no_grad():
            for name, tensor in shards.replicated().items():
                if name in saved.replicated and saved.replicated[name].shape == tensor.shape:
                    tensor.copy_(saved.replicated[name])
            shards.load(reader.read_shard(number, loads), reader.fill)

    def misfit(self, what: str) -> UsageError:
        """The script may have changed since an earlier job stored the snapshot."""
        return UsageError(
            f"the snapshot of step {self.step} holds {what}, which the script no longer has. Change"
            f" that back to resume, or remove the run's {LAST_SNAPSHOT}/ to go back to its last"
            " checkpoint."
        )


def find(run: RunClient, launch: Restore) -> Restored | None:
    """All ranks call it."""
    # Once this process has made a step, the agents may have replaced that snapshot by a newer one.
    if launch.source is not None and not run.channel.committed_step:
        reader = TreeReader.of_memory(launch.source, launch.buffers)
        if reader.label == run.training and (restored := _read(run, reader, unpickling.trusting)):
            return restored
    folder, step = run.broadcast(_newest_stored(run) if run.rank == 0 else None) or (None, 0)
    if folder is None:
        return None
    latest, restored = run.latest(), None
    saved_step = run.place.training.base + (latest.step if latest else 0)
    if step > max(saved_step, run.channel.committed_step):
        restored = _read_stored(run, folder)
    if run.rank == 0:
        run.channel.send(SnapshotFound(folder, step, resumed=restored is not None))
    return restored


def _newest_stored(run: RunClient) -> tuple[str, int] | None:
    """One without a manifest was cut short."""
    found = []
    for folder in (f"{LAST_SNAPSHOT}/{name}" for name in run.storage.names(LAST_SNAPSHOT)):
        try:
            if run.storage.exists(f"{folder}/{MANIFEST}"):
                found.append((folder, CheckpointReader(run.storage, folder).manifest.step))
        except Unreadable:
            raise
        except CheckpointError as error:
            run.warn(f"the snapshot that an earlier job has stored is passed over: {error}")
    return max(found, key=lambda each: each[1], default=None)


def _read_stored(run: RunClient, folder: str) -> Restored | None:
    try:
        reader = TreeReader.of_storage(run.storage, folder)
        if reader.label == run.training:
            return _read(run, reader, unpickling.wary(tensor_of_bytes))
    except Unreadable:
        raise
    except CheckpointError as error:
        run.warn(f"the snapshot that an earlier job has stored is passed over: {error}")
    return None


def _read(run: RunClient, reader: TreeReader, loads: unpickling.Loads) -> Restored | None:
    contents: Contents = reader.read_shared(loads)
    workers = contents.sharding.workers if contents.sharding else None
    if workers not in (None, run.world_size):
        run.warn(
            f"the snapshot of step {contents.step} is passed over: its shards fit only {workers}"
            " workers"
        )
        return None
    return Restored(contents, reader, loads)
