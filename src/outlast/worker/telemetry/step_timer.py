"""Measures a rank's own speed: its steps per second, without the time it waits for other ranks."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from outlast.worker.pytorch import patches, torch_private

_WINDOW_STEPS = 50
_FLOOR_S = 0.005  # Shorter steps differ by scheduling noise, and not by the ranks' speed.

Mark = Any  # A time, or on a GPU an event in its queue.


class StepTimer:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Mark] = []  # The step's start, then the start and end of each wait.
        self._ended: deque[list[Mark]] = deque(maxlen=_WINDOW_STEPS)
        self._own_s: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._thread = threading.get_ident()
        self._warm = False

    def begin_step(self) -> None:
        self._marks = [self._mark()]

    def end_step(self) -> None:
        # The first step is left out, since it is slow on a replacement but not on its peers.
        if self._warm and len(self._marks) % 2:
            self._ended.append([*self._marks, self._mark()])
        self._warm, self._marks = True, []

    def _toggle_wait(self) -> None:
        """A wait begins or ends."""
        if 0 < len(self._marks) < 10_000:
            self._marks.append(self._mark())

    def waiting(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a call so that its time counts as waiting."""

        @functools.wraps(call)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread or len(self._marks) % 2 == 0:
                return call(*args, **kwargs)
            self._toggle_wait()
            try:
                return call(*args, **kwargs)
            finally:
                self._toggle_wait()

        return timed

    def watch_ddp(self, wrapper: torch.nn.Module) -> Any:
        """Times DDP's wait at the end of a backward pass. Returns the hook's handle."""

        # This callback is queued before DDP's own, and the one that it queues runs after DDP's.
        def before_wait() -> None:
            self._toggle_wait()
            torch_private.after_backward(self._toggle_wait)

        patches.around_buffer_sync(wrapper, self.waiting)
        last = [parameter for parameter in wrapper.parameters() if parameter.requires_grad][-1]
        return last.register_post_accumulate_grad_hook(
            lambda _: torch_private.after_backward(before_wait)
        )

    def rate(self) -> float | None:
        """Steps per second, or None before the second step. It runs on the heartbeat thread."""
        while self._ended and (not self._on_gpu or self._ended[0][-1].query()):
            marks = self._ended.popleft()
            spans = zip(marks[::2], marks[1::2], strict=True)
            self._own_s.append(
                sum(a.elapsed_time(b) / 1000 if self._on_gpu else b - a for a, b in spans)
            )
        if not self._own_s:
            return None
        return 1 / max(sum(self._own_s) / len(self._own_s), _FLOOR_S)

    def _mark(self) -> Mark:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
