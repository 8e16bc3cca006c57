"""Saves that are copied to memory, and written in the background."""

import glob
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import torch

from outlast.integrations.saving import buffers
from outlast.integrations.saving.readers import ReaderGate
from outlast.integrations.saving.writer import BackgroundWriter, saved_sizes

LARGE = 2**18


@pytest.fixture
def writer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield (writer := BackgroundWriter())
    writer._thread.shutdown()


def state(device="cpu"):
    kinds = (torch.bfloat16, torch.int64, torch.bool, torch.float16, torch.uint8, torch.float64)
    values = {f"é{kind}": torch.arange(7, device=device).to(kind) for kind in kinds}
    values |= {"empty": torch.ones(0, 3), "scalar": torch.tensor(3.0)}
    return values | {name: torch.rand(2, LARGE, device=device) for name in "ba"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_files_hold_what_was_saved_and_the_next_save_uses_the_same_memory(
    writer, tmp_path, monkeypatch, device
):
    for _ in range(2):
        values = state(device)
        nested = {"values": values, "view": values["a"].t()[5:], "log": [1]}
        safetensors.torch.save_file(values, "theirs.safetensors", {"format": "pt"})
        with open("theirs.pt", "wb") as file:
            torch.save(nested, file)
        with writer.capturing("."):
            safetensors.torch.save_file(values, "ours.safetensors", metadata={"format": "pt"})
            torch.save(nested, tmp_path / "draft.pt")
            os.replace("draft.pt", "ours.pt")
        assert os.path.getsize("ours.pt") == os.path.getsize("ours.safetensors") == 0
        values["a"] += 1
        nested["log"].append(2)
        writer.wait()
        for kind in ("pt", "safetensors"):
            ours, theirs = ((tmp_path / f"{n}.{kind}").read_bytes() for n in ("ours", "theirs"))
            assert ours[:1000] == theirs[:1000]
            assert hash(ours) == hash(theirs)
        monkeypatch.setattr(buffers, "available_bytes", None)  # An allocation would call it.


def test_what_is_small_elsewhere_or_read_again_is_written_at_once(writer):
    values = state()
    os.mkdir("out")
    with writer.capturing("out"):
        torch.save([1], "out/small")
        torch.save(values, "elsewhere")
        (thread := threading.Thread(target=torch.save, args=(values, "out/thread"))).start()
        thread.join()
        torch.save(values, "out/read")
        shutil.copy("out/read", "copy")
        torch.save(values, "out/twice")
        torch.save([2], "out/twice")
        with pytest.raises(RuntimeError, match="share memory"):
            safetensors.torch.save_file(dict.fromkeys("ab", values["a"]), "out/tied")
    assert not writer.has_captured
    assert (torch.load("out/small"), torch.load("out/twice")) == ([1], [2])
    for path in ("elsewhere", "out/thread", "copy"):
        torch.testing.assert_close(torch.load(path), values)


def test_when_memory_runs_short_the_save_is_written_at_once(writer, monkeypatch):
    room = iter([6 * 2**20])  # Half of it holds one of the large tensors.
    monkeypatch.setattr(buffers, "available_bytes", lambda: next(room, 0))
    values = state()
    with writer.capturing("."):
        torch.save(values, "a.pt")
        safetensors.torch.save_file(values, "a.safetensors")
    assert not writer.has_captured
    torch.testing.assert_close(torch.load("a.pt"), values)
    torch.testing.assert_close(safetensors.torch.load_file("a.safetensors"), values)


def test_a_first_save_uses_the_memory_that_was_reserved(writer, monkeypatch):
    model = torch.nn.Linear(512, 512)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    writer.reserve(saved_sizes(model.parameters(), [optimizer]))
    monkeypatch.setattr(buffers, "available_bytes", None)  # An allocation would call it.
    with writer.capturing("."):
        torch.save(saved := [model.state_dict(), optimizer.state_dict()["state"]], "a.pt")
    writer.wait()
    torch.testing.assert_close(torch.load("a.pt"), saved)


@pytest.mark.parametrize(
    "read",
    [
        lambda: pathlib.Path("out/a.ckpt").read_text(),
        lambda: os.path.getsize("alias/a.ckpt"),
        lambda: glob.glob("out/*.ckpt")[0],
        lambda: next(pathlib.Path().rglob("*.ckpt")),
        lambda: os.stat(shutil.copytree("out", "copy", symlinks=True) + "/a.ckpt"),
        lambda: subprocess.run(["cat", "out/a.ckpt"], check=True),
    ],
)
def test_a_reader_waits_for_a_file_that_is_being_written(writer, read):
    os.mkdir("out")
    os.symlink("out", "alias")
    os.symlink("a.ckpt", "out/last.ckpt")
    real, gate = os.stat, ReaderGate(lambda: pathlib.Path("out/a.ckpt").write_text("whole"))
    gate.close("out", ".ckpt")
    try:
        pathlib.Path("out/metrics.csv").write_text("1")
        with gate.passing():
            assert not os.path.exists("out/a.ckpt")
        read()
    finally:
        gate.open()
    assert os.path.exists("out/a.ckpt")
    assert os.stat is real


def test_a_failed_write_names_its_cause_and_nothing_is_done_after_it(writer):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * 2**20, limits[1]))
    try:
        with writer.capturing("."):
            torch.save(state(), "a.pt")
        writer.start()
        writer.then(lambda: os.mkdir("after"))
        with pytest.raises(OSError, match=r"cannot write .*File too large"):
            writer.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert os.listdir() == ["a.pt"]


def test_a_script_that_rewrites_a_linked_file_leaves_the_runs_copy_as_it_was(lab):
    text = """
        import os, pathlib, shutil, torch
        from outlast.integrations.saving import links

        links.copy_on_write()
        ours = pathlib.Path("the run's")
        ours.write_bytes(b"saved")

        def append(path):
            with open(path, "ab") as file:
                file.write(b"!")
            assert pathlib.Path(path).read_bytes() == b"saved!"

        for write in (append, lambda path: torch.save(1, path), lambda p: shutil.copy(__file__, p)):
            links.link(ours, "theirs")
            assert not os.stat("theirs").st_mode & 0o222
            shutil.copy("theirs", "copy")
            for path in ("theirs", "copy"):
                write(path)
                assert os.stat(path).st_mode & 0o200
                os.unlink(path)
            assert ours.read_bytes() == b"saved"
    """
    lab.spawn(sys.executable, lab.script(text)).exits()
