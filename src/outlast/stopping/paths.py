"""The way to the folders that a job names, which may be in a container."""

import contextlib
import os
import re
from dataclasses import replace

from outlast.platforms.clusters.containers import Container
from outlast.stopping.options import StopResult
from outlast.storage.base import is_url, lies_in
from outlast.system.processes import Process


def folder_identity(location: str, viewer: Process | None = None) -> object:
    """None if there is no such folder."""
    if is_url(location):
        return location
    with contextlib.suppress(OSError):
        found = os.stat(f"/proc/{viewer.pid}/root{location}" if viewer else location)
        return found.st_dev, found.st_ino
    return None


class Paths:
    """Turns the paths of a process that may be in a container into ours."""

    def __init__(self, stack: contextlib.ExitStack, container: Container | None) -> None:
        self._stack = stack
        self._container = container
        self._held: dict[str, str] = {}  # Our way to a folder, and the job's name for it.

    def reach(self, location: str, viewer: Process | None) -> str:
        if is_url(location):
            return location
        mapped = self._container.host_path(location) if self._container else None
        if mapped is not None or viewer is None or not os.path.isabs(location):
            return mapped or location
        theirs = location  # It may not exist yet.
        while theirs != "/" and folder_identity(theirs, viewer) is None:
            theirs = os.path.dirname(theirs)
        if folder_identity(theirs, viewer) == folder_identity(theirs):
            return location
        try:  # The way through /proc closes when the process exits; an open folder does not.
            held = os.open(f"/proc/{viewer.pid}/root{theirs}", os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return location
        self._stack.callback(os.close, held)
        self._held[f"/proc/self/fd/{held}"] = theirs
        return os.path.normpath(f"/proc/self/fd/{held}/{os.path.relpath(location, theirs)}")

    def as_the_job_names_them(self, found: StopResult) -> StopResult:
        """The ways through our own descriptors mean nothing to anyone else."""

        def rename(text: str) -> str:
            return re.sub(r"/proc/self/fd/\d+", lambda way: self._held.get(way[0], way[0]), text)

        message, checkpoint = rename(found.message), found.checkpoint and rename(found.checkpoint)
        if checkpoint != found.checkpoint:
            message += "\n  That path is the job's own, and may go with its container."
        return replace(found, message=message, checkpoint=checkpoint)

    def given(self, location: str, viewer: Process | None) -> str:
        """A user who stops a container may name a folder as it does, or as its host does."""
        if self._container is None or is_url(location):
            return location
        inner = os.path.normpath(os.path.join(self._container.working_dir, location))
        own = os.path.abspath(location)
        mapped = self._container.host_path(inner)
        shared = any(
            os.path.isabs(source) and lies_in(own, source)
            for source in map(os.path.normpath, self._container.mounts.values())
        )
        if mapped is None:
            return own if shared or os.path.exists(own) else self.reach(inner, viewer)
        return own if shared and _levels_missing(own) < _levels_missing(mapped) else mapped


def _levels_missing(path: str) -> int:
    """Before a job's first save, its folder may not exist under either name."""
    return 0 if os.path.exists(path) else 1 + _levels_missing(os.path.dirname(path))
