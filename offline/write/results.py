"""A model's answers as the columns of a result."""

from collections.abc import Mapping

import pyarrow as pa

from ...runtime.answers.estimate import Estimate, rows_first
from ...runtime.answers.labels import top_labels
from ...runtime.bundle.manifest import Manifest
from ...runtime.rows import Arrays
from ..read.arrow_values import to_column


def result_columns(
    manifest: Manifest, plain: Arrays, estimates: Mapping[str, Estimate], *, labels: bool
) -> dict[str, pa.Array]:
    """NAME holds the plain network's output, and NAME.FIELD all that is said about it."""
    columns = {}
    for output in manifest.outputs:
        name, shape = output.name, output.row_shape
        fixed = all(isinstance(axis, int) for axis in shape)
        columns[name] = to_column(rows_first(plain[name], output), fixed=fixed)
        if labels and output.task == "classification" and len(shape) <= 1:
            alone = manifest.model_copy(update={"outputs": (output,)})
            best = top_labels(plain, alone, 1)[name]
            columns[f"{name}.label"] = pa.array(best["label" if output.labels else "index"].ravel())
            columns[f"{name}.probability"] = pa.array(best["probability"].ravel())
        for field, array in estimates[name].arrays().items() if name in estimates else ():
            if field != "samples_used":
                columns[f"{name}.{field}"] = to_column(
                    rows_first(array, output, field), fixed=fixed
                )
    return columns


def value_names(manifest: Manifest) -> dict[str, tuple[str, ...]]:
    """For outputs with a value for each class: the classes' names."""
    return {
        output.name: output.labels
        for output in manifest.outputs
        if output.labels and output.means().row_shape == (len(set(output.labels)),)
    }
