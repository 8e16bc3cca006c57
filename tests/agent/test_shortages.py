"""A real cgroup, or a real small disk, is about to be full: the job saves once, and says so."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from outlast.agent import memory
from support.frameworks import QUIET, committed
from support.needs import need, need_namespaces
from support.runs import OUTLAST, SCRIPTS, wait_until

GIB = 2**30


@pytest.fixture
def in_cgroup():
    """A command's prefix that runs it with 2 GiB, in a new cgroup below this process's own."""
    for own in memory._cgroups():
        names = ["memory.limit_in_bytes"] if "/memory" in own else ["memory.max"]
        if Path(own, names[0]).exists() and os.access(own, os.W_OK):
            break
    else:
        need(False, "the right to make a memory cgroup (root)")
    folder = Path(own, f"outlast-test-{os.getpid()}")
    folder.mkdir()
    try:
        limit = folder / names[0]
        need(limit.exists(), "a cgroup that lends its memory controller to its children")
        limit.write_text(str(2 * GIB))
        yield ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"]
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text(), "an empty cgroup")
        folder.rmdir()


@pytest.fixture
def small_disk(tmp_path):
    need_namespaces("--mount")
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "none", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def status(lab, *flags):
    return lab.spawn(*OUTLAST, "status", *flags, lab.run_dir).exits().output


def check_episode(lab, kind, resource, prefix=()):
    flags = ["--nproc-per-node", 2] + ["--attach"] * (kind != "elastic")
    run = lab.start(*flags, SCRIPTS / "hoarder.py", kind, resource, prefix=prefix, env=QUIET)
    (began,) = lab.wait_for_events("shortage_began")
    assert (began["resource"], began["response"]) == (resource, "saving")
    run.wait_for("is about to run out")
    lab.wait_for_events("checkpoint_committed")
    assert [each["resource"] for each in json.loads(status(lab, "--json"))["shortages"]] == [
        resource
    ]
    assert "is about to run out" in status(lab).split("\n\n")[0]
    lab.allow("give back")
    lab.wait_for_events("shortage_ended")
    assert json.loads(status(lab, "--json"))["shortages"] == []
    assert len(committed(lab)) == len(lab.events("shortage_began")) == 1
    run.signal(signal.SIGTERM)
    run.exits(75)
    assert not lab.events("worker_failed")
    assert not lab.events("checkpoint_failed")
    return began


def long(kind):
    return pytest.param(kind, marks=pytest.mark.long)


@pytest.mark.parametrize("kind", ["elastic", long("trainer"), long("lightning")])
def test_a_leak_in_a_cgroup(in_cgroup, lab, kind):
    assert check_episode(lab, kind, "memory", in_cgroup)["total_bytes"] == 2 * GIB


@pytest.mark.parametrize("kind", [long("elastic"), "trainer", long("lightning")])
def test_a_disk_that_fills(small_disk, lab, kind):
    lab.run_dir = small_disk / "run"
    assert check_episode(lab, kind, "disk")["total_bytes"] == 100 * 2**20


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 1000, "memory.current": 990, "memory.stat": "inactive_file 20"},
        {
            "memory.limit_in_bytes": 1000,
            "memory.usage_in_bytes": 990,
            "memory.stat": "inactive_file 1\ntotal_inactive_file 20",
        },
    ],
    ids=["v2", "v1"],
)
def test_an_ancestors_limit_counts_and_its_cache_is_free(monkeypatch, tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    (own := tmp_path / "own").mkdir()
    (own / "memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "_cgroups", lambda: iter([str(own), str(tmp_path)]))
    assert memory.tightest_limit() == (1000, 30)
