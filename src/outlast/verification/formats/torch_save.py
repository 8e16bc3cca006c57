"""A file that ``torch.save`` wrote."""

from typing import Any

from outlast.verification.checks.inspection import Inspection
from outlast.verification.readers import archives, trees
from outlast.verification.readers.archives import Archive, ArchiveMember
from outlast.verification.readers.files import Damage, Source

NO_CRCS = "the contents of what torch.save wrote without CRCs (its old format, or with them off)"


def check(inspection: Inspection, name: str) -> trees.Lazy:
    """Returns its saved value. That is read again on demand: a job has a file for each rank."""

    def load() -> Any:
        source = inspection.place.open(name)
        return Archive(source, 0, source.size).load()

    value = inspection.lazily(name, load)
    tensors = trees.Lazy(lambda: archives.tensor_names(value.get()))
    with inspection.catch_damage(name):
        source = inspection.shard(name)
        archive = Archive(source, 0, source.size)

        def check_member(source: Source, member: ArchiveMember) -> None:
            try:
                archive.check(source, member)
            except Damage as damage:
                inspection.problem(name, str(damage), tensors.get().get(member.name))

        extents = [(member.start, member.end, member) for member in archive.members.values()]
        inspection.defer(name, source, extents, check_member)
        archive.load()
        inspection.checked("each torch.save file parses, and holds every storage at its size")
        if not archive.has_crcs:
            inspection.skipped(NO_CRCS)
        elif not inspection.quick:
            inspection.checked("the CRC of every record in each torch.save file")
        return value
    return trees.Lazy(lambda: None)
