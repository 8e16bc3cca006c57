"""A Trainer's run through faults, stops and resizes is the one that torchrun would have made."""

import collections
import importlib.util
import json
import os
import shutil
import sys
import types
from unittest import mock

import pytest

from outlast.errors import UsageError
from support.frameworks import QUIET, committed
from support.needs import need
from support.runs import SCRIPTS
from support.trainer_runs import (
    ON_CPU,
    assert_each_fault_cost_at_most_a_step,
    assert_same_result,
    calm,
    disturb,
    finish,
    lose_a_node,
    results,
    steps,
)

RANDOM, REAL = SCRIPTS / "frameworks/hf_random.py", SCRIPTS / "frameworks/hf_real.py"
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "age", "greater_is_better": False}
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}


@pytest.mark.timeout(900)
def test_faults_and_a_stop_around_an_evaluation_cost_a_step_and_change_nothing(lab):
    # An epoch has 3 steps. The first is the best, so the third ends the training.
    options = BEST | BY_EPOCH | {"num_train_epochs": 5, "patience": 2, "save_total_limit": 2}
    command = RANDOM, json.dumps(options | {"dataloader_num_workers": 1})
    calm(lab, 2, *command)
    disturb(lab, 2, "kill:batch:2 kill:evaluation:3 stop:evaluation:6 raise:batch:8", *command)

    assert_same_result(lab)
    assert_each_fault_cost_at_most_a_step(lab)
    assert steps(lab, "step_end") == list(range(1, 10))
    assert steps(lab, "epoch_end") == steps(lab, "evaluated") == [3, 6, 9]
    assert steps(lab, "evaluation").count(6) == 1 + 3  # The stop did not wait for its end.
    assert committed(lab) == [3, 6, 6, 9]
    assert lab.events("warned") == []
    for name in ("", "checkpoint-3", "checkpoint-9"):
        ours, theirs = (sorted(os.listdir(lab.folder / out / name)) for out in ("out", "outcalm"))
        assert ours == theirs
    state = json.loads((lab.run_dir / "checkpoints/checkpoint-9/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == "out/checkpoint-3"


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_failure_in_the_save_of_the_best_or_with_no_restart_left_costs_a_step(lab):
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "rows": 40} | BEST
    command, large = (RANDOM, json.dumps(options | {"max_steps": 9})), {"BALLAST": str(2**19)}
    calm(lab, 2, *command, env=large)
    flags, env = ["--nproc-per-node", 2, "--max-restarts", 1], QUIET | large
    env |= {"MOMENTS": "writer:batch:3 kill:batch:6", "OMP_NUM_THREADS": "1"}
    finish(lab.start(*flags, *command, env=env), 1)
    assert "from the snapshot of step 5" in finish(lab.start(*flags, *command, env=env), 0).output
    assert len(lab.notes("fault")) == 2
    assert_same_result(lab)
    assert_each_fault_cost_at_most_a_step(lab)
    assert committed(lab) == [3, 6, 9]
    assert os.listdir(lab.run_dir / "last-snapshot") == []


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_lost_node_costs_a_step(network, lab):
    command = RANDOM, json.dumps({"save_strategy": "no"})
    calm(lab, 2, *command)
    node = lose_a_node(network, lab, "hang:batch:5", *command)
    assert node["watched"]
    assert_same_result(lab)
    assert_each_fault_cost_at_most_a_step(lab)


STEPWISE = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 4, "eval_on_start": True}
VARIATIONS = {
    "three workers": (
        3,
        {"rows": 30, "dataloader_num_workers": 2} | STEPWISE,
        "kill:batch:3 kill:step_end:4 stop:step_end:5 kill:epoch_end:6 hang:batch:8",
    ),
    "one worker": (
        1,
        {"rows": 10, "logging_strategy": "epoch", "save_strategy": "no"},
        "raise:batch:2 stop:step_end:3 kill:batch:6 stop:step_end:7",
    ),
    "no loader processes": (
        2,
        STEPWISE | BEST | {"lr_scheduler_type": "reduce_lr_on_plateau", "save_only_model": True},
        "kill:batch:2 kill:saved:4 kill:batch:6 stop:step_end:7 kill:evaluated:8",
    ),
    "stream": (
        2,
        {"stream": True, "rows": 24, "max_steps": 9, "eval_strategy": "epoch"},
        "kill:batch:4 all:batch:6 stop:step_end:6 stop:step_end:8",
    ),
    "stream that ends inside an accumulation": (
        2,
        {"stream": True, "rows": 20, "max_steps": 9} | BY_EPOCH,
        "kill:batch:3 kill:evaluation:6 stop:evaluation:6 kill:batch:8",
    ),
    "one step in each epoch": (
        2,
        {"rows": 8, "num_train_epochs": 4, "eval_strategy": "epoch", "save_strategy": "best"}
        | BEST,
        "kill:batch:2 stop:step_end:2 stop:evaluation:4",
    ),
    "persistent processes": (
        2,
        STEPWISE | {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        "kill:batch:3",
    ),
}


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", VARIATIONS)
def test_at_any_moment_a_fault_changes_nothing(lab, name):
    workers, options, moments = VARIATIONS[name]
    command = RANDOM, json.dumps(options)
    calm(lab, workers, *command)
    flags = ["--hang-timeout", 30] * ("hang" in moments)
    flags += ["--snapshot-every", 1] * (workers == 1 or "all" in moments)  # None survives.
    disturb(lab, workers, moments, *command, flags=flags)
    assert_same_result(lab)
    assert_each_fault_cost_at_most_a_step(lab)
    if options.get("save_only_model"):
        ours, theirs = (os.listdir(lab.folder / out / "checkpoint-8") for out in ("out", "outcalm"))
        assert sorted(ours) == sorted(theirs)


@pytest.mark.timeout(900)
@pytest.mark.long
def test_a_later_training_resumes_past_the_finished_one_and_each_has_one_tensorboard_log(lab):
    need(importlib.util.find_spec("tensorboard"), "tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {"max_steps": 4, "report_to": "tensorboard", "logging_steps": 1}
    command = RANDOM, json.dumps(options | {"save_strategy": "no"}), json.dumps(options)
    calm(lab, 2, *command)
    disturb(lab, 2, "kill:batch:3 kill:batch:103 stop:step_end:103", *command)
    ours, theirs = results(lab, ""), results(lab, "calm")
    assert [ours[rank, 100] for rank in (0, 1)] == [theirs[rank, 100] for rank in (0, 1)]
    assert steps(lab, "step_end") == [1, 2, 3, 4, 101, 102, 103, 104]
    assert os.listdir(lab.folder / "out") == ["runs"]
    for out in ("out", "out1"):
        (log,) = (lab.folder / out / "runs").iterdir()
        points = EventAccumulator(str(log)).Reload().Scalars("train/loss")
        assert [point.step for point in points] == [1, 2, 3, 4]


@pytest.mark.timeout(900)
@pytest.mark.long
def test_on_other_workers_each_step_keeps_its_samples_and_its_learning_rate(lab):
    command = RANDOM, json.dumps({"rows": 24, "logging_steps": 1})

    def launch(workers, moments, code):
        environment = QUIET | {"MOMENTS": moments}
        return finish(lab.start("--nproc-per-node", workers, *command, env=environment), code)

    def samples(tag):
        found = collections.defaultdict(list)
        for note in lab.notes("rows", tag=tag):
            found[note["step"]] += note["rows"]
        return {step: sorted(rows) for step, rows in found.items()}

    def schedule(tag):
        return [(log.get("learning_rate"), log["epoch"]) for log in results(lab, tag)[0, 0][0]]

    calm(lab, 2, *command)
    launch(2, "stop:step_end:2", 75)
    assert "launch 1, 2 or 4 workers" in launch(3, "", 2).output
    launch(1, "stop:step_end:4", 75)
    launch(1, "stop:step_end:5", 75)
    launch(4, "", 0)
    assert samples("") == samples("calm")
    assert schedule("") == schedule("calm")


def test_a_batch_that_cannot_be_kept_is_refused_with_the_numbers_that_would_work():
    from outlast.integrations.hugging_face.global_batch import GlobalBatch

    def batch(workers, per_device, accumulation):
        return GlobalBatch.of_script(workers, workers, per_device, accumulation)

    halved = batch(2, 4, 3).continuing(batch(4, 4, 3))
    assert (halved.accumulation, halved.samples, halved.grouped) == (6, 48, 12)
    assert batch(2, 4, 3).continuing(halved) == halved
    assert batch(2, 4, 5).continuing(halved).accumulation == 5
    with pytest.raises(UsageError, match=r"1, 2, 3, 4, 6 or 12 workers, or set .* to 1, 2, 3 or 6"):
        batch(8, 4, 3).continuing(batch(4, 4, 3))
    assert batch(8, 2, 3).continuing(batch(4, 4, 3)).accumulation == 3


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("kind", "package", "moments"),
    [
        ("lora", "peft", "kill:batch:2 stop:step_end:3"),
        ("trl", "trl", "kill:batch:2 stop:step_end:3 kill:batch:102 stop:step_end:103"),
        ("fsdp", "torch", "stop:step_end:1 kill:batch:4"),
        ("zero", "deepspeed", "stop:step_end:1 kill:batch:4"),
    ],
)
def test_unchanged_scripts_of_real_packages_end_as_under_torchrun(lab, kind, package, moments):
    need(importlib.util.find_spec(package), package)
    download = """
        import huggingface_hub
        files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
        print(huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files))
    """
    home = {"HOME": os.path.expanduser("~"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    fetching = lab.spawn(sys.executable, lab.script(download, "download.py"), env=home)
    need(fetching.process.wait() == 0, f"distilbert/distilgpt2: {fetching.output[-500:]}")
    command = REAL, kind, fetching.output.split()[-1]
    try:
        calm(lab, 2, *command, env=ON_CPU)
        disturb(lab, 2, moments, *command, flags=["--attach", "--snapshot-every", 1], env=ON_CPU)
    finally:
        for folder in lab.folder.glob("tiny*"):
            shutil.rmtree(folder)
    ours, theirs = results(lab, ""), results(lab, "calm")
    last = max(theirs)
    assert ours[last] == theirs[last]
    if kind == "lora":  # The base model has 330 MB.
        assert 0 < max(note["size"] for note in lab.notes("snapshot")) < 2_000_000
    if kind in ("lora", "trl"):
        assert_each_fault_cost_at_most_a_step(lab)
    else:
        names = " ".join(os.listdir(lab.run_dir / "checkpoints/checkpoint-2"))
        assert {"fsdp": "pytorch_model_fsdp", "zero": "global_step2"}[kind] in names


def test_wandb_and_mlflow_are_given_the_ids_of_the_runs_that_the_training_began():
    from transformers.integrations import MLflowCallback, WandbCallback

    from outlast.integrations.hugging_face import logs

    def launch(saved):
        """The real callbacks, with stand-ins for the two clients."""
        wandb, mlflow = mock.MagicMock(run=None), mock.MagicMock(__version__="3.0.0")
        init = wandb.init = mock.Mock(
            side_effect=lambda id="new", **_: setattr(wandb, "run", mock.Mock(id=id))
        )
        start, log_params = mlflow.start_run, mlflow.log_params = mock.Mock(), mock.Mock()
        active = types.SimpleNamespace(info=types.SimpleNamespace(run_id="flow"))
        mlflow.active_run = lambda: active if start.called else None
        mlflow.utils.validation.MAX_PARAM_VAL_LENGTH = 500
        mlflow.utils.validation.MAX_PARAMS_TAGS_PER_BATCH = 100
        clients = {"wandb": wandb, "wandb.sdk.lib.config_util": wandb, "mlflow": mlflow}
        found = {"is_wandb_available": lambda: True, "is_mlflow_available": lambda: True}
        with (
            mock.patch.dict(sys.modules, clients),
            mock.patch.multiple(WandbCallback.__module__, **found),
        ):
            callbacks, trainer = [WandbCallback(), MLflowCallback()], mock.Mock()
            trainer.callback_handler.callbacks = callbacks
            args = mock.Mock(to_dict=lambda: {"seed": 0}, run_name=None)
            state = mock.Mock(is_hyper_param_search=False, trial_name=None)
            with logs.continued(trainer, saved, 5):
                for callback in callbacks:
                    callback.on_train_begin(args, state, None, model=mock.Mock(config=None))
        assert wandb.init is init
        return logs.identify(trainer), init.call_args.kwargs, start.call_args.kwargs, log_params

    ids, init, start, log_params = launch({})
    assert ids == {"wandb": "new", "mlflow": "flow"}
    assert ("id" in init, "run_id" in start, log_params.called) == (False, False, True)
    ids, init, start, log_params = launch({"wandb": "old", "mlflow": "flow"})
    assert (init["id"], init["resume"], start["run_id"]) == ("old", "allow", "flow")
    assert not log_params.called
