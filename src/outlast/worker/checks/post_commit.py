"""Finds code that changes the state after a commit, in a loop that has no ``Data``.

In such a loop a step ends at its commit, and after a regroup the function starts again at the top
of the loop. Code between the two would be skipped at every stop, resize and failure.
"""

import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from outlast.errors import StateError
from outlast.worker.fields import kinds
from outlast.worker.state.committed import CommittedState
from outlast.worker.state.state_fields import StateFields

_OURS = os.path.dirname(os.path.dirname(__file__))
_cancel: list[Callable[[], None]] = []


def watch(committed: CommittedState, state_fields: StateFields) -> None:
    """Call it inside a commit. It raises ``StateError`` later, from the script's loop."""

    def check() -> None:
        for name in committed.changed_fields():
            value = state_fields.values[name]
            # A loader may fetch ahead there, and the function's first lines then do so again.
            if kinds.kind_of(value) != "object" or isinstance(value, LRScheduler | GradScaler):
                raise StateError(
                    f"the loop changes State field {name!r} after commit(), and a stop or a failure"
                    " would lose that. Make commit() the last thing in a step"
                )

    _at_end_of_iteration(check)


def _at_end_of_iteration(call: Callable[[], None]) -> None:
    """Calls ``call`` when the loop around the commit repeats, but not if the loop is left.

    It traces the script's frames until then, which is too slow to do in every step.
    """
    if sys.gettrace() is not None:  # A debugger's, say.
        return
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    commit_at: dict[FrameType, int] = {}
    while frame is not None and not frame.f_code.co_filename.startswith(_OURS):
        commit_at[frame] = frame.f_lasti
        frame = frame.f_back

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        repeated = event == "line" and frame.f_lasti <= commit_at[frame]
        if repeated or event == "exception" or (event == "return" and frame is outermost):
            forget()
            if repeated:
                call()
        return frame.f_trace

    def cancel() -> None:
        sys.settrace(None)
        for each in commit_at:
            each.f_trace = None

    for outermost in commit_at:
        outermost.f_trace = trace
    if commit_at:
        _cancel[:] = [cancel]
        sys.settrace(lambda *_: None)


def forget() -> None:
    """Stops watching, because the next step has begun."""
    while _cancel:
        _cancel.pop()()
