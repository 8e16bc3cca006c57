"""``outlast verify`` beside a plain read of the same files, both with nothing cached."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import JOBS, OUTLAST, result_of, row

SIZE_GIB = float(os.environ.get("BENCH_GIB", "4").split(",")[-1])
FOREIGN = """
import sys, warnings, torch, torch.distributed.checkpoint as dcp
warnings.simplefilter("ignore")
kind, gib, folder = sys.argv[1:]
state = {f"t{n}": torch.rand(int(float(gib) * 2**28 / 200)) for n in range(200)}
dcp.save(state, checkpoint_id=folder) if kind == "dcp" else torch.save(state, f"{folder}/all.pt")
print(0)
"""
READ = """
import sys
buffer = bytearray(4 * 2**20)
for path in sys.argv[1:]:
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
"""


def uncached(command, files):
    """The whole process's time in seconds, and its peak memory in MiB."""
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def compare(name, folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    verify, read = [*OUTLAST[:-1], "verify", folder], [sys.executable, "-c", READ, *files]
    rounds = [(*uncached(verify, files), uncached(read, files)[0]) for _ in range(3)]
    ours_s, peak_mib, read_s = zip(*rounds, strict=True)
    what = f"{SIZE_GIB:g} GiB: verifying {name}"
    row(what, statistics.median(ours_s), "a plain read", statistics.median(read_s), 1.3)
    row(f"{what}, peak memory", max(peak_mib), "the limit", 200, 1, "MiB")


def main():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--run-dir", folder, "--checkpoint-every=50", "--snapshot-every=1h"]
        result_of([*OUTLAST, *flags, JOBS / "save_outlast.py", SIZE_GIB, 200, folder, "once"])
        compare("our own", max(Path(folder, "checkpoints").iterdir()))
    for name, kind in (("a DCP", "dcp"), ("a `torch.save` file", "torch")):
        with tempfile.TemporaryDirectory() as folder:
            result_of([sys.executable, "-c", FOREIGN, kind, SIZE_GIB, folder])
            compare(name, folder)
