"""PyTriton: Triton's server in front of a Python function."""

import os
import sys

import numpy as np
import onnxruntime as ort
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession(os.environ["GRAPH"], options, ["CPUExecutionProvider"])
batching = os.environ["BATCHING"] == "on"


def tensors(specs):
    shapes = [spec.shape[1:] if batching else [-1, *spec.shape[1:]] for spec in specs]
    return [
        Tensor(name=spec.name, dtype=np.float32, shape=tuple(shape))
        for spec, shape in zip(specs, shapes, strict=True)
    ]


def infer_each(requests):
    return [{"output": session.run(None, dict(request))[0]} for request in requests]


@batch
def infer_batch(**feeds):
    return {"output": session.run(None, feeds)[0]}


config = TritonConfig(
    http_address="127.0.0.1", http_port=int(sys.argv[1]), allow_grpc=False, allow_metrics=False
)
with Triton(config=config) as triton:
    triton.bind(
        model_name="model",
        infer_func=infer_batch if batching else infer_each,
        inputs=tensors(session.get_inputs()),
        outputs=tensors(session.get_outputs()),
        config=ModelConfig(batching=batching, max_batch_size=32),
    )
    triton.serve()
