"""What a worker says to the coordinator, and what it is told.

A worker talks only to its agent, which relays in the envelopes of ``agent_messages``. The same
messages serve one machine and many. They are never stored, and all nodes of a job run the same
release.
"""

from typing import Literal

from outlast.protocol import audits
from outlast.protocol import report_messages as train
from outlast.protocol.decisions import Decision
from outlast.protocol.hangs import Whereabouts
from outlast.protocol.values import (
    Cadence,
    ExceptionInfo,
    ExitCode,
    GuardFields,
    Message,
    Metrics,
    StateVersion,
    Value,
)

# Checksums of what all ranks should have alike. A key is a field's name, perhaps followed by a
# slash and a part of that field.
Digests = dict[str, int]


# From a worker to the coordinator.


class ElasticDeclared(Message):
    """The script has decorated a function with ``@elastic``, and is likely to call it."""


class Replica(Value):
    """A rank that holds one of ``shards`` shards of a state, and nothing of its own."""

    rank: int
    shard: int
    shards: int


class Quiesced(Message):
    """The worker has left its group, and waits for the coordinator's next command.

    ``version`` names the whole state that it holds, if any.
    """

    cause: Literal["start", "planned", "interrupted", "raised", "returned"]
    version: StateVersion | None = None
    pristine: bool = False  # Its state is still as the script built it.
    ranks: int = 0  # The size of its last group.
    divided: bool = False  # It takes several of those ranks to make the state whole.
    own_group: bool = False  # The script made the process group, so it cannot be formed anew.
    no_rollback: bool = False  # It raised under rollback=False, so all take its state.
    error: ExceptionInfo | None = None
    per_rank: bool = False  # The state has PerRank fields.
    revised: bool = False  # The state has changed since any save of this version.
    weights_revised: bool = False  # So have its weights, and perhaps on this rank alone.
    replica: Replica | None = None  # If not, a divided state takes all the ranks.
    multiple: int = 1  # The script's mesh needs a multiple of this many workers.
    unfit_size: int = 0  # The script cannot run on this many workers, as ``error`` says.
    # A side thread says this. The worker can stage its state, but it can join no other group.
    stuck: bool = False
    proposal: Decision | None = None  # It has found a step bad, and would have this done about it.


class StateOffered(Message):
    """Answers ``QueryState``. A framework's worker also sends it unasked, when it has raised."""

    holds: Quiesced


class UpdatePending(Message):
    """The group broke in the barrier before the update that follows ``version``."""

    version: StateVersion


class AbortPending(Message):
    """The worker knows that its group is broken, and waits for ``Abort``.

    All its collectives up to the step of ``settled`` have finished.
    """

    settled: StateVersion


class DigestsReported(Message):
    """Digests that cannot wait for a heartbeat. A dead worker's come from its agent."""

    digests: list[tuple[StateVersion, Digests]]


class StateRevised(Message):
    """The code after a commit has changed a state that was saved at that commit."""

    version: StateVersion
    waits: bool  # For it to be saved again. Otherwise the next step is saved.


class StateRefused(Message):
    """The state has turned out to be one that cannot be restored."""

    reason: str


class WorkerRaised(Message):
    """An exception has carried the worker out of its ``@elastic`` function, or its script."""

    error: ExceptionInfo


class Warn(Message):
    """For the console and the event log. However many ranks send one text, it is said once."""

    text: str


class Decided(Message):
    """Any number of ranks may tell of one decision, and again whenever they replay it."""

    decision: Decision
    leaves: bool = False  # A framework's worker exits for it, which is no failure.


class Stepped(Message):
    """The worker made its first commit of a generation."""

    generation: int
    step: int


class ShardHeld(Message):
    """Ranks with the same ``shard`` can restore each other. It comes with a group's first step."""

    shard: int


