"""Each format's rules, on files that the real torch wrote."""

import hashlib
import io
import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.distributed.checkpoint._extension import ZStandard

import outlast
from support import foreign
from support.foreign import cut, faults, flip, rezip, said, save, save_dcp, weights

SHARD = "__0_0.distcp"


@pytest.fixture
def folder(tmp_path):
    state = {"model": weights(), "step": 8, "lr": torch.tensor(0.1), "name": "run-7"}
    return save_dcp(state, tmp_path / "saved")


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def record_of(metadata, key):
    return next(pair for pair in metadata.storage_data.items() if pair[0].fqn == key)


def test_a_flipped_bit_in_a_dcp_item_names_the_tensor_unless_quick(folder):
    flip(folder / SHARD)
    result = outlast.verify(folder)
    assert (result.exit_code, faults(result)) == (1, [(SHARD, "model.head")])
    assert "CRC" in said(result)
    quick = outlast.verify(folder, quick=True)
    assert quick.good
    assert not any("CRC" in check for check in quick.checks)
    assert any("only sizes" in text for text in quick.not_checked)


@pytest.mark.parametrize(
    ("harm", "file", "text"),
    [
        (lambda f: (f / ".metadata").rename(f / ".metadata.tmp"), ".metadata", "did not finish"),
        (lambda f: (f / ".metadata").write_bytes(b""), ".metadata", "is empty"),
        (lambda f: cut(f / ".metadata"), ".metadata", "cut short"),
        (lambda f: (f / ".metadata").write_bytes(pickle.dumps({})), ".metadata", "is not the meta"),
        (lambda f: (f / SHARD).unlink(), SHARD, "is missing"),
        (lambda f: cut(f / SHARD, 1), SHARD, "is cut short"),
        (lambda f: [(f / SHARD).unlink(), os.mkfifo(f / SHARD)], SHARD, "not a regular file"),
        (lambda f: [(f / SHARD).unlink(), (f / SHARD).mkdir()], SHARD, "not a regular file"),
        (lambda f: [(f / SHARD).unlink(), (f / SHARD).symlink_to(SHARD)], SHARD, "is missing"),
        (lambda f: (f / SHARD).symlink_to((f / SHARD).rename(f.parent / "x")), SHARD, "leaves"),
    ],
)
def test_a_dcp_with_a_bad_file_fails_even_a_quick_check(folder, harm, file, text):
    harm(folder)
    result = outlast.verify(folder, quick=True)
    assert (result.format, result.exit_code) == ("dcp", 1)
    assert {name for name, _ in faults(result)} == {file}
    assert text in said(result)


def move(field, value):
    return lambda m: setattr(record_of(m, "model.head")[1], field, value)


def resize(m, shape, whole):
    m.state_dict_metadata["model.head"].chunks[0].sizes = torch.Size(shape)
    m.state_dict_metadata["model.head"].size = torch.Size(whole)


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda m: setattr(m, "storage_data", None), "has no storage records"),
        (lambda m: m.storage_data.pop(record_of(m, "model.head")[0]), "no storage record for the"),
        (lambda m: m.storage_data.pop(record_of(m, "step")[0]), "for a value (in step)"),
        (move("relative_path", f"../saved/{SHARD}"), "outside the checkpoint's folder"),
        (move("relative_path", "/saved/shard"), "outside the checkpoint's folder"),
        (move("relative_path", "a\0b"), "no possible file name"),
        (move("offset", -1), "without a proper `offset`"),
        (move("offset", 1), "overlap"),
        (move("length", 2**62), "is cut short"),
        (lambda m: resize(m, [2, 4], [4, 4]), "hold 8 elements, and its shape [4, 4] has 16"),
        (lambda m: resize(m, [2, 8], [4, 4]), "reaches outside"),
        (lambda m: resize(m, [5, 4], [5, 4]), "shape [4, 4] for a chunk of shape [5, 4]"),
    ],
)
def test_dcp_metadata_must_fit_its_shards(folder, edit, text):
    edit_metadata(folder, edit)
    assert text in said(outlast.verify(folder))


def test_old_metadata_beside_a_shard_of_another_save_is_damage(folder, tmp_path):
    other = save_dcp({"model": {"head": torch.ones(900, 9)}}, tmp_path / "other")
    shutil.copy(other / SHARD, folder / SHARD)
    assert (SHARD, "model.head") in faults(outlast.verify(folder))


