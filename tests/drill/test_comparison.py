"""How a drill compares two runs, without running any."""

from types import SimpleNamespace

import pytest
import torch

from outlast.drill.comparison import Noise, compare
from outlast.drill.hooks.fingerprints import Fingerprint, fingerprint
from outlast.drill.hooks.tracing import Row
from outlast.drill.points import Point, points_of

WALK = torch.randn(40, 5000, generator=torch.Generator().manual_seed(0)).mul(1e-4).cumsum(0) + 1


def pairs(size, seed=1):
    """A random walk of weights, and the same walk with an error of that size from step 10 on."""
    error = torch.randn(5000, generator=torch.Generator().manual_seed(seed)) * size

    def point(step, weights):
        return Point(step, "", {"w": fingerprint(weights)}, frozenset("w"))

    return [(point(n, w), point(n, w + error * (n >= 10))) for n, w in enumerate(WALK)]


def test_a_sketch_measures_distance_and_a_small_error_that_lasts_is_caught():
    found = {size: compare(pairs(size), 10, Noise([])) for size in (0, 3e-7, 3e-5, 1e-2)}
    assert found[0].verdict == "bit-identical"
    assert found[3e-7].verdict == "within tolerance"
    assert (found[3e-5].verdict, found[3e-5].step) == ("diverged", 10)
    assert found[1e-2].distance == pytest.approx(1e-2, rel=0.3)


def test_only_an_error_well_above_the_scripts_own_noise_is_caught():
    noise = Noise(pairs(1e-3, seed=2))
    assert noise.comparison.step == 10
    assert compare(pairs(1e-3), 10, noise).verdict == "within tolerance"
    assert compare(pairs(2e-2), 10, noise).verdict == "diverged"


def test_a_sharded_field_that_only_one_stage_has_is_compared():
    shard = Fingerprint(1, 1, sketch=[1.0], sharded=True)
    names = ["encoder", "encoder", "decoder", "decoder"]
    rows = [Row("state", 1, r, 4, 0, 0, None, {name: shard}) for r, name in enumerate(names)]
    (point,) = points_of(SimpleNamespace(rows=rows))
    assert [point.fields[name].sketch for name in names] == [[2.0]] * 4
