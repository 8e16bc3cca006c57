"""Snapshots for a worker that made its own process group, and has no ``@elastic`` function."""

from outlast.protocol.messages import RequestRestore, Restore, StageSnapshot
from outlast.protocol.values import StateVersion
from outlast.worker.client import AgentClient
from outlast.worker.snapshot.restore import Restorer
from outlast.worker.snapshot.staging import Stager
from outlast.worker.state import per_rank, structure
from outlast.worker.state.container import State, fields_of
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.flattening import flatten
from outlast.worker.state.loan import StateLoan


class SnapshotClient:
    """Keeps a ``State`` in the agents' memory, across restarts of all workers.

    Every rank creates one once the default process group exists, calls ``restore`` once, and then
    calls ``stage`` at the same steps as the others. In a reporting job, ``client`` is the session's
    ``Channel``. Random generators are saved only if they are fields.

    If a field that is not ``PerRank`` turns out to differ between ranks, the coordinator drops that
    snapshot, and in later ones each rank saves its own.
    """

    def __init__(self, client: AgentClient, state: State) -> None:
        self._client, self._fields = client, fields_of(state)
        self._stager = Stager(client)
        self._launch = client.request(RequestRestore(), Restore)
        self._flat: FlatState | None = None
        structure.declare(self._fields, self._launch.rank)

    def restore(self) -> int | None:
        """Loads the newest snapshot and returns its step, or None if there is none."""
        if (source := self._launch.source) is None:
            return None
        step = self._fields.step = source.version.step
        restorer = Restorer(self._fields, self._client, step)
        restorer.restore(source, self._launch.buffers)
        restorer.await_all()
        return step

    def stage(self, step: int) -> None:
        """Returns once this rank's part has been copied, so that the state may change again."""
        launch = self._launch
        structure.check_kinds(self._fields)
        flat = self._flat = flatten(self._fields, step, launch.rank, self._flat)
        structure.check_structure(self._fields, flat)
        per_rank.mark_differing(self._fields, flat, self._client.differing_fields)
        version = StateVersion(launch.term, launch.generation, step)
        command = StageSnapshot(version, launch.rank, launch.world_size, durable=False)
        loan = StateLoan(flat)
        self._stager.start(loan, 0, command, "snapshot", per_rank.own_fields(self._fields, flat))
        loan.wait()

    def close(self) -> None:
        """Returns once the last snapshot has been reported to the coordinator."""
        self._stager.close()