class Heartbeat(Message):
    """A few times a second, from a thread that needs the GIL: its absence is evidence too."""

    step: int = 0
    beats: int = 0  # Calls of outlast.heartbeat().
    collectives: dict[str, int] = {}  # How many it has entered, by process group.
    waiting: bool = False  # For a peer, or for the coordinator.
    gpu_stalled: bool = False  # It stands still, and so does the work that its GPU was given.
    training: bool = False  # A framework is at work on a step, so a long standstill is a hang.
    saving_s: float = 0  # How long it has waited for checkpoints, in all.
    generation: int = -1
    rate: float | None = None
    recorded: list[tuple[int, dict[str, float], Metrics]] = []
    summed: dict[int, int] = {}  # By step: of how many ranks an agent has summed ``recorded``.
    digests: list[tuple[StateVersion, Digests]] = []
    timed: list[tuple[int, float]] = []  # From rank 0: steps, with the seconds that each took.
    whereabouts: Whereabouts | None = None  # Only while its position stays the same.

    @property
    def position(self) -> object:
        """Any change of it is progress."""
        return self.step, self.beats, self.collectives, self.training


class StepHeld(Message):
    """Answers ``ProposeStep``: the worker will not commit ``step + 1`` before ``DecideStep``."""

    proposal: int
    step: int


class SnapshotStaged(Message):
    """The worker's part of a state is in its agent's memory, or ``problem`` says why not."""

    version: StateVersion
    part: int
    durable: bool
    problem: str | None = None
    finite: bool = True
    schema: int = 0  # A hash of the names and sizes of the tensors that the parts share out.
    cost_s: float = 0
    metrics: Metrics = {}
    recorded: dict[str, float] = {}
    digests: Digests = {}  # These cover every byte. A heartbeat's cover samples.
    differing: list[str] = []  # The fields that it saved for itself, after a ``FieldsDiffer``.
    awaited: bool = False  # The worker stays at this step until ``SaveFinished``.
    stage: int = 0  # Only the parts of one stage have fields in common.
    state_bytes: int = 0  # About what all the parts take. The agent fills this in.


class FoundDamage(Message):
    checkpoint: str
    problem: str


class RequestRestore(Message):
    """A worker outside any ``@elastic`` function takes snapshots, and asks where to start."""


class StoreCall(Message):
    """One operation on a generation's rendezvous store."""

    generation: int
    call: int
    operation: Literal["set", "get", "add", "check", "compare_set", "delete", "count"]
    keys: list[str]
    values: list[bytes] = []


WorkerMessage = (
    ElasticDeclared
    | Quiesced
    | WorkerRaised
    | Stepped
    | ShardHeld
    | Heartbeat
    | StepHeld
    | SnapshotStaged
    | FoundDamage
    | StoreCall
    | RequestRestore
    | StateOffered
    | UpdatePending
    | AbortPending
    | DigestsReported
    | StateRevised
    | StateRefused
    | Warn
    | Decided
    | audits.Vouched
    | audits.FaultyWorker
    | train.Registered
    | train.BarrierReached
    | train.MetricsLogged
    | train.UploadFinished
    | train.QueryCatalog
    | train.SnapshotFound
)


# From the coordinator to a worker.


class FromPeers(Message):
    """The first holder's state goes to all; the other holders help to send it."""

    holders: list[int]
    initial: bool = False


class FromMemory(Message):
    version: StateVersion
    servers: list[int]  # For each part, a rank on the node that holds it.


class FromStorage(Message):
    checkpoint: str
    folder: str


RestoreSource = FromPeers | FromMemory | FromStorage


class InitGroup(Message):
    """Make a generation's process group, take the state from ``source``, and train."""

    term: int
    generation: int
    rank: int
    world_size: int
    source: RestoreSource
    step: int
    run_id: str = ""
    checkpoint_steps: int | None = None
    snapshot_steps: int | None = None
    snapshot_first: bool = False  # Take a snapshot before the first step.
    resizable: bool = False  # The job may go on with another number of workers.
    node_rank: int = 0  # Nodes are in the order of their lowest ranks.
    nodes: int = 1
    local_size: int = 1
    decisions: tuple[Decision, ...] = ()
    guard: GuardFields = ()
    # The agent fills these in.
    interface: str | None = None
    buffers: dict[int, str] = {}


