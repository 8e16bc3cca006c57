"""Makes text from a run safe to show."""

import re

# Control characters would be invisible, and bidirectional ones would reorder the text around them.
_HIDDEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize(text: str, limit: int = 400) -> str:
    """Escapes hidden characters. Long text loses its middle: a traceback ends in its cause."""
    if len(text) > limit:
        text = f"{text[: limit // 3]} […] {text[-2 * limit // 3 :]}"
    return _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], text)
