"""What differs between the kinds of job: how their workers are kept running."""

from abc import abstractmethod
from enum import Enum, auto

from outlast.core.nodes import Node, Worker
from outlast.core.telemetry.progress import ProgressSource
from outlast.protocol.agent_messages import Dismiss, Drain
from outlast.protocol.messages import WorkerMessage
from outlast.protocol.values import ExceptionInfo, Failure


class Next(Enum):
    """What a supervisor asks of the job."""

    CONTINUE = auto()
    AWAIT_EXITS = auto()  # All workers have been told to go. Then restart them, or end the job.
    FINISH_SCRIPT = auto()  # The @elastic function has returned, and the script runs on.


class Supervisor(ProgressSource):
    """Most decisions wait for ``advance``, which follows each event while the job runs."""

    @property
    @abstractmethod
    def uses_tcp_store(self) -> bool:
        """Whether its workers meet at rank 0's TCPStore, as under torchrun."""

    @property
    @abstractmethod
    def can_refuse_nodes(self) -> bool:
        """Whether the job goes on undisturbed if a node that has just come is sent away."""

    @abstractmethod
    def adopt(self, node: Node) -> None:
        """A node has joined with workers that were started under an earlier connection."""

    @abstractmethod
    def on_message(self, worker: Worker, message: WorkerMessage) -> None: ...

    @abstractmethod
    def on_raised(self, worker: Worker, error: ExceptionInfo) -> None:
        """An exception is carrying the worker out of its script. It has yet to exit."""

    @abstractmethod
    def on_exit(self, worker: Worker, failure: Failure) -> Dismiss | None:
        """For any exit, a clean one too. Returns a dismissal if the worker's node must leave."""

    @abstractmethod
    def on_node_lost(self, node: Node, reason: str) -> None:
        """A node has vanished while its workers were needed."""

    @abstractmethod
    def on_worker_lost(self, worker: Worker) -> None:
        """The worker's node has left the job, so no exit will be reported."""

    @abstractmethod
    def on_drain(self, node: Node, drain: Drain) -> Next:
        """The node, or the whole job, has been asked to stop."""

    @abstractmethod
    def advance(self) -> Next: ...
