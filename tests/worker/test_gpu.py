"""The CUDA and NCCL paths. They need a real device, so CI skips them."""

import json
import signal

import pytest

import outlast
from support.environments.cluster import Cluster
from support.frameworks import QUIET, first_steps, history
from support.gpus import beside, on_gpus, share_gpus, survive, uses_a_gpu
from support.runs import OUTLAST, ROOT, SCRIPTS, wait_until
from support.training import result, trainer

pytestmark = pytest.mark.gpu


def replaced(lab):
    return {n["pid"] for n in lab.notes("started")} - {n["pid"] for n in lab.notes("result")}


def struck(lab):
    return {note["pid"] for note in lab.notes("fault")}


def test_one_worker_resumes_from_a_pinned_snapshot_and_retries_a_step(lab):
    faults = [["backward", 5, 0], ["forward", 8, 0, "raise"]]
    survive(lab, 1, faults, "--snapshot-every", 2, scaler=True, fused=True, ema=True, loaders=1)
    assert lab.events("group_formed", source="memory")
    assert len(lab.notes("started")) == 2
    assert outlast.load(lab.run_dir)["model"]["first.weight"].is_cpu


def test_a_write_that_moves_no_counter_is_seen_in_weights_of_any_type(lab):
    script = """
        import torch, kit
        from outlast.worker.state.mutations import MutationDetector

        shapes = {torch.float32: (), torch.bfloat16: (7, 99), torch.float64: (0,), torch.half: (3,)}
        weights = [torch.nn.Parameter(torch.ones(s, dtype=t).cuda()) for t, s in shapes.items()]
        for watched in (weights, weights[1:2]):
            detector = MutationDetector(watched, [], [])
            kit.note("seen", sizes=[w.numel() for w in detector.changed(wait_for_gpu=True)])
            weights[1].data.mul_(2)
            kit.note("seen", sizes=[w.numel() for w in detector.changed(wait_for_gpu=True)])
    """
    lab.run(*on_gpus(lab), lab.script(script))
    assert [note["sizes"] for note in lab.notes("seen")] == [[], [693]] * 2


def test_workers_over_gloo_pass_cuda_state_on(lab):
    survive(lab, 2, [["optimizer", 4, 0]], backend="gloo")
    assert lab.events("recovered", source="peers")


@pytest.mark.parametrize(("workers", "rank", "backend"), [(2, 1, "nccl"), (3, 0, None)])
def test_a_kill_anywhere_in_a_step_leaves_no_unreduced_gradient(lab, workers, rank, backend):
    points = ["forward", "backward", "optimizer", "committed"]
    faults = [[point, 2 * i + 1, rank] for i, point in enumerate(points)]
    run = survive(lab, workers, faults, backend=backend, batchnorm=True, batch=24, samples=48)
    assert replaced(lab) == struck(lab)
    assert {event["source"] for event in lab.events("recovered")} == {"peers"}
    assert "Traceback" not in run.output
    assert "unbatched" not in run.output
    counts = [note["collectives"] for note in lab.notes("ended")]  # Hangs are blamed by these.
    assert counts == counts[:1] * workers


def test_kills_during_another_recovery(lab):
    faults = [["backward", 2, 1], ["restore", 2, 2], ["forward", 8, 0], ["entry", 8, 1]]
    survive(lab, 3, faults, lockstep=True)
    assert replaced(lab) == struck(lab)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_kill_while_nccl_connects_costs_no_survivor(lab, rank):
    survive(lab, 3, [["backward", 3, 2], ["connecting", 3, rank]], lockstep=True)
    assert replaced(lab) == struck(lab)


@pytest.mark.parametrize("backend", ["nccl", None])
def test_a_network_error_between_live_workers_costs_a_step(lab, backend):
    survive(lab, 2, [["forward", 4, 1, "cut"]], backend=backend)
    assert not replaced(lab)
    assert [event["step"] for event in lab.events("recovered", source="peers")] == [5]


def test_an_error_aborts_the_collective_that_the_others_are_in_and_replaces_nobody(lab):
    faults = [["backward", 3, 1, "raise"], ["updated", 7, 0, "raise"]]
    survive(lab, 2, faults, late_collective=True, scaler=True, fused=True)
    assert not replaced(lab)


def test_a_worker_whose_cuda_context_is_broken_is_replaced(lab):
    run = survive(lab, 2, [["forward", 4, 1, "bad index"]])
    assert replaced(lab) == struck(lab)
    assert "device-side assert" in " ".join(run.said)


