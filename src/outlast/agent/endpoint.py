"""Whether this node is the one that listens at the job's endpoint."""

import socket
from dataclasses import dataclass

from outlast.coordinator.election.config import RendezvousConfig
from outlast.errors import UsageError
from outlast.net import endpoints
from outlast.net.endpoints import Listener, PortTaken
from outlast.protocol.addresses import is_loopback


@dataclass(frozen=True, slots=True)
class OpenEndpoint:
    listener: Listener
    advertised: str  # What the other nodes are to connect to.
    address: str  # This node's own.


def open_endpoint(rendezvous: RendezvousConfig, *, first: bool) -> OpenEndpoint | None:
    """Returns None if that is for another node. ``first`` is false at a takeover. Blocks."""
    endpoint = rendezvous.endpoint
    assert endpoint is not None
    # Rank 0 of a plain script serves a port that the user named. Another node on the same host
    # must leave it free, also after a takeover.
    if rendezvous.node_rank and (first or rendezvous.lends_port):
        return None
    own = endpoints.own_address(endpoint.host)
    # Node 0, or one marked as the host, may be behind a name that it cannot resolve itself.
    told = rendezvous.is_host or rendezvous.node_rank == 0
    if (own is None or rendezvous.is_host is False) and not (told and first):
        return None
    try:
        listener = Listener(own or "" if is_loopback(endpoint.host) else "", endpoint.port)
    except PortTaken as taken:
        if first and not taken.by_outlast:
            raise UsageError(f"{rendezvous.flag}: port {endpoint.port} is in use") from None
        return None
    except OSError as error:
        raise UsageError(f"{rendezvous.flag}: {endpoint}: {error.strerror}") from None
    advertised = own if own and not is_loopback(own) else endpoint.host
    address = own or endpoints.own_address(socket.gethostname()) or "127.0.0.1"
    return OpenEndpoint(listener, advertised, address)
