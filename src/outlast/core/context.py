"""What the parts of a job's state machine share: the facts, the time, and the way out."""

from dataclasses import dataclass

from outlast.core.actions import Action, Log, Send
from outlast.core.membership.nodes import Membership, Node, Worker
from outlast.protocol.messages import (
    AgentCommand,
    FailoverState,
    StopWorker,
    ToWorker,
    WorkerCommand,
)
from outlast.protocol.records import Record, Warned
from outlast.protocol.values import ExitCode, ExitStatus, Settings

_BAD = (ExitCode.FAILED, ExitCode.USAGE)


@dataclass(frozen=True, slots=True)
class JobResult:
    code: ExitCode
    reason: str
    death: ExitStatus | None = None
    join_timeout: bool = False
    rank: int | None = None  # Whose death that was.


class Context:
    def __init__(
        self, settings: Settings, run_id: str, term: int, own_node: str, now: float
    ) -> None:
        self.settings = settings
        self.run_id = run_id
        self.term = term
        self.own_node = own_node
        self.now = now
        self.membership = Membership()
        self.generation = -1
        self.announced = False  # This coordinator has begun a generation.
        self._heirs: set[str] = set()
        self.restarts = 0
        self.checkpoint: str | None = None  # What ${checkpoint} stands for in this launch.
        self.ending: JobResult | None = None
        self.actions: list[Action] = []
        self._warnings: set[str] = set()
        self._timers: dict[str, float] = {}

    @property
    def min_workers(self) -> int:
        return (
            self.settings.min_workers or self.settings.min_nodes * self.membership.workers_per_node
        )

    def send(self, node: Node, command: AgentCommand) -> None:
        self.send_to(node.id, command)

    def send_to(self, name: str, command: AgentCommand) -> None:
        self.actions.append(Send(name, command))

    def tell(self, worker: Worker, order: WorkerCommand) -> None:
        self.send(worker.node, ToWorker(worker.id, order))

    def announce_generation(self, working: list[Node]) -> None:
        self._heirs, self.announced = {node.id for node in working} - {self.own_node}, True
        for node in self.membership.nodes.values():
            self.announce_to(node)

    def announce_to(self, node: Node) -> None:
        if self.announced:
            heirs = len(self._heirs), node.id in self._heirs
            self.send(node, FailoverState(self.generation, self.restarts, *heirs, node.address))

    def log(self, record: Record) -> None:
        self.actions.append(Log(record))

    def warn(self, text: str) -> None:
        """Says each text once in a term."""
        if text not in self._warnings:
            self._warnings.add(text)
            self.log(Warned(text))

    def dismiss(self, worker: Worker, signal: str | None, grace_s: float) -> None:
        worker.dismissed = True
        self.send(worker.node, StopWorker(worker.id, signal, grace_s))

    def end(self, ending: JobResult) -> None:
        """Decides the job's outcome. The first failure stands, and overrides a good outcome."""
        if self.ending is None or (not self.ending_is_bad and ending.code in _BAD):
            self.ending = ending

    @property
    def ending_is_bad(self) -> bool:
        return self.ending is not None and self.ending.code in _BAD

    @property
    def refused(self) -> bool:
        """Whether the job ends with a refusal, beside which its workers' exits are no news."""
        death = self.ending.death if self.ending else None
        return self.ending_is(ExitCode.USAGE) or bool(death and death.error and death.error.refusal)

    def ending_is(self, code: ExitCode) -> bool:
        return self.ending is not None and self.ending.code == code

    # Timers have names. A timer that has run out stays due until it is cancelled.

    def due(self, timer: str, after_s: float) -> bool:
        """Starts the timer unless it is running, and says whether it has run out."""
        return self._timers.setdefault(timer, self.now + after_s) <= self.now

    def reached(self, timer: str, time: float) -> bool:
        """Moves the timer to ``time``, and says whether that has come."""
        self._timers[timer] = time
        return time <= self.now

    def postpone(self, seconds: float) -> None:
        self._timers = {timer: time + seconds for timer, time in self._timers.items()}

    def cancel(self, *timers: str) -> None:
        for timer in timers:
            self._timers.pop(timer, None)

    @property
    def deadline(self) -> float | None:
        return min((time for time in self._timers.values() if time > self.now), default=None)
