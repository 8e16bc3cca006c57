"""Storage on a local or shared file system.

An NFS client remembers for up to a minute what a name led to, or that it was absent. It checks that
when the folder is opened. So before a name counts as absent, the folders above it are opened.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from outlast.storage.base import Chunks, Storage
from outlast.storage.drafts import DRAFT, draft_name, publish

T = TypeVar("T")
# Our drafts, and what NFS and FUSE call a removed file while some process has it open.
_NO_FILE = re.compile(rf"\{DRAFT}[0-9a-f]{{16}}|\.(nfs|fuse_hidden)[0-9a-f]{{16,}}")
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

    def revalidate(self, folder: str) -> None:
        path = self.locate("")
        for name in ["", *filter(None, folder.split("/"))]:
            path = os.path.join(path, name)
            if not _reopen(path):
                return

    def names(self, folder: str) -> list[str]:
        self.revalidate(os.path.dirname(folder))
        try:
            return self._freshly(folder, os.listdir)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self, folder: str) -> Iterator[tuple[str, int]]:
        self.revalidate(folder)
        try:
            self._freshly(folder, os.lstat)
        except (FileNotFoundError, NotADirectoryError):
            return
        yield from _walk(self.locate(folder), "", [])

    def size(self, path: str) -> int:
        def size_of(target: str) -> int:
            with _opened(target, os.O_RDONLY) as fd:  # Opening defeats NFS's stale sizes.
                return os.fstat(fd).st_size

        return self._freshly(path, size_of)

    def read(self, path: str) -> bytes:
        def read_all(target: str) -> bytes:
            with open(target, "rb", buffering=0) as file:
                return file.read()

        return self._freshly(path, read_all)

    def read_into(self, path: str, offset: int, buffer: memoryview) -> None:
        def fill(target: str) -> None:
            with _opened(target, os.O_RDONLY) as fd:
                done = 0
                while done < len(buffer):
                    count = os.preadv(fd, [buffer[done:]], offset + done)
                    if count == 0:
                        raise EOFError(path)
                    done += count

        self._freshly(path, fill)

    def create(self, path: str, data: bytes) -> bool:
        created = self.add(path, lambda: iter([data]), len(data))
        if created:
            _sync_folder(os.path.dirname(self.locate(path)))
        return created

    def add(self, path: str, chunks: Chunks, size: int) -> bool:
        target = self.locate(path)
        draft = f"{self._prepare(path)}/{draft_name()}"
        try:
            with _opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
                at = 0
                for chunk in chunks():
                    _write_all(fd, memoryview(chunk), at=at)
                    at += len(chunk)
                os.fsync(fd)
            return publish(draft, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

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
        self._prepare(path)
        with _opened(target, os.O_WRONLY | os.O_CREAT) as fd:  # In place: a full disk allows it.
            _write_all(fd, memoryview(data))
            os.ftruncate(fd, len(data))

    def write(self, path: str, data: memoryview) -> None:
        target, folder = self.locate(path), self._prepare(path)
        with _opened(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
            done = _write_direct(fd, data) if len(data) >= _DIRECT_FROM_BYTES else 0
            _write_all(fd, data, done)
            os.fsync(fd)
        _sync_folder(folder)

    def replace(self, path: str, data: bytes) -> None:
        target, folder = self.locate(path), self._prepare(path)
        draft = f"{folder}/{draft_name()}"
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
        self.revalidate(os.path.dirname(path))
        with contextlib.suppress(FileNotFoundError):
            self._freshly(path, _remove)

    def rename(self, source: str, target: str) -> None:
        self.revalidate(os.path.dirname(source))
        folder = self._prepare(target)
        source, target = self.locate(source), self.locate(target)
        os.rename(source, target)
        _sync_folder(folder)
        _sync_folder(os.path.dirname(source))

    def can_rename(self, source: str, target: str) -> bool:
        one, other = (_nearest(self.locate(folder)) for folder in (source, target))
        absent = draft_name()
        # A rename between two mounts of one device fails too. Linux reports that before it looks
        # the name up, so try one with a name that does not exist.
        try:
            os.rename(f"{one}/{absent}", f"{other}/{absent}")
        except OSError as error:
            if error.errno == errno.EXDEV:
                return False
        return os.stat(one).st_dev == os.stat(other).st_dev

    def _freshly(self, path: str, operation: Callable[[str], T]) -> T:
        """Tries once more if it fails in a way that this machine's cache of names may explain."""
        try:
            return operation(self.locate(path))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
        above = os.path.dirname(self.locate(path))
        while not _reopen(above) and above != "/":  # The root may be new to this machine too.
            above = os.path.dirname(above)
        self.revalidate(os.path.dirname(path))
        return operation(self.locate(path))

    def _prepare(self, path: str) -> str:
        """Returns the folder to write a file into, which then exists."""
        self.revalidate(os.path.dirname(path))
        return self._make_parent(self.locate(path))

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


def _reopen(folder: str) -> bool:
    """Returns False if it is not there."""
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:
        return error.errno == errno.EACCES
    return True


def _remove(path: str) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        os.unlink(path)
        return
    try:
        shutil.rmtree(path)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOTEMPTY):
            raise
        # NFS keeps a file that is open here under another name, and with it the folders above.
        shutil.rmtree(path, ignore_errors=True)
        if any(_walk(path, "", [])):
            raise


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
            if not _NO_FILE.fullmatch(child):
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
