"""This node's share in reading a reported checkpoint."""

from outlast.checkpoints import folders
from outlast.errors import CheckpointError, Unreadable, UsageError, describe
from outlast.protocol.report_messages import Scan, Scanned
from outlast.storage.base import Storage


def scan(order: Scan, storage: Storage) -> Scanned:
    """Blocks."""
    share = storage, order.folder, order.part, order.parts
    try:
        if order.check:
            folders.check(*share)
            return Scanned(order.call)
        return Scanned(order.call, folders.scan(*share, set(order.known)))
    except (Unreadable, UsageError) as error:
        return Scanned(order.call, problem=str(error))
    except CheckpointError as error:
        return Scanned(order.call, damage=str(error))
    except OSError as error:
        return Scanned(order.call, problem=describe(error))
