"""``fit()`` and ``report()``, beside tuned Ray Train: 4 gloo workers on a 1M-parameter MLP.

Ray calls cloud metadata addresses, so both sides run in a namespace that has only loopback.
"""

import functools
import os
import secrets
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import JOBS, result_of, row, wait_for
from launch import full_step_after, launched

from outlast.processes import die_with_parent

LAUNCHES = int(os.environ.get("BENCH_LAUNCHES", 3))


def isolate(script):
    """Runs a benchmark's file where Ray may start. Its processes all end with it."""
    ip = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if ip is None:
        sys.exit("the benchmarks beside Ray need `ip`, from iproute2")
    unshare = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] * (os.geteuid() != 0)
    line = f"{ip} link set lo up && {shlex.join([sys.executable, str(script)])}; exit $?"
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's sockets need a short path.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = inherited | {
            "HOME": home,
            "OMP_NUM_THREADS": "1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.01",  # The tuning. By default it is 2.
        }
        tie = functools.partial(die_with_parent, os.getpid())
        subprocess.run([*unshare, "bash", "-c", line], env=environment, check=True, preexec_fn=tie)


def command(library, job, folder):
    return [sys.executable, JOBS / "fit.py", library, job, folder]


def first_step(library):
    with tempfile.TemporaryDirectory() as folder, launched(command(library, "mlp", folder), folder):
        wait_for(lambda: Path(folder, "steps").exists(), 600)
        began = float(Path(folder, "began").read_text())
        return wait_for(lambda: full_step_after(folder, began, ())) - began


def report_ms(library):
    with tempfile.TemporaryDirectory() as folder:
        return 1000 * result_of(command(library, "reports", folder), cwd=folder)


def median(measure, library):
    return statistics.median(measure(library) for _ in range(LAUNCHES))


def measure_all():
    ours, peer = median(first_step, "outlast"), "tuned Ray Train"
    for library, what in (("ray", "counting Ray's start"), ("running-ray", "Ray already running")):
        row(f"`fit()` to the first step, {what}", ours, peer, median(first_step, library), 1 / 6)
    ours, theirs = median(report_ms, "outlast"), median(report_ms, "ray")
    row("A metrics-only `report()`", ours, peer, theirs, 1 / 3, "ms")


def main():
    sys.stdout.flush()
    isolate(Path(__file__).resolve())


if __name__ == "__main__":
    measure_all()
