"""Calls that conda's Python lacks."""

import os
import re
import signal
import subprocess

import pytest

from outlast.system import syscalls
from support.runs import ROOT


def test_a_memfd_has_its_name_and_is_not_inherited():
    with open(syscalls.memfd_create("trial"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:trial")
        assert not os.get_inheritable(file.fileno())


def test_a_pidfd_reaches_its_process_and_no_later_one():
    with subprocess.Popen(["sleep", "1000"]) as child:
        handle = syscalls.pidfd_open(child.pid)
        syscalls.pidfd_send_signal(handle, signal.SIGKILL)
    assert child.returncode == -signal.SIGKILL
    with pytest.raises(ProcessLookupError):
        syscalls.pidfd_send_signal(handle, signal.SIGKILL)
    os.close(handle)


def test_the_source_takes_none_of_them_from_python():
    for path in (ROOT / "src").rglob("*.py"):
        assert not re.search(r"\b(os|signal)\.(memfd_|pidfd_)", path.read_text()), path
