"""Every way to a stored checkpoint checks its bytes, and no setting is idle in silence."""

import os
from pathlib import Path

import pytest

import kit
import outlast
from outlast import train
from outlast.core.checkpointing import unused_settings
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.checkpointing.manager import CheckpointManager
from outlast.core.context import Context
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.records import Warned
from outlast.protocol.values import Score, Settings, Validation
from support.reporting import fit, listing, loaded, report


def damage(checkpoint):
    """It keeps its size, and stays JSON."""
    file = Path(checkpoint.path, "value.json")
    file.write_text("9" * len(file.read_text()))


def test_a_worker_reads_no_damaged_checkpoint(notebook):
    def refused(read, *arguments):
        try:
            read(*arguments)
        except outlast.CheckpointError as error:
            return "value.json is damaged" in str(error)

    def function():
        checkpoint = train.get_checkpoint()
        if checkpoint is None:
            report({}, 1)
            return loaded(train.get_checkpoint())
        assert loaded(checkpoint) == 1
        damage(checkpoint)
        (listed,) = train.get_all_reported_checkpoints()
        ways = [loaded, lambda c: c.to_directory(c.path), lambda c: train.report({}, c)]
        return [refused(read, each) for each in (listed.checkpoint, checkpoint) for read in ways]

    assert fit(notebook, function).return_value == 1
    with pytest.warns(UserWarning, match="value.json is damaged"):
        result = fit(notebook, function)
    assert (result.return_value, result.checkpoint) == ([True] * 6, None)


def test_the_result_passes_over_a_damaged_latest_or_best(notebook):
    result = fit(notebook, lambda: [report({"loss": n}, n) for n in (2, 1, 3, 4)])
    (second, _), (best, _), (third, _), (latest, _) = result.best_checkpoints
    damage(best)
    os.unlink(f"{latest.path}/outlast.json")
    with pytest.raises(outlast.CheckpointError, match=r"outlast\.json is missing"):
        loaded(latest)
    with pytest.warns(UserWarning, match="value.json is damaged"):
        assert result.get_best_checkpoint("loss", "min") == second
    with pytest.warns(UserWarning, match="outlast.json is missing"):
        assert train.Result.from_path(notebook.run_dir).checkpoint == third
    with pytest.warns(UserWarning, match="passing over"):
        again = fit(notebook, lambda: None, kept=(2, "loss", "min"))
    assert [checkpoint for checkpoint, _ in again.best_checkpoints] == [third, second]


def test_a_validation_scores_no_damaged_checkpoint(notebook, capsys):
    def validate(checkpoint):
        kit.wait_for("damaged")
        return {"seen": Path(checkpoint.path, "value.json").read_text()}

    def function():
        for number in (1, 2, 3):
            report({}, number, validation=True)
        damage(train.get_all_reported_checkpoints("COMMITTED")[1].checkpoint)
        notebook.allow("damaged")
        return listing()

    config = train.ValidationConfig(validate)
    assert fit(notebook, function, validation_config=config).return_value == [
        ({"seen": "1"}, "VALIDATED"),
        ({}, "VALIDATION_FAILED"),
        ({"seen": "3"}, "VALIDATED"),
    ]
    assert "value.json is damaged" in capsys.readouterr().err


def warnings_after(entries, *, end=False, **settings):
    """The texts so far, after each commit."""
    context, catalog, said = Context(Settings(**settings), "run", 1, "node", 0), Catalog(), []
    for entry in entries:
        catalog.add(entry)
        CheckpointManager(context, catalog).prune()
        if end and entry is entries[-1]:
            unused_settings.check_at_end(context, catalog, asked_to_validate=False)
        records = [getattr(action, "record", None) for action in context.actions]
        said.append([record.text for record in records if isinstance(record, Warned)])
    return said


def entry(step, kind="files", status="committed", **metrics):
    return CatalogEntry(f"{step}", step, "", f"{step}", metrics, kind=kind, status=status)


@pytest.mark.parametrize("kind", ["state", "files"])
def test_a_score_that_names_no_metric_is_told_once_with_those_that_there_are(kind):
    entries = [entry(1, kind, loss=1, eval={"acc": 1}), entry(2, kind, other=1)]
    (first,), later = warnings_after(entries, score=Score("los", "min"))
    assert "'los'" in first
    assert first.endswith("They have eval/acc, loss")
    assert later == [first]
    for metric in ("loss", "eval/acc"):
        assert warnings_after(entries, score=Score(metric, "min"), end=True) == [[], []]


def test_a_score_may_wait_for_a_validation_until_it_decides_something():
    def counts(*entries, **more):
        options = {"score": Score("acc", "max"), "validation": Validation()} | more
        return [len(said) for said in warnings_after(entries, **options)]

    waiting = entry(1, status="pending_validation", loss=1)
    assert counts(entry(0), waiting, entry(1, status="validated", acc=1), entry(2)) == [0] * 4
    assert counts(waiting, entry(1, status="validated", accuracy=1)) == [0, 1]
    assert counts(entry(1), entry(2), keep=1) == [0, 1]
    assert counts(entry(1), entry(2), end=True) == [0, 2]  # Nor was the validator ever asked.


def test_flags_that_a_plain_script_gives_nothing_to_act_on_are_named(lab):
    script = lab.script("pass")
    said = lab.run("--keep", 2, "--score", "loss:min", script).output
    assert "--keep, --score have no effect on a script that reports no checkpoint" in said
    said = lab.run("--reopen", "--keep", 2, "--checkpoint-dir", "saves", script).output
    assert "--keep has no effect on the checkpoints that the script saves" in said


def test_a_trainers_idle_configs_are_named(notebook):
    with pytest.warns(UserWarning, match="with num_workers=0 nothing is stored"):
        fit(notebook, lambda: None, 0, kept=(2,))
    with pytest.warns(UserWarning, match="without checkpoint_score_attribute"):
        fit(notebook, lambda: None, kept=(None, None, "min"))
