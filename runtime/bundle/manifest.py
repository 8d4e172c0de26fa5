"""The schema of `manifest.json`: all that a reader knows about a bundle besides its graphs."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT_VERSION = 3
BATCH = "batch"

Task = Literal["classification", "multilabel", "regression"]
VarianceForm = Literal["variance", "log_variance", "std", "log_std"]
Precision = Literal["fp32", "fp16", "int8"]
# The columns of the only input, or of several by their names.
type Columns = tuple[str, ...] | dict[str, tuple[str, ...]]


def _omitted_at(default: object) -> Any:
    """A field that is left out at its default, so that an older bundle keeps its version."""
    return Field(default, exclude_if=lambda value: value == default)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class TensorSpec(Record):
    """An input or output. A word in `shape` is a dynamic axis; equal words have equal sizes."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    # False where the example held NaN or infinity (an output: infinity), so they are not refused.
    finite: bool = True
    # For an input: the rows of the table that it indexes.
    vocabulary: int | None = None
    # For one that indexes tables in another way: the lowest and highest value of each column (the
    # last axis), or of all.
    ranges: tuple[tuple[int, int] | None, ...] = _omitted_at(())

    @property
    def batch_axis(self) -> int | None:
        return self.shape.index(BATCH) if BATCH in self.shape else None

    @property
    def row_shape(self) -> tuple[int | str, ...]:
        return tuple(axis for axis in self.shape if axis != BATCH)

    @property
    def row_values(self) -> int | None:
        """How many values a row has, if it has rows and that is fixed."""
        sizes = [axis for axis in self.shape if isinstance(axis, int)]
        return (
            math.prod(sizes) if BATCH in self.shape and len(sizes) + 1 == len(self.shape) else None
        )

    def column(self, index: int, name: str) -> TensorSpec:
        """One value of each row, as an input of its own."""
        ranges = self.ranges and (self.ranges[index % len(self.ranges)],)
        return self.model_copy(update={"name": name, "shape": (BATCH,), "ranges": ranges})

    def __str__(self) -> str:
        return f"{self.name}:{self.dtype}[{','.join(map(str, self.shape))}]"


class OwnVariance(Record):
    """Where a network gives the variance that it predicts for an output's values."""

    form: VarianceForm
    # Another output, with one variance for all the values along `shared_axes`.
    output: str | None = None
    shared_axes: tuple[int, ...] = ()
    # Or the output itself, in the second half of this axis.
    halved_axis: int | None = None


