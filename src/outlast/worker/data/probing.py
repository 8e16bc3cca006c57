"""Reads a dataset's first samples twice, to see if they repeat and are alike on all ranks."""

import copy
import inspect
import io
import itertools
import pickle
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
import xxhash
from torch.utils.data import IterableDataset

from outlast.errors import UsageError
from outlast.worker.data import sampler
from outlast.worker.data.sampler import SamplingPlan
from outlast.worker.data.split_streams import Gather
from outlast.worker.fields import nested
from outlast.worker.pytorch import tensors
from outlast.worker.state import seeding

_SAMPLES = 16
OWN_GENERATOR = (
    "the dataset gives other samples when it is read again: it has a random generator or a counter"
    " of its own. After a failure, training goes on with other values than it would have had. Draw"
    " from the global generators of torch, numpy or random, which Data seeds for each sample"
)
SPLIT = (
    "the dataset yields another stream on each rank, so each rank trains on all of its own."
    " Data(split=True) says so, and Data(split=False) shares out one stream"
)
ONE_PASS = (
    "the dataset holds an open file, a queue or an iterator. If it cannot be read again from its"
    " start, samples are lost after a failure: give it state_dict and load_state_dict"
)
_CANNOT_TELL = (
    "Data cannot tell whether this stream is already split by rank: {}. Pass split=True if each"
    " rank is to train on all of its own, or split=False if all ranks have the same"
)
DIFFERS = (
    "the dataset has other samples on each rank, and a rank trains on only its share of them. Give"
    " all ranks the same, whole dataset"
)


class ProbeResult(NamedTuple):
    split: bool
    warnings: list[str]


def probe(plan: SamplingPlan, first: Any, split: bool | None, gather: Gather) -> ProbeResult:
    """All data-parallel ranks call it. ``split`` is the script's argument to ``Data``."""
    if plan.length is None and first is None and (split is not None or _is_one_pass(plan.dataset)):
        if split is None and len(gather([0])) > 1:
            raise UsageError(_CANNOT_TELL.format("reading it would use its samples up"))
        return ProbeResult(bool(split), [] if split is not None else [ONE_PASS])
    # Read in a loader process if there are any. A file that was opened here would be inherited by
    # all loaders, which would then share its position.
    one, other = sampler.stream_loader(_FirstSamples(plan, first), plan)
    ranks = gather([one, int(one == other), plan.length or 0])
    heads, repeats, lengths = zip(*ranks, strict=True)
    warnings = [] if all(repeats) else [OWN_GENERATOR]
    if split is not None or len(set(zip(heads, lengths, strict=True))) == 1:
        return ProbeResult(bool(split), warnings)
    if plan.length is not None:
        if len(set(lengths)) > 1 or (all(repeats) and not sampler.is_in_memory(plan.dataset)):
            raise UsageError(
                "the dataset differs from rank to rank. Data shares it out itself, so most of its"
                " samples would never be trained on. Give all ranks the same, whole dataset, or"
                " pass split=False if it is that"
            )
        return ProbeResult(False, warnings or [DIFFERS])
    if not all(repeats) or len(set(heads)) < len(heads):
        why = "only some ranks share a stream" if all(repeats) else "it does not repeat"
        raise UsageError(_CANNOT_TELL.format(why))
    return ProbeResult(True, [SPLIT])


def _is_one_pass(dataset: Any) -> bool:
    """Whether the dataset or its ``__iter__`` refers to something that reading uses up."""
    method = type(dataset).__iter__
    sources = [dataset, *(item for _, item in nested.inside(dataset))]
    for function in (each for each in (method, *sources) if isinstance(each, FunctionType)):
        names = inspect.getclosurevars(function)
        sources = [*sources, *names.nonlocals.values(), *names.globals.values()]
    return any(map(_is_used_up, sources))


def _is_used_up(source: Any) -> bool:
    if isinstance(source, io.IOBase):  # A file that is only written, such as a log, does not count.
        return not source.closed and source.readable()
    return isinstance(source, Iterator) or hasattr(type(source), "get_nowait")


class _FirstSamples(IterableDataset[int]):
    def __init__(self, plan: SamplingPlan, first: Any) -> None:
        self._plan, self._first = plan, first

    def __iter__(self) -> Iterator[int]:
        return (_digest(itertools.islice(self._samples(), _SAMPLES)) for _ in range(2))

    def _samples(self) -> Iterator[Any]:
        plan = self._plan
        if plan.length is None:
            if self._first is not None:
                plan.dataset.load_state_dict(copy.deepcopy(self._first))
            yield from sampler.stream_items(plan, 0, 0, skip=True)
        for index in range(plan.length or 0):
            seeding.seed_host(plan.seed, 0, index, "sample")
            try:
                yield plan.dataset[index]
            except Exception:
                yield None  # The step that has this sample will say so.


class _Pickler(pickle.Pickler):
    """Its output is only hashed, and is the same for equal samples in any process."""

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            dense = value.to_dense() if value.layout != torch.strided else value
            return xxhash.xxh3_64_digest(tensors.as_memory(dense.cpu()))
        if isinstance(value, set | frozenset):
            return ascii(sorted(map(repr, value)))
        return value.__qualname__.encode() if isinstance(value, type | FunctionType) else None


def _digest(samples: Iterator[Any]) -> int:
    digest = xxhash.xxh3_64()
    for sample in samples:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.fast = True  # Its memo would tell a shared object from two equal ones.
        try:
            pickler.dump(sample)
        except (TypeError, ValueError, RecursionError, pickle.PicklingError):
            continue  # It holds an open file, say.
        digest.update(file.getvalue())
    return digest.intdigest() >> 1
