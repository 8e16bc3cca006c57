"""How many workers go to which nodes of a cluster. It decides, and asks Ray nothing."""

import math
from dataclasses import dataclass

from outlast.core.failures.root_cause import count
from outlast.train.configs import ScalingConfig

Resources = dict[str, float]
_GRAIN = 1e-4  # Ray counts in these.


@dataclass(frozen=True, slots=True)
class Room:
    node: str
    address: str
    free: Resources


def needs_of(scaling: ScalingConfig) -> Resources:
    """One worker's."""
    needs = {"CPU": 1, "GPU": scaling.num_gpus_per_worker} | (scaling.resources_per_worker or {})
    return {name: amount for name, amount in needs.items() if amount}


def claim(needs: Resources, workers: int) -> Resources:
    """What a node's actor holds. Ray gives a part of one GPU, or whole ones."""
    total = {name: round(amount * workers, 4) for name, amount in needs.items()}
    if total.get("GPU", 0) > 1:
        total["GPU"] = math.ceil(total["GPU"])
    return total


def plan(rooms: list[Room], needs: Resources, wanted: int) -> list[tuple[Room, int]]:
    """Up to ``wanted`` workers, on as few nodes as possible."""
    fits = [(room, _fit(room, needs, wanted)) for room in rooms]
    chosen = []
    for room, workers in sorted(fits, key=lambda pair: (-pair[1], pair[0].address)):
        if workers := min(workers, wanted):
            chosen.append((room, workers))
            wanted -= workers
    return chosen


def shortfall(rooms: list[Room], needs: Resources, missing: int) -> str:
    fit = sum(workers for _, workers in plan(rooms, needs, missing))
    free = {name: sum(room.free.get(name, 0) for room in rooms) for name in needs}
    return (
        f"room in the Ray cluster for {count(missing, 'worker')} with {_show(needs)} each; it has"
        f" room for {fit}, with {_show(free)} free on {count(len(rooms), 'node')}"
    )


def _fit(room: Room, needs: Resources, most: int) -> int:
    free = {name: room.free.get(name, 0) + _GRAIN / 2 for name in needs}
    workers = min([most, *(int(free[name] / amount) for name, amount in needs.items())])
    while workers and any(amount > free[name] for name, amount in claim(needs, workers).items()):
        workers -= 1
    return max(workers, 0)


def _show(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items()) or "no resources"
