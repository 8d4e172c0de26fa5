"""The steps that a column of numbers goes through, each done for many columns at once."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

from ...bundle.manifest import NumberStep

# A quantile is kept this far from 0 and 1, whose normal scores are infinite.
_TAIL = 1e-7


class Arithmetic:
    """Takes a list of steps for each feature, and is called on floats of [features, rows]."""

    def __init__(self, chains: Sequence[Sequence[NumberStep]]) -> None:
        groups = defaultdict[tuple[int, str, int], list[int]](list)
        for feature, chain in enumerate(chains):
            for depth, step in enumerate(chain):
                groups[depth, step.name, len(step.values)].append(feature)
        self._layers = []
        for (depth, name, _), features in sorted(groups.items()):
            values = np.array([chains[feature][depth].values for feature in features], float)
            adjacent = features[-1] - features[0] < len(features)
            which = slice(features[0], features[-1] + 1) if adjacent else np.array(features)
            whole = name.startswith("quantile")
            self._layers.append(
                (which, _STEPS[name], (values,) if whole else (*values.T[..., None],))
            )

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """In place. A value for which a step is not defined becomes NaN."""
        for which, step, values in self._layers:
            x[which] = step(x[which], *values)
        return x


def _box_cox(logarithm: np.ndarray, power: np.ndarray) -> np.ndarray:
    return np.where(power == 0, logarithm, np.expm1(power * logarithm) / power)


def _yeo_johnson(x: np.ndarray, power: np.ndarray) -> np.ndarray:
    return np.sign(x) * _box_cox(np.log1p(np.abs(x)), np.where(x < 0, 2 - power, power))


def _uniform(x: np.ndarray, quantiles: np.ndarray, margin: float = 0) -> np.ndarray:
    levels, ranks = np.linspace(0, 1, quantiles.shape[1]), np.empty_like(x)
    for rank, values, known in zip(ranks, x, quantiles, strict=True):
        # From both sides, so that a value which many quantiles share gets their middle.
        falling = np.interp(-values, -known[::-1], levels[::-1])
        rank[:] = (np.interp(values, known, levels) + falling) / 2
    ranks[x + margin >= quantiles[:, -1:]] = 1
    ranks[x - margin <= quantiles[:, :1]] = 0
    return ranks


def _normal(x: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    ranks = np.nan_to_num(_uniform(x, quantiles, _TAIL), nan=0.5).clip(_TAIL, 1 - _TAIL)
    scores = np.fromiter(map(NormalDist().inv_cdf, ranks.ravel().tolist()), float, x.size)
    return np.where(np.isnan(x), math.nan, scores.reshape(x.shape))


_STEPS: dict[str, Callable[..., np.ndarray]] = {
    "fill": lambda x, value: np.where(np.isnan(x), value, x),
    "replace": lambda x, marker, value: np.where(x == marker, value, x),
    "is_missing": np.isnan,
    "equals": lambda x, marker: np.where(np.isnan(x), x, x == marker),
    # Two forms, each rounded as its scalers round: a quantile after them jumps at a tie.
    "scale": lambda x, centre, unit: (x - centre) / unit,
    "stretch": lambda x, factor, shift: x * factor + shift,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "box_cox": lambda x, power: _box_cox(np.log(np.where(x > 0, x, math.nan)), power),
    "yeo_johnson": _yeo_johnson,
    "quantile_uniform": _uniform,
    "quantile_normal": _normal,
}
