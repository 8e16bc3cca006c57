"""``outlast verify``: our own checkpoints, folders of checkpoints, and the command."""

import errno
import json
import os
import pty
import shutil
import sys
import threading

import pytest
import torch
import xxhash

import outlast
from outlast.checkpoints import checksummed, shards
from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Committed
from outlast.checkpoints.manifest import Manifest, write_shard
from outlast.cli.main import main
from outlast.protocol.values import FileSum
from outlast.storage.local import LocalStorage
from outlast.verification import series
from outlast.verification.api import examine, newest_good, newest_saved
from outlast.verification.inventory import Inventory
from outlast.verification.readers import archives, files
from support import foreign
from support.environments.bucket import Bucket
from support.foreign import cut, faults, flip, said, save, save_dcp, weights
from support.runs import OUTLAST, ROOT

FIRST, SECOND = (f"shard-0000{n}-of-00002.safetensors" for n in range(2))
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "run")


def step(run, number):
    return run / f"checkpoints/step-{number:08d}"


def commit(run, folder, sums, **fields):
    fields = {"name": "later", "step": 3, "attempt": "9", "finite": True, "metrics": {}} | fields
    manifest = Manifest(files=sums, **fields)
    (run / folder).mkdir(parents=True, exist_ok=True)
    (run / folder / "outlast.json").write_bytes(checksummed.encode(manifest))
    journal = Journal(LocalStorage(run))
    journal.refresh()
    journal.append(Committed(manifest.entry(folder), folder))


def report(run, folder, **fields):
    """Commits whatever is in the folder, as ``outlast.train.report`` does."""
    sums = {}
    for path in filter(os.path.isfile, (run / folder).rglob("*")):
        data = path.read_bytes()
        segments = [(len(data), xxhash.xxh3_64_hexdigest(data))] if data else []
        sums[str(path.relative_to(run / folder))] = FileSum(len(data), segments)
    commit(run, folder, sums, kind="files", **fields)


def test_a_run_is_judged_by_the_checkpoint_that_it_would_resume(run):
    expect = {"data.offset": 4, "optimizer.state.0.step": 2, "own.rank1": 1, "plain.numpy": 0.5}
    for path in (run, run / "checkpoints", step(run, 2)):
        result = outlast.verify(path, step=2, require=["model.1."], expect=expect)
        assert (result.path, result.format, result.problems) == (str(step(run, 2)), "outlast", ())
    assert newest_saved(run) == (2, str(step(run, 2)))


def test_every_damaged_shard_is_named_with_its_tensor_and_the_way_back(run):
    flip(step(run, 2) / FIRST, bytes(outlast.load(run)["tensors"]["float64"].untyped_storage()))
    cut(step(run, 2) / SECOND, 1)
    for path in (run, step(run, 2)):
        result = outlast.verify(path)
        assert [name for name, _ in faults(result)] == [FIRST, SECOND]
        assert result.problems[0].tensor == "tensors.float64"
        assert result.problems[1].tensor.startswith("optimizer.")
        assert result.newest_good == str(step(run, 1))
    path, (reason,) = newest_good(run)
    assert path == str(step(run, 1))
    assert FIRST in reason


@pytest.mark.parametrize(
    "harm",
    [os.unlink, cut, lambda p: flip(p, b"attempt"), lambda p: [os.unlink(p), os.mkfifo(p)]],
)
def test_a_bad_manifest_is_damage(run, harm):
    harm(step(run, 2) / "outlast.json")
    for path in (run, step(run, 2)):
        assert faults(outlast.verify(path)) == [("outlast.json", None)]


def test_a_damaged_journal_is_reported_beside_what_is_still_good(run):
    cut(record := max((run / "journal").iterdir()), 9)
    result = outlast.verify(run)
    assert (faults(result), result.newest_good) == ([(record.name, None)], str(step(run, 2)))
    record.unlink()
    os.mkfifo(record)
    assert "not a regular file" in said(outlast.verify(run))


