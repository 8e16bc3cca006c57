"""Who tries whom. For N nodes the work grows as N log N."""

from collections.abc import Iterator

from outlast.doctor.messages import Machine, TryTorch

_ALL_PAIRS_UP_TO = 16
_GROUP_NODES = 4  # gloo connects every two ranks of a group.


def peers_of(place: int, nodes: int) -> list[int]:
    """In a large job, those that follow at distances 1, 2, 4 and so on, which cross every rack."""
    powers = (2**exponent for exponent in range((nodes - 1).bit_length()))
    distances = range(1, nodes) if nodes <= _ALL_PAIRS_UP_TO else powers
    return [(place + distance) % nodes for distance in distances]


def torch_trials(machines: dict[int, Machine], cut_off: set[int]) -> dict[int, TryTorch]:
    """Forms small groups of like nodes. One that is ``cut_off`` would hang its group."""
    alike: dict[object, list[int]] = {}
    for node, machine in machines.items():
        if machine.torch:
            key = node if node in cut_off else (machine.torch, _gpus_to_try(machine) > 0)
            alike.setdefault(key, []).append(node)
    requests = {}
    for group in (group for nodes in alike.values() for group in _split(nodes)):
        sizes = [_gpus_to_try(machines[node]) or 1 for node in group]
        for place, node in enumerate(group):
            requests[node] = TryTorch(
                address=machines[node].address if group[1:] else "127.0.0.1",
                store_address=machines[group[0]].address if group[1:] else "127.0.0.1",
                store_port=machines[group[0]].store_port,
                first_rank=sum(sizes[:place]),
                processes=sizes[place],
                world_size=sum(sizes),
                on_gpus=_gpus_to_try(machines[node]) > 0,
            )
    return requests


def _gpus_to_try(machine: Machine) -> int:
    """A trial's memory could make another job's next allocation fail."""
    return 0 if machine.busy_gpus else len(machine.gpus)


def _split(nodes: list[int]) -> Iterator[list[int]]:
    """Into even groups, so that no node is left alone."""
    groups = -(-len(nodes) // _GROUP_NODES)
    return (nodes[start::groups] for start in range(groups))
