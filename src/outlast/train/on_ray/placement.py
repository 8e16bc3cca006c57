"""Decides how many workers go to which nodes of a cluster. It makes no calls to Ray."""

import math
from dataclasses import dataclass

from outlast.train.configs import ScalingConfig
from outlast.wording import count

Resources = dict[str, float]
_RESOLUTION = 1e-4  # The smallest amount of a resource that Ray tracks.


@dataclass(frozen=True, slots=True)
class RayNode:
    node: str
    address: str
    free: Resources

    @property
    def name(self) -> str:
        """What a quarantine knows it by. Ray nodes may share a host name."""
        return f"ray-{self.node[:8]}@{self.address}"


def needs_of(scaling: ScalingConfig) -> Resources:
    """The resources of one worker."""
    needs = {"CPU": 1, "GPU": scaling.num_gpus_per_worker} | (scaling.resources_per_worker or {})
    return {name: amount for name, amount in needs.items() if amount}


def claim(needs: Resources, workers: int) -> Resources:
    """The resources of a node's actor. Ray allows a fraction of one GPU, or else whole GPUs."""
    total = {name: round(amount * workers, 4) for name, amount in needs.items()}
    if total.get("GPU", 0) > 1:
        total["GPU"] = math.ceil(total["GPU"])
    return total


def plan(nodes: list[RayNode], needs: Resources, wanted: int) -> list[tuple[RayNode, int]]:
    """Up to ``wanted`` workers, on as few nodes as possible."""
    fits = [(node_info, _capacity(node_info, needs, wanted)) for node_info in nodes]
    chosen = []
    for node_info, workers in sorted(fits, key=lambda pair: (-pair[1], pair[0].address)):
        if workers := min(workers, wanted):
            chosen.append((node_info, workers))
            wanted -= workers
    return chosen


def shortfall(nodes: list[RayNode], needs: Resources, missing: int) -> str:
    fit = sum(workers for _, workers in plan(nodes, needs, missing))
    free = {name: sum(node_info.free.get(name, 0) for node_info in nodes) for name in needs}
    return (
        f"room in the Ray cluster for {count(missing, 'worker')} with {_show(needs)} each; it has"
        f" room for {fit}, with {_show(free)} free on {count(len(nodes), 'node')}"
    )


def _capacity(node_info: RayNode, needs: Resources, most: int) -> int:
    free = {name: node_info.free.get(name, 0) + _RESOLUTION / 2 for name in needs}
    workers = min([most, *(int(free[name] / amount) for name, amount in needs.items())])
    while workers and any(amount > free[name] for name, amount in claim(needs, workers).items()):
        workers -= 1
    return max(workers, 0)


def _show(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items()) or "no resources"
