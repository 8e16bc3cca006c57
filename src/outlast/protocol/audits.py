"""What the workers of an invariant job report of checking each other's arithmetic."""

from outlast.protocol.values import Message, StateVersion


class Vouched(Message):
    """Every worker has been shown sound since that step began. A state up to there stays stored."""

    version: StateVersion


class FaultyWorker(Message):
    """A worker computes wrong results, and no state after ``sound_at`` can be trusted.

    With no ``rank``, nobody can tell which worker it is, and the job ends. Repeats are ignored.
    """

    rank: int | None
    reason: str
    sound_at: StateVersion  # Of the sender's generation.
