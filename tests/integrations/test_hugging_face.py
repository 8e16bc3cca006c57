"""``HuggingFaceCallback``, with the real Trainer."""

import importlib.util
import json
import os
import shutil
import sys
import tempfile

import pytest

import outlast
from support.environments.bucket import Bucket
from support.frameworks import QUIET, committed, first_steps, forking_torchrun, history
from support.needs import need
from support.runs import ROOT, SCRIPTS, free_port

JOB = SCRIPTS / "frameworks/hf_job.py"
TWO = ["--nproc-per-node", 2]
BEST_FIRST = {
    "max_steps": 8,
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "age",
    "greater_is_better": False,
}


@pytest.mark.long
def test_kills_and_stops_anywhere_leave_every_batch_and_the_best_model_as_under_torchrun(lab):
    faults = "stop:4 kill:5 stop:6 stop:8"  # Also at the end of an epoch, and at the last step.
    torchrun = [*forking_torchrun("transformers.trainer"), "--master-port", free_port()]
    calm = lab.spawn(*torchrun, *TWO, JOB, json.dumps(BEST_FIRST), env=QUIET | {"TAG": "c"})
    options, stops = json.dumps(BEST_FIRST | {"enable_jit_checkpoint": True}), faults.count("stop")
    for code in [75] * stops + [0]:
        lab.run(*TWO, JOB, options, env=QUIET | {"FAULTS": faults}, code=code)
    calm.exits()

    assert (len(lab.notes("fault")), len(lab.notes("stop"))) == (1, 2 * stops)
    assert first_steps(lab) == [1, 5, 6, 7]
    assert len(history(lab)) == 16
    assert history(lab) == history(lab, "c")
    assert committed(lab) == [3, 4, 6, 6, 8, 8]
    assert lab.events("warned") == []
    evaluations = lab.notes("evaluated", tag="", rank=0)
    assert [note["step"] for note in evaluations] == [3, 6, 8]
    assert all(note["beats"] >= 5 for note in evaluations)
    (ours,), (theirs,) = (lab.notes("done", tag=tag, rank=0) for tag in ("", "c"))
    assert ours["weights"] == theirs["weights"]
    assert ours["best"] == "out/checkpoint-3"
    assert theirs["best"] == "outc/checkpoint-3"

    assert lab.checkpoints() == ["checkpoint-3", "checkpoint-8.2"]
    assert os.listdir(lab.folder / "out") == os.listdir(lab.folder / "outc") == ["checkpoint-3"]
    last = lab.run_dir / "checkpoints/checkpoint-8.2"
    assert outlast.verify(last, step=8).good
    assert (last / "mine.txt").exists()
    metrics = {e["step"]: e["metrics"] for e in lab.events("checkpoint_committed")}
    assert metrics[6]["eval_age"] == 6
    assert "eval_age" not in metrics[4]
    assert "loss" in lab.events("progressed", step=4)[-1]["metrics"]
    assert [event["step"] for event in lab.events("recovered")] == [5]


@pytest.mark.long
def test_two_nodes_resume_from_a_bucket_and_load_the_best_model_from_it(lab):
    bucket = Bucket(lab)
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", JOB, json.dumps(BEST_FIRST)]
    environment = bucket.environment | QUIET | {"FAULTS": "kill:7"}
    nodes = []
    for rank, name in enumerate("ab"):  # Each has an output_dir of its own.
        (lab.folder / name).mkdir()
        place = {"run_dir": "s3://runs/hf", "prefix": bucket.prefix, "cwd": lab.folder / name}
        nodes.append(lab.start("--node-rank", rank, *flags, env=environment, **place))
    for node in nodes:
        node.exits()
    assert lab.notes("fault")
    assert first_steps(lab) == [1, 8]
    assert {note["best"] for note in lab.notes("done")} == {"out/checkpoint-3"}
    assert len({note["weights"] for note in lab.notes("done")}) == 1
    assert bucket.folders("hf/checkpoints") == ["checkpoint-3", "checkpoint-8"]
    files = (
        "print(*(f['path'] for part in store.list('hf/checkpoints/checkpoint-8') for f in part))"
    )
    assert {"rng_state_0.pth", "rng_state_1.pth"} < set(
        map(os.path.basename, bucket.call(files).split())
    )
    assert os.listdir(lab.folder / "a/out") == ["checkpoint-3"]
    bucket.close()


