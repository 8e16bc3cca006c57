"""``DataParallelTrainer`` and ``TorchTrainer``: results, failures, resuming and stopping."""

import os
import shutil
import signal
import sys
import threading

import pytest

import kit
import outlast
from outlast import train
from outlast.protocol.agent_messages import Dismiss
from outlast.protocol.values import ExitCode
from outlast.train.launch.agent_process import AgentResult
from support.reporting import fit, listing, loaded, rank, report
from support.runs import ROOT, is_alive, wait_until


def test_every_config_is_optional_and_closures_work(notebook):
    secret = {"word": "closure"}
    result = train.DataParallelTrainer(lambda: (secret["word"], os.getpid())).fit()
    assert result.return_value[0] == "closure"
    assert result.return_value[1] != os.getpid()
    assert (result.checkpoint, result.metrics, result.error) == (None, None, None)
    assert result.best_checkpoints == []
    assert os.path.dirname(result.path) == str(notebook.folder / "outlast-runs")
    assert train.DataParallelTrainer(lambda config: config).fit().return_value == {}
    assert train.RunConfig("first").name == "first"


def test_the_result_has_the_latest_the_best_and_rank_zeros_value(notebook, capsys):
    def function(config):
        context = train.get_context()
        for score in config["scores"]:
            report({"eval": {"loss": score}, "rank": rank()}, score)
        print("said by a worker")
        sizes = context.get_world_size(), context.get_local_world_size()
        places = context.get_local_rank(), context.get_node_rank()
        return rank(), sizes, places, context.get_experiment_name()

    config = {"scores": [3, 1, 2, 9]}
    result = fit(notebook, function, 2, kept=(2, "eval/loss", "min"), train_loop_config=config)
    assert result.return_value == (0, (2, 2), (0, 0), "run")
    assert result.path == str(notebook.run_dir)
    assert (loaded(result.checkpoint), result.metrics) == (9, {"eval": {"loss": 9}, "rank": 0})
    assert [loaded(checkpoint) for checkpoint, _ in result.best_checkpoints] == [2, 1]
    assert loaded(result.get_best_checkpoint("eval/loss", "max")) == 9
    assert len(notebook.checkpoints()) == 3
    assert "said by a worker" in capsys.readouterr().out
    stored = train.Result.from_path(notebook.run_dir).best_checkpoints
    assert [loaded(checkpoint) for checkpoint, _ in stored] == [1, 2, 9]


