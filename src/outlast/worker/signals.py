"""Stop signals that reach a worker or its loaders directly, as Slurm's do."""

import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_LOADERS = ("torch/utils/data/dataloader.py", "stateful_dataloader/stateful_dataloader.py")
_shielded: int | None = None  # The pid of this process, if it is a loader.
_replaced: dict[signal.Signals, Any] = {}
received: deque[str] = deque(maxlen=8)


@contextlib.contextmanager
def noted() -> Iterator[None]:
    """Records stop signals in ``received``, unless the script has its own handler for them."""
    shield_every_loader()  # A worker fails if a signal kills one of its loaders.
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
    """Gives a signal its default effect, unless the script handles it. For any thread."""
    number = signal.Signals[name]
    if signal.getsignal(number) is _note:
        ctypes.CDLL(None).signal(int(number), None)  # signal.signal works only on the main thread.
        os.kill(os.getpid(), number)


def _note(number: int, _frame: object) -> None:
    received.append(signal.Signals(number).name)


def _restore() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        if signal.getsignal(number) is _note:
            signal.signal(number, handler)


os.register_at_fork(after_in_child=_restore)


@functools.cache
def shield_every_loader() -> None:
    """Makes all future ``DataLoader`` processes ignore stop signals, however they are started."""

    def shield_if_loader() -> None:
        if _starts_loader():
            _shield(os.getppid())

    os.register_at_fork(after_in_child=shield_if_loader)
    _shield_new_interpreters()


def shield_loader() -> None:
    """Makes this loader process ignore stop signals, except a SIGTERM from its own worker."""
    from multiprocessing import parent_process

    worker = parent_process()  # Under ``forkserver`` that is not the process that forked this one.
    _shield((worker and worker.pid) or os.getppid())


def _shield(worker: int) -> None:
    global _shielded
    if _shielded == os.getpid():
        return
    _shielded, parent = os.getpid(), os.getppid()
    for number in _STOP_SIGNALS[1:]:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS[1:])

    def exit_on_workers_signal() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != worker:
            if os.getppid() != parent or not os.path.exists(f"/proc/{worker}"):
                break
        os._exit(0)

    threading.Thread(target=exit_on_workers_signal, daemon=True).start()


def _starts_loader() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename.endswith(_LOADERS) for frame, _ in frames)


def _shield_new_interpreters() -> None:
    """Covers multiprocessing's start methods ``spawn`` and ``forkserver``.

    Every process that multiprocessing starts begins with the stop signals blocked. They stay
    blocked in its fork server and its resource tracker, which loaders depend on and which exit with
    the worker. Any other process first unpickles a call, which shields it if it is a loader and
    unblocks the signals if it is not.
    """
    from multiprocessing import spawn, util

    execute, prepare = util.spawnv_passfds, spawn.get_preparation_data

    def execute_blocked(*arguments: Any) -> int:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            return execute(*arguments)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def prepare_with_call(name: str) -> dict[str, Any]:
        if _starts_loader():
            return prepare(name) | {"outlast": _Call(_shield, os.getpid())}
        unblock = _Call(signal.pthread_sigmask, signal.SIG_UNBLOCK, _STOP_SIGNALS)
        return prepare(name) | {"outlast": unblock}

    vars(util)["spawnv_passfds"] = execute_blocked
    vars(spawn)["get_preparation_data"] = prepare_with_call


class _Call:
    """A function call that runs in the process that unpickles it."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call
