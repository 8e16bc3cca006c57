"""One worker on one GPU: a healthy step, a save and a kill, beside torchrun and DCP."""

import os
import signal
import statistics
import time

from common import JOBS, OUTLAST, row, wait_for
from training import HAND_TUNED, TORCHRUN, launched

EVERY = 80  # Steps between saves.


def job(launcher, *flags, **options):
    script = [JOBS / "transformer.py", "elastic" if launcher is OUTLAST else "plain"]
    return launched([*launcher, "--standalone", "--max-restarts=9", *flags, *script], 1, **options)


def seconds(running, first, last):
    """From the end of one step to the end of another."""
    wait_for(lambda: len(running.steps) >= last, 300)
    return running.steps[last - 1].at - running.steps[first - 1].at


def step_s(running):
    return seconds(running, 40, 90) / 50


def lost_to_a_save(running, idle_step_s):
    """The third and the fourth: the first two fault the buffers in."""
    first = 3 * EVERY - 10
    return seconds(running, first, first + 2 * EVERY) / 2 - EVERY * idle_step_s


def recovery_s(running):
    times = []
    for _ in range(3):
        wait_for(lambda enough=len(running.steps) + 12: len(running.steps) >= enough)  # noqa: B008
        victim, killed_at = running.steps[-1].pid, time.time()
        os.kill(victim, signal.SIGKILL)
        times.append(running.await_full_step(killed_at, [victim]) - killed_at)
    return statistics.median(times)


def main():
    with job(TORCHRUN) as running:
        their_step_s = step_s(running)
    with job(OUTLAST, "--snapshot-every=1h") as running:
        our_step_s = step_s(running)
    row("A healthy step", our_step_s, "plain DDP", their_step_s, 1.02)

    with job(TORCHRUN, save_every=EVERY, dcp=True) as running:
        theirs = lost_to_a_save(running, their_step_s)
    with job(OUTLAST, f"--checkpoint-every={EVERY}", "--snapshot-every=1h", "--keep=1") as running:
        ours = lost_to_a_save(running, our_step_s)
        our_recovery_s = recovery_s(running)
    row("Training time lost to a save", ours, "DCP that stages in the background", theirs, None)

    for name, launcher in (("working torchrun", TORCHRUN), ("hand-tuned torchrun", HAND_TUNED)):
        with job(launcher, save_every=10) as running:
            row("SIGKILL to a step", our_recovery_s, name, recovery_s(running), None)
