"""Which losses a split refuses."""

import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss

from outlast.integrations.guarding import losses

LABELS = torch.zeros(4, dtype=torch.long)


@pytest.mark.parametrize(
    ("loss", "is_sum"),
    [
        (lambda x: cross_entropy(x, LABELS), False),
        (lambda x: cross_entropy(x, LABELS, reduction="sum"), True),
        (lambda x: cross_entropy(x, LABELS, reduction="sum") / len(x), False),
        (lambda x: mse_loss(x, x.detach(), reduction="sum") - 0.5 * x.exp().sum(), True),
        (lambda x: x.mean() + 0.1 * x.square().sum(), False),
        (lambda x: x.detach().sum(), False),
    ],
)
def test_only_a_loss_whose_terms_are_all_sums_is_taken_for_one(loss, is_sum):
    assert losses.is_sum(loss(torch.ones(4, 3, requires_grad=True)).grad_fn) == is_sum
