"""Makes up the folder of a week-long run of a million steps: ``week.py FOLDER NODES``.

Its records come as often as a real run's. Each node fails about every three days, a few of them
far more often, and the run is stopped for half a day in the middle.
"""

import math
import random
import sys
from pathlib import Path

import msgspec

from outlast.checkpoints import checksummed
from outlast.checkpoints.journal import records as journal
from outlast.checkpoints.journal.log import JOURNAL
from outlast.core.telemetry.metrics import interval_s
from outlast.protocol import records as r
from outlast.protocol.entries import CatalogEntry, checkpoint_name
from outlast.protocol.values import ExceptionInfo, ExitStatus, Failure, Score

WEEK_S = 7 * 86400
STEP_S = 0.5
SAVE_EVERY_S = 300
NODE_FAILS_EVERY_S = 3 * 86400
WORKERS = 8
ERROR = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
FRAME = '  File "/srv/train/model.py", line {}, in forward\n    x = self.blocks[index](x, mask)\n'


class Week:
    def __init__(self, folder, nodes):
        self.folder, self.random = Path(folder), random.Random(0)
        self.hosts = [f"gpu-{n:04}" for n in range(nodes)]
        self.nodes = {}  # By place.
        self.lines, self.records, self.kept = [], [], []
        self.now, self.step, self.generation = 1_767_268_800.0, 0, 0

    def log(self, *records):
        for record in records:
            fields = {"v": 1, "time": round(self.now, 4), **msgspec.to_builtins(record)}
            self.lines.append(msgspec.json.encode(fields) + b"\n")

    def sample(self, activity, after_s=0.0, saving_s=0.0, waiting_for=""):
        self.now += after_s
        self.log(r.Sampled(activity, self.step, 0.0, saving_s, waiting_for, {}))

    def join(self, *places):
        for place in places:
            self.nodes[place] = self.random.randbytes(6).hex()
            self.log(r.NodeJoined(self.nodes[place], self.hosts[place], WORKERS))
        ranks = {self.nodes[p]: list(range(p * WORKERS, (p + 1) * WORKERS)) for p in places}
        self.log(r.RanksAssigned(self.generation, ranks))

    def launch(self, for_s, exit_code, reason):
        leader = {"node": "0", "host": self.hosts[0], "pid": 1, "machine": "", "job": "job"}
        self.records.append(journal.Leader(run_id="week", lease_s=15, **leader))
        began, score = self.now, Score("loss", "min")
        self.log(r.RunStarted("week", len(self.records), self.hosts[0], "week", False, score))
        self.sample("startup")
        self.join(*range(len(self.hosts)))
        self.sample("training", 240)
        save_at, saving_s = self.now + SAVE_EVERY_S, 0.0
        while self.now < began + for_s:
            steps = max(int(interval_s(self.now - began) / STEP_S), 1)
            slow = 1.4 if 610_000 < self.step < 640_000 else 1
            self.step += steps
            self.sample("training", steps * STEP_S * slow * self.random.gauss(1, 0.01), saving_s)
            metrics, saving_s = self.metrics(), 0.0
            self.log(r.Progressed(self.step, metrics))
            if self.now > save_at:
                save_at, saving_s = self.now + SAVE_EVERY_S, 0.4
                self.save(metrics)
            if self.random.random() < len(self.hosts) * steps * STEP_S / NODE_FAILS_EVERY_S:
                self.fail()
        self.log(r.RunEnded(exit_code, reason))
        self.records.append(journal.Resigned(exit_code, reason, self.step, True))

    def metrics(self):
        noise = self.random.gauss(0, 0.02) + 2 * (self.random.random() < 0.0005)
        return {
            "loss": 1.7 + 9 * (1 + self.step / 2000) ** -0.45 + noise,
            "grad_norm": self.random.lognormvariate(0, 0.2),
            "lr": 3e-4 * (0.55 + 0.45 * math.cos(self.step / 400_000)),
            "tokens": self.step * 2**22,
        }

    def save(self, metrics):
        name = checkpoint_name(self.step)
        self.kept.append(CatalogEntry(name, self.step, "1", f"checkpoints/{name}", metrics))
        self.records.append(journal.Committed(self.kept[-1], f"staging/1-1-{name}"))
        self.log(r.CheckpointCommitted(name, self.step, 2**36, 21.5, True, metrics))
        if len(self.kept) > 3:
            old = self.kept.pop(0)
            self.records.append(journal.Deleted(old.name, old.attempt, old.folder))
            self.log(r.CheckpointDeleted(old.name))

    def fail(self):
        chance, size = self.random.random, len(self.hosts)
        place = self.random.randrange(size) if chance() < 0.9 else size * int(3 + chance() * 3) // 7
        host, failed_at, source = self.hosts[place], self.now, "peers"
        self.generation += 1
        if chance() < 0.15:
            self.log(r.NodeLeft(self.nodes[place], host, "it was silent for 15 s", lost=True))
            self.sample("waiting_for_nodes", waiting_for="1 more node")
            self.sample("recovery", self.random.uniform(20, 120))
            self.join(place)
            self.step, source = max(self.step - 40, 0), "memory"
        else:
            frames = "".join(FRAME.format(self.random.randrange(900)) for _ in range(12))
            error = ExceptionInfo(ERROR, f"Traceback (most recent call last):\n{frames}{ERROR}")
            status = ExitStatus(1, None, error, self.step, f"logs/{place * WORKERS}.log", frames)
            self.log(r.WorkerFailed(Failure(place * WORKERS, host, status), [], "replacing it"))
            self.sample("recovery")
        self.log(r.GroupFormed(self.generation, size * WORKERS, size, self.step, source, False))
        self.now += 0.2 if source == "peers" else 8
        took_s = round(self.now - failed_at, 4)
        self.log(r.Recovered(self.generation, size * WORKERS, self.step + 1, source, took_s))
        self.sample("training")

    def write(self):
        (self.folder / JOURNAL).mkdir(parents=True)
        (self.folder / "events.jsonl").write_bytes(b"".join(self.lines))
        for slot, record in enumerate(self.records, 1):
            (self.folder / JOURNAL / f"{slot:010}.json").write_bytes(checksummed.encode(record))


if __name__ == "__main__":
    week = Week(sys.argv[1], int(sys.argv[2]))
    week.launch(WEEK_S * 0.4, 75, "stopped on request (SIGTERM)")
    week.now += 43200
    week.launch(WEEK_S * 0.6, 0, "finished")
    week.write()
    print(week.step)
