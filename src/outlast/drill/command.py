"""The user's command, and how it is turned to a scratch folder."""

import os
from dataclasses import dataclass

from outlast.errors import UsageError
from outlast.storage.base import is_url, lies_in


@dataclass(frozen=True)
class DrillCommand:
    flags: dict[str, str | None]  # Of outlast run, by name. A switch has None.
    command: list[str]
    workers: int
    shrinks: bool
    probed: bool  # A hang in it can be seen.
    checkpoint_dir: str | None

    def check(self) -> None:
        folder = self.checkpoint_dir
        if folder is None:
            return
        if not is_url(folder) and lies_in(os.getcwd(), os.path.realpath(folder)):
            raise UsageError(f"the script would save into the real {folder}, where you are working")
        if self._is_named(folder):
            return
        how = "Pass that folder to the script as an argument, and the drill will replace it."
        if is_url(folder) or not lies_in(folder, os.getcwd()):
            raise UsageError(f"the script would save into the real {folder}. {how}")
        if os.path.isdir(folder) and os.listdir(folder):
            raise UsageError(f"the script might save into {folder}, which is in use. {how}")

    def staged(self, scratch: str) -> tuple[list[str], str | None, str]:
        """The command, its checkpoint folder and its working folder, for one run."""
        folder, here = self.checkpoint_dir, os.getcwd()
        if folder is None:
            return self.command, None, here
        if self._is_named(folder):
            target = f"{scratch}/checkpoints"
            return self._redirected(folder, target), target, here
        # The script knows the folder by itself, so it gets a likeness of the working folder.
        real, likeness = here, f"{scratch}/work"
        for name in os.path.relpath(folder, here).split("/"):
            os.makedirs(likeness, exist_ok=True)
            for other in set(os.listdir(real) if os.path.isdir(real) else []) - {name}:
                os.symlink(f"{real}/{other}", f"{likeness}/{other}")
            real, likeness = f"{real}/{name}", f"{likeness}/{name}"
        if os.path.isdir(folder):
            os.mkdir(likeness)
        return self._redirected(folder, likeness), likeness, f"{scratch}/work"

    def _is_named(self, folder: str) -> bool:
        """A file in it, such as a config, says nothing about where the script saves."""
        return any(argument.endswith("\0") for argument in self._redirected(folder, "\0"))

    def _redirected(self, folder: str, target: str) -> list[str]:
        def redirect(argument: str) -> str:
            key, equals, value = argument.partition("=")
            prefix, value = (key + equals, value) if equals else ("", argument)
            path = (
                value.rstrip("/") if is_url(value) else os.path.realpath(os.path.expanduser(value))
            )
            real = folder if is_url(folder) else os.path.realpath(folder)
            inside = bool(value) and lies_in(path, real)
            return prefix + target + path.removeprefix(real) if inside else argument

        return [self.command[0], *map(redirect, self.command[1:])]
