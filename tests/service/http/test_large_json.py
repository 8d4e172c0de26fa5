"""A large request reads as it would the usual way, or is left to that way."""

import json
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from serving import same

from dropserve.service.http.bodies import parse_object
from dropserve.service.http.large_json import read_with_arrays

NUMBERS = st.integers(-(2**54), 2**54) | st.floats(-1e9, 1e9) | st.integers(0, 9)
TENSORS = arrays.arrays(np.float32, arrays.array_shapes(max_side=3), elements=st.integers(-9, 9))
ODD = st.sampled_from([None, True, "1", "[", {}, float("nan"), 2**53 + 1, 10**30])
NESTS = st.recursive(NUMBERS | NUMBERS | ODD, lambda inner: st.lists(inner, max_size=2))
VALUES = NESTS | TENSORS.map(np.ndarray.tolist)
ENTRIES = st.fixed_dictionaries({"name": st.text(max_size=2), "shape": VALUES, "data": VALUES})
INPUTS = VALUES | st.dictionaries(st.text(max_size=2), VALUES) | st.lists(ENTRIES, max_size=2)


@settings(derandomize=True, deadline=None, database=None, max_examples=600)
@given(INPUTS, VALUES)
def test_what_is_read_is_what_was_sent(inputs, other):
    sent = {"fields": other, "inputs": inputs}
    found = read_with_arrays(json.dumps(sent).encode())
    assert found is None or (same(found, sent) and not isinstance(found["fields"], np.ndarray))


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(TENSORS)
def test_a_tensor_arrives_as_an_array_in_each_protocol(tensor):
    def inputs(value):
        return read_with_arrays(json.dumps({"inputs": value, "top": 3}).encode())["inputs"]

    data = tensor.tolist()
    (entry,) = inputs([{"name": "x", "shape": tensor.shape, "data": data}])
    assert entry["shape"] == list(tensor.shape)
    for found in inputs(data), inputs({"x": data})["x"], entry["data"]:
        np.testing.assert_array_equal(found, tensor.astype(np.float64), strict=True)


def test_a_tensor_is_freed_with_its_request():
    """In a cycle it would wait for the collector, which arrays hardly ever set off."""
    tensor = weakref.ref(read_with_arrays(b'{"inputs": [[1, 2]]}')["inputs"])
    assert tensor() is None


@pytest.mark.parametrize(
    "inputs",
    [
        "[[1, 2], [3, [4]]]",
        "[[1, 2], [3, 4, []]]",
        "[[1, 2, 3], [4]]",
        "[[1, [2, 3]], [4, []]]",
        "[[[1], 2], [3, [4]]]",
        "[[1], 2]",
        "[1, true]",
        "[9007199254740993]",
        '[1], "inputs": 2',
        r'[[1, 2], [3, [4]]], "model": "\u005b"',
        json.dumps({str(key): [1] for key in range(1000)}),
        "[" * 2000 + "1" + "]" * 2000,
    ],
    ids=lambda text: text[:30],
)
def test_what_is_not_plainly_a_tensor_is_left_to_the_usual_way(inputs):
    assert read_with_arrays(f'{{"inputs": {inputs}}}'.encode()) is None


def test_a_list_longer_than_simdjson_counts_is_read_whole():
    count = 2**24 + 1000
    body = b'{"inputs":[[1]],"other":[' + b"1," * (count - 1) + b"1]}"
    assert len(parse_object(body)["other"]) == count
