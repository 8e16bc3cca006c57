"""Finding the leader, or becoming it: through the run folder, or etcd if there is one."""

import contextlib
import os
import secrets
import socket
import tempfile
import time
from dataclasses import dataclass, field

import msgspec

from outlast.checkpoints.journal import Fenced, Journal, Leader, Recipe, Resigned, RunFolderGone
from outlast.checkpoints.unlisted import require_own_checkpoints
from outlast.coordinator import recipes
from outlast.coordinator.election.etcd_lease import EtcdLease
from outlast.coordinator.election.lease import Holder, Lease, clock, machine_id
from outlast.coordinator.time_limit import Scheduler
from outlast.core.membership.rendezvous import Succession
from outlast.errors import UsageError
from outlast.net.endpoints import Endpoint
from outlast.net.handshake import Welcome
from outlast.protocol.values import ExitCode, Settings
from outlast.storage.base import open_storage

DEFAULT_ROOT = "outlast-runs"
LEASE_TRUST = 0.8  # The share of its lease for which a leader acts, so that it stops first.


@dataclass(frozen=True, kw_only=True)
class RendezvousConfig:
    """How this node finds its job. With no endpoint, the job is this node alone."""

    endpoint: Endpoint | None = None
    flag: str = "--rdzv-endpoint"  # The one to name in errors.
    etcd: bool = False
    options: dict[str, str] = field(default_factory=dict)
    node_rank: int | None = None
    is_host: bool | None = None
    local_address: str | None = None
    run_dir: str | None = None
    reopen: bool = False
    recipe: Recipe = field(default_factory=Recipe)
    # What a scheduler implies.
    job: str = ""  # Names the job, where its nodes may spell the endpoint differently.
    default_run_dir: str | None = None  # If this node is the first to lead.
    lends_port: bool = True  # The user named the endpoint's port, so rank 0 gets it.
    replaced: bool = False  # A node that leaves is started again, perhaps before it has gone.
    scheduler: Scheduler | None = None


@dataclass(frozen=True, slots=True)
class Over:
    code: ExitCode
    text: str


@dataclass(frozen=True, slots=True)
class LeaderView:
    leader: Leader | None = None  # One of this job that may be alive.
    vacant: bool = False
    waiting_for: str = ""
    over: Over | None = None


