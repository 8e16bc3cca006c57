"""Compares a gradient norm with the recent ones.

A window of norms is ``bytes``, so that it can be saved with the state. A resumed run then judges
each step as an undisturbed one does.
"""

import struct

import numpy as np

WINDOW_STEPS = 128
MIN_STEPS = 16  # With fewer norms, nothing counts as a spike.
_MIN_DEVIATION = 0.01  # Of the mean. Otherwise any change would stand out among equal norms.


def extended(window: bytes, norm: float) -> bytes:
    """The window after a step that was applied."""
    return (window + struct.pack("<d", norm))[-8 * WINDOW_STEPS :]


def spike(window: bytes, norm: float, deviations: float) -> str | None:
    """Words for the norm, if it is more than so many standard deviations above the mean."""
    norms = np.frombuffer(window, "<f8")
    if len(norms) < MIN_STEPS or norm <= (mean := float(norms.sum()) / len(norms)):
        return None
    deviation = max(float(norms.std(ddof=1)), _MIN_DEVIATION * mean)
    if mean == 0 or norm <= mean + deviations * deviation:
        return None
    return f"{norm:.3g}, against {mean:.3g} ± {deviation:.2g}"
