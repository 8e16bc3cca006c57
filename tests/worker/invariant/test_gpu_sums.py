"""An invariant job on CUDA. It needs a real device, so CI skips it."""

import pytest

from support.gpus import beside, on_gpus
from support.invariant import job, outcome

pytestmark = pytest.mark.gpu


def compare(lab, workers, *flags, faults=None, **options):
    reference, options = beside(lab), {"device": "cuda", "habits": True} | options
    alone = reference.start(*on_gpus(reference), *job(**options))
    lab.run(*on_gpus(lab, workers), *flags, *job(**options, **faults or {}))
    alone.exits()
    assert outcome(lab) == outcome(reference)
    assert bool(lab.notes("fault")) == bool(faults)


@pytest.mark.parametrize(("workers", "backend"), [(3, None), (2, "nccl"), (2, "gloo")])
def test_several_workers_give_the_bits_of_one(lab, workers, backend):
    compare(lab, workers, bf16=True, backend=backend)


def test_a_kill_inside_the_reduction_changes_nothing(lab):
    compare(lab, 3, "--max-restarts", 0, "--min-workers", 2, faults={"kills": [["backward", 4, 1]]})


def test_a_flipped_bit_shows_in_the_checksums_of_a_gpu(lab):
    compare(lab, 3, faults={"flips": [1, 4, None]})
