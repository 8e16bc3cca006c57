"""How a node finds the leader, which is the coordinator, or takes over from it.

Every node that has no coordinator polls ``Election.observe``. A standby may take over when the
leader has resigned, or when the standby has seen no renewal for one lease period (see ``lease``).
It then calls ``campaign``, which appends a ``Leader`` record to the journal. Only one node can
create that record, and the record also fences the former leader. With etcd, a node must win etcd's
lease first. The winner runs ``coordinator.server``, and the others connect to it.

The polling loop is in ``agent/coordinator_client.py``. ``core/membership/failover.py`` then pieces
the job together from the nodes that join.
"""

import contextlib
import os
import secrets
import socket
import time
from dataclasses import dataclass

import msgspec

from outlast.checkpoints import rewinds
from outlast.checkpoints.journal.log import Fenced, Journal, RunFolderGone
from outlast.checkpoints.journal.records import LaunchCommand, Leader, Resigned
from outlast.checkpoints.unlisted import require_own_checkpoints
from outlast.coordinator import launch_command
from outlast.coordinator.election.config import RendezvousConfig, default_root
from outlast.coordinator.election.etcd_lease import EtcdLease
from outlast.coordinator.election.lease import Lease, LeaseState, clock, machine_id, patience_s
from outlast.core.membership.failover import Succession
from outlast.errors import UsageError, describe
from outlast.net.handshake import Welcome
from outlast.protocol.values import ExitCode, Settings
from outlast.storage.base import PATIENCE_S, Unavailable
from outlast.storage.factory import open_storage

# A leader acts for only this share of its lease, so that it stops before a standby takes over.
LEASE_TRUST = 0.8


@dataclass(frozen=True, slots=True)
class NodeExit:
    """This node is to exit instead of joining, with this code and message."""

    code: ExitCode
    text: str


@dataclass(frozen=True, slots=True)
class LeaderView:
    """What a node sees of the leader. It connects, campaigns, waits or exits accordingly."""

    leader: Leader | None = None  # This job's leader, if it may be alive.
    vacant: bool = False
    waiting_for: str = ""
    node_exit: NodeExit | None = None


