"""Hard links between the user's checkpoint and the run's, which a write in place would ruin.

They are read-only. If the script itself opens one to write, it first gets a file of its own.
"""

import contextlib
import functools
import os
import shutil
import stat
import sys
from typing import Any

from outlast.worker.pytorch import patches

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_MARK = stat.S_ISVTX  # On a file it means nothing else. shutil copies it along with the mode.


def link(source: str, target: str) -> None:
    os.link(source, target)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        os.chmod(target, stat.S_IMODE(os.stat(target).st_mode) & ~_WRITABLE | _MARK)


@functools.cache
def copy_on_write() -> None:
    """From now on, in this process. ``torch.save`` opens its file where Python does not see it."""
    sys.addaudithook(_on_audit)
    patches.announce_saves(functools.partial(_detach, keeps_contents=False))


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & os.O_ACCMODE and not isinstance(arguments[0], int):
        _detach(arguments[0], keeps_contents=not arguments[2] & os.O_TRUNC)


def _detach(name: Any, *, keeps_contents: bool) -> None:
    try:
        mode = os.stat(name).st_mode
    except (OSError, ValueError):
        return
    if not stat.S_ISREG(mode) or mode & (_WRITABLE | _MARK) != _MARK:
        return
    path = os.path.realpath(os.fsdecode(name))
    own = f"{path}.{os.urandom(4).hex()}"
    shutil.copyfile(path if keeps_contents else os.devnull, own)
    os.replace(own, path)