def test_items_larger_than_one_read_are_checked_to_their_end(tmp_path):
    large = torch.zeros(3 * 2**20)
    large[-4:] = foreign.MARK
    folder = save_dcp({"a": torch.ones(9), "large": large, "z": torch.ones(9)}, tmp_path / "d")
    file = save({"small": torch.ones(9), "large": large}, tmp_path / "one.pt")
    for path, damaged in ((folder, folder / SHARD), (file, file)):
        assert outlast.verify(path).good
        flip(damaged)
        assert faults(outlast.verify(path)) == [(damaged.name, "large")]


def test_compressed_items_are_checked_too(tmp_path):
    folder = save_dcp({"noise": torch.rand(500), "step": 3}, tmp_path, _extensions=[ZStandard()])
    result = outlast.verify(folder, step=3)
    assert result.good
    assert any("CRCs" in check for check in result.checks)
    data = bytearray((folder / SHARD).read_bytes())
    data[-1200] ^= 4
    (folder / SHARD).write_bytes(data)
    assert faults(outlast.verify(folder)) == [(SHARD, "noise")]


def test_saved_values_are_compared_by_their_own_type(folder):
    expect = {"step": "8", "lr": "0.1", "name": "run-7"}
    assert outlast.verify(folder, step=8, require=["model.he"], expect=expect).good
    assert outlast.verify(folder, expect={"step": 8, "lr": 0.1}, quick=True).good
    wrong = {"step": "9", "model.hed": 1, "model.body": 0}
    result = outlast.verify(folder, step=7, require="optimizer", expect=wrong)
    for text in (
        "is of step 8 by its saved progress, not of step 7",
        "has no key that starts with optimizer",
        "has 8 in step, not 9",
        "has no saved value model.hed; it has model.head",
        "has a tensor of shape [6] in model.body",
    ):
        assert text in said(result)


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_lone_torch_file_gives_its_values(tmp_path, options, protocol):
    numbers = torch.arange(10)
    value = {
        "model": torch.nn.Linear(2, 2).state_dict(),
        "parameter": torch.nn.Parameter(torch.tensor(2.0)),
        "step": numbers[7],
        "half": torch.tensor(1.5, dtype=torch.bfloat16),
        "odd": [torch.ones(3).to(torch.float8_e5m2), torch.eye(2).to_sparse(), torch.empty(0)],
        "numpy": np.int64(5),
        "betas": (0.9, 0.99),
        "done": False,
    }
    file = save(value, tmp_path / "no-suffix", pickle_protocol=protocol, **options)
    expect = {"parameter": 2, "half": 1.5, "numpy": 5, "betas": "[0.9, 0.99]", "done": "false"}
    result = outlast.verify(file, step=7, require=["model.weight"], expect=expect)
    assert (result.format, result.problems) == ("torch", ())
    assert any("without CRCs" in text for text in result.not_checked) == bool(options)
    cut(file, 3)
    assert "cut short" in said(outlast.verify(file))


def test_a_file_saved_without_crcs_is_good_and_says_so(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        paths = [save(weights(), tmp_path / "a.pt"), save_dcp(weights(), tmp_path / "d")]
    finally:
        torch.serialization.set_crc32_options(True)
    for result in map(outlast.verify, paths):
        assert result.good
        assert any("without CRCs" in text for text in result.not_checked)
        assert not any("CRC" in check for check in result.checks)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"data/0": None}, "lacks the storage data/0"),
        ({"data/0": b"1234"}, "has 4 bytes instead of 64 in data/0"),
        ({"version": None}, "version record"),
        ({"data.pkl": None}, "data.pkl"),
        ({"padding": bytes(2**24)}, "compressed past the limit"),
    ],
)
def test_valid_crcs_are_not_enough(tmp_path, changes, text):
    file = save(weights(), tmp_path / "a.pt")
    rezip(file, zipfile.ZIP_DEFLATED)
    assert outlast.verify(file).good
    rezip(file, zipfile.ZIP_DEFLATED, **changes)
    assert text in said(outlast.verify(file))


