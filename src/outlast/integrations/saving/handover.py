"""Hands a folder that a framework has saved over to the run, and leaves the user's files in it.

A large file is in both places as a hard link, so either side may delete its own. A small one is
copied, since those are the ones that people edit.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterable
from typing import Any

import xxhash

from outlast.checkpoints import folders
from outlast.integrations.saving import links
from outlast.integrations.saving.capture import LARGE_BYTES
from outlast.integrations.saving.writer import BackgroundWriter
from outlast.storage.factory import open_storage

RECIPE = "recipe.json"
_WRITERS = ".outlast-writers"  # In a folder that is out of sight: a file for each rank at work.

Keep = Callable[[str], bool]


class Handover:
    """All ranks make the same calls. Nodes may or may not share the folders."""

    def __init__(
        self,
        gather: Callable[[Any], list[Any]],
        writer: BackgroundWriter,
        rank: int,
        hidden_name: str,
        *,
        is_local_leader: bool,
    ) -> None:
        self._gather, self._writer, self._rank = gather, writer, rank
        self._hidden_name, self._is_local_leader = hidden_name, is_local_leader
        self._began_ns = time.time_ns()
        # What the folder held from before this training, with the times. It is no part of the save.
        self._stale: dict[str, int] = {}
        self._written = writer.start()

    def prepare(self, folder: str) -> None:
        """Before a save into ``folder``, in which an earlier launch or training may have saved."""
        self._writer.wait(self._written)
        self._gather(None)
        for name in self._listing(folder):
            with contextlib.suppress(FileNotFoundError):  # Another node has been quicker.
                status = os.lstat(path := os.path.abspath(f"{folder}/{name}"))
                if status.st_nlink > 1 and status.st_size >= LARGE_BYTES:
                    os.unlink(path)
                elif status.st_mtime_ns < self._began_ns:
                    self._stale[path] = status.st_mtime_ns
        self._gather(None)

    def take(
        self, folder: str, staging: str, require: Callable[[set[str]], None], keep: Keep | None
    ) -> list[str]:
        """Puts this rank's share of the files into ``staging``, and begins the captured writes.

        Returns the names of that share. Some of them may be empty until the writer is done.
        """
        folder = os.path.abspath(folder)
        hidden = f"{os.path.dirname(folder)}/{self._hidden_name}"

        def stays(name: str) -> bool:
            return keep is not None and name != RECIPE and keep(name)

        self._writer.wait(self._written)
        self._gather(None)
        if self._is_local_leader:
            shutil.rmtree(hidden, ignore_errors=True)  # Left by a launch that was killed.
        found = self._find(folder)
        seen = self._gather(found)
        require({name for each in seen for name in each})
        names = [name for name in found if _owner(name, seen) == self._rank]
        hides = any(captured and stays(name) for name, (captured, _) in found.items())
        for name in names:
            self._stage(f"{folder}/{name}", f"{staging}/{name}", stays=stays(name))
        if hides:
            os.makedirs(f"{folder}/{_WRITERS}", exist_ok=True)
            open(f"{folder}/{_WRITERS}/{self._rank}", "w").close()
        self._gather(None)
        if self._is_local_leader:
            _remove_files(folder, [name for name in found if not stays(name)])
        self._gather(None)
        if hides:
            with contextlib.suppress(FileNotFoundError):  # Another rank has been quicker.
                os.rename(folder, hidden)
        self._gather(None)
        self._written = self._writer.start()
        if hides:
            self._written = self._writer.then(lambda: self._show_if_last(hidden, folder))
        return names

    def _listing(self, folder: str) -> Iterable[str]:
        try:
            return folders.listing(open_storage(folder), "") if self._is_local_leader else {}
        except FileNotFoundError:  # Another node, which shares the folder, is at work on it.
            return {}

    def _find(self, folder: str) -> dict[str, tuple[bool, int]]:
        """The files that this rank could hand over: whether it has captured each, and its time."""
        found = {}
        if self._is_local_leader or self._writer.has_captured:
            for name in folders.listing(open_storage(folder), ""):
                path = f"{folder}/{name}"
                captured, written_ns = self._writer.is_captured(path), os.stat(path).st_mtime_ns
                if captured or (self._is_local_leader and self._stale.get(path) != written_ns):
                    found[name] = captured, written_ns
        self._stale.clear()
        return found

    def _stage(self, source: str, target: str, *, stays: bool) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        captured = self._writer.is_captured(source)
        is_large = captured or os.path.getsize(source) >= LARGE_BYTES
        if not os.path.islink(source) and (is_large or not stays):
            with contextlib.suppress(OSError):
                (links.link if stays else os.rename)(source, target)
                return
        if captured:
            self._writer.wait()
        shutil.copyfile(source, target)

    def _show_if_last(self, hidden: str, folder: str) -> None:
        """Of the ranks that write there, only the last can remove the folder of their marks."""
        os.unlink(f"{hidden}/{_WRITERS}/{self._rank}")
        try:
            os.rmdir(f"{hidden}/{_WRITERS}")
        except OSError:
            return
        try:
            os.rename(hidden, folder)
        except OSError:  # The script has put something under that name meanwhile.
            move(folders.listing(open_storage(hidden), ""), hidden, folder)
            shutil.rmtree(hidden)


def move(names: Iterable[str], source: str, target: str) -> None:
    """Within one file system."""
    for name in names:
        os.makedirs(os.path.dirname(f"{target}/{name}"), exist_ok=True)
        os.rename(f"{source}/{name}", f"{target}/{name}")


def put_back(source: str, folder: str, draft: str, keep: Keep) -> None:
    """Makes the user's ``folder`` from a local checkpoint. It is built as ``draft``."""
    shutil.rmtree(draft, ignore_errors=True)
    for name, size in folders.listing(open_storage(source), "").items():
        if name != RECIPE and keep(name):
            os.makedirs(os.path.dirname(target := f"{draft}/{name}"), exist_ok=True)
            with contextlib.suppress(OSError):
                if size >= LARGE_BYTES:
                    links.link(f"{source}/{name}", target)
                    continue
            shutil.copyfile(f"{source}/{name}", target)
    if os.path.isdir(draft):
        os.rename(draft, folder)


def _owner(name: str, seen: list[dict[str, list[int]]]) -> int:
    """A rank that has captured the file, or else one that sees its newest version."""
    newest = max(each[name] for each in seen if name in each)
    ranks = [rank for rank, each in enumerate(seen) if each.get(name) == newest]
    return ranks[xxhash.xxh3_64_intdigest(name.encode()) % len(ranks)]


def _remove_files(folder: str, names: Iterable[str]) -> None:
    """Also removes the empty folders, up to ``folder`` itself."""
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder}/{name}")
    for inner, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(inner)
