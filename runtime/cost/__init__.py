"""Estimate a run's memory and work from its shapes, without running it."""
