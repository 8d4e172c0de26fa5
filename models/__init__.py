"""Stochastic depth, and reference networks that use it."""
