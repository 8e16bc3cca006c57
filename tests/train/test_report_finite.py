"""Which reported files count as not finite, and what retention makes of that."""

import math
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from outlast.agent import scanner
from outlast.core.checkpointing import retention
from outlast.core.checkpointing.catalog import Catalog
from outlast.protocol.entries import CatalogEntry, RetentionHint
from outlast.protocol.values import Score
from outlast.storage.local import LocalStorage
from outlast.verification.readers import files, floats
from support.foreign import rezip, save, save_dcp

NAN, INF = math.nan, math.inf
DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16,
    "F8_E5M2": torch.float8_e5m2, "F8_E4M3": torch.float8_e4m3fn,
}  # fmt: skip
EDGES = st.sampled_from([0, 0, 1, 0x7B, 0x7C, 0x7E, 0x7F, 0x80, 0xE0, 0xF0, 0xFC, 0xFF])


@given(st.sampled_from(sorted(DTYPES)), st.lists(EDGES, min_size=16, max_size=16))
def test_raw_floats_are_judged_as_torch_does(dtype, data):
    values = torch.frombuffer(bytearray(data), dtype=DTYPES[dtype]).double()
    kinds = {"NaN": values.isnan(), "inf": values.isposinf(), "-inf": values.isneginf()}
    assert floats.non_finite_kinds(bytearray(data), dtype) == {
        kind for kind in kinds if kinds[kind].any()
    }


def found(folder):
    """By two nodes, each with its share."""
    scans = [
        scanner.scan_files(LocalStorage(folder.parent), folder.name, part, 2, []) for part in (0, 1)
    ]
    return [file.nonfinite for scan in scans for file in scan.values() if file.nonfinite]


def arrays(state):
    return {key: value.numpy() for key, value in state.items()}


WRITERS = {
    "torch": lambda state, folder: save(state, folder / "deep/state"),
    "old": lambda state, folder: save(state, folder / "a.pt", _use_new_zipfile_serialization=False),
    "deflated": lambda state, folder: rezip(save(state, folder / "a.pt"), zipfile.ZIP_DEFLATED),
    "safetensors": lambda state, folder: safetensors.torch.save_file(state, folder / "a.bin"),
    "dcp": lambda state, folder: save_dcp(state, folder / "sharded", thread_count=2),
    "npz": lambda state, folder: np.savez_compressed(folder / "a.npz", **arrays(state)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_one_nan_at_the_end_of_a_large_weight_is_found_in_every_format(tmp_path, writer):
    state = {
        "a.count": torch.tensor([-1, 2**31 - 1], dtype=torch.int32),  # As floats, both are NaN.
        "attn.bias": torch.tensor([0, -INF]),
        "best_loss": torch.tensor(INF),
        "head.weight": torch.rand(files.CHUNK_BYTES // 4 + 3),
    }
    for last, expected in ((3e38, []), (NAN, ["has NaN in head.weight"])):
        state["head.weight"][-1] = last
        (folder := tmp_path / str(last)).mkdir()
        WRITERS[writer](state, folder)
        assert found(folder) == expected


@pytest.mark.parametrize(
    ("key", "value", "finite"),
    [
        ("score.weight", [-INF], False),
        ("mask_decoder.attn.in_proj_weight", [INF], False),
        ("optimizer.state.0.exp_avg_sq", [INF], False),
        ("norm.running_var", [NAN], False),
        ("pos_embed", [1, NAN], False),
        ("w", [INF], False),
        ("causal", [0, -INF], True),
        ("attention_mask", [INF], True),
        ("observer.min_val", [INF], True),
        ("criterion.weight", [1, INF], True),
        ("callbacks.ModelCheckpoint.kth_value", [INF], True),
        ("metrics.f1", [0.5, NAN], True),
        ("perplexity", NAN, True),
    ],
)
def test_a_tensors_key_tells_what_it_may_hold(tmp_path, key, value, finite):
    save({key: torch.tensor(value, dtype=torch.bfloat16)}, tmp_path / "best.pt")
    assert bool(found(tmp_path)) != finite


def test_pickled_modules_views_and_files_that_do_not_parse(tmp_path):
    flat = torch.tensor([NAN, 1, 2, NAN])
    save({"weight": flat[1:3]}, tmp_path / "view.pt")
    (tmp_path / "broken.pt").write_bytes(b"PK\x03\x04 nothing")
    (tmp_path / "broken.npz").write_bytes(b"nothing")
    np.save(tmp_path / "metrics.npy", flat.numpy())
    assert found(tmp_path) == []
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    model[0].weight.data.fill_(-INF)
    save(model, tmp_path / "whole.pt")
    save({"weight": flat.to(torch.float8_e4m3fn)}, tmp_path / "small.pt")
    np.save(tmp_path / "array.npy", flat.numpy())
    assert sorted(found(tmp_path)) == ["has -inf in 0.weight", "has NaN", "has NaN in weight"]


def kept(entries, keep, score=None):
    gone = retention.surplus(Catalog(entries), keep, score)
    return [each.step for each in entries if each not in gone]


def entry(step, finite=True, best=None, **metrics):
    return CatalogEntry(
        f"{step}", step, "", "", metrics, finite, "files", wish=RetentionHint(best=best)
    )


def test_retention_keeps_the_one_to_resume_from_beside_the_best():
    entries = [entry(1, loss=1), entry(2, loss=3), entry(3, False, loss=0), entry(4, False, loss=0)]
    assert kept(entries, 1, Score("loss", "min")) == [1, 2, 4]


def test_a_frameworks_best_that_is_not_finite_does_not_replace_the_one_before():
    entries = [entry(1, best=1), entry(2, best=1), entry(3, False, best=3), entry(4, best=3)]
    assert kept(entries, 1) == [1, 4]
    assert kept([entries[0], entries[3], entry(5, best=3)], 1) == [1, 5]
