"""``--resume-from`` and ``--skip-steps``, on a run folder and with no process."""

import itertools
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Decided, Finished
from outlast.coordinator import interventions
from outlast.core import skips
from outlast.core.checkpointing import retention
from outlast.errors import CheckpointError, UsageError
from outlast.platforms.launch_builder import build_launch
from outlast.protocol.decisions import Decision
from outlast.protocol.values import SkipSteps
from outlast.storage.local import LocalStorage
from support.disk import Disk, PowerLoss
from support.stores import latest, save, take_over


def settings_of(*flags):
    return build_launch([*map(str, flags), __file__], dry_run=True).settings


def launch(root, *flags):
    store, _ = take_over(root)
    interventions.carry_out(store._journal, store, settings_of(*flags), print)
    return store


def journal_of(root):
    journal = Journal(LocalStorage(str(root)))
    journal.refresh()
    return journal


def steps(root):
    """Of the checkpoints that count, and of the undone ones."""
    _, catalog = take_over(root)
    return [e.step for e in catalog.entries], sorted(e.step for e in catalog.undone.values())


def skipped(root):
    ranges = (range(d.step, d.last_step + 1) for d in journal_of(root).decisions)
    return sorted(itertools.chain(*ranges))


@pytest.fixture
def run(tmp_path):
    store, _ = take_over(root := tmp_path / "run")
    for step in (10, 20, 30):
        save(root, store, step, step)
    return root


@pytest.fixture
def other(tmp_path):
    store, _ = take_over(root := tmp_path / "other", run_id="other")
    save(root, store, 20, 99)
    return root


@pytest.mark.parametrize(
    "place", ["10", " 010 ", "step-00000010", "run/checkpoints/step-00000010/"]
)
def test_a_run_goes_back_once_however_the_place_is_spelt(run, place, monkeypatch):
    monkeypatch.chdir(run.parent)
    store = launch(run, "--resume-from", place)
    assert (latest(run), steps(run)) == ((10, 10), ([10], [20, 30]))
    save(run, launch(run), 15, 1)
    for again in (place, 10, run / "checkpoints/step-00000010"):
        store = launch(run, "--resume-from", again)
    assert latest(run) == (15, 1)
    launch(run, "--resume-from", f"{place.rstrip()}#2")
    assert steps(run) == ([10], [15, 20, 30])
    store = launch(run)
    save(run, store, 16, 2)
    store.delete(store.catalog().entries[0])
    launch(run, "--resume-from", f"{place.rstrip()}#2")
    assert latest(run) == (16, 2)


def test_an_operator_can_return_to_the_undone_history(run):
    save(run, launch(run, "--resume-from", 10), 15, 1)
    launch(run, "--resume-from", 30)
    assert steps(run) == ([10, 20, 30], [15])


def test_a_step_that_is_saved_again_replaces_the_undone_one_and_overtakes_earlier_ones(run):
    store = launch(run, "--resume-from", 0)
    catalog = store.catalog()
    assert catalog.is_rewound
    assert not catalog.had_any
    with pytest.raises(CheckpointError, match="no checkpoint yet"):
        latest(run)
    new = save(run, store, 20, 1)
    for old in [catalog.add(new), *retention.overtaken(catalog, new, None)]:
        store.delete(old)
    assert (latest(run), steps(run)) == ((20, 1), ([20], [30]))
    assert not catalog.is_rewound
    assert not store.catalog().is_rewound
    assert sorted(path.name[-2:] for path in run.glob("*/step-*")) == ["20", "30"]


def test_a_backup_of_the_undone_history_does_not_win(run):
    store, catalog = take_over(run)
    backup = shutil.copytree(run / "checkpoints/step-00000020", run.parent / "backup")
    store.delete(catalog.entries[1])
    save(run, store, 40, 40)
    shutil.copytree(backup, run / "checkpoints/step-00000020")
    launch(run, "--resume-from", 10)
    assert steps(run) == ([10], [30, 40])


def test_a_rewind_reopens_the_run_and_drops_what_came_after(run):
    store, _ = take_over(run)
    earlier, later = Decision(7, "skip", "spike"), Decision(25, "skip", "nonfinite")
    for record in (Decided(earlier), Decided(later), Finished()):
        store._journal.append(record)
    (run / "last-snapshot/1").mkdir(parents=True)
    launch(run, "--resume-from", 20)
    journal = journal_of(run)
    assert (journal.decisions, journal.finished_at) == ([earlier], 0)
    assert not list(run.glob("last-snapshot/*"))


