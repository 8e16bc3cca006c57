"""Outlast works when it is installed as users install it, away from the checkout."""

import importlib.machinery
import re
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import msgspec
import pytest

from outlast import UsageError
from outlast.system import requirements
from support.needs import need
from support.runs import ROOT


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--quiet", *arguments]
    subprocess.run(command, check=True)


@pytest.mark.parametrize("source", ["git", pytest.param("wheel", marks=pytest.mark.long)])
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


@pytest.mark.parametrize(
    ("text", "absent", "said"),
    [
        ("outlast.elastic", "numpy", "outlast.elastic needs numpy, which is not installed: pip"),
        ("outlast.load", "torch numpy", "are not installed: pip install torch numpy"),
        ("outlast.integrations.LightningCallback", "numpy", "LightningCallback needs numpy"),
        ("outlast.State", "", "needs torch 2.9.1 or newer, and this is 2.6.0+cu124: pip install"),
    ],
)
def test_a_missing_or_old_package_is_named_once_and_costs_no_restart(lab, text, absent, said):
    lab.script("__version__ = '2.6.0+cu124'", "old/torch.py")
    script = lab.script(f"""
        import sys, torch, outlast, kit
        sys.modules.update(dict.fromkeys({absent.split()}))
        outlast.heartbeat()
        kit.note("began")
        {text}
    """)
    path = {"PYTHONPATH": f"{lab.folder}/old:{lab.environment['PYTHONPATH']}"}
    run = lab.run("--nproc-per-node", 2, "--max-restarts", 3, script, env=path, code=2)
    assert run.output.count(said) == 1
    assert "Traceback" not in run.output
    assert 1 <= len(lab.notes("began")) <= 2


@pytest.mark.parametrize(
    "version", ["2.9.1", "2.10.0a0+git1f2e", "2.13.0+cpu", "3.0.0.dev20270101"]
)
def test_builds_of_a_supported_torch_are_taken(monkeypatch, version):
    module = types.ModuleType("torch")
    module.__spec__, module.__version__ = importlib.machinery.ModuleSpec("torch", None), version
    monkeypatch.setitem(sys.modules, "torch", module)
    requirements.require_supported("it", "torch")
    module.__version__ = "2.9.0a0+git99"
    with pytest.raises(UsageError, match="or newer"):
        requirements.require_supported("it", "torch")


def test_the_oldest_releases_are_those_that_are_installed_tested_and_documented():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    oldest = dict(requirements.OLDEST)
    assert extras["torch"][0].startswith(f"torch>={oldest.pop('torch')},")
    tested, page = (ROOT / "Makefile").read_text(), (ROOT / "docs/frameworks.md").read_text()
    for name, release in oldest.items():
        assert f"{name}=={release}" in tested
        assert re.search(rf"`{name}`.* {release} ", page)
