"""``make test-gpu``: all ``gpu`` tests and then the GPU benchmark, within one short loan of a GPU.

Each test has a process of its own and a time limit, so that neither a failure nor a hang costs the
others their turn. The report folder gets ``summary.txt``, and ``failures.tar.gz`` with a folder for
each failure: its output, its jobs' consoles and events, NCCL's logs, and after a hang the stacks of
all threads. Both are up to date after each test, in case the loan ends first.
"""

import argparse
import contextlib
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "timeout"]
BENCHMARK = "import sys; sys.path.insert(0, 'benchmarks'); import gpu; gpu.main()"
FIRST = "worker/test_gpu.py"  # Recovery under NCCL must not be what gets no time.
KEPT = ".txt", ".log", ".jsonl"
KEPT_BYTES = 2**17  # Of each file, from its end.


class Report:
    def __init__(self, folder, scratch):
        self._folder, self._failures = folder, scratch / "failures"
        self._lock = threading.Lock()
        self.ok = True
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "failures.tar.gz").unlink(missing_ok=True)
        (folder / "summary.txt").write_text("")

    def say(self, text):
        with self._lock, (self._folder / "summary.txt").open("a") as file:
            print(text, file=file)
            print(text, flush=True)

    def add(self, name, verdict, seconds=0.0, evidence=None):
        self.ok &= verdict in ("passed", "skipped")
        self.say(f"{verdict:8}{seconds:5.0f} s  {name}")
        if verdict in ("failed", "hung"):
            with self._lock:
                self._keep(evidence, self._failures / re.sub(r"\W+", "_", name)[-200:])

    def _keep(self, source, target):
        for path in source.rglob("*"):
            if path.suffix in KEPT and path.is_file():
                kept = target / path.relative_to(source)
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_bytes(path.read_bytes()[-KEPT_BYTES:])
        with tarfile.open(self._folder / "failures.tar.gz", "w:gz") as archive:
            archive.add(self._failures, "failures")


def run(command, folder, limit_s, variables):
    """Returns the verdict and the output."""
    variables = os.environ | variables | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    with (folder / "output.txt").open("wb") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(command, cwd=ROOT, env=variables, **streams)
    try:
        verdict = "failed" if process.wait(limit_s) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "hung"
        _dump_stacks_and_kill(psutil.Process(process.pid))
        process.poll()
    return verdict, (folder / "output.txt").read_text(errors="replace")


def _dump_stacks_and_kill(root):
    """SIGABRT has Python print its stacks. Children go first, as a parent copies their output."""
    levels = [[root]]
    while level := [child for parent in levels[-1] for child in _children(parent)]:
        levels.append(level)
    for level in reversed(levels):
        _signal(level, signal.SIGABRT, signal.SIGCONT)
        time.sleep(0.5)
        # A launcher starts new workers for those that have just ended.
        _signal(
            [new for parent in level for new in _children(parent, recursive=True)], signal.SIGKILL
        )
    _signal([process for level in levels for process in level], signal.SIGKILL)


def _children(process, **options):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.children(**options)
    return []


def _signal(processes, *numbers):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for number in numbers:
                process.send_signal(number)


def collect(options, scratch, report):
    """Only files with such tests are imported: the others need packages that may be absent."""
    files = [
        p for p in options.tests.rglob("test_*.py") if f"mark.{options.marker}" in p.read_text()
    ]
    command = [*PYTEST, "--collect-only", "-q", "-m", options.marker, "-k", options.only]
    command += ["--continue-on-collection-errors", "--rootdir", options.tests, *sorted(files)]
    folder = Path(tempfile.mkdtemp(dir=scratch))
    verdict, output = run(command, folder, options.limit, {})
    if verdict != "passed":
        report.add("collecting the tests", verdict, evidence=folder)
    names = re.findall(r"^\S+\.py::.+$", output, re.MULTILINE)
    return sorted(names, key=lambda name: not name.startswith(FIRST))


def main(options, scratch):
    report, began = Report(options.report, scratch), time.monotonic()

    def attempt(name, command, until_s, limit_s, variables):
        start, folder = time.monotonic(), Path(tempfile.mkdtemp(dir=scratch))
        if (left_s := began + until_s - start) < 1:
            report.add(name, "no time")
            return ""
        variables |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{folder}/nccl-%p.log"}
        variables |= {"PYTEST_ADDOPTS": f"--basetemp={folder}/lab -p no:cacheprovider"}
        verdict, output = run(command, folder, min(limit_s, left_s), variables)
        if verdict == "passed" and re.search(r"^1 skipped", output, re.MULTILINE):
            verdict = "skipped"
        report.add(name, verdict, time.monotonic() - start, folder)
        shutil.rmtree(folder, ignore_errors=True)
        return output

    def test(name):
        # The test must not give up first, since it would end its processes and their stacks.
        variables = {"TEST_COLD": "1", "TEST_PATIENCE_S": str(int(2 * options.limit))}
        command = [*PYTEST, "-q", f"{options.tests}/{name}"]
        attempt(
            name, command, options.seconds - options.benchmark_seconds, options.limit, variables
        )

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(test, collect(options, scratch, report)))
    if options.benchmark_seconds:  # Alone on the GPU, with all the time that is left.
        command = [sys.executable, "-c", options.benchmark]
        output = attempt("the benchmark", command, options.seconds, options.seconds, {})
        report.say("\n".join(line for line in output.splitlines() if line.startswith("|")))
    return report.ok


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--only", default="", help="as pytest's -k")
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=560, help="for everything")
    parser.add_argument("--benchmark-seconds", type=float, default=180, help="kept free of tests")
    parser.add_argument("--limit", type=float, default=150, help="seconds for one test")
    parser.add_argument("--tests", type=Path, default=ROOT / "tests")
    parser.add_argument("--marker", default="gpu")
    parser.add_argument("--benchmark", default=BENCHMARK, help="Python code")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with tempfile.TemporaryDirectory(prefix="outlast-gpu-", ignore_cleanup_errors=True) as scratch:
        sys.exit(0 if main(parser.parse_args(), Path(scratch)) else 1)
