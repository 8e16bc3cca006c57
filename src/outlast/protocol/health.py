"""What is known against a node: the results of its checks, its strikes, and its quarantine.

Strikes and entries are stored: a field may be added with a default, but never renamed.
"""

from typing import Literal

from outlast.protocol.values import Value

Check = Literal["product", "nvml", "disk", "memory", "command"]
CHECKS: tuple[Check, ...] = ("product", "nvml", "disk", "memory", "command")
QuarantineCause = Literal[Check, "failures", "audit", "wrong_results"]
# Whose fault a failure looks like.
Suspicion = Literal["machine", "script", "unclear"]


class CheckResult(Value):
    """With no ``problem`` the node has passed. A check that cannot tell counts as passed."""

    check: Check
    problem: str = ""
    hardware: bool = False  # The driver itself says that a device is broken.
    wrong_results: bool = False


class Strike(Value):
    """One failure that may be its node's fault. Like failures have the same ``symptom``."""

    name: str
    symptom: str
    suspicion: Suspicion
    rank: int | None = None
    step: int | None = None


class QuarantineEntry(Value):
    """``name`` is the machine's. If agents share that, a ``/`` and what tells them apart follow."""

    id: str  # A later quarantine of the same node has another.
    name: str
    cause: QuarantineCause
    reason: str

    @property
    def machine(self) -> str:
        return self.name.partition("/")[0]

    @property
    def unfit(self) -> bool:
        """Whether the node must not work even if the job cannot do without it."""
        return self.cause == "wrong_results"


class Readmission(Value):
    """The end of a quarantine. One ``by_command`` also forgives the node's strikes."""

    id: str
    name: str
    reason: str
    by_command: bool = False


HealthChange = Strike | QuarantineEntry | Readmission
