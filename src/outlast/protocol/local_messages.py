"""What a worker and its own agent say to each other. The coordinator sees none of it."""

from typing import Literal

from outlast.protocol import report_messages as train
from outlast.protocol.messages import WorkerCommand, WorkerMessage
from outlast.protocol.values import Message, StateVersion


class Attach(Message):
    secret: str


class Attached(Message):
    run_dir: str
    page: str  # A file: the worker keeps its step at the start, and appends stack dumps.
    validates: bool = False


class Signalled(Message):
    """The worker got a stop signal that was perhaps meant for the whole node."""

    signal: str


class AcquireBuffer(Message):
    """Asks for a buffer for one part. ``need`` says how long it is worth waiting for."""

    version: StateVersion
    part: int
    parts: int
    size_bytes: int
    need: Literal["snapshot", "periodic", "must"]


class BufferGranted(Message):
    path: str = ""
    on_disk: bool = False
    problem: str | None = None


class PrepareBuffers(Message):
    """Asks for this worker's buffers ahead of time, to fault their pages in."""

    size_bytes: int


class BuffersPrepared(Message):
    paths: list[str]


ALONE = 1  # The ``copy`` of the version that answers ``StageAlone``.


class StageAlone(Message):
    """The coordinator is lost. Stage the last commit as one part, and send ``SnapshotStaged``."""


class Imported(Message):
    """The script has imported a library, which a fork server might import for later workers."""

    name: str
    modules: list[str]  # All that this import has loaded.
    digest: int | None  # Of those modules. None if it is unsafe to preload them.
    variables: list[str]  # Those that the script had set by then.


FromOwnWorker = WorkerMessage | Attach | Signalled | Imported | AcquireBuffer | PrepareBuffers
ToOwnWorker = WorkerCommand | Attached | BufferGranted | BuffersPrepared | StageAlone | train.Halt
