"""Commits, deletions and takeovers, at the level of storage operations."""

import errno
import itertools
import os
import shutil
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.checkpoints import checksummed, shards
from outlast.checkpoints.journal.log import Fenced, Journal, JournalRecord, RunFolderGone
from outlast.checkpoints.journal.records import Resigned
from outlast.checkpoints.tiles import Tiles
from outlast.errors import CheckpointError, UsageError
from outlast.protocol.entries import CatalogEntry
from outlast.storage import local
from outlast.storage.local import LocalStorage
from support.disk import Disk, PowerLoss
from support.stores import latest, save, shard, take_over


@pytest.mark.parametrize("replayed", [False, True], ids=["a new step", "a damaged step, again"])
def test_power_lost_at_any_operation_leaves_the_old_checkpoint_or_the_new(
    tmp_path, monkeypatch, replayed
):
    start = tmp_path / "start"
    store, _ = take_over(start)
    oldest = save(start, store, 5, 1)
    save(start, store, 10, 2)
    if replayed:
        save(start, store, 20, 3)
        (start / "checkpoints/step-00000020/outlast.json").write_text("damaged")
    outcomes = set()
    for crash_at in itertools.count():
        root = shutil.copytree(start, tmp_path / f"{crash_at}")
        disk, committed, crashed = Disk(root, crash_at), False, False
        with monkeypatch.context() as patch:
            disk.insert(patch)
            try:
                store, _ = take_over(root)
                save(root, store, 20, 4, rejected=["step-00000020"] * replayed)
                committed = True
                store.delete(oldest)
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


class TwoDisks(Disk):
    """``checkpoints/`` is a file system of its own."""

    def rename(self, source, target):
        if ("/checkpoints/" in source) != ("/checkpoints/" in target):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        self.__getattr__("rename")(source, target)


@pytest.mark.parametrize("past", ["nothing", "a commit that was never renamed", "lost records"])
def test_power_lost_with_checkpoints_on_another_file_system(tmp_path, monkeypatch, past):
    start = tmp_path / "start"
    store, _ = take_over(start)
    oldest = save(start, store, 5, 1)
    save(start, store, 10, 2)
    if past == "a commit that was never renamed":
        (start / "checkpoints/step-00000010").rename(start / "staging/1-2-step-00000010")
    elif past == "lost records":
        for record in sorted(start.glob("journal/*"))[1:]:
            record.unlink()
    outcomes = set()
    for crash_at in itertools.count():
        root = shutil.copytree(start, tmp_path / f"{crash_at}")
        disk, committed, crashed = TwoDisks(root, crash_at), False, False
        with monkeypatch.context() as patch:
            disk.insert(patch)
            try:
                store, _ = take_over(root)
                save(root, store, 20, 4)
                committed = True
                store.delete(oldest)
            except PowerLoss:
                crashed = True
        assert all(path.stat().st_size for path in root.rglob("outlast.json"))  # Never half there.
        for loses in ("nothing", "data", "everything"):
            disk.reboot(after := tmp_path / f"{crash_at}-{loses}", loses)
            with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
                patch.setattr(local, "os", rebooted := TwoDisks(after, crash_at=10**6))
                found = latest(after)
                _, catalog = take_over(after)
                rebooted.release()
            assert latest(after) == found
            assert found == (20, 4) if committed else found in [(10, 2), (20, 4)]
            outcomes.add(found)
            assert not list(after.glob("staging/*"))
            assert {entry.name for entry in catalog.entries} == set(
                os.listdir(after / "checkpoints")
            )
        disk.release()
        if not crashed:
            break
    assert outcomes == {(10, 2), (20, 4)}
    assert sorted(os.listdir(root / "checkpoints")) == ["step-00000010", "step-00000020"]


@pytest.mark.parametrize("fate", ["deleted", "emptied", "an older copy"])
def test_a_leader_whose_folder_another_run_has_taken_changes_nothing_in_it(tmp_path, fate):
    root = tmp_path / "run"
    first, _ = take_over(root)
    shutil.copytree(root, tmp_path / "copy")
    entry = save(root, first, 1, 1)
    staged = first.stage("step-00000002")
    for path in root.iterdir() if fate == "emptied" else [root]:
        shutil.rmtree(path)
    if fate == "an older copy":
        (tmp_path / "copy").rename(root)
    with pytest.raises(RunFolderGone):
        save(root, first, 2, 1)
    second, _ = take_over(root, "another")
    if fate != "an older copy":  # Its journal is now as long as the first one's, and ends alike.
        save(root, second, 1, 1)
    (root / staged).mkdir(parents=True)
    before = sorted(root.rglob("*"))
    for change in (first.delete, first.amend, lambda entry: first.commit(staged, entry, {}, [])):
        with pytest.raises(RunFolderGone, match="deleted or replaced"):
            change(entry)
    with pytest.raises(RunFolderGone):
        first.discard(staged)
    assert sorted(root.rglob("*")) == before


def run_of_three(root):
    """Steps 2, 3 and 4 are left. The journal has a leader, four commits and a deletion."""
    store, _ = take_over(root)
    entries = [save(root, store, step, step) for step in (1, 2, 3, 4)]
    store.delete(entries[0])
    return sorted(root.glob("journal/*"))


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("kept", range(5))
def test_checkpoints_whose_records_are_lost_still_count(tmp_path, kept, harm):
    for record in run_of_three(tmp_path)[kept:]:
        harm(record)
    with warnings.catch_warnings(record=True, action="always") as said:
        assert latest(tmp_path) == (4, 4)
    if kept > 1:
        assert "has no record of checkpoints/step-0" in str(said[-1].message)
    for _ in range(2):
        store, catalog = take_over(tmp_path)
        assert [entry.step for entry in catalog.entries] == [2, 3, 4]
    assert not store.remarks


