"""Lets a framework's training lose as few steps as it can when a worker fails.

Under DDP a survivor holds the weights and the optimizer, but not the dead rank's random state. So
the ranks exchange such things just before each update. A rank that has made update n has then
received every rank's record of step n, and one that has not still has all those of step n - 1.
Either way, any one survivor holds a whole state. In a sharded training, it takes a survivor for
each shard, and otherwise the last snapshot counts.
"""

from outlast.integrations.recovery.commits import Recovery
from outlast.integrations.recovery.generators import random_state, set_random_state
from outlast.integrations.recovery.restoring import Restored
from outlast.integrations.recovery.shards import Shards, commit_optimizer, find_shards

__all__ = [
    "Recovery",
    "Restored",
    "Shards",
    "commit_optimizer",
    "find_shards",
    "random_state",
    "set_random_state",
]
