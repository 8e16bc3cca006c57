"""What agents and the coordinator say to each other. Like a worker's messages, none is stored."""

from outlast.protocol import report_messages as train
from outlast.protocol.hangs import Finding, Place
from outlast.protocol.health import Check, CheckResult
from outlast.protocol.messages import Quiesced, WorkerCommand, WorkerMessage
from outlast.protocol.values import ExitCode, ExitStatus, FileSum, Message, StateVersion, Value

# From an agent to the coordinator.


class Survivor(Value):
    """A worker that has outlived its coordinator, or its agent's connection."""

    worker: str
    local_rank: int
    rank: int
    member: bool  # It is in a process group.
    quiesced: Quiesced | None


class HeldSnapshot(Value):
    """The parts of a snapshot that one agent holds, whether its own workers' or copies."""

    version: StateVersion
    parts: list[int]
    total: int
    finite: bool = True


class FailoverState(Message):
    """What an agent must remember for the next coordinator, and where peers can reach it.

    ``members`` counts the active nodes, excluding the coordinator's. A successor waits for them.
    """

    generation: int = -1
    restarts: int = 0
    members: int = 0
    is_member: bool = False
    address: str = ""
    own_group: bool = False  # A worker that is stuck in such a group cannot say so itself.


class Join(Message):
    host: str
    address: str
    workers: int
    store_port: int
    node_rank: int | None = None
    worker_ports: list[int] = []  # For launchers that give every rank an endpoint.
    via: str = ""  # The address at which it reached the coordinator.
    machine: str = ""  # The same for all agents that one kernel runs.
    name: str = ""  # The machine's name in a quarantine, if that is not ``host``.
    devices: str = ""  # The GPUs that it was told to use, if it was.
    check_limit_s: float = 0  # The longest that its health checks can take; 0 if it has none.
    can_move: bool = False  # A scheduler could start the job again on other machines.
    awaits_command: bool = False  # Its first --health-check has yet to be reported.
    sees_folder: bool = True
    cannot_save: str = ""  # Why the job must be refused if it turns out to save checkpoints.
    stands_by: bool = False  # If its node rank is taken, it may be the holder's replacement.
    declared: bool = False  # Its workers have shown an @elastic function.
    attach: bool = False  # It was given --attach.
    reporting: bool = False  # They use outlast.train.
    sends_heartbeats: bool = True  # Its workers send heartbeats from their start.
    # What a node that joins again remembers, so that a new coordinator can carry on.
    survivors: list[Survivor] = []
    held: list[HeldSnapshot] = []
    failover: FailoverState = FailoverState()


class FromWorker(Message):
    worker: str
    message: WorkerMessage


class FromWorkers(Message):
    """Routine messages of a large job's workers: see ``agent/relay.py``."""

    items: list[FromWorker]


class Exited(Message):
    worker: str
    exit_status: ExitStatus


class StackDumped(Message):
    worker: str
    stack: str
    killed: bool


class Examined(Message):
    worker: str
    finding: Finding


class SnapshotWritten(Message):
    """This node's parts of a checkpoint are durable in its staging folder."""

    version: StateVersion
    folder: str
    files: dict[str, FileSum]
    problem: str | None = None


class RoomNeeded(Message):
    """A save of ``version`` waits for a buffer, because both hold a ``kept`` snapshot."""

    version: StateVersion
    kept: list[StateVersion]


class CopyPortOpened(Message):
    port: int = 0
    problem: str | None = None


class CopiesFetched(Message):
    """Answers ``FetchCopies``. Without a ``problem``, this node now holds all those parts."""

    version: StateVersion
    source: str
    parts: list[int]
    problem: str | None = None
    short_of_memory: bool = False
    seconds: float = 0


class MemoryShort(Message):
    """This node needs the memory that its ``copies`` take."""

    problem: str
    copies: list[HeldSnapshot]


SnapshotMessage = SnapshotWritten | RoomNeeded | CopyPortOpened | CopiesFetched | MemoryShort


class MemoryLow(Message):
    """The machine's memory, or its cgroup's, is about to run out."""

    left_bytes: int
    total_bytes: int
    save_fits: bool


