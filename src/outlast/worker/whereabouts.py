"""Watches the training thread's stack while the worker makes no progress."""

import dis
import functools
import itertools
import os
from collections import deque
from types import CodeType, FrameType

from outlast.protocol.hangs import DATA_PLACES, Place, Whereabouts
from outlast.worker.pytorch import places

_RECENT_LOOKS = 20  # Five seconds of heartbeats.
_FEW_INSTRUCTIONS = 3  # A loop that only waits is found at no more than these.
_OUTLAST = os.path.dirname(os.path.dirname(__file__)) + os.sep


class StackWatch:
    def __init__(self) -> None:
        self._position: object = None
        self._seen: set[tuple[CodeType, int]] = set()
        self._recent: deque[tuple[CodeType, int]] = deque(maxlen=_RECENT_LOOKS)

    def look(
        self, frame: FrameType | None, position: object, *, between_steps: bool
    ) -> Whereabouts | None:
        """None if the ``position`` has changed since the last look."""
        if position != self._position or frame is None:
            self._position = position
            self._seen.clear()
            self._recent.clear()
            return None
        self._recent.append((frame.f_code, frame.f_lasti))
        self._seen.add(self._recent[-1])
        # The thread gives up the GIL inside a call that does real work. It is found at its loop's
        # jump only if the interpreter has had to take the GIL from it there.
        jumps = sum(offset in _while_jumps(code) for code, offset in self._recent)
        lately = len(set(self._recent))
        spinning = lately <= _FEW_INSTRUCTIONS and 4 * jumps >= len(self._recent)
        moving = lately > 1 and len(self._seen) > _FEW_INSTRUCTIONS and not spinning
        return Whereabouts(_place(frame, between_steps), moving, spinning)


def _place(innermost: FrameType, between_steps: bool) -> Place:
    """An evaluation that waits for its data is still an evaluation."""
    frame: FrameType | None = innermost
    loading: Place | None = None
    while frame is not None:
        place = places.place_of(frame.f_code)
        if place == "evaluation" and frame.f_code.co_filename.startswith(_OUTLAST):
            place = None  # Such a function of Outlast's may run a step's closure.
        if place in DATA_PLACES:
            loading = loading or place
        elif place:
            return place
        # In a loop without ``Data``, only the source shows that this code follows the commit.
        commit = _last_commit(frame.f_code)
        between_steps |= commit is not None and frame.f_lasti > commit
        frame = frame.f_back
    return loading or ("between steps" if between_steps else "step")


@functools.lru_cache(maxsize=256)
def _while_jumps(code: CodeType) -> frozenset[int]:
    """The offsets of the jumps back to a loop's start. A ``for`` loop has an end, so is work."""
    instructions = list(dis.get_instructions(code))
    fors = {
        before.offset if before.opname == "EXTENDED_ARG" else each.offset
        for before, each in itertools.pairwise(instructions)
        if each.opname == "FOR_ITER"
    }
    jumps = (each for each in instructions if "JUMP_BACKWARD" in each.opname)
    return frozenset(each.offset for each in jumps if each.argval not in fors)


@functools.lru_cache(maxsize=256)
def _last_commit(code: CodeType) -> int | None:
    if "commit" not in code.co_names or code.co_filename.startswith(_OUTLAST):
        return None
    uses = (each.offset for each in dis.get_instructions(code) if each.argval == "commit")
    return max(uses, default=None)
