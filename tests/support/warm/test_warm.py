"""A worker cannot tell a warm launch from a cold one."""

import os

import psutil
import pytest

from support.runs import differences

pytestmark = pytest.mark.skipif(bool(os.environ.get("TEST_COLD")), reason="every launch is cold")

SCRIPT = """
    import atexit, os, signal, sys, threading, traceback
    import psutil, torch
    import kit

    modules = vars(sys)["modules"]  # Naming it outright would turn preloading off.
    kit.note(
        "seen",
        launch=sys.argv[1],
        warm="handover" in modules,
        torch=sorted(name for name in modules if name.startswith("torch")),
        variables=sorted(os.environ),
        path=vars(sys)["path"],
        flags=repr(sys.flags),
        cwd=os.getcwd(),
        fds=psutil.Process().num_fds(),
        threads=[torch.get_num_threads(), threading.active_count()],
        signals=[getattr(signal.getsignal(n), "name", "a function") for n in (2, 13, 15, 17)],
        frames=[frame.name for frame in traceback.extract_stack()],
    )
    unclosed = open(f"{sys.argv[1]}.txt", "w")
    unclosed.write("flushed")
    atexit.register(kit.note, "atexit", launch=sys.argv[1])
    kit.wait_for("end")
"""


def test_a_warm_launch_has_the_processes_and_settings_of_a_cold_one(lab):
    script, seen = lab.script(SCRIPT), {}
    for name in ("cold", "warm"):
        run = lab.start("--nproc-per-node", 2, script, name, run_dir=name, cold=name == "cold")
        note = lab.wait_for_notes("seen", launch=name, rank=0)[0]
        seen[name] = note | {"pid": None, "launch": None}
        (server,) = psutil.Process(run.pid).children()
        assert psutil.Process(note["pid"]).parent() == server
        assert not any("libtorch" in part.path for part in server.parent().memory_maps())
    lab.allow("end")
    for run in lab.runs:
        run.exits()
    assert differences([seen["cold"]], [seen["warm"]]) == [("warm", False, True)]
    assert len(lab.notes("atexit", launch="warm")) == 2
    assert (lab.folder / "warm.txt").read_text() == "flushed"


def test_a_launch_is_cold_if_its_template_had_other_variables(lab):
    """The template is chosen for several workers, who would get ``OMP_NUM_THREADS=1``."""
    lab.allow("end")
    lab.run("--nproc-per-node", 1, lab.script(SCRIPT), "one")
    assert not lab.notes("seen")[0]["warm"]
