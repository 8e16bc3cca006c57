"""Tells the agent, a few times a second, how far this worker has come."""

import _thread
import atexit
import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Protocol

from msgspec.structs import replace

from outlast.core.failures import root_cause
from outlast.errors import Unreadable, UsageError
from outlast.protocol.messages import Heartbeat
from outlast.protocol.values import ExceptionInfo, ExitCode
from outlast.worker.link import AgentLink
from outlast.worker.whereabouts import StackWatch

HEARTBEAT_INTERVAL_S = 0.25
_TEXT_LIMIT = 32_000
_OUR_FRAMES = os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen runpy>"


class Reporter(Protocol):
    """The part of the worker that knows more about its progress than this module does."""

    def extend_heartbeat(self, beat: Heartbeat) -> Heartbeat:
        """Runs on the heartbeat thread, and must not block."""

    def is_between_steps(self) -> bool:
        """Whether a step's update is done, and the next has not begun. For that thread too."""

    def check_interruption(self) -> None:
        """Runs in each call of ``heartbeat``, and may raise."""


class Progress:
    """Counters that every heartbeat carries."""

    def __init__(self) -> None:
        self.beats = 0  # Any long operation raises it, to show that the worker does not hang.
        # The time spent waiting for saves, and the start of the current wait. They are one
        # attribute so that the heartbeat thread never sees one updated without the other.
        self._saving: tuple[float, float | None] = 0.0, None

    @property
    def saving_s(self) -> float:
        total_s, since = self._saving
        return total_s if since is None else total_s + time.monotonic() - since

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Counts the block as time that training spends waiting for a save."""
        self._saving = self.saving_s, time.monotonic()
        try:
            yield
        finally:
            self._saving = self.saving_s, None


progress = Progress()
_reporter: Reporter | None = None
_reporting_thread = 0
_started_in: int | None = None


def heartbeat() -> None:
    """Marks progress in a long phase with no commit and no collective, such as an evaluation.

    It keeps the job from counting as hung. In an ``@elastic`` function it also raises ``Regroup``
    if the other workers are waiting to regroup.
    """
    progress.beats += 1
    if (reporter := _reporter) is not None:
        reporter.check_interruption()


@contextlib.contextmanager
def reporting(reporter: Reporter) -> Iterator[None]:
    """For the thread that trains."""
    global _reporter, _reporting_thread
    previous, _reporter, _reporting_thread = _reporter, reporter, threading.get_ident()
    try:
        yield
    finally:
        _reporter = previous


def start(link: AgentLink) -> None:
    """Starts the heartbeat thread, once."""
    global _started_in
    if _started_in is not None:
        return
    _started_in = os.getpid()
    busy = threading.Lock()
    main_thread = threading.main_thread().ident
    watch = StackWatch()

    def send_for_ever() -> None:
        while True:
            with busy:
                beat = _measure(main_thread)
                reporter = _reporter
                link.send(_extend(beat, reporter, watch) if reporter else beat)
            time.sleep(HEARTBEAT_INTERVAL_S)

    def stop_sending() -> None:
        # If a thread is inside torch when the interpreter shuts down, the process aborts. Taking
        # the lock for good keeps the heartbeat thread out.
        if os.getpid() == _started_in:
            busy.acquire(timeout=2)

    atexit.register(stop_sending)
    _thread.start_new_thread(send_for_ever, ())  # Hidden from threading.enumerate().


def hasten_rendezvous() -> None:
    if _distributed_is_loaded():
        from outlast.worker.pytorch import patches

        patches.connect_to_store_promptly()


def describe(error: BaseException) -> ExceptionInfo:
    """Summarizes an exception for the coordinator, without Outlast's own outer frames."""
    if isinstance(error, SystemExit):
        return ExceptionInfo(f"SystemExit: {error.code}"[:_TEXT_LIMIT])
    trace = traceback.TracebackException.from_exception(error)
    summary = "".join(trace.format_exception_only()).strip()
    while trace.stack and trace.stack[0].filename.startswith(_OUR_FRAMES) and len(trace.stack) > 1:
        del trace.stack[0]
    text = "".join(trace.format())
    if len(text) > _TEXT_LIMIT:
        text = f"{text[: _TEXT_LIMIT // 2]}\n[...]\n{text[-_TEXT_LIMIT // 2 :]}"
    if isinstance(error, SyntaxError):
        summary = summary.splitlines()[-1]
    refusal = ExitCode.FAILED if isinstance(error, Unreadable) else None
    refusal = ExitCode.USAGE if isinstance(error, UsageError) else refusal
    if refusal:
        where = "".join(f" at {at.filename}, line {at.lineno}," for at in trace.stack[-1:])
        summary = str(error).strip() or f"{type(error).__name__} was raised{where} with no message"
    return ExceptionInfo(_sendable(summary[:2000]), _sendable(text), lost_peer(error), refusal)


def lost_peer(error: BaseException | None) -> bool:
    """Whether a peer's failure caused the error.

    It follows explicit causes only, since an error raised in a ``finally`` block may be the
    script's own bug.
    """
    for _ in range(16):
        if error is None:
            break
        if root_cause.lost_peer("".join(traceback.format_exception_only(error))):
            return True
        error = error.__cause__
    return False


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _measure(main_thread: int | None) -> Heartbeat:
    if not _distributed_is_loaded():
        return Heartbeat(beats=progress.beats, saving_s=progress.saving_s)
    from outlast.worker.pytorch import torch_private

    frame, waiting = sys._current_frames().get(main_thread or 0), False
    while frame is not None and not waiting:
        waiting, frame = frame.f_code.co_filename.endswith("distributed_c10d.py"), frame.f_back
    return Heartbeat(
        beats=progress.beats,
        collectives=torch_private.collectives(),
        waiting=waiting,
        saving_s=progress.saving_s,
    )


def _extend(beat: Heartbeat, reporter: Reporter, watch: StackWatch) -> Heartbeat:
    beat, between_steps = reporter.extend_heartbeat(beat), reporter.is_between_steps()
    frame = sys._current_frames().get(_reporting_thread)
    return replace(beat, whereabouts=watch.look(frame, beat.position, between_steps=between_steps))


def _distributed_is_loaded() -> bool:
    torch = sys.modules.get("torch")
    importing = getattr(getattr(torch, "__spec__", None), "_initializing", False)
    return not importing and "torch.distributed.distributed_c10d" in sys.modules
