"""Outlast works when it is installed as users install it, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from support.needs import need
from support.runs import ROOT


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--quiet", *arguments]
    subprocess.run(command, check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_example_runs_outside_the_checkout(lab, source):
    if source == "wheel":
        pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", lab.folder, ROOT)
        (requirement,) = lab.folder.glob("outlast-*.whl")
    else:
        need((ROOT / ".git").exists(), "a git checkout")
        requirement = f"git+file://{ROOT}"
    env = lab.folder / "env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", env], check=True)
    (packages,) = env.glob("lib/*/site-packages")
    pip("install", "--no-deps", "--no-build-isolation", "--target", packages, requirement)
    # torch and the other dependencies are borrowed. The checkout's own path file is not read.
    (packages / "borrowed.pth").write_text(str(Path(msgspec.__file__).parents[1]))
    python = env / "bin/python"
    where = lab.spawn(python, "-c", "import outlast; print(outlast.__file__)").exits().output
    assert where.startswith(str(packages))
    example = shutil.copy(ROOT / "examples/gpt.py", lab.folder)
    run = lab.spawn(
        python, packages / "bin/outlast", "run", "--nproc-per-node", 2, example, "--steps", 3
    )
    assert "final weights" in run.exits().output
