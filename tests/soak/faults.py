"""Each fault strikes, waits for the proof that it fired, and takes its cause away again."""

import contextlib
import os
import signal
import time

import psutil

from soak.site import NODES
from support.runs import is_alive, wait_until

LONG_LIVED = "c"  # Its agent is never ended, so that a leak in it would add up.
RESTARTED = NODES.replace(LONG_LIVED, "")


def kill_worker(site, rng):
    worker = site.any_worker(rng)
    worker.kill()
    wait_until(lambda: not is_alive(worker.pid), "the worker lives")


def freeze_worker(site, rng):
    worker = site.any_worker(rng)
    worker.suspend()
    wait_until(lambda: not is_alive(worker.pid), lambda: f"it stays frozen:\n{site.consoles()}")


def kill_agent(site, rng, name=None):
    name = name or rng.choice(RESTARTED)
    site.cluster.nodes[name].signal(signal.SIGKILL)
    site.restart(name, -signal.SIGKILL)


def kill_coordinator(site, rng):
    leader = site.leader()
    if leader == LONG_LIVED:
        freeze_coordinator(site, rng)
    else:
        kill_agent(site, rng, leader)


def freeze_agent(site, rng, name=None):
    name, said = name or site.any_member(rng), site.said_so_far()
    leads = name == site.leader()
    site.cluster.signal_all_of(name, signal.SIGSTOP)
    site.await_said("has taken over" if leads else "was lost", said)
    site.cluster.signal_all_of(name, signal.SIGCONT)


def freeze_coordinator(site, rng):
    freeze_agent(site, rng, site.leader())


def partition(site, rng):
    name, said = site.any_member(rng), site.said_so_far()
    site.hosts.cut(name, NODES.replace(name, ""))
    site.await_said("lost the coordinator", said)
    time.sleep(rng.uniform(0, 3))  # How long it lasts is part of the fault.
    site.hosts.heal()


def drain_and_join(site, rng):
    name = site.any_member(rng, RESTARTED)
    site.cluster.nodes[name].signal(signal.SIGTERM)
    site.restart(name, 75)


def fill_disk(site, rng):
    ballast, said = site.disk / "ballast", site.said_so_far()
    with ballast.open("wb", buffering=0) as file:

        def refill_and_look():  # Retention frees room.
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(2**16))
            nodes = site.cluster.nodes
            return any("No space left" in nodes[n].output[at:] for n, at in said.items())

        wait_until(refill_and_look, lambda: f"no save failed:\n{site.consoles()}")
    if rng.random() < 0.5:
        kill_worker(site, rng)
    ballast.unlink()


def damage_checkpoint(site, rng):
    """Every worker and two nodes go too, so that the job must read storage.

    It need not if the third node happens to hold copies of the whole snapshot.
    """

    def two_are_good():
        site.journal.refresh()
        newest = list(site.journal.entries.values())[-2:]
        return sum(entry.attempt not in site.damaged for entry in newest) == 2

    def a_newer_is_staged():
        site.journal.refresh()
        step = list(site.journal.entries.values())[-1].step
        staged = (site.lab.run_dir / "staging").glob("*-step-*")
        return any(int(path.name.rpartition("-")[2]) > step for path in staged)

    def freeze_between_saves():
        """If the long-lived node led, it would commit a staged one on waking, and read that."""
        if a_newer_is_staged():
            return False
        for name in NODES:
            site.cluster.signal_all_of(name, signal.SIGSTOP)
        agents = [psutil.Process(run.pid) for run in site.cluster.nodes.values()]
        wait_until(lambda: all(a.status() == psutil.STATUS_STOPPED for a in agents), "a freeze")
        if not a_newer_is_staged():
            return True
        for name in NODES:
            site.cluster.signal_all_of(name, signal.SIGCONT)
        return False

    wait_until(two_are_good, "two checkpoints in a row that are not damaged")
    wait_until(freeze_between_saves, "a moment between two saves")
    from_memory = len(site.lab.events("group_formed", source="memory"))
    *older, newest = site.journal.entries.values()
    files = sorted((site.lab.run_dir / newest.folder).glob("*"))
    if files and older:
        with rng.choice(files).open("r+b") as file:
            at = rng.randrange(os.fstat(file.fileno()).st_size - 1)
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
        site.damaged.add(newest.attempt)
    for worker in filter(None, map(site.worker, NODES)):
        worker.kill()
    said = {LONG_LIVED: site.said_so_far()[LONG_LIVED]} | dict.fromkeys(RESTARTED, 0)
    for name in RESTARTED:
        servers = site.cluster.nodes[name].descendants()
        site.cluster.nodes[name].signal(signal.SIGKILL)
        for process in servers:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
    site.cluster.signal_all_of(LONG_LIVED, signal.SIGCONT)
    for name in RESTARTED:
        site.restart(name, -signal.SIGKILL)

    def passed_over():
        nodes, text = site.cluster.nodes, f"not using checkpoint {newest.name}"
        unread = len(site.lab.events("group_formed", source="memory")) > from_memory
        return unread or any(text in nodes[name].output[at:] for name, at in said.items())

    if newest.attempt in site.damaged:
        wait_until(passed_over, lambda: f"the damage was not found:\n{site.consoles()}")


def strike_during_recovery(site, rng):
    kill_worker(site, rng)
    for _ in range(rng.randint(1, 3)):
        time.sleep(rng.uniform(0, 0.15))
        if rng.random() < 0.04:
            return kill_agent(site, rng)
        with contextlib.suppress(psutil.NoSuchProcess):
            site.any_worker(rng).kill()
    return None


# The rare ones take seconds, for a timeout or for a new agent's import of torch.
WEIGHTS = {
    kill_worker: 46,
    strike_during_recovery: 30,
    fill_disk: 5,
    drain_and_join: 3,
    freeze_worker: 3,
    partition: 3,
    kill_agent: 2,
    kill_coordinator: 2,
    damage_checkpoint: 2,
    freeze_agent: 2,
    freeze_coordinator: 2,
}