def test_a_return_value_that_went_with_its_ray_node_is_not_missed_silently(notebook, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/reports-v1", notebook.run_dir)
    survivor = AgentResult(Dismiss(ExitCode.FINISHED, ""))
    monkeypatch.setattr(train.DataParallelTrainer, "_run", lambda *_: [survivor])
    with pytest.warns(UserWarning, match="rank 0's node was lost"):
        assert fit(notebook, len, engine="ray").checkpoint


def test_with_no_score_all_are_kept_in_report_order(notebook):
    result = fit(notebook, lambda: [report({"n": n}) for n in (5, 4, 6, 1, 2)])
    assert [metrics["n"] for _, metrics in result.best_checkpoints] == [5, 4, 6, 1, 2]


def test_a_torch_trainer_has_a_process_group_and_rays_helpers(notebook):
    def function():
        import torch

        from outlast.train.torch import get_device, prepare_data_loader, prepare_model

        model = prepare_model(torch.nn.Linear(1, 1, bias=False))
        loader = prepare_data_loader(torch.utils.data.DataLoader(torch.arange(8.0)[:, None], 4))
        (batch,) = loader
        with pytest.raises(ValueError, match="own sampler"):
            prepare_data_loader(torch.utils.data.DataLoader([1], batch_sampler=[[0]]))
        model(batch).sum().backward()
        return batch.flatten().tolist(), model.module.weight.grad.item(), get_device().type

    result = fit(notebook, function, 2, kind=train.TorchTrainer)
    assert result.return_value == ([0, 2, 4, 6], 28 / 2, "cpu")


def test_a_workers_error_comes_back_as_itself(notebook, capsys):
    class Peculiar(Exception):
        pass

    def function():
        report({"n": 1})
        if rank() == 1:
            raise Peculiar("out of patience", 7)
        train.report({})

    with pytest.raises(train.WorkerGroupError, match="out of patience") as caught:
        fit(notebook, function, 2)
    error = caught.value
    assert list(error.worker_failures) == [1]
    assert isinstance(error.worker_failures[1], Peculiar)
    assert error.worker_failures[1].args == ("out of patience", 7)
    assert 'raise Peculiar("out of patience", 7)' in str(error)
    for text in (str(error), capsys.readouterr().err):
        assert "max_failures is 0" in text
        assert "The same run resumes" in text
        assert "--max-restarts" not in text
    assert (error.result.error, error.result.metrics) == (error, {"n": 1})


def test_a_death_or_an_exception_that_cannot_travel_is_still_named(notebook):
    with pytest.raises(train.WorkerGroupError) as caught:
        fit(notebook, lambda: kit.die() if rank() else train.report({}), 2)
    assert "was killed by SIGKILL" in str(caught.value.worker_failures[1])

    def function():
        raise KeyError("holds a lock", threading.Lock())

    with pytest.raises(train.WorkerGroupError) as caught:
        fit(notebook, function)
    assert "holds a lock" in str(caught.value.worker_failures[0])


def counting():
    """Counts to 6 with a checkpoint each. Rank 1 raises after 2, and is killed after 4."""
    checkpoint = train.get_checkpoint()
    start = loaded(checkpoint) if checkpoint else 0
    kit.note("start", at=start, size=train.get_context().get_world_size())
    for number in range(start + 1, 7):
        report({"n": number}, number, checkpoint_dir_name=f"n{number}")
        if rank() == 1 and number == 2:
            raise RuntimeError("first")
        if rank() == 1 and number == 4:
            kit.die()


def test_max_failures_restarts_from_the_latest_checkpoint(notebook):
    result = fit(notebook, counting, 2, failures=2)
    assert [note["at"] for note in notebook.notes("start", rank=0)] == [0, 2, 4]
    assert len(notebook.notes("fault")) == 1
    assert notebook.checkpoints() == [f"n{number}" for number in range(1, 7)]
    assert loaded(result.checkpoint) == 6
    assert [event["step"] for event in notebook.events("recovered")] == [3, 5]


def test_past_max_failures_the_last_failure_is_the_one_raised(notebook):
    with pytest.raises(train.WorkerGroupError, match="first failure") as caught:
        fit(notebook, counting, 2, failures=1)
    assert "SIGKILL" in str(caught.value.worker_failures[1])


def test_a_range_of_workers_goes_on_without_one_that_died(notebook):
    result = fit(notebook, counting, (2, 3), failures=1)
    starts = [(note["at"], note["size"]) for note in notebook.notes("start", rank=0)]
    assert starts == [(0, 3), (2, 3), (4, 2)]
    assert loaded(result.checkpoint) == 6


def test_the_error_is_the_last_launchs_also_after_going_on_with_fewer(notebook):
    def function():
        if train.get_context().get_world_size() == 1:
            raise KeyError("alone")
        if rank() == 1:
            kit.wait_for("handling")
            kit.die()
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        kit.once("handling")
        kit.sleep_for_ever()

    with pytest.raises(train.WorkerGroupError, match="alone") as caught:
        fit(notebook, function, (1, 2))
    assert len(notebook.notes("fault")) == 1
    assert repr(caught.value.worker_failures) == "{0: KeyError('alone')}"


def test_no_workers_means_this_process(notebook):
    def function(config):
        context = train.get_context()
        assert isinstance(context, train.LocalTrainContext)
        assert (context.get_world_size(), context.get_world_rank()) == (1, 0)
        assert train.get_checkpoint() is None
        train.report({"n": config["n"]}, train.Checkpoint(notebook.folder))
        assert train.get_checkpoint() == train.Checkpoint(notebook.folder)
        assert train.get_all_reported_checkpoints() == []
        with pytest.raises(RuntimeError, match="num_workers=0"):
            context.get_storage()
        return os.getpid()

    result = fit(notebook, function, 0, train_loop_config={"n": 3})
    assert (result.return_value, result.metrics, result.path) == (os.getpid(), {"n": 3}, None)
    assert result.checkpoint == train.Checkpoint(notebook.folder)
    assert not notebook.run_dir.exists()
    with pytest.raises(RuntimeError, match="this process is neither"):
        train.report({})


def test_a_trainer_runs_inside_a_validation(notebook):
    def evaluate(config):
        report({"score": loaded(config["checkpoint"]) * train.get_context().get_world_size()})

    def validate(checkpoint):
        return (
            train.DataParallelTrainer(
                evaluate,
                train_loop_config={"checkpoint": checkpoint},
                scaling_config=train.ScalingConfig(2),
            )
            .fit()
            .metrics
        )

    def function():
        report({}, 21, validation=True)
        return listing()

    result = fit(notebook, function, validation_config=train.ValidationConfig(validate))
    assert result.return_value == [({"score": 42}, "VALIDATED")]


def test_the_same_name_resumes_and_the_function_always_runs(notebook):
    def function():
        checkpoint = train.get_checkpoint()
        number = loaded(checkpoint) + 1 if checkpoint else 1
        report({"n": number}, number, checkpoint_dir_name="latest")

    results = [fit(notebook, function) for _ in range(3)]
    assert [result.metrics for result in results] == [{"n": 1}, {"n": 2}, {"n": 3}]
    assert [loaded(checkpoint) for checkpoint, _ in results[-1].best_checkpoints] == [1, 2, 3]
    assert notebook.checkpoints() == ["latest", "latest.2", "latest.3"]


def test_a_damaged_checkpoint_is_passed_over_and_none_good_is_refused(notebook, capsys):
    fit(notebook, lambda: [report({"n": n}, n, checkpoint_dir_name=f"n{n}") for n in (1, 2)])
    (notebook.run_dir / "checkpoints/n2/value.json").write_text("7")
    result = fit(notebook, lambda: loaded(train.get_checkpoint()), 2)
    assert (result.return_value, loaded(result.checkpoint)) == (1, 1)
    assert "not using checkpoint n2" in capsys.readouterr().err
    (notebook.run_dir / "checkpoints/n1/value.json").unlink()
    with pytest.raises(train.WorkerGroupError, match="will not start over silently"):
        fit(notebook, train.get_checkpoint)
    assert notebook.checkpoints() == ["n1", "n2"]


DRIVER = """
    import sys, kit
    from outlast import train
    from support.reporting import report

    def stuck(checkpoint, **kwargs):
        kit.note("validating")
        kit.sleep_for_ever()

    def function():
        kit.note("training")
        report({"n": 1}, validation=train.ValidationTaskConfig({"k": 5}))
        if sys_argv == ["blocked"]:
            kit.sleep_for_ever()
        while sys_argv == ["stepping"]:
            if train.should_stop():
                report({"n": 2})

    sys_argv = sys.argv[1:]
    train.DataParallelTrainer(
        function,
        scaling_config=train.ScalingConfig(2),
        run_config=train.RunConfig("run", "."),
        validation_config=train.ValidationConfig(stuck),
    ).fit()
"""


def start_driver(lab, mode):
    path = os.pathsep.join(
        [lab.environment["PYTHONPATH"], os.path.dirname(os.path.dirname(__file__))]
    )
    driver = lab.spawn(
        sys.executable,
        lab.script(DRIVER),
        mode,
        env={"PYTHONPATH": path},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    lab.wait_for_notes("validating")
    return driver


@pytest.mark.parametrize("mode", ["returned", "blocked"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["INT", "KILL"])
def test_ending_the_driver_leaves_nothing_and_the_next_run_validates(notebook, number, mode):
    driver = start_driver(notebook, mode)
    pids = [process.pid for process in driver.descendants()]
    driver.signal(number)
    driver.exits(-number)
    wait_until(lambda: not any(map(is_alive, pids)), "the run's processes are left")
    validation = train.ValidationConfig(lambda checkpoint, k: {"k": k, "by": "the new function"})
    result = fit(notebook, listing, validation_config=validation)
    assert result.return_value == [({"n": 1, "k": 5, "by": "the new function"}, "VALIDATED")]


def test_sigterm_to_the_driver_saves_and_does_not_wait_for_a_validation(notebook):
    driver = start_driver(notebook, "stepping")
    driver.signal(signal.SIGTERM)
    driver.exits(75)
    assert fit(notebook, listing).return_value == [
        ({"n": 1}, "PENDING_VALIDATION"),
        ({"n": 2}, "COMMITTED"),
    ]


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: train.ScalingConfig(-1), "num_workers"),
        (lambda: train.ScalingConfig((3, 2)), "maximum"),
        (lambda: train.ScalingConfig(1, False, {"GPU": 1}), "use_gpu"),
        (lambda: train.ScalingConfig(1, None), "use_gpu"),
        (lambda: train.TorchConfig(timeout_s=None), "timeout_s"),
        (lambda: train.CheckpointConfig(0), "num_to_keep"),
        (lambda: train.CheckpointConfig(1, "loss", "least"), "max or min"),
        (lambda: train.FailureConfig(join_timeout_s=None), "join_timeout_s"),
        (lambda: train.RunConfig("../up"), "one folder"),
        (lambda: train.RunConfig(worker_runtime_env={"pip": []}), "only env_vars"),
        (lambda: train.ValidationTaskConfig(timeout_s=0), "timeout_s"),
        (lambda: train.ValidationConfig(len, retry_exceptions=["x"]), "exception classes"),
        (lambda: train.DataParallelTrainer(lambda a, b: 0), "the config or nothing"),
        (lambda: train.DataParallelTrainer(len, run_config={}), "must be a RunConfig"),
        (lambda: train.DataParallelTrainer(len, train_loop_config=threading.Lock()).fit(), "sent"),
        (
            lambda: train.TorchTrainer(len, scaling_config=train.ScalingConfig(1, True)).fit(),
            "0 are visible",
        ),
    ],
)
def test_a_bad_config_is_named(notebook, make, text):
    with pytest.raises(outlast.UsageError, match=text):
        make()
    assert not os.listdir(notebook.folder)


def test_it_lists_only_its_public_names():
    assert dir(train) == sorted(train.__all__)


def test_importing_it_imports_no_torch(lab):
    code = "import sys, outlast; outlast.train.report; assert 'torch' not in sys.modules"
    lab.spawn(sys.executable, "-c", code).exits(0)