class Output(TensorSpec):
    task: Task | None = None
    class_axis: int | None = None
    # How the task's probabilities arise, and whether the network has already applied it.
    activation: Literal["softmax", "sigmoid"] | None = None
    activated: bool = False
    labels: tuple[str, ...] | None = None
    own_variance: OwnVariance | None = _omitted_at(None)

    def means(self) -> Output:
        """The output as its estimate has it: without a half that holds variances."""
        if self.own_variance is None or (axis := self.own_variance.halved_axis) is None:
            return self
        shape = tuple(int(size) // 2 if a == axis else size for a, size in enumerate(self.shape))
        return self.model_copy(update={"shape": shape})

    @property
    def is_binary(self) -> bool:
        """Whether a single logit stands for two classes."""
        return self.task == "classification" and self.activation == "sigmoid"

    @property
    def class_count(self) -> int | None:
        """How many classes a position may have. Each label of a multilabel output is a position."""
        if self.activation != "softmax":
            return 2
        size = self.shape[self.class_axis or 0]
        return size if isinstance(size, int) else None

    @property
    def class_names(self) -> tuple[str, ...]:
        labels = self.labels or ()
        return (f"not {labels[0]}", *labels) if self.is_binary and len(labels) == 1 else labels


class Noise(Record):
    """The distribution of one unit of a site.

    bernoulli: `a` with probability `rate`, otherwise `b`.
    uniform: between `a` and `b`.
    normal: mean `a`, standard deviation `b`.
    """

    law: Literal["bernoulli", "uniform", "normal"]
    a: float
    b: float
    rate: float = 0.0


class Site(Record):
    """One random draw of a forward pass, as the sampler takes it."""

    name: str
    operator: str
    source: str
    noise: Noise
    # The draw's shape for one row; None marks an axis that follows the size of the input.
    shape: tuple[int | None, ...] = ()
    # Elements in one row of the largest activation between this site and the next.
    width: int = 1

    @property
    def kind(self) -> Literal["gate", "mask"]:
        single = all(size == 1 for size in self.shape)
        return "gate" if single and self.noise.law == "bernoulli" else "mask"


class Sampler(Record):
    sites: tuple[Site, ...]
    # What one run may hold: many rows of many samples, many rows of one, or one row of one.
    mode: Literal["shared", "rows", "single"]
    # Written by formats 1 and 2 alone, and part of their `version`.
    input_size: int | None = _omitted_at(None)


class ImagePreprocessing(Record):
    """Resize, crop the middle, then `(pixel * scale - mean) / std`. Sizes are (height, width).

    stretch: resize to `size`.
    shorter: scale the shorter side to `size[0]`.
    bounded: the same, unless the longer side would then pass `size[1]`.
    cover, contain: scale until the image covers `size`, or fits inside it on a border of `mean`.
    """

    kind: Literal["image"] = "image"
    input: str
    # An input that marks real pixels. With one, images of unequal size are padded into a batch.
    mask: str | None = None
    fit: Literal["stretch", "shorter", "bounded", "cover", "contain"]
    size: tuple[int, int]
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
    crop: tuple[int, int] | None = None
    # Where the margin is odd, torchvision rounds its half to even and transformers rounds down.
    crop_rounding: Literal["even", "down"] = "even"
    # Whether transparency is dropped, or laid over white.
    alpha: Literal["drop", "white"] = "drop"
    scale: float = 1 / 255
    # One value for each channel: three for RGB, one for grey.
    mean: tuple[float, ...]
    std: tuple[float, ...]


class TextPreprocessing(Record):
    """How the encodings of the bundle's `tokenizer.json` become a batch."""

    kind: Literal["text"] = "text"
    max_tokens: int | None
    pad_id: int
    pad_type_id: int = 0
    padding_side: Literal["left", "right"] = "right"
    truncation_side: Literal["left", "right"] = "right"


Preprocessing = ImagePreprocessing | TextPreprocessing
# A place in the encoded row, and the value that goes there. None stands for NaN.
type EncodedCell = tuple[int, float | None]


class NumberStep(Record):
    """One step of arithmetic on a column. runtime/inputs/encoding/arithmetic.py defines them."""

    name: Literal[
        "fill",
        "replace",
        "is_missing",
        "equals",
        "scale",
        "stretch",
        "clip",
        "box_cox",
        "yeo_johnson",
        "quantile_uniform",
        "quantile_normal",
    ]
    values: tuple[float, ...] = ()


class NumberFeature(Record):
    place: int
    steps: tuple[NumberStep, ...]


class TableColumn(Record):
    """A raw column. Its slots are its categories, then a missing value, then any other value."""

    name: str
    kind: Literal["number", "text", "boolean", "unused"]
    example: bool | int | float | str | None = None
    numbers: tuple[NumberFeature, ...] = _omitted_at(())
    categories: tuple[bool | int | float | str, ...] = _omitted_at(())
    # Each has an entry for every slot: the cell that it sets, if any.
    lookups: tuple[tuple[EncodedCell | None, ...], ...] = _omitted_at(())
    # The slots that are an error.
    refused: tuple[int, ...] = _omitted_at(())


class TableEncoding(Record):
    """How a raw record becomes a row of features, which the network's inputs take in turn."""

    columns: tuple[TableColumn, ...]
    # The encoded row before any column has written to it.
    blank: tuple[float, ...]

    @property
    def used(self) -> list[TableColumn]:
        return [column for column in self.columns if column.kind != "unused"]


class Check(Record):
    name: str
    status: Literal["passed", "failed", "not run"]
    detail: str = ""


class Fit(Record):
    """The calibration of one output."""

    # Divides each sample's logits.
    temperature: float = 1.0
    # Divides the logits of the samples' mean.
    mean_temperature: float = _omitted_at(1.0)
    # For regression: one for each value of a row, or one for them all.
    noise_variance: tuple[float, ...] = ()
    # In its place, where the network predicts a variance: the noise is `scale * variance ** power`.
    noise_scale: tuple[float, ...] = _omitted_at(())
    noise_power: tuple[float, ...] = _omitted_at(())
    # The conformal score that gives each coverage from 0.001, in steps of 0.001.
    thresholds: tuple[float, ...] = ()


class Calibration(Record):
    """What was fitted on held-out rows, and the one ensemble for which it holds."""

    samples: int
    seed: int
    outputs: dict[str, Fit]


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    # SHA-256 of every other file in the bundle, by name.
    files: dict[str, str] = {}
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[Output, ...]
    # The largest size of each dynamic axis that has one.
    limits: dict[str, int] = {}
    # False where rows affect each other, or an output has no batch axis: never merge callers then.
    batchable: bool = True
    # Whether the export proved, of both graphs, that the preprocessor's padding changes no answer
    # at a real position. Without that, only rows of equal size may share a run.
    paddable: bool = _omitted_at(False)
    # The input of lengths, or the mask of real steps, under which the export proved the same of
    # rows that a caller sends as arrays. It is filled in where it is left out.
    extent: str | None = _omitted_at(None)
    # One where that input holds lengths, and the network cannot run on a length of zero.
    least_length: int = _omitted_at(0)
    # What the layers compute in. Inputs and outputs keep their own types.
    precision: Precision = "fp32"
    sampler: Sampler | None = None
    no_sampler_reason: str | None = None
    stripped: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    columns: Columns | None = None
    preprocessing: Preprocessing | None = None
    table: TableEncoding | None = _omitted_at(None)
    calibration: Calibration | None = None

    @property
    def columns_by_input(self) -> dict[str, tuple[str, ...]]:
        if isinstance(self.columns, tuple):
            return {self.inputs[0].name: self.columns}
        return self.columns or {}

    @property
    def table_columns(self) -> dict[str, tuple[str, ...]]:
        """For the inputs that one flat table can feed. None can, if two share a name."""
        sizes = {spec.name: spec.row_values for spec in self.inputs}
        flat = {n: names for n, names in self.columns_by_input.items() if len(names) == sizes[n]}
        return flat if len(set().union(*flat.values())) == sum(map(len, flat.values())) else {}

    @property
    def takes_one_table(self) -> bool:
        return len(self.table_columns) == len(self.inputs)

    @property
    def has_probabilities(self) -> bool:
        return any(output.activation for output in self.outputs)

    @property
    def sampled_outputs(self) -> list[Output]:
        """The outputs that have an `Estimate`. A mean of class indices would say nothing."""
        return [output.means() for output in self.outputs if output.dtype.startswith("float")]

    def as_raw(self) -> Manifest:
        """The same bundle, with estimates of what its network returns."""
        raw = {"activation": None, "own_variance": None}
        outputs = tuple(output.model_copy(update=raw) for output in self.outputs)
        return self.model_copy(update={"outputs": outputs, "calibration": None})
