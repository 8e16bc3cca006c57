"""FSDP2 and DTensor state: saved by some number of workers, and loaded by another."""

import shutil
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import outlast
from support.runs import OUTLAST, ROOT, Lab
from support.training import result, trainer, undisturbed

FSDP = {"fsdp": True, "digest_on_entry": True, "dropout": 0}


@pytest.fixture(scope="module")
def saved_by_four():
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        lab.run("--nproc-per-node", 4, *trainer(steps=5, **FSDP))
        yield lab


@pytest.mark.parametrize("workers", [3, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 6))])
def test_saved_by_four_it_loads_with_the_same_tensors_and_next_batch(lab, saved_by_four, workers):
    shutil.copytree(saved_by_four.run_dir, lab.run_dir)
    lab.run("--reopen", "--nproc-per-node", workers, *trainer(steps=6, **FSDP))
    assert [note["digest"] for note in lab.notes("loaded")] == [
        result(saved_by_four)["digest"]
    ] * workers
    seen = sorted(index for note in lab.notes("step", step=6) for index in note["seen"])
    assert seen == undisturbed()["samples"][6]


def test_load_gives_whole_tensors(saved_by_four):
    model = outlast.load(saved_by_four.run_dir)["model"]
    flat = torch.cat([tensor.flatten() for tensor in model.values()])
    assert flat.tolist() == result(saved_by_four)["weights"]


def test_a_kill_goes_back_to_the_snapshot_and_an_error_loses_no_step(lab):
    faults = [["backward", 5, 1], ["forward", 9, 0, "raise"]]
    command = trainer(faults=faults, lockstep=True, **FSDP)
    lab.run("--nproc-per-node", 3, "--snapshot-every", 2, *command)
    assert len(lab.notes("fault")) == 2
    assert len(lab.notes("started")) == 4
    assert lab.events("group_formed", source="memory")[0]["step"] == 4
    assert result(lab)["digest"] == undisturbed(3, **FSDP)["digest"]


@pytest.mark.long
def test_across_nodes_a_join_reshards_through_memory_and_a_drain_through_storage(cluster, lab):
    command = ["--snapshot-copies", 0, *trainer(slow=1, steps=60, **FSDP)]
    cluster.start("a", "1:2", "--nproc-per-node", 2, *command, last_call_s=0)
    lab.wait_for_notes("step", step=1)
    cluster.start("b", "1:2", *command, last_call_s=0)
    lab.wait_for_notes("step", 3, size=3)
    cluster.nodes["b"].process.terminate()
    cluster.exit("b", 75)
    lab.wait_for_events("group_formed", 3)
    lab.allow("hurry")
    cluster.exit("a")
    assert [event["source"] for event in lab.events("group_formed")] == [
        "script",
        "memory",
        "storage",
    ]
    assert [note["step"] for note in lab.notes("step", rank=0)] == list(range(1, 61))
    expected = undisturbed(1, steps=60, dropout=0)["weights"]
    torch.testing.assert_close(result(lab)["weights"], expected, rtol=0, atol=1e-3)


@pytest.mark.long
def test_the_example_survives_a_killed_worker_and_a_shrink(lab):
    flags = ["--nproc-per-node", 3, "--max-restarts", 1, "--min-workers", 2]
    run = lab.start(
        *flags, ROOT / "examples/fsdp.py", "--steps", 100, "--width", 16, "--context", 16
    )
    for line in ("step   20", "step   60"):
        run.wait_for(line)
        run.descendants()[-1].kill()
    run.exits()
    assert len(lab.events("worker_failed")) == 2
    assert lab.events("group_formed")[-1]["world_size"] == 2
    assert outlast.load(lab.run_dir)["step"] == 100


@pytest.mark.long
def test_dtensors_cut_along_any_axis_or_replicated_are_written_once_and_exported_whole(lab):
    script = lab.script("""
        import outlast, torch, torch.distributed as dist
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        def build():
            mesh = dist.init_device_mesh("cpu", (2, dist.get_world_size() // 2))
            whole = torch.arange(105.0).view(3, 5, 7)
            cuts = {"a": [Shard(1), Shard(2)], "b": [Replicate(), Shard(0)]}
            cuts["c"] = [Shard(2), Replicate()]
            fields = {name: distribute_tensor(whole, mesh, cut) for name, cut in cuts.items()}
            return outlast.State(**fields)

        @outlast.elastic
        def train(state):
            for name in "abc":
                whole = getattr(state, name).full_tensor().flatten()
                assert torch.equal(whole, torch.arange(105.0) + state.step)
                getattr(state, name).add_(1)
            state.commit()

        train(build)
    """)
    lab.run("--nproc-per-node", 4, script)
    shards = [
        safetensors.torch.load_file(p) for p in lab.run_dir.glob("checkpoints/*/*.safetensors")
    ]
    assert sum(tensor.numel() for shard in shards for tensor in shard.values()) == 3 * 105
    lab.spawn(*OUTLAST, "export", lab.run_dir, "whole.safetensors").exits()
    for tensor in safetensors.torch.load_file(lab.folder / "whole.safetensors").values():
        assert torch.equal(tensor, torch.arange(105.0).view(3, 5, 7) + 1)
    lab.run("--reopen", "--nproc-per-node", 2, script)
    assert outlast.load(lab.run_dir)["a"].max() == 106
