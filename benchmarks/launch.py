"""Starting and recovering, beside torchrun: 4 gloo workers on a 1M-parameter MLP."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import JOBS, OUTLAST, row, wait_for

WORKERS, LAUNCHES, KILLS = 4, 3, 3
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
HAND_TUNED = [
    *(sys.executable, "-c", "import torch._dynamo; from torch.distributed.run import main; main()"),
    *("--start-method=fork", "--run-path", "--monitor-interval=0.01"),
]
# Without the first of these, torchrun's workers meet stale keys after a restart.
ENVIRONMENT = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def launched(command, folder):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **quiet) as launcher:
        try:
            yield launcher
        finally:
            tree = psutil.Process(launcher.pid).children(recursive=True)
            launcher.kill()
            for process in tree:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def steps(folder):
    path = Path(folder, "steps")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(float(at), int(rank), int(pid)) for at, rank, pid in map(str.split, lines)]


def full_step_after(folder, since, known_pids):
    """When every rank had ended a step in a group that has a new process."""
    later = [step for step in steps(folder) if step[0] > since]
    newcomer_at = next((at for at, _, pid in later if pid not in known_pids), None)
    if newcomer_at is None:
        return None
    # A survivor's step from before the failure ends nearer to the kill than to the newcomer's.
    ends = {}
    for at, rank, _ in later:
        if at > (since + newcomer_at) / 2:
            ends.setdefault(rank, at)
    return max(ends.values()) if len(ends) == WORKERS else None


def measure(launcher, mode):
    """Medians of: start to the first step, and SIGKILL to the first step at full size."""
    starts, recoveries = [], []
    for _ in range(LAUNCHES):
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--standalone", f"--nproc-per-node={WORKERS}", "--max-restarts=9"]
            began = time.time()
            with launched([*launcher, *flags, JOBS / "mlp.py", mode, folder], folder):
                starts.append(wait_for(lambda: full_step_after(folder, began, ())) - began)  # noqa: B023
                for kill in range(KILLS):
                    recoveries.append(time_a_kill(folder, rank=kill % WORKERS))
    return statistics.median(starts), statistics.median(recoveries)


def time_a_kill(folder, rank):
    settled = len(steps(folder)) + 25 * WORKERS
    wait_for(lambda: len(steps(folder)) >= settled)
    pids = {rank: pid for _, rank, pid in steps(folder)}
    killed_at = time.time()
    os.kill(pids[rank], signal.SIGKILL)
    return wait_for(lambda: full_step_after(folder, killed_at, pids.values())) - killed_at


def agent_peak_mib():
    """While four workers print 2 GiB as fast as they can, half of it in one endless line."""
    code = (
        "import os\nfor i in range(8192): os.write(1 + i % 2, b'x' * 65535 + (b'y', b'\\n')[i % 2])"
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loud.py").write_text(
            code + "\nopen(os.environ['RANK'], 'w'); os.read(os.pipe()[0], 1)"
        )
        with launched([*OUTLAST, f"--nproc-per-node={WORKERS}", "loud.py"], folder) as agent:
            wait_for(lambda: all(Path(folder, str(rank)).exists() for rank in range(WORKERS)))
            status = Path(f"/proc/{agent.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def seconds_of(command):
    began = time.perf_counter()
    subprocess.run(command, capture_output=True, cwd=tempfile.gettempdir())
    return time.perf_counter() - began


def main():
    torchrun_start, torchrun = measure(TORCHRUN, "plain")
    _, hand_tuned = measure(HAND_TUNED, "plain")
    start, restart = measure(OUTLAST, "plain")
    _, regroup = measure(OUTLAST, "elastic")
    row("Start to the first step", start, "torchrun", torchrun_start, 1 / 2)
    row("SIGKILL to a full step, `@elastic`", regroup, "working torchrun", torchrun, 1 / 20)
    row("SIGKILL to a full step, `@elastic`", regroup, "hand-tuned torchrun", hand_tuned, None)
    row("SIGKILL to a full step, plain script", restart, "working torchrun", torchrun, 1 / 15)
    row("SIGKILL to a full step, plain script", restart, "hand-tuned torchrun", hand_tuned, 1)
    row("The agent's peak memory, under 2 GiB of output", agent_peak_mib(), "limit", 60, 1, "MiB")
    for what, arguments, limit_s in (
        ("`outlast --help`", ["--help"], 0.2),
        ("`outlast run --help`", ["run", "--help"], 0.2),
        ("Refusing a malformed endpoint", ["run", "--rdzv-endpoint=a:b", "x.py"], 2),
    ):
        taken = statistics.median(seconds_of([*OUTLAST[:-1], *arguments]) for _ in range(5))
        row(what, taken, "limit", limit_s, 1)
