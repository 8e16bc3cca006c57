"""How a node finds its job, and where its run folder is by default."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, field

from outlast.checkpoints.journal.records import LaunchCommand
from outlast.coordinator.time_limit import Scheduler
from outlast.net.endpoints import Endpoint
from outlast.storage.drafts import draft_name
from outlast.storage.local import LocalStorage

DEFAULT_ROOT = "outlast-runs"


@dataclass(frozen=True, kw_only=True)
class RendezvousConfig:
    """How this node finds its job. With no endpoint, the job is this node alone."""

    endpoint: Endpoint | None = None
    flag: str = "--rdzv-endpoint"  # The one to name in errors.
    etcd: bool = False
    options: dict[str, str] = field(default_factory=dict)
    node_rank: int | None = None
    is_host: bool | None = None
    local_address: str | None = None
    run_dir: str | None = None
    reopen: bool = False
    recipe: LaunchCommand = field(default_factory=LaunchCommand)
    # What a scheduler implies.
    job: str = ""  # Names the job, where its nodes may spell the endpoint differently.
    default_run_dir: str | None = None  # If this node is the first to lead.
    lends_port: bool = True  # The user named the endpoint's port, so rank 0 gets it.
    replaced: bool = False  # A node that leaves is started again, perhaps before it has gone.
    scheduler: Scheduler | None = None


def may_use_default_root() -> bool:
    return os.access(DEFAULT_ROOT if os.path.isdir(DEFAULT_ROOT) else ".", os.W_OK)


def default_root() -> str:
    """torchrun needs no writable working folder, so neither does a script that comes from it."""
    if may_use_default_root():
        with contextlib.suppress(OSError):
            # Some mounts let us write, and yet cannot hold a journal.
            root, probe = LocalStorage(DEFAULT_ROOT), draft_name()
            root.create(probe, b"")
            root.remove(probe)
            return root.location
    return tempfile.mkdtemp(prefix="outlast-runs-")
