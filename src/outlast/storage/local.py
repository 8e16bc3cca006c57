"""Storage on a local or shared file system."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator

from outlast.storage.base import Storage

_DRAFT = ".draft-"
_BLOCK_BYTES = 4096
_WRITE_BYTES = 64 * 2**20
_DIRECT_FROM_BYTES = 2**20


class LocalStorage(Storage):
    is_local = True
    supports_rename = True

    def __init__(self, root: str) -> None:
        self.location = os.path.abspath(root)
        self._held: int | None = None

    def hold(self) -> None:
        if self._held is None:
            self._held = os.open(self.location, os.O_PATH | os.O_DIRECTORY)

    def locate(self, path: str) -> str:
        root = self.location
        if self._held is not None and not _leads_to(root, self._held):
            with contextlib.suppress(OSError):
                moved = os.readlink(f"/proc/self/fd/{self._held}")
                root = moved if _leads_to(moved, self._held) else root
        return f"{root}/{path}" if path else root

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.locate(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self, folder: str) -> Iterator[tuple[str, int]]:
        if os.path.lexists(self.locate(folder)):
            yield from _walk(self.locate(folder), "", [])

    def size(self, path: str) -> int:
        with _opened(self.locate(path), os.O_RDONLY) as fd:  # Opening defeats NFS's stale sizes.
            return os.fstat(fd).st_size

    def read(self, path: str) -> bytes:
        with open(self.locate(path), "rb", buffering=0) as file:
            return file.read()

    def read_into(self, path: str, offset: int, buffer: memoryview) -> None:
        with _opened(self.locate(path), os.O_RDONLY) as fd:
            done = 0
            while done < len(buffer):
                count = os.preadv(fd, [buffer[done:]], offset + done)
                if count == 0:
                    raise EOFError(path)
                done += count

    def create(self, path: str, data: bytes) -> bool:
        created = self.add(path, iter([data]), len(data))
        if created:
            _sync_folder(os.path.dirname(self.locate(path)))
        return created

    def add(self, path: str, chunks: Iterator[bytes | bytearray], size: int) -> bool:
        target = self.locate(path)
        draft = f"{self._make_parent(target)}/{_DRAFT}{os.urandom(8).hex()}"
        try:
            with _opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
                at = 0
                for chunk in chunks:
                    _write_all(fd, memoryview(chunk), at=at)
                    at += len(chunk)
                os.fsync(fd)
            try:
                os.link(draft, target)
            except FileExistsError:
                # NFS repeats a request whose answer was lost, and then reports our own link.
                if os.stat(draft).st_nlink < 2:
                    return False
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
        return True

    def sync(self, folder: str, names: Iterable[str]) -> None:
        root = self.locate("")
        folders = {root}
        for path in (f"{root}/{folder}/{name}" for name in names):
            with _opened(path, os.O_RDONLY) as fd:
                os.fsync(fd)
            while (path := os.path.dirname(path)) not in folders:
                folders.add(path)
        for each in folders:
            _sync_folder(each)

    def overwrite(self, path: str, data: bytes) -> None:
        target = self.locate(path)
        self._make_parent(target)
        with _opened(target, os.O_WRONLY | os.O_CREAT) as fd:  # In place: a full disk allows it.
            _write_all(fd, memoryview(data))
            os.ftruncate(fd, len(data))

    def write(self, path: str, data: memoryview) -> None:
        target = self.locate(path)
        folder = self._make_parent(target)
        with _opened(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
            done = _write_direct(fd, data) if len(data) >= _DIRECT_FROM_BYTES else 0
            _write_all(fd, data, done)
            os.fsync(fd)
        _sync_folder(folder)

    def replace(self, path: str, data: bytes) -> None:
        target = self.locate(path)
        folder = self._make_parent(target)
        draft = f"{folder}/{_DRAFT}{os.urandom(8).hex()}"
        try:
            with _opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
                _write_all(fd, memoryview(data))
                os.fsync(fd)
            os.rename(draft, target)
        except OSError:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
            raise
        _sync_folder(folder)

    def remove(self, path: str) -> None:
        target = self.locate(path)
        with contextlib.suppress(FileNotFoundError):
            if os.path.isdir(target) and not os.path.islink(target):
                shutil.rmtree(target)
            else:
                os.unlink(target)

    def rename(self, source: str, target: str) -> None:
        source, target = self.locate(source), self.locate(target)
        folder = self._make_parent(target)
        os.rename(source, target)
        _sync_folder(folder)
        _sync_folder(os.path.dirname(source))

    def can_rename(self, source: str, target: str) -> bool:
        one, other = (_nearest(self.locate(folder)) for folder in (source, target))
        absent = f"{_DRAFT}{os.urandom(8).hex()}"
        # A rename between two mounts of one device fails too. Linux reports that before it looks
        # the name up, so try one with a name that does not exist.
        try:
            os.rename(f"{one}/{absent}", f"{other}/{absent}")
        except OSError as error:
            if error.errno == errno.EXDEV:
                return False
        return os.stat(one).st_dev == os.stat(other).st_dev

    def _make_parent(self, path: str) -> str:
        folder = os.path.dirname(path)
        if not os.path.isdir(folder):
            # Do not create a deleted run folder again.
            if self._held is not None and folder == self.location:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), folder)
            parent = self._make_parent(folder)
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
            _sync_folder(parent)
        return folder


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


def _leads_to(path: str, fd: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(fd))
    except OSError:
        return False


def _nearest(path: str) -> str:
    """The path, or else the folder that it would be made in."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if os.path.islink(path) and not os.path.exists(path):
        raise OSError(errno.ENOENT, f"It links to {os.readlink(path)}, which is not there", path)
    return path


def _sync_folder(folder: str) -> None:
    with _opened(folder, os.O_RDONLY | os.O_DIRECTORY) as fd:
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot.
                raise


def _walk(path: str, name: str, above: list[tuple[int, int]]) -> Iterator[tuple[str, int]]:
    """Follows links, as a copy of the files must."""
    status = os.stat(path)
    identity = status.st_dev, status.st_ino
    if stat.S_ISREG(status.st_mode) and name:
        yield name, status.st_size
    elif identity in above:
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
    else:  # A pipe or a device fails here, as what is not a folder.
        for child in sorted(os.listdir(path)):
            if not re.fullmatch(rf"\{_DRAFT}[0-9a-f]{{16}}", child):
                yield from _walk(
                    f"{path}/{child}", f"{name}/{child}".lstrip("/"), [*above, identity]
                )


def _write_all(fd: int, data: memoryview, done: int = 0, *, at: int = 0) -> None:
    while done < len(data):
        done += os.pwrite(fd, data[done : done + _WRITE_BYTES], at + done)


def _write_direct(fd: int, data: memoryview) -> int:
    """Writes whole blocks past the page cache, as far as that is allowed. Returns how far.

    It is faster, and does not push the training data out of the cache.
    """
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    end = len(data) - len(data) % _BLOCK_BYTES
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
        with data[:end] as blocks:
            _write_all(fd, blocks)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT):
            raise
        return 0
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)
    return end
