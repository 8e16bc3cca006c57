"""The kinds of job that are soaked."""

from dataclasses import dataclass, replace
from typing import Literal

from support.runs import SCRIPTS

SOAKED = SCRIPTS / "soaked"


@dataclass(frozen=True)
class Kind:
    """``share`` is its part of all faults. Those whose workers start slowly get fewer."""

    command: tuple
    share: int
    way: Literal["plain", "reporting", "attached", "elastic"]
    flags: tuple = ()
    workers: tuple = (1, 1, 1)  # On each node.
    invariant: bool = False  # It goes on with two nodes, and its workers audit each other.
    in_bucket: bool = False

    @property
    def is_guarded(self):
        return self.way in ("attached", "elastic")

    @property
    def hang_timeout_s(self):
        """A framework imports much between its first collective and its first step."""
        return 15 if self.way == "attached" else 5

    @property
    def size(self):
        return sum(self.workers)


def _elastic(layout, share, **options):
    flags = "--checkpoint-every", 10, "--regroup-timeout", 8
    return Kind((SOAKED / "own_loop.py", layout), share, "elastic", flags, **options)


def _attached(script, share):
    return Kind((SOAKED / script,), share, "attached", ("--attach", "--checkpoint-every", 10))


KINDS = {
    # The others have the default budget, so they must go on for as long as they make progress.
    "plain": Kind((SOAKED / "by_hand.py", "plain"), 4, "plain", ("--max-restarts", 10**6)),
    "reporting": Kind((SOAKED / "by_hand.py", "reporting"), 4, "reporting", ("--keep", 3)),
    "elastic": _elastic("ddp", 6),
    "fsdp": _elastic("fsdp", 4),
    "hsdp": _elastic("hsdp", 4, workers=(2, 1, 1)),
    "invariant": _elastic("invariant", 6, invariant=True),
    "trainer": _attached("with_trainer.py", 3),
    "lightning": _attached("with_lightning.py", 3),
}
KINDS["stand-in"] = replace(
    KINDS["elastic"], command=(SCRIPTS / "on_stand_in.py", *KINDS["elastic"].command), share=2
)
for _name in ("reporting", "elastic", "fsdp", "trainer"):
    KINDS[f"{_name}-s3"] = replace(KINDS[_name], share=1, in_bucket=True)
