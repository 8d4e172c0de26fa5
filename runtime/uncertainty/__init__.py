"""Monte Carlo sampling: from a seed to noise, to runs of the sampler, to statistics."""
