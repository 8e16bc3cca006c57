"""Keeps a training's last whole step at hand, and copies it to the agent when it must."""

import contextlib
import dataclasses
import pickle
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from outlast.core.snapshots import rescue
from outlast.core.snapshots.pacing.pace import SNAPSHOT_MIN_INTERVAL_S, SNAPSHOT_SHARE
from outlast.errors import UsageError
from outlast.integrations.recovery import restoring
from outlast.integrations.recovery.links import RankLinks
from outlast.integrations.recovery.records import RankRecords, Records
from outlast.integrations.recovery.restoring import Contents, Restored, Sharding
from outlast.integrations.recovery.shards import Shards
from outlast.integrations.run import RunClient
from outlast.protocol import local_messages as lm
from outlast.protocol import messages as m
from outlast.protocol.values import StateVersion
from outlast.worker.heartbeat import progress
from outlast.worker.pytorch import gpu, torch_private
from outlast.worker.snapshot import trees
from outlast.worker.snapshot.staging import Stager
from outlast.worker.state.loan import StateLoan
from outlast.worker.state.mutations import MutationDetector

_AMENDMENT_S = 0.5


@dataclasses.dataclass(frozen=True, slots=True)
class _Commit:
    step: int
    build: Callable[[], Any]
    records: Records
    weights: MutationDetector
    ready: gpu.Marks  # The GPU reaches these when the update is done.
    copied_shapes: set[torch.Size]  # Of the weights, if ``build`` gives copies of them.
    capture_shard: Callable[[], Any] | None

    def is_intact(self) -> bool:
        """A callback may change the weights between updates, say to evaluate their average."""
        return not self.weights.changed(wait_for_gpu=False)


