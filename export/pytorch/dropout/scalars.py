"""One call that draws a number for each layer, taken apart so that each number is a site."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

MOST_SCALARS = 256


def as_array(values: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    """Tensors stay the objects that they are, and an operator on the array reaches each."""
    kind = object if isinstance(values[0], Tensor) else np.asarray(values[0]).dtype
    return np.fromiter(values, kind).reshape(shape)


def is_one_per_layer(shape: Sequence[Any]) -> bool:
    return len(shape) == 1 and type(shape[0]) is int and 1 < shape[0] <= MOST_SCALARS
