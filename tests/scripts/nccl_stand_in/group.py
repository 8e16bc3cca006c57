"""The stand-in's process group. Each rank sends its data to all, and reduces in rank order."""

import functools

import torch
import torch.distributed as dist

from nccl_stand_in import device
from nccl_stand_in.communicator import Communicator

NAME = "stand_in_nccl"
_Op = dist.ReduceOp
_REDUCTIONS = [
    (_Op.SUM, torch.add),
    (_Op.AVG, torch.add),
    (_Op.MAX, torch.maximum),
    (_Op.MIN, torch.minimum),
]


def _pack(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy().tobytes()


def _unpack(data, like):
    if not data:
        return torch.empty(0, dtype=like.dtype)
    return torch.frombuffer(bytearray(data), dtype=like.dtype)


def _put(output, values):
    """Through ``data``, since a kernel raises no version counter."""
    torch._C.TensorBase.data.__get__(output).copy_(values.view(output.shape))


def _reduce(parts, options):
    op = options.reduceOp if options else _Op.SUM
    total = functools.reduce(next(how for kind, how in _REDUCTIONS if op == kind), parts)
    return total / len(parts) if op == _Op.AVG else total


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, _timeout):
        super().__init__(rank, size)
        self._store, self._rank, self._size = store, rank, size
        self._communicator, self._entered, self._name = None, 0, ""

    def getBackendName(self):
        return NAME

    def _set_group_name(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    group_name = property(getGroupName)

    def _get_sequence_number_for_group(self):
        return self._entered

    def abort(self):
        if self._communicator is not None:
            self._communicator.abort()

    def shutdown(self):
        if self._communicator is not None and not self._communicator.aborted:
            device.stream.synchronize()
            self._communicator.close()

    def allreduce(self, tensors, opts=None):
        (tensor,) = tensors
        return self._collective(tensor, [tensor], lambda parts: [_reduce(parts, opts)])

    def broadcast(self, tensors, opts):
        (tensor,) = tensors
        outputs = [tensor] * (self._rank != opts.rootRank)
        return self._collective(tensor, outputs, lambda parts: [parts[opts.rootRank]])

    def allgather(self, outputs, inputs, opts=None):
        return self._collective(inputs[0], outputs[0], list)

    def all_gather_single(self, output, tensor, opts=None):
        return self._collective(tensor, [output], lambda parts: [torch.cat(parts)])

    def reduce_scatter_single(self, output, tensor, opts=None):
        def own_share(parts):
            return [_reduce(parts, opts).chunk(self._size)[self._rank]]

        return self._collective(tensor, [output], own_share)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def allgather_into_tensor_coalesced(self, outputs, inputs, opts=None):
        return self.all_gather_single(*outputs, *inputs)

    def reduce_scatter_tensor_coalesced(self, outputs, inputs, opts=None):
        return self.reduce_scatter_single(*outputs, *inputs, opts)

    def all_to_all_single(self, output, tensor, incoming, outgoing, opts=None):
        communicator, even = self._connected(), [len(tensor) // self._size] * self._size
        communicator.connect_transports()
        sends = dict(enumerate(map(_pack, tensor.split(outgoing or even))))
        own, peers = sends.pop(self._rank), list(sends)

        def compute(received):
            _put(output, _unpack(b"".join(received.get(r, own) for r in range(self._size)), output))

        self._entered += 1
        return communicator.launch("all", sends, peers, [output], compute)

    alltoall_base = all_to_all_single

    def scatter(self, outputs, inputs, opts):
        shares = inputs[0] if inputs else outputs * self._size

        def own_share(parts):
            return [parts[opts.rootRank].chunk(self._size)[self._rank]]

        return self._collective(torch.stack(shares), outputs, own_share)

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1)])
        device.stream.synchronize()
        return work

    def send(self, tensors, peer, _tag):
        outgoing = {peer: _pack(*tensors)}
        return self._connected().launch((self._rank, peer), outgoing, [], [], lambda _: None)

    def recv(self, tensors, peer, _tag):
        def compute(received):
            _put(*tensors, _unpack(received[peer], *tensors))

        return self._connected().launch((peer, self._rank), {}, [peer], tensors, compute)

    def _connected(self):
        self._communicator = self._communicator or Communicator(self._store, self._rank, self._size)
        return self._communicator

    def _collective(self, tensor, outputs, results):
        """``results`` makes the values of ``outputs`` from each rank's ``tensor``."""
        communicator, own = self._connected(), _pack(tensor)
        peers = [rank for rank in range(self._size) if rank != self._rank and own]
        if peers:
            communicator.connect_transports()

        def compute(received):
            parts = [_unpack(received.get(rank, own), tensor) for rank in range(self._size)]
            for output, values in zip(outputs, results(parts), strict=False):
                _put(output, values)

        self._entered += 1
        return communicator.launch("all", dict.fromkeys(peers, own), peers, outputs, compute)
