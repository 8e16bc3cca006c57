"""Opens a ``DataLoader`` in the middle of a pass, without loading the batches before that.

Each loader process sends its random state along with every batch. New processes start from those
states, so they augment as the old ones would have.
"""

import collections
import contextlib
import copy
import functools
import inspect
import io
import itertools
import pickle
import random
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_StockIterator: Any = _MultiProcessingDataLoaderIter
_MAX_ITEMS = 64  # A longer container holds data, not transforms.
_NOT_SEARCHED = ("builtins", "lightning", "pytorch_lightning", "logging")


def find_generators(root: object) -> list[Any]:
    """The random generators that a dataset or a transform holds, in a fixed order."""
    found, seen = [], set()
    level = [root]
    for _ in range(8):
        below: list[Any] = []
        for value in level:
            if id(value) in seen or isinstance(value, type | torch.Tensor | random.SystemRandom):
                continue
            seen.add(id(value))
            if isinstance(value, _GENERATORS):
                found.append(value)
            elif isinstance(value, list | tuple | dict):
                items = value.values() if isinstance(value, dict) else value
                below += items if len(items) <= _MAX_ITEMS else ()
            elif hasattr(value, "__self__") and callable(value):
                below.append(value.__self__)
            elif type(value).__module__.partition(".")[0] not in _NOT_SEARCHED:
                below += getattr(value, "__dict__", {}).values()
        level = below
    return found


def generator_state(generator: Any) -> Any:
    """Only of types that ``torch.load`` takes with ``weights_only``."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return without_arrays(_bit_generator(generator).state)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        _bit_generator(generator).state = state


def _bit_generator(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def is_indexed(loader: Any) -> bool:
    """Whether it is torch's own loader of a dataset with indices, in a fixed order."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and type(loader)._get_iterator is DataLoader._get_iterator
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
        and getattr(loader, "in_order", True)
    )


@contextlib.contextmanager
def intercepted(
    loader: Any, parts: dict[str, Any], follow: Callable[[], Callable[[Callable[[], Any]], Any]]
) -> Iterator[None]:
    """The loader's iterators use these ``parts`` in place of its attributes.

    Each gets a function from ``follow``, which is to fetch its next batch with the given call.
    """
    fields, make = vars(loader), loader._get_iterator  # A loader forbids assigning some.
    earlier = {name: fields[name] for name in fields.keys() & {"_get_iterator"}}

    def get_iterator() -> Any:
        own = {name: fields[name] for name in parts}
        fields.update(parts)
        try:
            iterator = make()
        finally:
            fields.update(own)
        # Its processes must end as soon as it is dropped, so it must not refer to itself.
        fetch = functools.partial(type(iterator)._next_data, weakref.proxy(iterator))
        iterator._next_data = functools.partial(follow(), fetch)
        return iterator

    fields["_get_iterator"] = get_iterator
    try:
        yield
    finally:
        del fields["_get_iterator"]
        fields.update(earlier)


