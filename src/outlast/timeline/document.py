"""Combines the page's data and the files in ``page/`` into one HTML file."""

import base64
import hashlib
import json
import string
from importlib import resources

from outlast.history.run_history import RunHistory
from outlast.timeline import page_data

_SCRIPTS = ("base", "axis", "pointer", "marks", "rows", "curves", "lanes", "summary", "log", "main")


def render(history: RunHistory, state: str) -> bytes:
    """The content security policy allows this one script and style sheet, and no requests."""
    style = _read("style.css")
    script = "\n".join(['"use strict";', *(_read(f"{name}.js") for name in _SCRIPTS)])
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)};"
        " base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    # With no "<" in it, nothing in the data can end its element or begin a comment.
    data = json.dumps(page_data.describe(history, state), separators=(",", ":"), allow_nan=False)
    parts = {"policy": policy, "style": style, "script": script}
    page = string.Template(_read("page.html"))
    return page.substitute(parts, data=data.replace("<", "\\u003c")).encode()


def _read(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
