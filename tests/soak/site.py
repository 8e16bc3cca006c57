"""The soaked job: three nodes in network namespaces, and a run folder on a small disk or in S3."""

import collections
import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from outlast.checkpoints.journal.log import Journal
from outlast.coordinator.health_records import ask_readmission
from outlast.storage.factory import open_storage
from soak.kinds import SOAKED
from support.environments.cluster import Cluster, Hosts
from support.environments.loopback import without_credentials
from support.runs import is_alive, wait_until

NODES = "abc"
NODE_TIMEOUT_S = 4
DISK_MIB = 32


class Site:
    def __init__(self, lab, kind):
        """The caller has mount and network namespaces of its own."""
        self.lab, self.kind = lab, kind
        self.disk = lab.folder / "disk"
        self.saves = self.disk / "saves"  # A plain script's.
        for name in ("disk", "asked", "taken"):
            (lab.folder / name).mkdir()
        mount_memory(self.disk, DISK_MIB)
        self.saves.mkdir()
        lab.environment["PYTHONPATH"] += f":{SOAKED}"
        self.hosts = Hosts(NODES)
        self.server = self._start_bucket() if kind.in_bucket else None
        lab.run_dir = "s3://runs/run" if kind.in_bucket else self.disk / "run"
        self.cluster = Cluster(lab, self.hosts)
        self.journal = Journal(open_storage(str(lab.run_dir)))
        self.digests = {}  # By step and rank. A step that is made again replaces its digest.
        self.furthest_step = 0
        self.damaged = set()  # The attempts of the checkpoints that a fault has damaged.
        self.struck = collections.Counter()  # By node: the faults that were aimed at it.
        self.quarantines = {}  # All that there have been, by id.
        self._pids = collections.defaultdict(set)  # Of each node's workers.
        self._steps = Tail(lab.folder / "steps")
        self._readmitted_at = 0.0

    def start(self, names):
        kind, command = self.kind, self.kind.command
        flags = ["--rdzv-backend", "c10d", *kind.flags]
        flags += ["--node-timeout", NODE_TIMEOUT_S, "--hang-timeout", kind.hang_timeout_s]
        if kind.way == "plain":
            flags, command = [*flags, "--checkpoint-dir", self.saves], [*command, "${checkpoint}"]
        for name in names:
            own = "--node-name", name, "--nproc-per-node", kind.workers[NODES.index(name)]
            size, variables = "2:3" if kind.invariant else "3", {"SAVES": str(self.saves)}
            self.cluster.start(name, size, *own, *flags, *command, last_call_s=1, env=variables)

    def restart(self, name, code):
        """A job that can do without the node must first train without it."""
        run = self.cluster.nodes[name]
        self.wait(lambda: run.process.poll() is not None, f"{name} stays", NODES.replace(name, ""))
        assert run.process.returncode == code, f"{name} exited:\n{self.consoles()}"
        if self.kind.invariant:
            self.await_training(NODES.replace(name, ""))
        self.start(name)

    def leader(self):
        self.journal.refresh()
        pids = {run.pid: name for name, run in self.cluster.nodes.items()}
        return pids[self.journal.leader.pid]

    def workers(self, name):
        self.read_steps()
        self._pids[name] = set(filter(is_alive, self._pids[name]))
        return sorted(self._pids[name])

    def any_worker(self, rng):
        """Returns its pid, and counts a fault against its node."""
        found = self.wait(lambda: [(n, p) for n in NODES for p in self.workers(n)], "no worker")
        name, pid = rng.choice(found)
        self.struck[name] += 1
        return pid

    def ask(self, request):
        """Returns the step in which a worker has done that, or will. See ``soaking.py``."""
        taken = self.lab.folder / "taken"
        before = set(os.listdir(taken))
        (self.lab.folder / "asked" / request).touch()
        (name,) = self.wait(lambda: set(os.listdir(taken)) - before, f"none took {request}")
        return int(name.rpartition("-")[2])

    def read_steps(self):
        """Returns the steps that have begun since the last call: pid, step, size."""
        begun = []
        for name, pid, step, rank, size, digest in parse_steps(self._steps.read()):
            self._pids[name].add(pid)
            if step:
                self.digests[step, 0 if self.kind.invariant else rank] = digest
                self.furthest_step = max(self.furthest_step, step)
                begun.append((pid, step, size))
        return begun

    def await_training(self, names=NODES):
        """Until the same processes have made several steps together, and new ones.

        A script that saves by itself has made progress only once it has saved.
        """
        self.read_steps()
        size = sum(self.kind.workers[NODES.index(name)] for name in names)
        goal = self.furthest_step + (3 if self.kind.is_guarded else 7)
        made = collections.defaultdict(set)

        def trains():
            for pid, step, in_size in self.read_steps():
                made[pid].update([step] * (in_size == size))
            busy = [steps for steps in made.values() if len(steps) >= 3 and max(steps) >= goal]
            return len(busy) >= size

        self.wait(trains, "the job does not train", names)

    def listen(self):
        """Returns a function that tells whether any node has said a text since this call."""
        tails, heard = {run: Tail(run.log, at_end=True) for run in self.lab.runs}, ""

        def has_said(text):
            nonlocal heard
            for run in self.cluster.nodes.values():
                heard += tails.setdefault(run, Tail(run.log)).read()
            return text in heard

        return has_said

    def wait(self, condition, what, alive=NODES):
        """Meanwhile those agents must not exit, and quarantined nodes are let back."""

        def holds():
            for name in alive:
                code = self.cluster.nodes[name].process.poll()
                assert code is None, f"{name} has exited with {code}:\n{self.consoles()}"
            if time.monotonic() > self._readmitted_at + 1:
                self._readmit()
            return condition()

        return wait_until(holds, lambda: f"{what}:\n{self.consoles()}")

    def consoles(self):
        def tail(run):
            return "\n".join([line for line in run.said if "saved checkpoint" not in line][-15:])

        return "".join(f"\n--- {name}\n{tail(run)}" for name, run in self.cluster.nodes.items())

    def keep_evidence(self):
        """The disk and the bucket vanish with this process."""
        folder = self.lab.folder
        tree = subprocess.check_output(["ps", "axf", "-o", "pid,stat,time,wchan:20,args"])
        (folder / "processes.txt").write_bytes(tree)
        for process in psutil.Process().children(recursive=True):
            if self.server is None or process.pid != self.server.pid:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
        shutil.copytree(self.disk, folder / "kept", ignore=shutil.ignore_patterns("ballast"))
        if self.server is not None:
            (folder / "outage").unlink(missing_ok=True)
            for name in self.journal.storage.names("journal"):
                (folder / "kept" / name).write_bytes(self.journal.storage.read(f"journal/{name}"))

    def _readmit(self):
        """As an operator would. By chance, the faults make one node look worse than the others."""
        self._readmitted_at = time.monotonic()
        if not (self.lab.folder / "outage").exists():
            self.journal.refresh()
            self.quarantines |= self.journal.quarantine
            for entry_id in self.journal.quarantine:
                with contextlib.suppress(OSError):  # The disk may be full.
                    ask_readmission(self.journal.storage, entry_id)

    def _start_bucket(self):
        address = self.hosts.join("z")
        variables = {
            "AWS_ENDPOINT_URL": f"http://{address}:9000",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
        }
        for environment in (self.lab.environment, os.environ):
            for name, value in (without_credentials(environment) | variables).items():
                environment.pop(name, None) if value is None else environment.update({name: value})
        script = Path(__file__).with_name("s3_server.py")
        server = self.lab.spawn(sys.executable, "-P", script, address, 9000)
        server.wait_for("listening")
        return server


class Tail:
    """Reads the whole lines that a file has gained."""

    def __init__(self, path, *, at_end=False):
        path.touch()
        self._path, self._offset = path, path.stat().st_size * at_end

    def read(self):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._offset += len(lines)
        return lines.decode(errors="replace")


def parse_steps(text):
    """Each row has a node, a pid, a step, a rank, a size and a digest. Step 0 is a start."""
    return [(name, *map(int, rest)) for name, *rest in map(str.split, text.splitlines())]


def mount_memory(folder, size_mib):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size_mib}m", "none", folder], check=True)
