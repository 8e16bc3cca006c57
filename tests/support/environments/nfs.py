"""A FUSE file system that caches names as an NFS client does, over a folder that is the server.

As nfs(5) describes it for ``lookupcache=all``: a client remembers what a name led to, or that it
was absent, until it sees that the folder has changed. It asks when the folder is opened, and hears
of it when it changes the folder itself. Here nothing else ends that memory, where a real client's
lasts up to a minute. What another client has removed is stale, and a file that is removed while it
is open here gets a name that begins with ``.nfs``. Locks are the mount's own.
"""

import collections
import contextlib
import errno
import os
import subprocess
import sys

from support.needs import need, need_namespaces, need_packages, need_program


class Mounts:
    def __init__(self, lab):
        need_namespaces("--mount")
        need(os.access("/dev/fuse", os.W_OK), "/dev/fuse")
        need_program("fusermount3", "fuse3")
        need_packages("mfusepy")
        self._lab, self.server = lab, lab.folder / "server"
        self.server.mkdir()
        self._mounted = {}

    def mount(self, name, *lacks):
        """It ``lacks`` any of "links" and "folder-renames"."""
        (folder := self._lab.folder / name).mkdir()
        command = sys.executable, "-m", __name__, self.server, folder, *lacks
        self._mounted[folder] = self._lab.spawn(*command, env={"PYTHONPATH": ":".join(sys.path)})
        self._mounted[folder].wait_for("mounted")
        return folder

    def close(self):
        for folder, daemon in self._mounted.items():
            subprocess.run(["umount", "--lazy", folder], check=True)
            daemon.process.kill()
            daemon.process.wait()


def _fail(number):
    raise OSError(number, os.strerror(number))


def _by_path(handle):
    return f"/proc/self/fd/{handle}"


class _Client:
    """A handle is a descriptor that follows the server's file wherever it is moved."""

    use_ns = True

    def __init__(self, server, lacks):
        self._root, self._lacks = os.open(server, os.O_PATH), lacks
        self._names = collections.defaultdict(dict)  # By the folder's inode. None is "absent".
        self._listings = {}  # As of the last look. They stand for the folder's change counter.
        self._open = collections.Counter()

    def init_with_config(self, connection, config):
        """The kernel caches nothing, so all that is remembered is remembered here."""
        config.entry_timeout = config.negative_timeout = config.attr_timeout = 0
        config.use_ino = config.hard_remove = config.direct_io = True
        print("mounted", flush=True)

    def _find(self, path):
        handle = self._root
        for name in filter(None, path.split("/")):
            inode = os.fstat(handle).st_ino
            if inode not in self._listings:
                self._revalidate(handle)
            names = self._names[inode]
            if name not in names:
                try:
                    names[name] = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=handle)
                except FileNotFoundError:
                    names[name] = None
            if (handle := names[name]) is None:
                _fail(errno.ENOENT)
            if os.fstat(handle).st_nlink == 0:
                os.close(names.pop(name))
                _fail(errno.ESTALE)
        return handle

    def _revalidate(self, folder):
        inode = os.fstat(folder).st_ino
        listing = {entry.name: entry.inode() for entry in os.scandir(_by_path(folder))}
        if self._listings.get(inode) != listing:
            self._listings[inode] = listing
            for handle in filter(None, self._names.pop(inode, {}).values()):
                os.close(handle)

    @contextlib.contextmanager
    def _changing(self, path):
        parent, name = os.path.split(path)
        folder = os.dup(self._find(parent))
        try:
            yield f"{_by_path(folder)}/{name}"
        finally:
            self._revalidate(folder)
            os.close(folder)

    def getattr(self, path, fh=None):
        status = os.fstat(fh or self._find(path))
        kept = "st_mode", "st_nlink", "st_size", "st_ino", "st_uid", "st_gid"
        return {key: getattr(status, key) for key in kept} | {"st_mtime": status.st_mtime_ns}

    def opendir(self, path):
        self._revalidate(self._find(path))
        return 0

    def readdir(self, path, fh):
        entries = os.scandir(_by_path(self._find(path)))
        return [(entry.name, {"st_ino": entry.inode()}, 0) for entry in entries]

    def open(self, path, flags):
        return self._opened(os.open(_by_path(self._find(path)), flags & ~os.O_NOFOLLOW))

    def create(self, path, mode, flags):
        with self._changing(path) as real:
            return self._opened(os.open(real, flags, mode))

    def _opened(self, fh):
        self._open[os.fstat(fh).st_ino] += 1
        return fh

    def release(self, path, fh):
        inode, name = os.fstat(fh).st_ino, os.readlink(_by_path(fh))
        self._open[inode] -= 1
        if not self._open[inode] and os.path.basename(name).startswith(".nfs"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name)
        os.close(fh)

    def read(self, path, size, offset, fh):
        return os.pread(self._fresh(fh), size, offset)

    def write(self, path, data, offset, fh):
        return os.pwrite(self._fresh(fh), data, offset)

    def _fresh(self, fh):
        return fh if os.fstat(fh).st_nlink else _fail(errno.ESTALE)

    def truncate(self, path, length, fh=None):
        os.truncate(_by_path(fh or self._find(path)), length)

    def mkdir(self, path, mode):
        with self._changing(path) as real:
            os.mkdir(real, mode)

    def rmdir(self, path):
        with self._changing(path) as real:
            os.rmdir(real)

    def unlink(self, path):
        with self._changing(path) as real:
            inode = os.lstat(real).st_ino
            if not self._open[inode]:
                os.unlink(real)
            elif os.path.basename(path).startswith(".nfs"):
                _fail(errno.EBUSY)
            else:
                os.rename(real, f"{os.path.dirname(real)}/.nfs{inode:024x}")

    def rename(self, old, new):
        with self._changing(old) as source, self._changing(new) as target:
            if "folder-renames" in self._lacks and os.path.isdir(source):
                _fail(errno.ENOTSUP)
            os.rename(source, target)

    def link(self, new, old):
        if "links" in self._lacks:
            _fail(errno.EPERM)
        with self._changing(old) as source, self._changing(new) as target:
            os.link(source, target)


def _main(server, folder, *lacks):
    import mfusepy

    mfusepy.FUSE(_Client(server, lacks), folder, foreground=True, nothreads=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
