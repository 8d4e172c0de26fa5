"""Measure answers against labels, and fit a calibration to them."""
