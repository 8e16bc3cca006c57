"""The runner of ``make test-gpu``, on tests that need no GPU."""

import sys
import tarfile

import pytest

from support.runs import ROOT

CASES = """
    import os, pytest
    from pathlib import Path
    from support.runs import Lab

    pytestmark = pytest.mark.lent

    def test_hangs(tmp_path):
        lab = Lab(tmp_path)
        lab.run(lab.script("import kit; kit.sleep_for_ever()"))

    def test_fails():
        Path(os.environ["NCCL_DEBUG_FILE"].replace("%p", "7")).write_text("NCCL WARN planted")
        raise KeyError("planted")

    def test_crashes():
        os.abort()

    @pytest.mark.parametrize("name", ["with a space"])
    def test_passes(name):
        pass
"""


@pytest.mark.long
def test_it_goes_on_past_a_failure_and_a_hang_and_keeps_their_evidence(lab):
    lab.script(CASES, "cases/test_cases.py")
    lab.script("import pytest; pytest.mark.lent; import absent", "cases/test_unimportable.py")
    options = ["--tests", lab.folder / "cases", "--marker", "lent", "--limit", 12, "--jobs", 1]
    options += ["--benchmark", "print('| a row |')"]
    command = sys.executable, ROOT / "tests/support/gpu_runner.py", lab.folder / "report", *options
    lab.spawn(*command, env={"PYTHONPATH": str(ROOT / "tests")}).exits(1)
    *lines, row = (lab.folder / "report/summary.txt").read_text().splitlines()
    verdicts = [line.split()[0] for line in lines]
    assert verdicts == ["failed", "hung", "failed", "failed", "passed", "passed"]
    assert row == "| a row |"
    with tarfile.open(lab.folder / "report/failures.tar.gz") as archive:
        files = {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}

    def kept(case):
        return b"".join(data for name, data in files.items() if case in name).decode()

    assert "No module named 'absent'" in kept("collecting")
    assert "in sleep_for_ever" in kept("hangs")
    assert "test_cases.py" in kept("hangs")
    assert "NCCL WARN planted" in kept("fails")
    assert "in test_crashes" in kept("crashes")
    assert not kept("passes")
