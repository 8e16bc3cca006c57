"""Saves at a stop that finds the script in an evaluation, from a side thread.

The ranks cannot agree on a batch at which to leave a hand-written evaluation: only one may be in
it, while the others wait in a collective of the script's. But each still holds its last commit. So
their side threads vote, on a group of their own. If all hold the same commit, those threads save
it, and the training threads leave at their next call of a module.

A side thread holds the lock from its vote until it knows the result, and a training thread takes
the lock before it gives up a commit. So after a unanimous vote no rank updates its weights, or
begins a save of its own.
"""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook

from outlast.errors import Stop
from outlast.integrations.run import RunClient
from outlast.protocol.values import ExitCode
from outlast.worker.pytorch import gpu

_VOTE_EVERY_S = 0.2
_LEAVE_S = 10.0  # For a training thread. On NCCL, one whose peer has left would wait for ever.


@dataclass(frozen=True, slots=True)
class HeldCommit:
    number: int  # The same on all ranks.
    is_valid: Callable[[], bool]
    save: Callable[[], object]  # It raises ``Stop``.


class EvaluationStop:
    def __init__(self, run: RunClient) -> None:
        self._run = run
        self._group = dist.new_group(backend="gloo") if run.world_size > 1 else None
        self._lock = threading.Lock()
        self._commit: HeldCommit | None = None
        self._is_evaluating = False
        self._taken: HeldCommit | None = None  # The one that the side threads save.
        self._has_failed = False  # The training has, so its peers may never vote.
        self._error: BaseException = Stop()
        self._saved, self._ended = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the training."""
        thread = threading.Thread(target=self._watch, name="outlast-stop", daemon=True)
        thread.start()
        try:
            yield
            self.hold(None)
        except BaseException as error:
            # A peer that has saved and left makes this rank's collective fail.
            self._has_failed = not isinstance(error, Stop)
            if self._taken and error is not self._error:
                self._leave()
            raise
        finally:
            self._commit = None
            self._ended.set()
            thread.join(2 * _VOTE_EVERY_S if self._has_failed else _LEAVE_S)

    def hold(self, commit: HeldCommit | None) -> None:
        """Replaces the commit that may be saved. If the last is being saved, it raises ``Stop``."""
        with self._lock:
            self._commit = commit
        if self._taken:
            self._leave()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around a save on the training thread."""
        commit = self._commit
        self.hold(None)
        yield
        self.hold(commit)

    def _watch(self) -> None:
        while not (self._ended.wait(_VOTE_EVERY_S) or self._run.is_stopping()):
            pass
        gpu.allow_graph_capture()
        with register_module_forward_pre_hook(self._on_forward):
            with contextlib.suppress(RuntimeError):  # A peer has died.
                while not self._has_failed and self._vote():
                    self._ended.wait(_VOTE_EVERY_S)
            if self._taken:
                self._save(self._taken)

    def _vote(self) -> bool:
        """Returns whether to vote again. All ranks end after the same vote."""
        with self._lock:
            commit, is_evaluating, self._is_evaluating = self._commit, self._is_evaluating, False
            own = commit.number if commit else -1, is_evaluating, self._ended.is_set()
            numbers, evaluating, ended = zip(*self._run.gather(own, self._group), strict=True)
            if commit and len(set(numbers)) == 1 and any(evaluating) and not any(ended):
                is_valid = all(self._run.gather(commit.is_valid(), self._group))
                self._taken = commit if is_valid else None
            return not (self._taken or any(ended))

    def _save(self, commit: HeldCommit) -> None:
        self._run.group = self._group
        try:
            commit.save()
        except BaseException as error:
            self._error = error
        self._saved.set()
        if not self._ended.wait(_LEAVE_S):
            has_saved = isinstance(self._error, Stop)
            if not has_saved:
                traceback.print_exception(self._error)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ExitCode.STOPPED if has_saved else ExitCode.FAILED)

    def _on_forward(self, *_: Any) -> None:
        if (
            torch.compiler.is_compiling()
            or threading.current_thread() is not threading.main_thread()
        ):
            return
        self._is_evaluating |= not torch.is_grad_enabled()
        if self._taken:
            self._leave()

    def _leave(self) -> None:
        self._saved.wait()
        raise self._error from None
