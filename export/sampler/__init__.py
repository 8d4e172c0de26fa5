"""Rebuild the training-mode graph as the sampler, which takes its noise as inputs."""
