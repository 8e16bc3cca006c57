"""``LightningCallback`` through failures, stops and resizes, against runs without Outlast."""

import collections
import os
import re

import pytest

from support.frameworks import committed, first_steps, forking_torchrun, history
from support.runs import SCRIPTS, free_port

JOB = SCRIPTS / "frameworks/lightning_faults.py"
FILES = SCRIPTS / "frameworks/lightning_files.py"
SEVERAL = SCRIPTS / "frameworks/lightning_several.py"
SHARDED = SCRIPTS / "frameworks/lightning_sharded.py"


def undisturbed(lab, workers, script, **environment):
    torchrun = forking_torchrun("torch._dynamo", "torchmetrics")  # Lightning itself reads RANK.
    flags = ["--master-port", free_port(), "--nproc-per-node", workers]
    lab.spawn(*torchrun, *flags, script, env=environment | {"TAG": "calm"}).exits()


def results(lab):
    return [lab.notes("done", tag=tag)[-1]["result"] for tag in ("", "calm")]


def steps(lab, what, tag=""):
    return [note["step"] for note in lab.notes(what, tag=tag, rank=0)]


def test_a_kill_and_a_stop_in_a_validation_change_no_weight_no_row_and_no_file(lab):
    undisturbed(lab, 2, JOB)
    strikes = {"STRIKES": "kill:0:forward:5 stop::validation:9"}
    for code in (75, 0):
        lab.run("--nproc-per-node", 2, JOB, env=strikes, code=code)
    assert (len(lab.notes("fault")), len(lab.notes("stop"))) == (1, 2)
    assert lab.notes("fault")[0]["watched"]  # A hang there would have been noticed.
    assert first_steps(lab) == [1, 5, 10]
    assert history(lab) == history(lab, "calm")
    got, want = results(lab)
    assert got == want
    assert got["files"] == ["csv/version_0/checkpoints/epoch=1-step=6.ckpt"]
    assert steps(lab, "validated") == steps(lab, "epoch_ended") == [3, 6, 9, 12]
    batches = [note["index"] for note in lab.notes("validating", tag="", rank=0, step=9)]
    assert batches == [0, 1, *range(6)]
    scores = [event["metrics"].get("score") for event in lab.events("checkpoint_committed")]
    assert committed(lab) == [3, 6, 9, 9, 12]
    assert [score is not None for score in scores] == [True, True, False, True, True]
    assert lab.events("warned") == []


def test_files_that_are_written_in_the_background_are_whole_for_readers_and_after_kills(lab):
    undisturbed(lab, 2, FILES)
    lab.run("--nproc-per-node", 2, FILES, env={"STRIKES": "kill:1:forward:6 kill:0:forward:10"})
    assert len(lab.notes("fault")) == 2
    assert [note["step"] for note in lab.notes("read")] == [2, 2]
    assert first_steps(lab) == [1, 6, 7]
    (warned,) = lab.events("warned")
    assert "cut off a file that ModelCheckpoint was writing" in warned["text"]
    got, want = (lab.notes("files", tag=tag, rank=0)[-1]["files"] for tag in ("", "calm"))
    assert got == want
    assert sorted(got) == ["last.ckpt", "step=10.ckpt", "step=12.ckpt"]
    assert history(lab) == history(lab, "calm")


@pytest.mark.long
def test_a_write_that_fails_in_the_background_ends_the_job_and_holds_no_reader_up(lab):
    flags = ["--nproc-per-node", 2, "--max-restarts", 0]
    assert "No space left on device" in lab.run(*flags, FILES, env={"FULL": "1"}, code=1).output
    assert not list(lab.folder.glob("logs/files/*.ckpt"))


@pytest.mark.gpu
def test_on_a_gpu_a_crash_changes_no_weight(lab):
    lab.environment.pop("CUDA_VISIBLE_DEVICES")
    undisturbed(lab, 1, JOB)
    lab.run(JOB, env={"STRIKES": "raise:0:forward:5"})
    assert first_steps(lab) == [1, 5]
    got, want = results(lab)
    assert got == want


