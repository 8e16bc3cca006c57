"""A short soak, with each kind of fault once. ``make soak`` is the long one."""

import sys

import pytest

from soak.faults import WEIGHTS
from support.needs import need_namespaces, need_program
from support.runs import ROOT


@pytest.mark.parametrize("backend", ["gloo", pytest.param("stand-in", marks=pytest.mark.long)])
def test_every_kind_of_fault_in_turn_leaves_the_same_weights(lab, backend):
    need_namespaces("--net", "--mount")
    need_program("nft", "nftables")
    command = "unshare", "--mount", sys.executable, "-m", "soak", "fixed", len(WEIGHTS), 0, backend
    run = lab.spawn(*command, cwd=ROOT / "tests", env={"TMPDIR": str(lab.folder)})
    assert run.process.wait() == 0, run.output
    assert all(fault.__name__ in run.output for fault in WEIGHTS)
    assert "bit-identical" in run.output
