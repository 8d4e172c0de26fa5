"""From a PyTorch model to a checked bundle."""
