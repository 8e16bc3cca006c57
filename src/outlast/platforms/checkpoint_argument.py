"""``${checkpoint}`` in a script's arguments."""

import itertools
import os
import re

from outlast.errors import UsageError
from outlast.storage.base import is_url
from outlast.storage.factory import open_storage

PLACEHOLDER = "${checkpoint}"
_EMPTIED = re.compile(r"[-+\w.]*(resum|checkpoint|ckpt|load)[-\w.]*=", re.IGNORECASE)


def parse_folder(text: str) -> str:
    """Parses ``--checkpoint-dir``. It need not exist yet."""
    if not text or not text.isprintable():
        raise ValueError("a path or a URL")
    if is_url(text):
        return open_storage(text).location
    if os.path.exists(text) and not os.path.isdir(text):
        raise ValueError("a folder")
    return os.path.abspath(os.path.expanduser(text))


def is_used(argv: list[str], checkpoint_dir: str | None) -> bool:
    """Whether the arguments use the placeholder. Refuses uses that would silently not resume."""
    uses = [argument for argument in argv[1:] if PLACEHOLDER in argument]
    if uses and checkpoint_dir is None:
        raise UsageError(f"{uses[0]} needs --checkpoint-dir, the folder that the script saves in")
    for argument in uses:
        if re.search(r"\s", argument):
            raise UsageError(
                f"{PLACEHOLDER} is inside {argument!r}, which has spaces. Give it an argument of"
                f""" its own; for a shell: sh -c 'train "$@"' sh '--resume={PLACEHOLDER}'"""
            )
    for before, word in itertools.pairwise(argv if checkpoint_dir is not None and not uses else ()):
        argument = f"{before}=" if before.startswith("-") and not word else word
        if _EMPTIED.fullmatch(argument):
            raise UsageError(
                f"{word or before} has no value: the shell has probably replaced {PLACEHOLDER} with"
                f" nothing. Put it in single quotes: '{word}{PLACEHOLDER}'"
            )
    return bool(uses)


def fill(argv: list[str], checkpoint: str | None) -> list[str]:
    """Replaces the placeholder. With no checkpoint, drops that argument and its flag."""
    filled = argv[:1]
    for argument in argv[1:]:
        if checkpoint is not None or PLACEHOLDER not in argument:
            filled.append(argument.replace(PLACEHOLDER, checkpoint or ""))
        elif argument.startswith(PLACEHOLDER) and re.fullmatch(r"--?[A-Za-z][^=]*", filled[-1]):
            filled.pop()
    return filled
