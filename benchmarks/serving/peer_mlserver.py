"""MLServer, with inference in its main process, which is its fastest setting on one core."""

import onnxruntime as ort
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Peer(MLModel):
    async def load(self):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        graph = self.settings.parameters.uri
        self.session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
        return True

    async def predict(self, payload):
        feeds = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        output = NumpyCodec.encode_output("output", self.session.run(None, feeds)[0])
        return InferenceResponse(model_name=self.name, outputs=[output])
