"""Each check by itself, through a real fork server."""

import asyncio
import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from outlast.agent import memory
from outlast.agent.health import children, devices, room
from outlast.agent.workers.fork_client import ForkServer
from outlast.forkserver.protocol import Preload
from outlast.platforms.launch_builder import build_launch
from support.gpus import on_gpus
from support.needs import need_namespaces
from support.nvml import NvmlStandIn
from support.runs import is_alive, wait_until

# Preloaded into the fork server. It makes the CPU play a GPU, whose fault is in a file of the lab.
PLAYED_GPU = """
    import os, pathlib, time
    import kit, torch

    product, move = torch.Tensor.__matmul__, torch.Tensor.to

    def multiply(one, other):
        gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        kit.note("multiplying", gpu=gpu, process=os.getpid())
        fault = pathlib.Path(os.environ["LAB"], gpu or "cpu")
        fault = fault.read_text() if fault.exists() else ""
        if fault == "hang":
            time.sleep(600)
        elif "error" in fault:
            raise RuntimeError(fault)
        result = product(one, other)
        result[7, 9] += fault == "one off"
        return result

    torch.Tensor.__matmul__ = multiply
    torch.Tensor.to = lambda tensor, device, dtype: move(tensor, dtype)
"""


@pytest.fixture
def nvml(lab):
    nvml = NvmlStandIn(lab.folder / "nvml")
    lab.environment |= nvml.variables | {"CUDA_VISIBLE_DEVICES": "0,1"}
    return nvml


@contextlib.contextmanager
def fork_server(lab, *modules):
    forks = ForkServer(lab.environment, [], quiet=True)
    if modules:
        forks.send(Preload(list(modules), str(lab.folder)))
    try:
        yield forks
    finally:
        forks.close()


def device_checks(lab, forks, *flags, **variables):
    launch = build_launch(["--nproc-per-node", "2", *flags, str(lab.script(""))], dry_run=True)
    launch.launcher.environment.update(lab.environment | variables)
    return devices.DeviceChecks(launch, forks, has_torch=True)


def test_only_certain_faults_of_the_workers_own_gpus_fail_the_nvml_check(lab, nvml, monkeypatch):
    async def main():
        with fork_server(lab) as forks:
            checks = device_checks(lab, forks)

            async def problem(checks=checks):
                return (await checks.nvml()).problem

            nvml.set(0, ecc_status=3)  # It has no such counter.
            nvml.set(1, errors=4)  # From before the job.
            assert await problem() == ""
            nvml.set(1, errors=5)
            assert await problem() == "GPU 1 has had an uncorrectable memory error during this job"
            nvml.set(1, errors=4, remap_failed=1)
            assert await problem() == "GPU 1 has broken memory that it could not remap"
            by_uuid = device_checks(lab, forks, CUDA_VISIBLE_DEVICES="GPU-10")
            assert await problem(by_uuid) == "GPU 1 has broken memory that it could not remap"
            nvml.set(1, status=15)
            assert await problem() == "GPU 1 has fallen off the bus"
            assert await problem(device_checks(lab, forks, "--nproc-per-node", "1")) == ""
            # Of two different models, CUDA's GPU 1 need not be NVML's.
            nvml.set(1, status=0, total_gib=24)
            assert await problem(device_checks(lab, forks, CUDA_VISIBLE_DEVICES="1")) == ""
            nvml.set(0, init_status=18)
            assert await problem() == ""
            nvml.set(0, hangs=1)
            monkeypatch.setattr(devices, "_NVML_S", 0.5)
            assert await problem() == "its GPU driver did not answer in 0.5 s"

    asyncio.run(main())


