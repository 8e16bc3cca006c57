"""``Data``: step *n* has the same samples, whatever the failures and the number of workers."""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, Subset

from outlast.errors import StateError, UsageError
from outlast.worker import steps
from outlast.worker.data import invariant_feed, probing, sampler, split_streams
from outlast.worker.data.guarded import GuardedFeed
from outlast.worker.data.invariant_feed import Portion
from outlast.worker.data.sampler import Position, SamplingPlan, Share
from outlast.worker.state import seeding
from outlast.worker.telemetry import metrics

_Feed = Generator[tuple[Share, Callable[[], list[Any]] | Portion], None, None]


class Data:
    """Global batches of a dataset, and the position in them. Make it a field of the ``State``.

    Rank *r* of *W* takes positions *r*, *r+W*, … of each global batch; with ``mesh``, those are
    its data-parallel rank and size. ``epochs=None`` runs until ``steps``, or for ever.
    ``loader_options`` go to torch's ``DataLoader``: ``num_workers``, ``collate_fn`` and so on.

    An iterable dataset is not shuffled. It is resumed through its ``state_dict`` if it has one, and
    otherwise by skipping. If it is ``split`` by rank already, each rank trains on all of its own;
    by default its first samples tell.

    With ``invariant``, training gives the same bits on any number of workers.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int,
        *,
        micro_batch_size: int | None = None,
        epochs: int | None = 1,
        steps: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        mesh: Any = None,
        split: bool | None = None,
        invariant: bool = False,
        **loader_options: Any,
    ) -> None:
        _check_count("global_batch_size", global_batch_size, 1)
        for name, value, least in (
            ("micro_batch_size", micro_batch_size, 1),
            ("epochs", epochs, 0),
            ("steps", steps, 0),
        ):
            if value is not None:
                _check_count(name, value, least)
        if not isinstance(seed, int):
            raise UsageError(f"seed must be a whole number, and is {seed!r}")
        sampler.check_loader_options(loader_options)
        if invariant:
            invariant_feed.check_options(micro_batch_size, mesh, split)
        self._outlast_invariant = bool(invariant)
        self._arithmetic: dict[str, str] | None = None  # What the invariant steps were made on.
        self.dataset = dataset
        self._mesh = mesh
        self._plan = SamplingPlan(
            dataset, _length(dataset), global_batch_size, micro_batch_size, epochs, steps,
            shuffle, seed, drop_last, loader_options,
        )  # fmt: skip
        length = self._plan.length
        if length is not None and length < (global_batch_size if drop_last else 1):
            whole = f", and drop_last needs {global_batch_size} for a step" if drop_last else ""
            raise UsageError(f"the dataset has {length} samples{whole}")
        if split and length is not None:
            raise UsageError("split=True is for a stream. Give all ranks the whole of this dataset")
        self._split = split
        # The number of ranks that the stream is split among. It is 0 if all ranks read the same
        # stream, and None until that is known.
        self._split_among: int | None = None
        self._position = self._start = Position(stream=sampler.stream_state(self._plan))

    def __iter__(self) -> Iterator["Step"]:
        training = steps.running()
        if training is not None and not any(
            self is each for each in training.state_fields.values.values()
        ):
            training = None  # It is an evaluation's, say, so its batches are not training steps.
            self._position = self._start
            self._split_among = None
        rank, size, group = self._place()
        guarded = (
            GuardedFeed(training, self, self._plan, fixed=self._outlast_invariant)
            if training
            else None
        )
        feed = self._feed(training, guarded, rank, size, group)
        commits: deque[int] = deque(maxlen=3)
        with (
            contextlib.closing(feed),
            training.data_loop() if training else contextlib.nullcontext(),
        ):
            while True:
                if training is not None:
                    training.between_steps(more=not self._plan.is_over(self._position))
                elif (running := steps.running()) is not None and not running.data_loops:
                    commits.append(running.state_fields.step)
                    if list(commits) == list(range(commits[0], commits[0] + 3)):
                        raise StateError(
                            "the loop commits its steps over a Data that is no field of the State,"
                            " so a failure would lose its place. Make it a field"
                        )
                if (item := next(feed, None)) is None:
                    return
                alike = self._outlast_invariant
                seeding.seed_step(self._plan.seed, self._position.steps, 0 if alike else rank)
                self._position = item[0].following
                if not (guarded and guarded.pass_over(item[0])):
                    yield Step(*item, size, group, guarded)

    def _feed(
        self,
        training: steps.Steps | None,
        guarded: GuardedFeed | None,
        rank: int,
        size: int,
        groups: list[Any],
    ) -> _Feed:
        plan, position, first = self._plan, self._position, self._start.stream
        if plan.is_over(position):
            return
        gather = functools.partial(_gather, groups)
        undecided = plan.length is None and self._split_among is None and size > 1
        if (training is not None and position.steps == 0) or (undecided and self._split is None):
            with seeding.preserving_host_rng():
                findings = probing.probe(plan, first, self._split, gather)
            if training is not None:
                for text in findings.warnings:
                    training.warn(text)
            split = findings.split
        else:
            split = bool(self._split_among if self._split is None else self._split)
        if split and self._outlast_invariant:
            raise StateError(invariant_feed.SPLIT)
        if plan.length is None and size > 1:
            self._set_split(
                size if split else 0, resizable=bool(training and training.spec.resizable)
            )
        elif self._split_among:
            self._set_split(0, resizable=False)
        for attributes in training.state_fields.attributes() if training is not None else ():
            attributes.begin_loop(resumed=position.steps > 0)
        passes = training.passes if training is not None and self._outlast_invariant else None
        if passes is not None:
            self._arithmetic = passes.check_arithmetic(self._arithmetic)

        def start(plan: SamplingPlan, position: Position) -> _Feed:
            if self._outlast_invariant:
                return invariant_feed.feed(plan, position, rank, size, passes)
            if self._split_among:
                return split_streams.feed(plan, position, first, rank, size, gather)
            return sampler.feed(plan, position, rank, size)

        yield from guarded.feed(start, position) if guarded else start(plan, position)

    def _set_split(self, among: int, *, resizable: bool) -> None:
        if among and resizable:
            raise StateError(
                "the dataset is a stream that is split by rank, so it cannot be shared out among"
                " another number of workers, and this job may change its size. Give the job a"
                " fixed size, or give all ranks the whole stream"
            )
        before = self._split_among or 0
        if among != before and self._position.offset:
            was, now = (f"split among {n} ranks" if n else "one stream" for n in (before, among))
            raise StateError(
                f"the dataset was {was} when this epoch began, and is {now} now, so the place in it"
                " is lost. Resume on as many workers as before, or pass split=False to Data"
            )
        self._split_among = among

    def __len__(self) -> int:
        """The number of steps in all."""
        return self._plan.total_steps()

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        return {
            "epoch": position.epoch,
            "offset": position.offset,
            "steps": position.steps,
            "stream": position.stream,
            "length": self._plan.length,
            "spent": position.exhausted,
            "split_among": self._split_among,
        } | ({"arithmetic": self._arithmetic} if self._outlast_invariant else {})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        stream = copy.deepcopy(saved["stream"])
        self._position = Position(
            saved["epoch"], saved["offset"], saved["steps"], stream, saved.get("spent", False)
        )
        self._split_among = saved.get("split_among")
        self._arithmetic = saved.get("arithmetic")

    @property
    def _outlast_mesh(self) -> Any:
        return self._mesh

    @property
    def _outlast_settings(self) -> dict[str, Any]:
        """The number of steps and epochs is left out: training on for longer is no change."""
        plan = self._plan
        return {
            "length": plan.length,
            "global_batch_size": plan.batch_size,
            "micro_batch_size": plan.micro_batch_size,
            "shuffle": plan.shuffle,
            "seed": plan.seed,
            "drop_last": plan.drop_last,
            "invariant": self._outlast_invariant,
        }

    def _outlast_check(self, name: str, saved: Any) -> None:
        if not isinstance(saved, dict) or "offset" not in saved:
            raise StateError(f"{name} is no Data there")
        if saved["offset"] and saved["length"] != self._plan.length:
            raise StateError(
                f"{name} is in the middle of an epoch of {saved['length']} samples there, and has"
                f" {self._plan.length} here"
            )

    def _place(self) -> tuple[int, int, list[Any]]:
        """The data-parallel rank and size, and the groups that together span those ranks."""
        mesh = self._mesh
        if mesh is None:
            return (
                (dist.get_rank(), dist.get_world_size(), [None])
                if dist.is_initialized()
                else (0, 1, [])
            )
        rank = 0
        for dimension, index in enumerate(mesh.get_coordinate()):
            rank = rank * mesh.size(dimension) + index
        return rank, mesh.size(), mesh.get_all_groups()


class Step:
    """One global batch. ``indices`` are this rank's samples; ``ends_epoch`` marks the last."""

    def __init__(
        self,
        share: Share,
        fetch: Callable[[], list[Any]] | Portion,
        size: int,
        groups: list[Any],
        guarded: GuardedFeed | None,
    ) -> None:
        self.epoch = share.epoch
        self.ends_epoch = share.following.epoch > share.epoch
        self.indices = share.indices
        self._share = share
        self._fetch = fetch
        self._size = size
        self._groups = groups
        self._guarded = guarded

    @property
    def totals(self) -> dict[str, float]:
        """What the micro-batches of all ranks have recorded, summed. It needs ``invariant``."""
        if not isinstance(self._fetch, Portion):
            raise UsageError("step.totals needs Data(invariant=True)")
        return self._fetch.totals

    def batches(
        self,
        model: torch.nn.Module | None = None,
        *,
        count: Callable[[Any], Any] | None = None,
        sync: str = "last",
    ) -> Iterator[tuple[Any, float]]:
        """Yields (micro-batch, weight), equally often on every rank.

        With each micro-batch's mean loss times its weight, the averaged gradient is that of the
        mean over the global batch: by samples, or by ``count(batch)``, such as tokens. A rank short
        of samples gets fillers of weight 0. Given the wrapped ``model``, gradients are synced on
        the last micro-batch only, unless ``sync`` is ``"every"``.
        """
        if sync not in ("last", "every"):
            raise UsageError(f'sync must be "last" or "every", and is {sync!r}')
        batches = self._batches(model, count, sync)
        yield from self._guarded.watched(self._share, batches) if self._guarded else batches

    def _batches(
        self, model: torch.nn.Module | None, count: Callable[[Any], Any] | None, sync: str
    ) -> Generator[tuple[Any, float], None, None]:
        if isinstance(self._fetch, Portion):
            yield from self._fetch.batches(model, count)
            return
        batches = self._fetch()
        amounts: list[float] = list(self._share.counts)
        total: float = self._share.total
        if count is not None:
            amounts = [float(count(b)) if n else 0.0 for b, n in zip(batches, amounts, strict=True)]
            total = self._sum_over_ranks(sum(amounts))
        for index, (batch, amount) in enumerate(zip(batches, amounts, strict=True)):
            if (running := steps.running()) is not None:
                running.check_interruption()
            with _gradient_sync(model, on=sync == "every" or index == len(batches) - 1):
                yield batch, amount * self._size / total if total else 0.0

    def record(self, /, **values: Any) -> None:
        """Notes weighted values, to be summed over micro-batches and averaged over ranks."""
        for name, value in values.items():
            number = metrics.as_number(name, value)
            if (running := steps.running()) is not None:
                running.record(name, number)
                running.guard.evidence.note(number)

    def _sum_over_ranks(self, amount: float) -> float:
        total = torch.tensor(amount, dtype=torch.float64, device=_collective_device(self._groups))
        for group in self._groups:
            dist.all_reduce(total, group=group)
        return float(total)