def test_whatever_byte_is_flipped_a_good_verdict_means_that_torch_loads_the_same(tmp_path):
    file = save({"w": torch.arange(8.0)}, tmp_path / "a.pt")
    whole, caught = file.read_bytes(), 0
    for at in range(len(whole)):
        data = bytearray(whole)
        data[at] ^= 0x10
        file.write_bytes(data)
        if outlast.verify(file).good:
            assert torch.equal(torch.load(io.BytesIO(data))["w"], torch.arange(8.0)), at
        else:
            caught += 1
    assert caught > len(whole) / 3


def entry(start, end, shape=(2,), dtype="F32"):
    return json.dumps({"dtype": dtype, "shape": shape, "data_offsets": [start, end]})


@pytest.mark.parametrize(
    ("header", "size", "text"),
    [
        (f'{{"a": {entry(0, 8)}, "b": {entry(8, 8, [0])}, "c": {entry(8, 9, [2], "F4")}}} ', 9, ""),
        (f'{{"a": {entry(0, 8)}}}', 7, "is cut short"),
        (f'{{"a": {entry(0, 8)}}}', 9, "1 byte after its last tensor"),
        (f'{{"a": {entry(0, 8)}, "b": {entry(4, 12)}}}', 12, "overlap between its tensors (in b)"),
        (f'{{"a": {entry(0, 8)}, "a": {entry(0, 8)}}}', 8, "twice"),
        (f'{{"a": {entry(0, 8, [3])}}}', 8, "does not fit its shape"),
        (f'{{"a": {entry(0, 8, [-2, -1])}}}', 8, "impossible size"),
        (f'{{"a": {entry(0, 8, dtype="F33")}}}', 8, "unknown dtype"),
        ('{"__metadata__": {"step": 1}}', 0, "damaged safetensors header"),
    ],
)
def test_safetensors_are_judged_by_the_specification(tmp_path, header, size, text):
    file = tmp_path / "a.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(size))
    result = outlast.verify(file)
    assert result.good == (not text)
    assert text in said(result)


def test_a_flip_in_foreign_safetensors_cannot_be_seen_and_that_is_said(tmp_path):
    safetensors.torch.save_file(weights() | {"step": torch.tensor(5)}, tmp_path / "a.safetensors")
    flip(tmp_path / "a.safetensors")
    result = outlast.verify(tmp_path / "a.safetensors", step=5)
    assert result.good
    assert "no checksum" in result.not_checked[0]
    assert "no resume was tried" in result.not_checked[-1]


@pytest.mark.parametrize(("saved", "kind"), [(9, "an interval save"), (8, "the final save")])
def test_prime_rl_takes_either_kind_of_save(tmp_path, saved, kind):
    foreign.prime_rl(tmp_path, 8, orchestrator_step=saved)
    expect = {"orchestrator.progress.step": saved, "trainer.app.progress.total_tokens": 640}
    result = outlast.verify(tmp_path, step=8, require=["app.model."], expect=expect)
    assert (result.format, result.problems) == ("prime-rl", ())
    assert any(kind in check for check in result.checks)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        *(({"without": p}, f"no key under app.{p}") for p in ("model", "optimizers", "scheduler")),
        ({"without": "progress"}, "has no key under app.progress"),
        ({"without": "train_source"}, "progress.pt has no train_source"),
        ({"trainer_step": 7, "orchestrator_step": 8}, "is named for step 8, and holds step 7"),
        ({"orchestrator_step": 7}, "is at step 7, and should be at 9"),
        ({"orchestrator_step": 10}, "is at step 10"),
    ],
)
def test_prime_rl_needs_all_its_parts_at_the_right_step(tmp_path, options, text):
    assert text in said(outlast.verify(foreign.prime_rl(tmp_path, 8, **options)))


def test_prime_rl_needs_both_halves_unless_it_is_supervised(tmp_path):
    shutil.rmtree(foreign.prime_rl(tmp_path, 4) / "trainer")
    shutil.rmtree((step := foreign.prime_rl(tmp_path, 8)) / "orchestrator")
    assert faults(outlast.verify(tmp_path, all=True)) == [
        ("progress.pt", None),
        (".metadata", None),
    ]
    save({"at": 3}, step / "trainer/dataloader/rank_1.pt")
    assert faults(outlast.verify(step)) == [("rank_0.pt", None)]
    save({"at": 3}, step / "trainer/dataloader/rank_0.pt")
    assert outlast.verify(step).good


