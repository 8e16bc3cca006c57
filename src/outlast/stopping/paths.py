"""Resolves the folders that a job names, which may be inside a container."""

import contextlib
import os
import re
from dataclasses import replace

from outlast.platforms.clusters.containers import Container
from outlast.stopping.options import StopResult
from outlast.storage.base import is_url, lies_in
from outlast.system.processes import Process


def folder_identity(location: str, viewer: Process | None = None) -> object:
    """The device and inode of a folder as ``viewer`` sees it, or None if there is none."""
    if is_url(location):
        return location
    with contextlib.suppress(OSError):
        found = os.stat(f"/proc/{viewer.pid}/root{location}" if viewer else location)
        return found.st_dev, found.st_ino
    return None


class PathResolver:
    """Turns the paths of a process that may be in a container into ours."""

    def __init__(self, stack: contextlib.ExitStack, container: Container | None) -> None:
        self._stack = stack
        self._container = container
        self._opened: dict[str, str] = {}  # From our path for a folder to the job's.

    def resolve(self, location: str, viewer: Process | None) -> str:
        if is_url(location):
            return location
        mapped = self._container.host_path(location) if self._container else None
        if mapped is not None or viewer is None or not os.path.isabs(location):
            return mapped or location
        existing = location  # It may not exist yet.
        while existing != "/" and folder_identity(existing, viewer) is None:
            existing = os.path.dirname(existing)
        if folder_identity(existing, viewer) == folder_identity(existing):
            return location
        # /proc/PID/root vanishes when the process exits, which is before we verify. An open
        # descriptor keeps the folder reachable.
        try:
            fd = os.open(f"/proc/{viewer.pid}/root{existing}", os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return location
        self._stack.callback(os.close, fd)
        self._opened[f"/proc/self/fd/{fd}"] = existing
        return os.path.normpath(f"/proc/self/fd/{fd}/{os.path.relpath(location, existing)}")

    def to_job_paths(self, found: StopResult) -> StopResult:
        """Replaces paths through our own descriptors, which nobody else can use."""

        def rename(text: str) -> str:
            return re.sub(
                r"/proc/self/fd/\d+", lambda match: self._opened.get(match[0], match[0]), text
            )

        message, checkpoint = rename(found.message), found.checkpoint and rename(found.checkpoint)
        if checkpoint != found.checkpoint:
            message += "\n  That path is the job's own, and may go with its container."
        return replace(found, message=message, checkpoint=checkpoint)

    def resolve_argument(self, location: str, viewer: Process | None) -> str:
        """Resolves ``--checkpoint-dir``, which may be the container's path or the host's."""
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
            return own if shared or os.path.exists(own) else self.resolve(inner, viewer)
        return own if shared and _levels_missing(own) < _levels_missing(mapped) else mapped


def _levels_missing(path: str) -> int:
    """Before a job's first save, its folder may not exist under either name."""
    return 0 if os.path.exists(path) else 1 + _levels_missing(os.path.dirname(path))
