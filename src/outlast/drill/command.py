"""The user's command, and how it is redirected to save into a scratch folder."""

import os
from dataclasses import dataclass

from outlast.errors import UsageError
from outlast.storage.base import is_url, lies_in


@dataclass(frozen=True)
class DrillCommand:
    flags: dict[str, str | None]  # Those of ``outlast run``. A switch has None.
    command: list[str]
    workers: int
    can_shrink: bool
    detects_hangs: bool  # It is Python and has ranks, so heartbeats show a hang.
    checkpoint_dir: str | None

    def check(self) -> None:
        """Raises ``UsageError`` if a drill could touch the user's real checkpoints."""
        folder = self.checkpoint_dir
        if folder is None:
            return
        if not is_url(folder) and lies_in(os.getcwd(), os.path.realpath(folder)):
            raise UsageError(f"the script would save into the real {folder}, where you are working")
        if self._is_an_argument(folder):
            return
        how = "Pass that folder to the script as an argument, and the drill will replace it."
        if is_url(folder) or not lies_in(folder, os.getcwd()):
            raise UsageError(f"the script would save into the real {folder}. {how}")
        if os.path.isdir(folder) and os.listdir(folder):
            raise UsageError(f"the script might save into {folder}, which is in use. {how}")

    def redirect_to(self, scratch: str) -> tuple[list[str], str | None, str]:
        """Returns the command, the checkpoint folder and the working folder for one trial."""
        folder, here = self.checkpoint_dir, os.getcwd()
        if folder is None:
            return self.command, None, here
        if self._is_an_argument(folder):
            target = f"{scratch}/checkpoints"
            return self._replace_folder(folder, target), target, here
        # No argument names the folder, so the script has its relative path built in. Run it in a
        # mirror of the working folder, where everything but that path links to the real thing.
        real, mirror = here, f"{scratch}/work"
        for name in os.path.relpath(folder, here).split("/"):
            os.makedirs(mirror, exist_ok=True)
            for other in set(os.listdir(real) if os.path.isdir(real) else []) - {name}:
                os.symlink(f"{real}/{other}", f"{mirror}/{other}")
            real, mirror = f"{real}/{name}", f"{mirror}/{name}"
        if os.path.isdir(folder):
            os.mkdir(mirror)
        return self._replace_folder(folder, mirror), mirror, f"{scratch}/work"

    def _is_an_argument(self, folder: str) -> bool:
        """Whether an argument is that very folder. One that is a file in it does not count."""
        return any(argument.endswith("\0") for argument in self._replace_folder(folder, "\0"))

    def _replace_folder(self, folder: str, target: str) -> list[str]:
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