def test_a_checkpoint_that_the_journal_has_lost_is_judged_and_named(run):
    while any(b"step-00000002" in each.read_bytes() for each in (run / "journal").iterdir()):
        max((run / "journal").iterdir()).unlink()
    result = outlast.verify(run)
    assert (result.good, result.path) == (True, str(step(run, 2)))
    assert "has no record of checkpoints/step-00000002" in result.warnings[0]


def test_pieces_with_good_checksums_must_still_tile_their_tensor(run):
    piece = shards.Piece("w", "U8", (2,), (0,), (4,))
    sums = {}
    for rank, name in enumerate((FIRST, SECOND)):
        fields = {"v": shards.Field("value", [{"tensor": "w"}, {"tensor": "lost"}])}
        head, _ = shards.lay_out(shards.Contents(1, 3, 0, rank, fields), [piece])
        sums[name] = write_shard(LocalStorage(run), f"later/{name}", memoryview(head + b"ab"))
    commit(run, "later", sums)
    result = outlast.verify(run, quick=True)
    assert faults(result) == [("later", "lost"), ("later", "w")]
    assert "overlap" in said(result)


def test_a_checkpoint_that_is_not_finite_is_passed_over(run):
    report(run, "later", finite=False)
    result = outlast.verify(run)
    assert (result.good, result.path) == (True, str(step(run, 2)))
    assert "not finite" in result.warnings[0]


def test_a_folder_that_holds_another_save_than_the_journals_is_damage(run):
    shutil.rmtree(step(run, 2))
    shutil.copytree(step(run, 1), step(run, 2))
    assert "holds step 1" in said(outlast.verify(run))


def test_reported_files_are_judged_by_their_manifest_alone(run):
    folder = save_dcp({"model": weights(), "epoch": 5}, run / "any/where")
    save([], folder / "deep/down.pt").write_bytes(b"not what its name says")
    (folder / "empty").touch()
    report(run, "any/where", metrics={"loss": 0.5})
    (folder / "unlisted.pt").touch()
    assert str(folder / "unlisted.pt") in outlast.verify(run).unchecked_files
    result = outlast.verify(
        run, step=3, require=["model."], expect={"epoch": 5, "metrics.loss": 0.5}
    )
    assert (result.path, result.format, result.problems) == (str(folder), "outlast", ())
    flip(folder / "deep/down.pt", b"name")
    (folder / "empty").unlink()
    assert faults(outlast.verify(run)) == [("down.pt", None), ("empty", None)]
    report(run, "nothing", name="nothing")
    assert outlast.verify(run).good


def test_storage_that_fails_is_an_error_and_passes_nothing_over(run, monkeypatch):
    def fail(self, path, offset, buffer):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(LocalStorage, "read_into", fail)
    for call in (outlast.verify, newest_good):
        with pytest.raises(outlast.CheckpointError, match="cannot be read: Input/output error"):
            call(run)


def test_megatrons_tracker_decides_and_a_newer_folder_does_not_count(tmp_path):
    older, tracked, newer = (foreign.megatron_dist(tmp_path, n) for n in (9, 10, 11))
    (tmp_path / TRACKER).write_text(" 10\r\n")
    result = outlast.verify(tmp_path)
    assert (result.good, result.path) == (True, str(tracked))
    assert newer.name in result.warnings[0]
    assert newest_saved(tmp_path) == (10, str(tracked))
    shutil.rmtree(tracked)
    assert faults(outlast.verify(tmp_path)) == [(tracked.name, None)]
    path, reasons = newest_good(tmp_path)
    assert (path, len(reasons)) == (str(older), 2)
    newer.rename(tmp_path / "release")
    (tmp_path / TRACKER).write_text("release")
    assert outlast.verify(tmp_path).path == str(tmp_path / "release")


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", "is empty"),
        (b"ten", "holds 'ten'"),
        (b"-1", "holds '-1'"),
        (b"\xef\xbb\xbf10", "byte-order mark"),
        ("10".encode("utf-16"), "byte-order mark"),
        (b"1" * 300, "whole number"),
        (b"1" * 5000, "one short line"),
        (None, "is missing"),
    ],
)
def test_a_tracker_that_megatron_could_not_read_is_damage(tmp_path, monkeypatch, data, text):
    monkeypatch.setattr(series, "_TRACKER_PATIENCE_S", 0)
    folder = foreign.megatron_dist(tmp_path, 10)
    (tmp_path / TRACKER).unlink() if data is None else (tmp_path / TRACKER).write_bytes(data)
    result = outlast.verify(tmp_path)
    assert (faults(result), result.newest_good) == ([(TRACKER, None)], str(folder))
    assert text in said(result)