class Recovery:
    """Serves one training. Every rank makes the same calls in the same order.

    When a worker fails, the survivors' last commit is copied into their agents' memory, and all
    workers restart. The same copy is also made now and then, in case the survivors are not enough.
    """

    def __init__(self, run: RunClient) -> None:
        """The default process group must exist, unless there is one worker."""
        self._run, self._client = run, run.channel
        self._stager = Stager(self._client)
        self._links = RankLinks(run.rank, run.world_size, run.gather)
        self._records = RankRecords(run.world_size, self._links.gather)
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._shards: Shards | None = None
        self._amender = futures.ThreadPoolExecutor(1, "outlast-amend")
        self._amendment: futures.Future[None] | None = None
        self._changed = threading.Condition()  # Guards what other threads read: the next four.
        self._commit: _Commit | None = None
        self._updating = False
        self._held = False  # A rescue is under way, and the commit must stay.
        self._loan: StateLoan | None = None
        self._snapshot_due = self._has_committed = False
        self._snapshot_step, self._snapshot_at, self._snapshot_cost_s = -1, time.monotonic(), 0.0
        self._interval_s: float | None = None  # Once the coordinator has seen what one costs.
        self._commands: queue.SimpleQueue[lm.ToOwnWorker] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="outlast-rescue", daemon=True).start()
        self._client.on_command = self._on_command
        self._launch = self._client.request(m.RequestRestore(), m.Restore)
        # The run's decisions about bad steps so far, and what ``--guard`` says.
        self.decisions, self.guard_fields = self._launch.decisions, self._launch.guard
        self.masks: dict[str, torch.Size] = {}  # The weights that may have an infinity.

    def restore(self) -> Restored | None:
        """This training's snapshot, if it has one that is newer than its latest checkpoint."""
        return restoring.find(self._run, self._launch)

    def use(self, shards: Shards) -> None:
        """Makes this a sharded training, whose commits hold ``shards`` beside what is built."""
        self._shards = shards

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Around the training. An exception leaves it only once the last commit is safe."""
        hook = register_optimizer_step_pre_hook(self._on_optimizer_step)
        try:
            yield
        except Exception as error:
            if not isinstance(error, UsageError):
                self.await_rescue()
            raise
        finally:
            hook.remove()
            self._run.watch_for_hangs(False)
            self.withdraw()
            self._stager.close()
            self._links.close()
            self._amender.shutdown()
            self._shards = None

    def before_update(self, own: dict[str, Any]) -> None:
        """Call it after the backward pass, before anything changes the weights or the optimizer.

        ``own`` is what only this rank knows of the state at the end of this step, such as its
        random state. It is all-gathered, so a survivor holds a dead rank's too. Each value is
        pickled, and is sent only if it has changed. From here to ``commit`` nothing can be saved.
        """
        self.amend(own)
        self.withdraw(updating=True)

    def amend(self, own: dict[str, Any]) -> None:
        """In place of ``before_update``, to commit a step again without changing its weights."""
        self._await_amendment()
        with self._client.awaiting_peers():
            # A GPU only queues its work. If the gradients' all-reduce is stuck, wait for it here,
            # where the last commit can still be saved.
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()
            self._snapshot_due = self._records.share(own, self._is_time_for_snapshot())

    def highest(self, level: int) -> int:
        """Of what the ranks give, from 0 to 255. It costs far less than ``amend``."""
        return max(self.gather(bytes([level])))[0]

    def gather(self, data: bytes, patience_s: float | None = None) -> list[bytes]:
        """Each rank's. It needs no process group, and so serves while one is stuck."""
        self._await_amendment()
        with self._client.awaiting_peers():
            return self._links.gather(data, patience_s)

    def shared(self, key: str) -> list[Any]:
        """By rank, what each last gave for this key of ``own``."""
        return [pickle.loads(record[key]) for record in self._records.records]

    def withdraw(self, *, updating: bool = False) -> None:
        """Gives up the last commit, once no rescue needs it and no thread reads it.

        It waits for no other rank. With ``updating``, a rescue waits for the next commit.
        """
        with self._changed:
            self._await_release()
            self._commit, self._updating = None, updating
            loan, self._loan = self._loan, None
            self._changed.notify_all()
        if loan is not None:
            began = time.monotonic()
            loan.wait()
            self._snapshot_cost_s += time.monotonic() - began

    def commit(
        self,
        step: int,
        build: Callable[[], Any],
        *,
        copied: bool = False,
        watched: Sequence[torch.Tensor] = (),
        is_last: bool = True,
    ) -> None:
        """The update is done. Until the next ``before_update``, ``build`` may be called.

        It returns the replicated state of ``step`` as any picklable tree with tensors. It may run
        on another thread, in the middle of the next step or of an evaluation, so it must use no
        collective. It may read the live weights, the optimizer's tensors and those in ``watched``.
        Whatever else changes before the next update must have been copied by now. With ``copied``,
        the weights have been too, so the commit stays valid if the live ones change.

        A step may be committed again, say once it is evaluated. A snapshot that is due waits for a
        commit that ``is_last`` as far as the caller knows.
        """
        commit = self._make_commit(step, build, watched, copied=copied)
        self._report(step)
        with self._changed:
            self._await_release()
            self._commit, self._updating = commit, False
            self._changed.notify_all()
            if is_last and self.is_snapshot_due(step) and not self._held:
                self._snapshot_step, self._snapshot_at = step, time.monotonic()
                part = self._launch.rank, self._launch.world_size
                self._stage(commit, m.StageSnapshot(self._version(commit), *part, durable=False))
                self._snapshot_cost_s = time.monotonic() - self._snapshot_at

    def commit_again(self, step: int, own: dict[str, Any], build: Callable[[], Any]) -> None:
        """Like ``amend`` and ``commit``, but it waits for no peer unless a snapshot is due.

        The step's earlier commit counts until a thread has every rank's ``own``.
        """
        if self.is_snapshot_due(step) or self._run.world_size == 1:
            self.amend(own)
            self.commit(step, build)
            return
        self._await_amendment()
        earlier, commit = self._commit, self._make_commit(step, build, (), copied=False)

        def amend() -> None:
            self._records.share(own, False)
            with self._changed:
                if self._commit is earlier and not self._held:
                    self._commit = dataclasses.replace(commit, records=self._records.records)

        self._amendment = self._amender.submit(amend)

    def is_snapshot_due(self, step: int) -> bool:
        """Whether a commit of this step would be copied. All ranks get the same answer."""
        cadence = self._launch.snapshot_every
        due = step % cadence.steps == 0 if cadence and cadence.steps else self._snapshot_due
        return due and step != self._snapshot_step

    def _make_commit(
        self, step: int, build: Callable[[], Any], watched: Sequence[torch.Tensor], *, copied: bool
    ) -> _Commit:
        weights = self._shards.weights() if self._shards else self._trained_weights()
        return _Commit(
            step,
            build,
            self._records.records,
            MutationDetector([*watched] if copied else [*weights, *watched], [], [], aliases=False),
            gpu.mark(weights),
            {weight.shape for weight in weights} if copied else set(),
            self._shards.commit() if self._shards else None,
        )

    def _await_amendment(self) -> None:
        """The links serve one exchange at a time. It raises if a peer has left."""
        if self._amendment is not None:
            with self._client.awaiting_peers():
                self._amendment.result()

    def _give_amendment_time(self) -> None:
        """Before a rescue, and without the lock. It never ends if a peer hangs."""
        if self._amendment is not None:
            futures.wait([self._amendment], _AMENDMENT_S)

    def _is_time_for_snapshot(self) -> bool:
        """By default, snapshots take a small share of the time. Rank 0's answer counts."""
        cadence = self._launch.snapshot_every
        least_s = self._interval_s or SNAPSHOT_MIN_INTERVAL_S * (not self._shards)
        share_s = max(self._snapshot_cost_s / SNAPSHOT_SHARE, least_s)
        return time.monotonic() - self._snapshot_at >= ((cadence and cadence.seconds) or share_s)

    def _report(self, step: int) -> None:
        client = self._client
        if not self._has_committed:
            self._has_committed = True
            client.send(m.ShardHeld(self._shards.place.number if self._shards else 0))
        client.committed_step = self._run.run_step(step)
        if self._run.rank == 0:
            client.time_step(client.committed_step)

    def _on_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizers.add(optimizer)

    def _await_release(self) -> None:
        """A commit that has been offered to a rescue stays. The caller holds the lock."""
        if self._held and self._commit is not None:
            with progress.saving():
                self._changed.wait_for(lambda: not self._held, rescue.LIMIT_S)

    def await_rescue(self) -> None:
        """Has the last commit copied to the agents, since this worker is about to end."""
        self._give_amendment_time()
        with self._changed:
            self._updating, self._held = False, True
            self._changed.notify_all()
            self._offer()
            self._changed.wait_for(lambda: not self._held, rescue.LIMIT_S)
            self._held = False

    def _on_command(self, command: lm.ToOwnWorker) -> None:
        """Runs on the control thread, which must stay free to hear the agent's answers."""
        if isinstance(command, m.QueryState | m.StageSnapshot | lm.StageAlone | m.Release):
            self._commands.put(command)
        elif isinstance(command, m.SnapshotInterval):
            self._interval_s = command.seconds

    def _serve(self) -> None:
        while True:
            command = self._commands.get()
            if isinstance(command, m.QueryState | lm.StageAlone):
                self._give_amendment_time()
            with self._changed:
                self._held = not isinstance(command, m.Release)
                self._changed.notify_all()
                self._changed.wait_for(lambda: not (self._held and self._updating))
                if isinstance(command, m.QueryState):
                    self._offer()
                elif isinstance(command, m.StageSnapshot):
                    self._stage(self._commit, command)
                elif isinstance(command, lm.StageAlone):
                    self._stage_alone()

    def _offer(self) -> None:
        self._stager.finish()  # This rank's part may be the last that a snapshot lacks.
        commit = self._commit
        version = self._version(commit) if commit and commit.is_intact() else None
        shards, ranks = self._shards, self._run.world_size
        replica = m.Replica(self._run.rank, *shards.place) if shards else None
        holds = m.Quiesced(
            "interrupted", version, ranks=ranks, divided=bool(shards), replica=replica
        )
        self._client.send(m.StateOffered(holds))

    def _stage_alone(self) -> None:
        version = self._version(self._commit, lm.ALONE)
        if self._shards:
            self._client.send(m.SnapshotStaged(version, 0, False, "it holds only a shard"))
        else:
            self._stage(self._commit, m.StageSnapshot(version, 0, 1, durable=False))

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
                flat = self._flatten(commit, version)
        except Exception as error:
            self._run.warn(f"a snapshot could not be taken, so a failure may cost more: {error!r}")
            self._client.send(m.SnapshotStaged(version, command.part, False, repr(error)))
            return
        self._stager.finish()
        self._loan = loan = StateLoan(flat, commit.is_intact)
        loan.ready = commit.ready
        self._stager.start(loan, 0, command, "must" if version.copy else "snapshot", flat.kept)

    def _flatten(self, commit: _Commit, version: StateVersion) -> trees.FlatTree:
        shards, flat = self._shards, trees.FlatTree(version.step, self._run.rank, compared=False)
        flat.masks = self.masks
        if shards is None or commit.capture_shard is None:
            contents = Contents(commit.step, commit.build(), commit.records)
            flat.add_shared(
                contents, self._run.training, self._trained_storages(), commit.copied_shapes
            )
            return flat
        replicated = shards.replicated()
        workers = None if shards.is_resizable else self._run.world_size
        sharding = Sharding(shards.kind, shards.place.total, workers, replicated)
        contents = Contents(commit.step, commit.build(), commit.records, sharding)
        weights = [each for each in replicated.values() if isinstance(each, torch.nn.Parameter)]
        flat.add_shared(contents, self._run.training, _storages(weights), ())
        if shards.is_first_replica or version.copy:  # A rescue may have no other replica.
            flat.add_shard(commit.capture_shard(), shards.place.number)
        return flat

    def _trained_weights(self) -> list[torch.Tensor]:
        groups = [group for each in self._optimizers for group in each.param_groups]
        return [weight for group in groups for weight in group["params"]]

    def _trained_storages(self) -> set[int]:
        states = [state for each in self._optimizers for state in each.state.values()]
        return _storages([*self._trained_weights(), *(v for each in states for v in each.values())])


def _storages(values: list[Any]) -> set[int]:
    return {torch_private.storage_id(v) for v in values if isinstance(v, torch.Tensor)} - {0}
