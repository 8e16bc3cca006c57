"""Parses a command line that ends in a script. Everything after its name belongs to the script.

Only other launchers' flags may be abbreviated, because those launchers allow it. If ours could be,
any flag that a release adds could make a user's command line ambiguous.
"""

import difflib
import os
import textwrap
from collections.abc import Iterator
from typing import Any

from outlast.errors import UsageError
from outlast.platforms.flags import Flag
from outlast.platforms.launchers import deepspeed_flags, paddle_flags, torchrun_flags

LAUNCHER_FLAGS: dict[str, list[Flag]] = {
    "torchrun": torchrun_flags.FLAGS,
    "accelerate": [],  # Only Accelerate's own parser knows them.
    "deepspeed": deepspeed_flags.FLAGS,
    "paddle": paddle_flags.FLAGS,
}
# The flags with which the other launchers' command lines usually begin.
_TELLING_FLAGS = {
    "accelerate": "config_file num_processes num_machines multi_gpu mixed_precision cpu gpu_ids",
    "deepspeed": "num_gpus num_nodes hostfile include",
}


def scan(argv: list[str], tables: list[list[Flag]]) -> tuple[list[tuple[Flag, str]], list[str]]:
    """Returns the flags with their texts, and the command. Earlier tables win a clash of names."""
    found: list[tuple[Flag, str]] = []
    rest = list(argv)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        name, equals, text = word.partition("=")
        if not word.startswith("--") and len(name) > 2:
            name, equals, text = word[:2], "=", word[2:]
        flag = _look_up(name, tables)
        if flag.parse is None and equals:
            raise UsageError(f"{flag.name} takes no value")
        if flag.parse is not None and not equals:
            if not rest or rest[0].startswith("--"):
                raise UsageError(f"{flag.name} needs a value")
            text = rest.pop(0)
        found.append((flag, text if flag.parse else "1"))
    return found, rest


def pick(argv: list[str], flags: list[Flag]) -> tuple[list[tuple[Flag, str]], list[int]]:
    """Finds these flags among unknown words. Returns them, and the places of the other words."""
    spellings = {spelling: flag for flag in flags for spelling in flag.spellings}
    found: list[tuple[Flag, str]] = []
    others: list[int] = []
    words = enumerate(argv)
    for place, word in words:
        name, equals, text = word.partition("=")
        if (flag := spellings.get(name)) is None:
            others.append(place)
        elif flag.parse is None:
            found.append((flag, "1"))
        else:
            found.append((flag, text if equals else next(words, (0, ""))[1]))
    return found, others


def _look_up(name: str, tables: list[list[Flag]]) -> Flag:
    spellings = {
        spelling: flag for table in tables[::-1] for flag in table for spelling in flag.spellings
    }
    if name in spellings:
        return spellings[name]
    for table in (t for t in tables if t in LAUNCHER_FLAGS.values()):
        matches = [flag for flag in table if any(s.startswith(name) for s in flag.spellings)]
        if len(matches) > 1:
            raise UsageError(f"{name} could be {' or '.join(flag.name for flag in matches)}")
        if matches:
            return matches[0]
    if torchrun_flags.FLAGS in tables:
        for launcher, names in _TELLING_FLAGS.items():
            if name.replace("-", "_")[2:] in names.split():
                raise UsageError(
                    f"{name} is not torchrun's flag; put --launcher {launcher} before it"
                )
    close = difflib.get_close_matches(name, spellings, 1)
    hint = f"did you mean {spellings[close[0]].name}?" if close else "see outlast run --help"
    raise UsageError(f"there is no flag {name}; {hint}")


def values(
    flags: list[Flag], found: list[tuple[Flag, str]], *, variables_win: bool
) -> dict[str, Any]:
    """Every flag's value, by key. An empty variable counts as unset."""
    texts = {flag.key: text for flag, text in found}
    result: dict[str, Any] = {}
    for flag in flags:
        variable = os.environ.get(flag.variable or "", "")
        if flag.key in texts:
            result[flag.key] = flag.read(texts[flag.key], flag.name)
        if variable and (variables_win or flag.key not in texts):
            result[flag.key] = flag.read(variable, f"{flag.name} (from {flag.variable})")
        if flag.key not in result:
            unset = None if flag.parse else False
            result[flag.key] = unset if flag.default is None else flag.read(flag.default, flag.name)
    return result


def explicit_keys(flags: list[Flag], found: list[tuple[Flag, str]]) -> set[str]:
    """The keys of the flags that the user has set, on the command line or in a variable."""
    in_variables = {flag.key for flag in flags if os.environ.get(flag.variable or "")}
    return (in_variables - {flag.key for flag, _ in found}) | {f.key for f, text in found if text}


def describe(flags: list[Flag]) -> Iterator[str]:
    for flag in flags:
        names = f"  {', '.join([*flag.aliases, flag.name])} {flag.metavar}".rstrip()
        text = flag.help + (f" (default: {flag.default})" if flag.default else "")
        lines = textwrap.wrap(text, 64)
        if len(names) > 33:
            yield names
            names = ""
        yield from (f"{names if i == 0 else '':35}{line}" for i, line in enumerate(lines))
