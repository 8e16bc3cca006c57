"""A verdict covers the whole folder: each file is checked or named. And what names say."""

import pytest

import outlast
from outlast.cli.main import main
from outlast.verification.api import newest_good
from outlast.verification.checks import naming
from support import foreign
from support.foreign import cut, faults, flip, save, save_dcp, weights

TRACKER = "latest_checkpointed_iteration.txt"


def own(root, step):
    return save(weights(), root / f"step_{step}/model.pt").parent


def plain_dcp(root, step):
    return save_dcp(weights(), root / f"step_{step}")


def megatron_dcp(root, step):
    state = {"model": weights(), "iteration": step, "checkpoint_version": 3.0}
    folder = save_dcp(state, root / f"iter_{step:07d}")
    (root / TRACKER).write_text(str(step))
    return folder


@pytest.mark.parametrize(
    "write",
    [own, plain_dcp, megatron_dcp, foreign.prime_rl, foreign.megatron_dist, foreign.megatron_torch,
     foreign.deepspeed],
)  # fmt: skip
def test_in_every_format_each_further_file_is_checked_or_named(tmp_path, write):
    folder = write(tmp_path, 8)
    assert outlast.verify(tmp_path).unchecked_files == ()
    tensors = [save(weights(), folder / name) for name in ("ema.pt", "deep/er/extra", "a/b.bin")]
    tensors.append(save_dcp(weights(), folder / "more/teacher") / "__0_0.distcp")
    others = [folder / "notes.txt", folder / "deep/er/args.json", folder / "more/data.bin"]
    for file in others:
        file.write_text("{}")
    (folder / "elsewhere").symlink_to(tmp_path)
    result = outlast.verify(tmp_path)
    assert (result.path, result.problems) == (str(folder), ())
    assert set(result.unchecked_files) == {*map(str, others), f"{folder}/elsewhere/"}
    for file in tensors:
        flip(file)
    assert {problem.file for problem in outlast.verify(folder).problems} == set(map(str, tensors))
    assert newest_good(tmp_path)[0] is None


@pytest.mark.parametrize(
    "names",
    [
        ["model.pt", "optimizer.pt", "ema_0.pt"],
        ["model_0.pt", "model_1.pt"],
        ["model.pt", "optim/state.pt"],
        ["last.ckpt", "vocoder.pt"],
        ["ckpt_100.pt", "best.pt"],
        ["step_4/model.pt", "final.pt"],
        ["checkpoints/step_4/model.pt", "checkpoints/best.pt", "model.pt"],
    ],
)
def test_no_folder_is_good_on_the_strength_of_one_file(tmp_path, names):
    files = [save(weights(), tmp_path / "out" / name) for name in names]
    result = outlast.verify(tmp_path / "out")
    assert (result.good, result.unchecked_files) == (True, ())
    for file in files:
        cut(file)
        assert [problem.file for problem in outlast.verify(tmp_path / "out").problems] == [
            str(file)
        ]
        save(weights(), file)


def test_a_numbered_part_is_not_resumed_in_the_place_of_its_folder(tmp_path):
    for name in ("model.pt", "optimizer.pt", "ema_0.pt"):
        save(weights(), tmp_path / name)
    assert newest_good(tmp_path) == (str(tmp_path), [])


def test_the_command_names_older_checkpoints_and_other_files(tmp_path, capfd):
    older, newer = own(tmp_path, 4), own(tmp_path, 8)
    for folder in (tmp_path, older, newer):
        (folder / "log.txt").touch()
    assert main(["verify", str(tmp_path)]) == 0
    shown = capfd.readouterr().out
    assert f"not checked: in {tmp_path}: log.txt, step_4/\n" in shown
    assert f"not checked: in {newer}: log.txt\n" in shown
    unchecked = outlast.verify(tmp_path, all=True).unchecked_files
    assert set(unchecked) == {str(folder / "log.txt") for folder in (tmp_path, older, newer)}
    cut(save(weights(), tmp_path / "best.pt"))
    assert main(["verify", str(tmp_path)]) == 1
    assert f"the newest good checkpoint is {newer}" in capfd.readouterr().out


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_scripts_own_files_are_needed_for_every_rank_of_the_save_before(tmp_path, lost):
    for step in (4, 8):
        for rank in range(3):
            save(weights(), tmp_path / f"step_{step}/optim_rank{rank}.pt")
    (tmp_path / f"step_8/optim_rank{lost}.pt").unlink()
    result = outlast.verify(tmp_path)
    assert faults(result) == [(f"optim_rank{lost}.pt", None)]
    assert result.newest_good == str(tmp_path / "step_4")


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("step_4", 4), ("global-step4", 4), ("trainStep4", 4), ("4_steps", 4), ("step_10k", 10_000),
        ("model-2.5k-iters.pt", 2500), ("model_4000_steps_0.35.pt", 4000), ("itr_4", 4),
        ("ep1-ba500-rank0.pt", 500), ("epoch_1_batch_200", 200), ("epoch_3_step.pt", None),
        ("checkpoint-1000-loss-0.31", 1000), ("checkpoint-1000-merged", None), ("epoch_3", None),
        ("gpt2_step.pt", None), ("custom_checkpoint_0.pkl", None), ("random_states_1.pt", None),
    ],
)  # fmt: skip
def test_the_step_in_a_name(name, step):
    assert naming.step_in(name) == step


def test_another_thing_that_is_called_step_is_not_taken_for_the_step(tmp_path):
    folder = save({"step": 0}, tmp_path / "step_4/accumulator.pt").parent
    assert outlast.verify(folder, step=4).good
    save({"step": 1}, folder / "accumulator.pt")
    save({"step": 4}, folder / "progress.pt")
    assert outlast.verify(folder, step=4).good
    save({"step": 1}, folder / "progress.pt")
    assert outlast.verify(folder).step == 1


def test_megatrons_plain_dcp_formats_need_no_markers(tmp_path):
    older, newer = (megatron_dcp(tmp_path, step) for step in (10, 20))
    result = outlast.verify(tmp_path, step=20)
    assert (result.format, result.problems) == ("megatron-dcp", ())
    (newer / ".metadata").unlink()
    assert faults(outlast.verify(tmp_path)) == [(".metadata", None)]
    assert newest_good(tmp_path)[0] == str(older)
    assert "holds step 10" in foreign.said(outlast.verify(older.rename(tmp_path / "iter_0000030")))
    (tmp_path / TRACKER).unlink()
    assert faults(outlast.verify(tmp_path)) == [(TRACKER, None)]
