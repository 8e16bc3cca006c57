"""What a restore costs each rank of a large job. The ranks are threads of this process."""

import collections
import itertools
import os
import queue
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from outlast.checkpoints import folders, manifest, shards
from outlast.checkpoints.shards import Contents, Field, Piece
from outlast.errors import CheckpointError
from outlast.protocol.entries import CatalogEntry
from outlast.storage.local import LocalStorage
from outlast.worker.pytorch import tensors
from outlast.worker.snapshot import peer_transfer
from outlast.worker.snapshot.load_plan import LoadPlan, ReadItem
from outlast.worker.snapshot.peer_transfer import Exchange
from outlast.worker.snapshot.readers import download
from outlast.worker.snapshot.readers.memory import MemoryReader
from outlast.worker.snapshot.readers.questions import ask
from outlast.worker.snapshot.readers.stored import StoredReader

SHARDED = [f"model.sharded{i}" for i in range(24)]
REPLICATED = [f"model.whole{i}" for i in range(24)]
ROWS = 960


class ThreadExchange(Exchange):
    """Replaces only the transport, and counts what arrives."""

    def __init__(self, rank, size, mail, meeting):
        super().__init__()
        self.rank, self.world_size, self._mail, self._meeting = rank, size, mail, meeting
        self.widest_gather = self.shifted_bytes = self.calls = 0
        self.neighbours = set()

    def gather(self, data):
        self._mail["all"][self.rank] = data
        self._meeting.wait(60)
        gathered = list(self._mail["all"])
        self._meeting.wait(60)
        self.widest_gather = max(self.widest_gather, *map(len, gathered))
        return gathered

    def broadcast(self, data, source):
        return self.gather(data or b"")[source]

    def shift(self, data, distance):
        ahead, behind = ((self.rank + way) % self.world_size for way in (distance, -distance))
        self._mail[self.rank, ahead].put(data)
        received = self._mail[behind, self.rank].get(timeout=60)
        self.shifted_bytes += len(received)
        self.neighbours.add(ahead)
        return received

    def _post(self, data, source, targets):
        if self.rank == source:
            for target in targets - {source}:
                self._mail[source, target].put(data.clone())
        else:
            data.copy_(self._mail[source, self.rank].get(timeout=60))
        return []


def on_ranks(size, work):
    """Returns each rank's result, and its exchange."""
    mail = collections.defaultdict(queue.SimpleQueue, all=[None] * size)
    meeting = threading.Barrier(size)
    exchanges = [ThreadExchange(rank, size, mail, meeting) for rank in range(size)]

    def run(exchange):
        def count(frame, _event, _argument):
            exchange.calls += "/src/outlast/" in frame.f_code.co_filename

        sys.settrace(count)
        try:
            return work(exchange)
        finally:
            sys.settrace(None)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, exchanges)), exchanges


def values_of(name):
    return (torch.arange(ROWS * 2).view(ROWS, 2) + sum(name.encode())).int()


