"""This node's share of verifying a checkpoint that a script has reported."""

from collections.abc import Collection

from outlast.checkpoints import folders
from outlast.errors import CheckpointError, Unreadable, UsageError, describe
from outlast.protocol.report_messages import FileScan, Scan, Scanned
from outlast.storage.base import Storage


def scan(command: Scan, storage: Storage) -> Scanned:
    """Blocks while it reads the files."""
    share = storage, command.folder, command.part, command.parts
    try:
        if command.check:
            folders.check(*share)
            return Scanned(command.call)
        return Scanned(command.call, scan_files(*share, set(command.known)))
    except (Unreadable, UsageError) as error:
        return Scanned(command.call, problem=str(error))
    except CheckpointError as error:
        return Scanned(command.call, damage=str(error))
    except OSError as error:
        return Scanned(command.call, problem=describe(error))


def scan_files(
    storage: Storage, folder: str, part: int, parts: int, known: Collection[str]
) -> dict[str, FileScan]:
    """Finds weights that are not finite in this part's files, and checksums the unknown files."""
    from outlast.verification import finiteness  # Most launches need none of the formats.
    from outlast.verification.readers.files import Place

    listed = folders.listing(storage, folder)
    sizes = {name: listed[name] for name in folders.names_of_part(listed, part, parts)}
    sums = folders.checksum_and_sync(storage, folder, sizes, known)
    found = finiteness.find(Place(storage, folder), [name for name in sizes if sizes[name]])
    return {name: FileScan(sums.get(name), found.get(name)) for name in sums.keys() | found.keys()}