class Election:
    """One node's part in the election. Every method but ``holds_lease`` blocks."""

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
        self._lease = Lease(open_storage(folder), node) if folder else None
        self._joined_term = 0
        self._run_id = ""
        self._trusted_until = 0.0
        self._failing_since: float | None = None
        self.sees_folder = True
        self.resume_warnings: list[str] = []  # How this launch differs from the run's first.

    @property
    def journal(self) -> Journal:
        assert self._lease is not None
        return self._lease.journal

    @property
    def has_joined(self) -> bool:
        return self._joined_term > 0

    @property
    def can_replace_leader(self) -> bool:
        return self._etcd is not None or self.sees_folder

    @property
    def waits_for_storage(self) -> bool:
        """Whether the node tries again, for ``--join-timeout``, when the run folder fails."""
        return self._rendezvous.endpoint is not None or self._rendezvous.replaced

    def observe(self) -> LeaderView:
        """It does not block for an object store's outage, so the node can say why it waits."""
        try:
            with self._hurried():
                view = self._observe()
        except Unavailable as error:
            assert self._lease is not None
            self._lease.watch_anew()
            self._failing_since = self._failing_since or clock()
            if clock() - self._failing_since > PATIENCE_S:
                raise
            return LeaderView(waiting_for=describe(error))
        self._failing_since = None
        return view

    def _observe(self) -> LeaderView:
        leader = self._etcd.observe() if self._etcd else None
        if leader is not None and leader.node == self._node and self._etcd:
            self._etcd.resign()
            leader = None
        if self._lease is None or not self.sees_folder:
            may_campaign = self._etcd is not None or not self.has_joined
            return LeaderView(leader, vacant=leader is None and may_campaign)
        try:
            self.journal.require_same_run()
        except RunFolderGone as gone:
            if self.has_joined:
                return LeaderView(node_exit=NodeExit(ExitCode.FAILED, str(gone)))
            # We had not joined that run yet, so start afresh with what is there now.
            self._lease = Lease(self._lease.storage, self._node)
        holder, journal = self._lease.observe(), self._lease.journal
        if node_exit := self._exit_reason(journal):
            return LeaderView(node_exit=node_exit)
        if holder is LeaseState.FREE or journal.leader is None:
            return LeaderView(leader, vacant=leader is None)
        other = journal.leader
        if self._job and other.job == self._job:
            return LeaderView(leader, vacant=leader is None) if self._etcd else LeaderView(other)
        where = (
            f"{journal.storage.location} is in use by another job (pid {other.pid} on {other.host})"
        )
        if self._rendezvous.replaced and other.host == socket.gethostname():
            return LeaderView(waiting_for=f"{where}, which this node is to replace")
        if holder is LeaseState.HELD:
            raise UsageError(f"--run-dir: {where}. Stop that one, or choose another folder.")
        return LeaderView(
            waiting_for=f"{where}, unless it has died; waiting up to {other.lease_s:g} s"
        )

    def campaign(self, address: str, port: int) -> Succession | None:
        """Tries to become the leader. Returns how the last term ended, or None if a rival won."""
        began = clock()
        previous = self._lease.journal.leader if self._lease else None
        run_id = (
            previous.run_id if previous else self._run_id or _new_run_id(self._settings.rdzv_id)
        )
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
            launch=previous.launch if previous and self.has_joined else self._node,
            checkpoint_dir=self._settings.checkpoint_dir,
        )
        if self._etcd is not None and not self._etcd.acquire(leader):
            return None
        if self._lease is None:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            self._lease = Lease(open_storage(os.path.join(default_root(), name)), self._node)
        if self._etcd is not None:
            self.journal.refresh()
        self.resume_warnings = (
            [] if self.has_joined else launch_command.resume_warnings(self.journal, self._recipe)
        )
        if not self.has_joined:
            leader = msgspec.structs.replace(leader, recipe=self._recipe)
        handed_over = self.journal.resigned is not None
        if not self._lease.acquire(leader):
            if self._etcd is not None:
                self._etcd.resign()
            return None
        succession: Succession = "handover" if handed_over else "crash"
        succession = succession if self.has_joined else "none"
        self._joined_term, self._run_id, self.sees_folder = self.journal.term, run_id, True
        self._trusted_until = began + LEASE_TRUST * leader.lease_s
        self.renew()
        return succession

    def follow(self, welcome: Welcome) -> None:
        """Learns the run folder from a leader, and whether this node sees the same one."""
        given = self._rendezvous.run_dir
        if self._lease is None or (not given and self._lease.storage.location != welcome.run_dir):
            self._lease = Lease(open_storage(welcome.run_dir), self._node)
        for delay_s in (0.2, 1.0, None):  # A network file system may show the record late.
            try:
                with self._hurried():
                    self.journal.refresh()
            except Unavailable:  # A URL means the same on every node.
                self.sees_folder = self._lease.storage.location == welcome.run_dir
                break
            except OSError:
                pass
            self.sees_folder = self.journal.leaders.get(welcome.term) == welcome.leader
            if self.sees_folder or delay_s is None:
                break
            time.sleep(delay_s)
            self._lease.journal = Journal(self._lease.storage)
        if not self.sees_folder and given and self._lease.storage.location != welcome.run_dir:
            raise UsageError(f"--run-dir is {given} here, and {welcome.run_dir} in the job")
        if self.sees_folder:
            self._lease.storage.hold()
        self._joined_term, self._run_id = welcome.term, welcome.run_id

    def renew(self) -> bool:
        """Returns False once deposed. If storage fails, the lease is just not extended."""
        assert self._lease is not None
        began = clock()
        leases: list[EtcdLease | Lease] = [self._etcd, self._lease] if self._etcd else [self._lease]
        for lease in leases:
            with contextlib.suppress(OSError), self._hurried():
                if not lease.renew():
                    self._trusted_until = 0
                    return False
                if lease is leases[0]:
                    self._trusted_until = began + LEASE_TRUST * self._settings.node_timeout_s
        return True

    def holds_lease(self) -> bool:
        """Whether no other node can have taken over. A job of one node has no rival to fear."""
        return not self._job or clock() < self._trusted_until

    def resign(self, resigned: Resigned) -> None:
        assert self._lease is not None
        with contextlib.suppress(OSError, Fenced):
            self._lease.resign(resigned)
        if self._etcd is not None:
            self._etcd.resign()

    def _hurried(self) -> contextlib.AbstractContextManager[None]:
        if self._lease is None:
            return contextlib.nullcontext()
        return self._lease.storage.hurry(patience_s(self._settings.node_timeout_s))

    @property
    def _recipe(self) -> LaunchCommand:
        return launch_command.with_run_dir(self._rendezvous.recipe, self.journal.storage.location)

    def _refusal(self, journal: Journal) -> NodeExit | None:
        """Why a node that has just started must run nothing in this folder, if so."""
        resume_from = self._settings.resume_from
        goes_back = resume_from is not None and not rewinds.is_done(journal, resume_from)
        if not (self._rendezvous.reopen or goes_back):
            # Other node ranks may have arguments of their own. The recorded ones are rank 0's.
            by_arguments = not self._rendezvous.node_rank
            if refusal := launch_command.refusal(journal, self._recipe, by_arguments=by_arguments):
                return NodeExit(ExitCode.USAGE, refusal)
            if journal.finished_at:
                return NodeExit(
                    ExitCode.FINISHED, launch_command.finished_message(journal, self._recipe)
                )
        if journal.recipe is not None and journal.entries:  # This may be a copy of that folder.
            require_own_checkpoints(journal.storage.location, journal.recipe.run_dir)
        return None

    def _exit_reason(self, journal: Journal) -> NodeExit | None:
        if not self.has_joined:
            return self._refusal(journal)
        if journal.resigned is not None and journal.resigned.exit_code is not None:
            return NodeExit(ExitCode(journal.resigned.exit_code), "the job ended without this node")
        if journal.finished_at > self._joined_term:
            return NodeExit(ExitCode.FINISHED, "the job has finished")
        return None


def _new_run_id(rdzv_id: str) -> str:
    return secrets.token_hex(8) if rdzv_id == "none" else rdzv_id
