"""Another launcher's command line in torchrun's terms, and what its workers see differently.

Going through torchrun's flags gives these launchers the same rendezvous, and lets Slurm and
Kubernetes fill in what they leave out.
"""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass

from outlast.agent.launch import Launch, Launcher
from outlast.errors import UsageError
from outlast.platforms import run_flags
from outlast.platforms.flags import Flag
from outlast.platforms.launchers import torchrun_flags

OWN_TABLES = [torchrun_flags.SHARED, run_flags.FLAGS]


@dataclass(frozen=True, kw_only=True)
class Translation:
    flags: list[str]  # torchrun's and Outlast's, with one word each.
    command: list[str]
    spellings: dict[str, str]  # What the user calls some of torchrun's flags.
    launcher: Callable[[Launch], Launcher]  # Gets the launch that torchrun's flags describe.

    @property
    def argv(self) -> list[str]:
        return [*self.flags, "--", *self.command]

    def reword(self, text: str) -> str:
        return re.sub(r"--[\w-]+", lambda flag: self.spellings.get(flag[0], flag[0]), text)

    def apply(self, launch: Launch) -> Launch:
        rendezvous = launch.rendezvous
        return dataclasses.replace(
            launch,
            launcher=self.launcher(launch),
            rendezvous=dataclasses.replace(rendezvous, flag=self.reword(rendezvous.flag)),
            store_port_flag=self.reword(launch.store_port_flag),
            reword=self.reword,
        )


def word(flag: Flag, text: str) -> str:
    return f"{flag.name}={text}" if flag.parse else flag.name


def own_flags(launcher: str, found: list[tuple[Flag, str]], command: list[str]) -> list[str]:
    """Outlast's flags among those that were found, to be passed on as they are."""
    if not command:
        raise UsageError("no script is named: outlast run [flags] SCRIPT [args]")
    if any(flag.name == "--bare" for flag, _ in found):
        raise UsageError(f"--bare and --launcher {launcher} cannot be used together")
    return [
        word(flag, text)
        for flag, text in found
        if flag.name != "--launcher" and any(flag in table for table in OWN_TABLES)
    ]
