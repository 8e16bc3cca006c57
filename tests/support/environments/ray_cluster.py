"""A real Ray cluster in a network namespace that has only loopback.

Each node has an address, a PID namespace and a /dev/shm of its own, as a machine would. Ray asks
cloud metadata servers who it is, unless the home folder has a ray_bootstrap_config.yaml.
"""

import contextlib
import secrets
import shlex
import signal
import sys

import psutil

from support.environments.loopback import Loopback
from support.needs import need_namespaces
from support.runs import ROOT, is_alive, wait_until

_PORT = 6379
_OURS = ("outlast.train.launch.agent_main", "outlast.forkserver", "ray::outlast", "ray::Node")


class RayCluster:
    """Nodes are named by letters. ``a`` is the head, and runs the drivers."""

    def __init__(self, lab):
        need_namespaces("--net", "--pid", "--mount", "--fork")
        self._lab = lab
        self.nodes = {}
        self._network = Loopback(lab)
        (lab.folder / "ray_bootstrap_config.yaml").write_text("{}")
        # Without opencensus, as in a plain install, Ray does not start its slowest helpers.
        lean = lab.script("raise ModuleNotFoundError('opencensus')", "lean/opencensus.py").parent
        self._environment = self._network.environment | {
            "PYTHONPATH": f"{lab.environment['PYTHONPATH']}:{ROOT / 'tests'}:{lean}",
            "OUTLAST_TOKEN": None,
            "CUDA_VISIBLE_DEVICES": "0,1",  # Ray assigns these, but nothing opens a GPU.
            "RAY_ADDRESS": None,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": "/dev/shm",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "300",
            "RAY_memory_monitor_refresh_ms": "0",
        }
        self._machine = *self._network.enter, "unshare", "--pid", "--kill-child", "--mount-proc"

    @staticmethod
    def address(name):
        return f"127.0.0.{ord(name) - ord('a') + 2}"

    def add(self, name, cpus, *flags, hidden=None):
        """The node sees an empty folder at ``hidden``."""
        head = ["--head", f"--port={_PORT}", "--include-dashboard=false", "--no-monitor"]
        command = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"),
            *(head if name == "a" else [f"--address={self.address('a')}:{_PORT}"]),
            *(f"--node-ip-address={self.address(name)}", f"--num-cpus={cpus}", "--num-gpus=0"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *("--object-store-memory=80000000", *flags),
        ]
        mounts = [f"mount -t tmpfs none {folder}" for folder in ("/dev/shm", hidden) if folder]
        line = " && ".join([*mounts, shlex.join(command), "echo node is up", "cat"])
        self.nodes[name] = self._lab.spawn(
            *(*self._machine, "bash", "-c", f"{line}; exit 1"),
            env=self._environment | {"NODE": name},
            stdin=self._network.lifeline,
            start_new_session=True,
        )
        self.nodes[name].wait_for("node is up")

    def remove(self, name):
        """Kills all of the node's processes at once, as a power cut would."""
        node = self.nodes.pop(name)
        pids = [process.pid for process in node.descendants()]
        node.signal(signal.SIGKILL)
        node.exits(-signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)), f"node {name} lives on")

    def drive(self, *arguments):
        """Runs Python on the head. The run's only child is that process."""
        (first,) = psutil.Process(self.nodes["a"].pid).children()
        enter = ["nsenter", f"--target={first.pid}", "--net", "--pid", "--mount", "--wd"]
        return self._lab.spawn(
            *(*enter, sys.executable, *arguments),
            env=self._environment,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def alone(self, *arguments):
        """Runs Python on a machine of that network that is not in the cluster."""
        line = f"mount -t tmpfs none /dev/shm && {shlex.join([sys.executable, *arguments])}"
        return self._lab.spawn(*self._machine, "bash", "-c", line, env=self._environment)

    def processes(self, names=None, kinds=_OURS):
        """Outlast's actors, agents and fork servers on those nodes, and so their workers too."""
        found = []
        for name in names or self.nodes:
            for process in self.nodes[name].descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if any(kind in " ".join(process.cmdline()) for kind in kinds):
                        found.append(process)
        return found

    def wait_until_clear(self):
        wait_until(lambda: not self.processes(), lambda: f"left: {self.processes()}")

    def close(self):
        for name in [name for name, node in self.nodes.items() if node.process.poll() is None]:
            self.remove(name)
        self._network.close()
