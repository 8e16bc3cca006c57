"""The head's part: it asks all nodes to try one thing after another, and keeps the record."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from outlast.doctor import messages as m
from outlast.doctor import plans
from outlast.doctor.node import Blocking
from outlast.doctor.probes import folder
from outlast.doctor.record import NodeRecord, Record
from outlast.doctor.redaction import explain, redact
from outlast.net.links import Link, SocketLink
from outlast.protocol.addresses import is_loopback
from outlast.storage.base import Storage

A = TypeVar("A", bound=m.Answer)
_SLACK_S = 40.0  # Beyond a node's own limits, so that it can tell what it was waiting for.


class Member:
    """A node, as the head sees it."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.address = link.remote_address if isinstance(link, SocketLink) else "this node"
        self.lost = ""
        self._inbox: asyncio.Queue[m.Answer | str] = asyncio.Queue()
        link.start(self._inbox.put_nowait, self._inbox.put_nowait)

    async def ask(self, request: m.Request, what: str, limit_s: float) -> m.Answer | None:
        if self.lost:
            return None
        self.link.send(request)
        try:
            answer = await asyncio.wait_for(self._inbox.get(), limit_s)
        except TimeoutError:
            answer = f"it gave no answer in {limit_s:g} s"
        if not isinstance(answer, str):
            return answer
        self.lost = f"{answer}, while it was {what}"
        return None


class Head:
    def __init__(self, links: list[Link], record: Record, timeout_s: float) -> None:
        """The first link leads to the head's own node."""
        self._everyone = [Member(link) for link in links]
        self._members = self._everyone  # In the order of the record's nodes.
        self._record = record
        self._timeout_s = timeout_s

    async def describe_nodes(self) -> None:
        requests = dict.fromkeys(range(len(self._members)), m.Describe())
        answers = await self._ask(requests, m.Machine, "describing itself")
        self._record.undescribed = {each.address: each.lost for each in self._members if each.lost}
        machines = _with_real_addresses(answers)
        order = sorted(machines, key=lambda node: (node > 0, machines[node].node_rank or 0))
        self._members = [self._members[node] for node in order]
        ordered = [machines[node] for node in order]
        self._record.nodes = list(map(NodeRecord, _names(ordered), ordered))

    async def try_folder(self, storage: Storage, lease_s: float) -> None:
        record, blocking = self._record.folder, Blocking(self._timeout_s)
        name = f".outlast-doctor-{secrets.token_hex(8)}"
        scratch = folder.Scratch(storage, name)
        try:
            await blocking.run("the first writes", lambda: scratch.make(record))
            nodes = self._record.nodes
            requests = {n: m.TryFolder(storage.location, name, n) for n in range(len(nodes))}
            uses = await self._ask(requests, m.FolderUse, "trying the run folder")
            for node, use in uses.items():
                nodes[node].folder = use
            seeing = [node for node, use in uses.items() if use.seen]
            written = await blocking.run("the renewal of a lease", scratch.change)
            record.unseen_nodes = [node for node in seeing if node not in written]
            waits = dict.fromkeys(seeing, m.AwaitChange())
            changes = await self._ask(waits, m.ChangeSeen, "reading a lease", lease_s)
            for node, seen in changes.items():
                nodes[node].change = seen
        except folder.ERRORS as error:
            record.problem = explain(error)
        finally:
            try:
                await blocking.run("the removal", scratch.remove)
            except folder.ERRORS:
                record.left_behind = redact(storage.locate(name))

    async def try_network(self) -> None:
        nodes = self._record.nodes
        here = [node for node, member in enumerate(self._members) if not member.lost]
        peers = [m.Peer(n, nodes[n].machine.address, nodes[n].machine.port) for n in here]
        requests = {
            node: m.TryPeers([peers[other] for other in plans.peers_of(place, len(here))])
            for place, node in enumerate(here)
        }
        for node, answer in (await self._ask(requests, m.Reaches, "trying its peers")).items():
            nodes[node].reaches = answer.reaches

    async def try_torch(self) -> None:
        nodes = self._record.nodes
        cut_off = {
            end
            for node, record in enumerate(nodes)
            for reach in record.reaches
            if reach.problem
            for end in (node, reach.peer.node)
        }
        machines = {n: record.machine for n, record in enumerate(nodes) if not record.lost}
        requests = plans.torch_trials(machines, cut_off)
        for node, answer in (await self._ask(requests, m.Trials, "trying torch")).items():
            nodes[node].trials = answer.trials

    def dismiss(self, verdict: m.Verdict) -> None:
        for member in self._everyone:
            member.link.send(verdict)

    async def _ask(
        self, requests: Mapping[int, m.Request], kind: type[A], what: str, more_s: float = 0
    ) -> dict[int, A]:
        limit_s = self._timeout_s + more_s + _SLACK_S
        asked = (self._members[node].ask(each, what, limit_s) for node, each in requests.items())
        answers = zip(requests, await asyncio.gather(*asked), strict=True)
        for record, member in zip(self._record.nodes, self._members, strict=False):
            record.lost = member.lost
        return {node: answer for node, answer in answers if isinstance(answer, kind)}


def _with_real_addresses(machines: dict[int, m.Machine]) -> dict[int, m.Machine]:
    """Nodes on the head's host may know only loopback. Others have reached it at an address."""
    reached = (each.via for each in machines.values() if each.via and not is_loopback(each.via))
    if (address := next(reached, None)) is None:
        return machines
    return {
        node: msgspec.structs.replace(each, address=address) if is_loopback(each.address) else each
        for node, each in machines.items()
    }


def _names(machines: list[m.Machine]) -> list[str]:
    """The shortest that tell the nodes apart."""
    for names in ([each.host for each in machines], [f"{e.host}/{e.address}" for e in machines]):
        if len(set(names)) == len(names):
            return names
    return [f"{each.host}#{node}" for node, each in enumerate(machines)]
