"""Where each worker of an elastic job stands, and the time limits on getting further."""

from collections import OrderedDict

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.protocol.agent_messages import DumpStack
from outlast.protocol.messages import Quiesced


class WorkerGroup:
    """A worker is starting, training in the current generation, or quiesced."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # Oldest first. A plain dict finds its first key ever more slowly as keys are removed.
        self.starting: OrderedDict[Worker, None] = OrderedDict()
        # Those of ``starting`` that were adopted from an older generation, and must quiesce.
        self.returning: OrderedDict[Worker, None] = OrderedDict()
        self.training: dict[Worker, None] = {}
        self.quiesced: dict[Worker, Quiesced] = {}
        self.stuck: dict[Worker, None] = {}  # Those of ``quiesced`` that can join no group.
        self._start = context.deadline()
        self._return = context.deadline()

    def remove(self, worker: Worker) -> bool:
        """Returns whether the current generation still counted on the worker."""
        self.starting.pop(worker, None)
        self.returning.pop(worker, None)
        quiesced = self.quiesced.pop(worker, None)
        member = worker in self.training or (quiesced is not None and quiesced.cause == "returned")
        self.training.pop(worker, None)
        self.stuck.pop(worker, None)
        return member

    def quiesce(self, worker: Worker, quiesced: Quiesced) -> None:
        self.remove(worker)
        self.quiesced[worker] = quiesced
        if quiesced.stuck:
            self.stuck[worker] = None

    def raising(self) -> list[Worker]:
        """Workers that have raised and not yet exited. Each is judged once it has exited."""
        return [w for w in self._context.membership.workers.values() if w.error and not w.dismissed]

    def draining(self) -> list[Worker]:
        nodes = self._context.membership.draining.values()
        return [w for node in nodes for w in node.workers.values() if not w.dismissed]

    def kill_slow_starters(self) -> None:
        settings = self._context.settings
        limit_s = max(settings.join_timeout_s, settings.elastic_hang_timeout_s)
        for worker in self.starting:
            if not self._start.reached(worker.spawned_at + limit_s):
                break
            self.kill(worker, f"it did not reach its @elastic function within {limit_s:g} s")
        limit_s = settings.regroup_timeout_s
        for worker in self.returning:
            if not self._return.reached(worker.spawned_at + limit_s):
                break
            self.kill(worker, f"it did not come back to regroup within {limit_s:g} s")

    def kill(self, worker: Worker, reason: str) -> None:
        """Has a hung worker's stack read, and the worker killed. Its exit counts as a failure."""
        if worker.hang is None and not worker.dismissed:
            worker.hang = reason
            self._context.send(worker.node, DumpStack(worker.id, kill=True))
