"""Writes event logs without running a job."""

import msgspec

from outlast.history.run_history import RunHistory
from outlast.protocol import records as r
from outlast.protocol.values import ExceptionInfo, ExitStatus, Failure
from outlast.storage.local import LocalStorage

EPOCH = 1_767_268_800.0  # Noon on 1 January 2026, in UTC.


class Log:
    """Each method writes at ``now``, which is in seconds from ``EPOCH``."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder, self.now, self.step = folder, 0.0, 0
        (folder / "events.jsonl").touch()

    def add(self, *records, after=0.0):
        self.now += after
        with (self.folder / "events.jsonl").open("ab") as file:
            for record in records:
                fields = {"v": 1, "time": EPOCH + self.now, **msgspec.to_builtins(record)}
                file.write(msgspec.json.encode(fields) + b"\n")
        return self

    def launch(self, *hosts, takeover=False, after=0.0):
        """A node's id is its place in ``hosts``, as is its one rank."""
        self.add(r.RunStarted("id", 1, hosts[0], "run", takeover), after=after)
        self.add(*(r.NodeJoined(str(n), host, 1) for n, host in enumerate(hosts)))
        self.add(r.RanksAssigned(0, {str(n): [n] for n in range(len(hosts))}))
        return self.sample("startup").sample("training", after=2)

    def sample(self, activity, after=0.0):
        return self.add(r.Sampled(activity, self.step, 0, 0, "", {}), after=after)

    def train(self, steps, metrics=lambda step: {"loss": 1 / step}, step_s=1.0):
        for _ in range(steps):
            self.step += 1
            self.add(r.Progressed(self.step, metrics(self.step)), after=step_s).sample("training")
        return self

    def fail(self, rank, host, error="ValueError: no", recovery_s=0.2, back_to=None):
        status = ExitStatus(1, error=ExceptionInfo(error, f"Traceback:\n{error}"), step=self.step)
        self.add(r.WorkerFailed(Failure(rank, host, status), [], "replacing it"))
        self.sample("recovery")
        self.step = self.step if back_to is None else back_to
        self.add(r.Recovered(1, 2, self.step, "peers", recovery_s), after=recovery_s)
        return self.sample("training")

    def save(self, **metrics):
        name = f"step-{self.step:08}"
        (self.folder / "checkpoints" / name).mkdir(parents=True, exist_ok=True)
        (self.folder / "checkpoints" / name / "outlast.json").touch()
        return self.add(r.CheckpointCommitted(name, self.step, 2**20, 0.5, True, metrics))

    def end(self, code=0, reason="finished"):
        return self.add(r.RunEnded(code, reason))

    def history(self):
        return RunHistory(LocalStorage(str(self.folder))).refresh()
