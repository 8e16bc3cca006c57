"""Outlast keeps distributed training alive through crashes, hangs and preemptions.

The names in ``__all__``, ``outlast.train`` and ``outlast.integrations`` are the public API; every
other submodule is internal. They load on first use, so importing this package imports no torch.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outlast.checkpoints.verdict import Problem, Verification
    from outlast.checkpoints.verification import verify
    from outlast.errors import (
        CheckpointError,
        Interruption,
        JoinTimeout,
        OutlastError,
        Regroup,
        StateError,
        Stop,
        UsageError,
    )
    from outlast.stopping.api import stop
    from outlast.stopping.order import StopResult
    from outlast.worker.data import Data, Step, shard
    from outlast.worker.elastic import elastic
    from outlast.worker.loading import load
    from outlast.worker.parallel import ddp
    from outlast.worker.probe import heartbeat
    from outlast.worker.state import PerRank, State

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Data",
    "Interruption",
    "JoinTimeout",
    "OutlastError",
    "PerRank",
    "Problem",
    "Regroup",
    "State",
    "StateError",
    "Step",
    "Stop",
    "StopResult",
    "UsageError",
    "Verification",
    "ddp",
    "elastic",
    "heartbeat",
    "load",
    "shard",
    "stop",
    "verify",
]

_HOMES = {
    "Data": "worker.data",
    "PerRank": "worker.state",
    "Problem": "checkpoints.verdict",
    "State": "worker.state",
    "Step": "worker.data",
    "StopResult": "stopping.order",
    "Verification": "checkpoints.verdict",
    "ddp": "worker.parallel",
    "elastic": "worker.elastic",
    "heartbeat": "worker.probe",
    "load": "worker.loading",
    "shard": "worker.data",
    "stop": "stopping.api",
    "verify": "checkpoints.verification",
}


def __getattr__(name: str) -> object:
    if name in ("train", "integrations"):
        return _import_module(f"outlast.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'outlast' has no attribute {name!r}")
    home = _HOMES.get(name, "errors")
    if home.startswith("worker.") and name != "heartbeat":
        from outlast.requirements import TORCH_EXTRA, require_supported

        require_supported(f"outlast.{name}", *TORCH_EXTRA)
    value = globals()[name] = getattr(_import_module(f"outlast.{home}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
