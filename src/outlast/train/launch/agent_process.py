"""Starts a trainer's agent as a subprocess, and collects its result.

The agent cannot run in the trainer's own process, which may have threads and CUDA.
"""

import codecs
import contextlib
import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from typing import IO, TextIO

import msgspec

from outlast.protocol.agent_messages import Dismiss
from outlast.protocol.framing import Frames
from outlast.protocol.values import ExitCode
from outlast.system import processes, syscalls
from outlast.train.launch.payloads import (
    AgentEvent,
    AgentExited,
    AgentSpec,
    FunctionPayload,
    WorkerException,
)

_ABORT_S = 10.0


@dataclass(frozen=True)
class AgentResult:
    dismiss: Dismiss
    exceptions: list[WorkerException] = field(default_factory=list)
    value: bytes = b""  # Rank 0's return value, pickled, if rank 0 ran on this node.


class AgentProcess:
    """The kernel kills the agent when the thread that created this object ends."""

    def __init__(self, spec: AgentSpec, work: FunctionPayload) -> None:
        self._files = contextlib.ExitStack()
        contents = msgspec.msgpack.encode(spec), msgspec.msgpack.encode(work), b"", b""
        files = [self._memory_file(data) for data in contents]
        self._events_file, self._value_file = files[2:]
        self._frames: Frames[AgentEvent] = Frames(AgentEvent)
        self._events: list[AgentEvent] = []
        paths = [f"/proc/{processes.own_pid()}/fd/{file.fileno()}" for file in files]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PET_")}
        # A notebook shows what goes through sys.stdout, and not what goes to the descriptor.
        streams = (sys.stdout, sys.__stdout__), (sys.stderr, sys.__stderr__)
        stdout, stderr = (None if now is real else subprocess.PIPE for now, real in streams)
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "outlast.train.launch.agent_main",
                str(os.getpid()),
                *paths,
            ],
            env=inherited | spec.environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        pipes = (self._process.stdout, sys.stdout), (self._process.stderr, sys.stderr)
        self._relays = [
            threading.Thread(target=_relay, args=pair, daemon=True) for pair in pipes if pair[0]
        ]
        for relay in self._relays:
            relay.start()

    def stop(self, *, whole_job: bool = False) -> None:
        """Asks this node to leave, or the job to stop, after a checkpoint."""
        self._process.send_signal(signal.SIGUSR1 if whole_job else signal.SIGTERM)

    def events(self) -> list[AgentEvent]:
        """All the events that the agent and its workers have posted so far."""
        self._frames.feed(self._events_file.read())
        self._events += iter(self._frames.pop, None)
        return self._events

    def wait(self, timeout_s: float | None = None) -> AgentResult | None:
        try:
            status = self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None
        events = self.events()
        lost = Dismiss(ExitCode.FAILED, f"the agent's process ended with status {status}")
        if status == -signal.SIGTERM:
            lost = Dismiss(ExitCode.STOPPED, "stopped on request, before it had begun")
        dismiss = next((item.dismiss for item in events if isinstance(item, AgentExited)), lost)
        return AgentResult(
            dismiss, [n for n in events if isinstance(n, WorkerException)], self._value_file.read()
        )

    def close(self) -> None:
        """Kills what still runs, without saving."""
        try:
            self._process.send_signal(signal.SIGINT)
            self._process.wait(_ABORT_S)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            self._process.kill()  # Its fork server ends the rest.
            self._process.wait()
        for relay in self._relays:
            relay.join(_ABORT_S)
        self._files.close()

    def _memory_file(self, data: bytes) -> IO[bytes]:
        fd = syscalls.memfd_create("outlast-payload")
        file = self._files.enter_context(open(fd, "r+b"))  # noqa: SIM115
        file.write(data)
        file.seek(0)
        return file


def _relay(pipe: IO[bytes], stream: TextIO) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with pipe:
        while data := os.read(pipe.fileno(), 2**16):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.write(decoder.decode(data))
                stream.flush()
