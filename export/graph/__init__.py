"""Edits to ONNX graphs that the plain network and the sampler share."""
