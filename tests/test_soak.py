"""Short soaks, with each kind of fault once. ``make soak`` is the long one."""

import sys

import pytest

from soak.faults import weights
from soak.kinds import KINDS
from support.needs import need_namespaces, need_program
from support.runs import ROOT


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k == "elastic" else pytest.mark.long) for k in KINDS]
)
def test_every_kind_of_fault_in_turn_leaves_the_same_weights(lab, kind):
    need_namespaces("--net", "--mount", "--ipc", "--pid", "--fork", "--mount-proc")
    need_program("nft", "nftables")
    faults = weights(KINDS[kind])
    command = sys.executable, "-m", "soak", kind, "--faults", len(faults)
    run = lab.spawn(*command, cwd=ROOT / "tests", env={"TMPDIR": str(lab.folder)})
    assert run.process.wait() == 0, run.output
    assert all(f"1 {fault.__name__}" in run.output for fault in faults)
    assert "bit-identical" in run.output
