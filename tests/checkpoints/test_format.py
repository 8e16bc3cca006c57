"""What is stored opens in stock readers, exports whole, and opens in every later release."""

import json
import shutil
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from scripts import every_type

import outlast
from support.runs import OUTLAST, ROOT, SCRIPTS, Lab, read_lines

STORED = sorted((ROOT / "tests/fixtures").glob("run-v*"))


@pytest.fixture(scope="module")
def fresh():
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        lab.run("--nproc-per-node", 2, SCRIPTS / "every_type.py", 2)
        yield lab.run_dir


@pytest.fixture(params=["fresh", *STORED], ids=lambda param: getattr(param, "name", param))
def run_dir(request, lab):
    source = request.getfixturevalue("fresh") if request.param == "fresh" else request.param
    return shutil.copytree(source, lab.run_dir)


def assert_is_the_zoo(fields):
    assert fields["step"] == 2
    assert fields["plain"] == every_type.plain()
    assert fields["own"] == [0, 1]
    assert fields["tensors"].keys() == every_type.tensors().keys()
    assert all(
        every_type.same_bits(fields["tensors"][name], t) for name, t in every_type.tensors().items()
    )
    assert fields["model"]["0.weight"].data_ptr() == fields["model"]["1.weight"].data_ptr()
    assert fields["optimizer"]["state"][0]["step"] == 2
    every_type.build().model.load_state_dict(fields["model"])


def test_a_run_of_each_format_loads_and_resumes(lab, run_dir):
    assert_is_the_zoo(outlast.load(run_dir))
    assert all(event["v"] == 1 for event in read_lines(run_dir / "events.jsonl"))
    lab.run("--reopen", "--nproc-per-node", 2, SCRIPTS / "every_type.py", 4, "blank")
    rank_0s_samples = [step.indices[0] for step in outlast.Data(range(5), 2, epochs=None, steps=4)]
    assert outlast.load(run_dir)["seen"] == rank_0s_samples


def test_there_is_a_stored_run_of_the_current_format(fresh):
    version = json.loads(next(fresh.glob("checkpoints/*/outlast.json")).read_text())["version"]
    assert STORED[-1].name == f"run-v{version}"


def test_stock_safetensors_and_dcp_read_the_shards(fresh):
    folder, ours = fresh / "checkpoints/step-00000002", outlast.load(fresh)
    stock = {}
    for path in folder.glob("*.safetensors"):
        stock |= safetensors.torch.load_file(path)
    assert all(
        every_type.same_bits(stock[f"tensors.{name}"], t)
        for name, t in every_type.tensors().items()
    )
    target = {"model": {name: torch.zeros_like(tensor) for name, tensor in ours["model"].items()}}
    with warnings.catch_warnings(action="ignore"):  # It says that there is no process group.
        dcp.load(target, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    torch.testing.assert_close(target["model"], dict(ours["model"]), rtol=0, atol=0)


def test_export_to_pt_holds_all_that_load_gives(lab, fresh):
    lab.spawn(*OUTLAST, "export", fresh, "all.pt").exits()
    assert zipfile.ZipFile(lab.folder / "all.pt").testzip() is None
    assert_is_the_zoo(torch.load(lab.folder / "all.pt", weights_only=False))
    lab.spawn(*OUTLAST, "export", "--field", "model", fresh, "model.pt").exits()
    model = torch.load(lab.folder / "model.pt", weights_only=True, mmap=True)
    torch.testing.assert_close(model, outlast.load(fresh)["model"], rtol=0, atol=0)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in model.values())


def test_export_to_safetensors_needs_no_torch(lab, fresh):
    lab.script("raise ImportError", "site/torch.py")
    env = {"PYTHONPATH": str(lab.folder / "site")}
    lab.spawn(*OUTLAST, "export", "--field", "model", fresh, "m.safetensors", env=env).exits()
    model = safetensors.torch.load_file(lab.folder / "m.safetensors")
    torch.testing.assert_close(model, dict(outlast.load(fresh)["model"]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("run out.bin", 2, "must end in"),
        ("run", 2, "FILE"),
        ("--field nothing run out.safetensors", 2, "there are model, optimizer"),
        ("run run/checkpoints/step-00000001/x.safetensors", 2, "inside a checkpoint"),
        ("absent out.safetensors", 1, "does not exist"),
        ("run absent/out.safetensors", 1, "cannot write absent/out.safetensors"),
        ("run/checkpoints/step-00000002 out.safetensors", 1, "is damaged"),
    ],
)
def test_a_failed_export_says_why_and_leaves_the_target_as_it_was(
    lab, fresh, arguments, code, said
):
    shutil.copytree(fresh, lab.run_dir)
    with next(lab.run_dir.glob("checkpoints/*2/shard-00001*")).open("r+b") as shard:
        shard.seek(-1, 2)
        shard.write(b"\x55")
    (lab.folder / "out.safetensors").write_text("precious")
    output = lab.spawn(*OUTLAST, "export", *arguments.split()).exits(code).output
    assert said in output
    assert len(output.splitlines()) == 1
    assert [path.read_text() for path in lab.folder.glob("out*")] == ["precious"]


@pytest.mark.long
def test_the_example_runs_under_plain_python_on_a_users_text(lab):
    text = lab.folder / "text.txt"
    text.write_bytes("\ufeffÜber den Wolken 雲\r\n".encode() * 20 + b"\xff")
    example = [sys.executable, ROOT / "examples/gpt.py", "--steps", 2, "--text"]
    assert "final weights" in lab.spawn(*example, text).exits().output
    assert lab.run(*example[1:], "absent.txt", code=2).output.count("cannot read absent.txt") == 1
