"""The leader's lease, between two rivals."""

import pytest

from outlast.checkpoints.journal.records import Leader, Resigned
from outlast.coordinator.election.lease import Lease, LeaseState, machine_id
from outlast.storage.factory import open_storage


@pytest.fixture
def leases(tmp_path):
    leases = {node: Lease(open_storage(str(tmp_path)), node) for node in "ab"}
    yield leases
    for lease in leases.values():
        lease.journal.refresh()
        lease.resign(Resigned(None))


def acquire(leases, node, machine=None):
    leases[node].journal.refresh()
    where = {"host": "h", "pid": 1, "machine": machine or machine_id(), "address": "", "port": 0}
    assert leases[node].acquire(Leader(run_id="r", node=node, job="j", lease_s=600, **where))


def test_a_leader_that_was_once_deposed_is_seen_alive_when_it_leads_again(leases):
    for node in "aba":
        acquire(leases, node)
    assert not leases["b"].renew()
    assert leases["b"].observe() is LeaseState.HELD


def test_a_lease_that_a_slow_rival_removes_is_locked_again(leases, tmp_path):
    acquire(leases, "a")
    (tmp_path / "leases/a").unlink()
    assert leases["a"].renew()
    assert leases["b"].observe() is LeaseState.HELD


def test_a_standby_takes_over_after_a_lease_period_with_no_renewal(leases, monkeypatch):
    def observed_at(time_s):
        monkeypatch.setattr("outlast.coordinator.election.lease.clock", lambda: time_s)
        return leases["b"].observe()

    acquire(leases, "a", machine="another")  # So no file lock can tell.
    assert observed_at(0) is LeaseState.UNKNOWN
    assert leases["a"].renew()
    assert observed_at(500) is observed_at(1099) is LeaseState.HELD
    assert observed_at(1100) is LeaseState.FREE
    acquire(leases, "b")
    assert not leases["a"].renew()
