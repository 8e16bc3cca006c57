"""Adds up the ranks' nodes of the tree, chunk by chunk, while the last backward pass still runs.

Each rank gets one slice of every node with ``all_to_all``, finishes the tree for that slice, and
hands it to all with ``all_gather``. So the backend only moves bytes.
"""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from outlast.errors import Regroup
from outlast.worker.invariant import tree
from outlast.worker.invariant.layout import Chunk, Layout
from outlast.worker.invariant.parameters import Gradient
from outlast.worker.invariant.plans import Plan
from outlast.worker.pytorch import gpu, torch_private

# gloo's all_gather goes through a buffer of its own, which takes half as long again as broadcasts.
_BROADCASTS_UP_TO_RANKS = 6


def chunk_bytes(device: torch.device, ranks: int) -> int:
    """Each collective has a fixed cost, and so has each rank's slice."""
    return max((32 if device.type == "cuda" else 16) * 2**20, ranks * 2**17)


class Transport:
    """One generation's group, and the stream on which a GPU exchanges gradients."""

    def __init__(self, device: torch.device, on_sent: Callable[[torch.Tensor], None]) -> None:
        """``on_sent`` gets the sum of each chunk that this rank sends, to trace a NaN to it."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device, self.nccl, self.on_sent = device, gpu.group_uses_nccl(), on_sent
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self.chunk_bytes = chunk_bytes(device, self.size)
        # A thread that outlives a broken group must not post to the next one.
        self._group = weakref.ref(dist.group.WORLD)

    @property
    def group(self) -> Any:
        """Raises ``Regroup`` if it is gone. A strong reference would delay its destructor."""
        if (group := self._group()) is None:
            raise Regroup
        return group

    def gather(self, whole: torch.Tensor) -> list[Any]:
        """Gives all ranks each rank's slice, in place. Returns the works."""
        slices = whole.chunk(self.size)
        if self.nccl or self.size > _BROADCASTS_UP_TO_RANKS:
            return [torch_private.all_gather(whole, slices[self.rank], self.group)]
        return [dist.broadcast(s, rank, self.group, async_op=True) for rank, s in enumerate(slices)]

    def connect(self) -> None:
        """NCCL connects two ranks when they first send to each other, and no abort ends that."""
        if self.stream is not None:
            torch.cuda.set_device(self.device)
        tokens = torch.zeros(2, self.size, device=self.device)
        dist.all_to_all_single(tokens[0], tokens[1], group=self.group)
        gpu.current_stream(self.device).synchronize()


class Reduction:
    """All ranks post the same collectives in the same order, whenever each is ready to.

    ``terms`` are what this rank's nodes are the sums of. They are only read, so the reduction can
    be made again. The caller may go on filling the last one's first term, and says how far it is.
    """

    def __init__(
        self, transport: Transport, layout: Layout, plan: Plan, terms: list[list[Gradient]]
    ) -> None:
        self._transport, self._plan, self._terms = transport, plan, terms
        self._chunks, self._buffers = layout.chunks, layout.buffers(transport.device)
        self._ready = 0
        self._stages = self._run()
        self._gathers: list[Any] = []
        self._thread: threading.Thread | None = None
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._error: BaseException | None = None
        for buffer in self._buffers.values() if transport.stream else ():
            buffer.record_stream(transport.stream)  # type: ignore[arg-type]
        self.follow_stream()

    def follow_stream(self) -> None:
        """What is posted from now on waits for all that is queued on the current GPU stream."""
        if (stream := self._transport.stream) is not None:
            stream.wait_stream(torch.cuda.current_stream(stream.device))

    def release(self, chunks: int) -> None:
        """The terms of this many chunks are complete. It does not block.

        NCCL only queues work on a stream. gloo's waits block, so a thread does them.
        """
        self.follow_stream()
        self._ready = chunks
        if self._transport.nccl:
            self._advance()
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="outlast-reduce", daemon=True)
            self._thread.start()
        self._wake.put(True)

    def catch_up(self) -> None:
        """Returns once all that was released has been read. Nothing more may be released."""
        self.close()
        if self._thread is not None:
            self._thread.join()
        if self._error is not None:
            raise self._error

    def post_all(self) -> None:
        """Returns once the last collective has been posted, so that another may follow."""
        self.follow_stream()
        self._ready = len(self._chunks)
        self._advance()

    def wait(self) -> None:
        """Call it after ``post_all``. The layout's buffers then hold the sum."""
        while self._gathers:
            self._gathers.pop().wait()
        self._terms = []

    def close(self) -> None:
        self._wake.put(False)

    def _serve(self) -> None:
        try:
            while self._wake.get():
                self._advance()
        except BaseException as error:
            self._error = error

    def _advance(self) -> None:
        stream = self._transport.stream
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            next(self._stages, None)

    def _run(self) -> Iterator[None]:
        """Yields when the next chunk is not ready. One chunk travels while the last is added up."""
        under_way = None
        for index, chunk in enumerate(self._chunks):
            while index >= self._ready:
                yield
            sent = chunk, *self._scatter(chunk)
            if under_way is not None:
                self._gather(*under_way)
            under_way = sent
        if under_way is not None:
            self._gather(*under_way)

    def _scatter(self, chunk: Chunk) -> tuple[list[Any], dict[range, torch.Tensor]]:
        """In round *i*, each rank that has an *i*-th node sends its slices."""
        size, group, nodes = self._transport.size, self._transport.group, self._plan.nodes
        whole = self._buffers[chunk.dtype][chunk.place]
        width, works, slices = len(whole) // size, [], dict[range, torch.Tensor]()
        for turn in range(max(map(len, nodes))):
            sends = turn < len(self._terms)
            outgoing = whole[:0] if not sends else torch.zeros_like(whole) if turn else whole
            if sends:
                _pack(outgoing, chunk, self._terms[turn])
                self._transport.on_sent(outgoing.sum())
            coming = [each[turn] for each in nodes if turn < len(each)]
            incoming = whole.new_empty(len(coming) * width)
            splits = [width * (turn < len(each)) for each in nodes], [width * sends] * size
            works.append(dist.all_to_all_single(incoming, outgoing, *splits, group, async_op=True))
            slices.update(zip(coming, incoming.chunk(len(coming)), strict=True))
        return works, slices

    def _gather(self, chunk: Chunk, works: list[Any], slices: dict[range, torch.Tensor]) -> None:
        for work in works:
            work.wait()
        whole = self._buffers[chunk.dtype][chunk.place]
        ours = whole.chunk(self._transport.size)[self._transport.rank]
        fold = tree.Fold[torch.Tensor](self._plan.micro_batches, torch.Tensor.add_)
        *others, last = sorted(slices, key=lambda node: node.start)
        for node in others:
            fold.push(node, slices[node])
        (terms,) = fold.terms_with(last, slices[last])
        _sum_into(ours, terms)
        self._gathers += self._transport.gather(whole)


def _pack(target: torch.Tensor, chunk: Chunk, terms: list[Gradient]) -> None:
    for number, source, place in chunk.pieces:
        _sum_into(target[place], [term[number][source] for term in terms if number in term])


def _sum_into(target: torch.Tensor, terms: Sequence[torch.Tensor]) -> None:
    if not terms:
        # Only the negative zero leaves every number as it is: 0.0 would turn -0.0 into 0.0.
        target.fill_(-0.0)
    elif len(terms) == 1:
        target.copy_(terms[0])
    else:
        torch.add(terms[0], terms[1], out=target)
        for term in terms[2:]:
            target.add_(term)
