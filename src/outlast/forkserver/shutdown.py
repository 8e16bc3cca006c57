"""Keeps a worker from aborting when it exits right after a collective on gloo.

gloo's thread wakes the caller first, and lets go of the collective's tensors afterwards. For that
it needs the GIL. If Python is shutting down by then, the thread is ended inside C++ code, and the
process dies of SIGABRT. A training that has finished would then count as failed.
"""

import contextlib
import os
import sys
import time

_PATIENCE_S = 2.0


def await_idle_gloo() -> None:
    """For ``atexit``. A thread that waits for the GIL looks idle too, so it looks three times."""
    if "torch.distributed" not in sys.modules:
        return
    deadline, idle_looks = time.monotonic() + _PATIENCE_S, 0
    while idle_looks < 3 and time.monotonic() < deadline and (states := _gloo_thread_states()):
        idle_looks = idle_looks + 1 if set(states) == {"S"} else 0
        time.sleep(0.001)


def _gloo_thread_states() -> list[str]:
    states = []
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as file:
            _, found, rest = file.read().partition(b"(pt_gloo_runloop) ")
            if found:
                states.append(chr(rest[0]))
    return states
