"""Large weights leave a graph and return to it as protobuf itself would have them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import dropserve
from dropserve.export.graph.editing import serialise
from dropserve.runtime.bundle.onnx_file import read_graph
from dropserve.runtime.bundle.wire_format import LARGE_BYTES, SAME_FILE, without_weights
from dropserve.runtime.check.graph_check import check_graph
from dropserve.runtime.engine.session import Session

DTYPES = st.sampled_from(["float32", "float16", "float64", "int8", "int64", "bool"])
SIZES = st.sampled_from([0, 1, 127, 128, 2047, 2048, 4095, 4096, 16_383, 16_384, 70_000])
WEIGHTS = st.lists(st.tuples(DTYPES, SIZES), min_size=1, max_size=4)


def echo(weights):
    """A model that returns each of its weights, and those arrays."""
    random = np.random.default_rng(0)
    arrays = [random.integers(100, size=(size, 2)).astype(dtype).T for dtype, size in weights]
    tensors = [numpy_helper.from_array(array, f"w{k}") for k, array in enumerate(arrays)]
    nodes = [helper.make_node("Identity", [t.name], [f"y{t.name}"]) for t in tensors]
    outputs = [helper.make_tensor_value_info(f"y{t.name}", t.data_type, t.dims) for t in tensors]
    graph = helper.make_graph(nodes, "echo", [], outputs, tensors)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    helper.set_model_props(model, {"note": "kept"})
    return model, arrays


@settings(max_examples=40, deadline=None, derandomize=True)
@given(WEIGHTS, st.booleans())
def test_a_session_gets_every_weight_that_the_file_holds(weights, merged):
    model, arrays = echo(weights)
    for tensor in model.graph.initializer if merged else ():
        # As `onnx.load` leaves a weight that it read from a file of its own.
        tensor.data_location, tensor.doc_string = onnx.TensorProto.DEFAULT, "After the data."
    graph = read_graph({"m": model.SerializeToString()}, "m")
    assert all(len(tensor.raw_data) < LARGE_BYTES for tensor in graph.model.graph.initializer)
    for found, array in zip(Session(graph).run({}), arrays, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(WEIGHTS)
def test_a_written_file_is_what_protobuf_would_write(weights):
    model = ir.from_proto(echo(weights)[0])
    content = serialise(model, "m")["m"]
    found, expected = onnx.load_from_string(content), ir.to_proto(model)
    assert found.SerializeToString() == content
    found.graph.initializer.sort(key=lambda tensor: tensor.name)
    assert found == expected


def test_a_large_file_is_refused_wherever_it_is_cut():
    content = echo([("float32", 4096)])[0].SerializeToString()
    whole = content.index(b"\x42\x04\x0a\x00\x10\x14") + 6
    for size in [*range(1, 200), *range(200, whole - 200, 997), *range(whole - 200, whole)]:
        with pytest.raises(dropserve.BundleError, match="truncated"):
            check_graph(content[:size])


def test_a_random_node_is_found_in_a_graph_that_is_written_in_two_parts():
    """Protobuf merges the parts, and so would a runtime."""
    model, _ = echo([("float32", 4096)])
    more = onnx.ModelProto()
    more.graph.node.append(helper.make_node("Bernoulli", ["w0"], ["coin"]))
    content = model.SerializeToString() + more.SerializeToString()
    assert [node.op_type for node in without_weights(content).graph.node][-1] == "Bernoulli"
    assert not check_graph(content).clean


def restored(content):
    """The model as we read it, with each weight fetched from the place that we gave it."""
    model = without_weights(content)
    for tensor in model.graph.initializer:
        place = [entry.value for entry in tensor.external_data]
        if place[:1] == [SAME_FILE]:
            assert not tensor.HasField("raw_data")
            tensor.raw_data = content[int(place[1]) :][: int(place[2])]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def assert_read_as_protobuf_does(content):
    try:
        found = restored(content)
    except DecodeError:
        return
    expected = onnx.ModelProto.FromString(content)
    for tensor in *found.graph.initializer, *expected.graph.initializer:
        tensor.data_location = tensor.data_location  # Said or not, the default is the same.
    assert found.SerializeToString() == expected.SerializeToString()


SAMPLE = echo([("float32", 2048), ("int8", 1), ("int64", 1024)])[0].SerializeToString()
# Noise within a weight changes nothing, so it goes where the fields are.
SEAMS = [k for k in range(len(SAMPLE)) if k < 150 or b"w" in SAMPLE[max(k - 24, 0) : k + 24]]
EDITS = st.tuples(st.sampled_from(SEAMS), st.binary(max_size=3), st.booleans())


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_a_damaged_file_is_refused_or_read_as_protobuf_reads_it(edits):
    content = bytearray(SAMPLE)
    for place, noise, overwrite in edits:
        content[place : place + len(noise) * overwrite] = noise
    assert_read_as_protobuf_does(bytes(content))


def sized(number, body):
    """Any field of bytes is framed as a tensor's `raw_data` is."""
    return bytes([number << 3 | 2]) + onnx.TensorProto(raw_data=body).SerializeToString()[1:]


TENSOR_PARTS = [
    onnx.TensorProto(raw_data=b"a" * LARGE_BYTES),
    onnx.TensorProto(raw_data=b"b" * LARGE_BYTES),
    onnx.TensorProto(raw_data=b"small"),
    onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL),
    onnx.TensorProto(external_data=[{"key": "location", "value": "elsewhere"}]),
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(TENSOR_PARTS), max_size=4))
def test_a_tensor_that_gives_its_data_twice_is_read_as_protobuf_reads_it(parts):
    content = sized(7, sized(5, b"".join(part.SerializeToString() for part in parts)))
    assert len(restored(content).graph.initializer) == 1
    assert_read_as_protobuf_does(content)
