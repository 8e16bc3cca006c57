"""Stand-ins for the nodes of a large FSDP job. They send what real agents and workers do."""

import math

from outlast.agent.relay import Relay
from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol.values import StateVersion

WORKERS = 8
BEATS_PER_STEP = 4  # A step takes a second.
LAZY_FROM_RANKS = 128  # As in worker/comm/process_groups.py, which would import torch.
ADDRESS = bytes(160)  # One of gloo's records.
DIGESTS = {"model": 1, "optimizer": 2, "schedule": 3, "data": 4}


def store_calls(rank, size):
    """Agreeing on the backend, and the rendezvous of the job's group and of two mesh dimensions."""
    if int((yield "add", "outlast/devices", b"1")) == size:
        yield "set", "outlast/backend", b"cpu:gloo,cuda:nccl"
    yield "get", "outlast/backend"
    for group in ("all", f"node{rank // WORKERS}", f"across{rank % WORKERS}"):
        ranks = range(size)
        if group != "all":
            first = rank - rank % WORKERS
            ranks = (
                ranks[first : first + WORKERS]
                if "node" in group
                else ranks[rank % WORKERS :: WORKERS]
            )
        yield "set", f"{group}/gloo/{rank}", ADDRESS
        peers = ranks
        if size >= LAZY_FROM_RANKS:  # Those of a ring and of a barrier, if the script uses gloo.
            reach = [2**power for power in range(math.ceil(math.log2(len(ranks))))]
            peers = (
                {(rank + sign * each) % size for each in reach for sign in (1, -1)}
                if group == "all"
                else ()
            )
        for peer in peers:
            yield "get", f"{group}/gloo/{peer}"
        yield ("set", f"{group}/nccl", bytes(128)) if rank == ranks[0] else ("get", f"{group}/nccl")


class Worker:
    def __init__(self, name, relay):
        self.say = lambda message: relay.report(am.FromWorker(name, message))
        self.group = self.calls = self.cadence = self.decision = None
        self.step, self.beats, self.training = 0, 0, False

    @property
    def version(self):
        return StateVersion(self.group.term, self.group.generation, self.step)

    def obey(self, command):
        match command:
            case m.InitGroup():
                self.group, self.step, self.beats = command, command.step, 0
                self.cadence = command.snapshot_steps and m.StepCadence(command.snapshot_steps)
                self.calls = store_calls(command.rank, command.world_size)
                self.call_store(None)
            case m.StoreReply() if self.calls:
                self.call_store(command.values[0])
            case m.Interrupt():
                self.training, self.calls, self.decision = False, None, None
                size = self.group.world_size
                self.say(m.Quiesced("interrupted", self.version, ranks=size, divided=True))
            case m.ProposeStep():
                self.say(m.StepHeld(command.proposal, self.step))
            case m.DecideStep():
                self.decision = command

    def call_store(self, answer):
        try:
            while True:
                operation, key, *values = self.calls.send(answer)
                self.say(m.StoreCall(self.group.generation, 0, operation, [key], values))
                if operation != "set":
                    return
        except StopIteration:
            self.calls, self.training = None, True
            if self.group.snapshot_first:
                self.stage()

    def stage(self):
        self.say(
            m.SnapshotStaged(self.version, self.group.rank, False, cost_s=0.005, digests=DIGESTS)
        )

    def beat(self, step):
        """``step`` is where the job has got to."""
        if not self.training:
            self.say(m.Heartbeat(waiting=True))
            return
        group, news = self.group, {}
        while self.step < step:
            self.commit()
            news = {
                "recorded": [(self.step, {"loss": 2.0, "norm": 1.0}, {})],
                "digests": [(self.version, DIGESTS)],
                "timed": [(self.step, 1.0)] * (group.rank == 0),
            }
        self.beats += 1
        entered = dict.fromkeys("012", self.beats)
        rate = 1 + (group.rank * 7 + step) % 10 / 1000
        self.say(
            m.Heartbeat(
                self.step, collectives=entered, generation=group.generation, rate=rate, **news
            )
        )

    def commit(self):
        self.step += 1
        if self.step == self.group.step + 1:
            self.say(m.Stepped(self.group.generation, self.step))
            self.say(m.ShardHeld(self.group.rank))
            self.say(m.DigestsReported([(self.version, DIGESTS)]))
        decision = self.decision if self.decision and self.decision.step == self.step else None
        cadence = self.cadence = (decision and decision.snapshots) or self.cadence
        if (decision and decision.purposes) or (
            cadence and (self.step - cadence.after) % cadence.steps == 0
        ):
            self.stage()


class Node:
    def __init__(self, number, send, call_later):
        self.relay = Relay(send, call_later)
        self.workers = {}
        self.copies = 0
        send(
            am.Join(
                f"host{number}",
                "127.0.0.1",
                WORKERS,
                store_port=1,
                machine=str(number),
                declared=True,
            )
        )

    def obey(self, command):
        match command:
            case am.Spawn():
                self.relay.resize(command.world_size, command.local_size)
                worker = self.workers[command.worker] = Worker(command.worker, self.relay)
                worker.say(m.Quiesced("start", pristine=True))
            case am.ToWorkers():
                # Unpacking a source's ranks is work for each node's own cores, so it is left out.
                for name in command.workers:
                    self.workers[name].obey(command.command)
            case am.OpenCopyPort():
                self.relay.report(am.CopyPortOpened(1))
            case am.FetchCopies(wanted, source):
                self.copies += 1
                self.relay.report(
                    am.CopiesFetched(wanted.version, source, wanted.parts, seconds=0.005)
                )

    def beat(self, step):
        for worker in self.workers.values():
            worker.beat(step)

    def trains(self, generation):
        workers = self.workers.values()
        return bool(workers) and all(
            w.training and w.group.generation == generation for w in workers
        )
