"""Addresses and ports of this machine."""

import contextlib
import errno
import socket
from dataclasses import dataclass

from outlast.protocol.addresses import is_loopback


@dataclass(frozen=True, slots=True)
class Endpoint:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class PortTaken(Exception):
    def __init__(self, *, by_outlast: bool) -> None:
        self.by_outlast = by_outlast


def own_address(host: str) -> str | None:
    """An address of this machine that ``host`` stands for, if there is one. May block on DNS."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    for family, kind, _, _, address in sorted(found, key=lambda item: item[0] != socket.AF_INET):
        with contextlib.suppress(OSError), socket.socket(family, kind) as trial:
            trial.bind(address)
            return str(address[0])
    return None


def address_towards(endpoint: Endpoint) -> str:
    """The address from which this machine would reach another. Sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(
        endpoint.host, endpoint.port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as trial:
        trial.connect(address)
        return str(trial.getsockname()[0])


def interface_of(address: str) -> str | None:
    if is_loopback(address):
        return "lo"
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


def reserve_port(port: int = 0) -> socket.socket:
    """Keeps a port from being given to anyone who does not ask for it by number.

    The socket never listens, so a worker can bind and serve the same port, after each restart.
    """
    return _bound("", port)


class Listener:
    """A listening socket, and a marker that tells other agents here that it is Outlast's."""

    def __init__(self, host: str, port: int) -> None:
        """``host`` is empty for all addresses."""
        with contextlib.ExitStack() as stack:
            self._marker = stack.enter_context(socket.socket(socket.AF_UNIX))
            by_outlast = True
            try:
                if port:
                    self._marker.bind(f"\0outlast-coordinator-{host}-{port}")
                by_outlast = False
                self.socket = stack.enter_context(_bound(host, port))
                self.socket.listen(4096)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise PortTaken(by_outlast=by_outlast) from None
                raise
            self._host = host
            self.port: int = self.socket.getsockname()[1]
            stack.pop_all()

    def listen(self) -> bool:
        """Listens again if ``socket`` was closed. Returns False while another has the port."""
        try:
            if self.socket.fileno() < 0:
                self.socket = _bound(self._host, self.port)
                self.socket.listen(4096)
        except OSError:
            self.socket.close()
            return False
        self.socket.setblocking(False)
        return True

    def close(self) -> None:
        self.socket.close()
        self._marker.close()


def _bound(host: str, port: int) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    sock = socket.socket(socket.AF_INET6 if both or ":" in host else socket.AF_INET)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if both:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind((host, port))
    except OSError:
        sock.close()
        raise
    return sock
