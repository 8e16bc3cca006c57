"""Checkpoints that the real torch, transformers, Lightning and Megatron wrote."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import outlast
from outlast.checkpoints.verification import newest_good, newest_saved
from support.foreign import cut, faults, flip, said
from support.runs import ROOT, SCRIPTS

MEGATRON = ROOT.parent / "shared/data/megatron_torch_dist"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    subprocess.run(
        [sys.executable, SCRIPTS / "foreign_writers.py", "distributed,trainer,lightning", folder],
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
