"""The usual sharded and model-parallel layouts, with real workers."""

import json
import signal

import pytest
import safetensors.torch
import torch
from torch import nn

import outlast
from support.copies import await_copies
from support.runs import OUTLAST, SCRIPTS

long = pytest.mark.long
# With whether a survivor holds each shard.
LAYOUTS = [
    pytest.param("hsdp", True),
    pytest.param("stages", True),
    pytest.param("stages,same-names,fsdp", False),
    pytest.param("experts", False),
    pytest.param("stages,same-names", True, marks=long),
    pytest.param("stages,fsdp", False, marks=long),
    pytest.param("fsdp", False, marks=long),
    pytest.param("tensor+fsdp", False, marks=long),
    pytest.param("experts,dtensor", False, marks=long),
    pytest.param("experts,fsdp", False, marks=long),
    pytest.param("zero", False, marks=long),
    pytest.param("stages,interleaved", True, marks=long),
    pytest.param("stages,zero", False, marks=long),
    pytest.param("experts,ddp,frozen", False, marks=long),
]
PLAIN_EXPERTS = ("experts", "experts,fsdp", "experts,ddp,frozen")


def job(layout, **options):
    return SCRIPTS / "layouts.py", layout, json.dumps(options)


def results(lab, step=12):
    """Each rank's weights. It begins a new record of notes."""
    found = {note["rank"]: note["weights"] for note in lab.notes("result", step=step)}
    (lab.folder / "notes.jsonl").unlink()
    return found


def trained_alone(steps=12):
    """What the two stages come to in one process, with no Outlast but its order of samples."""
    torch.manual_seed(0)
    dataset = torch.utils.data.TensorDataset(torch.randn(240, 8), torch.randn(240, 8))
    blocks = [nn.Sequential(nn.Linear(8, 10), nn.Tanh(), nn.Linear(10, 8)) for _ in range(2)]
    model = nn.Sequential(*blocks)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in outlast.Data(dataset, 24, epochs=None, steps=steps):
        optimizer.zero_grad()
        for (x, y), _ in step.batches():
            nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        schedule.step()
    return [block.state_dict() for block in blocks]


def assert_stages_trained_as_one_model(by_rank):
    for rank, weights in by_rank.items():
        ours = {name.partition(".")[2]: torch.tensor(each) for name, each in weights.items()}
        torch.testing.assert_close(ours, dict(trained_alone()[rank % 2]), atol=1e-4, rtol=0)


def assert_stored_whole(lab, layout, by_rank):
    """``load`` and ``export`` have every rank's weights, under the names that the docs give."""
    model, file = outlast.load(lab.run_dir)["model"], lab.folder / "model.safetensors"
    lab.spawn(*OUTLAST, "export", lab.run_dir, file, "--field", "model").exits()
    exported, expected = safetensors.torch.load_file(file), {}
    owner = "stage" if "same-names" in layout else "rank" if layout in PLAIN_EXPERTS else None
    for rank, weights in by_rank.items():
        index = rank % 2 if owner == "stage" else rank
        for name, values in weights.items():
            assert (model[index] if owner else model)[name].tolist() == values
            tiled = "fsdp" in layout and name.startswith("router")
            expected[f"{owner}{index}.{name}" if owner and not tiled else name] = values
    assert {name: tensor.tolist() for name, tensor in exported.items()} == expected


@pytest.mark.parametrize(("layout", "replicated"), LAYOUTS)
def test_kills_and_a_resume_change_no_bit(lab, layout, replicated):
    lab.run("--nproc-per-node", 4, *job(layout), run_dir="calm")
    expected = results(lab)
    if "stages" in layout and "interleaved" not in layout:
        assert_stages_trained_as_one_model(expected)
    if layout in PLAIN_EXPERTS:
        assert len({repr(weights["experts"]) for weights in expected.values()}) == 4

    faults = [[3, 0, "forward"], [6, 2, "before update"], [7, 3, "after update"]]
    flags = ["--nproc-per-node", 4, "--snapshot-every", 1000 if replicated else 2]
    lab.run(*flags, *job(layout, faults=faults, steps=9))
    assert len(lab.notes("fault")) == 3
    regroups = lab.events("group_formed")[1:]
    assert {event["source"] for event in regroups} == {"memory"}
    if replicated:
        assert [event["step"] for event in regroups] == [2, 5, 7]
    lab.run("--reopen", *flags, *job(layout))
    assert results(lab) == expected
    assert_stored_whole(lab, layout, expected)
    lab.spawn(*OUTLAST, "verify", lab.run_dir).exits()


