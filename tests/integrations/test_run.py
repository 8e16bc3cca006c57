"""``RunClient``: several trainings in one script, and files that are in two places."""

import filecmp
import json
import os
import tempfile

import pytest
import safetensors.torch
import torch

import outlast
from outlast.checkpoints.manifest import CheckpointReader
from outlast.storage.local import LocalStorage
from support.environments.bucket import Bucket
from support.frameworks import QUIET, committed, forking_torchrun
from support.runs import OUTLAST, free_port

TWO_TRAININGS = """
    import kit, sys
    from toy_framework import train
    out = (sys.argv[1:] or ["out"])[0]
    first = train(1.0, 3, out)
    kit.note("done", results=[first, train(10.0, 4, out, start=first)])
"""


def weight(folder):
    (value,) = safetensors.torch.load_file(folder / "model.safetensors")["weight"].unique()
    return value.item()


def test_a_resume_passes_over_a_finished_training_and_the_users_files_stay(lab):
    command = ["--nproc-per-node", 2, "--keep", 1, lab.script(TWO_TRAININGS)]
    for code in (75, 0):
        lab.run(*command, env={"FAULTS": "kill:5 stop:6"}, code=code)
    assert (len(lab.notes("fault")), len(lab.notes("stop"))) == (1, 2)
    assert [note["results"] for note in lab.notes("done")] == [[3, 43]] * 2
    made = [(note["training"], note["step"]) for note in lab.notes("step", rank=1)]
    assert made == [(0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (1, 3), (1, 4)]
    assert committed(lab) == [1, 2, 3, 4, 5, 6, 7]
    kept = {"checkpoint-1": 1, "checkpoint-3": 3}
    kept |= {"training-2-checkpoint-1": 13, "training-2-checkpoint-4": 43}
    saved, out = lab.run_dir / "checkpoints", lab.folder / "out"
    assert {name: weight(saved / name) for name in lab.checkpoints()} == kept
    assert all(outlast.verify(saved / name).good for name in kept)  # Though out/ was rewritten.
    manifest = CheckpointReader(LocalStorage(str(saved)), "training-2-checkpoint-4").manifest
    assert manifest.entry("checkpoints/copied").training.base == 3

    assert [weight(out / name) for name in sorted(os.listdir(out))] == [13, 23, 33, 43]
    ours, theirs = saved / "training-2-checkpoint-4", out / "checkpoint-4"
    shared = {name: (theirs / name).samefile(ours / name) for name in os.listdir(theirs)}
    large = ["model.safetensors", "shard-0.pt", "shard-1.pt"]
    assert shared == dict.fromkeys(large, True) | {"state.json": False}
    assert torch.load(ours / "optimizer.pt")[0] == 86

    status = json.loads(lab.spawn(*OUTLAST, "status", "--json", lab.run_dir).exits().output)
    rows = [(each["training"], each["score"], each["best"]) for each in status["checkpoints"]]
    assert rows == [(1, 1, True), (1, 3, False), (2, 1, True), (2, 4, False)]
    shown = lab.spawn(*OUTLAST, "status", lab.run_dir).exits().output.splitlines()
    assert ["loss 1" in line for line in shown if "committed, best" in line] == [True, True]

    os.truncate(saved / "checkpoint-3/optimizer.pt", 9)  # The first training must end again.
    lab.run("--reopen", *command)
    assert [note["results"] for note in lab.notes("done")[2:]] == [[3, 43]] * 2
    assert [(n["training"], n["step"]) for n in lab.notes("step", rank=1)[7:]] == [(0, 2), (0, 3)]


def test_trainings_in_another_order_do_not_get_each_others_weights(lab):
    text = """
        import faults, pytest
        from outlast import UsageError
        from toy_framework import train

        def launch(*trainings):
            faults.forget_trainings()
            return [train(*each) for each in trainings]

        def refused(reason, *trainings):
            with pytest.raises(UsageError, match=reason):
                launch(*trainings)

        # While there is one training, another in its place passes for a change of its settings.
        launch((1.0, 1, "a"))
        refused("the settings with which the training of", (2.0, 2, "a"), (1.0, 2, "a"))
        refused("saves in a was number 1 of this run, and is now", (2.0, 2, "b"), (3.0, 2, "a"))

        a, b, c = (2.0, 2, "a"), (3.0, 1, "b"), (4.0, 1, "b")
        assert launch(a, b, c) == launch(a, b, c) == [3, 3, 4]
        refused("saves in b was number 2 of this run, and is now number 1", b, a, c)
        refused("training 2 of this run has nothing left.*same order", a, c, b)
        refused("may be of another.*rate has changed from 4.0 to 5.0", a, b, (5.0, 2, "b"))
        refused("training 1 of this run cannot train on", (2.0, 3, "a"), b, c)
        assert launch(a, b, (4.0, 2, "named by the time")) == [3, 3, 8]
    """
    lab.run("--max-restarts", 0, lab.script(text))


def test_until_its_files_are_written_a_checkpoint_is_neither_seen_nor_committed(lab):
    text = """
        import faults, os, pytest, shutil, threading, torch
        from outlast.integrations.saving import capture
        from outlast.protocol.entries import RetentionHint
        from toy_framework import RunClient, save, train

        allowed, write = threading.Event(), capture.PendingFile.write
        capture.PendingFile.write = lambda file: allowed.wait() and write(file)

        def look(run, folder):
            assert not os.path.exists(folder)
            assert run.channel.ask("now") == []
            allowed.set()
            run.wait_for_files()
            assert torch.load(f"{folder}/shard-0.pt")[0] == 1

        os.makedirs("out/checkpoint-1")
        open("out/checkpoint-1/notes.txt", "w").close()
        os.utime("out/checkpoint-1/notes.txt", (1, 1))
        train(1.0, 1, after_save=look)
        assert "notes.txt" in os.listdir("out/checkpoint-1")
        assert "notes.txt" not in os.listdir("run/checkpoints/checkpoint-1")

        shutil.rmtree("out/checkpoint-1")
        faults.forget_trainings()
        train(1.0, 1)
        assert os.listdir("out") == ["checkpoint-1"]
        assert len(os.listdir("out/checkpoint-1")) == 3

        def write_in_place(folder):
            with run.saving(folder):
                save(folder, weights, 5)

        allowed.clear()
        run, weights = RunClient(1, "", "out"), torch.ones(2**19)
        run.save(5, {}, RetentionHint(), write_in_place)
        weights += 1
        assert len(run.channel.ask("now")) == 1
        allowed.set()
        assert torch.load(f"{run.locate(run.find(5))}/optimizer.pt")[0] == 2

        def fail(_):
            raise OSError("No space left on device")

        capture.PendingFile.write = fail
        run.save(6, {}, RetentionHint(), write_in_place)
        threading.Event().wait()
    """
    output = lab.run("--max-restarts", 0, lab.script(text), code=1).output
    assert "No space left on device" in output
    assert lab.checkpoints() == ["checkpoint-1", "training-2-checkpoint-5"]


@pytest.mark.long
@pytest.mark.parametrize("storage", ["another file system", "bucket"])
def test_nodes_that_share_no_folder_each_keep_what_they_wrote(lab, storage):
    bucket = Bucket(lab) if storage == "bucket" else None
    place = {"run_dir": "s3://runs/toy", "prefix": bucket.prefix} if bucket else {}
    environment = (bucket.environment if bucket else {}) | {"FAULTS": "kill:6"}
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    flags += ["--keep", 1, lab.script(TWO_TRAININGS)]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as own:
        nodes = [
            lab.start("--node-rank", rank, *flags, f"{own}/{rank}", env=environment, **place)
            for rank in (0, 1)
        ]
        for node in nodes:
            node.exits()
        assert [len(os.listdir(f"{own}/{rank}")) for rank in (0, 1)] == [4, 4]
        assert os.listdir(f"{own}/1/checkpoint-4") == ["shard-1.pt"]
        assert torch.load(f"{own}/1/checkpoint-4/shard-1.pt")[0] == 44
        assert len(os.listdir(f"{own}/0/checkpoint-4")) == 3
    assert lab.notes("fault")
    assert [note["results"] for note in lab.notes("done")] == [[3, 43]] * 2
    assert len(lab.notes("step", rank=1)) == 7
    if bucket:
        assert len(bucket.folders("toy/checkpoints")) == 4
        export = [*bucket.prefix, *OUTLAST, "export", "s3://runs/toy", "model.safetensors"]
        lab.spawn(*export, env=bucket.environment).exits()
        assert weight(lab.folder) == 43
        bucket.close()
    else:
        assert outlast.verify(lab.run_dir).good


@pytest.mark.long
def test_a_trainers_files_are_as_without_outlast_though_the_rank_that_writes_them_dies(lab):
    text = """
        import os, sys, kit, torch, transformers

        callbacks = []
        if (out := sys.argv[1]) == "ours":
            from outlast.integrations import HuggingFaceCallback
            from outlast.integrations.saving.capture import PendingFile

            def write_or_die(file, write=PendingFile.write):
                if "checkpoint-4" in file._path and kit.once("fault"):
                    kit.die(shown=sorted(name for name in os.listdir(out) if name[0] != "."))
                write(file)

            PendingFile.write = write_or_die
            callbacks = [HuggingFaceCallback()]

        transformers.set_seed(0)
        shape = {"n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 4}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
        rows = [dict.fromkeys(["input_ids", "labels"], [n, n + 1, n + 2]) for n in range(32)]
        arguments = transformers.TrainingArguments(
            out, max_steps=6, save_steps=2, eval_strategy="steps", eval_steps=2, save_total_limit=2,
            load_best_model_at_end=True, per_device_train_batch_size=2, use_cpu=True,
            report_to="none",
        )
        trainer = transformers.Trainer(model, arguments, None, rows, rows[:4], callbacks=callbacks)
        trainer.train()
    """
    two, script = ["--nproc-per-node", 2], lab.script(text)
    lab.run(*two, script, "ours", env=QUIET)
    torchrun = [*forking_torchrun("transformers.trainer"), "--master-port", free_port()]
    lab.spawn(*torchrun, *two, script, "theirs", env=QUIET).exits()
    assert [note["shown"] for note in lab.notes("fault")] == [["checkpoint-2"]]
    ours, theirs = lab.folder / "ours", lab.folder / "theirs"
    assert sorted(os.listdir(ours)) == sorted(os.listdir(theirs)) == lab.checkpoints()
    for name in os.listdir(theirs):
        assert sorted(os.listdir(ours / name)) == sorted(os.listdir(theirs / name))
        model = f"{name}/model.safetensors"
        assert filecmp.cmp(ours / model, theirs / model, shallow=False)
        assert (ours / model).samefile(lab.run_dir / "checkpoints" / model)
        moments = [torch.load(each / name / "optimizer.pt")["state"] for each in (ours, theirs)]
        torch.testing.assert_close(*moments, rtol=0, atol=0)
