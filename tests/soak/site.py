"""The soaked job: three nodes in network namespaces, and a run folder on a small disk."""

import contextlib
import subprocess

import psutil

from outlast.checkpoints.journal import Journal
from outlast.coordinator.health_records import ask_readmission
from outlast.storage.factory import open_storage
from support.environments.cluster import Cluster, Hosts
from support.runs import SCRIPTS, is_alive, wait_until

NODES = "abc"
NODE_TIMEOUT_S = 4
HANG_TIMEOUT_S = 4
DISK_MIB = 96
_GPT = SCRIPTS / "soaked_gpt.py"
JOBS = {"gloo": [_GPT], "stand-in": [SCRIPTS / "on_stand_in.py", _GPT]}


class Site:
    def __init__(self, lab, *, fixed, backend):
        """The caller is in a mount namespace of its own."""
        self.lab = lab
        self.fixed = fixed
        self.job = JOBS[backend]
        self.disk = lab.folder / "disk"
        self.disk.mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={DISK_MIB}m", "none", self.disk], check=True
        )
        lab.run_dir = self.disk / "run"
        self.hosts = Hosts(NODES)
        self.cluster = Cluster(lab, self.hosts)
        self.journal = Journal(open_storage(str(lab.run_dir)))
        self.samples = {}  # By step and size: each rank's.
        self.damaged = set()  # The attempts of the checkpoints that a fault has damaged.
        self._offset = 0

    def start(self, names):
        flags = ["--rdzv-backend", "c10d", "--checkpoint-every", 10, "--max-restarts", 10**6]
        flags += ["--node-timeout", NODE_TIMEOUT_S, "--hang-timeout", HANG_TIMEOUT_S]
        flags += ["--regroup-timeout", 2 * HANG_TIMEOUT_S]
        self.cluster.start(names, "3" if self.fixed else "2:3", *flags, *self.job, last_call_s=1)

    def restart(self, name, *codes):
        run = self.cluster.nodes[name]
        wait_until(
            lambda: run.process.poll() is not None, lambda: f"{name} stays:\n{run.output[-3000:]}"
        )
        assert run.process.returncode in codes, run.output[-3000:]
        self.start(name)

    def leader(self):
        self.journal.refresh()
        pids = {run.pid: name for name, run in self.cluster.nodes.items()}
        return pids.get(self.journal.leader.pid, NODES[0])

    def worker(self, name):
        with contextlib.suppress(psutil.NoSuchProcess):
            for server in psutil.Process(self.cluster.nodes[name].pid).children():
                alive = (child for child in server.children() if is_alive(child.pid))
                return next((w for w in alive if w.nice() == server.nice()), None)  # No probe.
        return None

    def any_worker(self, rng):
        workers = wait_until(lambda: list(filter(None, map(self.worker, NODES))), "no worker")
        return rng.choice(workers)

    def any_member(self, rng, names=NODES):
        """While two nodes are enough, the third may be starting, and would show no fault."""
        return rng.choice(wait_until(lambda: list(filter(self.worker, names)), "no worker"))

    def readmit_all(self):
        """By chance, the faults now and then make one node look worse than the others."""
        self.journal.refresh()
        for entry_id in self.journal.quarantine:
            with contextlib.suppress(OSError):
                ask_readmission(self.journal.storage, entry_id)

    def read_samples(self):
        """Returns the new lines: step, rank, size, pid."""
        path = self.lab.folder / "samples"
        with path.open("a+b") as file:
            file.seek(self._offset)
            text = file.read().rpartition(b"\n")
        self._offset += len(text[0]) + len(text[1])
        rows = [[int(word) for word in line.split()] for line in text[0].splitlines()]
        for step, rank, size, _, *indices in rows:
            seen = self.samples.setdefault((step, size), {}).setdefault(rank, indices)
            assert seen == indices, f"rank {rank} of {size} had other samples in step {step}"
        return [row[:4] for row in rows]

    def await_training(self):
        """Until the same processes have made several steps together."""
        self.read_samples()
        steps = {}

        def trains():
            for name, run in self.cluster.nodes.items():
                assert run.process.poll() is None, f"{name} has exited:\n{run.output[-3000:]}"
            for step, _, size, pid in self.read_samples():
                steps.setdefault((size, pid), set()).add(step)
            busy = [size for (size, _), made in steps.items() if len(made) >= 4]
            self.readmit_all()
            return busy.count(3) >= 3

        wait_until(trains, lambda: f"the job hangs:\n{self.consoles()}")

    def await_said(self, text, since):
        """``since`` has the length of each node's output."""
        nodes = self.cluster.nodes
        wait_until(
            lambda: any(text in nodes[name].output[at:] for name, at in since.items()),
            lambda: f"none said {text!r}:\n{self.consoles()}",
        )

    def consoles(self):
        def tail(run):
            return "\n".join([line for line in run.said if "saved checkpoint" not in line][-15:])

        return "".join(f"\n--- {name}\n{tail(run)}" for name, run in self.cluster.nodes.items())

    def said_so_far(self):
        return {name: len(run.output) for name, run in self.cluster.nodes.items()}

    def close(self):
        for run in self.lab.runs:
            run.process.kill()
            run.process.wait()
        self.hosts.close()