def test_a_tracker_that_is_briefly_empty_is_read_again(tmp_path, monkeypatch):
    folder = foreign.megatron_dist(tmp_path, 10)
    foreign.megatron_dist(tmp_path, 20)
    (tmp_path / TRACKER).write_text("")
    monkeypatch.setattr(series.time, "sleep", lambda _: (tmp_path / TRACKER).write_text("10"))
    assert newest_saved(tmp_path) == (10, str(folder))


@pytest.mark.parametrize(
    "pattern",
    [
        "step_{}/model.pt", "{}/model.pt", "epoch-{}/inner/state.pth", "ckpt_{}.pt", "{}.pt",
        "gpt2-step={}.ckpt", "model_epoch{}_loss0.31.pth", "checkpoint{}.pth.tar", "resnet50_{}.pt",
    ],
)  # fmt: skip
def test_a_scripts_own_names_are_ordered_by_number(tmp_path, pattern):
    older, _, newer = (save(weights(), tmp_path / pattern.format(n)) for n in (9, 8, 10))
    save(weights(), tmp_path / f"tmp-{pattern.format(11)}")
    (tmp_path / "log_12.txt").touch()
    (tmp_path / "logs").mkdir()
    top = {file: str(tmp_path / file.relative_to(tmp_path).parts[0]) for file in (older, newer)}
    assert newest_good(tmp_path) == (top[newer], [])
    cut(newer)
    assert newest_saved(tmp_path).path == top[newer]
    assert newest_good(tmp_path)[0] == top[older]


@pytest.mark.parametrize("pattern", ["step_{step}/{name}.pt", "{name}_{step:04d}.pt"])
def test_a_save_that_was_cut_off_between_two_files_is_incomplete(tmp_path, pattern):
    for number, name in [(9, "model"), (9, "optimizer"), (10, "model")]:
        save(weights(), tmp_path / pattern.format(step=number, name=name))
    result = outlast.verify(tmp_path)
    (problem,) = result.problems
    assert problem.file == str(tmp_path / pattern.format(step=10, name="optimizer"))
    assert "9" in os.path.basename(result.newest_good)
    save(weights(), tmp_path / pattern.format(step=10, name="optimizer"))
    assert outlast.verify(tmp_path).good


@pytest.mark.parametrize("pattern", ["ckpt_{}.pt", "step_{}/model.pt"])
def test_numbers_that_are_no_steps_mislead_nobody(tmp_path, pattern):
    job = tmp_path / "48213"
    save(weights(), job / pattern.format(5))
    (job / "samples_step_7").mkdir()
    (job / "samples_step_7/0.png").touch()
    path = str(job / pattern.format(5).partition("/")[0])
    assert (newest_good(job), outlast.verify(job).path) == ((path, []), path)
    for rank in (0, 1):
        save(weights(), tmp_path / f"step_3/model_{rank}.pt")
    assert outlast.verify(tmp_path / "step_3").shards == ("model_0.pt", "model_1.pt")


def test_files_by_rank_are_one_checkpoint(tmp_path):
    for rank in (0, 1, 2):
        save(weights(), tmp_path / f"model_rank_{rank}.pt")
    result = outlast.verify(tmp_path)
    assert (result.good, result.path, len(result.shards)) == (True, str(tmp_path), 3)
    (tmp_path / "model_rank_1.pt").unlink()
    assert faults(outlast.verify(tmp_path)) == [("model_rank_1.pt", None)]