def shard(dataset: Any) -> Any:
    """This rank's part of an evaluation set, unpadded: the parts may differ in length by one."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    length = _length(dataset)
    if length is None:
        return sampler.Strided(dataset, rank, size)
    return Subset(dataset, range(rank, length, size))


def _collective_device(groups: list[Any]) -> str:
    return "cuda" if groups and "cpu:" not in dist.get_backend_config() else "cpu"


def _gather(groups: list[Any], numbers: list[int]) -> list[list[int]]:
    rows = torch.tensor([numbers], device=_collective_device(groups))
    for group in groups:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, rows, group=group)
        rows = torch.cat(parts)
    return rows.tolist()


def _length(dataset: Any) -> int | None:
    """None for a stream."""
    if not isinstance(dataset, IterableDataset):
        if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__"):
            return len(dataset)
        if isinstance(dataset, Iterator) and not hasattr(dataset, "load_state_dict"):
            raise UsageError(
                "a generator or an iterator cannot be read again after a failure: pass an object"
                " whose __iter__ starts the stream"
            )
        if not isinstance(dataset, Iterable):
            raise UsageError(
                f"a dataset needs __len__ and __getitem__, or __iter__; a {type(dataset).__name__}"
                " has neither"
            )
    return None


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, and is {value!r}")


@contextlib.contextmanager
def _gradient_sync(model: Any, *, on: bool) -> Iterator[None]:
    if on or model is None:
        yield
    elif hasattr(model, "set_requires_gradient_sync"):  # FSDP2
        model.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            model.set_requires_gradient_sync(True)
    else:
        with getattr(model, "no_sync", contextlib.nullcontext)():
            yield
