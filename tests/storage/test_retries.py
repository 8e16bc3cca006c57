"""For how long an object store's failures are waited out, on a clock that only sleeping moves."""

import errno

import pytest

from outlast.coordinator.election.lease import patience_s
from outlast.coordinator.election.renewal import RENEWALS_PER_LEASE
from outlast.coordinator.election.takeover import LEASE_TRUST
from outlast.protocol.values import Settings
from outlast.storage.base import Unavailable
from outlast.storage.cloud import retries
from outlast.storage.cloud.retries import PATIENT, Limits, UploadPace, persist


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(retries, "time", clock := Clock())
    monkeypatch.setattr(retries, "_announced_at", -1e9)
    return clock


def store(clock, back_at, tries, first_s=0):
    def attempt():
        clock.sleep(0 if tries else first_s)
        tries.append(clock.now)
        if clock.now < back_at:
            raise Unavailable(errno.EIO, "The store answers 503", "s3://runs/file")
        return "data"

    return attempt


@pytest.mark.parametrize("outage_s", [1, 120, 299])
def test_an_outage_is_waited_out_gently_and_its_end_is_seen_soon(clock, outage_s):
    assert persist(store(clock, outage_s, tries := []), PATIENT) == "data"
    assert clock.now - outage_s <= 10
    assert len(tries) <= 8 + outage_s / 5


def test_the_wait_ends_after_five_minutes_and_says_each_minute_what_it_is_for(clock, capfd):
    with pytest.raises(Unavailable):
        persist(store(clock, 1e9, []), PATIENT)
    assert clock.now == pytest.approx(300)
    lines = capfd.readouterr().err.splitlines()
    assert len(lines) == 5
    assert all("s3://runs/file: The store answers 503; trying again" in line for line in lines)


def test_an_upload_that_went_well_for_long_still_has_its_patience(clock):
    assert persist(store(clock, 1000 + 240, [], first_s=1000), PATIENT) == "data"


def test_after_a_stalled_renewal_the_next_is_in_time(clock):
    lease_s = Settings().node_timeout_s
    limit_s = patience_s(lease_s)
    with pytest.raises(Unavailable):
        persist(store(clock, 1e9, [], first_s=limit_s), Limits(limit_s, limit_s))
    assert clock.now + 2 * lease_s / RENEWALS_PER_LEASE < LEASE_TRUST * lease_s


def test_a_part_s_time_limit_follows_the_link():
    pace, limits = UploadPace(), []
    for _ in range(4):
        limits.append(began_with := pace.timeout_s)
        for _ in range(4):  # A node's shards fail together.
            pace.on_timeout(began_with)
    for part_s in (100, 1, 1, 1):
        pace.on_success(pace.timeout_s, part_s)
        limits.append(pace.timeout_s)
    assert limits == [30, 120, 480, 480, 480, 120, 30, 30]