@pytest.mark.parametrize("how", ["hang", "freeze"])
def test_a_rank_that_holds_nccl_up_is_the_one_that_is_killed(lab, how):
    survive(lab, 2, [["forward", 4, 1, how]], "--hang-timeout", 20)
    assert [event["rank"] for event in lab.events("hung")] == [1]
    assert replaced(lab) == struck(lab)


@pytest.mark.parametrize("backend", ["nccl", None])
def test_a_script_with_a_group_of_its_own_hands_its_state_over(lab, backend):
    options = {"own_group": True, "backend": backend, "lockstep": True}
    survive(lab, 2, [["backward", 5, 1]], "--snapshot-every", 1000, **options)
    assert lab.events("group_formed", source="memory", step=5)


def test_a_survivor_whose_abort_hangs_is_copied_from_a_side_stream(lab):
    faults = [["backward", 5, 1]]
    survive(lab, 2, faults, "--snapshot-every", 1000, lockstep=True, aborts_hang=True)
    assert lab.events("group_formed", source="memory", step=5)
    assert not lab.events("hung")


def test_a_kill_with_non_blocking_communicators(lab):
    lab.environment["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "1"
    survive(lab, 3, [["backward", 3, 1], ["connecting", 3, 0]], lockstep=True)
    assert replaced(lab) == struck(lab)


SUMS = """
    import sys, kit, outlast, torch, torch.distributed as dist
    kit.note("started")
    how, graphs, total = sys.argv[1], [], torch.ones(1, device="cuda")

    @outlast.elastic(backend="nccl")
    def train(state):
        groups = [dist.new_group() for _ in range(3)] if how == "groups" else [None]

        def add_up():
            total.fill_(1)
            for work in [dist.all_reduce(total.clone(), group=g, async_op=True) for g in groups]:
                work.wait()
            dist.all_reduce(total)

        add_up()
        if how == "graph":
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]):
                add_up()
        while state.step < 8:
            if state.step == 5 and state.rank == 1 and kit.once("fault"):
                if how == "stall":
                    kit.note("fault")
                    torch.cuda._sleep(2**42)
                else:
                    kit.die()
            graphs[-1].replay() if graphs else add_up()
            state.sums.append(total.item())
            state.commit(regroup=state.step == 1)
        kit.note("result", sums=state.sums)

    train(outlast.State(sums=[]))
"""


@pytest.mark.parametrize("how", ["groups", "graph", "stall"])
def test_neither_other_groups_nor_a_graph_nor_a_peers_stuck_gpu_holds_up_an_abort(lab, how):
    lab.run(*on_gpus(lab, 2), "--hang-timeout", 30, lab.script(SUMS), how)
    assert replaced(lab) == struck(lab) != set()
    assert [note["sums"] for note in lab.notes("result")] == [[2] * 8] * 2


def test_fsdp_recovers_and_its_checkpoint_loads_on_fewer_workers_and_on_cpus(lab):
    fsdp = {"fsdp": True, "dropout": 0, "lockstep": True}
    faults = [["backward", 5, 1], ["forward", 9, 0, "raise"]]
    survive(lab, 2, faults, "--snapshot-every", 2, **fsdp)
    digest = result(lab)["digest"]
    again = {"digest_on_entry": True} | fsdp
    lab.run("--reopen", *on_gpus(lab), *trainer(device="cuda", **again))
    lab.run("--reopen", *trainer(**again), env={"CUDA_VISIBLE_DEVICES": ""})
    assert [note["digest"] for note in lab.notes("loaded")] == [digest] * 2


def test_more_workers_than_gpus_agree_on_a_backend_for_a_state_that_a_function_builds(lab):
    on_gpus(lab)
    lab.run("--nproc-per-node", 2, *trainer(factory=True))
    assert result(lab)["step"] == 12


def test_a_newcomer_chooses_the_survivors_backend_whatever_device_the_function_builds_on(lab):
    survive(lab, 2, [["backward", 4, 1]], factory=True, device="cpu")
    assert replaced(lab) == struck(lab)


def test_a_stop_saves_and_leaves_nothing_on_the_gpu(lab):
    flags, command = on_gpus(lab, 2), trainer(device="cuda", slow=0.2, steps=200, width=4096)
    run = lab.start(*flags, *command)
    workers = {note["pid"] for note in lab.wait_for_notes("step", 2, step=3)}
    lab.spawn(*OUTLAST, "stop", lab.run_dir).exits()
    run.exits(75)
    assert not uses_a_gpu(workers)
    last = lab.notes("step")[-1]["step"]
    assert outlast.verify(lab.run_dir, step=last).good

    run = lab.start(*flags, *command)
    workers = {note["pid"] for note in lab.wait_for_notes("step", 2, step=last + 2)}
    run.signal(signal.SIGKILL)
    run.exits(-signal.SIGKILL)
    wait_until(lambda: not uses_a_gpu(workers), "the workers have left the GPU")


def test_nodes_join_and_are_lost(lab):
    cluster, command = Cluster(lab), trainer(device="cuda", slow=0.2, steps=400)
    on_gpus(lab)
    share_gpus(lab)
    cluster.start("a", "1:2", *command, last_call_s=0)
    lab.wait_for_notes("step", step=1)
    cluster.start("b", "1:2", *command, last_call_s=0)
    lab.wait_for_notes("step", 4, size=2)
    cluster.nodes["a"].signal(signal.SIGKILL)
    cluster.exit("a", -signal.SIGKILL)
    lab.allow("hurry")
    cluster.exit("b")
    assert [note["size"] for note in lab.notes("entered", pid=result(lab)["pid"])] == [2, 1]
    assert result(lab)["step"] == 400


@pytest.mark.parametrize("how", ["graph", "compile"])
def test_cuda_graphs_are_captured_and_replayed_beside_snapshots(lab, how):
    def start(lab, kill_at):
        return lab.start(*on_gpus(lab), "--snapshot-every", 2, SCRIPTS / "graphed.py", how, kill_at)

    calm = beside(lab)
    for run in (start(calm, -1), start(lab, 7)):
        run.exits()
    assert lab.notes("fault")
    assert lab.events("group_formed", source="memory")
    assert not calm.events("checkpoint_failed")
    assert result(lab)["digest"] == result(calm)["digest"]


def test_the_example_passes_a_drill(lab):
    on_gpus(lab)
    lab.spawn(*OUTLAST, "drill", ROOT / "examples/gpt.py", "--steps", 24).exits()


def test_a_plain_script_is_restarted_and_the_rank_that_hung_is_named(lab):
    script = """
        import torch, torch.distributed as dist, kit
        dist.init_process_group("nccl")
        for step in range(5):
            if step == 3 and dist.get_rank() == 1 and kit.once("hang"):
                kit.sleep_for_ever()
            total = torch.ones(1, device="cuda")
            dist.all_reduce(total)
            kit.note("step", total=total.item())
        dist.destroy_process_group()
    """
    lab.run(*on_gpus(lab, 2), "--hang-timeout", 20, "--max-restarts", 1, lab.script(script))
    assert [event["rank"] for event in lab.events("hung")] == [1]
    assert [note["total"] for note in lab.notes("step", rank=0)] == [2] * 8


def test_a_torch_trainer_puts_its_model_and_batches_on_the_gpu(lab):
    script = """
        import torch, kit
        from outlast import train
        from outlast.train import torch as helpers

        def function():
            model = helpers.prepare_model(torch.nn.Linear(2, 1))
            for batch in helpers.prepare_data_loader(torch.utils.data.DataLoader(torch.ones(4, 2))):
                loss = model(batch).sum()
                loss.backward()
                train.report({"loss": loss})
            return str(batch.device), torch.distributed.get_backend()

        scaling = train.ScalingConfig(2, use_gpu=True, resources_per_worker={"GPU": 0.5})
        result = helpers.TorchTrainer(function, scaling_config=scaling).fit()
        kit.note("done", value=result.return_value)
    """
    on_gpus(lab)
    share_gpus(lab)
    lab.spawn(OUTLAST[0], lab.script(script)).exits()
    assert lab.notes("done")[0]["value"] == ["cuda:0", "nccl"]


@pytest.mark.parametrize("framework", ["hf", "lightning"])
def test_the_callbacks_resume_a_gpus_random_stream(lab, framework):
    options = [json.dumps({"max_steps": 8})] * (framework == "hf")
    command = [*on_gpus(lab), SCRIPTS / f"frameworks/{framework}_job.py", *options]
    calm = lab.start(*command, run_dir=lab.folder / "calm", env=QUIET | {"TAG": "calm"})
    for code in (75, 0):
        lab.run(*command, env=QUIET | {"FAULTS": "stop:4"}, code=code)
    calm.exits()
    assert first_steps(lab) == [1, 5]
    assert history(lab) == history(lab, "calm")
