"""Real ``outlast run`` processes, in a scratch folder."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from support.warm import templates

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests" / "scripts"
OUTLAST = [sys.executable, "-m", "outlast"]
PATIENCE_S = int(os.environ.get("TEST_PATIENCE_S", 150))
_NOT_INHERITED = (
    *("GLOO_", "PET_", "OMP_", "SLURM_", "KUBERNETES_", "JOB_COMPLETION_"),
    "TORCHINDUCTOR_CACHE_DIR",  # torch sets it in pytest's own process.
    "PYTHONDONTWRITEBYTECODE",  # Every launch would compile torch again.
)


def wait_until(condition, what, timeout_s=PATIENCE_S):
    """Returns the condition's first true value. ``what`` may be a function."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out: {what() if callable(what) else what}"
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    """A port below the kernel's ephemeral range, so that no connection takes it meanwhile."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 20_000
        with socket.socket() as trial:
            try:
                trial.bind(("", port))
            except OSError:
                continue
        return port


def read_lines(path):
    """The whole lines of a JSON-lines file that may be growing."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def matching(records, **fields):
    return [r for r in records if all(r.get(key) == value for key, value in fields.items())]


def differences(ours, theirs):
    """The entries in which two lists of dicts differ, so that no whole environment is printed."""
    return [
        (key, one.get(key), other.get(key))
        for one, other in zip(ours, theirs, strict=True)
        for key in one | other
        if one.get(key) != other.get(key)
    ]


class Run:
    """A process that a test has started, with its output in a file."""

    def __init__(self, command, log, cold=False, **options):
        """With ``cold``, a launch imports torch itself: see ``support.warm``."""
        self.log = log
        popen = subprocess.Popen if cold else templates.popen
        with log.open("wb") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file} | options
            self.process = popen([str(word) for word in command], **options)
        self.pid = self.process.pid

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def said(self):
        """The lines that Outlast itself printed, without their prefix."""
        return [line[9:] for line in self.output.splitlines() if line.startswith("outlast: ")]

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def signal(self, number):
        self.process.send_signal(number)

    def wait_for(self, text):
        def seen():
            ended = self.process.poll() is not None
            assert text in self.output or not ended, f"it ended without {text!r}:\n{self.output}"
            return text in self.output

        wait_until(seen, lambda: f"no {text!r} in:\n{self.output}")

    def exits(self, code=0):
        wait_until(lambda: self.process.poll() is not None, lambda: f"no exit:\n{self.output}")
        assert self.process.returncode == code, self.output
        return self


class Lab:
    """A test's scratch folder, with its scripts, its run folder and the processes started there.

    Scripts tell the test what they did with ``kit.note``, which ``notes`` reads.
    """

    def __init__(self, folder):
        self.folder = folder
        self.run_dir = folder / "run"
        self.runs = []
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        self.environment = inherited | {
            "PYTHONPATH": f"{SCRIPTS}:{SCRIPTS}/frameworks:{SCRIPTS}/no_torch",
            "LAB": str(folder),
            "HOME": str(folder),
            "OUTLAST_TOKEN": "a token for tests",
            "CUDA_VISIBLE_DEVICES": "",
        }

    def script(self, text, name="script.py"):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def spawn(self, *command, env=None, **options):
        """Starts any command. ``env`` adds variables, and removes those whose value is None."""
        merged = {k: v for k, v in (self.environment | (env or {})).items() if v is not None}
        log = self.folder / f"console-{len(self.runs)}.txt"
        self.runs.append(Run(command, log, env=merged, **{"cwd": self.folder} | options))
        return self.runs[-1]

    def start(self, *arguments, run_dir=True, prefix=(), **options):
        """Starts ``outlast run``. ``prefix`` is a command that runs it, such as ``nsenter``."""
        folder = self.run_dir if run_dir is True else run_dir
        flags = ["--run-dir", folder] if folder else []
        return self.spawn(*prefix, *OUTLAST, "run", *flags, *arguments, **options)

    def run(self, *arguments, code=0, **options):
        """Runs ``outlast run`` to its end, and checks the exit code."""
        return self.start(*arguments, **options).exits(code)

    def notes(self, what=None, **fields):
        return matching(read_lines(self.folder / "notes.jsonl"), **fields, **_named("what", what))

    def wait_for_notes(self, what, count=1, **fields):
        def found():
            ended = all(run.process.poll() is not None for run in self.runs)
            notes = self.notes(what, **fields)
            assert len(notes) >= count or not ended, f"all ended before {what}:\n{self.consoles()}"
            return len(notes) >= count and notes

        return wait_until(found, lambda: f"fewer than {count} of {what}:\n{self.consoles()}")

    def events(self, event=None, **fields):
        return matching(
            read_lines(self.run_dir / "events.jsonl"), **fields, **_named("event", event)
        )

    def wait_for_events(self, event, count=1, **fields):
        wait_until(
            lambda: len(self.events(event, **fields)) >= count,
            lambda: f"fewer than {count} of {event} {fields}:\n{self.consoles()}",
        )
        return self.events(event, **fields)

    def checkpoints(self):
        folder = self.run_dir / "checkpoints"
        return sorted(os.listdir(folder)) if folder.exists() else []

    def allow(self, name):
        """Lets the scripts past ``kit.wait_for(name)``."""
        (self.folder / f"{name}.flag").touch()

    def consoles(self):
        return "\n-----\n".join(run.output[-6000:] for run in self.runs)


def _named(key, value):
    return {} if value is None else {key: value}