@pytest.mark.parametrize(
    ("layout", "replicated"),
    [pytest.param(*each.values, marks=[long] * (each is not LAYOUTS[1])) for each in LAYOUTS],
)
def test_a_lost_node_and_a_stop_change_no_bit(cluster, lab, layout, replicated):
    flags = ["--rdzv-backend", "c10d", "--nproc-per-node", 2]
    command = [*flags, "--snapshot-every", 1000 if replicated else 2, *job(layout, pauses=[4, 8])]
    cluster.start("abc", 2, *command)
    lab.wait_for_notes("paused", 4, step=4)
    if not replicated:
        await_copies(lab)
    lost = {note["node"] for note in lab.notes("paused")} - {"a"}
    cluster.signal_all_of(*lost, signal.SIGKILL)
    lab.wait_for_events("node_left", lost=True)
    lab.allow("pause-4")
    lab.wait_for_notes("paused", 4, step=8)
    regroup = lab.events("group_formed")[1]
    assert regroup["source"] == "memory"
    assert regroup["step"] == 4 or not replicated
    cluster.nodes["a"].signal(signal.SIGUSR1)
    cluster.nodes["a"].wait_for("SIGUSR1")
    lab.allow("pause-8")
    cluster.exit({"a", "b", "c"} - lost, 75)
    lab.run("--nproc-per-node", 4, *job(layout))
    found = results(lab)
    lab.run("--nproc-per-node", 4, *job(layout), run_dir="calm")
    assert results(lab) == found


@long
@pytest.mark.parametrize("layout", ["stages,same-names", "experts", "hsdp"])
def test_a_script_that_makes_its_own_group_keeps_its_layout_too(lab, layout):
    lab.run("--nproc-per-node", 4, *job(layout), run_dir="calm")
    expected, faults = results(lab), [[6, 1, "forward"]]
    lab.run(
        "--nproc-per-node", 4, "--snapshot-every", 2, *job(layout, own_group=True, faults=faults)
    )
    assert lab.notes("fault")
    assert results(lab) == expected


def test_a_rank_that_a_death_catches_in_the_barrier_follows_those_that_passed_it(lab):
    """Rank 1 is the last holder of its shard, so the step is lost unless it applies the update."""
    command = job("hsdp", faults=[[3, 3, "after update"]], caught=3, steps=4)
    run = lab.start("--nproc-per-node", 4, "--snapshot-every", 1000, *command)
    lab.wait_for_notes("fault")
    lab.wait_for_notes("step", 2, step=3)
    lab.allow("break")
    run.exits()
    assert (lab.folder / "caught.flag").exists()
    assert lab.events("group_formed")[1]["step"] == 3
    found = results(lab, 4)
    lab.run("--nproc-per-node", 4, *job("hsdp", steps=4), run_dir="calm")
    assert results(lab, 4) == found


@pytest.mark.parametrize(
    ("layout", "sign"),
    [
        ("stages,same-names", "the script has made a PipelineStage"),
        pytest.param("tensor+fsdp", "model.0.weight is tensor parallel", marks=long),
    ],
)
def test_data_without_a_mesh_is_refused_where_ranks_need_the_same_samples(lab, layout, sign):
    run = lab.run("--nproc-per-node", 4, *job(layout, no_mesh=True), code=2)
    assert f"'data' gives each rank other samples, but {sign}" in run.said[-1]
    assert not lab.notes("step")


@pytest.mark.parametrize("layout", ["hsdp", pytest.param("stages,same-names", marks=long)])
def test_replicas_of_a_shard_or_a_stage_need_no_seed(lab, layout):
    run = lab.run("--nproc-per-node", 4, *job(layout, unseeded=True, steps=2))
    found = results(lab, 2)
    assert (found[0], found[1]) == (found[2], found[3])
    assert (found[0] == found[1]) == (layout == "hsdp")
    assert "WARNING" not in run.output


