"""The leader's seat, between rivals on one machine."""

import pytest

from outlast.checkpoints.journal import Leader, Resigned
from outlast.coordinator.election.lease import Holder, Lease, machine_id
from outlast.storage.base import open_storage


@pytest.fixture
def seats(tmp_path):
    seats = {node: Lease(open_storage(str(tmp_path)), node) for node in "ab"}
    yield seats
    for seat in seats.values():
        seat.journal.refresh()
        seat.resign(Resigned(None))


def take(seats, node):
    seats[node].journal.refresh()
    where = {"host": "h", "pid": 1, "machine": machine_id(), "address": "", "port": 0}
    assert seats[node].take(Leader(run_id="r", node=node, job="j", lease_s=600, **where))


def test_a_leader_that_was_once_deposed_is_seen_alive_when_it_leads_again(seats):
    for node in "aba":
        take(seats, node)
    assert not seats["b"].renew()
    assert seats["b"].look() is Holder.ALIVE


def test_a_lease_that_a_slow_rival_removes_is_locked_again(seats, tmp_path):
    take(seats, "a")
    (tmp_path / "leases/a").unlink()
    assert seats["a"].renew()
    assert seats["b"].look() is Holder.ALIVE
