"""When the readings of memory or of a disk give an alarm."""

import random

import pytest

from outlast.core.health.gauge import Gauge

TOTAL, FLOOR = 10**6, 50_000
HOUR = 3600


def alarms(left_at, seconds, gauge=None, every_s=1):
    gauge = gauge or Gauge()
    times = range(0, seconds, every_s)
    return [now for now in times if gauge.read(now, int(left_at(now)), TOTAL, FLOOR) == "low"]


@pytest.mark.parametrize(("lasts_s", "least_s"), [(30, 5), (300, 30), (3000, 400), (30_000, 1400)])
def test_a_leak_gives_an_alarm_in_time_and_at_most_one_in_ten_minutes(lasts_s, least_s):
    noise = random.Random(0)
    first, *later = alarms(lambda t: TOTAL * (1 - t / lasts_s) + noise.randrange(500), lasts_s)
    assert least_s <= lasts_s - first <= lasts_s / 4
    assert len(later) <= min((lasts_s - first) // 600, 2)


@pytest.mark.parametrize(
    ("left_at", "most"),
    [
        (lambda t: 60_000 + t * 7919 % 5000, 0),  # Near the floor.
        (lambda t: 900_000 if t < 100 else 70_000, 0),  # One large allocation.
        (lambda t: 30_000 + t * 7919 % 5000, 1),  # Below it.
        (lambda t: 45_000 + t // 300 % 2 * 10_000, 1),  # Around it.
        (lambda t: 30_000 if t % HOUR < 300 else 500_000, 4),  # An evaluation's peak, each hour.
    ],
)
def test_a_job_that_lives_near_its_limit_is_not_nagged(left_at, most):
    assert len(alarms(left_at, 48 * HOUR, every_s=30)) == most


def test_after_weeks_below_the_floor_a_further_fall_gives_an_alarm():
    weeks_s = 500 * HOUR
    found = alarms(lambda t: 40_000 if t < weeks_s else 15_000, weeks_s + HOUR, every_s=600)
    assert found == [0, weeks_s]


def test_once_it_has_run_out_no_alarm_is_held_back():
    def left_at(now):
        return 30_000 if now % 60 < 5 else 500_000

    gauge = Gauge()
    assert alarms(left_at, 300, gauge) == [0, 60]
    gauge.rearm()
    assert gauge.read(300, 30_000, TOTAL, FLOOR) == "low"
