"""Someone else's ONNX file as the original."""