def test_the_product_finds_a_wrong_element_and_leaves_the_workers_their_memory(
    lab, nvml, monkeypatch
):
    lab.environment["PYTHONPATH"] += f":{lab.script(PLAYED_GPU, 'played/played_gpu.py').parent}"
    fault = lab.folder / "GPU-10ab"

    async def main():
        with fork_server(lab, "played_gpu") as forks:
            checks = device_checks(lab, forks)

            async def product(checks=checks):
                before = len(lab.notes("multiplying"))
                result = await checks.product()
                tried = sorted(note["gpu"] for note in lab.notes("multiplying")[before:])
                return result.problem, result.wrong_results, tried

            both = ["GPU-00ab", "GPU-10ab"]
            assert await product() == ("", False, both)
            fault.write_text("one off")
            wrong = "computes wrong results: 1 of {} elements of a matrix product were wrong"
            assert await product() == (f"GPU 1 {wrong.format(2048**2)}", True, both)
            fault.write_text("CUDA error: uncorrectable ECC error encountered")
            assert await product() == ("GPU 1 cannot compute: uncorrectable ECC error", False, both)
            fault.write_text("CUDA error: no kernel image is available for execution")
            assert await product() == ("", False, both)

            nvml.set(0, mode=3)  # A second process would keep the worker out.
            nvml.set(1, used_gib=41)
            assert await product() == ("", False, [])
            # The workers begin to fill a GPU while it is being tried.
            fault.write_text("hang")
            nvml.set(1, used_gib=0)
            before, trying = len(lab.notes("multiplying")), asyncio.create_task(product())
            await asyncio.to_thread(wait_until, lambda: lab.notes("multiplying")[before:], "a try")
            nvml.set(1, used_gib=41)
            assert await trying == ("", False, both[1:])
            assert not is_alive(lab.notes("multiplying")[-1]["process"])

            nvml.set(1, used_gib=0)
            (lab.folder / "cpu").write_text("one off")
            flags = "--nnodes", "1:2", "--rdzv-endpoint", "127.0.0.1:1"
            on_cpu = device_checks(lab, forks, *flags, CUDA_VISIBLE_DEVICES="")
            assert await product(on_cpu) == (f"the CPU {wrong.format(128**2)}", True, [""])
            monkeypatch.setattr(devices, "_PRODUCT_S", 0.5)
            assert (await product())[:2] == (
                "GPU 1 did not finish a matrix product in 0.5 s",
                False,
            )

    asyncio.run(main())


@pytest.mark.gpu
def test_a_real_gpu_is_listed_and_multiplies(lab):
    on_gpus(lab, 1)

    async def main():
        with fork_server(lab, "torch") as forks:
            checks = device_checks(lab, forks, "--nproc-per-node", "1")
            found = await children.probe(forks, devices.GpuList, 60)
            assert found.driver
            assert all(gpu.uuid.startswith("GPU-") and gpu.total_bytes for gpu in found.gpus)
            assert [(await check()).problem for check in (checks.nvml, checks.product)] == ["", ""]

    asyncio.run(main())
    # Here an error is not taken for a check that cannot tell.
    code = "import torch; from outlast.probes import product; product.check(torch.device('cuda'))"
    lab.spawn(sys.executable, "-c", code).exits()


def test_the_users_command_fails_by_its_exit_or_by_hanging_and_leaves_nothing(lab):
    async def main():
        with fork_server(lab) as forks:

            async def problem(command, limit_s=60):
                found = await children.command_problem(forks, command, limit_s)
                assert len(psutil.Process().children(recursive=True)) == before
                return found.removeprefix("its --health-check ")

            before = len(psutil.Process().children(recursive=True))
            assert await problem("echo fine; setsid sleep 600 &") == ""
            assert (
                await problem("echo first; echo fan 2 is dead; exit 3") == "exited 3: fan 2 is dead"
            )
            assert await problem("kill -SEGV $$") == "was killed by SIGSEGV"
            assert await problem("kill -TERM $$") == ""  # As from a scheduler that stops the job.
            assert await problem("trap '' TERM; sleep 600; :", 0.5) == "had not ended after 0.5 s"
            assert len(await problem("yes | head -c 9999999 | tr -d '\\n'; exit 1")) < 250

    asyncio.run(main())


def test_a_full_temporary_folder_fails_unless_it_is_read_only(lab):
    need_namespaces("--mount")
    script = """
        look() { "$1" -c 'import outlast.agent.health.room as r; print(repr(r.disk_problem()))'; }
        mount -t tmpfs -o size=1m small "$TMPDIR"; look "$0"
        head -c 2000000 /dev/zero > "$TMPDIR/filler"; look "$0"
        mount -o remount,ro "$TMPDIR"; look "$0"
    """
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable]
    variables = os.environ | {"TMPDIR": str(lab.folder)}
    said = subprocess.run(command, env=variables, capture_output=True, text=True).stdout
    assert said.splitlines() == ["''", f"'{lab.folder} has only 0 bytes free'", "''"]


def test_memory_that_the_job_itself_takes_is_no_fault(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 2**20)
    monkeypatch.setattr(memory, "reserve_bytes", lambda: 4 * room._own_bytes() + 2**26)
    assert room.memory_problem().startswith("other programs leave the job only ")
    reserve_bytes = memory.reserve_bytes()
    monkeypatch.setattr(memory, "reserve_bytes", lambda: reserve_bytes)
    with open(os.memfd_create("snapshot"), "wb", 0) as snapshot:
        snapshot.write(bytes(2**25))
        assert room.memory_problem() == ""
