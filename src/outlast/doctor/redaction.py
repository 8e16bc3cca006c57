"""Keeps secrets out of a report, which users attach to public bug reports.

Each node cleans its own texts, since only it knows its variables.
"""

import os
import re

from outlast.errors import describe

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|SAS|CONNECTION_STRING", re.I)
_SHORTEST_SECRET = 6  # Shorter values are switches and numbers, which any text may hold.
_MAX_TEXT = 600


def redact(text: str) -> str:
    """Hides the values of secret variables, and the user and query of each URL."""
    values = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    text = re.sub(r"(://[^\s?]*\?)\S*", r"\1***", text)
    return text.encode(errors="backslashreplace").decode()


def explain(error: BaseException) -> str:
    """An error as one short line."""
    text = describe(error) if isinstance(error, OSError) else str(error) or type(error).__name__
    return " ".join(redact(text).split())[:_MAX_TEXT]


def variables(prefixes: tuple[str, ...]) -> dict[str, str]:
    return {
        name: "***" if _SECRET_NAME.search(name) else redact(value)
        for name, value in sorted(os.environ.items())
        if name.startswith(prefixes)
    }
