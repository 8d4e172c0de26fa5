"""A bundle of each released format still opens, whole. Never write these folders again."""

from pathlib import Path

import numpy as np

import dropserve

FORMATS = Path(__file__).with_name("formats")


def test_format_1():
    """`x` plus a gated copy of it, then dropout; each drops a quarter of the time, and rescales."""
    model = dropserve.load(FORMATS / "1")
    x = np.arange(1, 13, dtype=np.float32).reshape(1, 4, 3)
    np.testing.assert_allclose(model.predict(x)["output"], 2 * x)
    estimate = model.uncertainty(x, samples=4096)["output"]
    np.testing.assert_allclose(estimate.mean, 2 * x, rtol=0.02)
    np.testing.assert_allclose(estimate.variance, (13 / 3 * 4 / 3 - 4) * x**2, rtol=0.06)
