"""Copies of snapshots between nodes, and a lost node beside torchrun with ``dcp.async_save``."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from common import HERE, JOBS, OUTLAST, row, wait_for
from training import TORCHRUN, VARIABLES

sys.path.append(str(HERE.parent / "tests"))
from support.environments.cluster import Hosts
from support.runs import matching, read_lines

RATE, BUDGET, MIB = "2gbit", 0.01, 2**20
GIB = float(os.environ.get("BENCH_GIB", 1))
TRAFFIC_BYTES = 8 * MIB  # A step's all-reduce, with which the copies share the link.
STEPS = {
    "idle CPU": {"sleep_s": 0.5, "products": 0},
    "busy CPU": {"sleep_s": 0, "products": 100},
}
SETTLED, LAST = 70, 115  # By the first of these steps, Outlast has measured its snapshots' cost.
SAVE_EVERY = 14


class Step(NamedTuple):
    began: float
    ended: float
    number: int
    received: int
    saving: bool

    @property
    def seconds(self):
        return self.ended - self.began


class Job:
    """Nodes a and b work, with one worker each, and c is a spare."""

    def __init__(self, hosts, folder, command):
        self.hosts, self.folder, self.command, self.nodes = hosts, folder, command, {}

    def start(self, name):
        variables = (
            os.environ | VARIABLES | {"GLOO_SOCKET_IFNAME": "eth0", "OUTLAST_TOKEN": "bench"}
        )
        with open(self.folder / f"console-{name}", "w") as console:
            command = [*self.hosts.enter(name), *map(str, self.command(name))]
            self.nodes[name] = psutil.Popen(
                command, cwd=self.folder, env=variables, stdout=console, stderr=subprocess.STDOUT
            )

    def kill(self, name):
        node = self.nodes.pop(name)
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [node, *node.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        node.wait()

    @property
    def steps(self):
        for name, node in self.nodes.items():
            if node.poll() is not None:
                raise RuntimeError((self.folder / f"console-{name}").read_text()[-3000:])
        lines = itertools.pairwise(read_lines(self.folder / "steps"))
        return [Step(a[0], b[0], b[1], b[2] - a[2], b[3]) for a, b in lines]

    def wait(self, condition):
        """It looks seldom, since the job needs both cores."""
        while not (found := condition(self.steps)):
            time.sleep(2)
        return found

    def lose_a_node(self):
        """The time until a step has ended on the spare, and the steps that were then made again."""
        made = len(self.steps)
        before, lost_at = wait_for(lambda: self.steps[made:])[-1], time.time()
        self.kill("b")
        first = self.wait(lambda steps: [step for step in steps if step.ended > lost_at + 0.1])[0]
        return first.ended - lost_at, before.number + 1 - first.number

    def memory_bytes(self, name):
        """All that an agent holds: its snapshots' buffers, and its own heap."""
        pid, buffers = self.nodes[name].pid, {}
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "outlast-snapshot" in os.readlink(path):
                    buffers[path.stat().st_ino] = path.stat().st_blocks * 512
        heap = psutil.Process(pid).memory_info()
        return sum(buffers.values()) + heap.rss - heap.shared


@contextlib.contextmanager
def launched(mode, *flags, gib=GIB, **options):
    def command(name):
        launcher = [*OUTLAST, "--run-dir=run", "--checkpoint-every=1h"]
        conf = "last_call_timeout=600"
        if mode == "dcp":
            launcher = [*TORCHRUN, "--monitor-interval=0.01", "--max-restarts=9"]
            conf = f"is_host={int(name == 'a')},keep_alive_interval=1"
        meeting = [f"--rdzv-endpoint={Hosts.address('a')}:29400", f"--rdzv-conf={conf}"]
        meeting += ["--rdzv-backend=c10d", "--nnodes=2", f"--local-addr={Hosts.address(name)}"]
        given = json.dumps({"gib": gib, "traffic_bytes": TRAFFIC_BYTES} | options)
        return [*launcher, *meeting, *flags, JOBS / "sharded.py", mode, given]

    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Hosts("abc")) as hosts:
        hosts.shape("abc", RATE)
        job = Job(hosts, Path(folder), command)
        try:
            job.start("a")
            job.start("b")
            wait_for(lambda: job.steps)
            yield job
        finally:
            for name in list(job.nodes):
                job.kill(name)


def is_checked(step):
    """Outlast looks more closely at the steps around each power of two. Those soon become rare."""
    return 1 in (step.number.bit_count(), (step.number - 1).bit_count())


