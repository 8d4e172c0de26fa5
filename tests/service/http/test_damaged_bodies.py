"""Our own samples, damaged at random: each is read rightly, or refused with our own error."""

import json
import random

import numpy as np
from serving import same

from dropserve import InputError
from dropserve.runtime.bundle.manifest import TensorSpec
from dropserve.service.http.bodies import parse_object
from dropserve.service.http.large_json import read_with_arrays
from dropserve.service.protocols.tensors import read_tensors

ROUNDS = 4000
PIECES = [
    *'[]{},:"\\-.01',
    *("[]", "{}", "[1]", "[[1]]", "-0", "1e400", "1e-400", "0.5", "null", "true", "NaN"),
    *map(json.dumps, ("a", "[", "\0", "\ud800", "shape", "data", "inputs", "BYTES", "BOOL")),
    r'"\u005b"',
    *map(str, (2**31, 2**53 + 1, 2**63, 2**64, 10**30)),
    "[" * 70 + "1" + "]" * 70,
    "[" * 1010 + "]" * 1010,
]
REQUESTS = [
    {"inputs": [[1.5, -2], [3, 4e10]], "fields": ["mean"], "seed": 1},
    {"inputs": {"a": [[[1], [2]], [[3], [4]]], "b": [0, 1]}, "model": "a"},
    {"inputs": [{"a": 1, "b": [2, 3]}, {"a": 4, "b": [5, 6]}]},
    {"inputs": [{"name": "x", "shape": [2, 2], "datatype": "INT32", "data": [[1, 2], [3, 4]]}]},
]
SPECS = {"x": TensorSpec(name="x", dtype="float32", shape=("batch",))}
TENSORS = [
    ("FP32", [2, 1], np.float32([1, 2]).tobytes(), [[1], [2]], "np"),
    ("BOOL", [3], b"\0\1\1", [False, True, True], None),
    ("INT64", [1, 2], np.int64([7, -7]).tobytes(), [7, -7], "pd"),
    ("BYTES", [1, 2], b"\1\0\0\0a\2\0\0\0bc", [["a", "bc"]], "str"),
    ("BYTES", [1], b"\4\0\0\0YQ==", ["YQ=="], "base64"),
]


def damaged(text, chance):
    for _ in range(chance.randint(1, 2)):
        start = chance.randrange(len(text) + 1)
        end = start + chance.choice([0, 1, 1, 1, 3, 6])
        other = chance.choice([b"", chance.randbytes(1), *[chance.choice(PIECES).encode()] * 6])
        text = text[:start] + other + text[end:]
    return text


def test_damaged_large_json_reads_as_python_reads_it_or_is_declined():
    chance, read = random.Random(0), 0
    for _ in range(ROUNDS):
        text = damaged(json.dumps(chance.choice(REQUESTS)).encode(), chance)
        if (found := read_with_arrays(text)) is not None:
            assert same(found, json.loads(text)), text
            read += 1
    assert read > ROUNDS // 50


def test_damaged_tensors_are_read_at_their_declared_size_or_refused():
    chance, read = random.Random(0), 0
    for _ in range(ROUNDS):
        datatype, shape, tail, data, kind = chance.choice(TENSORS)
        entry = {"name": "x", "shape": shape, "datatype": datatype, "parameters": {}}
        entry["parameters"]["content_type"] = kind
        if chance.random() < 0.5:
            entry["data"], tail = data, b""
        else:
            tail = damaged(tail, chance) if chance.random() < 0.5 else tail
            entry["parameters"]["binary_data_size"] = len(tail)
        head = json.dumps({"inputs": [entry]}, separators=",:").encode()
        head = damaged(head, chance) if chance.random() < 0.8 else head
        try:
            # Half are large enough for the other parser.
            entries = parse_object(head + b" " * chance.choice([0, 1 << 14])).get("inputs")
            (found,) = read_tensors(entries, memoryview(tail), SPECS, 100).values()
        except InputError:
            continue
        sent = json.loads(head)["inputs"][0]
        assert np.array(found, object).size == np.prod(sent["shape"]), head
        if tail and sent["datatype"] != "BYTES":
            assert found.tobytes() == tail
        read += 1
    assert read > ROUNDS // 50
