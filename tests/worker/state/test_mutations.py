"""Writes to tensors outside the optimizer's step are detected."""

import pytest
import torch
from torch import nn
from worker.loops import at, make, train

from outlast.worker.pytorch import checksums
from outlast.worker.state.mutations import MutationDetector

WRITES = {
    ".data": lambda w, _: w.data[1, 3].mul_(2),
    "a view's .data": lambda w, _: w[1].data[3].mul_(2),
    "numpy": lambda w, _: w.detach().numpy().__setitem__((1, 3), 7),
    "an older alias": lambda _, alias: alias[1, 3].mul_(2),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_moves_no_counter_and_misses_the_sample_is_seen(write):
    state = make()
    weight = state.model[0].weight
    alias = weight.data if write == "an older alias" else None
    # A lone worker has no peer to restore from, so it cannot retry once its commit is dirty.
    with pytest.raises(RuntimeError, match="a planted error"):
        train(state, at(3, lambda _: WRITES[write](weight, alias)), fail_at=3)


def test_a_write_to_a_moment_before_the_step_is_seen():
    def prune(state):
        state.optimizer.state[state.model[0].weight]["exp_avg"][0].mul_(0.5)

    with pytest.raises(RuntimeError, match="a planted error"):
        train(make(), at(3, prune), fail_at=3)


def test_reading_through_data_is_no_write_and_compiled_code_may_do_it():
    @torch.compile(backend="eager", fullgraph=True)
    def norm(weight):
        return weight.data.norm()

    def read(state):
        assert norm(state.model[0].weight) == state.model[0].weight.data.norm()

    assert train(make(), read, fail_at=3) == train(make())
    assert "data" not in vars(torch.Tensor)


def test_a_weight_with_no_alias_gets_no_checksum():
    flat = torch.zeros(8)
    weights = [nn.Parameter(torch.ones(4)), nn.Parameter(flat[:4].clone())]
    weights += [nn.Parameter(torch.empty(0)) for _ in range(2)]
    weights[2].data, weights[3].data = flat.clone().split(4)
    assert not MutationDetector(weights, [], [])._checksums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_gpus_kind_of_checksum_sees_the_last_bit_and_swapped_rows(dtype):
    tensor = (torch.arange(12).view(4, 3) % 5 * 1000).to(dtype)
    flipped = tensor.clone()
    flipped.view(torch.uint8)[2, 0] ^= 1
    sums = [checksums.read(checksums.row_sums(t)) for t in (tensor, flipped, tensor[[1, 0, 2, 3]])]
    assert len(set(sums)) == 3
