"""Checkpoints that the real torch, transformers, Accelerate, Lightning and Megatron wrote."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import outlast
from outlast.verification.api import newest_good, newest_saved
from outlast.verification.checks.inspection import Workers
from support.foreign import cut, faults, flip, said, save_dcp, weights
from support.runs import ROOT, SCRIPTS

MEGATRON = ROOT.parent / "shared/data/megatron_torch_dist"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    writers = "distributed,accelerate,trainer,lightning"
    subprocess.run(
        [sys.executable, SCRIPTS / "frameworks/foreign_writers.py", writers, folder],
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
    )
    return folder


@pytest.fixture
def real(written, tmp_path):
    return shutil.copytree(written, tmp_path / "real", symlinks=True)


@pytest.mark.parametrize(
    ("path", "judged", "format", "step"),
    [
        ("two-ranks", "two-ranks", "dcp", 8),
        ("per-rank", "per-rank", "dcp", 8),
        ("as-safetensors", "as-safetensors", "folder", None),
        ("trainer", "trainer/checkpoint-4", "hf-trainer", 4),
        ("trainer/checkpoint-2", "trainer/checkpoint-2", "hf-trainer", 2),
        ("trainer/model.safetensors", "trainer/model.safetensors", "safetensors", None),
        ("accelerate", "accelerate/step_4", "accelerate", 4),
        ("accelerate/step_2", "accelerate/step_2", "accelerate", 2),
        ("alone", "alone", "accelerate", None),
        ("project", "project/checkpoints/checkpoint_3", "accelerate", 3),
        ("pretrained", "pretrained", "folder", None),
        ("lightning", "lightning/epoch=0-step=4.ckpt", "lightning", 4),
        ("lightning/last.ckpt", "lightning/last.ckpt", "lightning", 4),
    ],
)
def test_each_is_detected_and_good(written, path, judged, format, step):
    result = outlast.verify(written / path)
    assert not result.problems
    assert (result.path, result.format, result.step) == (str(written / judged), format, step)
    assert result.newest_good == result.path
    assert not result.warnings


def test_a_lost_shard_of_two_ranks_is_named_with_its_tensors(real):
    (real / "two-ranks/__1_0.distcp").unlink()
    (problem,) = outlast.verify(real / "two-ranks", quick=True).problems
    assert problem.file.endswith("__1_0.distcp")
    assert problem.message == "is missing"
    assert "other" in problem.tensor


@pytest.mark.parametrize("lost", [["__1.metadata"], ["__1.metadata", "__1_0.distcp"]])
def test_a_rank_that_wrote_no_metadata_of_its_own_is_missed(real, lost):
    for name in lost:
        (real / "per-rank" / name).unlink()
    assert "model.rows" in [tensor for _, tensor in faults(outlast.verify(real / "per-rank"))]


def test_a_gap_among_dcps_safetensors_shards_is_found(real):
    min((real / "as-safetensors").glob("shard-*")).unlink()
    assert "rows" in said(outlast.verify(real / "as-safetensors"))


@pytest.mark.parametrize(
    "lost",
    ["trainer_state.json", "model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"],
)
def test_the_trainer_needs_each_of_its_files(real, lost):
    (real / "trainer/checkpoint-4" / lost).unlink()
    result = outlast.verify(real / "trainer")
    assert faults(result) == [(lost, None)]
    assert result.newest_good == str(real / "trainer/checkpoint-2")


def test_weights_alone_are_a_cut_off_save_only_among_the_trainers(real):
    for root, good in (("trainer", False), ("own-loop", True)):
        shutil.copytree(real / "pretrained", real / root / "checkpoint-6")
        assert outlast.verify(real / root, step=6).good == good


def test_the_trainers_own_flag_marks_a_save_as_incomplete(real):
    (real / "trainer/checkpoint-4/checkpoint-is-incomplete.txt").touch()
    path, reasons = newest_good(real / "trainer")
    assert path == str(real / "trainer/checkpoint-2")
    assert "checkpoint-is-incomplete.txt" in reasons[0]
    assert newest_saved(real / "trainer") == (4, str(real / "trainer/checkpoint-4"))


def test_the_trainers_values_can_be_expected_also_after_a_nan_loss(real):
    state = real / "trainer/checkpoint-4/trainer_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"best_metric": float("nan")}))
    expect = {"global_step": 4, "scheduler.last_epoch": 4, "optimizer.state.0.step": 4}
    result = outlast.verify(real / "trainer", step=4, require=["transformer.h.0"], expect=expect)
    assert not result.problems
    assert any("no checksum" in text for text in result.not_checked)


ACCELERATE_FILES = (
    "custom_checkpoint_0.pkl", "custom_checkpoint_1.pkl", "model.safetensors", "optimizer.bin",
    "random_states_0.pkl", "random_states_1.pkl", "scheduler.bin",
)  # fmt: skip


@pytest.mark.parametrize("folder", ["alone", "accelerate/step_4"])
def test_every_file_of_accelerates_is_read(real, folder):
    result = outlast.verify(real / folder, expect={"custom_checkpoint_1.epoch": 1})
    assert (result.good, result.shards, result.unchecked_files) == (True, ACCELERATE_FILES, ())
    for name in ACCELERATE_FILES:
        (real / folder / name).write_bytes(b"")
    assert faults(outlast.verify(real / folder)) == [(name, None) for name in ACCELERATE_FILES]


@pytest.mark.parametrize("lost", ACCELERATE_FILES)
def test_accelerate_needs_each_file_of_the_save_before(real, lost):
    (real / "accelerate/step_4" / lost).unlink()
    assert faults(outlast.verify(real / "accelerate/step_4")) == [(lost, None)]
    path, (reason,) = newest_good(real / "accelerate")
    assert path == str(real / "accelerate/step_2")
    assert lost in reason


@pytest.mark.parametrize(
    "lost",
    [["model.safetensors"], ["optimizer.bin"], ["random_states_0.pkl"], ["custom*0.pkl"],
     ["random_states_0.pkl", "*.pkl"]],
)  # fmt: skip
def test_accelerates_files_imply_each_other_in_a_lone_save(real, lost):
    (first,) = (real / "alone").glob(lost[0])
    for file in (real / "alone").glob(lost[-1]):
        file.unlink()
    assert faults(outlast.verify(real / "alone")) == [(first.name, None)]


def test_the_jobs_size_tells_whether_accelerate_lacks_its_last_rank(real):
    def resumed(*size):
        said = []
        path, _ = newest_good(root, workers=Workers(*size), warn=said.append)
        return path and os.path.basename(path), len(said)

    root = real / "accelerate"
    (root / "step_4/random_states_1.pkl").unlink()
    assert resumed(2, 2) == resumed(1, None) == ("step_2", 0)
    assert resumed(1, 1) == ("step_4", 0)  # The job has shrunk.
    (root / "step_2/random_states_1.pkl").unlink()
    assert resumed(2, 2) == ("step_4", 1)  # It has grown, or only rank 0 ever saves.
    shutil.rmtree(root / "step_2")
    assert resumed(2, 2) == (None, 0)
    assert resumed(1, 2) == ("step_4", 1)
    assert any("no more than 1 rank" in text for text in outlast.verify(root).not_checked)


@pytest.mark.parametrize("source", ["alone", "trainer/checkpoint-4"])
def test_a_sharded_save_is_one_checkpoint_under_any_name(real, source):
    folder = (real / source).rename(real / "best")
    for part in ("pytorch_model_fsdp_0", "optimizer_0"):
        save_dcp(weights(), folder / part)
    (folder / "model.safetensors").unlink()
    assert newest_good(folder) == (str(folder), [])
    flip(folder / "pytorch_model_fsdp_0/__0_0.distcp")
    assert faults(outlast.verify(folder)) == [("__0_0.distcp", "head")]


def test_the_final_model_beside_the_trainers_checkpoints_is_checked_too(real):
    cut(real / "trainer/model.safetensors")
    result = outlast.verify(real / "trainer")
    assert [name for name, _ in faults(result)] == ["model.safetensors"]
    assert result.newest_good == str(real / "trainer/checkpoint-4")
    assert f"{real}/trainer/checkpoint-2/" in result.unchecked_files


def test_every_file_of_a_safetensors_index_is_needed(real):
    first, second, *_ = sorted((real / "pretrained").glob("model-*"))
    first.unlink()
    cut(second, 4)
    result = outlast.verify(real / "pretrained")
    assert [name for name, _ in faults(result)] == [first.name, second.name]
    assert result.problems[1].tensor.startswith("transformer.")


def test_lightning_falls_back_past_damaged_files(real):
    flip(real / "lightning/last.ckpt", b"global_step")
    cut(real / "lightning/epoch=0-step=4.ckpt")
    result = outlast.verify(real / "lightning", all=True)
    assert [each.good for each in result.checkpoints] == [False, False, True]
    assert result.newest_good == str(real / "lightning/epoch=0-step=2.ckpt")


def test_lightnings_weights_alone_are_good_with_a_warning(written):
    result = outlast.verify(written / "weights.ckpt", require=["state_dict.layer.weight"])
    assert result.good
    assert "no optimizer state" in result.warnings[0]


@pytest.mark.skipif(not MEGATRON.exists(), reason="../shared/data is absent")
def test_a_real_megatron_checkpoint_is_whole():
    result = outlast.verify(MEGATRON)
    assert (result.format, result.problems) == ("megatron-torch_dist", ())
    assert result.shards == ("__0_0.distcp", "__0_1.distcp", "common.pt")
    assert any("CRCs of every item" in check for check in result.checks)
    assert not outlast.verify(MEGATRON, require=["no.such.key"]).good
