"""``--state-file``: the ``KEY=VALUE`` lines that a start script leaves. Nothing is executed."""

import json
import os
import re
from dataclasses import dataclass

from outlast.errors import UsageError, describe

_LARGEST_BYTES = 2**20
_LINE = re.compile(r"(?:export\s+)?(container_name|checkpoint_dir)\s*([=:])\s*(.*)", re.IGNORECASE)
_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)')\s*(?:#.*)?""")


@dataclass(frozen=True)
class StateFile:
    path: str
    contents: bytes
    container: str | None
    checkpoint_dir: str | None

    def remove(self) -> bool:
        """Returns False, and leaves it, if another job has written it since. Raises OSError."""
        try:
            if _contents(self.path) != self.contents:
                return False
            os.unlink(self.path)
        except FileNotFoundError:
            pass
        return True


def read(path: str) -> StateFile | None:
    """None if there is no such file."""
    try:
        contents = _contents(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(f"--state-file: {describe(error)}") from None
    try:
        text = contents.decode(json.detect_encoding(contents), "surrogateescape")
    except UnicodeError:
        text = None
    if text is None or "\0" in text or len(contents) > _LARGEST_BYTES:
        raise UsageError(f"--state-file: {path} is not a small text file")
    values: dict[str, str] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if match := _LINE.fullmatch(line.replace("\ufeff", "").strip()):
            key, where = match[1].lower(), f"--state-file: {path}, line {number}"
            if match[2] != "=":
                raise UsageError(f"{where}: write {key}=VALUE")
            value = _value(match[3], where)
            if value and values.setdefault(key, value) != value:
                raise UsageError(f"{where}: {key} is {value!r} here and {values[key]!r} above")
    return StateFile(path, contents, values.get("container_name"), values.get("checkpoint_dir"))


def _contents(path: str) -> bytes:
    # A named pipe would block an ordinary open.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(_LARGEST_BYTES + 1) or b""


def _value(text: str, where: str) -> str:
    if quoted := _QUOTED.fullmatch(text):
        value = quoted[1] or quoted[2] or ""
    elif text.startswith(("'", '"')):
        raise UsageError(f"{where}: the quotes in {text!r} do not enclose the whole value")
    else:
        value = re.split(r"\s#", text)[0].rstrip().replace("\\ ", " ")
    if not text.startswith("'") and re.search(r"\$[\w{(]|`", value):
        raise UsageError(f"{where}: {value!r} needs a shell to expand it; write it out")
    return value
