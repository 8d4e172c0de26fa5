"""Stock BentoML: the service that its documentation would have one write."""

import os

import bentoml
import numpy as np
import onnxruntime as ort


@bentoml.service
class Peer:
    def __init__(self):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = ort.InferenceSession(os.environ["GRAPH"], options, ["CPUExecutionProvider"])
        self.name = self.session.get_inputs()[0].name

    @bentoml.api(batchable=os.environ["BATCHING"] == "on", max_batch_size=32)
    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.session.run(None, {self.name: inputs.astype(np.float32)})[0]
