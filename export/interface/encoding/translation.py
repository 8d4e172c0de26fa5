"""Follow a fitted transformer's steps, to learn how each of its features comes from a column."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    QuantileTransformer,
    RobustScaler,
    StandardScaler,
)

from ....errors import ExportError
from ....runtime.bundle.manifest import NumberStep
from ....runtime.inputs.encoding.cells import is_missing
from .features import REJECTED, Feature, Flagged, Hot, Recoded

type Features = list[Feature]


class Translation:
    def __init__(self, transformer: Any, columns: int) -> None:
        # Whatever may reject a value, even where a later step drops what it makes.
        self.guards: Features = []
        self.features = self._follow(transformer, [Feature(k) for k in range(columns)], "")

    def _follow(self, step: Any, given: Features, path: str) -> Features:
        # By the exact class, since a subclass may do anything.
        kind = type(step)
        if step is None or kind is str or (kind is FunctionTransformer and step.func is None):
            return [] if step == "drop" else given
        if kind is FrozenEstimator:
            return self._follow(step.estimator, given, path)
        if kind is Pipeline:
            for name, inner in step.steps:
                given = self._follow(inner, given, f"{path}/{name}")
            return given
        if kind in (ColumnTransformer, FeatureUnion):
            return list(self._side_by_side(step, given, path))
        if kind is SimpleImputer:
            return self._impute(step, given)
        if kind is MissingIndicator:
            return self._indicate(step, given)
        if kind in (OneHotEncoder, OrdinalEncoder):
            return list(self._encode(step, given, path))
        if kind in _SCALERS:
            return [one.then(*_SCALERS[kind](step, k)) for k, one in enumerate(given)]
        known = [SimpleImputer, MissingIndicator, *_SCALERS, OneHotEncoder, OrdinalEncoder]
        advice = (
            "Pass the steps before it, as in pipeline[:-1]."
            if hasattr(step, "predict")
            else "Do that step in the model's forward, or before you send the records."
        )
        raise ExportError(
            f"The preprocessing has the step {_named(step, path)}, which a bundle cannot hold. "
            f"{advice} A bundle holds {', '.join(one.__name__ for one in known)}, passthrough and "
            "drop, within any ColumnTransformer, Pipeline or FeatureUnion."
        )

    def _side_by_side(self, whole: Any, given: Features, path: str) -> Iterator[Feature]:
        selects = isinstance(whole, ColumnTransformer)
        for name, step, *_ in whole.transformers_ if selects else whole.transformer_list:
            # Only here are names, masks, slices and selectors all resolved to positions.
            chosen = whole._transformer_to_input_indices[name] if selects else range(len(given))
            if len(chosen):
                made = self._follow(step, [given[k] for k in chosen], f"{path}/{name}")
                weight = (whole.transformer_weights or {}).get(name)
                yield from made if weight is None else [f.then(_stretch(weight, 0)) for f in made]

    def _impute(self, imputer: Any, given: Features) -> Features:
        filled = [
            one.then(Flagged(_plain(imputer.missing_values), _plain(fill)))
            for one, fill in zip(given, imputer.statistics_, strict=True)
            if imputer.keep_empty_features or fill is None or not is_missing(fill)
        ]
        return filled + (self._indicate(imputer.indicator_, given) if imputer.add_indicator else [])

    def _indicate(self, indicator: Any, given: Features) -> Features:
        marked = [one.then(Flagged(_plain(indicator.missing_values), None, True)) for one in given]
        if indicator.error_on_new and indicator.features == "missing-only":
            absent = Recoded({0.0: 0.0}, REJECTED, REJECTED)
            others = np.setdiff1d(np.arange(len(given)), indicator.features_)
            self.guards += [marked[k].then(absent) for k in others]
        return [marked[k] for k in indicator.features_]

    def _encode(self, encoder: Any, given: Features, path: str) -> Iterator[Feature]:
        for k, one in enumerate(given):
            if not one.is_discrete and any(isinstance(step, NumberStep) for step in one.steps):
                raise ExportError(
                    f"The step {_named(encoder, path)} takes scaled numbers as its categories, "
                    "which rounding would make unknown. Encode the column before it is scaled."
                )
            recoded, hot = _recoding(encoder, k, path)
            self.guards.append(coded := one.then(recoded))
            yield from [coded] if hot is None else [coded.then(Hot(code)) for code in hot]


def _recoding(encoder: Any, k: int, path: str) -> tuple[Recoded, list[int] | None]:
    """The codes of one column and, for a one-hot encoder, those that have a feature."""
    names = [*map(_plain, encoder.categories_[k])]
    for name in names:
        exact = isinstance(name, str | float) or (isinstance(name, int) and abs(name) <= 2**53)
        if not (exact or is_missing(name)):
            raise ExportError(
                f"The step {_named(encoder, path)} has the category {name!r}, and a bundle's are "
                "text, booleans or numbers up to 2**53. Fit it on that column as text."
            )
    grouped = getattr(encoder, "infrequent_categories_", None)
    rare = set() if not grouped or grouped[k] is None else {*map(_key, map(_plain, grouped[k]))}
    ordinal, keys = isinstance(encoder, OrdinalEncoder), [*map(_key, names)]
    frequent = [key for key in keys if key not in rare and not (ordinal and key is math.nan)]
    codes: dict[Any, Any] = {key: code for code, key in enumerate(frequent)}
    codes |= {key: len(frequent) for key in keys if key in rare}
    hot, other = None, REJECTED
    if ordinal:
        codes |= {math.nan: encoder.encoded_missing_value} if math.nan in keys else {}
        other = encoder.unknown_value if encoder.handle_unknown != "error" else other
    else:
        index = None if encoder.drop_idx_ is None else encoder.drop_idx_[k]
        dropped = None if index is None else codes[keys[index]]
        hot = [code for code in range(len(frequent) + bool(rare)) if code != dropped]
        if encoder.handle_unknown != "error":
            other = len(frequent) if rare and encoder.handle_unknown != "ignore" else -1
    nan = codes.pop(math.nan, other)
    if None in codes and math.nan in keys:
        raise ExportError(
            f"The step {_named(encoder, path)} has both None and NaN as categories, and a request "
            "has one way to leave a value out. Make them the same, as with fillna(numpy.nan), and "
            "fit again."
        )
    return Recoded(codes, nan, other), hot


def _key(category: Any) -> Any:
    """One NaN, since a dict finds that by identity alone."""
    return math.nan if category is not None and is_missing(category) else category


def _plain(value: Any) -> Any:
    dated = isinstance(value, np.datetime64 | np.timedelta64)
    return value.item() if isinstance(value, np.generic) and not dated else value


def _named(step: Any, path: str) -> str:
    return type(step).__name__ + (f" ({path[1:]})" if path else "")


def _scale(centre: float, unit: float) -> NumberStep:
    return NumberStep(name="scale", values=(centre, unit))


def _stretch(factor: float, shift: float) -> NumberStep:
    return NumberStep(name="stretch", values=(factor, shift))


def _clip(low: float, high: float, scaler: Any) -> list[NumberStep]:
    return [NumberStep(name="clip", values=(low, high))] if scaler.clip else []


def _standard(scaler: Any, k: int) -> list[NumberStep]:
    unit = float(scaler.scale_[k]) if scaler.with_std else 1
    return [_scale(scaler.mean_[k] if scaler.with_mean else 0, unit)]


def _robust(scaler: Any, k: int) -> list[NumberStep]:
    unit = float(scaler.scale_[k]) if scaler.with_scaling else 1
    return [_scale(scaler.center_[k] if scaler.with_centering else 0, unit)]


def _min_max(scaler: Any, k: int) -> list[NumberStep]:
    low, high = scaler.feature_range
    return [_stretch(scaler.scale_[k], scaler.min_[k]), *_clip(low, high, scaler)]


def _max_abs(scaler: Any, k: int) -> list[NumberStep]:
    return [_scale(0, scaler.scale_[k]), *_clip(-1, 1, scaler)]


def _power(scaler: Any, k: int) -> list[NumberStep]:
    power = NumberStep(name=scaler.method.replace("-", "_"), values=(scaler.lambdas_[k],))
    return [power, *(_standard(scaler._scaler, k) if scaler.standardize else ())]


def _quantile(scaler: Any, k: int) -> list[NumberStep]:
    name: Any = f"quantile_{scaler.output_distribution}"
    return [NumberStep(name=name, values=scaler.quantiles_[:, k].tolist())]


_SCALERS: dict[type, Callable[[Any, int], list[NumberStep]]] = {
    StandardScaler: _standard,
    MinMaxScaler: _min_max,
    MaxAbsScaler: _max_abs,
    RobustScaler: _robust,
    PowerTransformer: _power,
    QuantileTransformer: _quantile,
}