def test_megatrons_torch_format_needs_every_rank(tmp_path):
    folder = foreign.megatron_torch(tmp_path, 20)
    result = outlast.verify(tmp_path, step=20, expect={"args.tensor_model_parallel_size": 2})
    assert (result.format, result.problems, len(result.shards)) == ("megatron-torch", (), 8)
    shutil.rmtree(folder / "mp_rank_01_000")
    shutil.rmtree(folder / "mp_rank_01_001")
    (folder / "mp_rank_00_001/distrib_optim.pt").unlink()
    flip(folder / "mp_rank_00_001/model_optim_rng.pt")
    assert faults(outlast.verify(tmp_path)) == [
        ("distrib_optim.pt", None),
        ("model_optim_rng.pt", "model.head"),
        ("mp_rank_01_000", None),
        ("mp_rank_01_001", None),
    ]


@pytest.mark.parametrize("lost", ["metadata.json", "common.pt", ".metadata"])
def test_megatrons_torch_dist_needs_its_markers(tmp_path, lost):
    folder = foreign.megatron_dist(tmp_path, 20)
    assert outlast.verify(tmp_path, step=20, expect={"args.lr": 0.1}).good
    (folder / lost).unlink()
    result = outlast.verify(tmp_path)
    assert (result.format, faults(result)) == ("megatron-torch_dist", [(lost, None)])


def test_newer_megatron_has_its_common_state_as_an_item_and_digests(tmp_path):
    state = weights() | {"common_state/shard_0_1": [{"iteration": 20}]}
    folder = save_dcp(state, tmp_path / "copied", flatten=False)
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    digest = hashlib.sha256((folder / "metadata.json").read_bytes()).hexdigest()
    (folder / "integrity.json").write_text(json.dumps({"files": {"metadata.json": digest}}))
    result = outlast.verify(folder)
    assert (result.step, result.problems) == (20, ())
    (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    assert "metadata.json is damaged: its SHA-256" in said(outlast.verify(folder))


def test_megatron_bridge_is_whole_only_with_its_run_config(tmp_path):
    folder = foreign.megatron_dist(tmp_path, 20)
    for path in (folder / "train_state.pt", tmp_path / "latest_train_state.pt"):
        save({"step": torch.tensor(20)}, path)
    assert faults(outlast.verify(tmp_path)) == [("run_config.yaml", None)]
    (folder / "run_config.yaml").write_text("train: {}")
    assert outlast.verify(tmp_path, expect={"train_state.step": 20}).good


def test_torchtitan_and_its_last_save_of_the_model_alone(tmp_path):
    save_dcp(weights() | {"train_state": {"step": 10}}, tmp_path / "checkpoint/step-10")
    save_dcp(weights(), tmp_path / "checkpoint/step-20")
    (exported := tmp_path / "checkpoint/step-30").mkdir()
    safetensors.torch.save_file(weights(), exported / "model.safetensors")
    index = {"weight_map": dict.fromkeys(["head", "tail"], "model.safetensors")}
    (exported / "model.safetensors.index.json").write_text(json.dumps(index))
    last, alone, full = outlast.verify(tmp_path, all=True).checkpoints
    assert {last.format, alone.format, full.format} == {"torchtitan"}
    assert faults(last) == [("model.safetensors", "tail")]
    assert (alone.good, alone.step, full.good, full.warnings) == (True, 20, True, ())
    assert "model alone" in alone.warnings[0]


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_needs_every_ranks_optimizer(tmp_path, stage):
    older, folder = (foreign.deepspeed(tmp_path, step, stage) for step in (10, 20))
    result = outlast.verify(tmp_path, step=20, require=["module.head"])
    assert (result.format, result.path, result.problems) == ("deepspeed", str(folder), ())
    lost = []
    for file in sorted(folder.glob("*optim_states.pt"), reverse=True):
        file.unlink()
        lost.insert(0, (file.name, None))
        result = outlast.verify(tmp_path)
        assert (faults(result), result.newest_good) == (lost, str(older))
    assert len(lost) == 3


def test_sharded_lightning_needs_its_meta_file(tmp_path):
    folder = save_dcp({"state_dict": weights()}, tmp_path / "epoch=0-step=4.ckpt")
    assert faults(outlast.verify(tmp_path)) == [("meta.pt", None)]
    save({"global_step": 4, "epoch": 0}, folder / "meta.pt")
    result = outlast.verify(tmp_path, step=4, expect={"epoch": 0})
    assert (result.format, result.problems) == ("lightning", ())
