"""What the names of files and folders say about steps and ranks."""

import itertools
import re

_NUMBER = r"s?[-_=.]?(\d{1,18})(?!\d)"
_STEP = re.compile(rf"(?<![a-z])(?:(?:global)?step|iter|iteration|update){_NUMBER}", re.I | re.A)
_EPOCH = re.compile(rf"(?<![a-z])(?:epoch|ep){_NUMBER}", re.I | re.A)
_CHECKPOINT = re.compile(rf"(?:checkpoint|ckpt){_NUMBER}", re.I | re.A)
_COUNTED = re.compile(
    r"(?:(?:.*[-_.])?(?:checkpoint|ckpt|chkpt|snapshot|save|state|model|weights|optim|optimizer)"
    r"[-_=.]?)?(\d{1,18})(?:\.[a-z.]+)?",
    re.I | re.A,
)
_TRAILING = re.compile(r".*[-_](\d{1,18})\.(?:pt|pth|ckpt|safetensors|pth\.tar)", re.A)
_PART = re.compile(
    r"(?<![a-z])(?:rank|shard|part|of|layer|expert|rng|fold|seed|[dmpt]p)(?![a-z])", re.I
)
_UNFINISHED = re.compile(
    r"^\.|(?<![a-z])(?:tmp|temp(?![-_=]?\d)|partial|incomplete|unfinished)(?![a-z])", re.I
)


def step_in(name: str) -> int | None:
    """As in ``step_8``, ``iter_0000008``, ``checkpoint-8`` or ``epoch=0-step=8.ckpt``."""
    match = _STEP.search(name)
    if match is None and not _PART.search(name) and not _EPOCH.search(name):
        match = _COUNTED.fullmatch(name) or _TRAILING.fullmatch(name)
    return int(match[1]) if match else None


def order_of(name: str) -> tuple[int, int] | None:
    """Its epoch and step, to sort by. None if it has neither, or is a save's temporary name."""
    epoch, step = _EPOCH.search(name), step_in(name)
    if (epoch is None and step is None) or is_temporary(name):
        return None
    return int(epoch[1]) if epoch else -1, -1 if step is None else step


def says_step(name: str) -> bool:
    """Whether its number is surely no rank."""
    return any(each.search(name) for each in (_STEP, _EPOCH, _CHECKPOINT))


def pattern(name: str) -> str:
    """Equal for names that differ only in their numbers."""
    return re.sub(r"\d+", "0", name)


def is_temporary(name: str) -> bool:
    return bool(_UNFINISHED.search(name))


def absent_ranks(names: list[str], pattern: str, count: int | None = None) -> list[str]:
    """The names that would fill the gaps in the numbers that ``pattern``'s group captures."""
    found = [m for name in names if (m := re.fullmatch(pattern, name, re.A)) and len(m[1]) < 8]
    if not found:
        return []
    ranks, first = {int(match[1]) for match in found}, found[0]
    absent = (rank for rank in range(max(max(ranks), count or 0)) if rank not in ranks)
    before, after = first[0][: first.start(1)], first[0][first.end(1) :]
    return [f"{before}{rank}{after}" for rank in itertools.islice(absent, 1000)]
