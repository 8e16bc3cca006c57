"""Lets a framework's training lose at most one step when a worker fails.

A survivor holds the weights and the optimizer, but not the dead rank's random state. So the ranks
exchange such things just before each update. A rank that has made update n has then received every
rank's record of step n, and one that has not still has all those of step n - 1. Either way, any one
survivor holds a whole state.
"""

import array
import contextlib
import queue
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from outlast.core.snapshots import rescue
from outlast.core.snapshots.schedule import SNAPSHOT_MIN_INTERVAL_S, SNAPSHOT_SHARE
from outlast.errors import UsageError
from outlast.integrations import rank_records
from outlast.integrations.run import RunClient
from outlast.protocol import messages as m
from outlast.protocol.values import StateVersion
from outlast.worker.heartbeat import progress
from outlast.worker.pytorch import gpu, torch_private
from outlast.worker.snapshot import trees
from outlast.worker.snapshot.staging import Stager
from outlast.worker.state.loan import StateLoan
from outlast.worker.state.mutations import MutationDetector

_has_trained = False  # Once this process has, the snapshot that it could restore is out of date.


@dataclass(frozen=True, slots=True)
class _Commit:
    step: int
    build: Callable[[], Any]
    records: rank_records.Records
    weights: MutationDetector
    ready: gpu.Marks  # The GPU reaches these when the update is done.
    copied_shapes: set[torch.Size]  # Of the weights, if ``build`` gives copies of them.

    def is_intact(self) -> bool:
        """A callback may change the weights between updates, say to evaluate their average."""
        return not self.weights.changed(wait_for_gpu=False)


@dataclass(frozen=True, slots=True)
class Restored:
    step: int
    shared: Any  # What ``build`` returned, with its tensors on the CPU.
    ranks: list[dict[str, Any]]  # By old rank: what each gave to ``before_update`` in that step.


class Recovery:
    """Serves one training in which every rank holds the whole model and optimizer, as under DDP.

    When a worker fails, a survivor's last commit is copied into its agent's memory, and all workers
    restart. The same copy is also made now and then, in case no worker survives. Every rank makes
    the same calls in the same order.
    """

    def __init__(self, run: RunClient) -> None:
        """The default process group must exist, unless there is one worker."""
        self._run, self._client = run, run.channel
        self._stager = Stager(self._client)
        self._records = rank_records.RankRecords(run.world_size)
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._changed = threading.Condition()  # Guards what other threads read: the next four.
        self._commit: _Commit | None = None
        self._updating = False
        self._held = False  # A rescue is under way, and the commit must stay.
        self._loan: StateLoan | None = None
        self._snapshot_due = False
        self._snapshot_step, self._snapshot_at, self._snapshot_cost_s = -1, time.monotonic(), 0.0
        self._commands: queue.SimpleQueue[m.ToOwnWorker] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="outlast-rescue", daemon=True).start()
        self._client.on_command = self._on_command
        self._launch = self._client.request(m.RequestRestore(), m.Restore)

    def restore(self) -> Restored | None:
        """The snapshot in memory, if this training has one newer than its latest checkpoint."""
        source, buffers = self._launch.source, self._launch.buffers
        if source is None or _has_trained:
            return None
        if (saved := trees.restore(source, buffers, self._run.training)) is None:
            return None
        step, shared, records = saved
        return Restored(step, shared, [rank_records.loads(record) for record in records])

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Around the training. An exception leaves it only once the last commit is safe."""
        hook = register_optimizer_step_pre_hook(self._on_optimizer_step)
        try:
            yield
        except Exception as error:
            if not isinstance(error, UsageError):
                self._await_rescue()
            raise
        finally:
            hook.remove()
            self._withdraw(updating=False)
            self._stager.close()

    def before_update(self, own: dict[str, Any]) -> None:
        """Call it after the backward pass, before anything changes the weights or the optimizer.

        ``own`` is what only this rank knows of the state at the end of this step, such as its
        random state. It is all-gathered, so a survivor holds a dead rank's too. Each value is
        pickled, and is sent only if it has changed. From here to ``commit`` nothing can be saved.
        """
        # A GPU only queues its work. If the gradients' all-reduce is stuck, wait for it here, where
        # the last commit can still be saved.
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        self._snapshot_due = self._records.share(own, self._is_time_for_snapshot())
        self._withdraw(updating=True)

    def commit(self, step: int, build: Callable[[], Any], *, copied: bool = False) -> None:
        """The update is done. Until the next ``before_update``, ``build`` may be called.

        It returns the replicated state of ``step`` as any picklable tree with tensors. It may run
        on another thread, in the middle of the next step or of an evaluation, so it must use no
        collective. It may read the live weights and the optimizer's tensors. Whatever else changes
        before the next update must have been copied by now. With ``copied``, the weights have been
        too, so the commit stays valid if the live ones change.

        A step may be committed again, after another ``before_update``, say once it is evaluated.
        """
        global _has_trained
        _has_trained = True
        weights = [p for each in self._optimizers for g in each.param_groups for p in g["params"]]
        detector = MutationDetector([] if copied else weights, [], [], aliases=False)
        shapes = {weight.shape for weight in weights if copied}
        commit = _Commit(step, build, self._records.records, detector, gpu.mark(weights), shapes)
        self._client.committed_step = self._run.run_step(step)
        cadence, launch = self._launch.snapshot_every, self._launch
        due = step % cadence.steps == 0 if cadence and cadence.steps else self._snapshot_due
        with self._changed:
            self._commit, self._updating = commit, False
            self._changed.notify_all()
            if due and step != self._snapshot_step and not self._held:
                self._snapshot_step, self._snapshot_at = step, time.monotonic()
                part = launch.rank, launch.world_size
                self._stage(commit, m.StageSnapshot(self._version(commit), *part, durable=False))
                self._snapshot_cost_s = time.monotonic() - self._snapshot_at

    def _is_time_for_snapshot(self) -> bool:
        """By default, snapshots take a small share of the time. Rank 0's answer counts."""
        cadence = self._launch.snapshot_every
        share_s = max(self._snapshot_cost_s / SNAPSHOT_SHARE, SNAPSHOT_MIN_INTERVAL_S)
        return time.monotonic() - self._snapshot_at >= ((cadence and cadence.seconds) or share_s)

    def _on_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizers.add(optimizer)

    def _withdraw(self, *, updating: bool) -> None:
        """Gives up the last commit, once no rescue needs it and no thread reads it."""
        with self._changed:
            if self._held and self._commit is not None:
                with progress.saving():
                    self._changed.wait_for(lambda: not self._held, rescue.LIMIT_S)
            self._commit, self._updating = None, updating
            loan, self._loan = self._loan, None
            self._changed.notify_all()
        if loan is not None:
            began = time.monotonic()
            loan.wait()
            self._snapshot_cost_s += time.monotonic() - began

    def _await_rescue(self) -> None:
        with self._changed:
            self._updating, self._held = False, True
            self._changed.notify_all()
            self._offer()
            self._changed.wait_for(lambda: not self._held, rescue.LIMIT_S)
            self._held = False

    def _on_command(self, command: m.ToOwnWorker) -> None:
        """Runs on the control thread, which must stay free to hear the agent's answers."""
        if isinstance(command, m.QueryState | m.StageSnapshot | m.StageAlone | m.Release):
            self._commands.put(command)

    def _serve(self) -> None:
        while True:
            command = self._commands.get()
            with self._changed:
                self._held = not isinstance(command, m.Release)
                self._changed.notify_all()
                self._changed.wait_for(lambda: not (self._held and self._updating))
                if isinstance(command, m.QueryState):
                    self._offer()
                elif isinstance(command, m.StageSnapshot):
                    self._stage(self._commit, command)
                elif isinstance(command, m.StageAlone):
                    version = self._version(self._commit, m.ALONE)
                    self._stage(self._commit, m.StageSnapshot(version, 0, 1, durable=False))

    def _offer(self) -> None:
        commit = self._commit
        version = self._version(commit) if commit and commit.is_intact() else None
        self._client.send(m.StateOffered(m.Quiesced("interrupted", version)))

    def _version(self, commit: _Commit | None, copy: int = 0) -> StateVersion:
        step = self._run.run_step(commit.step) if commit else 0
        return StateVersion(self._launch.term, self._launch.generation, step, copy)

    def _stage(self, commit: _Commit | None, command: m.StageSnapshot) -> None:
        """Starts the copy. The coordinator or the agent hears how it ends, whatever happens."""
        version = command.version
        try:
            if commit is None or self._version(commit) != version.state or not commit.is_intact():
                raise RuntimeError("the worker no longer holds that step")
            with gpu.side_stream(commit.ready, "snapshot"):
                tree = commit.step, commit.build(), commit.records
                place = self._run.training, version.step, self._launch.rank
                flat = trees.flatten(tree, *place, self._trained_storages(), commit.copied_shapes)
        except Exception as error:
            self._run.warn(f"a snapshot could not be taken, so a failure may cost more: {error!r}")
            self._client.send(m.SnapshotStaged(version, command.part, False, repr(error)))
            return
        self._stager.finish()
        self._loan = loan = StateLoan(flat, commit.is_intact)
        loan.ready = commit.ready
        self._stager.start(loan, 0, command, "must" if version.copy else "snapshot", {})

    def _trained_storages(self) -> set[int]:
        found = []
        for optimizer in self._optimizers:
            found += [weight for group in optimizer.param_groups for weight in group["params"]]
            found += [value for state in optimizer.state.values() for value in state.values()]
        return {torch_private.storage_id(t) for t in found if isinstance(t, torch.Tensor)} - {0}


def random_state() -> dict[str, Any]:
    """Python's, NumPy's and torch's generators, and the current GPU's, as keys for ``own``.

    ``torch.load`` takes them with ``weights_only``.
    """
    python = random.getstate()
    name, keys, *rest = cast(tuple[Any, ...], np.random.get_state())
    state = {
        "random.python": (python[0], array.array("I", python[1]).tobytes(), python[2]),
        "random.numpy": (name, keys.tobytes(), *rest),
        "random.torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["random.cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(saved: dict[str, Any]) -> None:
    """Takes a dict that holds the keys of ``random_state``, and ignores its other keys."""
    version, words, gauss = saved["random.python"]
    random.setstate((version, tuple(array.array("I", words)), gauss))
    name, keys, *rest = saved["random.numpy"]
    np.random.set_state(cast(Any, (name, np.frombuffer(keys, np.uint32), *rest)))
    torch.set_rng_state(saved["random.torch"])
    if "random.cuda" in saved and torch.cuda.is_available():
        torch.cuda.set_rng_state(saved["random.cuda"])
