"""Derives all random state from the position in training, so that none has to be saved."""

import contextlib
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np
import torch
import xxhash


def derive(*key: object) -> int:
    """Stored runs depend on this function when they resume, so it must never change."""
    return xxhash.xxh3_64_intdigest(repr(key).encode())


def seed_host(*key: object) -> None:
    seed = derive(*key)
    # All three are Mersenne twisters, and would give the same numbers from the same seed.
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


def seed_step(*key: object) -> None:
    seed_host(*key)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(derive(*key))


def preserving_host_rng() -> AbstractContextManager[None]:
    return preserving_rng(gpu=False)


@contextlib.contextmanager
def preserving_rng(*, gpu: bool = True) -> Iterator[None]:
    restore = checkpoint_rng(gpu=gpu)
    try:
        yield
    finally:
        restore()


def checkpoint_rng(*, gpu: bool = True) -> Callable[[], None]:
    """Returns a function that sets the generators as they are now. ``gpu`` adds the GPU's."""
    python, numpy, tensor = random.getstate(), np.random.get_state(), torch.get_rng_state()
    on_gpu = torch.cuda.get_rng_state() if gpu and torch.cuda.is_initialized() else None

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensor)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu)

    return restore


class Permutation:
    """A shuffle of ``range(size)`` that takes no memory, and is the same in every release.

    A Feistel network permutes the numbers below a power of four; applying it again until the
    result is below ``size`` restricts it to those.
    """

    _ROUNDS = 6

    def __init__(self, size: int, *key: object) -> None:
        self._size = size
        self._bits = max(((size - 1).bit_length() + 1) // 2, 3)
        self._keys = [derive(*key, round_) for round_ in range(self._ROUNDS)]

    def __getitem__(self, position: int) -> int:
        bits, mask, mix = self._bits, (1 << self._bits) - 1, xxhash.xxh3_64_intdigest
        while True:
            left, right = position >> bits, position & mask
            for key in self._keys:
                left, right = right, (left + mix(right.to_bytes(8, "little"), key)) & mask
            position = left << bits | right
            if position < self._size:
                return position