class LoaderProcesses:
    """Follows the processes of a loader that ``is_indexed``. It serves as its ``_get_iterator``."""

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)  # Its processes must end as soon as it is dropped.
        self.is_training_pass = False  # Of the next pass. The script may open the loader too.
        self.states: dict[str, bytes] = {}  # By process: after the last batch that was taken.
        self.base_seed = 0
        self.taken = 0  # In this pass.
        self.to_skip = 0
        self.is_idle = False  # The processes are started, but get no work yet.
        self.restored_seed: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader is a plain one."""
        return functools.partial, (DataLoader._get_iterator, self._loader())

    def __call__(self) -> Any:
        loader: Any = copy.copy(self._loader())
        del vars(loader)["_get_iterator"]
        if not (self.is_training_pass or loader.persistent_workers):
            return loader._get_iterator()
        self.is_training_pass = False
        if self.restored_seed is None:
            self.states = {}
        worker = _Worker(loader.collate_fn, loader.worker_init_fn, dict(self.states))
        loader.collate_fn, loader.worker_init_fn = worker.collate, worker.start
        loader.check_worker_number_rationality()
        try:
            return _Iterator(loader, self)
        finally:
            self.restored_seed = None

    def state_dict(self) -> dict[str, Any]:
        return {"base_seed": self.base_seed, "taken": self.taken, **self.states}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """The processes that are started next get these states."""
        self.restored_seed = saved["base_seed"]
        self.states = {key: value for key, value in saved.items() if key.isdigit()}

    def start_idle(self, loader: Any) -> None:
        """Starts persistent processes, so that the next pass finds them running."""
        self.is_idle = True
        try:
            iter(loader)
        finally:
            self.is_idle = False


@dataclass
class _Worker:
    """Runs in the loader's processes."""

    collate_fn: Callable[[Any], Any]
    init_fn: Callable[[int], None] | None
    states: dict[str, bytes]
    generators: list[Any] = field(default_factory=list)
    number: int = 0

    def start(self, number: int) -> None:
        if self.init_fn is not None:
            self.init_fn(number)
        info = get_worker_info()
        own = find_generators([info and info.dataset, inspect.unwrap(self.collate_fn)])
        self.number, self.generators = number, [torch.default_generator, *own]
        if saved := self.states.get(str(number)):
            python, numpy, others = _PlainUnpickler.loads(saved)
            random.setstate(python)
            np.random.set_state(numpy)
            for generator, state in zip(self.generators, others, strict=False):
                set_generator_state(generator, state)

    def collate(self, samples: Any) -> dict[str, Any]:
        batch = self.collate_fn(samples)
        numpy = without_arrays(np.random.get_state(legacy=False))
        state = random.getstate(), numpy, [generator_state(each) for each in self.generators]
        return {"batch": batch, "process": str(self.number), "state": pickle.dumps(state)}


class _PlainUnpickler(pickle.Unpickler):
    """The states come from a checkpoint, which must not be able to run code."""

    @classmethod
    def loads(cls, data: bytes) -> Any:
        return cls(io.BytesIO(data)).load()

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"a loader's random state holds a {module}.{name}")


class _Iterator(_StockIterator):  # type: ignore[misc]
    def __init__(self, loader: Any, processes: LoaderProcesses) -> None:
        self._processes = processes
        self._is_draining = False
        super().__init__(loader)

    @property
    def _base_seed(self) -> int:
        return self._processes.base_seed

    @_base_seed.setter
    def _base_seed(self, drawn: int) -> None:
        restored = self._processes.restored_seed
        self._processes.base_seed = drawn if restored is None else restored

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Persistent processes finish what they had fetched ahead, which moves their states."""
        for _, task in sorted(getattr(self, "_task_info", {}).items()):
            self._note(task[-1])
        self._processes.taken, self._is_draining = 0, True
        try:
            super()._reset(loader, first_iter)
        finally:
            self._is_draining = False

    def _get_data(self) -> Any:
        index, data = super()._get_data()
        if self._is_draining:
            self._note(data)
        return index, data

    def _next_index(self) -> Any:
        processes = self._processes
        if processes.is_idle:
            raise StopIteration
        skipped, processes.to_skip = processes.to_skip, 0
        for _ in itertools.islice(self._sampler_iter, skipped):
            next(self._worker_queue_idx_cycle)  # Each batch goes to the process that it would have.
            processes.taken += 1
        return super()._next_index()

    def _next_data(self) -> Any:
        self._note(data := super()._next_data())
        self._processes.taken += 1
        return data["batch"]

    def _note(self, data: Any) -> None:
        if isinstance(data, dict):
            self._processes.states[data["process"]] = data["state"]


class SkippingSampler:
    """A batch sampler whose first pass skips some batches, without loading their data."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count
        self._first_pass: Iterator[Any] | None = None

    def skip(self) -> None:
        if self._count:
            self._first_pass = iter(self._sampler)
            collections.deque(itertools.islice(self._first_pass, self._count), maxlen=0)
            self._count = 0

    def __iter__(self) -> Iterator[Any]:
        self.skip()
        first_pass, self._first_pass = self._first_pass, None
        yield from self._sampler if first_pass is None else first_pass

    def __len__(self) -> int:
        return len(self._sampler)


@contextlib.contextmanager
def skipping(loader: Any, count: int) -> Iterator[SkippingSampler]:
    """An iterator that is opened inside this block, and has no processes, skips ``count``."""
    sampler, fields = loader.batch_sampler, vars(loader)  # A loader forbids assigning it.
    fields["batch_sampler"] = rest = SkippingSampler(sampler, count)
    try:
        yield rest
    finally:
        fields["batch_sampler"] = sampler
