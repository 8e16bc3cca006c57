"""The state of a process's global random generators."""

import array
import random
from typing import Any, cast

import numpy as np
import torch


def random_state() -> dict[str, Any]:
    """Python's, NumPy's and torch's generators, and the current GPU's, as keys for ``own``.

    ``torch.load`` takes them with ``weights_only``.
    """
    python = random.getstate()
    name, keys, *rest = cast(tuple[Any, ...], np.random.get_state())
    state = {
        "random.python": (python[0], array.array("I", python[1]).tobytes(), python[2]),
        "random.numpy": (name, keys.tobytes(), *rest),
        "random.torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["random.cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(saved: dict[str, Any]) -> None:
    """Takes a dict that holds the keys of ``random_state``, and ignores its other keys."""
    version, words, gauss = saved["random.python"]
    random.setstate((version, tuple(array.array("I", words)), gauss))
    name, keys, *rest = saved["random.numpy"]
    np.random.set_state(cast(Any, (name, np.frombuffer(keys, np.uint32), *rest)))
    torch.set_rng_state(saved["random.torch"])
    if "random.cuda" in saved and torch.cuda.is_available():
        torch.cuda.set_rng_state(saved["random.cuda"])
