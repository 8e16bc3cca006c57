"""Warm launches: the fork server of a launch begins with torch already imported.

Importing torch and its compiler takes 3 s of CPU, and most test jobs then train for a tenth of
that. So each pytest process keeps templates: fork servers that have made those imports and have
paused in ``sitecustomize``, before their first line. A launch goes like this:

1. The template forks twice, so that the new process becomes a child of pytest, a subreaper.
2. That process forks a spare, and then execs the real ``python -m outlast run``. So the agent is a
   fresh interpreter without torch, and the spare is its child.
3. When the agent starts its fork server, the spare takes the arguments, variables and descriptors
   of that call, and goes on into the real fork server's code, which imports Outlast afresh.

The process tree is that of any launch, and Outlast has no code for this. A template holds only
what Outlast would preload for that script. A launch is cold, with nothing changed, if it preloads
nothing, sets a variable that an import reads, or is started in any unusual way.

Three things differ. Warm workers show the template's command line and variables in ``/proc``, they
share its hash seed, and they do not tear torch down when they exit. A test that depends on one of
these passes ``cold=True`` to the lab. ``TEST_COLD=1`` makes every launch cold, as in
``make test-all``.
"""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from outlast.agent.workers.preload import plan_for
from outlast.forkserver.protocol import INTERPRETER, Program
from support.warm.site import handover

_HEAVY = "torch", "numpy.random", "torch._dynamo"
_USUAL_OPTIONS = {"cwd", "env", "stdin", "stdout", "stderr", "start_new_session"}


class Templates:
    """Starts each template when a launch first needs it. They end with this process."""

    def __init__(self):
        self._variables = None
        self._templates = {}
        self._lock = threading.Lock()

    def enable(self, variables):
        """Launches with these variables may be warm. This process must be a subreaper."""
        if not os.environ.get("TEST_COLD"):
            self._variables = dict(variables)

    def includes(self, process):
        """Templates are children of pytest, so a test that lists those must leave them out."""
        return any(process.pid == template.pid for template, _ in self._templates.values())

    def popen(self, command, **options):
        """As ``subprocess.Popen``, but warm where that makes no difference."""
        with self._lock:
            channel = self._choose(command, options)
        if channel is None:
            return subprocess.Popen(command, **options)
        return handover.Popen(channel, command, **options)

    def close(self):
        for process, channel in self._templates.values():
            process.kill()
            process.communicate()
            channel.close()

    def _choose(self, command, options):
        if command[0] == "nsenter" and command[1].startswith("--net="):
            command = command[2:]
        is_launch = command[:4] == [sys.executable, "-m", "outlast", "run"]
        if self._variables is None or not is_launch or options.keys() - _USUAL_OPTIONS:
            return None
        given = options["env"]
        # The agent gives several workers one thread each. If this guess is wrong, the agent's hook
        # sees that the variables differ, and starts a cold fork server.
        several = any(word.startswith("--nproc") for word in command)
        threads = given.get("OMP_NUM_THREADS", "1" if several else None)
        extra = {"OMP_NUM_THREADS": threads} if threads else {}
        variables = self._variables | extra
        if handover.read_by_imports(given | extra) != handover.read_by_imports(variables):
            return None
        if not (modules := _preloaded_modules(command, options["cwd"], given)):
            return None
        if (modules, threads) not in self._templates:
            self._templates[modules, threads] = _start_template(modules, variables)
        return self._templates[modules, threads][1]


def _preloaded_modules(command, cwd, variables):
    """The heavy modules that the agent will have its fork server import."""
    script = next((Path(cwd, word) for word in command if word.endswith(".py")), None)
    if script is None or {"--no-python", "--no-preload"} & set(command):
        return ()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", variables["PYTHONPATH"])
        plan = plan_for(Program("script", [str(script)]), str(script.parent))
    return tuple(name for name in _HEAVY if name in plan.modules)


def _start_template(modules, variables):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            INTERPRETER,
            env=handover.with_role(variables, "template", theirs.fileno(), *modules),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # As a fork server's: sys.stdout remembers that it cannot seek.
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
        )
    assert ours.recv(1), f"the template failed:\n{process.communicate()[0].decode()}"
    return process, ours


templates = Templates()
