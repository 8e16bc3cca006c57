"""Restarts come from a second fork server, which has made the first workers' safe imports."""

import os
import signal

import psutil
import pytest

from support.runs import wait_until

# Stand-ins under the names of libraries, which must be installed to count as such.
SCRIPT = """
import os, sys, time, kit, outlast
preloaded = [name for name in ("transformers", "peft", "trl") if name in sys.modules]
import transformers
{between}
import peft, trl
kit.note("start", preloaded=preloaded, value=peft.value)
while not kit.allowed("end"):
    outlast.heartbeat()
    time.sleep(0.02)
"""
CASES = {
    "safe": ("", "value = 1"),
    "the rank": ("", "import os; value = os.environ['RANK']"),
    "a variable": ("os.environ['HF_X'] = 'x'", "import os; value = os.getenv('HF_X')"),
    "a patch": ("transformers.f = lambda: 2", "from transformers import f; value = f()"),
    "a draw": ("import random; random.seed(0)", "import random; value = random.random()"),
    "a thread": (
        "",
        "import threading as t; value = t.Timer(999, int); value.daemon = 1; value = value.start()",
    ),
    "a file": ("", "file = open(__file__); value = 1"),
}


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[pytest.mark.long] * (c not in ("safe", "the rank"))) for c in CASES],
)
def test_imports_are_preloaded_up_to_the_first_that_a_worker_could_tell_from_its_own(lab, case):
    between, peft = CASES[case]
    for name, text in {"transformers": "f = lambda: 1", "peft": peft, "trl": ""}.items():
        lab.script(text, f"site-packages/{name}.py")
    path = {"PYTHONPATH": f"{lab.folder}/site-packages:{lab.environment['PYTHONPATH']}"}
    script = lab.script(SCRIPT.format(between=between))
    run = lab.start("--attach", "--max-restarts", 99, script, env=path)
    (first,) = lab.wait_for_notes("start")

    def restart():
        """Nothing shows when the server is ready, so this restarts until a worker comes from it."""
        starts = lab.notes("start")
        if not starts[-1]["preloaded"]:
            os.kill(starts[-1]["pid"], signal.SIGKILL)
            lab.wait_for_notes("start", len(starts) + 1)
        return starts[-1]["preloaded"]

    wait_until(lambda: len(psutil.Process(run.process.pid).children()) == 2, "no second server")
    preloaded = wait_until(restart, "no worker was preloaded")
    lab.allow("end")
    run.exits()
    assert preloaded == (["transformers", "peft", "trl"] if case == "safe" else ["transformers"])
    assert {note["value"] for note in lab.notes("start")} == {first["value"]}
    assert "--attach had no effect" in run.output
