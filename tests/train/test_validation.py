"""Validations: in the background, ranking anew, failing, and surviving a restart."""

import os
import shutil
import subprocess

import pytest

import kit
from outlast import train
from outlast.train import CheckpointConsistencyMode as Consistency
from outlast.train import ValidationConfig, ValidationTaskConfig
from support.reporting import fit, listing, loaded, rank, report
from support.runs import ROOT, is_alive
from support.training import trainer


def asking(**kwargs):
    return {"validation": ValidationTaskConfig(kwargs)}


def test_it_runs_beside_training_with_the_reports_kwargs_over_the_defaults(notebook):
    def validate(checkpoint, a, b):
        kit.wait_for("trained on")
        return {"seen": [loaded(checkpoint), a, b], "own process": os.getpid()}

    def function():
        report({"n": 1}, "one", validation=True)
        report({"n": 2}, "two", **(asking(b="given") if rank() == 1 else {}))
        pending = [({"n": 1}, "PENDING_VALIDATION"), ({"n": 2}, "PENDING_VALIDATION")]
        assert listing(consistency_mode=Consistency.COMMITTED) == pending
        assert listing(timeout_s=0.1) == pending
        train.report({})
        notebook.allow("trained on")
        return os.getpid(), listing()

    config = ValidationConfig(validate, ValidationTaskConfig({"a": "default", "b": "default"}))
    pid, found = fit(notebook, function, 2, validation_config=config).return_value
    assert [(m["n"], m["seen"], status) for m, status in found] == [
        (1, ["one", "default", "default"], "VALIDATED"),
        (2, ["two", "default", "given"], "VALIDATED"),
    ]
    assert len({pid, *(metrics["own process"] for metrics, _ in found)}) == 3


def test_asking_needs_a_checkpoint_and_a_validator(notebook):
    def function():
        with pytest.raises(
            ValueError, match=r"^Validation requires a checkpoint to be provided\.$"
        ):
            train.report({}, validation=True)
        with pytest.raises(ValueError, match="validation_config"):
            report({}, validation=True)
        return listing()

    assert fit(notebook, function).return_value == []


def test_the_result_ranks_the_checkpoint_anew(notebook):
    def function():
        report({"score": 1})
        report({"score": 3})
        report({"score": 2}, validation=True)

    config = ValidationConfig(lambda checkpoint: {"score": 5})
    result = fit(notebook, function, kept=(2, "score"), validation_config=config)
    assert [metrics for _, metrics in result.best_checkpoints] == [{"score": 3}, {"score": 5}]
    assert len(notebook.checkpoints()) == 2


def test_one_that_awaits_validation_is_never_deleted(notebook):
    def validate(checkpoint):
        kit.wait_for("reported")
        return {"score": loaded(checkpoint)}

    def function():
        for score in (7, 9, 8):
            report({"score": 0}, score, validation=True)
        for score in (1, 2):
            report({"score": score})
        before = listing(consistency_mode=Consistency.COMMITTED)
        notebook.allow("reported")
        return [[metrics["score"] for metrics, _ in found] for found in (before, listing())]

    result = fit(
        notebook, function, kept=(1, "score"), validation_config=ValidationConfig(validate)
    )
    assert result.return_value == [[0, 0, 0, 2], [9, 2]]


def test_failures_and_timeouts_spare_the_run_and_are_as_they_were_after_a_resume(notebook, capsys):
    def validate(checkpoint, how):
        if how == "hangs":
            child = subprocess.Popen(
                ["sh", "-c", "trap '' TERM; sleep 1000"], start_new_session=True
            )
            kit.note("hanging", child=child.pid)
            kit.sleep_for_ever()
        if how == "raises":
            raise KeyError("no such split")
        if how == "works":
            note = notebook.notes("hanging")[0]
            return {"left": [is_alive(note["pid"]), is_alive(note["child"])]}
        return "not a dict"

    def function():
        report({"n": 0})
        report({"n": 1}, **asking(how="raises"))
        report({"n": 2}, validation=ValidationTaskConfig({"how": "hangs"}, timeout_s=5))
        report({"n": 3}, **asking(how="returns a string"))
        report({"n": 4}, **asking(how="works"))
        return listing()

    expected = [
        ({"n": 0}, "COMMITTED"),
        ({"n": 1}, "VALIDATION_FAILED"),
        ({"n": 2}, "VALIDATION_TIMEOUT"),
        ({"n": 3}, "VALIDATION_FAILED"),
        ({"n": 4, "left": [False, False]}, "VALIDATED"),
    ]
    config = ValidationConfig(validate)
    assert fit(notebook, function, validation_config=config).return_value == expected
    assert "is not validated: KeyError: 'no such split'" in capsys.readouterr().err
    assert fit(notebook, listing).return_value == expected
    assert fit(notebook, listing, validation_config=config).return_value == expected


