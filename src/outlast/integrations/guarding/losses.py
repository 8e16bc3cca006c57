"""Tells a loss that sums over its samples, whose pieces must not be weighted like a mean's."""

from typing import Any

SUMS = "the loss is a sum over the samples, and only a mean can be split"
_LINEAR = ("AddBackward", "SubBackward", "NegBackward", "MulBackward", "ToCopyBackward")
_SUM_REDUCTION = 2  # As torch's loss functions store ``reduction="sum"``.


def is_sum(node: Any) -> bool:
    """Whether all terms of the loss with this ``grad_fn`` are sums that nothing divides.

    A mean may look so too, such as the sum of weighted samples. So this can only refuse a split.
    """
    terms, seen, found = [node], set(), False
    while terms:
        if (term := terms.pop()) is None or term in seen:
            continue
        seen.add(term)
        name = type(term).__name__
        if name.startswith(_LINEAR):
            terms += [each for each, _ in term.next_functions]
        elif name == "SumBackward0" or getattr(term, "_saved_reduction", None) == _SUM_REDUCTION:
            found = True
        else:
            return False
    return found
