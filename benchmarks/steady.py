"""What a job costs while nothing fails: its steps and memory, beside plain DDP under torchrun."""

import contextlib
import signal
import statistics
import time

import psutil
from common import row, wait_for
from training import TORCHRUN, WORKERS, launched, outlast, under

# The width, the pairs of launches, and the turns of each job with their seconds. At 1M, two
# launches of one job can differ by 5%.
SIZES = {"1M": (1024, 6, 10, 1), "50M": (49152, 1, 40, 2)}


def settle(job):
    wait_for(lambda: len(job.steps) >= 10 * WORKERS, 600)


def pss_mib(job):
    """It must be alone, or another job would bear its share of torch's libraries."""
    total = 0
    for process in job.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


def take_turns(jobs, count, turn_s):
    """A machine's speed drifts by more than 2%. So the jobs alternate, and the other is stopped.

    Returns each one's mean step, in the time that it ran. So snapshots count.
    """
    turns = {job: [] for job in jobs}
    for _ in range(count):
        for job in jobs:
            processes = job.processes()
            began = time.time()
            for process in processes:
                process.resume()
            time.sleep(turn_s)
            for process in processes:
                process.suspend()
            turns[job].append((began, time.time()))

    def mean_step(job):
        def ran_until(at):
            return sum(min(at, end) - start for start, end in turns[job] if start < at)

        ends = [step.at for step in job.steps if step.rank == 0 and step.at > turns[job][1][0]]
        return (ran_until(ends[-1]) - ran_until(ends[0])) / (len(ends) - 1)

    return map(mean_step, jobs)


def compare(width, *turns):
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        theirs = first.enter_context(launched(under(TORCHRUN, "plain"), width=width))
        settle(theirs)
        their_mib = pss_mib(theirs)
        theirs.signal_all(signal.SIGSTOP)
        ours = second.enter_context(launched(outlast(), width=width))
        settle(ours)
        ours.signal_all(signal.SIGSTOP)
        step_s, their_step_s = take_turns([ours, theirs], *turns)
        first.close()
        ours.signal_all(signal.SIGCONT)
        our_mib = pss_mib(ours)
    return step_s, their_step_s, our_mib, their_mib


def measure(name):
    width, launches, *turns = SIZES[name]
    pairs = [compare(width, *turns) for _ in range(launches)]
    step_s, their_step_s, our_mib, their_mib = map(statistics.mean, zip(*pairs, strict=True))
    row(f"A healthy step, {name} parameters", step_s, "plain DDP", their_step_s, 1.02)
    target = 0.7 if name == "1M" else None
    row(f"The whole job's memory, {name}", our_mib, "torchrun", their_mib, target, "MiB")


def main():
    for name in SIZES:
        measure(name)