@pytest.mark.parametrize("place", ["", "checkpoints/step-00000020"])
def test_another_runs_checkpoint_is_copied_in_and_displaces_none(run, other, place):
    launch(run, "--resume-from", other / place)
    shutil.rmtree(other)
    launch(run, "--resume-from", other / place)
    assert (latest(run), steps(run)) == ((20, 99), ([20], [10, 20, 30]))
    launch(run, "--resume-from", "step-00000020")
    assert latest(run) == (20, 20)


def test_power_lost_at_any_operation_of_a_rewind_leaves_the_old_history_or_the_new(
    run, other, tmp_path, monkeypatch
):
    outcomes = set()
    for crash_at in itertools.count():
        disk = Disk(root := shutil.copytree(run, tmp_path / f"{crash_at}"), crash_at)
        with monkeypatch.context() as patch:
            disk.insert(patch)
            try:
                launch(root, "--resume-from", other, "--skip-steps", 21)
                crashed = False
            except PowerLoss:
                crashed = True
        for loses in ("nothing", "everything"):
            disk.reboot(after := tmp_path / f"{crash_at}-{loses}", loses)
            outcomes.add(take_over(after)[1].latest().attempt)
            launch(after, "--resume-from", other, "--skip-steps", 21)
            assert take_over(after)[1].latest().attempt == "attempt-99"
            assert (steps(after), skipped(after)) == (([20], [10, 20, 30]), [21])
        disk.release()
        if not crashed:
            break
    assert outcomes == {"attempt-30", "attempt-99"}


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--resume-from", 15], "no checkpoint of that step. It has those of 10, 20, 30"),
        (["--resume-from", "nowhere"], "nowhere does not exist"),
        (["--resume-from", "run"], "the run's own folder"),
        (["--resume-from", "run/journal"], "it has no outlast.json"),
        (["--resume-from", 20], "shard-00001-of-00002.safetensors is missing"),
        (["--resume-from", "other"], "checksum of bytes"),
        (["--skip-steps", "25-35"], "names step 25, and the run goes on from step 30"),
        (["--resume-from", 10, "--skip-steps", 10], "Go back to an earlier step"),
        (["--resume-from=-1"], "is not a step"),
        (["--skip-steps", "9-3"], "is not a list of steps"),
        (["--skip-steps", "0"], "is not a list of steps"),
        (["--resume-from", 10, "--checkpoint-dir", "out"], "saves through Outlast"),
    ],
)
def test_what_cannot_be_done_is_refused_and_changes_nothing(run, other, flags, error, monkeypatch):
    monkeypatch.chdir(run.parent)
    (run / "checkpoints/step-00000020/shard-00001-of-00002.safetensors").unlink()
    shard = other / "checkpoints/step-00000020/shard-00000-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with pytest.raises(UsageError, match=error):
        launch(run, *flags)
    assert (steps(run), skipped(run)) == (([10, 20, 30], []), [])
    assert len(list(run.glob("checkpoints/*"))) == 3


def test_the_run_remembers_skipped_steps_until_it_is_told_to_forget(run):
    save(run, launch(run, "--resume-from", 10, "--skip-steps", "11 \N{EN DASH} 13, 40,"), 12, 1)
    launch(run, "--resume-from", 10, "--skip-steps", "11-14")
    launch(run)
    assert skipped(run) == [11, 12, 13, 14, 40]
    with pytest.raises(UsageError, match="--resume-from '10#2'"):
        launch(run, "--resume-from", 10, "--skip-steps", "9-14")
    for _ in range(2):
        launch(run, "--skip-steps", "none,50")
        assert skipped(run) == [11, 12, 50]


RANGES = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 8)).map(lambda r: (r[0], sum(r))))


@given(RANGES, RANGES, st.booleans(), st.integers(0, 30))
def test_skips_change_only_the_steps_to_come_and_a_requeue_changes_nothing(
    before, asked, forget, made
):
    def covered(ranges):
        return sorted(step for first, last in ranges for step in range(first, last + 1))

    remembered = skips.changes(SkipSteps(before), [], 0).added
    changes = skips.changes(SkipSteps(asked, forget), remembered, made)
    old, new = set(covered(before)), set(covered(asked))
    assert changes.too_late == min((step for step in new - old if step <= made), default=None)
    if changes.too_late is None:
        now = [each for each in remembered if each not in changes.withdrawn] + changes.added
        stays = {step for step in old if step <= made or not forget}
        assert covered((each.step, each.last_step) for each in now) == sorted(stays | new)
        assert skips.changes(SkipSteps(asked, forget), now, made) == skips.SkipChanges([], [], None)
