"""Trace the model into an ONNX graph."""
