"""Plain values keep their types and bits, or are refused by name."""

import collections
import pathlib

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import outlast
from outlast.worker.fields import codec


def through_json(value):
    tensors = {}

    def put(path, tensor):
        tensors[f"{path}{len(tensors)}"] = tensor.clone()
        return next(reversed(tensors))

    tree = msgspec.json.decode(msgspec.json.encode(codec.encode(value, "field", put)))
    return codec.decode(tree, lambda name, _: tensors[name])


keys = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()


values = st.recursive(
    keys | st.floats() | st.complex_numbers(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys | st.tuples(keys), inner)
    ),
    max_leaves=12,
)


@given(values)
def test_plain_values_keep_their_types_and_bits(value):
    assert repr(through_json(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter({3: 2}),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], maxlen=3),
        {1, 2},
        frozenset({"a"}),
        range(1, 9, 2),
        pathlib.Path("/a/b"),
        "\udcff",
        {"tensor": "not a tag"},
        (torch.bfloat16, torch.Size([2]), torch.device("cpu"), torch.ones(2, 2).t()),
        (np.float32(1.5), np.int8(-3), np.bool_(True), np.str_("ab")),
        (np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.array(2.0), np.array([1j])),
        np.random.RandomState(0).get_state(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values_round_trip(value):
    assert repr(through_json(value)) == repr(value)


def holds_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hook": lambda: 0}, "'hook' cannot be saved: it holds a function"),
        ({"config": {"a": [object()]}}, r"config\.a\.0"),
        ({"models": [torch.nn.Linear(1, 1)]}, "a field of its own"),
        ({"loop": holds_itself()}, "holds itself"),
        ({"t": torch.ones(1, dtype=torch.complex128)}, "complex128"),
        ({"t": torch.ones(1).to_sparse()}, "not dense"),
        ({"step": 3}, "named 'step'"),
    ],
)
def test_a_field_that_cannot_be_saved_is_named(fields, named):
    with pytest.raises(outlast.StateError, match=named):
        outlast.State(**fields)
