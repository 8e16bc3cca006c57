"""Whether the run folder can hold elections and checkpoints."""

from collections.abc import Iterator

from outlast.core.checkpointing.retention import DEFAULT_KEEP
from outlast.doctor.record import Finding, NodeRecord, Record
from outlast.protocol.values import Settings
from outlast.wording import count, duration, size

_VOLATILE = ("tmpfs", "ramfs", "overlay")
_LATE_SHARE = 1 / 3  # Of a lease.
_OTHER_FOLDER = "Mend its permissions, credentials or mount, or name another --run-dir."
_SHARE_IT = (
    "Name a --run-dir that every node mounts at the same path, or a bucket. Without one, a job"
    " cannot save through Outlast, and ends when its coordinator is lost."
)
_CACHES = (
    "A node could take over from a coordinator that lives. Mount the folder with less caching"
    " (for NFS, without nocto), or raise --node-timeout."
)


def judge(record: Record, settings: Settings, state_bytes: int | None) -> Iterator[Finding]:
    folder = record.folder
    if folder.live_run:
        text = f"a job runs in {folder.location} ({folder.live_run}), so nothing was tried"
        advice = "Stop that one, or name another --run-dir and another port."
        yield Finding("problem", "folder", text, advice)
        return
    if record.cannot_save:
        text = "only a job that does not save through Outlast can run"
        yield Finding("warning", "folder", text, "Name a --run-dir on shared storage.")
    if folder.left_behind:
        yield Finding("warning", "folder", f"{folder.left_behind} may be left", "Remove it.")
    if folder.problem:
        text = f"cannot use {folder.location}: {folder.problem}"
        yield Finding("problem", "folder", text, _OTHER_FOLDER)
        return
    if folder.file_system in _VOLATILE:
        text = f"{folder.location} is on {folder.file_system}, which ends with its node or pod"
        yield Finding("warning", "folder", text, "Name a --run-dir on a disk or volume that lasts.")
    faults = [
        each for n, node in enumerate(record.nodes) for each in _of(record, n, node, settings)
    ]
    yield from faults
    uses = [node.folder for node in record.nodes if node.folder and node.folder.seen]
    if len(winners := [n.name for n in record.nodes if n.folder and n.folder.won_race]) > 1:
        text = "each has created the same file first, so each could become the coordinator"
        advice = "Name a --run-dir on a file system with atomic links, or a bucket's own URL."
        yield Finding("problem", "folder", text, advice, winners)
    elif uses and not faults:
        write = min(use.write_bytes_per_s for use in uses)
        read = min(use.read_bytes_per_s for use in uses)
        text = (
            f"{folder.location} commits atomically for {count(len(uses), 'node')}; the slowest"
            f" writes {size(write)}/s and reads {size(read)}/s"
        )
        yield Finding("ok", "folder", text)
    if uses and state_bytes is not None:
        # They wrote at the same time, as they do for a checkpoint.
        speed = min(use.write_bytes_per_s for use in uses) * len(uses)
        yield from _of_checkpoints(record, settings, state_bytes, state_bytes / max(speed, 1))


def _of(record: Record, number: int, node: NodeRecord, settings: Settings) -> Iterator[Finding]:
    use, names = node.folder, [node.name]
    if use is None:
        return
    if use.problem:
        text = f"cannot use {use.location}: {use.problem}"
        yield Finding("problem", "folder", text, _OTHER_FOLDER, names)
    elif not use.seen or number in record.folder.unseen_nodes:
        text = f"{use.location} is not the folder that {record.nodes[0].name} sees"
        if use.seen:
            text = f"{record.nodes[0].name} does not see what is written to {use.location} here"
        yield Finding(
            "problem" if record.folder.chosen else "warning", "folder", text, _SHARE_IT, names
        )
    elif node.change is not None and node.change.after_s is None:
        text = f"a renewed lease did not show within {settings.node_timeout_s:g} s"
        yield Finding("problem", "folder", text, _CACHES, names)
    elif node.change and (node.change.after_s or 0) > settings.node_timeout_s * _LATE_SHARE:
        text = f"a renewed lease showed only after {node.change.after_s:.0f} s"
        yield Finding("warning", "folder", text, _CACHES, names)


def _of_checkpoints(
    record: Record, settings: Settings, state_bytes: int, save_s: float
) -> Iterator[Finding]:
    free_bytes = record.folder.free_bytes
    held = (settings.keep or DEFAULT_KEEP) + 1  # One more is written before the oldest goes.
    if free_bytes is not None and free_bytes < held * state_bytes:
        text = f"{size(free_bytes)} is free, and checkpoints take {held} x {size(state_bytes)}"
        advice = "Make room, lower --keep, or name another --run-dir."
        yield Finding("problem" if free_bytes < state_bytes else "warning", "folder", text, advice)
    text = f"a checkpoint would take about {duration(save_s)}"
    if save_s > settings.shutdown_timeout_s:
        advice = "A stop would lose its save. Use faster storage, or raise --shutdown-timeout."
        yield Finding("warning", "folder", text, advice)
    elif save_s > (settings.checkpoint_every.seconds or save_s):
        advice = "Use faster storage, or raise --checkpoint-every."
        yield Finding("warning", "folder", text, advice)
    else:
        yield Finding("ok", "folder", text)
