"""Reads DeepSpeed's hostfile and ``.deepspeed_env``."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from outlast.errors import UsageError
from outlast.platforms import flags


def read_hostfile(path: str) -> dict[str, int]:
    """The number of slots on each host, in the order of the nodes' ranks."""
    slots: dict[str, int] = {}
    for place, line in _lines(path):
        # As in DeepSpeed, more may follow, such as a comment or Open MPI's max_slots.
        match = re.fullmatch(r"([^\s=]+)\s+slots\s*=\s*([^\s#]+)(?:[\s#].*)?", line)
        if match is None or not match[1].isprintable():
            raise UsageError(f"{place}: {line[:200]!r} is not of the form HOST slots=N")
        if match[1] in slots:
            raise UsageError(f"{place}: {match[1]} is listed twice")
        slots[match[1]] = flags.read(flags.integer(0, flags.MAX_WORKERS), match[2], place)
    if not slots:
        raise UsageError(f"{path} lists no host; it needs lines of the form HOST slots=N")
    return slots


def environment_files() -> list[str]:
    """Those that exist. A later one overrides an earlier one."""
    name = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"
    paths = (os.path.join(folder, name) for folder in (os.path.expanduser("~"), "."))
    return [path for path in paths if os.path.isfile(path)]


def read_environment(path: str) -> dict[str, str]:
    """DeepSpeed hands the values to a shell, which drops quotes and expands variables."""
    variables: dict[str, str] = {}
    for place, line in _lines(path):
        match = re.fullmatch(r"(?:export\s+)?([A-Za-z_]\w*)\s*=\s*([^\0]*)", line)
        if match is None:  # The line is not shown, since it may hold a secret.
            raise UsageError(f"{place} is not of the form NAME=VALUE")
        name, value = match.groups()
        if quoted := re.fullmatch(r"""(["'])(.*)\1""", value):
            value = quoted[2]
        if not (quoted and quoted[1] == "'"):
            known = os.environ | variables
            value = re.sub(
                r"\$(\w+)|\$\{(\w+)\}", lambda m, known=known: known.get(m[1] or m[2], ""), value
            )
        variables[name] = value
    return variables


def _lines(path: str) -> Iterator[tuple[str, str]]:
    """Each line that is neither empty nor a comment, with its place for an error to name."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as that") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith("#"):
            yield f"{path}, line {number}", line
