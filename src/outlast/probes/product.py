"""A matrix product with a known answer."""

import torch

from outlast.errors import OutlastError

_GPU_SIDE, _CPU_SIDE = 2048, 128


class WrongProduct(OutlastError):
    pass


def check(device: torch.device) -> None:
    """Raises ``WrongProduct`` unless every element is right.

    The factors hold small whole numbers. So the product is exact in float32 in any order of
    summation, and also where a GPU rounds the factors to TF32 or bfloat16. Each factor is a column
    times a row, which gives the answer in a closed form that needs no matrix product.
    """
    side = _CPU_SIDE if device.type == "cpu" else _GPU_SIDE
    places = torch.arange(side, device="cpu")
    rows, left, right, columns = (places % period + 1 for period in (7, 5, 3, 11))
    expected = torch.outer(rows, columns) * int((left * right).sum())
    one, other = (
        torch.outer(*pair).to(device, torch.float32) for pair in ((rows, left), (right, columns))
    )
    if wrong := int(((one @ other).cpu() != expected).sum()):
        raise WrongProduct(f"{wrong} of {side * side} elements of a matrix product were wrong")
