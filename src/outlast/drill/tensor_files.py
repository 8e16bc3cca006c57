"""The tensors in a script's checkpoint files. No stored code runs."""

import contextlib
import io
import re
import warnings
from typing import Any

import torch

# DCP's shards are torch.save archives, back to back.
_ARCHIVE_END = re.compile(rb"(?<=PK\x05\x06.{18})(?=PK\x03\x04)", re.DOTALL)


def contents(path: str) -> dict[str, object] | None:
    """Returns the contents by top-level key, or None if the file cannot be read safely."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if path.endswith(".safetensors"):
            from safetensors.torch import load_file

            return {"": load_file(path)}
        with open(path, "rb") as file:
            if path.endswith(".distcp"):
                return {"": [_load(io.BytesIO(item)) for item in _ARCHIVE_END.split(file.read())]}
            value = _load(file)
        parts = isinstance(value, dict) and not all(map(torch.is_tensor, value.values()))
        return {str(key): item for key, item in value.items()} if parts else {"": value}
    return None


def _load(file: Any) -> Any:
    def inert_class(name: str) -> tuple[type, str]:
        def ignore(*_: object) -> None:
            pass

        return type("Inert", (), {"__init__": ignore, "__setstate__": ignore}), name

    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    file.seek(0)
    with torch.serialization.safe_globals([*map(inert_class, unknown)]):
        return torch.load(file, map_location="cpu", weights_only=True)
