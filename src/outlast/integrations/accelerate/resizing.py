"""Keeps a loop's steps the same on another number of workers, or refuses that number.

Accelerate deals the batches out to the ranks in turn. So with the same product of workers, batch
size and accumulation, every step has the same samples. The script does not know that its
accumulation has been changed, so nothing else in it may depend on the number of batches or workers.
"""

import contextlib
import functools
import logging
import math
import re
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import RandomSampler

from outlast.errors import UsageError
from outlast.integrations.accelerate.prepared import Prepared
from outlast.integrations.accelerate.source.loops import Loop
from outlast.integrations.accelerate.turns import Record
from outlast.wording import count, either

_PROBED_STEPS = [base << shift for shift in range(20) for base in (2, 3)]
# Numbers that differ between launches, or with the workers, and do not say how long to train.
_MAY_DIFFER = re.compile(
    r"rank|seed|port|pid|time|process|world|worker|gpu|device|node|batch_size|accum", re.I
)
_OTHER_RUN = "or choose another --run-dir."


class Resizing:
    def __init__(self, accelerator: Any, prepared: Prepared) -> None:
        self._accelerator, self._prepared = accelerator, prepared
        self._workers: int = accelerator.num_processes
        self._asked: int = accelerator.gradient_accumulation_steps
        self._stepped = [each for each in accelerator._schedulers if _steps_for_each_worker(each)]
        self._lambda_schedulers = [
            found for each in accelerator._schedulers for found in _with_lambdas(each.scheduler)
        ]
        self._first_workers = self._workers  # The schedulers go on counting in those.
        self._lambdas_are_scaled = False
        self._numbers: dict[str, int] = {}
        self._loop: Record = {"loader": None}
        self._rates: list[float] | None = None
        self._before: Record | None = None  # Only in a launch on other workers than the last.

    def note_loop(self, loop: Loop, frame: FrameType, loader: Any) -> None:
        """``loader`` feeds the loop. ``skip_first_batches`` makes an unprepared one."""
        is_prepared = loader in self._prepared.loaders
        if self._loop["loader"] is None and is_prepared and (samples := _samples_per_turn(loader)):
            unsafe = (each for each in loop.batch_work.calls if not self._is_safe(each, frame))
            obstacles = [loop.batch_work.obstacle, *(f"calls `{c}` for each batch" for c in unsafe)]
            obstacle = next(filter(None, obstacles), None)
            self._loop = {
                "loader": self._prepared.loaders.index(loader),
                "name": loop.name,
                "samples": samples,
                "obstacle": obstacle and f"the loop at line {loop.line} {obstacle}",
                "reads_accumulation": loop.batch_work.reads_accumulation,
            }

    def record(self) -> Record:
        if self._rates is None:
            self._rates = self._probe_rates(self._first_workers)
        return self._loop | {
            "asked": self._asked,
            "accumulation": self._accelerator.gradient_accumulation_steps,
            "first_workers": self._first_workers,
            "lambdas_are_scaled": self._lambdas_are_scaled,
            "rates": self._rates,
            "numbers": self._numbers,
        }

    def begin(self, numbers: dict[str, int], before: Record | None, workers: int) -> str | None:
        """Fits the Accelerator to ``before``, a record from that many workers. Returns a notice.

        ``numbers`` are the script's integers as its outermost loop begins.
        """
        self._numbers = {k: value for k, value in numbers.items() if not _MAY_DIFFER.search(k)}
        if before is None:
            return None
        self._first_workers, notice = before["first_workers"], None
        if workers != self._workers:
            self._before = before | {"workers": workers}
            accumulation = self._accumulation_after(self._before)
            self._check_script(self._before, accumulation)
            notice = (
                f"on {count(self._workers, 'worker')} in place of {workers}, each step keeps its"
                f" {before['samples'] * before['accumulation']} samples with"
                f" gradient_accumulation_steps={accumulation}. What the script has summed up over"
                " this epoch's batches is approximate."
            )
        else:
            accumulation = before["accumulation"] if self._asked == before["asked"] else self._asked
            self._lambdas_are_scaled = before["lambdas_are_scaled"]
        if before["loader"] is not None and before["loader"] < len(self._prepared.loaders):
            self._loop = {key: before[key] for key in ("loader", "name", "obstacle")}
            self._loop["reads_accumulation"] = before["reads_accumulation"]
            self._loop["samples"] = _samples_per_turn(self._prepared.loaders[before["loader"]])
        self._accelerator.gradient_accumulation_steps = accumulation
        if self._first_workers != self._workers:
            self._keep_schedules()
        return notice

    def turn_on_these_workers(self, loop: Loop, saved: Record) -> Record:
        """The saved turn of a loop, counted in this launch's batches."""
        if self._before is None or loop.name != self._before["name"]:
            return saved
        has_begun = not ("ending" in saved or "midpoint" in saved)
        done = (saved["count"] - has_begun) * self._before["samples"]
        turn = math.ceil(done / self._loop["samples"]) + has_begun
        with contextlib.suppress(TypeError):  # A stream has no length.
            batches = len(self._prepared.loaders[self._loop["loader"]])
            turn = turn if has_begun else min(turn, batches)  # The last ones were padded.
        kept = {key: value for key, value in saved.items() if key != "item"}
        return kept | {"count": turn, "before_fetch": {}, "is_resized": True}

    def after_load(self) -> None:
        if self._before is not None:
            self._accelerator.step = (
                0  # It counts the batches since an update, modulo their number.
            )

    def _accumulation_after(self, before: Record) -> int:
        here, go_back = count(self._workers, "worker"), f"Resume on {before['workers']}"
        trained = f"this run has trained on {count(before['workers'], 'worker')}"
        index, loaders = before["loader"], self._prepared.loaders
        samples = None if index is None or index >= len(loaders) else loaders[index]
        if not self._prepared.is_replicated or not (samples := _samples_per_turn(samples)):
            raise UsageError(
                f"{trained}. Only a model that each worker holds whole, in a loop over a prepared"
                f" loader with a batch size, can go on with {here}. {go_back}, {_OTHER_RUN}"
            )
        total = before["samples"] * before["accumulation"]
        accumulation, rest = divmod(total, samples)
        # A lone process shuffles with the global generator, and several with one of their own.
        shuffles = _shuffles_by_generator(loaders[index])
        if rest or (shuffles and 1 in (self._workers, before["workers"])):
            batch = max(samples // self._workers, 1)
            fitting = [n for n in range(1 + shuffles, total + 1) if total % (n * batch) == 0]
            fitting = [] if shuffles and before["workers"] == 1 else fitting
            why = (
                f"with {total} samples in each step, which {here} with batches of {batch} cannot"
                " take at any gradient_accumulation_steps"
                if rest
                else "and Accelerate shuffles in another order on one worker than on several"
            )
            way = f"Resume on {either(fitting)}" if fitting else go_back
            raise UsageError(f"{trained}, {why}. {way}, {_OTHER_RUN}")
        if samples != before["samples"] and before["obstacle"]:
            share, uneven = divmod(before["samples"], self._workers)
            way = "" if uneven else f", or on {self._workers} with batches of {share}"
            raise UsageError(
                f"{trained}. On {here} a step would have another number of batches, and"
                f" {before['obstacle']}. {go_back}{way}, {_OTHER_RUN}"
            )
        return int(accumulation)

    def _check_script(self, before: Record, accumulation: int) -> None:
        """Refuses a script that has worked something out from its own accumulation, or workers.

        It may have stretched its schedule by the number of workers, as Accelerate advises.
        """
        old, new = before["workers"], self._workers
        is_same, is_scaled = (
            self._has_rates(before["rates"], n) for n in (self._first_workers, new)
        )
        self._lambdas_are_scaled = is_scaled and not is_same
        changes = [
            f"{name} is {now} and not {value}"
            for name, value in before["numbers"].items()
            if (now := self._numbers.get(name, value)) != value
            if not (self._lambdas_are_scaled and now * old == value * new)
        ]
        if not (is_same or is_scaled):
            changes.append("the script makes another schedule for the learning rate")
        if before["reads_accumulation"] and accumulation != self._asked:
            changes.append("the loop would go by the script's own accumulation")
        if changes:
            give = f", or give the script gradient_accumulation_steps={accumulation}"
            raise UsageError(
                f"this run has trained on {count(old, 'worker')}, and on {new} {changes[0]}. Resume"
                f" on {old}{give * (accumulation != self._asked)}, {_OTHER_RUN}"
            )

    def _has_rates(self, rates: list[float], workers: int) -> bool:
        now = self._probe_rates(workers)
        return len(now) == len(rates) and all(map(math.isclose, now, rates))

    def _probe_rates(self, workers: int) -> list[float]:
        """A scheduler's state has all of its schedule, except for these functions."""
        rates = []
        for scheduler, stride in self._lambdas(workers):
            for function in scheduler.lr_lambdas:
                for step in _PROBED_STEPS:
                    with contextlib.suppress(Exception):  # It may be undefined past the last step.
                        rates.append(float(function(step * stride)))
        return [rate for rate in rates if not math.isnan(rate)]

    def _lambdas(self, workers: int) -> Iterator[tuple[Any, int]]:
        stepped = [found for each in self._stepped for found in _with_lambdas(each.scheduler)]
        for scheduler in self._lambda_schedulers:
            yield scheduler, workers if scheduler in stepped else 1

    def _keep_schedules(self) -> None:
        """Accelerate steps a scheduler once for each worker. They stay those that began the run."""
        first, now = self._first_workers, self._workers
        for scheduler, stride in self._lambdas(0) if self._lambdas_are_scaled else ():
            if not stride:
                scheduler.lr_lambdas = [_scaled(each, now, first) for each in scheduler.lr_lambdas]
        for wrapper in self._stepped:
            wrapper.split_batches = True  # With this, each call steps it once.
            wrapper.step = functools.partial(_step_repeatedly, wrapper, wrapper.step, first)

    def _is_safe(self, call: str, frame: FrameType) -> bool:
        """Whether the call knows of the accumulation, or only logs."""
        (first, *attributes), accelerator = call.split("."), self._accelerator
        if not attributes:
            return first == "print"
        owner, method = frame.f_locals.get(first, frame.f_globals.get(first)), attributes.pop()
        for name in attributes:
            owner = getattr(owner, name, None)
        if owner is accelerator:
            return method in ("backward", "log", "print", "wait_for_everyone")
        return (
            any(owner is each for each in [*accelerator._optimizers, *accelerator._schedulers])
            and getattr(owner, "step_with_optimizer", True)
        ) or (
            method in ("train", "eval", "append")
            or isinstance(owner, logging.Logger | logging.LoggerAdapter)
            or type(owner).__module__.startswith("tqdm")
        )


def _samples_per_turn(loader: Any) -> int | None:
    """On all workers together."""
    with contextlib.suppress(AttributeError, TypeError):  # Its batches are of no fixed size.
        return int(loader.total_batch_size)
    return None


def _shuffles_by_generator(loader: Any) -> bool:
    sampler = loader.batch_sampler
    sampler = getattr(getattr(sampler, "batch_sampler", sampler), "sampler", None)
    return isinstance(sampler, RandomSampler)


def _steps_for_each_worker(wrapper: Any) -> bool:
    return bool(wrapper.step_with_optimizer and not wrapper.split_batches)


def _with_lambdas(scheduler: Any) -> Iterator[Any]:
    if isinstance(scheduler, LambdaLR):
        yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _with_lambdas(part)


def _scaled(function: Callable[[int], float], now: int, first: int) -> Callable[[int], float]:
    return lambda step: function(step * now // first)


def _step_repeatedly(
    wrapper: Any, step: Callable[..., None], times: int, *arguments: Any, **options: Any
) -> None:
    scheduler = wrapper.scheduler
    for _ in range(times if wrapper.gradient_state.sync_gradients else 1):
        if scheduler._step_count <= getattr(scheduler, "total_steps", math.inf):
            step(*arguments, **options)
