"""Hands a worker's state over if its training thread cannot get out of a broken process group.

An abort may never return, and nothing at all frees a collective of a group that the script made. A
side thread then quiesces in the training thread's place, as ``stuck``. The coordinator has the
state staged, and restarts the worker. A thread that is only slow, in an evaluation say, is left to
finish, since that work would be lost.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

import msgspec
import torch

from outlast.protocol.messages import Heartbeat, Quiesced
from outlast.worker.comm.nccl import Nccl
from outlast.worker.elastic_client import ElasticClient
from outlast.worker.pytorch import gpu

STUCK_S = 5.0
_OWN_GROUP_STUCK_S = 0.5
_STALLED_S = 2.0
_DESCRIBE_S = 10.0

_TORCH, _WORKER = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))
# A thread that stands still in one of these waits for its peers. DDP does in the backward pass.
_WAITS = (
    *(f"{_TORCH}/{path}" for path in ("distributed/", "nn/parallel/", "autograd/graph.py")),
    *(f"{_WORKER}/{path}" for path in ("comm/", "telemetry/step_timer.py")),
)
_PASSED_THROUGH = threading.__file__, f"{_TORCH}/_ops.py"


class Handover:
    def __init__(
        self,
        client: ElasticClient,
        nccl: Nccl,
        describe: Callable[[], Quiesced],
        *,
        own_group: bool,
    ) -> None:
        """For the training thread. ``describe`` runs on another, and may block."""
        self._client, self._nccl, self._describe = client, nccl, describe
        self._own_group = own_group
        self._standstill = _Standstill()
        self._lock = threading.Lock()
        self._turn = 0  # Rises whenever the training thread quiesces or joins a group.
        self._begun_in: int | None = None
        self._back = False

    def quiesce(self, quiesced: Quiesced) -> None:
        with self._lock:
            self._turn, self._back = self._turn + 1, True
            self._client.send(quiesced)

    def on_join(self) -> None:
        with self._lock:
            self._turn, self._back = self._turn + 1, False

    def on_request(self) -> None:
        """The coordinator will wait no longer."""
        self._begin(unless_back=True)

    def watch(self, beat: Heartbeat) -> Heartbeat:
        """Runs on the heartbeat thread."""
        self._standstill.look(beat, self._nccl.device)
        if self._is_stuck():
            self._begin(unless_back=False)
        return msgspec.structs.replace(beat, gpu_stalled=self._standstill.stalled_s > _STALLED_S)

    def _is_stuck(self) -> bool:
        nccl, standstill = self._nccl, self._standstill
        # Until it is aborted, a wait on NCCL is no sign of trouble.
        since = nccl.abort_began_at
        if self._own_group or not nccl.in_use:
            since = self._client.broken_at
        if since is None:
            return False
        since_s = time.monotonic() - since
        patience_s = _OWN_GROUP_STUCK_S if self._own_group else STUCK_S
        if min(since_s, standstill.waiting_s) >= patience_s:
            return True
        # After an abort that has ended, a busy GPU is at the script's own work.
        blocks_stream = self._own_group or nccl.is_aborting
        return blocks_stream and min(since_s, standstill.stalled_s) >= STUCK_S

    def _begin(self, *, unless_back: bool) -> None:
        with self._lock:
            if self._begun_in == self._turn or (unless_back and self._back):
                return
            turn = self._begun_in = self._turn
        threading.Thread(target=self._hand_over, args=(turn,), daemon=True).start()

    def _hand_over(self, turn: int) -> None:
        client = self._client
        client.break_group(client.spec)  # Should the training thread wake, it commits nothing.
        held = [Quiesced("interrupted", own_group=self._own_group)]

        def describe() -> None:
            with contextlib.suppress(RuntimeError):  # The CUDA context is broken.
                held.append(self._describe())

        # If the GPU does not answer either, the worker holds nothing, and must say so.
        describing = threading.Thread(target=describe, daemon=True)
        describing.start()
        describing.join(_DESCRIBE_S)
        with self._lock:
            if turn == self._turn:
                client.send(msgspec.structs.replace(held[-1], stuck=True))


class _Standstill:
    """For how long the thread that made this has stood at one instruction, and why."""

    def __init__(self) -> None:
        self.waiting_s = 0.0  # For its peers.
        self.stalled_s = 0.0  # While its GPU has not got through the work that was queued.
        self._thread = threading.get_ident()
        self._position: object = None
        self._since = 0.0
        self._mark: tuple[torch.cuda.Event, float] | None = None

    def look(self, beat: Heartbeat, device: torch.device | None) -> None:
        frame, now = sys._current_frames().get(self._thread), time.monotonic()
        position = id(frame), frame and frame.f_lasti, beat.beats, beat.collectives
        if position != self._position or device is None:
            self._mark = None
        else:
            # A loop can be at the same instruction at every look, so the GPU is asked as well.
            with contextlib.suppress(RuntimeError):
                if self._mark is None or self._mark[0].query():
                    self._mark = gpu.current_stream(device).record_event(), now
        if position != self._position:
            self._position, self._since = position, now
        self.waiting_s = now - self._since if beat.waiting or _waits_for_peers(frame) else 0
        self.stalled_s = now - self._mark[1] if self._mark else 0


def _waits_for_peers(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_filename in _PASSED_THROUGH:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_WAITS)
