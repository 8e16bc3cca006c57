"""This node's share of verifying a checkpoint that a script has reported."""

from outlast.checkpoints import folders
from outlast.errors import CheckpointError, Unreadable, UsageError, describe
from outlast.protocol.report_messages import Scan, Scanned
from outlast.storage.base import Storage


def scan(command: Scan, storage: Storage) -> Scanned:
    """Blocks while it reads the files."""
    share = storage, command.folder, command.part, command.parts
    try:
        if command.check:
            folders.check(*share)
            return Scanned(command.call)
        return Scanned(command.call, folders.scan(*share, set(command.known)))
    except (Unreadable, UsageError) as error:
        return Scanned(command.call, problem=str(error))
    except CheckpointError as error:
        return Scanned(command.call, damage=str(error))
    except OSError as error:
        return Scanned(command.call, problem=describe(error))
