"""Slurm's lists of hosts, such as ``gpu[08-10,15],r[0-1]n[1-2]``."""

import itertools
import math
import re

from outlast.platforms.flags import MAX_NODES

_LONGEST_NAME = 253
_ITEM = re.compile(r"(?:[\w.-]|\[[^\[\]]*\])+", re.ASCII)
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand(text: str) -> list[str]:
    """The names in Slurm's order. Raises ``ValueError`` for a malformed or huge list."""
    items = _ITEM.findall(text)
    if not items or ",".join(items) != text:
        raise ValueError("a list of hosts such as gpu[08-10,15],login")
    hosts: list[str] = []
    for item in items:
        parts = re.split(r"[\[\]]", item)
        texts, brackets = parts[::2], [_ranges(part) for part in parts[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets)
        if len(hosts) + count > MAX_NODES:
            raise ValueError(f"a list of at most {MAX_NODES} hosts")
        digits = (max(max(w, len(str(n[-1]))) for n, w in ranges) for ranges in brackets)
        if sum(map(len, texts)) + sum(digits) > _LONGEST_NAME:
            raise ValueError(f"a list of names of at most {_LONGEST_NAME} characters")
        choices = [
            [f"{number:0{width}}{after}" for numbers, width in ranges for number in numbers]
            for ranges, after in zip(brackets, texts[1:], strict=True)
        ]
        hosts += map("".join, itertools.product(texts[:1], *choices))
    return hosts


def _ranges(text: str) -> list[tuple[range, int]]:
    """Each range comes with the width that its numbers are padded to: that of its first number."""
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise ValueError("a list of hosts with numbers and rising ranges in its brackets")
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges
