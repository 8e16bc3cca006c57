"""Restarts come from a second fork server, which has made the first workers' safe imports."""

import os
import signal

import psutil
import pytest

from support.frameworks import QUIET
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


def restart_until_preloaded(lab, run, workers=1):
    """Nothing shows when the server is ready, so this restarts until a worker comes from it."""

    def restart():
        starts = lab.notes("start")
        if not starts[-1]["preloaded"]:
            os.kill(starts[-1]["pid"], signal.SIGKILL)
            lab.wait_for_notes("start", len(starts) + workers)
        return starts[-1]["preloaded"]

    wait_until(lambda: len(psutil.Process(run.process.pid).children()) == 2, "no second server")
    preloaded = wait_until(restart, "no worker was preloaded")
    lab.allow("end")
    run.exits()
    return preloaded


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
    preloaded = restart_until_preloaded(lab, run)
    assert preloaded == (["transformers", "peft", "trl"] if case == "safe" else ["transformers"])
    assert {note["value"] for note in lab.notes("start")} == {first["value"]}
    assert "--attach had no effect" in run.output


@pytest.mark.long
def test_the_real_frameworks_are_preloaded_and_each_worker_has_its_own_rank_in_them(lab):
    text = """
        import os, sys, time, kit, outlast
        names = ["datasets", "peft", "trl.trainer.sft_trainer", "lightning", "pytorch_lightning"]
        preloaded = [name for name in names if name in sys.modules]
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        import datasets, peft
        from trl import SFTTrainer
        import lightning, pytorch_lightning, torchmetrics
        users = [lightning.pytorch.utilities, pytorch_lightning.utilities]
        users += [torchmetrics.utilities.prints]
        kit.note("start", preloaded=preloaded, ranks=[each.rank_zero_only.rank for each in users])
        while not kit.allowed("end"):
            outlast.heartbeat()
            time.sleep(0.02)
    """
    flags = ["--attach", "--nproc-per-node", 2, "--max-restarts", 99]
    run = lab.start(*flags, lab.script(text), env=QUIET)
    lab.wait_for_notes("start", 2)
    assert len(restart_until_preloaded(lab, run, 2)) == 5, run.output
    assert all(note["ranks"] == [note["rank"]] * 3 for note in lab.notes("start"))


@pytest.mark.gpu
@pytest.mark.parametrize(("call", "safe"), [("is_available", True), ("init", False)])
def test_an_import_may_ask_for_a_gpu_and_may_not_start_its_driver(lab, call, safe):
    lab.script("", "site-packages/transformers.py")
    lab.script(f"import torch; torch.cuda.{call}(); value = 1", "site-packages/peft.py")
    lab.script("", "site-packages/trl.py")
    path = f"{lab.folder}/site-packages:{lab.environment['PYTHONPATH']}"
    script = lab.script(SCRIPT.format(between="import torch") + "torch.ones(1).cuda()")
    variables = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    run = lab.start("--attach", "--max-restarts", 99, script, env=variables)
    lab.wait_for_notes("start")
    assert ("peft" in restart_until_preloaded(lab, run)) == safe
