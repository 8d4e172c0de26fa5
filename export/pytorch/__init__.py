"""A torch model as the original: run it, find its draws, and trace it."""
