"""Jobs on GPUs. Where there are too few, workers share one, and NCCL connects them by sockets."""

import subprocess

from support.runs import SCRIPTS, Lab, is_alive
from support.training import result, trainer


def _ask(query):
    command = ["nvidia-smi", query, "--format=csv,noheader"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


def uses_a_gpu(pids):
    """In a container, nvidia-smi gives the host's process ids or none, so it is not asked alone."""
    return any(map(is_alive, pids)) or not set(map(str, pids)).isdisjoint(
        _ask("--query-compute-apps=pid")
    )


def on_gpus(lab, workers=1):
    """Returns the flags with which each worker sees one GPU."""
    count = len(_ask("--query-gpu=index"))
    lab.environment |= {
        "CUDA_VISIBLE_DEVICES": ",".join(str(rank % count) for rank in range(workers)),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    if workers > count:
        share_gpus(lab)
    return ["--nproc-per-node", workers, "--virtual-local-rank"]


def share_gpus(lab):
    lab.environment["PYTHONPATH"] += f":{SCRIPTS / 'shared_gpu'}"


def beside(lab):
    """A second lab, for the undisturbed run."""
    other = Lab(lab.folder / "reference")
    other.folder.mkdir()
    other.runs = lab.runs  # They end with the test.
    return other


def survive(lab, workers, faults, *flags, **options):
    """Trains with the faults and without, and checks that the two give the same bits."""
    reference, options = beside(lab), {"device": "cuda"} | options
    undisturbed = reference.start(*on_gpus(reference, workers), *trainer(**options))
    run = lab.run(*on_gpus(lab, workers), *flags, *trainer(faults=faults, **options))
    undisturbed.exits()
    assert len(lab.notes("fault")) == len(faults)
    assert result(lab)["digest"] == result(reference)["digest"]
    return run
