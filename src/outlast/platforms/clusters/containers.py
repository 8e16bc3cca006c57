"""What Docker or Podman knows of a container: its process on this machine, and its mounts."""

import contextlib
import os
import posixpath
import re
import shutil
import subprocess
from dataclasses import dataclass
from datetime import datetime

import msgspec

from outlast.errors import UsageError

_ENGINES = ("docker", "podman")
_NAME = re.compile(r"/?[A-Za-z0-9][A-Za-z0-9_.-]{0,254}")
_ABSENT = re.compile(r"no such (container|object)|no container with", re.IGNORECASE)
_TIMEOUT_S = 30


class _InspectJson(msgspec.Struct, rename="pascal"):
    pass


class _ContainerState(_InspectJson):
    pid: int = 0
    running: bool = True
    paused: bool = False
    started_at: str = ""


class _Mount(_InspectJson):
    source: str = ""
    destination: str = ""


class _ContainerConfig(_InspectJson):
    working_dir: str | None = None


class _Inspection(_InspectJson):
    state: _ContainerState
    id: str = ""
    name: str = ""
    mounts: list[_Mount] | None = None
    config: _ContainerConfig | None = None


@dataclass(frozen=True)
class Container:
    id: str
    name: str
    pid: int | None  # None unless it is running.
    started_at: float | None
    working_dir: str
    mounts: dict[str, str]  # From the path inside to the host's, which is empty for a tmpfs.

    def has_name(self, name: str) -> bool:
        """Accepts the name, or at least the 12 characters of the id that the engines print."""
        name = name.removeprefix("/")
        return name == self.name or (len(name) >= 12 and self.id.startswith(name))

    def host_path(self, path: str) -> str | None:
        """Where a path inside the container lies on the host, if it is on a mount."""
        inner = posixpath.normpath(posixpath.join(self.working_dir, path))
        above = [m for m in self.mounts if posixpath.commonpath([m, inner]) == m]
        mount = max(above, key=len, default=None)
        if mount is None or not self.mounts[mount]:
            return None
        return os.path.normpath(os.path.join(self.mounts[mount], posixpath.relpath(inner, mount)))


def inspect(name: str) -> Container | None:
    """Asks each engine that is installed. None if they know no such container."""
    if not _NAME.fullmatch(name):
        raise UsageError(f"{name[:200]!r} is not a container's name or id")
    engines = list(filter(shutil.which, _ENGINES))
    if not engines:
        raise UsageError("--container needs docker or podman, and neither is on the PATH")
    known, problems = None, []
    for engine in engines:
        try:
            known = _inspect_with(engine, name.removeprefix("/")) or known
        except UsageError as error:
            problems.append(str(error))
        if known is not None and known.pid is not None:
            return known
    if problems and known is None:  # The engine that failed may be the one that runs it.
        raise UsageError("; ".join(problems))
    return known


def _inspect_with(engine: str, name: str) -> Container | None:
    command = [engine, "inspect", "--type", "container", name]
    what = f"`{engine} inspect`"
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"{what} gave no answer in {_TIMEOUT_S} s") from None
    except OSError as error:
        raise UsageError(f"{what} cannot be run: {error.strerror}") from None
    if done.returncode != 0:
        stderr = " ".join(done.stderr.decode(errors="replace").split())[:500]
        if _ABSENT.search(stderr):
            return None
        raise UsageError(f"{what} failed: {stderr or f'exit code {done.returncode}'}")
    try:
        found = msgspec.json.decode(done.stdout, type=list[_Inspection])
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise UsageError(f"{what} gave an answer that cannot be read: {error}") from None
    if found and found[0].state.paused:
        raise UsageError(f"{name} is paused, and cannot save: run `{engine} unpause {name}` first")
    return _container(found[0], name) if found else None


def _container(found: _Inspection, name: str) -> Container:
    state, started_at = found.state, None
    with contextlib.suppress(ValueError, OverflowError):
        started_at = datetime.fromisoformat(state.started_at).timestamp()
    mounts = [mount for mount in found.mounts or [] if mount.destination.startswith("/")]
    return Container(
        id=found.id,
        name=found.name.removeprefix("/") or name,
        pid=state.pid if state.running and state.pid > 0 else None,
        started_at=started_at,
        working_dir=posixpath.join("/", (found.config and found.config.working_dir) or ""),
        mounts={posixpath.normpath(mount.destination): mount.source for mount in mounts},
    )
