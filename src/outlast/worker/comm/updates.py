"""Has all ranks apply a step's update, or none.

Where shards have replicas, the survivors of a failure hold all of them, but that helps only if they
hold the same step. Left alone, a stage whose gradients are complete would go on while another waits
for the dead rank. So the ranks meet before the update.

That barrier can break too, after some have passed it. A rank that is caught in it has complete
gradients and can go either way, so it asks the coordinator's ``PendingUpdates``.
"""

from collections.abc import Callable

from outlast.errors import Regroup
from outlast.worker import heartbeat
from outlast.worker.elastic_client import ElasticClient


def agree(client: ElasticClient, barrier: Callable[[], None], step: int) -> None:
    """Returns if the update that follows commit ``step`` is to be applied. Otherwise it raises."""
    try:
        barrier()
    except (Regroup, RuntimeError) as error:
        broken = isinstance(error, Regroup) or client.broken or heartbeat.lost_peer(error)
        if not (broken and client.await_update_decision(step)):
            raise
