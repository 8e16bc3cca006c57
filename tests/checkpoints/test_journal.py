"""Summaries bound the journal, and change nothing that a reader or a rival finds."""

import dataclasses
import itertools
import shutil

import pytest

from outlast.checkpoints.journal import log
from outlast.checkpoints.journal.log import Fenced, Journal, RunFolderGone
from outlast.checkpoints.journal.records import Decided, Leader, Rewound
from outlast.checkpoints.journal.state import JournalState
from outlast.protocol.decisions import Decision
from outlast.protocol.entries import Rewind
from outlast.storage.local import LocalStorage
from support.disk import Disk, PowerLoss
from support.runs import ROOT
from support.stores import latest, save, take_over

RIVAL = Leader(run_id="run", node="rival", host="h", pid=2, machine="", job="", lease_s=1)


@pytest.fixture(autouse=True)
def _frequent_summaries(monkeypatch):
    monkeypatch.setattr(log, "SUMMARY_EVERY", 6)


def reader(root):
    journal = Journal(LocalStorage(str(root)))
    journal.refresh()
    return journal


def state(journal):
    return {field.name: getattr(journal, field.name) for field in dataclasses.fields(JournalState)}


def train(root, store, steps):
    for step in steps:
        save(root, store, step, step)
        for old in store.catalog().entries[:-2]:
            store.delete(old)
        store._journal.summarize_if_due()


def records(root):
    return sorted((root / "journal").iterdir())


def test_the_journal_stays_short_and_every_reader_finds_the_leaders_state(tmp_path):
    store, _ = take_over(tmp_path)
    train(tmp_path, store, [1, 200])
    store._journal.append(Decided(Decision(1, "skip", "spike", samples=(3, 4))))
    store._journal.append(Rewound(Rewind(1, ["step-00000001"])))
    follower = reader(tmp_path)
    train(tmp_path, store, range(2, 40))
    assert len(records(tmp_path)) <= 2 * 7 + 1
    follower.require_same_run()
    follower.refresh()
    assert state(follower) == state(reader(tmp_path)) == state(store._journal)
    assert (follower.damage, list(follower.undone)) == ([], ["step-00000200"])
    shutil.rmtree(tmp_path / "journal")
    with pytest.raises(RunFolderGone):
        follower.require_same_run()


def test_neither_a_deposed_leader_nor_a_standby_that_is_far_behind_can_append(tmp_path):
    deposed, _ = take_over(tmp_path)
    train(tmp_path, deposed, [1])
    store, _ = take_over(tmp_path, "successor")
    standby = reader(tmp_path)
    train(tmp_path, store, range(2, 20))
    assert not (tmp_path / f"journal/{standby.length + 1:010}.json").exists()
    assert deposed._journal.deposed()
    with pytest.raises(Fenced):
        save(tmp_path, deposed, 50, 50)
    with pytest.raises(Fenced):
        standby.append(RIVAL)
    standby.refresh()
    assert state(standby) == state(reader(tmp_path)) == state(store._journal)
    standby.append(RIVAL)


def test_a_reader_lists_again_if_records_are_removed_while_it_reads(tmp_path, monkeypatch):
    store, _ = take_over(tmp_path)
    train(tmp_path, store, [1, 2])
    slow = Journal(LocalStorage(str(tmp_path)))
    listings = [slow.storage.names("journal")]
    names = slow.storage.names
    monkeypatch.setattr(slow.storage, "names", lambda f: listings.pop() if listings else names(f))
    train(tmp_path, store, range(3, 20))
    slow.refresh()
    assert state(slow) == state(store._journal)


def test_a_damaged_summary_loses_nothing(tmp_path):
    store, _ = take_over(tmp_path)
    train(tmp_path, store, range(1, 20))
    summaries = [path for path in records(tmp_path) if b'"summary"' in path.read_bytes()]
    assert len(summaries) == 2
    for path in summaries:
        good = path.read_bytes()
        path.write_bytes(good[:-9])
        assert reader(tmp_path).entries == store._journal.entries
        path.write_bytes(good)


def test_power_lost_at_any_operation_of_a_summary_loses_nothing(tmp_path, monkeypatch):
    store, _ = take_over(start := tmp_path / "start")
    train(start, store, range(1, 8))
    for step in range(8, 14):
        save(start, store, step, step)
    for _ in range(12):
        store._journal.append(Decided(Decision(1, "redo", "spike")))
    for crash_at in itertools.count():
        disk, crashed = (
            Disk(root := shutil.copytree(start, tmp_path / f"{crash_at}"), crash_at),
            False,
        )
        with monkeypatch.context() as patch:
            disk.insert(patch)
            try:
                reader(root).summarize_if_due()
            except PowerLoss:
                crashed = True
        for loses in ("nothing", "data", "everything"):
            disk.reboot(after := tmp_path / f"{crash_at}-{loses}", loses)
            assert (latest(after), reader(after).entries) == ((13, 13), store._journal.entries)
        disk.release()
        if not crashed:
            break
    assert records(root)[1].name > records(start)[1].name


@pytest.mark.parametrize("source", ["its records", "its summary"])
def test_the_stored_journal_of_version_2_opens_whole(tmp_path, source):
    root = shutil.copytree(ROOT / "tests/fixtures/run-v2", tmp_path / "run")
    *earlier, summary = records(root)
    for path in [summary] if source == "its records" else earlier:
        path.unlink()
    journal = reader(root)
    assert (journal.damage, journal.has_finished, journal.term) == ([], True, 12)
    assert [entry.step for entry in journal.entries.values()] == [1, 2]
    assert [entry.step for entry in journal.line_to(journal.undone["step-00000003"])] == [1, 3]
    assert [request.place for request in journal.resume_requests] == ["1"]
    assert journal.decisions == [Decision(90, "skip", "operator", steps=6)]
    assert [entry.name for entry in journal.quarantine.values()] == ["b"]
    assert [each.strike.symptom for each in journal.strikes] == ["SIGSEGV"]
    assert journal.hang_lessons.short_s == 90
