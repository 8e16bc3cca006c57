"""A disk that loses power, under the real ``LocalStorage``.

Its calls go to a real folder. Beside that, it tracks what has been synced: a file's bytes as of its
last fsync, and a folder's entries as of the folder's.
"""

import os
import shutil
import stat

from outlast.storage import drafts, local

_CHANGES = {"open", "pwrite", "fsync", "link", "unlink", "rename", "mkdir", "ftruncate", "rmtree"}


class PowerLoss(BaseException):
    pass


class Disk:
    """Stands in for the modules ``os`` and ``shutil``."""

    def __init__(self, root, crash_at):
        self.root, self.crash_at, self.operations = root, crash_at, 0
        self._synced = {}
        self._held = []  # So that no inode number is used twice.
        for folder, _, names in os.walk(root):
            for path in (folder, *(f"{folder}/{name}" for name in names)):
                self._sync(path)

    def insert(self, monkeypatch):
        for module in (local, drafts):
            monkeypatch.setattr(module, "os", self)
            monkeypatch.setattr(module, "shutil", self)

    def __getattr__(self, name):
        real = getattr(shutil if name == "rmtree" else os, name)
        if name not in _CHANGES:
            return real

        def operation(*arguments, **options):
            if name != "open" or arguments[1] & os.O_CREAT:
                if self.operations >= self.crash_at:
                    raise PowerLoss
                self.operations += 1
            if name == "fsync":
                return self._sync(os.readlink(f"/proc/self/fd/{arguments[0]}"))
            return real(*arguments, **options)

        return operation

    def reboot(self, target, loses):
        """Writes what survives. Of what is unsynced it loses "data", "everything" or "nothing"."""
        self._copy(os.stat(self.root).st_ino, True, str(self.root), target, loses)

    def release(self):
        for fd in self._held:
            os.close(fd)

    def _sync(self, path):
        self._held.append(os.open(path, os.O_RDONLY))
        self._synced[os.stat(path).st_ino] = self._read(path)

    def _read(self, path):
        if os.path.isdir(path):
            entries = {name: os.stat(f"{path}/{name}") for name in os.listdir(path)}
            return {name: (s.st_ino, stat.S_ISDIR(s.st_mode)) for name, s in entries.items()}
        with open(path, "rb") as file:
            return file.read()

    def _copy(self, inode, is_folder, path, target, loses):
        lost = loses == "everything" or (loses == "data" and not is_folder)
        content = self._synced.get(inode, {} if is_folder else b"") if lost else self._read(path)
        if not is_folder:
            target.write_bytes(content)
            return
        target.mkdir()
        for name, entry in content.items():
            self._copy(*entry, f"{path}/{name}", target / name, loses)
