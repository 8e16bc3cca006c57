"""Each fault strikes, waits for the proof that it fired, and takes its cause away again."""

import contextlib
import os
import signal
import time

import psutil

from soak.site import NODES
from support.runs import is_alive, wait_until

VETERAN = "c"  # Its agent is never ended, so that a leak in it would add up.
MORTAL = NODES.replace(VETERAN, "")


def kill_worker(site, chance):
    worker = site.any_worker(chance)
    worker.kill()
    wait_until(lambda: not is_alive(worker.pid), "the worker lives")


def freeze_worker(site, chance):
    worker = site.any_worker(chance)
    worker.suspend()
    wait_until(lambda: not is_alive(worker.pid), lambda: f"it stays frozen:\n{site.consoles()}")


def kill_agent(site, chance, name=None):
    name = name or chance.choice(MORTAL)
    site.cluster.nodes[name].signal(signal.SIGKILL)
    site.restart(name, -signal.SIGKILL)


def kill_coordinator(site, chance):
    leader = site.leader()
    if leader == VETERAN:
        freeze_coordinator(site, chance)
    else:
        kill_agent(site, chance, leader)


def freeze_agent(site, chance, name=None):
    name, said = name or site.any_member(chance), site.said_so_far()
    leads = name == site.leader()
    site.cluster.signal_all_of(name, signal.SIGSTOP)
    site.await_said("has taken over" if leads else "was lost", said)
    site.cluster.signal_all_of(name, signal.SIGCONT)


def freeze_coordinator(site, chance):
    freeze_agent(site, chance, site.leader())


def partition(site, chance):
    name, said = site.any_member(chance), site.said_so_far()
    site.hosts.cut(name, NODES.replace(name, ""))
    site.await_said("lost the coordinator", said)
    time.sleep(chance.uniform(0, 3))  # How long it lasts is part of the fault.
    site.hosts.heal()


def drain_and_join(site, chance):
    name = site.any_member(chance, MORTAL)
    site.cluster.nodes[name].signal(signal.SIGTERM)
    site.restart(name, 75)


def fill_disk(site, chance):
    ballast, said = site.disk / "ballast", site.said_so_far()
    with ballast.open("wb", buffering=0) as file:

        def refill_and_look():  # Retention frees room.
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(2**16))
            nodes = site.cluster.nodes
            return any("No space left" in nodes[n].output[at:] for n, at in said.items())

        wait_until(refill_and_look, lambda: f"no save failed:\n{site.consoles()}")
    if chance.random() < 0.5:
        kill_worker(site, chance)
    ballast.unlink()


def damage_checkpoint(site, chance):
    """Every worker and two parts of the snapshot go too, so that the job must read storage."""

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
        """If the veteran led, it would commit a staged one on waking, and read that."""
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
    *older, newest = site.journal.entries.values()
    files = sorted((site.lab.run_dir / newest.folder).glob("*"))
    if files and older:
        with chance.choice(files).open("r+b") as file:
            at = chance.randrange(os.fstat(file.fileno()).st_size - 1)
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
        site.damaged.add(newest.attempt)
    for worker in filter(None, map(site.worker, NODES)):
        worker.kill()
    said = {VETERAN: site.said_so_far()[VETERAN]} | dict.fromkeys(MORTAL, 0)
    for name in MORTAL:
        servers = site.cluster.nodes[name].descendants()
        site.cluster.nodes[name].signal(signal.SIGKILL)
        for process in servers:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
    site.cluster.signal_all_of(VETERAN, signal.SIGCONT)
    for name in MORTAL:
        site.restart(name, -signal.SIGKILL)
    if newest.attempt in site.damaged:
        site.await_said(f"not using checkpoint {newest.name}", said)


def strike_during_recovery(site, chance):
    kill_worker(site, chance)
    for _ in range(chance.randint(1, 3)):
        time.sleep(chance.uniform(0, 0.15))
        if chance.random() < 0.04:
            return kill_agent(site, chance)
        with contextlib.suppress(psutil.NoSuchProcess):
            site.any_worker(chance).kill()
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
