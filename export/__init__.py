"""From a PyTorch model to a checked bundle."""

from .pipeline import export_model
from .report import Report

__all__ = ["Report", "export_model"]
