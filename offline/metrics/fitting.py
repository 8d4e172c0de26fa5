"""The arithmetic of a calibration: a temperature, an observation noise, conformal thresholds."""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from ...runtime.bundle.manifest import Fit
from ...runtime.uncertainty.calibration import LEVELS
from .answers import MIN_VARIANCE, pick

TEMPERATURES = (0.02, 50)
# Of a network's own variance. The least makes it all but constant.
POWERS = (0.01, 3)
# In nats, over all rows: twenty times as likely.
CLEARLY_LIKELIER = 3
# A logit below this is that of a class which the network masks out.
_MASKED = -1e4
# Fainter than this, a probability would be a subnormal number, which is slow and has few digits.
_FAINTEST_LOG = -80


def fit_temperature(logits: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> Fit:
    """What makes the ensemble's mean likeliest. `logits` is [positions, samples, classes].

    Tempering each sample keeps every statistic that of one ensemble. But it cannot make the mean
    surer than the samples' vote, and under stochastic depth a few of them are often far off. So
    where that is clearly likelier, the mean itself is tempered.
    """
    # With the positions last, each sum runs over whole rows of memory.
    below = np.ascontiguousarray(logits.transpose(2, 1, 0))
    # A masked class has no likelihood at any temperature.
    possible = below.max(axis=1).T > _MASKED
    below -= below.max(axis=0)
    shares = np.empty_like(below)
    # Platt's smoothing: where every row is right, the likeliest temperature would be zero.
    doubt = 1 / (len(truth) + 2)

    def log_mean(temperature: float) -> np.ndarray:
        np.maximum(below, _FAINTEST_LOG * temperature, out=shares)
        np.exp(np.divide(shares, temperature, out=shares), out=shares)
        mean = np.einsum("csp,sp->pc", shares, 1 / shares.sum(axis=0)) / shares.shape[1]
        return np.log(mean, dtype=np.float64)

    def surprise(log_p: np.ndarray) -> float:
        smoothed = (1 - doubt) * pick(log_p, truth) + doubt * log_p.mean(axis=1, where=possible)
        return -smoothed @ weights

    each, by_each = _minimise(lambda heat: surprise(log_mean(heat)), *TEMPERATURES)
    pooled = log_mean(1)
    whole, by_whole = _minimise(lambda heat: surprise(log_softmax(pooled / heat, 1)), *TEMPERATURES)
    if whole < 1 and by_whole < by_each - CLEARLY_LIKELIER:
        return Fit(mean_temperature=whole)
    return Fit(temperature=each)


def fit_noise(errors: np.ndarray, variances: np.ndarray) -> float:
    """The variance that, added to the ensemble's, makes the errors likeliest under a normal law."""
    return _fit_scale(errors**2, variances, np.ones(1))[0]


def fit_own_noise(
    errors: np.ndarray, variances: np.ndarray, own: np.ndarray
) -> tuple[float, float]:
    """The same for a noise of `scale * own ** power`: its scale and power.

    A network that is trained with dropout counts dropout's spread as noise, and so overstates the
    quiet rows the most. No scale mends that, but a power does. It is one unless clearly likelier.
    """
    squares, own = errors**2, np.maximum(own, MIN_VARIANCE, dtype=np.float64)
    power, loss = _minimise(lambda power: _fit_scale(squares, variances, own**power)[1], *POWERS)
    scale, by_scale = _fit_scale(squares, variances, own)
    if loss < by_scale - CLEARLY_LIKELIER:
        return _fit_scale(squares, variances, own**power)[0], power
    return scale, 1.0


def _fit_scale(
    squares: np.ndarray, variances: np.ndarray, noise: np.ndarray
) -> tuple[float, float]:
    """The likeliest multiple of `noise`, and the errors' surprise under it, in nats."""
    most = float(np.mean(np.maximum(squares, 1e-20) / noise))
    least = max(float(squares.mean()), 1e-20) / float(noise.mean())

    def loss(scale: float) -> float:
        total = np.add(variances, scale * noise, dtype=np.float64)
        return np.sum(np.log(total) + squares / total) / 2

    return _minimise(loss, min(least, most) * 1e-6, max(least, most) * 10)


def conformal_thresholds(scores: np.ndarray, weights: np.ndarray) -> tuple[float, ...]:
    """For each coverage c that n rows can vouch for, the score with c(n + 1) rows at or below it.

    The positions of one row are not independent, so together they weigh one.
    """
    order = np.argsort(scores)
    below = weights[order].cumsum()
    rows = round(below[-1])
    needed = np.arange(1, LEVELS) * (rows + 1) / LEVELS
    places = below.searchsorted(needed[needed <= rows] - 1e-6)
    return tuple(scores[order[places.clip(max=len(order) - 1)]].tolist())


def _minimise(loss: Callable[[float], float], low: float, high: float) -> tuple[float, float]:
    """The best value, and its loss."""
    bounds = math.log(low), math.log(high)
    best = minimize_scalar(lambda x: loss(math.exp(x)), bounds=bounds, options={"xatol": 1e-3})
    return math.exp(best.x), best.fun
