"""The CUDA and NCCL paths. They need real devices, so CI skips them."""

import pytest
import torch

import outlast
from support.runs import ROOT, Lab
from support.training import result, trainer

pytestmark = pytest.mark.gpu


def on_gpus(lab):
    lab.environment.pop("CUDA_VISIBLE_DEVICES")
    lab.environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return lab


def undisturbed_beside(lab, *arguments):
    calm = on_gpus(Lab(lab.folder / "calm"))
    calm.folder.mkdir()
    calm.run(*arguments)
    return calm


def test_one_nccl_worker_resumes_from_a_pinned_snapshot_and_retries_a_step(lab):
    options = {"device": "cuda", "scaler": True, "fused": True, "ema": True}
    faults = [["backward", 5, 0], ["forward", 8, 0, "raise"]]
    on_gpus(lab).run("--snapshot-every", 2, *trainer(faults=faults, **options))
    assert len(lab.notes("fault")) == 2
    assert lab.events("group_formed", source="memory")
    assert result(lab)["digest"] == result(undisturbed_beside(lab, *trainer(**options)))["digest"]
    assert outlast.load(lab.run_dir)["model"]["first.weight"].is_cpu


def test_workers_that_share_a_gpu_over_gloo_pass_cuda_state_on(lab):
    options = {"device": "cuda:0", "backend": "gloo"}
    on_gpus(lab).run("--nproc-per-node", 2, *trainer(faults=[["optimizer", 4, 0]], **options))
    assert lab.events("recovered", source="peers")
    calm = undisturbed_beside(lab, "--nproc-per-node", 2, *trainer(**options))
    assert result(lab)["digest"] == result(calm)["digest"]


def test_survivors_of_an_aborted_nccl_collective_apply_no_unreduced_gradient(lab):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a device for each of two workers")
    command = ["--nproc-per-node", 2, ROOT / "examples/gpt.py"]
    run = on_gpus(lab).start(*command)
    run.wait_for("step   40")
    run.descendants()[-1].kill()
    run.exits()
    assert lab.events("recovered", source="peers")
    expected = outlast.load(undisturbed_beside(lab, *command).run_dir)["model"]
    torch.testing.assert_close(outlast.load(lab.run_dir)["model"], expected, rtol=0, atol=1e-2)
