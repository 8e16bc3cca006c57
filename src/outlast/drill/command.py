"""The user's command, and how it is redirected to save into a scratch folder."""

import os
import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outlast.errors import UsageError
from outlast.net.endpoints import reserve_port
from outlast.platforms import command_line, run_flags
from outlast.platforms.flags import Flag
from outlast.platforms.launch_builder import TRANSLATORS, build_launch
from outlast.platforms.launchers import torchrun_flags
from outlast.storage.base import is_url, lies_in
from outlast.system import devices

# These flags belong to the user's real run or to its other nodes, so a drill drops them.
_DROPPED = (
    "--run-dir", "--reopen", "--log-dir", "--metrics-port", "--validate", "--keep", "--score",
    "--nnodes", "--node-rank", "--rdzv-", "--master-", "--local-addr", "--min-workers",
    "--standalone", "--launcher", "--resume-from",
)  # fmt: skip
_SIZE_FLAGS = {
    "torchrun": ["--nproc-per-node={}"],
    "accelerate": ["--num_processes={}"],
    "deepspeed": ["--include=", "--exclude=", "--num_gpus={}"],
}


@dataclass(frozen=True)
class CommandLine:
    """That of ``outlast drill``, taken apart."""

    launcher: str
    found: list[tuple[Flag, str]]  # The drill's flags, Outlast's and torchrun's.
    foreign: list[str]  # Accelerate's or DeepSpeed's flags, which are passed on as they are.
    command: list[str]

    @classmethod
    def parse(cls, argv: list[str], own: list[Flag]) -> "CommandLine":
        """``own`` are the drill's flags."""
        _, places = command_line.pick(argv, own)  # The script's arguments may lose some too.
        words = [argv[place] for place in places]
        launcher = run_flags.launcher_name(words)
        if launcher == "torchrun":
            found, command = command_line.scan(argv, [torchrun_flags.FLAGS, run_flags.FLAGS, own])
            return cls(launcher, found, [], command)
        if launcher not in TRANSLATORS:
            raise UsageError(f"a drill serves torch's launchers, and not --launcher {launcher}")
        start = places[-len(TRANSLATORS[launcher](words, lambda _: None).command)]
        head = argv[:start]
        found, places = command_line.pick(head, [*torchrun_flags.SHARED, *run_flags.FLAGS, *own])
        return cls(launcher, found, [head[n] for n in places if head[n] != "--"], argv[start:])


@dataclass(frozen=True)
class DrillCommand:
    launcher: str
    foreign: list[str]
    flags: dict[str, str | None]  # Those of ``outlast run``. A switch has None.
    command: list[str]
    workers: int
    can_shrink: bool
    detects_hangs: bool  # It is Python and has ranks, so heartbeats show a hang.
    checkpoint_dir: str | None

    @classmethod
    def of(cls, line: CommandLine, values: dict[str, Any]) -> "DrillCommand":
        """``values`` are those of the flags. What cannot be drilled raises ``UsageError``."""
        known = [*torchrun_flags.FLAGS, *run_flags.FLAGS]
        kept = {
            flag.name: text if flag.parse else None
            for flag, text in line.found
            if flag in known and not flag.name.startswith(_DROPPED)
        }
        if line.launcher == "torchrun":
            kept |= {"--standalone": None, "--log-dir": os.devnull}
        launch = build_launch([*_words(line.launcher, line.foreign, kept), "--", *line.command])
        if launch.settings.max_nodes > 1:
            raise UsageError("a drill runs on this machine, so give it the flags of a single one")
        min_nodes, max_nodes = values["nnodes"]
        least = values["min_workers"] or sys.maxsize
        can_shrink = launch.workers > 1 and (
            min_nodes < max_nodes or least < launch.workers * max_nodes
        )
        detects_hangs = launch.program.kind != "command" and launch.launcher.ranked
        job = cls(
            *(line.launcher, line.foreign, kept, line.command, launch.workers),
            *(can_shrink, detects_hangs, values["checkpoint_dir"]),
        )
        job._check()
        return job

    def agents(
        self, flags: dict[str, object], sizes: list[int] | None
    ) -> list[tuple[list[str], dict[str, str]]]:
        """The flags of ``outlast run`` for each node, and its variables.

        ``sizes`` has the workers of each node, if those are not the command's own.
        """
        flags = {**self.flags, **flags}
        if sizes is None or len(sizes) == 1:
            size = [each.format(*sizes) for each in _SIZE_FLAGS[self.launcher]] if sizes else []
            return [(_words(self.launcher, self.foreign, flags) + size, {})]
        del flags["--standalone"]
        with reserve_port(0) as reserved:
            flags |= {"--nnodes": len(sizes), "--master-port": reserved.getsockname()[1]}
        flags |= {"--master-addr": "127.0.0.1", "--local-addr": "127.0.0.1"}
        flags |= {"--rdzv-backend": "static", "--rdzv-endpoint": ""}  # Whatever PET_ variables say.
        agents, gpus, token = [], devices.gpus(), {"OUTLAST_TOKEN": secrets.token_hex()}
        for node, workers in enumerate(sizes):
            own = gpus[sum(sizes[:node]) :][:workers] if len(gpus) >= self.workers else []
            flags |= {"--node-rank": node}
            words = _words(self.launcher, [], flags | {"--nproc-per-node": workers})
            agents.append((words, token | ({"CUDA_VISIBLE_DEVICES": ",".join(own)} if own else {})))
        return agents

    def _check(self) -> None:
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


def _words(launcher: str, foreign: list[str], flags: Mapping[str, object]) -> list[str]:
    own = [name if value is None else f"{name}={value}" for name, value in flags.items()]
    return [f"--launcher={launcher}", *foreign, *own]