@pytest.mark.parametrize("layout", ["stages,same-names,fsdp", pytest.param("stages", marks=long)])
def test_a_shrinking_job_keeps_a_multiple_of_what_its_mesh_needs(lab, layout):
    flags = ["--nproc-per-node", 4, "--max-restarts", 0, "--min-workers", 2, "--snapshot-every", 2]
    run = lab.run(*flags, *job(layout, faults=[[6, 1, "forward"]]))
    assert lab.notes("fault")
    assert [event["world_size"] for event in lab.events("group_formed")] == [4, 2]
    assert "1 of 3 workers will stand by: the script's mesh needs a multiple of 2" in run.output
    assert_stages_trained_as_one_model(results(lab))


@pytest.mark.parametrize("layout", ["tensor+fsdp", pytest.param("stages,outermost", marks=long)])
def test_a_resume_on_fewer_workers_is_resharded(lab, layout):
    lab.run("--nproc-per-node", 4, *job(layout, steps=2))
    before = results(lab, 2)
    assert_stored_whole(lab, layout, before)
    lab.run("--reopen", "--nproc-per-node", 2, *job(layout, steps=2))
    assert results(lab, 2) == {0: before[0], 1: before[3]}


@long
@pytest.mark.parametrize("layout", ["experts", "stages,same-names"])
def test_failures_in_the_first_step_and_exceptions_change_no_bit(lab, layout):
    lab.run("--nproc-per-node", 4, *job(layout, steps=4), run_dir="calm")
    expected = results(lab, 4)
    faults, errors = [[1, 0, "before update"]], [[1, 1, "after update"], [3, 2, "backward"]]
    lab.run("--nproc-per-node", 4, *job(layout, steps=4, faults=faults, errors=errors))
    assert len(lab.notes("fault")) == 3
    assert results(lab, 4) == expected


@long
def test_a_pipeline_grows_by_a_copy_of_its_stages(cluster, lab):
    command = ["--rdzv-backend", "c10d", "--nproc-per-node", 2, *job("stages,fsdp", pauses=[4])]
    cluster.start("a", "1:2", *command, last_call_s=0)
    lab.wait_for_notes("paused", 2)
    cluster.start("b", "1:2", *command, last_call_s=0)
    lab.wait_for_events("workers_ready")
    lab.allow("pause-4")
    cluster.exit("ab")
    assert [event["world_size"] for event in lab.events("group_formed")] == [2, 4]
    assert_stages_trained_as_one_model(results(lab))


@long
def test_a_layer_that_trains_apart_on_parallel_meshes_is_saved_for_each_rank(lab):
    run = lab.run("--nproc-per-node", 4, *job("tensor+fsdp", drift=True, steps=4), run_dir="calm")
    assert "not all ranks have the same" in run.output
    expected, faults = results(lab, 4), [[3, 0, "forward"]]
    assert expected[0] != expected[1]
    command = job("tensor+fsdp", drift=True, steps=4, faults=faults)
    lab.run("--nproc-per-node", 4, "--snapshot-every", 1, *command)
    assert lab.notes("fault")
    assert results(lab, 4) == expected


@long
def test_the_pass_in_which_a_new_stage_infers_its_shapes_changes_no_bit(lab):
    layout = "stages,same-names,ddp"
    lab.run("--nproc-per-node", 4, *job(layout, norm=True, steps=4), run_dir="calm")
    lab.run("--nproc-per-node", 4, *job(layout, norm=True, steps=4, faults=[[3, 3, "forward"]]))
    assert lab.notes("fault")
    found, expected = (outlast.load(lab.folder / name)["model"] for name in ("run", "calm"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_size_that_the_mesh_does_not_fit_is_passed_over_or_refused(lab):
    run = lab.run("--nproc-per-node", 3, *job("hsdp"), code=2)
    assert "on 3 workers the script asks for a device mesh of the shape (1, 2)" in run.said[-1]
    lab.run("--nproc-per-node", 3, "--min-workers", 2, *job("hsdp", steps=2))
    assert len(results(lab, 2)) == 2


@long
def test_experts_are_not_resumed_on_another_number_of_workers(lab):
    lab.run("--nproc-per-node", 3, *job("experts", steps=2))
    run = lab.run("--reopen", "--nproc-per-node", 2, *job("experts"), code=2)
    assert "Resume on 3 workers" in run.said[-1]
