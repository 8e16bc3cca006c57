"""Where the workers of a job on Ray go."""

import pytest

from outlast import train
from outlast.train.on_ray import placement
from outlast.train.on_ray.backoff import Backoff


@pytest.mark.parametrize(
    ("needs", "free", "wanted", "placed"),
    [
        (None, [{"CPU": 2}, {"CPU": 4}, {}], 5, {"1": 4, "0": 1}),
        (None, [{"CPU": 2}, {"CPU": 8}], 3, {"1": 3}),
        ({"CPU": 0.1}, [{"CPU": 0.3}], 9, {"0": 3}),
        ({"CPU": 0}, [{}, {}], 4, {"0": 4}),
        ({"GPU": 1}, [{"CPU": 9, "GPU": 2}, {"CPU": 1, "GPU": 8}], 4, {"0": 2, "1": 1}),
        ({"GPU": 0.5}, [{"CPU": 9, "GPU": 1.5}], 4, {"0": 2}),
        ({"tape": 1}, [{"CPU": 9}], 1, {}),
    ],
)
def test_workers_go_to_as_few_nodes_as_have_room(needs, free, wanted, placed):
    needs = placement.needs_of(train.ScalingConfig(1, "GPU" in (needs or {}), needs))
    rooms = [placement.RayNode(str(n), f"127.0.0.{n}", each) for n, each in enumerate(free)]
    assert {room.node: n for room, n in placement.plan(rooms, needs, wanted)} == placed


def test_a_node_that_keeps_losing_actors_is_left_out_for_a_growing_time():
    backoff, waits = Backoff(), []
    for now in range(0, 600, 100):
        backoff.strike("node", now)
        waits.append(max(backoff.until("node") - now, 0))
    assert waits == [0, 0, 10, 20, 40, 80]
    backoff.strike("node", 10_000)
    assert backoff.until("node") < 0
