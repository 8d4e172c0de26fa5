"""The check that nothing in an ONNX model can draw, or act as it does in training."""

from .graph_check import check, check_graph

__all__ = ["check", "check_graph"]
