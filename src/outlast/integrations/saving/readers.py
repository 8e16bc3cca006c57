"""Makes a script wait for a file that is still being written, if it looks for that file.

It sees what Python's own functions open, list or move, and every program that is started. The files
are written under other names, so whoever else looks finds each one whole or not at all.
"""

import builtins
import contextlib
import functools
import io
import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from typing import Any

from outlast.storage.base import lies_in

_ON_FILES = ("open", "stat", "lstat", "access", "link", "remove", "unlink")
_ON_FOLDERS = ("listdir", "scandir", "rename", "replace")  # The last two also move files.
_PATH_KEYWORDS = ("file", "path", "src", "dst")
# shutil passes an option to a function only if it finds the function in one of these.
_SUPPORTS = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)


class ReaderGate:
    """Calls ``wait``, on the reader's thread, before an access to a file in ``folders``."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait
        self._suffixes: dict[str, str] = {}  # Of the files that are meant, by real folder.
        self._thread = threading.local()
        self._undo = contextlib.ExitStack()

    def close(self, folder: str, suffix: str) -> None:
        """From now on readers wait, if the file is below ``folder`` and its name ends so."""
        if not self._suffixes:
            for name in _ON_FILES:
                self._replace(os, name, self._before_file)
            for name in _ON_FOLDERS:
                self._replace(os, name, self._before_folder)
            self._replace(builtins, "open", self._before_file)
            self._replace(io, "open", self._before_file)
            self._replace(os, "system", self._before_program)
            self._replace(subprocess.Popen, "__init__", self._before_program)
        self._suffixes = self._suffixes | {os.path.realpath(folder): suffix}

    def open(self) -> None:
        self._suffixes = {}
        self._undo.close()

    def exempt_thread(self) -> None:
        self._thread.passes = True

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        """Lets the calling thread through, for a while."""
        before, self._thread.passes = getattr(self._thread, "passes", False), True
        try:
            yield
        finally:
            self._thread.passes = before

    def _replace(self, owner: object, name: str, must_wait: Callable[[list[Any]], bool]) -> None:
        real = getattr(owner, name)

        @functools.wraps(real)
        def gated(*arguments: Any, **options: Any) -> Any:
            if not getattr(self._thread, "passes", False):
                with self.passing():
                    if must_wait([*arguments[:2], *map(options.get, _PATH_KEYWORDS)]):
                        self._wait()
            return real(*arguments, **options)

        for functions in [each for each in _SUPPORTS if real in each]:
            functions.add(gated)
            self._undo.callback(functions.discard, gated)
        self._undo.callback(setattr, owner, name, real)
        setattr(owner, name, gated)

    def _before_file(self, arguments: list[Any]) -> bool:
        return any(
            path.endswith(suffix) and lies_in(os.path.realpath(path), folder)
            for path in _paths(arguments)
            for folder, suffix in self._suffixes.items()
        )

    def _before_folder(self, arguments: list[Any]) -> bool:
        paths = _paths(arguments) if any(arguments) else [os.curdir]
        return any(
            (lies_in(folder, real) or (lies_in(real, folder) and os.path.isdir(real)))
            for real in map(os.path.realpath, paths)
            for folder in self._suffixes
        ) or self._before_file(arguments)

    def _before_program(self, _: list[Any]) -> bool:
        return bool(self._suffixes)


def _paths(arguments: list[Any]) -> list[str]:
    return [os.fsdecode(each) for each in arguments if isinstance(each, str | bytes | os.PathLike)]
