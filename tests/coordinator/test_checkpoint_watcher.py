"""``run --checkpoint-dir`` and ``${checkpoint}``: an unchanged script resumes from a good one."""

import asyncio
import os
import signal

import pytest

from outlast import UsageError
from outlast.coordinator.checkpoint_watcher import CheckpointWatcher
from outlast.core.actions import ScriptSaved, VerifyScriptCheckpoints
from outlast.platforms import checkpoint_argument
from outlast.protocol.values import Settings
from support.foreign import save, weights
from support.runs import PATIENCE_S
from support.saves import SAVER, plant

RESUME = "--resume=${checkpoint}"
FLAGS = ["--checkpoint-dir", "saves"]

HUGGING_FACE = """
    import argparse, os, kit, torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    parser = argparse.ArgumentParser()
    parser.add_argument("--resume_from_checkpoint")

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    class Faults(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            kit.note("step", step=state.global_step)

        def on_save(self, args, state, control, **_):
            if state.global_step == 4 and kit.once("fault"):
                os.truncate("saves/checkpoint-4/optimizer.pt", 100)
                kit.die()

    arguments = TrainingArguments("saves", max_steps=6, save_steps=2, use_cpu=True, report_to=[])
    data = [{"x": torch.randn(4)} for _ in range(64)]
    trainer = Trainer(Model(4, 1), arguments, train_dataset=data, callbacks=[Faults()])
    trainer.train(parser.parse_args().resume_from_checkpoint)
"""


def test_a_hugging_face_trainer_resumes_from_its_newest_whole_checkpoint(lab):
    script = [lab.script(HUGGING_FACE), "--resume_from_checkpoint=${checkpoint}"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    run = lab.run("--max-restarts", 1, *FLAGS, *script, env=offline)
    assert lab.notes("fault")
    assert [note["step"] for note in lab.notes("step")] == [1, 2, 3, 4, 3, 4, 5, 6]
    assert "checkpoint-4/optimizer.pt" in run.output


def test_all_ranks_of_all_nodes_get_one_checkpoint_chosen_anew_at_each_restart(lab, cluster):
    flags = ["--nproc-per-node", 2, "--max-restarts", 1, *FLAGS]
    first, _ = cluster.start("ab", "1:2", *flags, SAVER, "crash", "forgetful", RESUME)
    assert {len(note["argv"]) for note in lab.wait_for_notes("up", 4)} == {2}
    lab.allow("crash now")
    given = {note["argv"][-1] for note in lab.wait_for_notes("up", 8)[4:]}
    assert given == {f"--resume={lab.folder}/saves/step-11"}
    lab.allow("end")
    cluster.exit("ab")
    assert "passing over" in first.output
    assert "step-12/model.safetensors" in first.output


@pytest.mark.parametrize("form", [[], ["--bare"], ["--launcher", "paddle"]])
def test_the_path_reaches_the_script_as_it_is(lab, form):
    path = plant(lab.folder / "a $$ ${local_rank}" / "step-3")
    lab.allow("end")
    lab.run(*form, "--checkpoint-dir", os.path.dirname(path), SAVER, RESUME)
    assert lab.notes("up")[0]["argv"] == [f"--resume={path}"]


def test_a_save_of_accelerates_needs_a_random_state_for_each_worker(lab):
    def resumed(workers, code=0):
        run = lab.run("--reopen", "--nproc-per-node", workers, *FLAGS, SAVER, RESUME, code=code)
        return run.output

    def plant_ranks(step, ranks):
        for name in ["pytorch_model.bin", "optimizer.bin"] + [
            f"random_states_{rank}.pkl" for rank in range(ranks)
        ]:
            save(weights(), lab.folder / f"saves/step_{step}" / name)

    lab.allow("end")
    plant_ranks(4, 1)
    assert "random_states_1.pkl is missing, and the job has 2 workers" in resumed(2, code=1)
    plant_ranks(2, 2)
    assert "saves/step_2, which verifies" in resumed(2)
    assert "saves/step_4, which verifies" in resumed(1)
    plant_ranks(6, 1)
    assert "has the random states of 1 rank, and the job has 2" in resumed(2)


def test_with_checkpoints_and_none_good_it_refuses_to_start_over(lab):
    plant(lab.folder / "saves/step-3", whole=False)
    output = lab.run(*FLAGS, SAVER, RESUME, code=1).output
    assert "none that is good" in output
    assert "step-3/model.safetensors" in output
    assert not lab.notes("up")


@pytest.mark.parametrize(
    ("habit", "verdict"),
    [
        ("", "saves/step-20 verifies"),
        ("torn", "WARNING: the new checkpoint is damaged"),
        ("forgetful", "WARNING: no new checkpoint"),
    ],
)
def test_a_stopped_run_says_whether_a_new_checkpoint_verifies(lab, habit, verdict):
    run = lab.start(*FLAGS, SAVER, habit)
    lab.wait_for_notes("up")
    earlier = plant(lab.folder / "saves/step-10")  # A periodic one, which is not the stop's.
    os.utime(f"{earlier}/model.safetensors", (1, 1))
    run.signal(signal.SIGTERM)
    assert verdict in run.exits(75).said[-1]


@pytest.mark.parametrize(
    ("given", "without"),
    [
        (["--a=${checkpoint}", "b"], ["b"]),
        (["--a", "${checkpoint}/model.pt", "-b"], ["-b"]),
        (["--a=1", "${checkpoint}"], ["--a=1"]),
        (["--fast", "trainer.ckpt=${checkpoint}"], ["--fast"]),
    ],
)
def test_with_no_checkpoint_the_argument_is_dropped_whole(given, without):
    assert checkpoint_argument.fill(["train.py", *given], None) == ["train.py", *without]


@pytest.mark.parametrize(
    ("argument", "folder", "complaint"),
    [
        (RESUME, None, "needs --checkpoint-dir"),
        ("--resume_from_checkpoint=", "saves", "single quotes"),
        (f"python train.py {RESUME}", "saves", "an argument of its own"),
    ],
)
def test_uses_that_would_start_over_without_a_word_are_refused(argument, folder, complaint):
    with pytest.raises(UsageError, match=complaint):
        checkpoint_argument.is_used(["train.py", argument], folder)


def test_a_new_checkpoint_is_reported_as_progress(tmp_path):
    async def main():
        events = asyncio.Queue()
        settings = Settings(checkpoint_dir=str(tmp_path), hang_timeout_s=0.04)
        watcher = CheckpointWatcher(settings, events.put_nowait, print)
        serving = asyncio.create_task(watcher.serve())
        watcher.ask(VerifyScriptCheckpoints("launch"))
        await events.get()  # It has seen the empty folder.
        plant(tmp_path / "step-1")
        assert await events.get() == ScriptSaved()
        serving.cancel()

    asyncio.run(asyncio.wait_for(main(), PATIENCE_S))