def overlapped(steps):
    """For each snapshot, the steps in which its copy came in, and one on either side."""
    spans = []
    for copying, run in itertools.groupby(enumerate(steps), lambda each: is_copying(each[1])):
        indices = [index for index, _ in run]
        if copying:
            spans.append(steps[max(indices[0] - 1, 0) : indices[-1] + 2])
    return spans


def is_copying(step):
    return step.received > 1.2 * TRAFFIC_BYTES


def with_outlast(kind):
    """Returns the share of time that snapshots cost, a lost node's mean cost, and the memory."""
    with launched("outlast", **STEPS[kind]) as job:
        job.start("c")
        steps = job.wait(lambda steps: steps[-1].number >= LAST and steps)
        memory_bytes = job.memory_bytes("b")
        recovery_s, lost = job.lose_a_node()
        events = read_lines(job.folder / "run/events.jsonl")
    assert matching(events, event="recovered")[-1]["source"] == "memory"
    steps = [step for step in steps if step.number > 10]  # Until then, memory is faulted in.
    spans = overlapped(steps)
    clean = [s for s in steps if not (is_checked(s) or any(s in span for span in spans))]
    spans = [span for span in spans if steps[-1] not in span and not any(map(is_checked, span))]

    def cost_s(span):
        beside = sorted(clean, key=lambda step: abs(step.number - span[2].number))[:8]
        return sum(s.seconds for s in span) - len(span) * statistics.mean(s.seconds for s in beside)

    samples = matching(events, event="sampled", activity="training")
    every = statistics.mean(s["snapshot_steps"] for s in samples if s["step"] >= SETTLED)
    clean_s, each_s = statistics.mean(s.seconds for s in clean), statistics.mean(map(cost_s, spans))
    copy_s = statistics.mean(sum(s.seconds for s in span[1:-1]) for span in spans)
    print(f"{kind}: {len(spans)} snapshots cost {each_s:.3g} s and took {copy_s:.3g} s each. One")
    print(f"  comes every {every:.3g} steps. The loss cost {lost} steps and {recovery_s:.3g} s.")
    row(f"A healthy step, {kind}", clean_s + each_s / every, "with no snapshots", clean_s, 1.02)
    return each_s / every / clean_s, recovery_s + copy_s + every * clean_s / 2, memory_bytes


def with_torchrun(kind, share):
    """The mean time that a lost node costs, if saves cost that share of the time."""
    with launched("dcp", save_every=SAVE_EVERY, **STEPS[kind]) as job:
        job.start("c")
        steps = job.wait(lambda steps: steps[-1].number >= 5 * SAVE_EVERY - 2 and steps)
        recovery_s, _ = job.lose_a_node()
    steps = [s for s in steps if 2 * SAVE_EVERY < s.number <= 5 * SAVE_EVERY - 2]  # Three saves.
    saving = [step for step in steps if step.saving or step.number % SAVE_EVERY == 1]
    clean_s = statistics.mean(step.seconds for step in steps if step not in saving)
    write_s = sum(step.seconds for step in saving) / 3
    cost_s = write_s - len(saving) / 3 * clean_s
    every_s = max(cost_s / share, write_s)
    print(f"{kind}: a DCP save costs {cost_s:.3g} s and takes {write_s:.3g} s, so one comes every")
    print(f"  {every_s:.3g} s; the restart took {recovery_s:.3g} s", flush=True)
    return recovery_s + write_s + every_s / 2


def over_a_thousand_snapshots():
    """They take too long at the full size."""
    gib, options = 1 / 32, {"sleep_s": 0.01, "products": 0, "traffic_bytes": 4}
    with launched("outlast", "--snapshot-every=1", gib=gib, **options) as job:

        def memory_after(snapshots):
            job.wait(
                lambda steps: sum(s.received for s in steps) / (gib * 2**29) > 1.02 * snapshots
            )
            return max(map(job.memory_bytes, "ab")) / MIB

        early, late = memory_after(100), memory_after(1100)
    row("An agent's memory after 1,000 more snapshots", late, "after 100", early, 1.01, "MiB")


def main():
    for kind in STEPS:
        share, ours_s, memory_bytes = with_outlast(kind)
        theirs_s = with_torchrun(kind, max(share, BUDGET))
        row(f"A lost node, {kind}", ours_s, "torchrun with tuned DCP", theirs_s, 1 / 3)
    row("An agent's memory", memory_bytes / MIB, "its node's state", GIB * 512, None, "MiB")
    over_a_thousand_snapshots()
