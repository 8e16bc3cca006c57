"""What the head asks of each node, and what they answer. The answers make up ``--json``."""

from typing import Literal

from outlast.protocol.values import Message, Value

# The stages of a trial process, in their order.
Stage = Literal["import", "version", "gloo", "gpu", "nccl", "abort", "reinit", "done"]


class Describe(Message):
    pass


class Machine(Message, kw_only=True):
    host: str
    name: str = ""  # In a quarantine, if that is not ``host``.
    address: str
    via: str = ""  # The address at which it has reached the head.
    node_rank: int | None = None
    workers: int = 1
    python: str = ""
    system: str = ""
    torch: str = ""  # Empty if it is not installed.
    driver: str = ""
    gpus: list[str] = []
    busy_gpus: list[str] = []
    memory_bytes: int = 0  # Available, within the cgroup's limit.
    reserve_bytes: int = 0
    shm_bytes: int = 0
    file_limit_bytes: int | None = None
    variables: dict[str, str] = {}
    port: int = 0  # Where it answers ``TryPeers``.
    store_port: int = 0  # Where its first trial process may serve a store.
    port_problems: list[str] = []
    health_problems: list[str] = []


class TryFolder(Message):
    location: str
    scratch: str
    node: int


class FolderUse(Message, kw_only=True):
    location: str
    seen: bool = False
    problem: str = ""
    won_race: bool = False
    write_bytes_per_s: float = 0
    read_bytes_per_s: float = 0


class AwaitChange(Message):
    pass


class ChangeSeen(Message):
    after_s: float | None  # None if it never showed.


class Peer(Value):
    node: int
    address: str
    port: int


class TryPeers(Message):
    peers: list[Peer]  # The first is also timed.


class Reach(Value):
    peer: Peer
    problem: str = ""
    bytes_per_s: float = 0


class Reaches(Message):
    reaches: list[Reach]


class TryTorch(Message, kw_only=True):
    address: str
    store_address: str
    store_port: int
    first_rank: int
    processes: int
    world_size: int
    on_gpus: bool


class Trial(Value, kw_only=True):
    """How far one process has come."""

    stage: Stage = "import"
    problem: str = ""
    cuda: str = ""
    nccl: str = ""
    gpu: str = ""
    seconds: dict[str, float] = {}  # For each stage that has ended.


class Trials(Message):
    trials: list[Trial]  # By GPU.


class Verdict(Message):
    code: int
    text: str


Request = Describe | TryFolder | AwaitChange | TryPeers | TryTorch
Answer = Machine | FolderUse | ChangeSeen | Reaches | Trials
