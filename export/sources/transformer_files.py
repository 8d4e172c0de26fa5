"""Load a fitted scikit-learn transformer, running no code in its file unless that is trusted."""

import sys
import warnings
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import joblib
from sklearn.base import BaseEstimator
from sklearn.exceptions import InconsistentVersionWarning

from ...errors import ExportError
from ..interface.transforms import is_transformer
from .request import explained

# Besides estimators, what a fitted one holds: arrays, types, and its lists of columns.
_PLAIN_DATA = {
    "builtins": "bool bytearray complex float frozenset int object range set slice str",
    "__builtin__": "bool bytearray float int long object set slice unicode xrange",
    "_codecs": "encode",
    "joblib.numpy_pickle": "NumpyArrayWrapper",
    "numpy": "bool dtype float16 float32 float64 floating int8 int16 int32 int64 integer ndarray "
    "number object_ str_ uint8",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "numpy.ma.core": "MaskedArray _mareconstruct",
    "pandas": "Index NA RangeIndex StringDtype",
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas.arrays": "ArrowStringArray StringArray",
    "pandas.core.indexes.base": "Index _new_Index",
    "pyarrow.lib": "_restore_array py_buffer type_for_alias",
    "sklearn.compose._column_transformer": "make_column_selector",
}
_GUARDED = ContextVar[Path | None]("guarded", default=None)


def read_transformer(path: Path, *, trust_pickle: bool) -> tuple[Any, list[str]]:
    """What `joblib.dump` or `pickle.dump` saved, and notes for the user."""
    if not trust_pickle:
        _watch_pickles()
    with (
        _GUARDED.set(None if trust_pickle else path),
        warnings.catch_warnings(record=True, action="always") as caught,
        explained(f"{path} cannot be read", "Save the fitted transformer with joblib.dump."),
    ):
        transformer = joblib.load(path)
    if not is_transformer(transformer):
        raise ExportError(
            f"{path} holds a {type(transformer).__name__}. Save the fitted ColumnTransformer, "
            "Pipeline or scaler alone, with joblib.dump."
        )
    notes = [
        f"{path} was saved by scikit-learn {one.message.original_sklearn_version}, and is checked "
        f"against {one.message.current_sklearn_version}."
        for one in caught
        if isinstance(one.message, InconsistentVersionWarning)
    ]
    return transformer, notes[:1]


@cache
def _watch_pickles() -> None:
    # An unpickler of our own would miss arrays of objects, which joblib loads with another one.
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "pickle.find_class" and (path := _GUARDED.get()) and not _is_plain(*arguments):
        raise ExportError(
            f"{path} holds a pickled {'.'.join(arguments)}, and loading that can run code. If you "
            "trust the file, pass --trust-pickle."
        )


def _is_plain(module: str, name: str) -> bool:
    if name in _PLAIN_DATA.get(module, "").split():
        return True
    if not module.startswith("sklearn.") or "test" in module:
        return False
    found = getattr(import_module(module), name, None)
    return isinstance(found, type) and issubclass(found, BaseEstimator)