def test_a_report_whose_commit_record_is_lost_is_not_taken_for_debris(tmp_path):
    store, _ = take_over(tmp_path)
    for step, name in enumerate(["b", "a"], 1):
        folder = store.reserve(name)
        store.commit(folder, CatalogEntry(name, step, str(step), folder, kind="files"), {}, [])
    max(tmp_path.glob("journal/*")).unlink()
    assert [entry.name for entry in take_over(tmp_path)[1].entries] == ["b", "a"]


def test_a_checkpoint_that_is_not_the_runs_newest_is_named_and_left_alone(tmp_path):
    root = tmp_path / "run"
    store, _ = take_over(root)
    old, damaged = save(root, store, 1, 1), save(root, store, 9, 9)
    save(root, store, 2, 2, rejected=[damaged.name])
    shutil.copytree(root / old.folder, tmp_path / "backup")
    shutil.copytree(root / damaged.folder, root / "checkpoints/mine")
    store.delete(old)
    journal = Journal(LocalStorage(str(root)))
    journal.refresh()
    journal.append(Resigned(75))
    shutil.copytree(tmp_path / "backup", root / old.folder)
    store, catalog = take_over(root)
    assert [entry.step for entry in catalog.entries] == [2]
    (remark,) = store.remarks
    assert f"{old.folder}, checkpoints/mine, {damaged.folder}" in remark
    assert "give its path to --resume-from" in remark
    assert len(os.listdir(root / "checkpoints")) == 4
    (root / "checkpoints/step-00000002/outlast.json").write_text("damaged")
    with pytest.raises(CheckpointError, match=f"does not list {old.folder}"):
        latest(root)


def test_another_runs_checkpoint_does_not_take_the_place_of_a_runs_own(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    save(ours, take_over(ours)[0], 1, 1)
    entry = save(theirs, take_over(theirs, run_id="another")[0], 7, 7)
    shutil.copytree(theirs / entry.folder, ours / entry.folder)
    with pytest.warns(UserWarning, match=f"does not list {entry.folder}"):
        assert latest(ours) == (1, 1)
    assert take_over(ours)[1].latest().step == 1


def test_two_runs_cannot_link_to_one_folder_of_checkpoints(tmp_path):
    (tmp_path / "big").mkdir()
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "checkpoints").symlink_to(tmp_path / "big")
    save(tmp_path / "one", take_over(tmp_path / "one")[0], 7, 7)
    with pytest.raises(UsageError, match="each would delete the other's"):
        take_over(tmp_path / "two", run_id="another")
    shutil.rmtree(tmp_path / "one")
    assert take_over(tmp_path / "two", run_id="another")[1].latest().step == 7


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
    store, _ = take_over(tmp_path)
    save(tmp_path, store, 1, 1)
    foreign = ["checkpoints/mine/a", "checkpoints/step-00000009/a", "staging/notes/a", "a"]
    for path in [*foreign, f"{store.stage('step-00000002')}/a"]:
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
            with pytest.raises((CheckpointError, UserWarning), match=path.name):
                latest(tmp_path)
        path.write_bytes(good)
    assert latest(tmp_path) == (1, 1)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checksummed, "FORMAT_VERSION", checksummed.FORMAT_VERSION + 1)
        save(tmp_path, take_over(tmp_path)[0], 1, 1)
    with pytest.raises(UsageError, match="Upgrade Outlast"):
        latest(tmp_path)


def test_a_newer_release_deposes_a_leader_and_no_older_one_reads_past_it(tmp_path, monkeypatch):
    take_over(tmp_path)
    journal = Journal(LocalStorage(str(tmp_path)))
    journal.refresh()
    with monkeypatch.context() as patch:
        patch.setattr(checksummed, "FORMAT_VERSION", checksummed.FORMAT_VERSION + 1)
        take_over(tmp_path)
    assert journal.deposed()
    for _ in range(2):
        with pytest.raises(UsageError, match="Upgrade Outlast"):
            journal.refresh()


def test_a_newer_shard_is_refused_whatever_its_fields_are():
    data, _ = shards.header([], {"outlast": '{"version": 1000}'})
    with pytest.raises(checksummed.NewerFormat, match="Upgrade Outlast"):
        shards.read_layout(lambda start, length: data[start : start + length], "file")


@given(st.binary(max_size=40), st.integers(0, 300), st.integers(0, 40))
def test_mangled_bytes_give_an_error_and_nothing_else(noise, at, cut):
    good = shard(1, 1)
    data = good[:at] + noise + good[at + cut :]
    try:
        layout = shards.read_layout(lambda start, length: data[start : start + length], "file")
    except (CheckpointError, checksummed.NewerFormat):
        layout = None
    assert layout is None or layout.size_bytes > 100
    with pytest.raises(CheckpointError):
        checksummed.decode(data, JournalRecord, "file")


@pytest.mark.parametrize("boxes", [[(0, 2), (2, 0), (2, 2)], [(0, 2), (1, 2)], [(0, 2)]])
def test_pieces_must_cover_their_tensor_once(boxes):
    pieces = [shards.Piece("t", "U8", (size,), (start,), (4,)) for start, size in boxes]
    tiles = Tiles(shards.lay_out(shards.Contents(1, 0, 0, 0), [piece])[1] for piece in pieces)
    if len(boxes) == 3:
        assert len(tiles.of("t")) == 3
    else:
        with pytest.raises(CheckpointError, match="do not tile"):
            tiles.of("t")
