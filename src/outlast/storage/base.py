"""The interface of a storage. Paths are relative to its root, with forward slashes."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

# Also what was meant as a URL: s3:/bucket, as pathlib spells it, s3:bucket and s3//bucket.
_URL = re.compile(r".*://|[a-z][-+.a-z0-9]*:[/\\]|(s3a?|gc?s|az)(:|//)", re.IGNORECASE)

PATIENCE_S = 300.0  # For an object store's outage. A peer's NCCL collective waits twice as long.

# Yields a file's bytes. It is called again if an upload must start over.
Chunks = Callable[[], Iterator[bytes | bytearray]]


class Unavailable(OSError):
    """An object store fails in a way that may pass."""


class Storage(ABC):
    """Every method blocks, may be called from any thread, and fails with ``OSError``."""

    location: str
    is_local: bool  # Whether ``locate`` gives a path that this machine can open.
    supports_rename: bool  # Whether a folder can be renamed atomically.

    def locate(self, path: str) -> str:
        return f"{self.location}/{path}" if path else self.location

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The names directly inside a folder; none if it is absent."""

    @abstractmethod
    def files(self, folder: str) -> Iterator[tuple[str, int]]:
        """The names and sizes of all files below a folder; none if it is absent."""

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def read_into(self, path: str, offset: int, buffer: memoryview) -> None:
        """Fills the whole buffer, or raises ``EOFError``."""

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool:
        """Creates a small file atomically and durably. Of racing callers, only one gets True."""

    @abstractmethod
    def overwrite(self, path: str, data: bytes) -> None:
        """Sets a small file's contents, with no promise against power loss."""

    @abstractmethod
    def write(self, path: str, data: memoryview) -> None:
        """Writes a file of any size, durably."""

    def replace(self, path: str, data: bytes) -> None:
        """Writes a file durably, and so that no reader sees a part of it."""
        self.write(path, memoryview(data))

    @abstractmethod
    def add(self, path: str, chunks: Chunks, size: int) -> bool:
        """Streams a file that appears atomically. Returns False if it is known to exist."""

    def sync(self, folder: str, names: Iterable[str]) -> None:  # noqa: B027
        """Makes files durable that ``add`` or a script has written, if they are not yet."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Removes a file or a whole folder, if it is there."""

    def rename(self, source: str, target: str) -> None:
        """Durably moves a folder to where there is none. Only where ``supports_rename`` is true."""
        raise OSError(f"{self.location} cannot rename")

    def can_rename(self, source: str, target: str) -> bool:
        """Whether ``rename`` can move what is in one folder to the other. Neither need exist."""
        return self.supports_rename

    def hold(self) -> None:  # noqa: B027
        """From now on ``locate`` follows the root folder if that is moved, where it can."""

    def revalidate(self, folder: str) -> None:  # noqa: B027
        """Drops what this machine has cached of the way to a folder, and of the names in it."""

    def hurry(self, limit_s: float) -> contextlib.AbstractContextManager[None]:
        """In the block, a call of this thread waits out no outage that is longer than that."""
        return contextlib.nullcontext()

    def exists(self, path: str) -> bool:
        try:
            self.size(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True


def is_url(location: str) -> bool:
    """Also true of a mistyped one, which ``open_storage`` refuses: it must not become a folder."""
    return _URL.match(location) is not None


def lies_in(inner: str, outer: str) -> bool:
    """Whether ``inner`` is ``outer`` or below it. It compares only the text."""
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")
