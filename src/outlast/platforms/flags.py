"""The ``Flag`` type, and parsers for flags' values.

A parser raises ``ValueError`` with what it expected, as words that complete "... is not".
"""

import contextlib
import math
import os
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from outlast.errors import UsageError
from outlast.protocol.values import Cadence

NO_EFFECT = "accepted; it has no effect"
MAX_WORKERS = 4096
MAX_NODES = 1_000_000
_UNITS_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Flag:
    """``parse`` is None for a switch. An unset flag's value is ``default``, parsed."""

    name: str
    parse: Callable[[str], Any] | None
    help: str
    default: str | None = None
    metavar: str = ""
    aliases: tuple[str, ...] = ()
    variable: str | None = None

    @property
    def key(self) -> str:
        return self.name.lstrip("-").replace("-", "_")

    @property
    def spellings(self) -> list[str]:
        return list(dict.fromkeys([self.name, f"--{self.key}", *self.aliases]))

    def read(self, text: str, source: str) -> Any:
        return read(self.parse or switch, text, source)


def with_variables(prefix: str, table: list[Flag], without: tuple[str, ...]) -> list[Flag]:
    """Lets each flag also be set by an environment variable: the prefix, and its name."""
    return [
        flag
        if flag.variable or flag.name in without
        else replace(flag, variable=prefix + flag.key.upper())
        for flag in table
    ]


def read(parse: Callable[[str], Any], text: str, source: str) -> Any:
    """Raises ``UsageError``, which names the text's ``source``."""
    try:
        return parse(text)
    except UsageError as error:  # It is a whole sentence.
        raise UsageError(f"{source}: {error}") from None
    except ValueError as error:
        raise UsageError(f"{source}: {text[:200]!r} is not {error}") from None


def variable(name: str, parse: Callable[[str], Any]) -> Any:
    """Parses an environment variable. Returns None if it is unset or empty."""
    text = os.environ.get(name)
    return read(parse, text, name) if text else None


def switch(text: str) -> bool:
    if text.lower() in ("true", "yes", "on", "false", "no", "off"):
        return text.lower() in ("true", "yes", "on")
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise ValueError("0 or 1")
    return int(text) != 0


def integer(minimum: int, maximum: int = 10**9) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if (
            not re.fullmatch(r"[-+]?[0-9]{1,18}", text.strip())
            or not minimum <= int(text) <= maximum
        ):
            raise ValueError(
                f"a whole number from {minimum} " + ("up" if maximum == 10**9 else f"to {maximum}")
            )
        return int(text)

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text

    return parse


def name(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("a name")
    return text


def seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([smhd]?)", text.strip())
    if match is None or not math.isfinite(value := float(match[1]) * _UNITS_S[match[2]]):
        raise ValueError("a time such as 90, 90s, 15m or 2h")
    return min(value, 1e9)


def positive_seconds(text: str) -> float:
    if seconds(text) <= 0:
        raise ValueError("a time above zero")
    return seconds(text)


def size_bytes(text: str) -> int:
    pattern = r"([0-9]{1,18}\.?[0-9]*|\.[0-9]+) ?([KMGT])(i?B)?"
    match = re.fullmatch(pattern, text.strip(), re.IGNORECASE)
    if match is None or not float(match[1]):
        raise ValueError("a size such as 500MiB, 80GB or 1.5T")
    base = 1000 if match[3] in ("B", "b") else 1024
    return math.ceil(float(match[1]) * int(base ** ("KMGT".index(match[2].upper()) + 1)))


def cadence(text: str) -> Cadence:
    with contextlib.suppress(ValueError):
        if text[-1:].isdigit():
            return Cadence(steps=integer(1)(text))
        return Cadence(seconds=positive_seconds(text))
    raise ValueError("a number of steps such as 100, or a time such as 10m")


def signal_name(text: str) -> str:
    full = "SIG" + text.strip().upper().removeprefix("SIG")
    if full not in signal.Signals.__members__ or full in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
        raise ValueError("a signal that can be handled, such as TERM or USR1")
    return full


def node_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text.strip())
    if match is None or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= MAX_NODES:
        raise ValueError(f"N or MIN:MAX, with 1 <= MIN <= MAX <= {MAX_NODES}")
    return int(match[1]), int(match[2] or match[1])


def host(text: str) -> str:
    bare = text.strip().removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"[\w.-]{1,253}|(?=.*:.*:)[0-9a-fA-F:.]+(%\w+)?", bare):
        raise ValueError("a host name or an address")
    return bare


def endpoint(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(\[[^\]]+\]|[^:\[\]]+)(?::([0-9]{1,5}))?", text.strip())
    try:
        if match is None or int(match[2] or 0) > 65535:
            raise ValueError
        return host(match[1]), int(match[2]) if match[2] else None
    except ValueError:
        raise ValueError("HOST or HOST:PORT, with a port up to 65535") from None


def list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(item) for item in text.split(",")] if text.strip() else []
