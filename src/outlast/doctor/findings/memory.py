"""Whether each node has room for its share of the snapshots."""

from collections.abc import Iterator

from outlast.agent.snapshots.buffers import MEMORY_SHARE
from outlast.doctor.record import Finding, NodeRecord
from outlast.protocol.values import Settings
from outlast.wording import size

_SHM_BYTES = 2**30


def judge(
    nodes: list[NodeRecord], settings: Settings, state_bytes: int | None
) -> Iterator[Finding]:
    if not nodes:
        return
    workers = _fewest_workers(nodes, settings)
    copies = min(settings.snapshot_copies, settings.max_nodes - 1)
    fitting: list[float] = []
    for node in nodes:
        machine, names = node.machine, [node.name]
        if machine.shm_bytes < _SHM_BYTES:
            text = f"/dev/shm has less than {size(_SHM_BYTES)} free"
            advice = (
                "NCCL and DataLoader's processes need it. Give Docker --shm-size, or give the pod"
                " an emptyDir with medium Memory there."
            )
            yield Finding("warning", "memory", text, advice, names)
        # A node holds two snapshots of its share, and as much again for each copy.
        share = min(machine.workers / workers, 1)
        own_fits = machine.memory_bytes * MEMORY_SHARE / (2 * share)
        room_bytes = max(machine.memory_bytes - machine.reserve_bytes, 0)
        all_fits = min(own_fits, room_bytes / (2 * share * (1 + copies))) if copies else own_fits
        fitting.append(all_fits)
        if state_bytes is None:
            continue
        needed = f"2 x {size(state_bytes * share)}"
        if state_bytes > own_fits:
            text = f"snapshots need {needed} of memory, and there is less"
            advice = (
                "Give the job more memory (Slurm's --mem, a pod's limit) or more nodes. Otherwise"
                " it takes no snapshots, and training waits for each checkpoint."
            )
            yield Finding("warning", "memory", text, advice, names)
        elif state_bytes > all_fits:
            text = f"there is memory for snapshots of {needed}, but not for other nodes' copies"
            advice = (
                "Give the job more memory, or lower --snapshot-copies. Without copies, a lost node"
                " can cost all steps since the last checkpoint."
            )
            yield Finding("warning", "memory", text, advice, names)
        if (limit := machine.file_limit_bytes) is not None and limit < state_bytes / workers:
            text = f"files and buffers may have {size(limit)}, which is less than a worker's part"
            yield Finding("problem", "memory", text, "Raise `ulimit -f`.", names)
    if state_bytes is None or state_bytes <= min(fitting):
        what = "snapshots and their copies" if copies else "snapshots"
        text = f"{what} fit for a state of up to {size(min(fitting))}, less what training takes"
        yield Finding("ok", "memory", text)


def _fewest_workers(nodes: list[NodeRecord], settings: Settings) -> int:
    """The smallest group that trains, in which each worker's share is the largest."""
    sizes = sorted(node.machine.workers for node in nodes)[: settings.min_nodes]
    return settings.min_workers or sum(sizes) + (settings.min_nodes - len(sizes)) * sizes[0]
