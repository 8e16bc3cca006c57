"""How another thread reads a state's tensors while training goes on."""

import threading
from collections.abc import Callable

from outlast.worker.heartbeat import progress
from outlast.worker.pytorch import gpu
from outlast.worker.state.flat_state import FlatState


class StateLoan:
    """A promise that the tensors of ``flat`` stay unchanged until the reader calls ``release``.

    The lender calls ``wait`` before anything writes to them. A script can still write where the
    lender has no hook, so the reader asks ``is_clean`` after reading, and discards its copy if the
    answer is no.
    """

    def __init__(self, flat: FlatState, is_clean: Callable[[], bool] = lambda: True) -> None:
        self.flat = flat
        self.is_clean = is_clean
        self.ready: gpu.Marks | None = None  # Set if the GPU may be stuck in later work.
        self.awaited = False  # Training is blocked on the reader, which may then use its CPU core.
        self._released = threading.Event()

    def release(self) -> None:
        self._released.set()

    def wait(self) -> None:
        if not self._released.is_set():
            self.awaited = True
            with progress.saving():
                self._released.wait()