@pytest.mark.long
def test_on_three_workers_every_kind_of_failure_costs_at_most_a_step(lab):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    undisturbed(lab, 3, JOB, TENSORBOARD="1")
    strikes = "kill:2:forward:2 raise:1:validation:3 kill:0:epoch_end:6 hang:1:forward:8"
    environment = {"STRIKES": f"{strikes} kill:1:validation:12", "TENSORBOARD": "1"}
    flags = ["--nproc-per-node", 3, "--max-restarts", 5, "--hang-timeout", 20]
    lab.run(*flags, JOB, env=environment)
    assert len(lab.notes("fault")) == 5
    assert first_steps(lab) == [1, 2, 4, 7, 8]
    assert history(lab) == history(lab, "calm")
    got, want = results(lab)
    assert got == want
    assert steps(lab, "validated") == steps(lab, "epoch_ended") == [3, 6, 9, 12]
    assert os.listdir(lab.folder / "logs/board") == ["version_0"]

    def curve(tag):
        board = events.EventAccumulator(str(lab.folder / f"logs{tag}/board/version_0")).Reload()
        return [(point.step, point.value) for point in board.Scalars("loss_step")]

    assert curve("") == curve("calm")


@pytest.mark.long
def test_a_lost_node_costs_at_most_a_step(cluster, lab):
    text = "import lightning_faults as job; job.main(devices=1, num_nodes=job.WORKERS)"
    hang = "import os; os.environ['STRIKES'] = 'hang:1:forward:5'"
    script = lab.script(f"{hang}; {text}")
    command = ["--node-timeout", 3, script]
    cluster.start("ab", "1:2", *command)
    lab.wait_for_notes("fault")
    lost = lab.notes("fault")[0]["node"]
    cluster.start("c", "1:2", *command)
    lab.wait_for_events("node_joined", 3)
    cluster.signal_all_of(lost, 9)
    cluster.exit(lost, -9)
    cluster.exit({"a", "b", "c"} - {lost})
    assert first_steps(lab) == [1, 5]


@pytest.mark.long
def test_other_numbers_of_workers_keep_the_global_batch_and_train_on_each_sample_once(lab):
    script = lab.script("import lightning_faults as job; job.main(48, 0, max_epochs=2)")
    strikes = {"STRIKES": " ".join(f"stop::forward:{step}" for step in (2, 3, 4, 8, 10))}
    for workers, code in [(2, 75), (1, 75), (1, 75), (4, 75), (2, 75)]:
        lab.run("--nproc-per-node", workers, script, env=strikes, code=code)
    by_step, by_epoch = collections.defaultdict(list), collections.defaultdict(list)
    for note in lab.notes("batch"):
        by_step[note["step"]] += note["rows"]
        by_epoch[note["epoch"]] += note["rows"]
    assert {step: len(rows) for step, rows in by_step.items()} == dict.fromkeys(range(1, 11), 8)
    assert sorted(by_epoch[0]) == list(range(48))
    assert len(set(by_epoch[1])) == 32
    lab.run("--nproc-per-node", 3, script)
    assert {row for note in lab.notes("batch", epoch=1) for row in note["rows"]} == {*range(48)}
    logged = lab.notes("done")[0]["result"]["logged"]
    first = next(row for row in logged if row["rows"])
    assert (float(first["rows"]), float(first["row_epoch"])) == (sum(range(48)), 23.5)
    said = "\n".join(event["text"] for event in lab.events("warned"))
    assert "on 1 worker, accumulate_grad_batches is 4, so that a step still has 8 samples" in said
    assert re.search("on 3 workers, a step has 6 samples and not 8.*on 1, 2 or 4 workers", said)


def test_a_resume_passes_over_the_tuner_and_the_finished_folds(lab):
    undisturbed(lab, 1, SEVERAL)
    lab.run(SEVERAL, env={"STRIKES": "raise:0:forward:3"})
    assert len(lab.notes("fault")) == 1
    got, want = results(lab)
    assert got == want
    trained = [(note["fold"], note["step"]) for note in lab.notes("trained", tag="")]
    assert trained == [(fold, step) for fold in range(3) for step in range(1, 5)]
    assert len(lab.notes("tracked", tag="", resumed=True)) == 2
    for service in ("wandb", "mlflow"):
        assert len({note["id"] for note in lab.notes("tracked", tag="", service=service)}) == 3


