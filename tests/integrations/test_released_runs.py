"""A run that a released callback has stopped goes on, to the weights of an undisturbed one."""

import re
import shutil
import sys

import pytest

from support.runs import ROOT, SCRIPTS

JOB = SCRIPTS / "frameworks/released_job.py"


@pytest.mark.parametrize("framework", ["hf", "lightning"])
def test_a_run_of_format_1_resumes(lab, framework):
    shutil.copytree(ROOT / f"tests/fixtures/{framework}-v1", lab.run_dir)
    output = lab.run(JOB, framework).output
    undisturbed = lab.spawn(sys.executable, JOB, framework).exits().output
    assert re.findall(r"^step (\d)", output, re.M) == ["4", "5", "6"]
    (weights,) = re.findall(r"^weights .*", output, re.M)
    assert weights in undisturbed
