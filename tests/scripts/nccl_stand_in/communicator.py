"""The stand-in's communicator: a socket to each peer, and the kernels that wait on them."""

import collections
import contextlib
import os
import pickle
import queue
import socket
import threading

import psutil
import torch
import torch.distributed as dist

import kit
from nccl_stand_in import device


class Kernel(dist.Work):
    """Sends ``outgoing[peer]``, and calls ``compute`` with what has come from ``sources``.

    Both sides of an exchange give it the same ``key``.
    """

    def __init__(self, communicator, key, outgoing, sources, outputs, compute):
        super().__init__()
        self.communicator, self.key, self.outgoing = communicator, key, outgoing
        self._sources, self._outputs, self._compute = sources, outputs, compute
        self._future = torch.futures.Future()
        self.launched = self.sent = self.finished = False
        self.released = False  # The host has gone on.

    def wait(self, timeout=None):
        device.wait_for(lambda: self.released)
        return True

    def get_future(self):
        return self._future

    def is_completed(self):
        return self.finished

    def advance(self, *, held_up):
        """``held_up`` says that the host has run ahead of an earlier kernel."""
        ours, key = self.communicator, self.key
        if not self.launched and (ours.aborted or not held_up):
            self.launched = True
            ours.outbox.put(self)
        missing = {peer for peer in self._sources if (key, peer) not in ours.inbox}
        spoilt = ours.aborted or (self.launched and key in ours.spoilt)
        if ours.aborted:
            ours.outbox.put(("spoilt", key))
        self.finished = spoilt or (self.sent and not missing)
        doomed = not self.launched or bool(missing & ours.gone)
        runs_ahead = doomed and all(output.is_floating_point() for output in self._outputs)
        if self.released or not (self.finished or runs_ahead):
            return
        with torch.no_grad():
            if self.finished and not spoilt:
                self._compute({peer: ours.inbox.pop((key, peer)) for peer in self._sources})
            else:
                for output in self._outputs:
                    torch._C.TensorBase.data.__get__(output).fill_(3)
        self.released = True
        self._future.set_result(self._outputs)


def _advance():
    """The caller holds the lock."""
    held_up = False
    for kernel in list(device.kernels):
        if not kernel.finished:
            kernel.advance(held_up=held_up)
        held_up |= kernel.released and not kernel.finished
    device.kernels[:] = [kernel for kernel in device.kernels if not kernel.finished]
    device.changed.notify_all()


class Communicator:
    def __init__(self, store, rank, size):
        """Blocks until all ranks have come."""
        self.inbox, self.outbox = {}, queue.SimpleQueue()
        self.spoilt = set()  # The keys of kernels that a peer has aborted.
        self.gone = set()  # The peers that have died or aborted.
        self.aborted = False
        self._greeted, self._counts = set(), collections.Counter()
        self._rank, self._sockets = rank, _connect(store, rank, size)
        self._local = {
            peer
            for peer, sock in self._sockets.items()
            if sock.getpeername()[0] == sock.getsockname()[0]
        }
        for peer in self._sockets:
            threading.Thread(target=self._receive, args=(peer,), daemon=True).start()
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._sender.start()

    def connect_transports(self):
        if self._rank not in self._greeted:
            self._greeted.add(self._rank)
            self.outbox.put(("hello", None))
            device.wait_for(lambda: len(self._greeted) > len(self._sockets))

    def launch(self, channel, outgoing, sources, outputs, compute):
        """Kernels of one ``channel`` match those of the peers in order."""
        with device.changed:
            if self.aborted:
                raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self._rank}.")
            self._counts[channel] += 1
            key = channel, self._counts[channel]
            kernel = Kernel(self, key, outgoing, sources, outputs, compute)
            device.kernels.append(kernel)
            if device.Graph.capturing:
                device.graphs.add(device.Graph.capturing)
            _advance()
        return kernel

    def abort(self):
        if kit.allowed("aborts-hang") or kit.allowed(f"aborts-hang-{os.environ['RANK']}"):
            kit.note("abort hangs")
            kit.sleep_for_ever()
        with device.changed:
            self.aborted = True
            _advance()
        device.wait_for(lambda: not device.graphs)
        self.outbox.put(None)
        device.wait_for(lambda: self._local <= self.gone)
        device.stream.synchronize()  # As cudaFree does.
        self.close()

    def close(self):
        self.outbox.put(None)
        self._sender.join(1)  # It may be sending to a node that is cut off.
        for sock in self._sockets.values():
            with contextlib.suppress(OSError), sock:
                sock.shutdown(socket.SHUT_RDWR)

    def _send(self):
        while (item := self.outbox.get()) is not None:
            is_kernel = isinstance(item, Kernel)
            for peer in item.outgoing if is_kernel else self._sockets:
                frame = ("data", (item.key, item.outgoing[peer])) if is_kernel else item
                with contextlib.suppress(OSError):
                    self._sockets[peer].sendall(pickle.dumps(frame))
            if is_kernel:
                with device.changed:
                    item.sent = True
                    _advance()
        for sock in self._sockets.values():
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_WR)

    def _receive(self, peer):
        ended = contextlib.suppress(OSError, EOFError, pickle.UnpicklingError)
        with ended, self._sockets[peer].makefile("rb") as file:
            while True:
                kind, content = pickle.load(file)
                with device.changed:
                    if kind == "data":
                        self.inbox[content[0], peer] = content[1]
                    elif kind == "spoilt":
                        self.spoilt.add(content)
                    else:
                        self._greeted.add(peer)
                    _advance()
        with device.changed:
            self.gone.add(peer)
            _advance()


def _connect(store, rank, size):
    addresses = psutil.net_if_addrs()[os.environ.get("GLOO_SOCKET_IFNAME", "lo")]
    host = next(each.address for each in addresses if each.family == socket.AF_INET)
    sockets = {}
    with socket.create_server((host, 0)) as server:
        store.set(f"address/{rank}", f"{host}:{server.getsockname()[1]}")
        for peer in range(rank):
            theirs, port = store.get(f"address/{peer}").decode().split(":")
            try:
                sockets[peer] = socket.create_connection((theirs, int(port)))
                sockets[peer].sendall(bytes([rank]))
            except OSError as error:
                raise dist.DistBackendError("NCCL error: remote process exited") from error
        for _ in range(rank + 1, size):
            sock = server.accept()[0]
            if not (name := sock.recv(1)):
                raise dist.DistBackendError("NCCL error: remote process exited")
            sockets[name[0]] = sock
    for sock in sockets.values():
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sockets
