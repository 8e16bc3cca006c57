"""Where a run's files live. Paths are relative to its root, with forward slashes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from outlast.errors import UsageError


class Storage(ABC):
    """Every method blocks, may be called from any thread, and fails with ``OSError``."""

    location: str
    renames: bool  # Whether a folder can be renamed atomically.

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
        """Makes a small file, whole and durable, unless it exists. Of rivals, one gets True."""

    @abstractmethod
    def overwrite(self, path: str, data: bytes) -> None:
        """Sets a small file's contents, with no promise against power loss."""

    @abstractmethod
    def write(self, path: str, data: memoryview) -> None:
        """Writes a file of any size, durably."""

    @abstractmethod
    def add(self, path: str, chunks: Iterator[bytes | bytearray], size: int) -> bool:
        """Streams a file that appears whole. Where storage can tell, False means that it exists."""

    def sync(self, folder: str, names: Iterable[str]) -> None:  # noqa: B027
        """Makes files durable that ``add`` or a script has written, if they are not yet."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Removes a file or a whole folder, if it is there."""

    def rename(self, source: str, target: str) -> None:
        """Durably moves a folder to where there is none. Only where ``renames`` is true."""
        raise OSError(f"{self.location} cannot rename")

    def exists(self, path: str) -> bool:
        try:
            self.size(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True


def is_url(location: str) -> bool:
    return "://" in location


def lies_in(inner: str, outer: str) -> bool:
    """By their spelling alone. A folder lies in itself."""
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


def open_storage(location: str) -> Storage:
    if not is_url(location):
        from outlast.checkpoints.local import LocalStorage

        return LocalStorage(location)
    if not location.startswith(("s3://", "gs://", "az://")):
        raise UsageError(f"{location}: a URL must begin with s3://, gs:// or az://")
    try:
        from outlast.checkpoints.cloud import CloudStorage
    except ImportError:
        raise UsageError(f"{location} needs Outlast's `cloud` extra (obstore)") from None
    return CloudStorage(location)
