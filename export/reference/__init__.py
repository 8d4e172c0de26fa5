"""What a graph is held to, whether the original is a torch model or an ONNX file."""
