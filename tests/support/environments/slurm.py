"""A real Slurm of two nodes, in its own namespaces, with only loopback for a network."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from support.needs import need_namespaces, need_program
from support.runs import wait_until

NODES = {"node08": "127.0.0.1", "node09": "127.0.0.2"}

_CONFIGURATION = """\
ClusterName=lab
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1,sched_min_interval=0
MessageTimeout=60
KillWait=120
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node08 NodeHostname=node08 NodeAddr=127.0.0.1 Port=7008 CPUs=8
NodeName=node09 NodeHostname=node09 NodeAddr=127.0.0.2 Port=7009 CPUs=8
PartitionName=DEFAULT Nodes=ALL PriorityTier=1
PartitionName=graceful GraceTime=600 Default=YES
PartitionName=abrupt
PartitionName=cancelling PreemptMode=CANCEL
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
"""

# As PID 1 the shell reaps what Slurm orphans, and its exit kills everything else.
_BOOT = """\
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname head
mount --bind "$1/hosts" /etc/hosts
cd "$1"
head -c 64 /dev/urandom > munge.key
chmod 600 munge.key
munged --force --key-file=munge.key --socket="$1/munge.socket" --pid-file="$1/munge.pid" \\
    --log-file="$1/munge.log" --seed-file="$1/munge.seed"
slurmctld -D -i &
slurmd -D -N node08 &
slurmd -D -N node09 &
echo booted
read -r _ || true
"""


class Slurm:
    def __init__(self, lab):
        need_namespaces("--net", "--mount", "--uts", "--pid", "--fork")
        for program, package in [("slurmctld",) * 2, ("slurmd",) * 2, ("munged", "munge")]:
            need_program(program, package)
        need_program("sbatch", "slurm-client")
        self.lab = lab
        # A test's own folder is too deep: the path of a socket may have 107 bytes.
        self.home = home = Path(tempfile.mkdtemp(prefix="slurm-"))
        (home / "state").mkdir(parents=True)
        (home / "slurm.conf").write_text(_CONFIGURATION.format(home=home))
        self.publish(NODES)
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}:/usr/sbin:/sbin"
        self.environment = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": path}
        namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        boot = ["unshare", *namespaces, "bash", "-c", _BOOT, "boot", home]
        self._boot = lab.spawn(*boot, env=self.environment, stdin=subprocess.PIPE)
        self._boot.wait_for("booted")
        self._init = self._boot.descendants()[0].pid
        wait_until(lambda: self.ask("sinfo", "-ho", "%t %D").split() == ["idle", "2"], self.logs)

    def close(self):
        self._boot.process.communicate()
        shutil.rmtree(self.home)

    def publish(self, nodes):
        """Sets the names that resolve."""
        lines = [f"{address} {name}\n" for name, address in nodes.items()]
        (self.home / "hosts").write_text("".join(["127.0.0.1 localhost head\n", *lines]))

    def start(self, *command, **options):
        return self.lab.spawn(*self._enter(), *command, env=self.environment, **options)

    def ask(self, *command):
        done = subprocess.run(
            [*self._enter(), *map(str, command)],
            env=self.lab.environment | self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def submit(self, *arguments):
        return BatchJob(self, self.ask("sbatch", "--parsable", *arguments).strip())

    def submit_lines(self, lines, *options):
        """A batch script on both nodes, unless the options say otherwise."""
        script = self.lab.script(f"#!/bin/bash\n{textwrap.dedent(lines)}\n", "job.sbatch")
        return self.submit("--nodes=2", "--open-mode=append", *options, script)

    def preempt(self):
        """Returns a job that takes both nodes, and gives them back at once."""
        flags = ["--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"]
        return self.submit(*flags, "--wrap=true")

    def logs(self):
        return "\n".join(path.read_text()[-1500:] for path in sorted(self.home.glob("*.log")))

    def _enter(self):
        folder = f"--wdns={self.lab.folder}"
        return ["nsenter", f"--target={self._init}", "--net", "--mount", "--uts", "--pid", folder]


class BatchJob:
    def __init__(self, slurm, number):
        self.slurm = slurm
        self.id = number

    @property
    def output(self):
        path = self.slurm.lab.folder / f"slurm-{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def facts(self):
        return dict(re.findall(r"(\S+?)=(\S*)", self.slurm.ask("scontrol", "show", "job", self.id)))

    def update(self, setting):
        self.slurm.ask("scontrol", "update", f"JobId={self.id}", setting)

    def wait_until(self, condition, what):
        def met():
            return condition() or time.sleep(0.1)  # Asking Slurm starts processes.

        return wait_until(met, lambda: f"{what}:\n{self.output}\n{self.slurm.logs()}")

    def wait_for(self, text):
        self.wait_until(lambda: text in self.output, f"no {text!r}")

    def ends(self, state, *, restarts=0):
        """Waits until the job has ended and will not be requeued, and checks how it ended."""
        over = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED"}
        self.wait_until(lambda: self.facts["JobState"] in over, "it did not end")
        facts = self.facts
        assert (facts["JobState"], int(facts["Restarts"])) == (state, restarts), self.output
        return self
