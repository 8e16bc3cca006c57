"""Decides when a commit of an ``@elastic`` function is staged as a snapshot."""

from outlast.protocol.messages import InitGroup, SnapshotStaged, StageSnapshot, StateRevised
from outlast.protocol.values import StateVersion
from outlast.worker.elastic_client import ElasticClient
from outlast.worker.heartbeat import progress
from outlast.worker.snapshot.staging import Need, Stager
from outlast.worker.state import per_rank, structure
from outlast.worker.state.committed import CommittedState, Phase
from outlast.worker.state.state_fields import StateFields


class CommitSaver:
    """Serves one generation.

    ``on_command`` runs on a thread of its own, and all else on the training thread. The lock of
    the ``CommittedState`` guards what both of them change.
    """

    def __init__(
        self,
        state_fields: StateFields,
        spec: InitGroup,
        client: ElasticClient,
        committed: CommittedState,
        stager: Stager,
        seed: int,
    ) -> None:
        self._fields, self._spec, self._client = state_fields, spec, client
        self._committed, self._stager, self._seed = committed, stager, seed
        self.revised = False  # The commit has been amended since it was last staged.
        self.weights_revised = False  # One of those amendments changed weights.
        self._due: Need | None = None
        self._saved_early = False  # The commit was saved before its post-commit code had ended.
        self._postponed: StageSnapshot | None = None  # A command that waits for that code.

    @property
    def version(self) -> StateVersion:
        flat = self._committed.flat
        return StateVersion(self._spec.term, self._spec.generation, flat.step if flat else 0)

    @property
    def is_due(self) -> bool:
        return self._due is not None

    def on_commit(self) -> None:
        self.revised = self._saved_early = False

    def on_amendment(self, *, changed: bool, weights_revised: bool) -> None:
        self.weights_revised = weights_revised or (self.weights_revised and self.revised)
        self.revised |= changed

    def schedule(self, need: Need) -> None:
        """Has the next ``stage_if_due`` stage the commit.

        It is not staged at once, since the post-commit code may swap other weights in and out
        again. A copy that was running meanwhile would mix the two, and nothing would show it.
        """
        self._due = need

    def stage_if_due(self) -> None:
        need, self._due = self._due, None
        if need is not None:
            self.stage(need)

    def stage(self, need: Need) -> None:
        spec, committed = self._spec, self._committed
        with committed.lock:
            if self._stager.last != self.version and committed.flat is not None:
                structure.check_structure(self._fields, committed.flat)
                self.revised = False
                command = StageSnapshot(
                    self.version, spec.rank, spec.world_size, need != "snapshot"
                )
                own = per_rank.own_fields(self._fields, committed.flat)
                self._stager.start(committed.lend(), self._seed, command, need, own)

    def checkpoint(self) -> bool:
        """Waits until the commit is durable. Returns False if the save failed.

        It raises ``Regroup`` if the group breaks first, because the code after this commit may
        rely on the checkpoint.
        """
        self._due, self._saved_early = None, self._committed.phase is Phase.POST_COMMIT
        with progress.saving():
            self.stage("must")
            succeeded = self._client.await_save_result(self.version).problem is None
        self._saved_early &= succeeded
        return succeeded

    def end_post_commit(self, *, save_changes: bool, can_wait: bool) -> None:
        """Saves the commit again if it was saved before the post-commit code changed it."""
        if self._saved_early:
            self._client.take_save_result(self.version)  # It must not pass for the next save's.
        with self._committed.lock:
            self._committed.end_post_commit()
            postponed, self._postponed = self._postponed, None
        if postponed is not None:
            self.on_command(postponed)
        elif save_changes and self._saved_early:
            self._client.send(StateRevised(self.version, waits=can_wait))
            if can_wait:
                with progress.saving():
                    self._client.await_save_result(self.version)
        self._saved_early = False

    def on_command(self, command: StageSnapshot) -> None:
        committed, wanted = self._committed, command.version
        with committed.lock:
            if self._stager.last == wanted:
                return
            flat, post_commit = committed.flat, committed.phase is Phase.POST_COMMIT
            if self.version != wanted.state or flat is None or not committed.is_clean():
                if wanted.copy or not self._client.plan(wanted.step, "checkpoint"):
                    self._decline(command, "had gone on; pass checkpoint=True on every rank")
                return
            if command.revision and post_commit:
                self._postponed = command
                return
            own = per_rank.own_fields(self._fields, flat)
            if own and command.parts < self._spec.world_size:
                self._decline(command, f"has its own {min(own)}, and another rank's is lost")
                return
            self._due = None
            self._saved_early |= post_commit and not wanted.copy
            self._stager.start(committed.lend(), self._seed, command, "must", own)

    def _decline(self, command: StageSnapshot, why: str) -> None:
        problem = f"rank {self._spec.rank} {why}"
        self._client.send(SnapshotStaged(command.version, command.part, command.durable, problem))
