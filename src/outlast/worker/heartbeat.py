"""Tells the agent, a few times a second, how far this worker has come."""

import _thread
import atexit
import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from outlast.core.failures import root_cause
from outlast.errors import Unreadable, UsageError
from outlast.protocol.messages import Heartbeat
from outlast.protocol.values import ExceptionInfo, ExitCode
from outlast.worker.link import AgentLink

PULSE_EVERY_S = 0.25
_TEXT_LIMIT = 32_000
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen runpy>"


class HeartbeatSource:
    def __init__(self) -> None:
        self.beats = 0
        self._saving: tuple[float, float | None] = 0.0, None  # The total, and since when now.
        # An @elastic function sets these two.
        self.enrich: Callable[[Heartbeat], Heartbeat] | None = None
        self.on_heartbeat: Callable[[], None] | None = None

    @property
    def saving_s(self) -> float:
        total_s, since = self._saving
        return total_s if since is None else total_s + time.monotonic() - since

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Training waits for a checkpoint meanwhile."""
        self._saving = self.saving_s, time.monotonic()
        try:
            yield
        finally:
            self._saving = self.saving_s, None


vitals = HeartbeatSource()
_started_in: int | None = None


def heartbeat() -> None:
    """Marks progress in a long phase with no commit and no collective, such as an evaluation.

    It keeps the job from counting as hung. In an ``@elastic`` function it also raises ``Regroup``
    if the other workers are waiting to regroup.
    """
    vitals.beats += 1
    if vitals.on_heartbeat is not None:
        vitals.on_heartbeat()


def start(link: AgentLink) -> None:
    global _started_in
    if _started_in is not None:
        return
    _started_in = os.getpid()
    busy = threading.Lock()
    main_thread = threading.main_thread().ident

    def pulse_for_ever() -> None:
        while True:
            with busy:
                pulse = _take_pulse(main_thread)
                link.send(vitals.enrich(pulse) if vitals.enrich else pulse)
            time.sleep(PULSE_EVERY_S)

    def silence() -> None:
        # A thread that is inside torch when the interpreter ends aborts the process.
        if os.getpid() == _started_in:
            busy.acquire(timeout=2)

    atexit.register(silence)
    _thread.start_new_thread(pulse_for_ever, ())  # Not one that threading.enumerate() shows.


def hasten_rendezvous() -> None:
    if _distributed_is_loaded():
        from outlast.worker.comm import torch_private

        torch_private.connect_to_store_promptly()


def describe(error: BaseException) -> ExceptionInfo:
    if isinstance(error, SystemExit):
        return ExceptionInfo(f"SystemExit: {error.code}"[:_TEXT_LIMIT])
    whole = traceback.TracebackException.from_exception(error)
    summary = "".join(whole.format_exception_only()).strip()
    while whole.stack and whole.stack[0].filename.startswith(_OURS) and len(whole.stack) > 1:
        del whole.stack[0]
    text = "".join(whole.format())
    if len(text) > _TEXT_LIMIT:
        text = f"{text[: _TEXT_LIMIT // 2]}\n[...]\n{text[-_TEXT_LIMIT // 2 :]}"
    if isinstance(error, SyntaxError):
        summary = summary.splitlines()[-1]
    refusal = ExitCode.FAILED if isinstance(error, Unreadable) else None
    refusal = ExitCode.USAGE if isinstance(error, UsageError) else refusal
    if refusal:
        where = "".join(f" at {at.filename}, line {at.lineno}," for at in whole.stack[-1:])
        summary = str(error).strip() or f"{type(error).__name__} was raised{where} with no message"
    return ExceptionInfo(_sendable(summary[:2000]), _sendable(text), lost_peer(error), refusal)


def lost_peer(error: BaseException | None) -> bool:
    """Follows explicit causes only: an error in a ``finally`` block may be the script's own."""
    for _ in range(16):
        if error is None:
            break
        if root_cause.lost_peer("".join(traceback.format_exception_only(error))):
            return True
        error = error.__cause__
    return False


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _take_pulse(main_thread: int | None) -> Heartbeat:
    if not _distributed_is_loaded():
        return Heartbeat(beats=vitals.beats, saving_s=vitals.saving_s)
    from outlast.worker.comm import torch_private

    frame, waiting = sys._current_frames().get(main_thread or 0), False
    while frame is not None and not waiting:
        waiting, frame = frame.f_code.co_filename.endswith("distributed_c10d.py"), frame.f_back
    return Heartbeat(
        beats=vitals.beats,
        collectives=torch_private.collectives(),
        waiting=waiting,
        saving_s=vitals.saving_s,
    )


def _distributed_is_loaded() -> bool:
    torch = sys.modules.get("torch")
    importing = getattr(getattr(torch, "__spec__", None), "_initializing", False)
    return not importing and "torch.distributed.distributed_c10d" in sys.modules