@pytest.mark.parametrize(
    ("fault", "options", "tries", "status"),
    [
        ("raises", {}, 1, "VALIDATION_FAILED"),
        ("raises", {"max_retries": 2, "retry_exceptions": True}, 3, "VALIDATED"),
        ("raises", {"max_retries": 1, "retry_exceptions": [LookupError]}, 2, "VALIDATION_FAILED"),
        ("raises", {"retry_exceptions": [OSError]}, 1, "VALIDATION_FAILED"),
        ("raises", {"ray_remote_kwargs": {"retry_exceptions": [KeyError]}}, 3, "VALIDATED"),
        ("dies", {}, 3, "VALIDATED"),
        ("dies", {"ray_remote_kwargs": {"max_retries": 0}}, 1, "VALIDATION_FAILED"),
    ],
)
def test_retries(notebook, fault, options, tries, status):
    def validate(checkpoint):
        kit.note("try")
        if kit.once("first") or kit.once("second"):
            raise kit.die() if fault == "dies" else KeyError("not yet")
        return {}

    def function():
        report({}, validation=True)
        return listing()

    result = fit(notebook, function, validation_config=ValidationConfig(validate, **options))
    assert (len(notebook.notes("try")), result.return_value) == (tries, [({}, status)])


def test_pending_validations_are_stored_before_a_failure_is_raised(notebook):
    def validate(checkpoint):
        notebook.wait_for_events("worker_failed")
        return {"score": loaded(checkpoint)}

    def function():
        report({}, 1, validation=True)
        report({}, 2, validation=True)
        raise RuntimeError("diverged")

    with pytest.raises(train.WorkerGroupError, match="diverged"):
        fit(notebook, function, validation_config=ValidationConfig(validate))
    expected = [({"score": 1}, "VALIDATED"), ({"score": 2}, "VALIDATED")]
    assert fit(notebook, listing).return_value == expected


def test_state_checkpoints_get_the_same_validation(lab):
    judge = """
        import outlast
        def judge(checkpoint):
            return {"distance": abs(outlast.load(checkpoint.path)["step"] - 4)}
    """
    flags = ["--checkpoint-every", 2, "--keep", 1, "--score", "distance:min"]
    flags += ["--validate", f"{lab.script(judge, 'judging.py')}:judge"]
    lab.run("--nproc-per-node", 2, *flags, *trainer(steps=10))
    validated = lab.events("checkpoint_validated", status="validated")
    assert len(validated) == len(lab.events("checkpoint_committed")) >= 3
    # A busy machine may skip step 4, and of steps 2 and 6 the newer then wins.
    best = min(reversed(validated), key=lambda event: event["metrics"]["distance"])["name"]
    assert lab.checkpoints() == sorted({best, *(event["name"] for event in validated[-2:])})
    mixed = lab.script("from outlast import train; train.report({})")
    assert "checkpoints of a State" in lab.run("--reopen", mixed, code=2).output


@pytest.mark.parametrize(
    "stored", sorted(ROOT.glob("tests/fixtures/reports-v*")), ids=lambda p: p.name
)
def test_a_stored_run_of_each_format_resumes_with_its_validations(notebook, stored):
    shutil.copytree(stored, notebook.run_dir)

    def function():
        return os.listdir(f"{train.get_checkpoint().to_directory('copy')}/ranks"), listing()

    config = ValidationConfig(lambda checkpoint, k: {"score": k})
    files, found = fit(notebook, function, validation_config=config).return_value
    assert sorted(files) == ["0.txt", "1.txt"]
    assert all(metrics["nested"] == {"loss": float("inf")} for metrics, _ in found)
    assert [(metrics["n"], metrics.get("score"), status) for metrics, status in found] == [
        (1, None, "COMMITTED"),
        (2, 0.5, "VALIDATED"),
        (3, None, "VALIDATION_FAILED"),
        (4, "stuck", "VALIDATED"),
    ]
