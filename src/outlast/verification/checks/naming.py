"""What the names of files and folders say about steps and ranks."""

import itertools
import re

_NUMBER = r"s?[-_=.]?(\d{1,18})(?!\d)"
_WORD = r"(?:(?:global|train|training)?step|iter|itr|iteration|update)"
_COUNT = r"(\d{1,6}(?:\.\d{1,3})?k(?![a-z])|\d{1,18}(?!\d))"  # As in `step_10k`.
_STEP = re.compile(rf"(?<![a-z]){_WORD}s?[-_=.]?{_COUNT}", re.I | re.A)
_STEP_LAST = re.compile(rf"(?<![a-z\d.]){_COUNT}[-_]?{_WORD}s?(?![a-z])", re.I | re.A)
_BATCH = re.compile(rf"[-_](?:ba|batch|it){_NUMBER}", re.I | re.A)  # Only after an epoch.
_SCORED = re.compile(rf"(?:checkpoint|ckpt){_NUMBER}[-_][a-z_]+[-=]?\d+\.\d+.*", re.I | re.A)
_EPOCH = re.compile(rf"(?<![a-z])(?:epoch|ep){_NUMBER}", re.I | re.A)
_CHECKPOINT = re.compile(rf"(?:checkpoint|ckpt){_NUMBER}", re.I | re.A)
_COUNTED = re.compile(
    r"(?:(?:.*[-_.])?(?:checkpoint|ckpt|chkpt|snapshot|save|state|model|weights|optim|optimizer)"
    r"[-_=.]?)?(\d{1,18})(?:\.[a-z.]+)?",
    re.I | re.A,
)
_TRAILING = re.compile(r".*[-_](\d{1,18})\.(?:pt|pth|ckpt|safetensors|pth\.tar)", re.A)
_PART = re.compile(
    r"(?<![a-z])(?:rank|shard|part|of|layer|expert|rng|random|fold|seed|[dmpt]p)(?![a-z])"
    r"|^custom_checkpoint_",
    re.I,
)
_UNFINISHED = re.compile(
    r"^\.|(?<![a-z])(?:tmp|temp(?![-_=]?\d)|partial|incomplete|unfinished)(?![a-z])", re.I
)


def step_in(name: str) -> int | None:
    """As in ``step_8``, ``8_steps``, ``checkpoint-8``, ``ep0-ba8`` or ``epoch=0-step=8.ckpt``."""
    match, epoch = _STEP.search(name), _EPOCH.search(name)
    if match and re.match(r"\.\d", name[match.end() :]):  # A score, in `8_steps_0.35.pt`.
        match = _STEP_LAST.search(name) or match
    elif match is None and epoch:
        match = _STEP_LAST.search(name, epoch.end()) or _BATCH.match(name, epoch.end())
    elif match is None:
        match = _STEP_LAST.search(name)
    if match is None and not epoch and not _PART.search(name):
        match = _COUNTED.fullmatch(name) or _SCORED.fullmatch(name) or _TRAILING.fullmatch(name)
    if match is None:
        return None
    return round(float(match[1][:-1]) * 1000) if match[1][-1] in "kK" else int(match[1])


def order_of(name: str) -> tuple[int, int] | None:
    """Its epoch and step, to sort by. None if it has neither, or is a save's temporary name."""
    epoch, step = _EPOCH.search(name), step_in(name)
    if (epoch is None and step is None) or is_temporary(name):
        return None
    return int(epoch[1]) if epoch else -1, -1 if step is None else step


def says_step(name: str) -> bool:
    """Whether its number is surely no rank."""
    return any(each.search(name) for each in (_STEP, _STEP_LAST, _EPOCH, _CHECKPOINT))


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
