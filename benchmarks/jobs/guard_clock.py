"""Counts the CPU time that a framework's job spends in the guard's calls."""

import functools
import json
import os
import time

STEPS, WARM_STEPS = 60, 5
spent_s, is_guard, since, began = 0.0, False, 0.0, (0.0, 0.0)


def switch(to_guard):
    global spent_s, is_guard, since
    was_guard, now = is_guard, time.thread_time()
    spent_s, is_guard, since = spent_s + (now - since) * was_guard, to_guard, now
    return was_guard


def count(owner, names, *, for_guard):
    """The guard's calls hold the framework's and the other way round, so each has its own time."""
    for name in names.split():
        setattr(owner, name, timed(getattr(owner, name), for_guard))


def timed(function, for_guard):
    @functools.wraps(function)
    def call(*args, **kwargs):
        outer = switch(for_guard)
        result = function(*args, **kwargs)
        switch(outer)
        return result

    return call


def begin_step(done):
    """Rank 0 prints the CPU seconds of a step and of its guard, once ``STEPS`` are done."""
    global began
    if done == WARM_STEPS:
        began = time.process_time(), spent_s
    if done == STEPS and os.environ["RANK"] == "0":
        step_s, guard_s = time.process_time() - began[0], spent_s - began[1]
        steps = STEPS - WARM_STEPS
        print(json.dumps({"step_s": step_s / steps, "guard_s": guard_s / steps}))
