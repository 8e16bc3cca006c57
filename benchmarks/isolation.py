"""Ray calls cloud metadata addresses, so everything runs in a namespace that has only loopback."""

import functools
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from outlast.system.processes import die_with_parent


def is_isolated():
    return "RAY_TMPDIR" in os.environ and list(psutil.net_if_addrs()) == ["lo"]


def run_isolated(command):
    """Returns its exit code. All its processes end with it."""
    ip = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if ip is None:
        sys.exit("the benchmarks need `ip`, from iproute2")
    unshare = ["unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] * (os.geteuid() != 0)
    line = f"{ip} link set lo up && hostname localhost && {shlex.join(command)}; exit $?"
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's sockets need a short path.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = inherited | {
            "HOME": home,
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Or what pip has not compiled is compiled each time.
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.01",  # The tuning. By default it is 2.
        }
        tie = functools.partial(die_with_parent, os.getpid())
        return subprocess.call([*unshare, "bash", "-c", line], env=environment, preexec_fn=tie)
