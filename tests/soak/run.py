"""``python -m soak.run KIND FAULTS SEED FOLDER``, as the first process of new namespaces."""

import collections
import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from soak.faults import LONG_LIVED, flip_a_bit, weights
from soak.kinds import KINDS
from soak.promises import Promises
from soak.site import NODES, Site, mount_memory
from support.needs import need_program
from support.runs import Lab
from support.warm import templates


def make_plan(kind, count, rng):
    """Each fault comes once early, so that a short run meets them all."""
    chances = weights(kind)
    opening = rng.sample(list(chances), len(chances))
    return [*opening, *rng.choices(list(chances), list(chances.values()), k=count)][:count]


def stop_and_resume(site, promises, rng):
    """The resume must pass over the stop's checkpoint if that is damaged."""
    site.cluster.nodes[LONG_LIVED].signal(signal.SIGUSR1)
    site.cluster.exit(NODES, 75)
    promises.check_nothing_is_left()
    site.journal.refresh()
    good = [each for each in site.journal.entries.values() if each.attempt not in site.damaged]
    if damages := len(good) > 1 and not site.kind.in_bucket and rng.random() < 0.5:
        flip_a_bit(site, rng, good[-1])
    has_said = site.listen()
    site.start(NODES)
    site.await_training()
    assert not damages or has_said(f"not using checkpoint {good[-1].name}"), site.consoles()


def soak(site, count, seed, tally):
    promises = Promises(site)
    templates.enable(site.lab.environment)
    site.start(NODES)
    site.await_training()
    for number, fault in enumerate(make_plan(site.kind, count, random.Random(seed)), 1):
        rng, began = random.Random(f"{seed} {number}"), time.monotonic()
        print(f"{number:5} {fault.__name__:24} step {site.furthest_step:<6}", end="", flush=True)
        time.sleep(rng.uniform(0, 0.06))  # So that it may strike anywhere in a step.
        fault(site, rng)
        site.await_training()
        promises.check()
        tally[fault.__name__] += 1
        print(f"{time.monotonic() - began:5.1f} s", flush=True)
    growth = promises.check_no_growth()
    stop_and_resume(site, promises, random.Random(seed))
    last = site.ask("last")
    site.cluster.exit(NODES)
    promises.check_nothing_is_left()
    promises.check_bits(last)
    print(f"bit-identical through {last} steps; {len(site.quarantines)} quarantines; {growth}")


def main(name, count, seed, folder):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A first process would ignore it.
    subprocess.run([need_program("ip", "iproute2"), "link", "set", "lo", "up"], check=True)
    mount_memory("/dev/shm", 64)
    site, tally = Site(Lab(Path(folder)), KINDS[name]), collections.Counter()
    try:
        soak(site, int(count), f"{name} {seed}", tally)
    except BaseException:
        site.keep_evidence()
        raise
    finally:
        Path(folder, "held.json").write_text(json.dumps(tally))


if __name__ == "__main__":
    main(*sys.argv[1:])
