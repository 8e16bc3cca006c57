"""Checks that the scripts, modules and folders that the user names exist, before any launch."""

import importlib.machinery
import os
import shutil
import sys

from outlast.errors import UsageError
from outlast.forkserver.protocol import Program, search_path
from outlast.storage.base import is_url

_LAUNCHER_WORDS = {
    "torchrun": "torchrun, so leave that word out",
    "accelerate": "`accelerate launch`, so write --launcher accelerate instead",
    "launch": "`accelerate launch`, so leave that word out",
    "deepspeed": "deepspeed, so write --launcher deepspeed instead",
}


def script(argv: list[str]) -> Program:
    path = argv[0]
    if not os.path.exists(path):
        hint = " To run a program, add --no-python." if shutil.which(path) else ""
        if path in _LAUNCHER_WORDS:
            hint = f" Outlast takes the place of {_LAUNCHER_WORDS[path]}."
        raise UsageError(f"the script {path} does not exist.{hint}")
    if os.path.isdir(path) and not os.path.exists(os.path.join(path, "__main__.py")):
        raise UsageError(f"the script {path} is a folder with no __main__.py")
    if not os.access(path, os.R_OK):
        raise UsageError(f"the script {path} cannot be read")
    return Program("script", argv)


def module(argv: list[str]) -> Program:
    top = argv[0].partition(".")[0]
    local = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) if top else None
    if not top or not (local or any(finder.find_spec(top, None) for finder in sys.meta_path)):
        raise UsageError(f"--module: there is no module named {argv[0]}")
    return Program("module", argv)


def validator(target: tuple[str, str], program: Program) -> Program:
    """Its module is looked for beside the script, then here, then where Python looks."""
    name, function = target
    if name.endswith(".py"):
        folder, name = os.path.split(os.path.abspath(name.removesuffix(".py")))
        folders = [folder]
    else:
        folders = [search_path(program.kind, program.argv[0]), os.getcwd(), *sys.path]
    top = name.partition(".")[0]
    home = next((f for f in folders if importlib.machinery.PathFinder.find_spec(top, [f])), None)
    if not top or (home is None and not any(f.find_spec(top, None) for f in sys.meta_path)):
        raise UsageError(f"--validate: there is no module named {name}")
    what = f"{home or os.getcwd()}:{name}:{function}"
    return Program("module", ["outlast.train.launch.validator_main", "name", what])


def command(argv: list[str]) -> Program:
    if shutil.which(argv[0]) is None:
        why = "is not executable" if os.path.exists(argv[0]) and "/" in argv[0] else "was not found"
        raise UsageError(f"the program {argv[0]} {why}")
    return Program("command", argv)


def make_folder(path: str, flag: str) -> None:
    if is_url(path):
        raise UsageError(
            f"{flag}: {path} must be a local folder. For one of that name, put ./ in front."
        )
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{flag}: cannot make {path}: {error.strerror}") from None
    if not os.access(path, os.W_OK):
        raise UsageError(f"{flag}: cannot write to {path}")
