"""A bundle of each released format still opens, whole. Never write these folders again."""

from pathlib import Path

import numpy as np
import pytest

import dropserve

FORMATS = Path(__file__).parents[1] / "formats"


def test_format_1():
    """`x` plus a gated copy of it, then dropout; each drops a quarter of the time, and rescales."""
    model = dropserve.load(FORMATS / "1")
    x = np.arange(1, 13, dtype=np.float32).reshape(1, 4, 3)
    np.testing.assert_allclose(model.predict(x)["output"], 2 * x)
    estimate = model.uncertainty(x, samples=4096)["output"]
    np.testing.assert_allclose(estimate.mean, 2 * x, rtol=0.02)
    np.testing.assert_allclose(estimate.variance, (13 / 3 * 4 / 3 - 4) * x**2, rtol=0.06)


def test_format_1_keeps_its_version_and_its_ensembles():
    """Callers pin the first, and a calibration holds only for the second."""
    model = dropserve.load(FORMATS / "1")
    assert model.version == "1c8f995aaef5"
    samples = model.uncertainty(np.ones((1, 4, 3)), 8, return_samples=True)["output"].samples
    assert ["".join(f"{9 / 4 * value:.0f}" for value in one.ravel()) for one in samples] == [
        *("707777777700", "333033003333", "000333333333", "777707770007"),
        *("070770777070", "777777777777", "777000070777", "777777707777"),
    ]


def test_format_1_with_a_calibration():
    model = dropserve.load(FORMATS / "1-calibrated")
    estimate = model.uncertainty([[1, -1], [0.1, 0]], coverage=0.9)["output"]
    assert model.version == "da7bf5137966"
    np.testing.assert_allclose(estimate.mean[:, 0], [0.997945, 0.600502], rtol=1e-5)
    assert estimate.prediction_set.tolist() == [[True, False], [True, True]]


def test_format_2():
    """Columns for two inputs, one an index from 1; and a temperature of the mean."""
    model = dropserve.load(FORMATS / "2")
    table = {"b": [0, 0.3], "a": [0, 0.25], "shop": [2, 1]}
    estimate = model.uncertainty(table, coverage=0.9)["output"]
    assert model.version == "1cb5adc49597"
    np.testing.assert_allclose(model.predict(table)["output"], [[4, 0], [1, 1.2]], 1e-5)
    np.testing.assert_allclose(estimate.mean[:, 0], [0.998749, 0.233798], rtol=1e-5)
    assert estimate.prediction_set.tolist() == [[True, False], [False, False]]
    with pytest.raises(dropserve.InputError, match="'shop' holds an index outside 1 to 3"):
        model.predict(table | {"shop": [0, 1]})


def test_format_3():
    """The area under dropout, plus 10 for a house; the area is also the network's variance."""
    model = dropserve.load(FORMATS / "3")
    records = [{"area": None, "kind": "house"}, {"area": 3, "kind": "flat"}]
    estimate = model.uncertainty(records, coverage=0.9)["output_0"]
    assert model.version == "cc0d7cf590a6"
    np.testing.assert_allclose(model.predict(records)["output_0"], [[12], [3]])
    np.testing.assert_allclose(estimate.variance, [[4 / 3], [3]], rtol=1e-5)
    np.testing.assert_allclose(estimate.noise_variance, 2.686281 * np.array([[2], [3]]), rtol=1e-5)
    np.testing.assert_allclose(estimate.upper, [[16.489704], [8.765595]], rtol=1e-5)


def test_format_3_with_rows_of_unequal_length():
    """A masked sum over time, after two dropouts that share their table of noise."""
    model = dropserve.load(FORMATS / "3-sequences")
    rows = {"steps": [[[1, 2]], [[1, 1], [2, 2], [3, 3]]]}
    assert model.version == "75563d353805"
    np.testing.assert_allclose(model.predict(rows)["output"], [[1, 2], [6, 6]])
    variance = model.uncertainty(rows, 4096)["output"].variance
    np.testing.assert_allclose(variance, 7 / 9 * np.array([[1, 4], [14, 14]]), rtol=0.03)
