"""Finds NaN and infinities in raw little-endian floats. The agent runs this, without numpy."""

import functools
import operator
from typing import Literal

NonFinite = Literal["NaN", "inf", "-inf"]

# By safetensors' name: the bits of the exponent, which are all set in what is not finite.
_EXPONENTS = {
    "F64": bytes.fromhex("000000000000f07f"),
    "F32": bytes.fromhex("0000807f"),
    "BF16": bytes.fromhex("807f"),
    "F16": bytes.fromhex("007c"),
    "F8_E5M2": bytes.fromhex("7c"),
    "F8_E4M3": bytes.fromhex("7f"),  # With its mantissa: it has one NaN, and no infinity.
}
_EXPONENTS |= {"C64": _EXPONENTS["F32"], "C128": _EXPONENTS["F64"]}
DTYPES = frozenset(_EXPONENTS)
_SIGN = 0x80


def non_finite_kinds(data: bytearray, dtype: str) -> set[NonFinite]:
    """``data`` is a whole number of elements. A bytearray is sliced twice as fast as bytes."""
    exponent = _EXPONENTS[dtype]
    width = len(exponent)
    highest = data[width - 1 :: width]
    if not any(byte in highest for byte in _with_bits(exponent[-1])):
        return set()  # Nearly always: the highest bytes alone tell.
    # Each of these integers has a byte for each element, which is 0 or 1.
    planes = [(data[at::width], bits) for at, bits in enumerate(exponent)]
    odd = functools.reduce(operator.and_, (_flags(p, bits, bits) for p, bits in planes if bits))
    fractions = [(p, ~bits & 0xFF) for p, bits in planes[:-1]] + [(highest, ~exponent[-1] & 0x7F)]
    infinite = functools.reduce(operator.and_, (_flags(p, bits, 0) for p, bits in fractions), odd)
    infinite *= dtype != "F8_E4M3"
    negative = infinite & _flags(highest, _SIGN, _SIGN)
    found: dict[NonFinite, int] = {
        "NaN": odd ^ infinite,
        "inf": infinite ^ negative,
        "-inf": negative,
    }
    return {kind for kind, flags in found.items() if flags}


@functools.cache
def _with_bits(bits: int) -> bytes:
    return bytes(byte for byte in range(256) if byte & bits == bits)


def _flags(plane: bytearray, bits: int, value: int) -> int:
    return int.from_bytes(plane.translate(bytes(byte & bits == value for byte in range(256))))