def test_a_file_that_is_overwritten_tells_its_step_by_its_contents(tmp_path):
    assert (newest_saved(tmp_path), newest_good(tmp_path / "absent")) == (None, (None, []))
    for number in (1, 2):
        file = save({"step": number}, tmp_path / "ckpt.pt")
        assert newest_saved(tmp_path) == (number, str(file))


def test_a_log_beside_a_checkpoint_does_not_make_it_new(tmp_path):
    for name in ("model.pt", "optimizer.pt"):
        os.utime(save(weights(), tmp_path / name), (1, 1))
    before = Inventory.take(str(tmp_path))
    (tmp_path / "train.log").write_text("got SIGTERM")
    assert Inventory.take(str(tmp_path)).new_since(before) is None
    save(weights(), tmp_path / "model.pt")
    assert Inventory.take(str(tmp_path)).new_since(before).path == str(tmp_path)


def test_an_overwritten_file_is_new_by_its_step_where_no_clock_tells(tmp_path):
    os.utime(save({"step": 1}, tmp_path / "last.pt"), (1, 1))
    before = Inventory.take(str(tmp_path))
    os.utime(file := save({"step": 2}, tmp_path / "last.pt"), (1, 1))
    assert Inventory.take(str(tmp_path)).new_since(before) == (2, str(file))


def test_a_new_checkpoint_is_judged_alone_in_a_folder_named_like_a_step(tmp_path):
    cut(save(weights(), tmp_path / "model_7/weights_100.pt"))
    file = save(weights(), tmp_path / "model_7/weights_200.pt")
    inventory = Inventory.take(str(file.parent))
    result = inventory.verify(inventory.newest, None)
    assert (result.good, result.path, result.step) == (True, str(file), 200)


@pytest.mark.parametrize("old_format", [False, True])
def test_a_checkpoint_that_is_only_past_a_limit_is_not_passed_over(
    tmp_path, monkeypatch, old_format
):
    monkeypatch.setattr(archives, "MAX_METADATA_BYTES", 2**16)
    older = save(weights(), tmp_path / "step_1/a.pt").parent
    options = {"_use_new_zipfile_serialization": not old_format}
    save({"text": "x" * 2**17}, tmp_path / "step_2/a.pt", **options)
    with pytest.raises(outlast.CheckpointError, match=r"step_2/a\.pt .* past the limit"):
        newest_good(tmp_path)
    result = outlast.verify(tmp_path)
    assert (result.exit_code, result.newest_good) == (1, str(older))
    cut(save(weights(), tmp_path / "step_2/b.pt"))
    assert newest_good(tmp_path)[0] == str(older)


