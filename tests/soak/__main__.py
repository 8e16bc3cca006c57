"""``python -m soak fixed|elastic FAULTS SEED [gloo|stand-in]``, in a mount namespace of its own."""

import collections
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import outlast
from outlast.system import processes
from soak.faults import LONG_LIVED, WEIGHTS
from soak.site import NODES, Site
from support.runs import SCRIPTS, Lab, wait_until
from support.warm import templates

sys.path.insert(0, str(SCRIPTS))
GROWTH_MIB = 8
SPARE_DESCRIPTORS = 12  # A save, a lease and a link are open only some of the time.


class Invariants:
    """The promises, checked after every fault."""

    def __init__(self, site):
        self._site = site
        self._committed = 0, ""
        self.usage = []  # The long-lived agent's memory in MiB, and its descriptors.

    def check(self):
        site = self._site
        site.journal.refresh()
        assert not site.journal.damage
        good = [e for e in site.journal.entries.values() if e.attempt not in site.damaged]
        if good:
            latest = good[-1]
            excused = self._committed[1] in site.damaged
            assert latest.step >= self._committed[0] or excused, "a committed checkpoint is lost"
            self._committed = latest.step, latest.attempt
            wait_until(lambda: self._verifies_or_has_gone(latest), f"{latest.name} is damaged", 10)
        wait_until(self._no_process_has_leaked, lambda: f"leaked: {self._descendants()}", 20)
        agent = psutil.Process(site.cluster.nodes[LONG_LIVED].pid)
        self.usage.append((agent.memory_info().rss / 2**20, agent.num_fds()))

    def check_no_growth(self):
        """Compares the last quarter with the first half, when that agent has also been leader."""
        quarter = max(len(self.usage) // 4, 1)
        early, late = self.usage[: 2 * quarter], self.usage[-quarter:]
        memory, descriptors = (
            (max(row[i] for row in early), min(row[i] for row in late)) for i in (0, 1)
        )
        assert memory[1] < memory[0] + GROWTH_MIB, self.usage
        assert descriptors[1] <= descriptors[0] + SPARE_DESCRIPTORS, self.usage
        return "the oldest agent: {:.0f} to {:.0f} MiB, {} to {} descriptors".format(
            *memory, *descriptors
        )

    def _verifies_or_has_gone(self, entry):
        site = self._site
        good = outlast.verify(site.lab.run_dir / entry.folder).good
        site.journal.refresh()
        return good or site.journal.entries.get(entry.name) != entry

    def _descendants(self):
        return processes.Walk(os.getpid(), templates.includes).found

    def _no_process_has_leaked(self):
        """A node has an agent, a fork server and at most a worker. A namespace has its holder."""
        workers = len(list(filter(None, map(self._site.worker, NODES))))
        return len(self._descendants()) == 2 * len(NODES) + workers + len(NODES) + 1


def check_samples(site):
    import soaked_gpt

    site.read_samples()
    last = max(step for step, _ in site.samples)
    expected = [list(step.indices) for step in soaked_gpt.data(last)[0]]
    assert {step for step, _ in site.samples} == set(range(1, last + 1)), "a step was skipped"
    for (step, size), by_rank in site.samples.items():
        for rank, indices in by_rank.items():
            assert indices == expected[step - 1][rank::size], f"step {step} had the wrong samples"


def check_weights(site, folder):
    soaked = outlast.load(site.lab.run_dir)
    reference = Lab(folder / "undisturbed")
    reference.folder.mkdir()
    run = reference.start("--nproc-per-node", len(NODES), *site.job, soaked["step"])
    assert run.process.wait() == 0, run.output
    weights = outlast.load(reference.run_dir)["model"]
    assert all(torch.equal(weights[name], soaked["model"][name]) for name in weights)
    return soaked["step"]


def soak(folder, faults, seed, *, fixed, backend):
    rng, fired = random.Random(f"{seed} {fixed}"), collections.Counter()
    # Each kind comes once early, so that a short soak has met them all by its 11th fault.
    opening = rng.sample(list(WEIGHTS), len(WEIGHTS))
    plan = [*opening, *rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=faults)][:faults]
    site = Site(Lab(folder), fixed=fixed, backend=backend)
    templates.enable(site.lab.environment)
    try:
        site.start(NODES)
        site.await_training()
        wait_until(lambda: len(site.lab.checkpoints()) >= 2, "the first checkpoints")
        invariants = Invariants(site)
        for number, fault in enumerate(plan, 1):
            began = time.monotonic()
            print(f"{number:5} {fault.__name__:24}", end="", flush=True)
            time.sleep(rng.uniform(0, 0.06))  # So that it may strike anywhere in a step.
            fault(site, rng)
            site.await_training()
            invariants.check()
            fired[fault.__name__] += 1
            print(f"{time.monotonic() - began:5.1f} s", flush=True)
        growth = invariants.check_no_growth()
        site.cluster.nodes[LONG_LIVED].signal(signal.SIGUSR1)
        site.cluster.exit(NODES, 75)
        check_samples(site)
        same = f"; bit-identical at step {check_weights(site, folder)}" if fixed else ""
        print(
            f"{'fixed' if fixed else 'elastic'} size: {fired.total()} faults held; {growth}{same}"
        )
    except BaseException:
        shutil.copytree(
            site.lab.run_dir, folder / "run", ignore=shutil.ignore_patterns("*.safetensors")
        )
        raise
    finally:
        site.close()
        templates.close()
        subprocess.run(["umount", "--lazy", site.disk], check=True)


def main(size, faults, seed, backend="gloo"):
    processes.adopt_orphans()  # A leaked process then stays our descendant, and is found.
    folder = Path(tempfile.mkdtemp(prefix="outlast-soak-"))
    print(f"seed {seed}; if it fails, see {folder}")
    fixed = {"fixed": True, "elastic": False}[size]
    soak(folder, int(faults), int(seed), fixed=fixed, backend=backend)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
