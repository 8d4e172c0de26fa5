"""The names of a tabular model's columns, from the user, a scaler or the example's data frames."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import ExportError
from ...runtime.bundle.manifest import Columns, TensorSpec
from ...runtime.inputs.tables import column_labels, split_columns

type ColumnNames = Sequence[str] | Mapping[str, Sequence[str]]


def name_columns(
    given: ColumnNames | None, inputs: Sequence[TensorSpec], framed: Mapping[str, Any], scaler: Any
) -> Columns | None:
    """`framed` holds the example's own values by input. All that name an input must agree."""
    columns = {}
    stated, fitted = _by_input(given, inputs), getattr(scaler, "feature_names_in_", ())
    for spec in inputs:
        frame = framed.get(spec.name)
        implied = [fitted, column_labels(frame) if hasattr(frame, "columns") else ()]
        known = [names for names in implied if _fits(names, spec)]
        known = [stated[spec.name], *known] if spec.name in stated else known
        if known:
            columns[spec.name] = _agreed([tuple(map(str, names)) for names in known], spec)
    return columns.get(inputs[0].name) if len(inputs) == 1 else columns or None


def _by_input(
    given: ColumnNames | None, inputs: Sequence[TensorSpec]
) -> Mapping[str, Sequence[str]]:
    takes = ", ".join(map(str, inputs))
    if given is None or not len(given):
        return {}
    if isinstance(given, Mapping):
        if unknown := set(given) - {spec.name for spec in inputs}:
            raise ExportError(
                f"columns names the input {min(unknown)}, and the model takes {takes}."
            )
        return given
    if len(inputs) == 1 and _fits(given, inputs[0]):
        return {inputs[0].name: given}
    if not (dealt := split_columns(list(given), inputs)):
        raise ExportError(
            f"columns names {len(given)} columns, but the model takes {takes}. Name one for each "
            "value of a row, input after input."
        )
    return dealt


def _fits(names: Sequence[str], spec: TensorSpec) -> bool:
    """Whether they name each value of a row, or each of one step of a sequence."""
    steps = spec.batch_axis is not None and len(spec.shape) == 3 and spec.shape[-1] == len(names)
    return steps or len(names) == spec.row_values


def _agreed(known: list[tuple[str, ...]], spec: TensorSpec) -> tuple[str, ...]:
    names = known[0]
    if len(set(names)) < len(names):
        raise ExportError(f"The columns must have different names, but are {', '.join(names)}.")
    if other := next((other for other in known if other != names), None):
        raise ExportError(
            "columns, the scaler and the example must name the same columns in the same order, "
            f"but one has {', '.join(names)} and another {', '.join(other)}."
        )
    if not _fits(names, spec):
        raise ExportError(f"There are {len(names)} columns, but the model takes {spec}.")
    return names
