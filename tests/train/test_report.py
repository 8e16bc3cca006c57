"""``report``: the ways to upload, what is committed, and what is refused."""

import functools
import itertools
import json
import math
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kit
import outlast
from outlast import train
from outlast.train import Checkpoint
from outlast.train import CheckpointConsistencyMode as Consistency
from outlast.train import CheckpointUploadMode as Mode
from support.environments.bucket import Bucket
from support.reporting import fit, listing, loaded, rank, report, report_weight, saved
from support.runs import OUTLAST, wait_until

PAIRS = list(itertools.combinations_with_replacement([*Mode, None], 2))


def files_in(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


def make(folder, name="file", text="text"):
    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
    Path(folder, name).write_text(text)
    return Checkpoint.from_directory(folder)


@pytest.mark.parametrize("order", [1, -1])
def test_all_ten_pairs_of_ways_merge_and_commit_in_order(notebook, order):
    def function():
        storage, newest = train.get_context().get_storage(), -1
        for index, pair in enumerate(PAIRS):
            mode, name = pair[::order][rank()], f"pair_{index}"
            place = storage.build_checkpoint_path_from_name(name)
            folder = place if mode is Mode.NO_UPLOAD else f"local/{name}/{rank()}"
            checkpoint = mode and make(folder, f"deep/rank{rank()}", f"{index}")
            train.report({"index": index, "rank": rank()}, checkpoint, name, mode or Mode.SYNC)
            latest = train.get_checkpoint()
            if mode in (Mode.SYNC, Mode.NO_UPLOAD):
                assert latest == Checkpoint(place)
            now = int(latest.path.rpartition("_")[2]) if latest else -1
            assert now >= newest
            newest = now

    result = fit(notebook, function, 2)
    assert len(PAIRS) == 10
    assert [m for _, m in result.best_checkpoints] == [{"index": i, "rank": 0} for i in range(9)]
    for index, (checkpoint, _) in enumerate(result.best_checkpoints):
        modes = PAIRS[index][::order]
        expected = [f"deep/rank{r}" for r, mode in enumerate(modes) if mode]
        assert checkpoint.path == f"{notebook.run_dir}/checkpoints/pair_{index}"
        assert files_in(checkpoint.to_directory(f"copy{index}")) == expected
        manifest = json.loads(Path(checkpoint.path, "outlast.json").read_text())
        assert list(manifest["body"]["files"]) == expected
        assert outlast.verify(checkpoint.path).good
        for r, mode in enumerate(modes):
            assert os.path.exists(f"local/pair_{index}/{r}") == (mode is Mode.SYNC)


def test_a_slow_upload_holds_back_later_commits_and_is_absent_at_a_timeout(notebook):
    def slowly(checkpoint, name):
        kit.wait_for("upload")
        return train.get_context().get_storage().persist_current_checkpoint(checkpoint, name)

    def function():
        assert listing() == []
        slow = make("slow") if rank() == 1 else None
        train.report({"n": 1}, slow, None, Mode.ASYNC, checkpoint_upload_fn=slowly)
        train.report({"n": 2}, make("quick") if rank() == 0 else None)
        if rank() == 0:
            assert listing(consistency_mode=Consistency.COMMITTED, timeout_s=0.2) == []
            notebook.allow("upload")
        return listing(consistency_mode=Consistency.COMMITTED)

    assert fit(notebook, function, 2).return_value == [
        ({"n": 1}, "COMMITTED"),
        ({"n": 2}, "COMMITTED"),
    ]


def test_every_default_upload_goes_through_the_storage_context(notebook):
    def function():
        storage, names = train.get_context().get_storage(), []
        persist = storage.persist_current_checkpoint
        storage.persist_current_checkpoint = lambda c, n: names.append(n) or persist(c, n)
        train.report({}, make("a"), "one", Mode.ASYNC)
        train.report({}, make("b"), "two")
        return names

    assert fit(notebook, function).return_value == ["one", "two"]


def test_a_no_upload_folder_may_be_empty_absent_or_beside_the_others(notebook):
    def function():
        place = train.get_context().get_storage().build_checkpoint_path_from_name
        os.makedirs(place("empty"))
        for path in (place("empty"), place("absent"), make(notebook.run_dir / "beside").path):
            train.report({}, Checkpoint(path), None, Mode.NO_UPLOAD, True)
        for path in (notebook.folder, notebook.run_dir / "journal"):
            with pytest.raises(ValueError, match="must lie in the run's folder"):
                train.report({}, Checkpoint(path), checkpoint_upload_mode=Mode.NO_UPLOAD)

    result = fit(notebook, function)
    names = [os.path.relpath(c.path, notebook.run_dir) for c, _ in result.best_checkpoints]
    assert names == ["checkpoints/empty", "checkpoints/absent", "beside"]
    assert files_in(notebook.run_dir / "beside") == ["file", "outlast.json"]
    fit(notebook, lambda: (train.get_checkpoint(), report({})), kept=(1,))
    assert not (notebook.run_dir / "beside").exists()


def test_local_files_are_deleted_when_asked_but_never_the_run(notebook):
    (notebook.folder / "link").symlink_to(notebook.folder)

    def function():
        train.report({}, make("kept"), None, Mode.ASYNC, False)
        train.report({}, make("gone"), None, Mode.SYNC, True)
        train.report({}, train.get_checkpoint(), None, Mode.ASYNC)
        train.report({}, make("nested", "model/file"))
        train.report({}, Checkpoint(f"{train.get_checkpoint().path}/model"), None, Mode.ASYNC)
        os.symlink("kept", "last")
        train.report({}, Checkpoint("last"), None, Mode.ASYNC)
        run = notebook.run_dir
        for path in (run, notebook.folder, "link", "link/run/", run / "checkpoints", f"{run}/.."):
            with pytest.raises(ValueError, match="would delete the run's folder"):
                train.report({}, Checkpoint(path), checkpoint_upload_mode=Mode.ASYNC)

    result = fit(notebook, function)
    assert (os.path.exists("kept"), os.path.exists("gone")) == (True, False)
    assert not os.path.lexists("last")
    held = [files_in(checkpoint.path)[0] for checkpoint, _ in result.best_checkpoints]
    assert held == ["file", "file", "file", "model/file", "file", "file"]


def test_an_upload_function_replaces_the_upload(notebook):
    def upload(checkpoint, name):
        place = train.get_context().get_storage().build_checkpoint_path_from_name(f"my-{name}")
        return make(place, "own", loaded(checkpoint))

    def function():
        report({}, "packed", checkpoint_dir_name="one", checkpoint_upload_fn=upload)
        return train.get_checkpoint()

    result = fit(notebook, function)
    assert result.return_value == result.checkpoint
    assert notebook.checkpoints() == ["my-one"]
    assert Path(result.checkpoint.to_directory("copy"), "own").read_text() == "packed"


@pytest.mark.parametrize("mode", [Mode.SYNC, Mode.ASYNC])
@pytest.mark.parametrize("fault", ["raises", "returns nothing"])
def test_a_failed_upload_fails_the_run_with_its_error(notebook, mode, fault):
    def upload(checkpoint, name):
        make(train.get_context().get_storage().build_checkpoint_path_from_name(name), "half")
        if fault == "raises":
            raise ConnectionError("the bucket is away")

    def function():
        report({"n": 1}, checkpoint_dir_name="good")
        train.report({}, make(f"{rank()}"), "bad", mode, checkpoint_upload_fn=upload)
        kit.sleep_for_ever()

    kind = ConnectionError if fault == "raises" else ValueError
    with pytest.raises(train.WorkerGroupError, match=r"is away|must return a Checkpoint") as caught:
        fit(notebook, function, 2)
    assert all(isinstance(error, kind) for error in caught.value.worker_failures.values())
    assert caught.value.result.metrics == {"n": 1}
    assert notebook.checkpoints() == ["good"]


@pytest.mark.parametrize("failure", ["an error", "a refusal"])
@pytest.mark.parametrize("mode", [Mode.SYNC, Mode.ASYNC])
def test_an_upload_outlives_a_siblings_failure(notebook, mode, failure):
    def slowly(checkpoint, name):
        kit.wait_for("failed")
        pid = notebook.notes("failing")[0]["pid"]
        wait_until(lambda: not os.path.exists(f"/proc/{pid}"), "the sibling's exit")
        return train.get_context().get_storage().persist_current_checkpoint(checkpoint, name)

    def function():
        train.report({"n": 1}, None if rank() else make("a"), None, mode, None, slowly)
        if rank() == 1:
            kit.note("failing")
            notebook.allow("failed")
            if failure == "a refusal":
                report({}, checkpoint_dir_name="../after the report")
            raise RuntimeError("after the report")
        kit.sleep_for_ever()

    with pytest.raises(train.WorkerGroupError, match="after the report") as caught:
        fit(notebook, function, 2)
    assert caught.value.result.metrics == {"n": 1}


def conflicting():
    report({}, f"rank {rank()}")


def uneven():
    for _ in range(1 + rank()):
        train.report({})


def apart():
    place = train.get_context().get_storage().build_checkpoint_path_from_name(f"own{rank()}")
    train.report({}, Checkpoint(place), checkpoint_upload_mode=Mode.NO_UPLOAD)


def vanishing():
    def slowly(checkpoint, name):
        kit.wait_for(f"gone{rank()}")
        return train.get_context().get_storage().persist_current_checkpoint(checkpoint, name)

    with saved(1) as checkpoint:
        train.report({}, checkpoint, None, Mode.ASYNC, None, slowly)
    kit.once(f"gone{rank()}")


def with_a_pipe():
    os.mkfifo(Path(make(f"{rank()}").path, "pipe"))
    train.report({}, Checkpoint(f"{rank()}"))


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (conflicting, r"value\.json .*with different contents"),
        (uneven, "rank 0 finished after 2 reports, and rank 1 reported once more"),
        (apart, "different folders"),
        (vanishing, "The checkpoint to upload is gone"),
        (with_a_pipe, "pipe"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_mistake_is_named_and_nothing_committed_is_lost(notebook, mistake, text):
    def function():
        report({"n": 1}, checkpoint_dir_name="good")
        mistake()

    with pytest.raises(train.WorkerGroupError, match=text):
        fit(notebook, function, 2, kept=(1,))
    assert notebook.checkpoints() == ["good"]
    assert loaded(train.Result.from_path(notebook.run_dir).checkpoint) == {"n": 1}


@pytest.mark.parametrize(
    ("metrics", "options", "text"),
    [
        ({}, {"checkpoint_dir_name": "../../outside"}, "must be the name of one folder"),
        ({"text": "x" * 2**20}, {}, "the limit is 1 MiB"),
        ({"when": object()}, {}, "'when' is a object, which cannot be stored"),
    ],
    ids=["escaping", "huge", "unstorable"],
)
def test_bad_arguments_are_refused_before_anything_is_sent(tmp_path, metrics, options, text):
    with pytest.raises(outlast.UsageError, match=text):
        train.report(metrics, Checkpoint(tmp_path), **options)


def test_a_folder_that_retention_has_deleted_is_not_reported_again(notebook):
    def function():
        place = train.get_context().get_storage().build_checkpoint_path_from_name
        for name in "aba":
            wait_until(lambda name=name: not os.path.exists(place(name)), "the deletion")
            train.report({}, make(place(name)), checkpoint_upload_mode=Mode.NO_UPLOAD)
            listing()

    with pytest.raises(train.WorkerGroupError, match="a folder of its own"):
        fit(notebook, function, kept=(1,))
    assert outlast.verify(notebook.run_dir).path.endswith("checkpoints/b")


def test_an_upload_function_never_gets_a_kept_checkpoints_name(notebook):
    def beside(checkpoint, name):
        return Checkpoint(checkpoint.to_directory(notebook.run_dir / name))

    for number in (1, 2):
        options = {"checkpoint_dir_name": "latest", "checkpoint_upload_fn": beside}
        result = fit(notebook, functools.partial(report, {}, number, **options))
    assert [loaded(checkpoint) for checkpoint, _ in result.best_checkpoints] == [1, 2]


def test_all_that_a_script_has_put_in_place_is_in_the_manifest(notebook):
    def function():
        persist = train.get_context().get_storage().persist_current_checkpoint
        persist(make("one", ".draft-notes"), "both")
        train.report({}, persist(make("two", "b"), "both"), None, Mode.NO_UPLOAD)

    manifest = Path(fit(notebook, function).checkpoint.path, "outlast.json")
    assert list(json.loads(manifest.read_text())["body"]["files"]) == [".draft-notes", "b"]


def test_other_ranks_threads_and_forks_know_where_things_stand(notebook):
    def validate(checkpoint):
        kit.wait_for("asked")
        return {}

    def function():
        for number in (1, 2):
            train.report({}) if rank() == 0 else report({}, number, validation=number == 2)
            train.get_checkpoint()
        with ThreadPoolExecutor(3) as pool:
            waiting = [pool.submit(listing) for _ in range(3)]
            listing(timeout_s=0.2)
            notebook.allow("asked")
        assert [each.result() for each in waiting] == [[({}, "VALIDATED")]] * 3
        if (child := os.fork()) == 0:
            os._exit(rank() + 7)
        return loaded(train.get_checkpoint()), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    config = train.ValidationConfig(validate)
    assert fit(notebook, function, 2, kept=(1,), validation_config=config).return_value == (2, 7)


def test_metrics_come_back_as_they_were(notebook):
    def function():
        import numpy

        report({"a": [1, 2.5, None], "b": {"c": True}, "d": numpy.float32(0.5), "e": "inf"}, 0)
        report({"nan": math.nan, "low": -math.inf}, 0)

    (_, plain), (_, odd) = fit(notebook, function).best_checkpoints
    assert plain == {"a": [1, 2.5, None], "b": {"c": True}, "d": 0.5, "e": "inf"}
    assert math.isnan(odd["nan"])
    assert odd["low"] == -math.inf


def test_nan_weights_are_flagged_evict_no_finite_one_and_are_resumed_only_on_request(
    notebook, capsys
):
    def function():
        report_weight(1, 0.5)
        report_weight(2, math.nan)
        report_weight(3, math.inf, checkpoint_upload_mode=train.CheckpointUploadMode.NO_UPLOAD)

    def resumed():
        return os.path.basename(train.get_checkpoint().path)

    with pytest.warns(UserWarning, match="passing over c3: its weights are not finite"):
        result = fit(notebook, function, 2, kept=(1, "loss", "min"))
    assert notebook.checkpoints() == ["c1", "c3"]
    assert "has NaN in fc.weight" in capsys.readouterr().err
    assert result.best_checkpoints == [(result.checkpoint, {"loss": -1})]
    assert result.get_best_checkpoint("loss", "min") == result.checkpoint
    assert outlast.verify(notebook.run_dir).path == result.checkpoint.path
    with pytest.warns(UserWarning, match="passing over c3"):
        assert fit(notebook, resumed).return_value == "c1"
    config = train.CheckpointConfig(resume_nonfinite=True)
    run = train.RunConfig(notebook.run_dir.name, notebook.folder, checkpoint_config=config)
    assert train.DataParallelTrainer(resumed, run_config=run).fit().return_value == "c3"


def test_a_score_that_is_nan_or_missing_is_never_the_best(notebook):
    def function():
        for metrics in ({"loss": 2, "odd": math.nan}, {"loss": math.nan}, {}, {"loss": "low"}):
            report(metrics)

    result = fit(notebook, function, kept=(3, "loss", "min"))
    ((best, metrics),) = result.best_checkpoints
    assert metrics["loss"] == 2
    assert result.get_best_checkpoint("loss", "max") == best
    with pytest.raises(outlast.CheckpointError, match="has NaN there"):
        result.get_best_checkpoint("odd", "min")
    with pytest.raises(outlast.UsageError, match="they have loss, odd"):
        result.get_best_checkpoint("los", "min")


def test_a_checkpoint_is_a_folder_that_can_be_compared_read_and_copied(notebook):
    checkpoint = make("one", "a/b")
    assert checkpoint.path == str(notebook.folder / "one")
    assert checkpoint == Checkpoint("one/") != Checkpoint("two")
    assert len({checkpoint, Checkpoint("one")}) == 1
    with checkpoint.as_directory() as folder:
        assert folder == checkpoint.path
    assert files_in(checkpoint.to_directory("two")) == files_in(checkpoint.to_directory("one"))
    assert files_in("one") == ["a/b"]
    with pytest.raises(FileNotFoundError):
        Checkpoint("three").to_directory()
    committed = fit(notebook, lambda: train.report({}, checkpoint)).checkpoint
    Path(committed.path, "a/b").write_text("texT")
    with pytest.raises(outlast.CheckpointError, match="a/b is damaged"):
        committed.to_directory("four")


SCRIPT = """
    import json, os, sys, kit
    from outlast import train
    from support.reporting import loaded, rank, report

    checkpoint = train.get_checkpoint()
    start = loaded(checkpoint) if checkpoint else 0
    kit.note("start", at=start, size=train.get_context().get_world_size())
    for step in range(start + 1, int(sys.argv[1]) + 1):
        if step % int(sys.argv[2]) == 0 or train.should_stop():
            kit.note("saving", step=step)
            metrics = {"loss": abs(step - 4)}
            report(metrics, step, checkpoint_dir_name=f"s{step}", validation=VALIDATE)
        if rank() == 1 and step in KILLS and kit.once(f"kill{step}"):
            kit.die()
"""


def script(lab, validate=False, kills=()):
    lab.environment["PYTHONPATH"] += os.pathsep + os.path.dirname(os.path.dirname(__file__))
    return lab.script(SCRIPT.replace("VALIDATE", str(validate)).replace("KILLS", str(kills)))


def test_under_outlast_run_it_restarts_while_it_progresses_and_keeps_the_best(lab):
    lab.script("def judge(checkpoint):\n    return {'judged': checkpoint.path[-2:]}", "judging.py")
    flags = ["--keep", 2, "--score", "loss:min", "--validate", "judging:judge"]
    lab.run("--nproc-per-node", 2, *flags, script(lab, True, (1, 2, 3, 4, 5)), 7, 1)
    assert len(lab.notes("fault")) == 5
    assert [note["at"] for note in lab.notes("start", rank=0)] == [0, 1, 2, 3, 4, 5]
    assert lab.checkpoints() == ["s4", "s5", "s7"]
    stored = train.Result.from_path(lab.run_dir).best_checkpoints
    assert [metrics["judged"] for _, metrics in stored] == ["s4", "s5", "s7"]
    refused = lab.spawn(*OUTLAST, "export", lab.run_dir, "x.safetensors").exits(2)
    assert "not a State" in refused.output


@pytest.mark.parametrize("how", ["launcher", "every process", "outlast stop"])
def test_a_stop_saves_at_a_step_that_all_ranks_agree_on(lab, how):
    run = lab.start("--nproc-per-node", 3, script(lab), 10**12, 10**12)
    lab.wait_for_notes("start", 3)
    if how == "outlast stop":
        lab.spawn(*OUTLAST, "stop", lab.run_dir).exits(0)
    elif how == "launcher":
        run.signal(signal.SIGTERM)
    else:
        run.signal(signal.SIGSTOP)  # Or the first signal could end the job before the last is sent.
        for process in [*run.descendants(), run.process]:
            process.send_signal(signal.SIGTERM)
        run.signal(signal.SIGCONT)
    run.exits(75)
    (step,) = {note["step"] for note in lab.notes("saving")}
    assert lab.checkpoints() == [f"s{step}"]
    assert f"resumes from s{step}" in run.output


def test_a_scripts_own_handler_still_gets_the_signal(lab):
    script(lab)
    text = """
        import signal, time, kit
        from outlast import train
        from support.reporting import report
        asked = []
        signal.signal(signal.SIGUSR2, lambda *_: asked.append(1))
        train.report({})
        kit.note("ready")
        while not asked:
            time.sleep(0.01)
        report({"saved": True})
        kit.note("went on")
    """
    run = lab.start("--nproc-per-node", 2, "--stop-signal", "USR2", lab.script(text))
    lab.wait_for_notes("ready", 2)
    run.signal(signal.SIGTERM)
    run.exits(75)
    assert train.Result.from_path(lab.run_dir).metrics == {"saved": True}
    assert not lab.notes("went on")


def test_nodes_join_at_a_checkpoint_and_a_lost_one_is_done_without(cluster):
    lab = cluster.lab
    command = ["--max-restarts", 0, script(lab), 10**12, 10**12]
    (first,) = cluster.start("a", "1:2", *command, last_call_s=0)
    lab.wait_for_notes("start", size=1)
    (second,) = cluster.start("b", "1:2", *command, last_call_s=0)
    (grown, _) = lab.wait_for_notes("start", 2, size=2)
    assert grown["at"] == lab.notes("saving")[0]["step"]
    second.signal(signal.SIGKILL)
    second.exits(-9)
    assert lab.wait_for_notes("start", 2, size=1)[1]["at"] == grown["at"]
    first.signal(signal.SIGTERM)
    first.exits(75)
    assert len(lab.checkpoints()) == 2


def test_in_object_storage(lab):
    bucket = Bucket(lab)
    script(lab)
    text = """
        import os, pytest
        from outlast import train
        from support.reporting import listing, loaded, rank, report

        def function():
            before = train.get_checkpoint()
            number = loaded(before) if before else 0
            for place in ("s3://runs/all/one/", "s3://runs/all", "s3://runs"):
                with pytest.raises(ValueError, match="would delete the run's folder"):
                    train.report({}, train.Checkpoint(place), delete_local_checkpoint_after_upload=True)
            for number in (number + 1, number + 2):
                os.makedirs(folder := f"local{number}-{rank()}/deep")
                with open(f"{folder}/big{rank()}", "wb") as file:
                    file.write(bytes([number]) * 17 * 2**20 * (rank() == 1 and number == 4))
                with open(f"{folder}/../value.json", "w") as file:
                    file.write(str(number))
                checkpoint = train.Checkpoint(os.path.dirname(folder))
                train.report({}, checkpoint, f"n{number}", train.CheckpointUploadMode.ASYNC, validation=True)

        for _ in range(2):
            result = train.DataParallelTrainer(
                function,
                scaling_config=train.ScalingConfig(2),
                run_config=train.RunConfig("one", "s3://runs/all", checkpoint_config=train.CheckpointConfig(1)),
                validation_config=train.ValidationConfig(lambda c: {"seen": loaded(c)}),
            ).fit()
        big = result.checkpoint.to_directory("copy") + "/deep/big1"
        print("result:", result.checkpoint.path, result.metrics, os.path.getsize(big) // 2**20)
    """  # noqa: E501
    run = lab.spawn(*bucket.prefix, sys.executable, lab.script(text), env=bucket.environment)
    assert "result: s3://runs/all/one/checkpoints/n4 {'seen': 4} 17" in run.exits(0).output
    assert bucket.folders("all/one/checkpoints") == ["n4"]
    bucket.close()


def test_the_same_file_from_all_ranks_is_fine_and_a_manifests_name_is_not(notebook):
    def function():
        report({}, "alike")
        with saved({}, "outlast.json") as checkpoint, pytest.raises(ValueError, match="is taken"):
            train.report({}, checkpoint)
        report({}, "after a failure that the script caught")

    result = fit(notebook, function, 3)
    assert [loaded(checkpoint)[:5] for checkpoint, _ in result.best_checkpoints] == [
        "alike",
        "after",
    ]
