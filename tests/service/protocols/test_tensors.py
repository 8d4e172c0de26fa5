"""Properties of the tensor parser. Triton's own client writes the tensors that it must read."""

import math
from contextlib import suppress

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.http import InferenceServerClient, InferInput, InferResult
from tritonclient.utils import np_to_triton_dtype

from dropserve import InputError
from dropserve.service.http.bodies import to_json
from dropserve.service.protocols.tensors import DTYPES, read_tensors, write_tensor

quick = settings(derandomize=True, deadline=None, database=None, max_examples=200)
numbers = arrays.arrays(
    st.sampled_from(list(DTYPES.values())), arrays.array_shapes(min_dims=0, max_dims=3, max_side=4)
)
strings = st.lists(st.binary(), min_size=1, max_size=4).map(lambda s: np.array(s, object))
tensors = st.lists(numbers | strings, min_size=1, max_size=3)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


def as_triton_sends(values):
    inputs = [
        InferInput(str(i), list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for i, a in enumerate(values)
    ]
    body, split = InferenceServerClient.generate_request_body(inputs)
    return orjson.loads(body[:split])["inputs"], memoryview(body)[split:]


def read(entries, binary=b""):
    return read_tensors(entries, memoryview(binary), {}, 100)


@quick
@given(tensors)
def test_binary_tensors_arrive_bit_for_bit_and_aligned(values):
    for sent, found in zip(values, read(*as_triton_sends(values)).values(), strict=True):
        if sent.dtype == object:
            assert found == sent.tolist()
        else:
            assert (found.dtype, found.shape) == (sent.dtype, sent.shape)
            assert found.tobytes() == sent.tobytes()
            assert found.flags.aligned


@quick
@given(tensors, st.integers(1, 9))
def test_missing_or_spare_bytes_are_refused(values, count):
    entries, binary = as_triton_sends(values)
    for wrong in (binary[:-count], bytes(binary) + bytes(count)):
        with pytest.raises(InputError):
            read(entries, wrong)


@quick
@given(tensors, st.sampled_from(["name", "shape", "datatype", "parameters", "data"]), anything)
def test_any_damage_to_a_description_is_read_or_refused(values, key, junk):
    entries, binary = as_triton_sends(values)
    for change in ({key: junk}, {"parameters": {"binary_data_size": junk}}):
        with suppress(InputError):
            assert len(read([entries[0] | change, *entries[1:]], binary)) == len(values)


@quick
@given(
    st.sampled_from([*DTYPES, "BYTES"]),
    st.lists(st.integers(-1, 3) | st.just(2**62), max_size=3),
    st.binary(max_size=24),
    anything,
)
def test_whatever_is_accepted_has_the_shape_that_it_declared(datatype, shape, binary, data):
    entry = {"name": "x", "shape": shape, "datatype": datatype}
    for more, rest in (
        ({"parameters": {"binary_data_size": len(binary)}}, binary),
        ({"data": data}, b""),
    ):
        with suppress(InputError):
            assert np.array(read([entry | more], rest)["x"], object).size == math.prod(shape)


@quick
@given(numbers, st.booleans())
def test_tritons_client_reads_what_we_write(array, binary):
    array = array.T
    chunks = [] if binary else None
    head = to_json({"outputs": [write_tensor("y", array, chunks)]})
    body = b"".join([head, *(chunks or [])])
    found = InferResult.from_response_body(body, header_length=len(head)).as_numpy("y")
    if array.dtype.kind == "f" and not binary:
        array = np.where(np.isfinite(array), array, np.nan)
    np.testing.assert_array_equal(found, array, strict=True)
