"""The state of a process's global random generators."""

import array
import ctypes
import functools
import random
from typing import Any, cast

import numpy as np
import torch

_TWISTER_BYTES = 625 * 4  # NumPy's Mersenne Twister: its words, and its place among them.


def random_state() -> dict[str, Any]:
    """Python's, NumPy's and torch's generators, and the current GPU's, as keys for ``own``.

    ``torch.load`` takes them with ``weights_only``.
    """
    python = random.getstate()
    state = {
        "random.python": (python[0], array.array("I", python[1]).tobytes(), python[2]),
        "random.numpy": _numpy_state(),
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
    _numpy_state_at.cache_clear()
    torch.set_rng_state(saved["random.torch"])
    if "random.cuda" in saved and torch.cuda.is_available():
        torch.cuda.set_rng_state(saved["random.cuda"])


def _numpy_state() -> tuple[Any, ...]:
    """NumPy takes 0.2 ms to give it, so it is asked only if its generator has moved."""
    generator = cast(Any, np.random).get_bit_generator()
    if type(generator) is np.random.MT19937:
        state = _numpy_state_at(ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES))
        if not state[3]:  # A Gaussian that is kept for the next draw can go without a move.
            return state
    return _numpy_state_at.__wrapped__(b"")


@functools.lru_cache(maxsize=1)
def _numpy_state_at(_twister: bytes) -> tuple[Any, ...]:
    name, keys, *rest = cast(tuple[Any, ...], np.random.get_state())
    return name, keys.tobytes(), *rest
