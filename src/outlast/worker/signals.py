"""Stop signals that reach a worker or its loaders directly, as Slurm's do."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from typing import Any

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_replaced: dict[signal.Signals, Any] = {}
received: deque[str] = deque(maxlen=8)


@contextlib.contextmanager
def noted() -> Iterator[None]:
    """Notes in ``received`` the stop signals for which the script has no handler of its own."""
    if threading.current_thread() is threading.main_thread():
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                _replaced[number] = signal.signal(number, _note)
    try:
        yield
    finally:
        _restore()


def pass_to_script(name: str) -> None:
    """Raises a signal if the script has a handler of its own for it."""
    handler = signal.getsignal(signal.Signals[name])
    if callable(handler) and handler not in (_note, signal.default_int_handler):
        os.kill(os.getpid(), signal.Signals[name])


def die_unless_handled(name: str) -> None:
    """From any thread: has a signal that would only be noted do what it does by default."""
    number = signal.Signals[name]
    if signal.getsignal(number) is _note:
        ctypes.CDLL(None).signal(int(number), None)  # Python lets only the main thread do this.
        os.kill(os.getpid(), number)


def _note(number: int, _frame: object) -> None:
    received.append(signal.Signals(number).name)


def _restore() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        if signal.getsignal(number) is _note:
            signal.signal(number, handler)


os.register_at_fork(after_in_child=_restore)


def shield_every_loader() -> None:
    """From now on, for the loader processes of any ``DataLoader`` that the script makes itself."""

    def shield_if_loader() -> None:
        frames = traceback.walk_stack(sys._getframe())
        if any(f.f_code.co_filename.endswith("torch/utils/data/dataloader.py") for f, _ in frames):
            shield_loader()

    os.register_at_fork(after_in_child=shield_if_loader)


def shield_loader() -> None:
    """In a loader process: only its own worker can end it, while that lives."""
    parent = os.getppid()
    for number in _STOP_SIGNALS[1:]:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def obey_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent and os.getppid() == parent:
            pass
        os._exit(0)

    threading.Thread(target=obey_parent, daemon=True).start()