@pytest.mark.parametrize(
    "strategy",
    [
        "model parallel",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("manual", "fsdp", "zero optimizer", *(f"deepspeed {n}" for n in "123"))
        ),
    ],
)
def test_a_sharded_training_resumes_from_a_stop_and_from_a_snapshot(lab, strategy):
    if strategy.startswith("deepspeed"):
        pytest.importorskip("deepspeed")
    undisturbed(lab, 2, SHARDED, STRATEGY=strategy)
    environment = {"STRIKES": "stop::validation:3 kill:1:forward:9", "STRATEGY": strategy}
    for code in (75, 0):
        lab.run("--nproc-per-node", 2, "--snapshot-every", 7, SHARDED, env=environment, code=code)
    assert len(lab.notes("fault")) == 1
    assert first_steps(lab) == [1, 4, 8]
    assert history(lab) == history(lab, "calm")
    got, want = results(lab)
    assert got["logged"] == want["logged"]
    assert lab.events("warned") == []


@pytest.mark.long
def test_with_replicas_of_each_shard_a_kill_costs_one_step(lab):
    environment = {"STRATEGY": "model parallel", "ROWS": "48"}
    undisturbed(lab, 4, SHARDED, **environment)
    flags = ["--nproc-per-node", 4, "--snapshot-every", "1h"]
    lab.run(*flags, SHARDED, env=environment | {"STRIKES": "kill:1:forward:6"})
    assert len(lab.notes("fault")) == 1
    assert first_steps(lab) == [1, 6]
    assert history(lab) == history(lab, "calm")


@pytest.mark.long
@pytest.mark.parametrize(
    ("strategy", "nodes"), [("model parallel", 1), ("fsdp", 2), ("deepspeed 2", 2)]
)
def test_a_sharded_training_that_loses_a_node_goes_on_from_the_copies(
    cluster, lab, strategy, nodes
):
    """It goes on with a spare, or with the one node that is left."""
    if strategy.startswith("deepspeed"):
        pytest.importorskip("deepspeed")
    undisturbed(lab, 2, SHARDED, STRATEGY=strategy)
    environment = {"STRIKES": "hang:1:forward:9", "STRATEGY": strategy}
    command = [f"{nodes}:2", "--rdzv-backend", "c10d", "--snapshot-every", 7, SHARDED]
    cluster.start("ab", *command, env=environment)
    lab.wait_for_notes("fault")
    cluster.start("c", *command, env=environment)  # Meanwhile the copies arrive.
    lab.wait_for_events("node_joined", 3)
    lost = [lab.notes("fault")[0]["node"], *["c"] * (nodes == 1)]
    for name in reversed(lost):
        cluster.signal_all_of(name, 9)
        cluster.exit(name, -9)
    cluster.exit({"a", "b", "c"} - {*lost})
    assert first_steps(lab) == [1, 8]  # The last checkpoint is of step 6.
    if nodes == 2:
        assert history(lab) == history(lab, "calm")
    else:
        last = [note for note in lab.notes("batch", tag="", epoch=2) if note["step"] == 7]
        last += lab.notes("batch", pid=lab.notes("done", tag="")[0]["pid"])
        assert sorted(row for note in last for row in note["rows"]) == list(range(24))


@pytest.mark.long
def test_deepspeed_is_told_if_its_accumulation_runs_across_epochs(lab):
    pytest.importorskip("deepspeed")
    environment = {"STRATEGY": "deepspeed 2", "ROWS": "20"}
    undisturbed(lab, 2, SHARDED, **environment)
    flags = ["--nproc-per-node", 2, "--snapshot-every", 1]
    lab.run(*flags, SHARDED, env=environment | {"STRIKES": "kill:1:forward:6"})
    assert "5 batches, which is no multiple of" in lab.events("warned")[0]["text"]
    assert first_steps(lab) == [1, 6]
    assert history(lab) == history(lab, "calm")