class Election:
    """Every method but ``leading`` blocks."""

    def __init__(self, rendezvous: RendezvousConfig, settings: Settings, node: str) -> None:
        self._rendezvous = rendezvous
        self._settings = settings
        self._node = node
        endpoint = rendezvous.endpoint
        self._job = (rendezvous.job or f"{settings.rdzv_id}@{endpoint}") if endpoint else ""
        self._etcd: EtcdLease | None = None
        if rendezvous.etcd and endpoint is not None:
            lease_s = settings.node_timeout_s
            self._etcd = EtcdLease(endpoint, settings.rdzv_id, rendezvous.options, lease_s)
        folder = rendezvous.run_dir or rendezvous.default_run_dir
        self._seat = Lease(open_storage(folder), node) if folder else None
        self._served_term = 0
        self._run_id = ""
        self._trusted_until = 0.0
        self.sees_folder = True
        self.remarks: list[str] = []  # How a launch that this node begins differs from the first.

    @property
    def journal(self) -> Journal:
        assert self._seat is not None
        return self._seat.journal

    @property
    def has_served(self) -> bool:
        return self._served_term > 0

    @property
    def can_replace_leader(self) -> bool:
        return self._etcd is not None or self.sees_folder

    @property
    def waits_for_storage(self) -> bool:
        """Whether the node tries again, for ``--join-timeout``, when the run folder fails."""
        return self._rendezvous.endpoint is not None or self._rendezvous.replaced

    def look(self) -> LeaderView:
        leader = self._etcd.look() if self._etcd else None
        if leader is not None and leader.node == self._node and self._etcd:
            self._etcd.resign()
            leader = None
        if self._seat is None or not self.sees_folder:
            may_stand = self._etcd is not None or not self.has_served
            return LeaderView(leader, vacant=leader is None and may_stand)
        try:
            self.journal.require_same_run()
        except RunFolderGone as gone:
            if self.has_served:
                return LeaderView(over=Over(ExitCode.FAILED, str(gone)))
            self._seat = Lease(self._seat.storage, self._node)  # We were only waiting for it.
        holder, journal = self._seat.look(), self._seat.journal
        if over := self._over(journal):
            return LeaderView(over=over)
        if holder is Holder.NONE or journal.leader is None:
            return LeaderView(leader, vacant=leader is None)
        other = journal.leader
        if self._job and other.job == self._job:
            return LeaderView(leader, vacant=leader is None) if self._etcd else LeaderView(other)
        where = (
            f"{journal.storage.location} is in use by another job (pid {other.pid} on {other.host})"
        )
        if self._rendezvous.replaced and other.host == socket.gethostname():
            return LeaderView(waiting_for=f"{where}, which this node is to replace")
        if holder is Holder.ALIVE:
            raise UsageError(f"--run-dir: {where}. Stop that one, or choose another folder.")
        return LeaderView(
            waiting_for=f"{where}, unless it has died; waiting up to {other.lease_s:g} s"
        )

    def stand(self, address: str, port: int) -> Succession | None:
        """Tries to become the leader. Returns what it succeeds to, or None if a rival won."""
        began = clock()
        former = self._seat.journal.leader if self._seat else None
        run_id = former.run_id if former else self._run_id or _new_run_id(self._settings.rdzv_id)
        leader = Leader(
            run_id=run_id,
            node=self._node,
            host=socket.gethostname(),
            pid=os.getpid(),
            machine=machine_id(),
            job=self._job,
            address=address,
            port=port,
            lease_s=self._settings.node_timeout_s,
            launch=former.launch if former and self.has_served else self._node,
            checkpoint_dir=self._settings.checkpoint_dir,
        )
        if self._etcd is not None and not self._etcd.take(leader):
            return None
        if self._seat is None:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            self._seat = Lease(open_storage(os.path.join(default_root(), name)), self._node)
        if self._etcd is not None:
            self.journal.refresh()
        self.remarks = [] if self.has_served else recipes.remarks(self.journal, self._recipe)
        if not self.has_served:
            leader = msgspec.structs.replace(leader, recipe=self._recipe)
        handed_over = self.journal.resigned is not None
        if not self._seat.take(leader):
            if self._etcd is not None:
                self._etcd.resign()
            return None
        succession: Succession = "handover" if handed_over else "crash"
        succession = succession if self.has_served else "none"
        self._served_term, self._run_id, self.sees_folder = self.journal.term, run_id, True
        self._trusted_until = began + LEASE_TRUST * leader.lease_s
        self.renew()
        return succession

    def follow(self, welcome: Welcome) -> None:
        """Learns the run folder from a leader, and whether this node sees the same one."""
        given = self._rendezvous.run_dir
        if self._seat is None or (not given and self._seat.storage.location != welcome.run_dir):
            self._seat = Lease(open_storage(welcome.run_dir), self._node)
        for patience_s in (0.2, 1.0, None):  # A network file system may show the record late.
            with contextlib.suppress(OSError):
                self.journal.refresh()
            self.sees_folder = self.journal.leaders.get(welcome.term) == welcome.leader
            if self.sees_folder or patience_s is None:
                break
            time.sleep(patience_s)
            self._seat.journal = Journal(self._seat.storage)
        if not self.sees_folder and given and self._seat.storage.location != welcome.run_dir:
            raise UsageError(f"--run-dir is {given} here, and {welcome.run_dir} in the job")
        if self.sees_folder:
            self._seat.storage.hold()
        self._served_term, self._run_id = welcome.term, welcome.run_id

    def renew(self) -> bool:
        """Returns False once deposed. A renewal that fails merely lets the lease run on."""
        assert self._seat is not None
        began = clock()
        seats: list[EtcdLease | Lease] = [self._etcd, self._seat] if self._etcd else [self._seat]
        for seat in seats:
            with contextlib.suppress(OSError):
                if not seat.renew():
                    self._trusted_until = 0
                    return False
                if seat is seats[0]:
                    self._trusted_until = began + LEASE_TRUST * self._settings.node_timeout_s
        return True

    def leading(self) -> bool:
        """Whether no other node can have taken over. A job of one node has no rival to fear."""
        return not self._job or clock() < self._trusted_until

    def resign(self, resigned: Resigned) -> None:
        assert self._seat is not None
        with contextlib.suppress(OSError, Fenced):
            self._seat.resign(resigned)
        if self._etcd is not None:
            self._etcd.resign()

    @property
    def _recipe(self) -> Recipe:
        return recipes.placed(self._rendezvous.recipe, self.journal.storage.location)

    def _barred(self, journal: Journal) -> Over | None:
        """Whether a node that has just started is to run nothing in this folder."""
        if not self._rendezvous.reopen:
            # Other node ranks may have arguments of their own. The recorded ones are rank 0's.
            by_arguments = not self._rendezvous.node_rank
            if refusal := recipes.refusal(journal, self._recipe, by_arguments=by_arguments):
                return Over(ExitCode.USAGE, refusal)
            if journal.finished_at:
                return Over(ExitCode.FINISHED, recipes.finished(journal, self._recipe))
        if journal.recipe is not None and journal.entries:  # This may be a copy of that folder.
            require_own_checkpoints(journal.storage.location, journal.recipe.run_dir)
        return None

    def _over(self, journal: Journal) -> Over | None:
        if not self.has_served:
            return self._barred(journal)
        if journal.resigned is not None and journal.resigned.exit_code is not None:
            return Over(ExitCode(journal.resigned.exit_code), "the job ended without this node")
        if journal.finished_at > self._served_term:
            return Over(ExitCode.FINISHED, "the job has finished")
        return None


def may_use_default_root() -> bool:
    return os.access(DEFAULT_ROOT if os.path.isdir(DEFAULT_ROOT) else ".", os.W_OK)


def default_root() -> str:
    """torchrun needs no writable working folder, so neither does a script that comes from it."""
    if may_use_default_root():
        with contextlib.suppress(OSError):
            os.makedirs(DEFAULT_ROOT, exist_ok=True)
            return os.path.abspath(DEFAULT_ROOT)
    return tempfile.mkdtemp(prefix="outlast-runs-")


def _new_run_id(rdzv_id: str) -> str:
    return secrets.token_hex(8) if rdzv_id == "none" else rdzv_id
