"""Commits, deletions and takeovers, at the level of storage operations."""

import itertools
import shutil
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.checkpoints import local, sealed, shards
from outlast.checkpoints.finding import read_latest
from outlast.checkpoints.journal import Fenced, Journal, JournalRecord, Leader
from outlast.checkpoints.ledger import Ledger
from outlast.checkpoints.local import LocalStorage
from outlast.checkpoints.manifest import write_shard
from outlast.checkpoints.tiles import Tiles
from outlast.core.catalog import Entry, checkpoint_name
from outlast.errors import CheckpointError, UsageError
from support.disk import Disk, PowerLoss


def take_over(root):
    journal = Journal(LocalStorage(str(root)))
    journal.refresh()
    journal.append(Leader(run_id="run", node="n", host="h", pid=1, machine="", job="", lease_s=1))
    ledger = Ledger(journal)
    return ledger, ledger.recover()


def shard(step, fill):
    piece = shards.Piece("t", "U8", (100,), (0,), (100,))
    head, _ = shards.lay_out(shards.Contents(1, step, 0, 0), [piece])
    return head + bytes([fill]) * 100


def save(root, ledger, step, fill, rejected=()):
    name = checkpoint_name(step)
    staged, storage = ledger.stage(name), LocalStorage(str(root))
    files = {
        file: write_shard(storage, f"{staged}/{file}", memoryview(shard(step, fill)))
        for file in (shards.file_name(part, 2) for part in range(2))
    }
    entry = Entry(name, step, f"attempt-{fill}", f"checkpoints/{name}")
    ledger.commit(staged, entry, files, list(rejected))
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


@pytest.mark.parametrize("replayed", [False, True], ids=["a new step", "a damaged step, again"])
def test_power_lost_at_any_operation_leaves_the_old_checkpoint_or_the_new(
    tmp_path, monkeypatch, replayed
):
    start = tmp_path / "start"
    ledger, _ = take_over(start)
    oldest = save(start, ledger, 5, 1)
    save(start, ledger, 10, 2)
    if replayed:
        save(start, ledger, 20, 3)
        (start / "checkpoints/step-00000020/outlast.json").write_text("damaged")
    outcomes = set()
    for crash_at in itertools.count():
        root = shutil.copytree(start, tmp_path / f"{crash_at}")
        disk, committed, crashed = Disk(root, crash_at), False, False
        with monkeypatch.context() as patch:
            patch.setattr(local, "os", disk)
            patch.setattr(local, "shutil", disk)
            try:
                ledger, _ = take_over(root)
                save(root, ledger, 20, 4, rejected=["step-00000020"] * replayed)
                committed = True
                ledger.delete(oldest)
            except PowerLoss:
                crashed = True
        for loses in ("nothing", "data", "everything"):
            disk.reboot(after := tmp_path / f"{crash_at}-{loses}", loses)
            with warnings.catch_warnings(action="ignore" if replayed else "error"):
                found = latest(after)
                _, catalog = take_over(after)
                assert latest(after) == found
            assert found == (20, 4) if committed else found in [(10, 2), (20, 4)]
            outcomes.add(found)
            assert not list(after.glob("staging/*"))
            assert {entry.name for entry in catalog.entries} == {
                p.name for p in after.glob("checkpoints/*")
            }
            assert any(after.glob("aside/*")) == (replayed and found == (20, 4))
        disk.release()
        if not crashed:
            break
    assert crash_at > 25
    assert outcomes == {(10, 2), (20, 4)}


def test_a_deposed_leader_can_neither_commit_nor_delete(tmp_path):
    old, _ = take_over(tmp_path)
    first = save(tmp_path, old, 1, 1)
    new, _ = take_over(tmp_path)
    save(tmp_path, new, 2, 2)
    with pytest.raises(Fenced):
        save(tmp_path, old, 2, 3)
    with pytest.raises(Fenced):
        old.delete(first)
    assert latest(tmp_path) == (2, 2)
    assert (tmp_path / first.folder).exists()


def test_tidying_up_removes_only_its_own_debris(tmp_path):
    ledger, _ = take_over(tmp_path)
    save(tmp_path, ledger, 1, 1)
    foreign = ["checkpoints/mine/a", "checkpoints/step-00000009/a", "staging/notes/a", "a"]
    for path in [*foreign, f"{ledger.stage('step-00000002')}/a"]:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    take_over(tmp_path)
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("a")} == set(foreign)


def test_a_checkpoint_copied_into_an_empty_run_is_adopted(tmp_path):
    save(tmp_path / "one", take_over(tmp_path / "one")[0], 7, 1)
    shutil.copytree(tmp_path / "one/checkpoints", tmp_path / "two/checkpoints")
    assert take_over(tmp_path / "two")[1].latest().step == 7


def test_every_flipped_bit_in_a_checkpoint_or_its_record_is_noticed(tmp_path):
    save(tmp_path, take_over(tmp_path)[0], 1, 1)
    for path in [*tmp_path.glob("checkpoints/*/*"), tmp_path / "journal/0000000002.json"]:
        good = path.read_bytes()
        for at in range(len(good.rstrip(b"\n"))):
            path.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :])
            with pytest.raises(CheckpointError, match=path.name):
                latest(tmp_path)
        path.write_bytes(good)
    assert latest(tmp_path) == (1, 1)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sealed, "FORMAT_VERSION", 2)
        save(tmp_path, take_over(tmp_path)[0], 1, 1)
    with pytest.raises(UsageError, match="Upgrade Outlast"):
        latest(tmp_path)


def test_a_newer_release_deposes_a_leader_and_no_older_one_reads_past_it(tmp_path, monkeypatch):
    take_over(tmp_path)
    journal = Journal(LocalStorage(str(tmp_path)))
    journal.refresh()
    with monkeypatch.context() as patch:
        patch.setattr(sealed, "FORMAT_VERSION", 2)
        take_over(tmp_path)
    assert journal.deposed()
    for _ in range(2):
        with pytest.raises(UsageError, match="Upgrade Outlast"):
            journal.refresh()


def test_a_newer_shard_is_refused_whatever_its_fields_are():
    data, _ = shards.header([], {"outlast": '{"version": 2}'})
    with pytest.raises(sealed.NewerFormat, match="Upgrade Outlast"):
        shards.read_layout(lambda start, length: data[start : start + length], "file")


@given(st.binary(max_size=40), st.integers(0, 300), st.integers(0, 40))
def test_mangled_bytes_give_an_error_and_nothing_else(noise, at, cut):
    good = shard(1, 1)
    data = good[:at] + noise + good[at + cut :]
    try:
        layout = shards.read_layout(lambda start, length: data[start : start + length], "file")
    except (CheckpointError, sealed.NewerFormat):
        layout = None
    assert layout is None or layout.size_bytes > 100
    with pytest.raises(CheckpointError):
        sealed.unseal(data, JournalRecord, "file")


@pytest.mark.parametrize("boxes", [[(0, 2), (2, 0), (2, 2)], [(0, 2), (1, 2)], [(0, 2)]])
def test_pieces_must_cover_their_tensor_once(boxes):
    pieces = [shards.Piece("t", "U8", (size,), (start,), (4,)) for start, size in boxes]
    tiles = Tiles(shards.lay_out(shards.Contents(1, 0, 0, 0), [piece])[1] for piece in pieces)
    if len(boxes) == 3:
        assert len(tiles.of("t")) == 3
    else:
        with pytest.raises(CheckpointError, match="do not tile"):
            tiles.of("t")