@pytest.mark.long
def test_in_a_torch_trainer_it_passes_over_a_damaged_checkpoint_and_has_each_validated(lab):
    text = """
        import os, sys, kit
        from outlast import train

        def function():
            import hf_job
            trainer = hf_job.make([], max_steps=5, save_steps=2, output_dir=elsewhere)
            trainer.add_callback(hf_job.HuggingFaceCallback(trainer))
            return trainer.train().global_step

        def validate(checkpoint):
            return {"files": len(os.listdir(checkpoint.path))}

        elsewhere = sys.argv[1]
        for _ in range(2):
            result = train.TorchTrainer(
                function,
                scaling_config=train.ScalingConfig(2),
                run_config=train.RunConfig("run", os.environ["LAB"]),
                validation_config=train.ValidationConfig(validate),
            ).fit()
            kit.note("result", steps=result.return_value, metrics=result.metrics)
            os.truncate(f"{result.checkpoint.path}/optimizer.pt", 9)
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:  # Another file system.
        lab.spawn(sys.executable, lab.script(text), elsewhere, env=QUIET).exits()
        assert sorted(os.listdir(elsewhere)) == [f"checkpoint-{step}" for step in (2, 4, 5)]
    assert first_steps(lab) == [1, 5]
    assert [event["name"] for event in lab.events("checkpoint_rejected")] == ["checkpoint-5"]
    first, second = lab.notes("result")
    assert first["steps"] == second["steps"] == 5
    assert first["metrics"]["loss"] == second["metrics"]["loss"]
    assert second["metrics"]["files"] > 5


def test_what_could_not_resume_is_refused_and_an_early_stop_is_final(lab):
    text = """
        import faults, hf_job, kit, pytest, sys
        from unittest import mock
        from transformers import TrainerCallback
        from outlast import UsageError
        from outlast.integrations import HuggingFaceCallback

        class Early(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop = state.global_step == 2

        class Forgetful(hf_job.Noting):
            def train(self, resume_from_checkpoint=None):
                return super().train()

        def refused(trainer, reason):
            with pytest.raises(UsageError, match=reason):
                trainer.train()

        with mock.patch("transformers.__version__", "4.49.0"):
            with pytest.raises(UsageError, match="transformers 4.57.1 or newer, and this is 4.49"):
                hf_job.make([HuggingFaceCallback()])
        late = hf_job.make([])
        late.add_callback(HuggingFaceCallback())
        refused(late, r"add_callback.HuggingFaceCallback.trainer")
        hf_job.make([], max_steps=1, save_steps=2, output_dir="own").train()
        for _ in range(2):  # The script's own checkpoint counts only the first time.
            trainer = hf_job.make([HuggingFaceCallback(), Early()], save_steps=2)
            assert trainer.train(resume_from_checkpoint="own/checkpoint-1").global_step == 2
            faults.forget_trainings()  # As in a new launch.
        hf_job.make([HuggingFaceCallback(resume_after_early_stop=True)], max_steps=3).train()
        faults.forget_trainings()
        hf_job.Noting = Forgetful
        refused(hf_job.make([HuggingFaceCallback()]), "at step 3, and Forgetful.train starts from")
    """
    output = lab.run(lab.script(text), env=QUIET).output
    assert [note["step"] for note in lab.notes("batch")] == [1, 1, 2, 2, 3, 3]
    assert output.count("not training: the script ended this run early, at step 2") == 1


def test_a_changed_recipe_is_told_or_refused_and_only_a_sound_best_model_is_loaded(lab):
    lab.run(
        "--max-restarts",
        0,
        "--checkpoint-every",
        2,
        SCRIPTS / "frameworks/hf_launches.py",
        env=QUIET,
    )
    launches = {note["name"]: note for note in lab.notes("launch")}

    def refused(name, *words):
        assert launches[name]["steps"] == []
        assert all(word in launches[name]["error"] for word in words), launches[name]

    first = launches["first"]
    assert committed(lab)[:3] == [2, 4, 5]  # The flag's, and the epoch's.
    assert first["best"] == "out/checkpoint-2"  # Step 1's metric was NaN.
    assert first["weights"] == lab.notes("weights", step=2)[0]["weights"]
    assert launches["again"] == first | {"name": "again", "steps": [], "rates": []}

    refused("other data", "nothing left to train", "the training data has changed from")
    refused("more data", "nothing left to train", '"20 rows', '"40 rows')
    refused("other rate", "nothing left to train", "learning_rate has changed from 0.01 to 0.5")
    refused("shorter", "nothing left to train", "max_steps has changed from -1 to 3")
    refused("other model", "another model", 'activation_function has changed from "gelu_new" to')
    refused("frozen", "another model", "the list of trained parameters")
    refused("other alpha", "another model", "adapter default.lora_alpha has changed from 8 to 32")
    refused("damaged best", "best checkpoint, of step 2", "model.safetensors")
    assert launches["last weights"]["weights"] == lab.notes("weights", step=5)[0]["weights"]

    assert launches["longer"]["steps"] == [6, 7]
    assert launches["longer"]["rates"] == [0.01, 0.01]
    restored, applied = (event["text"] for event in lab.events("warned")[:2])
    assert "learning_rate has changed from 0.01 to 0.5. The checkpoint's values" in restored
    assert "max_grad_norm has changed from 1.0 to 0.5" in applied
    assert "config.resid_pdrop has changed from 0.1 to 0.0" in applied
    assert applied.endswith("The script's values are used from here on.")
    assert (launches["longer again"]["error"], launches["longer again"]["steps"]) == (None, [])
    assert launches["no recipe"]["steps"] == [8]
    assert "has saved no weights" in launches["no weights"]["error"]
    assert committed(lab)[-1] == 8


@pytest.mark.long
def test_with_peft_another_alpha_or_base_model_is_refused(lab):
    if not importlib.util.find_spec("peft"):
        pytest.skip("needs peft")
    text = """
        import os, peft, hf_job
        from outlast.integrations import HuggingFaceCallback

        def adapt(model):
            model.transformer.h[0].attn.c_attn.weight.data += float(os.environ.get("SHIFT", 0))
            alpha, targets = int(os.environ.get("ALPHA", 8)), ["c_attn", "c_proj", "c_fc"]
            config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=targets)
            return peft.get_peft_model(model, config)

        steps = int(os.environ.get("STEPS", 2))
        trainer = hf_job.make([HuggingFaceCallback()], adapt, max_steps=steps)
        trainer.train()
        trainer.save_model("final")
    """
    script, saved = lab.script(text), lab.folder / "final/adapter_config.json"
    lab.run(*TWO, script, env=QUIET)
    run = lab.run(*TWO, script, env=QUIET | {"ALPHA": "32", "SHIFT": "1"}, code=2)
    assert run.output.count("adapter default.lora_alpha has changed from 8 to 32") == 1
    assert "the base model's checksum has changed" in run.output
    assert json.loads(saved.read_text())["lora_alpha"] == 8
    lab.run(script, env=QUIET | {"STEPS": "3"})
    assert first_steps(lab) == [1, 3]


@pytest.mark.timeout(900)
@pytest.mark.long
def test_distilgpt2_ends_with_the_same_loss_through_a_kill_and_a_stop(lab):
    download = """
        import huggingface_hub
        files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
        print(huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files))
    """
    home = {"HOME": os.path.expanduser("~"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    fetching = lab.spawn(sys.executable, lab.script(download, "download.py"), env=home)
    need(fetching.process.wait() == 0, f"distilbert/distilgpt2: {fetching.output[-500:]}")
    watched = f"""
        import os, runpy, sys, torch, transformers.trainer, faults, kit

        class Witness(transformers.TrainerCallback):
            def on_init_end(self, args, state, control, model, **_):
                # Only the last block learns, which spares a gigabyte in each worker and checkpoint.
                model.requires_grad_(False).transformer.h[-1].requires_grad_()

            def on_step_end(self, args, state, control, **_):
                faults.at(state.global_step)

            def on_log(self, args, state, control, logs, **_):
                if "loss" in logs:
                    step, tag = state.global_step, os.environ.get("TAG", "")
                    kit.note("batch", tag=tag, step=step, rows=None, loss=logs["loss"])

        transformers.trainer.DEFAULT_CALLBACKS.append(Witness)
        example = runpy.run_path("{ROOT}/examples/finetune_trainer.py")
        kit.note("done", weights=faults.digest(example["trainer"].model))
    """
    small = ["--steps", 4, "--batch", 1, "--context", 16]
    command = [*TWO, lab.script(watched), "--model", fetching.output.split()[-1], *small]

    def finetune(code, run_dir=True, **variables):
        run = lab.start(*command, "--save-steps", 0, run_dir=run_dir, env=QUIET | variables)
        run.process.wait()  # On a busy machine this takes more than the usual patience.
        run.exits(code)

    try:
        finetune(0, "calm", TAG="calm")
        shutil.rmtree(lab.folder / "calm")
        for code in (75, 0):
            finetune(code, FAULTS="stop:1 kill:3")
        assert (len(lab.notes("fault")), len(lab.notes("stop"))) == (1, 2)
        assert first_steps(lab) == [1, 2, 3]  # The kill came between step 3 and its log.
        assert sorted(history(lab)) == [(rank, step) for rank in (0, 1) for step in range(1, 5)]
        assert history(lab) == history(lab, "calm")
        assert len({note["weights"] for note in lab.notes("done")}) == 1
        assert outlast.verify(lab.run_dir, step=4).good
    finally:
        for heavy in ("calm", "run/checkpoints", "finetuned"):
            shutil.rmtree(lab.folder / heavy, ignore_errors=True)
