"""What every part of the core needs: the settings, the members, the time, and the outbox."""

from dataclasses import dataclass

from outlast.core.actions import Action, Log, Send
from outlast.core.clock import Clock, Deadline
from outlast.core.nodes import Membership, Node, Worker
from outlast.core.outcome import Outcome
from outlast.protocol.agent_messages import AgentCommand, StopWorker, ToWorker
from outlast.protocol.messages import WorkerCommand
from outlast.protocol.records import Record, Warned
from outlast.protocol.values import Settings


@dataclass(slots=True)
class ScriptTraits:
    """What the workers have shown of the user's script so far, in any launch."""

    declares_elastic: bool = False  # It has an @elastic function, and will probably call it.
    is_elastic: bool = False  # It has called that function.
    attached: bool = False  # With --attach, it will probably report.
    reports: bool = False  # It uses outlast.train.
    has_callback: bool = False  # A framework's, which saves when it is asked to.
    own_group: bool = False  # It makes the process group, so Outlast cannot rebuild that.


class Context:
    def __init__(
        self, settings: Settings, run_id: str, term: int, own_node: str, now: float
    ) -> None:
        self.settings = settings
        self.run_id = run_id
        self.term = term
        self.own_node = own_node  # The node whose agent runs this coordinator.
        self.clock = Clock(now)
        self.membership = Membership()
        self.outcome = Outcome()
        self.script = ScriptTraits()
        self.generation = -1  # Each launch, and each new process group, gets the next number.
        self.restarts = 0
        self.actions: list[Action] = []
        self._warnings: set[str] = set()

    @property
    def now(self) -> float:
        return self.clock.now

    @property
    def min_workers(self) -> int:
        settings = self.settings
        return settings.min_workers or settings.min_nodes * self.membership.workers_per_node

    def deadline(self) -> Deadline:
        return Deadline(self.clock)

    def send(self, node: Node, command: AgentCommand) -> None:
        self.actions.append(Send(node.id, command))

    def tell(self, worker: Worker, command: WorkerCommand) -> None:
        self.send(worker.node, ToWorker(worker.id, command))

    def dismiss(self, worker: Worker, signal: str | None, grace_s: float) -> None:
        """Stops a worker on purpose, so that its exit is not taken for a failure."""
        worker.dismissed = True
        self.send(worker.node, StopWorker(worker.id, signal, grace_s))

    def log(self, record: Record) -> None:
        self.actions.append(Log(record))

    def warn(self, text: str) -> None:
        """Says each text once in a term."""
        if text not in self._warnings:
            self._warnings.add(text)
            self.log(Warned(text))