def test_streaming_allocates_no_buffer_for_each_part(tmp_path, monkeypatch):
    file = save([torch.zeros(files.CHUNK_BYTES // 6) for _ in range(24)], tmp_path / "a.pt")
    sizes = []
    monkeypatch.setattr(
        files, "bytearray", lambda n: sizes.append(n) or bytearray(n), raising=False
    )
    assert outlast.verify(file).good
    assert sum(size > 2**20 for size in sizes) <= 16


def test_an_empty_step_folder_is_incomplete(tmp_path):
    older = save_dcp(weights(), tmp_path / "step_1")
    (tmp_path / "step_2").mkdir()
    result = outlast.verify(tmp_path)
    assert (result.exit_code, result.step, result.newest_good) == (1, 2, str(older))


def test_progress_rises_to_the_total_and_an_interruption_ends_the_readers(tmp_path):
    file, calls = save(torch.zeros(files.CHUNK_BYTES), tmp_path / "a.pt"), []
    assert examine(str(file), progress=lambda *call: calls.append(call)).good
    done = [call[1] for call in calls]
    assert done == sorted(done)
    assert len(set(done)) > 4
    assert calls[-1][1] == calls[-1][2] > 4 * files.CHUNK_BYTES

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        examine(str(file), progress=interrupt)
    assert not [each for each in threading.enumerate() if "verify" in each.name]


def test_the_command_exits_0_1_or_2_and_says_why(run, tmp_path, capfd):
    def says(code, *arguments):
        assert main(["verify", *map(str, arguments)]) == code
        return "".join(capfd.readouterr())

    assert "no resume was tried" in says(0, run, "--step=2", "--expect", "data.epoch=0")
    assert "not of step 3" in says(1, run, "--step=3")
    assert "is missing" in says(2, tmp_path / "absent")
    assert "is not a checkpoint" in says(2, run / "events.jsonl")
    assert "not a regular file" in says(2, os.devnull)
    assert "KEY=VALUE" in says(2, run, "--expect", "step")
    assert "whole number" in says(2, run, "--step=-1")
    assert "must begin with s3://" in says(2, "ftp://host/run")
    assert "s3:/bucket/run: a URL" in says(2, "s3:/bucket/run")
    cut(step(run, 1) / FIRST, 1)
    assert "GOOD" in says(0, run)
    assert f"BAD: {step(run, 1)}" in says(1, run, "--all")
    cut(step(run, 2) / FIRST, 1)
    assert "no good checkpoint" in says(1, run)
    verdict = json.loads(says(1, run, "--json", "--all"))
    assert (verdict["format"], verdict["step"], verdict["good"]) == ("outlast", 2, False)
    assert (verdict["shards"], len(verdict["checkpoints"])) == ([FIRST, SECOND], 2)
    assert verdict["problems"][0].keys() == {"file", "message", "tensor"}
    assert verdict["checks"]


def test_a_terminal_gets_a_bar_and_no_escape_from_a_name_and_torch_is_not_needed(lab):
    file = save({"\x1b]0;owned\x07\nGOOD": weights()["head"]}, lab.folder / "[red]\x1b[9m[b.pt")
    flip(file)
    code = "import sys; sys.modules.update(torch=None, numpy=None, safetensors=None);"
    code += "from outlast.cli.main import main; sys.exit(main())"
    ours, theirs = pty.openpty()
    options = {"stdout": theirs, "stderr": theirs, "env": {"TERM": "xterm", "COLUMNS": "120"}}
    lab.spawn(sys.executable, "-c", code, "verify", file, **options).exits(1)
    os.set_blocking(ours, False)
    shown = b"".join(iter(lambda: _waiting(ours), b"")).decode()
    os.close(ours), os.close(theirs)
    assert "verifying [red]?[9m[b.pt" in shown
    assert r"(in \x1b]0;owned\x07\nGOOD)" in shown
    assert "\x1b[9m" not in shown


def _waiting(fd):
    try:
        return os.read(fd, 2**16)
    except BlockingIOError:
        return b""


def test_object_storage_is_verified_in_place(lab, run):
    older, newer = (foreign.megatron_dist(lab.folder / "up/megatron", n) for n in (10, 20))
    flip(newer / "__0_0.distcp")
    save(torch.zeros(files.CHUNK_BYTES // 2), lab.folder / "up/one.pt")
    run.rename(lab.folder / "up/run")
    bucket = Bucket(lab)
    try:
        bucket.call(
            "import pathlib; [obstore.put(store, str(p), p.read_bytes())"
            " for p in pathlib.Path('up').rglob('*') if p.is_file()]"
        )

        def verdict(path, code):
            command = [*bucket.prefix, *OUTLAST, "verify", f"s3://runs/up/{path}", "--json"]
            return json.loads(lab.spawn(*command, env=bucket.environment).exits(code).output)

        assert verdict("run/", 0)["path"] == "s3://runs/up/run/checkpoints/step-00000002"
        assert verdict("one.pt", 0)["format"] == "torch"
        assert verdict("absent", 2)["format"] is None
        damaged = verdict("megatron", 1)
        assert damaged["problems"][0]["tensor"] == "head"
        assert damaged["newest_good"] == f"s3://runs/up/megatron/{older.name}"
    finally:
        bucket.close()