class Restore(Message):
    """Answers ``RequestRestore``. All ranks of one launch get the same ``source``.

    With no ``source``, no snapshot is newer than the checkpoint that the script resumes from.
    From now on the worker may stage part ``rank`` of ``world_size`` of any step, under the version
    ``StateVersion(term, generation, step)``, and sends ``SnapshotStaged`` for it.
    """

    term: int
    generation: int
    rank: int
    world_size: int
    source: FromMemory | None
    snapshot_every: Cadence | None = None
    decisions: tuple[Decision, ...] = ()
    guard: GuardFields = ()
    buffers: dict[int, str] = {}  # The agent fills this in, as for ``InitGroup``.


class Interrupt(Message):
    """Leave the group: at the next boundary, and by breaking it once ``grace_s`` has passed.

    A worker that has not reached ``after_step`` goes on until it has.
    """

    grace_s: float = 0
    after_step: int = 0


class Abort(Message):
    """Every rank knows that the group is over, so its NCCL communicators may be aborted."""


class HandOver(Message):
    """Quiesce now, from a side thread and as ``stuck``."""


class ProposeStep(Message):
    generation: int
    proposal: int
    to_quiesce: bool = False


Purpose = Literal["snapshot", "checkpoint", "quiesce"]


class StepCadence(Value):
    """Every ``steps`` steps, counted from step ``after``."""

    steps: int
    after: int = 0


class DecideStep(Message):
    """Ends a hold. ``step`` is None when the proposal expired."""

    generation: int
    step: int | None
    purposes: list[Purpose]
    snapshots: StepCadence | None = None  # From that step on, they are staged unasked.


class DecideUpdate(Message):
    """Answers ``UpdatePending``."""

    apply: bool


class StageSnapshot(Message):
    """Put part ``part`` of ``parts`` of the state named ``version`` into the agent's memory.

    Workers that train stage copy 0 of a version unasked, so for that copy this is only a reminder.
    """

    version: StateVersion
    part: int
    parts: int
    durable: bool
    undivided: bool = False  # Part 0 takes all the replicated tensors: the ranks' may differ.
    revision: bool = False  # After ``StateRevised``: first let the code after the commit run.
    absent: list[int] = []  # Ranks of a divided state whose shards their replicas must save.


class FieldsDiffer(Message):
    """In the generation of ``version``, these fields are not the same on all ranks."""

    version: StateVersion
    fields: list[str]


class QueryState(Message):
    """Say which state could be saved now, without leaving the group."""


class SaveFinished(Message):
    version: StateVersion
    problem: str | None = None


class Release(Message):
    """Leave the ``@elastic`` function for good. After ``QueryState`` elsewhere: go on."""

    code: ExitCode
    join_timeout: str | None = None


class FastestRate(Message):
    rate: float


class SaveEvery(Message):
    """For a framework's callback: the job was given ``--checkpoint-every``."""

    cadence: Cadence


class SnapshotInterval(Message):
    """For a framework's rank 0, which decides for all: the least time between two snapshots."""

    seconds: float


class StoreReply(Message):
    call: int
    values: list[bytes]


WorkerCommand = (
    InitGroup
    | Interrupt
    | Abort
    | HandOver
    | ProposeStep
    | DecideStep
    | DecideUpdate
    | StageSnapshot
    | SaveFinished
    | Release
    | FastestRate
    | StoreReply
    | Restore
    | FieldsDiffer
    | QueryState
    | SaveEvery
    | SnapshotInterval
    | train.BarrierPassed
    | train.CatalogReply
    | train.Stopping
)