def box(name, rank, size, replicas=1):
    rows = ROWS // (size // replicas)
    return Piece(name, "I32", (rows, 2), (rank % (size // replicas) * rows, 0), (ROWS, 2))


def part_of(rank, size, without=()):
    """A shard of each sharded tensor, a share of the others, and a tensor and a ZeRO shard."""
    whole = [*REPLICATED[rank::size], f"own.rank{rank}"]
    pieces = [box(name, rank, size) for name in SHARDED if (name, rank) not in without]
    pieces += [box(name, 0, 1) for name in whole]
    state = {"dict": [[index, index] for index in range(rank, 24, size)]}
    own = {
        "own": Field("value", {"tensor": whole[-1]}),
        "zero": Field(
            "optimizer", {"dict": [["state", state], ["groups", SHARDED]]}, resize="merge"
        ),
    }
    shared = {"model": Field("module", [{"tensor": name} for name in SHARDED + REPLICATED])}
    head, layout = shards.lay_out(Contents(1, 5, 0, rank, {} if rank else shared, own), pieces)
    data = (values_of(p.name)[p.origin[0] :][: p.shape[0]] for p, _ in layout.pieces)
    return bytearray(head + b"".join(each.numpy().tobytes() for each in data))


class Shard:
    """Stands for a DTensor."""

    def __init__(self, piece):
        self.piece, self.shape = piece, piece.full_shape
        self.data = torch.zeros(piece.shape, dtype=torch.int32)


@pytest.fixture(autouse=True)
def _shards_and_hosts(monkeypatch):
    monkeypatch.setattr(tensors, "local", lambda shard: shard.data)
    monkeypatch.setattr(tensors, "piece_of", lambda _, shard: shard.piece)
    monkeypatch.setattr(socket, "gethostname", lambda: str(threading.get_ident())[-12:])


def restore(reader, exchange, saved_size, replicas=1):
    rank, size = exchange.rank, exchange.world_size

    def place(piece, _device):
        where = (rank, size, replicas) if piece.name in SHARDED else (0, 1)
        return Shard(box(piece.name, *where))

    first, ours = reader.parts.contents([0, rank % saved_size])
    assert dict(first.own["zero"].tree["dict"])["state"]["dict"] == [[i, i] for i in range(24)]
    plan = LoadPlan(reader.parts.directory, place, {})
    values = plan.decode(first.shared | {"own": ours.own["own"]})
    reader.fetch(plan.reads)
    for shard in (*values["model"], values["own"]):
        (start, _), (rows, _) = shard.piece.origin, shard.piece.shape
        assert torch.equal(shard.data, values_of(shard.piece.name)[start : start + rows])


def from_memory(saved_size, size, _folder, replicas=1, without=()):
    """A node has two ranks, and the parts that they serve."""
    parts = [part_of(rank, saved_size, without) for rank in range(saved_size)]
    servers = [(part + 2) % size for part in range(saved_size)]

    def work(exchange):
        ours = [p for p in range(saved_size) if servers[p] // 2 == exchange.rank // 2]
        buffers = {part: torch.frombuffer(parts[part], dtype=torch.uint8) for part in ours}
        try:
            restore(MemoryReader(exchange, servers, buffers), exchange, saved_size, replicas)
        except CheckpointError as error:
            return str(error)

    return on_ranks(size, work)


class CountingStorage(LocalStorage):
    def __init__(self, root):
        super().__init__(root)
        self.reads = []

    def read_into(self, path, offset, buffer):
        self.reads.append(len(buffer))
        super().read_into(path, offset, buffer)


def stored(size, folder):
    storage, files = CountingStorage(folder / str(size)), {}
    for rank in range(size):
        name = shards.file_name(rank, size)
        files[name] = manifest.write_shard(storage, f"c/{name}", memoryview(part_of(rank, size)))
    manifest.write_manifest(storage, "c", CatalogEntry("c", 5, "a", "c", {}, True), files)
    return storage, sum(file.size for file in files.values())


def from_storage(saved_size, size, folder, replicas=1):
    storage, total = stored(saved_size, folder)
    outcome = on_ranks(
        size, lambda each: restore(StoredReader(each, storage, "c"), each, saved_size, replicas)
    )
    assert sum(storage.reads) <= total
    return outcome


@pytest.mark.parametrize("source", [from_memory, from_storage])
def test_with_8_times_the_ranks_each_does_little_more(source, tmp_path):
    """Were every rank to see every layout or every wish, each figure would be 8 times as large."""
    costs = []
    for saved_size, size in ((6, 4), (48, 32)):
        problems, exchanges = source(saved_size, size, tmp_path)
        assert not any(problems)
        assert max(each.widest_gather for each in exchanges) <= 24
        assert max(len(each.neighbours) for each in exchanges) < 2 * (size - 1).bit_length()
        shifted = sum(each.shifted_bytes for each in exchanges) / size
        costs.append((shifted, sum(each.calls for each in exchanges) / size))
    print(costs)
    assert costs[1][0] < 3 * costs[0][0]
    assert costs[1][1] < 2 * costs[0][1]


@pytest.mark.parametrize("source", [from_memory, from_storage])
@pytest.mark.parametrize("sizes", [(1, 3, 1), (5, 1, 1), (6, 6, 3), (3, 10, 2), (8, 5, 5)])
def test_any_number_of_ranks_and_replicas_gets_its_bytes(source, sizes, tmp_path):
    assert not any(source(*sizes[:2], tmp_path, sizes[2])[0])


def test_a_gap_in_a_tensor_is_an_error_on_all_ranks(tmp_path):
    problems, _ = from_memory(4, 4, tmp_path, without=[(SHARDED[3], 2)])
    assert problems == [f"the pieces of the tensor {SHARDED[3]} do not tile it"] * 4


def test_parts_are_read_into_memory_once_and_damage_is_found_then(tmp_path):
    def work(exchange):
        reader = StoredReader(exchange, storage, "c")
        exchange.gather(b"")
        since = len(storage.reads)
        exchange.gather(b"")
        try:
            restore(reader.into_memory(), exchange, 4)
        except CheckpointError as error:
            return str(error)
        return sum(storage.reads[since:])

    storage, total = stored(4, tmp_path)
    assert on_ranks(3, work)[0] == [total] * 3
    path = tmp_path / "4/c" / shards.file_name(2, 4)
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    assert all("is damaged" in problem for problem in on_ranks(3, work)[0])


@pytest.mark.parametrize("size", [1, 6])
def test_a_frameworks_files_are_read_once_for_all_nodes(tmp_path, monkeypatch, size):
    def work(exchange):
        target = None if exchange.rank % 2 else str(tmp_path / f"node-{exchange.rank}")
        try:
            download.download(exchange, storage, "c", target)
        except CheckpointError as error:
            return str(error)

    def contents(folder):
        return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

    monkeypatch.setattr(download, "ROUND_BYTES", 5 * 2**20)
    storage, saved = CountingStorage(tmp_path), tmp_path / "c"
    for name, length in {"model": 9 * 2**20, "empty": 0, "in/a/folder": 10}.items():
        storage.write(f"c/{name}", memoryview(os.urandom(length)))
    files = folders.checksum_and_sync(storage, "c", folders.listing(storage, "c"), ())
    manifest.write_manifest(storage, "c", CatalogEntry("c", 5, "a", "c", {}, True), files)
    (saved / "added later").write_text("text")
    storage.reads.clear()
    assert not any(on_ranks(size, work)[0])
    assert sum(storage.reads) == 9 * 2**20 + 14
    assert all(contents(tmp_path / f"node-{n}") == contents(saved) for n in range(0, size, 2))
    (saved / "in/a/folder").write_text("ten others")
    assert all("in/a/folder is damaged" in problem for problem in on_ranks(size, work)[0])
    (saved / "model").unlink()
    assert all("model is missing" in problem for problem in on_ranks(size, work)[0])


def test_a_scripts_default_device_moves_no_buffer_off_the_host():
    piece, target = box("name", 0, 1), torch.zeros(2, ROWS).t()
    with torch.device("meta"):
        assert ReadItem(0, 0, piece, target, None).buffer(on_host=True).is_cpu
        assert peer_transfer._tensor(b"bytes", 8).is_cpu


@pytest.mark.parametrize("size", [1, 2, 7])
def test_each_question_is_answered_once_for_all_that_ask_it(size):
    def work(exchange):
        def answer(asked):
            return [(exchange.rank, question, sorted(ranks)) for question, ranks in asked]

        questions = list(itertools.product(range(size), (-1, exchange.rank)))
        return ask(exchange, questions, answer, (int, tuple[int, int, list[int]]))

    for rank, answers in enumerate(on_ranks(size, work)[0]):
        pairs = [[(to, -1, list(range(size))), (to, rank, [rank])] for to in range(size)]
        assert answers == list(itertools.chain(*pairs))
