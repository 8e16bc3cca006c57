"""A run folder with tiny checkpoints, made with no process. Each is filled with one byte."""

from outlast.checkpoints import shards
from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Leader
from outlast.checkpoints.lookup import read_latest
from outlast.checkpoints.manifest import write_shard
from outlast.checkpoints.store import CheckpointStore
from outlast.protocol.entries import CatalogEntry, checkpoint_name
from outlast.storage.local import LocalStorage


def take_over(root, node="n", run_id="run"):
    journal = Journal(LocalStorage(str(root)))
    journal.refresh()
    journal.append(Leader(run_id=run_id, node=node, host="h", pid=1, machine="", job="", lease_s=1))
    store = CheckpointStore(journal)
    return store, store.recover()


def shard(step, fill):
    piece = shards.Piece("t", "U8", (100,), (0,), (100,))
    head, _ = shards.lay_out(shards.Contents(1, step, 0, 0), [piece])
    return head + bytes([fill]) * 100


def save(root, store, step, fill, rejected=()):
    name = checkpoint_name(step)
    staged, storage = store.stage(name), LocalStorage(str(root))
    files = {
        file: write_shard(storage, f"{staged}/{file}", memoryview(shard(step, fill)))
        for file in (shards.file_name(part, 2) for part in range(2))
    }
    folder = staged if staged.startswith("checkpoints/") else f"checkpoints/{name}"
    entry = CatalogEntry(name, step, f"attempt-{fill}", folder)
    store.commit(staged, entry, files, list(rejected))
    return entry


def latest(root):
    def read(reader):
        fills = {
            reader.read(name, layout.size_bytes - 100, 100)
            for name, layout in reader.layouts().items()
        }
        (fill,) = set().union(*fills)
        return reader.manifest.step, fill

    return read_latest(str(root), read)
