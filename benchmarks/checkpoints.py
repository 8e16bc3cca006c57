"""Saving and loading, beside torch's distributed checkpoint (DCP): one worker, 200 tensors."""

import os
import statistics
import sys
import tempfile
import timeit

from common import JOBS, OUTLAST, result_of, row

from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Committed
from outlast.checkpoints.store import catalog_of
from outlast.core.checkpointing import retention
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.values import Score
from outlast.storage.local import LocalStorage

SIZES_GIB = [float(size) for size in os.environ.get("BENCH_GIB", "1,4").split(",")]
LOAD = """
import statistics, sys, time, outlast
load, times = outlast.load, []
for _ in range(6):
    began = time.perf_counter()
    fields = load(sys.argv[1])
    times.append(time.perf_counter() - began)
    del fields
print(statistics.median(times[1:]))
"""
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def ours(run_dir, modes, gib, tensors=200, workers=1):
    flags = ["--run-dir", run_dir, "--reopen", "--keep=1", f"--nproc-per-node={workers}"]
    flags += ["--checkpoint-every=50", "--snapshot-every=1h"]
    return result_of(
        [*OUTLAST, *flags, JOBS / "save_outlast.py", gib, tensors, run_dir, *modes.split()]
    )


def at_size(gib):
    with tempfile.TemporaryDirectory() as folder:
        peers = result_of([sys.executable, JOBS / "save_peers.py", gib, folder])
    with tempfile.TemporaryDirectory() as folder:
        measured = ours(folder, "hidden exposed copy durable", gib)
        load = result_of([sys.executable, "-c", LOAD, folder])
        resume = statistics.median(ours(folder, "resume", gib)["resume"] for _ in range(3))
        export = [*OUTLAST[:-1], "export", folder, f"{folder}/all.safetensors"]
        export_mib = result_of([sys.executable, "-c", PEAK, *export])
    with tempfile.TemporaryDirectory() as folder:
        held = ours(folder, "once once once", gib, workers=2)["held_gib"]
    size = f"{gib:g} GiB"
    row(
        f"{size}: training time lost to a save",
        measured["hidden"],
        "tuned DCP",
        peers["dcp"],
        1 / 4,
    )
    background = "DCP that stages in the background"
    row(f"{size}: the same", measured["hidden"], background, peers["dcp_background"], None)
    row(
        f"{size}: with nothing to hide behind",
        measured["exposed"],
        "a bare copy",
        measured["copy"],
        1.15,
    )
    row(
        f"{size}: until durable",
        measured["durable"],
        "the fastest write and fsync",
        peers["write"],
        1.15,
    )
    row(f"{size}: verified resume, in place", resume, "`dcp.load`, in place", peers["load"], 0.6)
    row(
        f"{size}: `outlast.load`, into new tensors",
        load,
        "`dcp.load`, in place",
        peers["load"],
        None,
    )
    row(f"{size}: buffers on a node of 2 workers", held, "two copies", 2 * gib, 1.01, "GiB")
    row(
        f"{size}: peak memory of `outlast export`", export_mib, "the state", gib * 1024, None, "MiB"
    )


def many_tensors(count):
    """A save until durable, and a resume."""
    with tempfile.TemporaryDirectory() as folder:
        return sum(ours(folder, mode, 0, count)[mode] for mode in ("durable", "resume"))


def long_catalog(count):
    """Reading the catalog, and deciding on retention."""
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(LocalStorage(folder))
        for step in range(count):
            entry = CatalogEntry(
                f"step-{step}", step, "1", f"checkpoints/step-{step}", {"loss": step % 97}
            )
            journal.append(Committed(entry, entry.folder))

        def read():
            fresh = Journal(journal.storage)
            fresh.refresh()
            retention.surplus(catalog_of(fresh), 5, Score("loss", "min"))

        return min(timeit.repeat(read, "import gc; gc.enable()", number=1, repeat=5))


def main():
    for gib in SIZES_GIB:
        at_size(gib)
    row(
        "Saving and resuming 100,000 tensors",
        many_tensors(100_000),
        "10 x 10,000",
        10 * many_tensors(10_000),
        1.5,
    )
    row(
        "A catalog of 10,000 checkpoints",
        long_catalog(10_000),
        "10 x 1,000",
        10 * long_catalog(1000),
        1.5,
    )
