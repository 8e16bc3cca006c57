"""One checkpoint under inspection: what a format's module has found, and what is left to read.

A format first reads the small files and headers. It defers the bulk, which is then streamed in
parallel with its total known.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from outlast.verification.readers import trees
from outlast.verification.readers.files import CHUNK_BYTES, Damage, PastLimit, Place, Source, clip
from outlast.verification.verdict import Problem

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[str, int, int], None]  # A checkpoint's path, the bytes read, and their total.
_READERS = 8
_PROBLEMS_PER_FILE = 100


class _Abandoned(Exception):
    pass


class Workers(NamedTuple):
    """The size of the job that is to resume. Under another launcher only a bound is known."""

    at_least: int
    exactly: int | None = None


class Inspection:
    """Files are named relative to ``place``. Findings may be added from any thread."""

    def __init__(self, place: Place, *, quick: bool, workers: Workers | None = None) -> None:
        self.place, self.quick, self.workers = place, quick, workers
        self.step: int | None = None  # By its saved progress.
        self.shards: dict[str, int] = {}  # With their sizes.
        self.opened: set[str] = set()  # Shards and metadata.
        self.unchecked: list[str] = []  # The other files.
        self.roots: list[Any] = []  # The trees in which keys are looked up.
        self.checks: dict[str, None] = {}
        self.not_checked: dict[str, None] = {}
        self.warnings: list[str] = []
        self.damaged = False  # Whether any problem is more than a limit of ours.
        self._problems: dict[Problem, None] = {}
        self._counts: Counter[str] = Counter()
        self._deferred: list[tuple[Source, int, int, Callable[[Source], None]]] = []
        self._lock = threading.Lock()
        self._abandoned = False

    @property
    def problems(self) -> list[Problem]:
        more = [
            Problem(file=file, message=f"has {count - _PROBLEMS_PER_FILE} more problems")
            for file, count in self._counts.items()
            if count > _PROBLEMS_PER_FILE
        ]
        found = sorted(self._problems, key=lambda p: (p.file, p.tensor or "", p.message))
        return found + more

    def problem(self, name: str, message: str, tensor: str | None = None) -> None:
        self.damaged = True
        self._record(name, message, tensor)

    def _record(self, name: str, message: str, tensor: str | None) -> None:
        file = (self.place / clip(name, 1000)).location
        problem = Problem(file=file, message=message, tensor=tensor and clip(tensor, 1000))
        with self._lock:
            if problem not in self._problems:
                self._counts[file] += 1
                if self._counts[file] <= _PROBLEMS_PER_FILE:
                    self._problems[problem] = None

    def checked(self, what: str) -> None:
        self.checks[what] = None

    def skipped(self, what: str) -> None:
        self.not_checked[what] = None

    @contextlib.contextmanager
    def catch_damage(self, name: str, tensor: str | None = None) -> Iterator[None]:
        """Records ``Damage`` from the block as a problem of that file, and goes on after it."""
        try:
            yield
        except PastLimit as limit:
            self._record(name, str(limit), tensor)
        except Damage as damage:
            self.problem(name, str(damage), tensor)

    def open(self, name: str) -> Source:
        """A file that the caller goes on to check."""
        self.opened.add(name)
        return self.place.open(name)

    def shard(self, name: str) -> Source:
        self.shards.setdefault(name, 0)
        source = self.open(name)
        self.shards[name] = source.size
        return source

    def lazily(self, name: str, load: Callable[[], Any], tensor: str | None = None) -> trees.Lazy:
        def guarded() -> Any:
            with self.catch_damage(name, tensor):
                return load()
            return None

        return trees.Lazy(guarded)

    def find(self, key: str) -> Any:
        return next(self._values(key), trees.MISSING)

    def counts(self, key: str) -> Iterator[int]:
        """The whole numbers that its files hold under this key."""
        return filter(trees.is_count, self._values(key))

    def _values(self, key: str) -> Iterator[Any]:
        for root in self.roots:
            value = trees.MISSING
            with self.catch_damage(""):
                value = trees.find(root, key)
            if value is not trees.MISSING:
                yield value

    def has_prefix(self, prefix: str) -> bool:
        return any(trees.has_prefix(root, prefix) for root in self.roots)

    def count(self, *keys: str) -> int | None:
        """The first of these saved values that is a whole number."""
        return next(filter(trees.is_count, map(self.find, keys)), None)

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Maps in parallel. An error, or Ctrl-C, also ends the calls that are under way."""
        items = list(items)
        if len(items) < 2:
            return [work(item) for item in items]
        pending, results = iter(range(len(items))), dict[int, R]()

        def work_on() -> None:
            try:
                while not self._abandoned and (index := next(pending, None)) is not None:
                    results[index] = work(items[index])
            except _Abandoned:
                pass
            except BaseException:
                self._abandoned = True
                raise

        with ThreadPoolExecutor(_READERS, "outlast-verify") as pool:
            try:
                for reader in [pool.submit(work_on) for _ in items[:_READERS]]:
                    reader.result()
            except BaseException:
                self._abandoned = True
                raise
        return [results[index] for index in range(len(items))]

    def defer(
        self,
        name: str,
        source: Source,
        extents: Sequence[tuple[int, int, T]],
        check: Callable[[Source, T], None],
    ) -> None:
        """Unless quick, has ``check`` called for each (start, end, part), given in file order."""

        def add(run: Sequence[tuple[int, int, T]]) -> None:
            def check_run(source: Source) -> None:
                with self.catch_damage(name):
                    if run[-1][1] - run[0][0] <= CHUNK_BYTES:
                        source.prefetch(run[0][0], run[-1][1])  # Neighbours share one request.
                    for _, _, part in run:
                        check(source, part)

            self._deferred.append((source.again(), run[0][0], run[-1][1], check_run))

        if self.quick or not extents:
            return
        first = 0
        for index, (_, end, _) in enumerate(extents):
            if index > first and end - extents[first][0] > CHUNK_BYTES:
                add(extents[first:index])
                first = index
        add(extents[first:])

    def read_deferred(self, progress: Progress | None) -> None:
        total, done = sum(end - start for _, start, end, _ in self._deferred), 0

        def run(job: tuple[Source, int, int, Callable[[Source], None]]) -> None:
            source, start, end, check = job
            left = end - start

            def advance(length: int) -> None:
                nonlocal done, left
                if self._abandoned:
                    raise _Abandoned
                length = min(length, left)
                left -= length
                if progress is not None:
                    with self._lock:
                        done += length
                        progress(self.place.location, done, total)

            check(source.again(advance))
            advance(left)

        self.each(run, self._deferred)
        self._deferred.clear()