class MemoryRecovered(Message):
    pass


class Drain(Message):
    """This node must leave, or with ``whole_job`` all must."""

    signal: str
    whole_job: bool = False
    asked_on: str = ""  # The host of an `outlast stop`; empty for a signal.
    reason: str = ""  # If it was neither.


class Checked(Message):
    """One health check has ended. It began after that ``call``, or with 0, by itself."""

    result: CheckResult
    call: int = 0


NodeMessage = (
    Join
    | Checked
    | FromWorker
    | FromWorkers
    | Exited
    | StackDumped
    | Examined
    | SnapshotMessage
    | MemoryLow
    | MemoryRecovered
    | Drain
    | train.Scanned
    | train.Validated
)


# From the coordinator to an agent.


class Spawn(Message):
    worker: str
    local_rank: int
    rank: int
    world_size: int
    node_rank: int
    nodes: int
    address: str
    master_address: str
    master_port: int
    restarts: int
    elastic: bool
    endpoints: list[str] = []
    checkpoint: str | None = None  # For ${checkpoint}.
    local_size: int = 1


class StopWorker(Message):
    """Send the worker ``signal``, if any, and kill its tree once ``grace_s`` has passed."""

    worker: str
    signal: str | None
    grace_s: float


class DumpStack(Message):
    """Read the worker's Python stack; with ``kill``, then end it."""

    worker: str
    kill: bool


class Examine(Message):
    """Watch the worker for this long, and say whether it was at work."""

    worker: str
    seconds: float
    place: Place | None = None  # Where its stack was last seen.


class ToWorker(Message):
    worker: str
    command: WorkerCommand


class ToWorkers(Message):
    """What ``ToWorker`` becomes on the wire: see ``batches``."""

    workers: list[str]
    command: WorkerCommand
    source_ranks: list[tuple[int, int]] = []  # The ranks in the command's source, as ranges.


class KeepSnapshot(Message):
    """This snapshot is whole. Older ones may go, except the ``fallback``.

    That one stays until ``ReleaseSnapshot``, which comes once the new one has its copies.
    """

    version: StateVersion
    fallback: StateVersion | None = None


class ReleaseSnapshot(Message):
    """A snapshot that was kept may go."""

    version: StateVersion


class DropSnapshot(Message):
    """A snapshot that was being staged will not be kept."""

    version: StateVersion


class PinSnapshot(Message):
    """This snapshot is on its way to storage, and must stay until ``UnpinSnapshot``."""

    version: StateVersion


class UnpinSnapshot(Message):
    version: StateVersion


class WriteSnapshot(Message):
    version: StateVersion
    folder: str
    parts: list[int]


class OpenCopyPort(Message):
    """From now on, let other agents fetch this node's parts. They know it by ``address``."""

    address: str


class FetchCopies(Message):
    """Get the ``wanted`` parts of a kept snapshot from the agent of node ``source``."""

    wanted: HeldSnapshot
    source: str
    address: str
    port: int


class DropCopies(Message):
    """Answers ``MemoryShort``: other nodes hold these parts too."""

    version: StateVersion
    parts: list[int]


SnapshotCommand = (
    KeepSnapshot
    | ReleaseSnapshot
    | DropSnapshot
    | PinSnapshot
    | UnpinSnapshot
    | WriteSnapshot
    | OpenCopyPort
    | FetchCopies
    | DropCopies
)


class CheckHealth(Message):
    checks: tuple[Check, ...]
    call: int


class Say(Message):
    text: str


class Dismiss(Message):
    """The node's part in the job is over."""

    code: ExitCode
    text: str = ""
    exit_status: ExitStatus | None = None  # Of the worker that is to blame.
    rank: int | None = None  # That worker's.
    damaged: list[str] = []  # Checkpoints that the journal still lists.
    whole_job: bool = False  # Every node is told the same.


AgentCommand = (
    Spawn
    | StopWorker
    | DumpStack
    | Examine
    | ToWorker
    | ToWorkers
    | FailoverState
    | SnapshotCommand
    | CheckHealth
    | Say
    | Dismiss
    | train.Scan
    | train.Validate
)
