import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import time
from unittest import mock

import pytest
from hypothesis import settings

from outlast.system import processes
from support.environments.cluster import Cluster, Hosts
from support.runs import Lab
from support.warm import templates

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# From Python 3.14 on, the default starts a server that would outlive its test.
multiprocessing.set_start_method("fork")
processes.adopt_orphans()  # A leaked process then stays our descendant, and is found.
# A shell's background job ignores these two signals, and the launches would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)

# These mostly wait. They go first, so that the suite does not end with one core idle for them.
_FIRST = "test_soak.py", "test_slurm.py"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking torch's objects, now and in every later test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in _FIRST)
    if not shutil.which("nvidia-smi"):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="this machine has no CUDA device"))


@pytest.fixture(autouse=True, scope="session")
def _warm_launches(tmp_path_factory):
    templates.enable(Lab(tmp_path_factory.mktemp("templates")).environment)
    yield
    templates.close()


@pytest.fixture(autouse=True)
def _no_leaked_process():
    def reap():
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    yield
    deadline = time.monotonic() + 2  # A fork server may take this long once its agent is killed.
    while leaked := processes.Walk(os.getpid(), templates.includes).found:
        if time.monotonic() > deadline:
            break
        time.sleep(0.01)
    names = [f"{process.pid} {process.command()}" for process in leaked]
    processes.kill_below(os.getpid(), templates.includes, reap)
    assert not names, f"leaked processes: {names}"


@pytest.fixture(autouse=True)
def _no_leaked_variable():
    """Training in this process sets variables, which a later test's launches would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    running = [run.process for run in lab.runs if run.process.poll() is None]
    for process in running:
        process.kill()
        process.wait()
    assert not running, f"still running: {[process.args for process in running]}"


@pytest.fixture
def cluster(lab):
    return Cluster(lab)


@pytest.fixture
def network(lab):
    """A cluster whose nodes, a to d, each have an address of their own."""
    hosts = Hosts("abcd")
    yield Cluster(lab, hosts)
    hosts.close()


@pytest.fixture
def notebook(lab, monkeypatch):
    """A lab whose trainers run from the test's own process."""
    monkeypatch.chdir(lab.folder)
    for name in ("LAB", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, lab.environment[name])
    return lab
