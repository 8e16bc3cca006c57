"""Signalling and killing processes."""

import dataclasses
import os
import signal
import subprocess

from outlast.system import processes
from support.warm import templates


def test_a_recycled_pid_is_never_signalled():
    with subprocess.Popen(["sleep", "1000"]) as newcomer:
        seen = processes.look_up(newcomer.pid)
        earlier_holder = dataclasses.replace(seen, started=seen.started - 1)
        earlier_holder.signal(signal.SIGKILL)
        seen.signal(signal.SIGTERM)
    assert newcomer.returncode == -signal.SIGTERM


def test_a_survivor_is_reported_and_a_zombie_is_not(monkeypatch):
    with subprocess.Popen(["true"]) as zombie, subprocess.Popen(["sleep", "1000"]) as immortal:
        os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
        # Nothing that a test can make withstands SIGKILL, so the signal is what is left out.
        monkeypatch.setattr(processes.Process, "signal", lambda *_: None)
        survivors = processes.kill_below(
            os.getpid(), templates.includes, lambda: None, timeout_s=0.05
        )
        monkeypatch.undo()
        immortal.kill()
    assert [process.pid for process in survivors] == [immortal.pid]
