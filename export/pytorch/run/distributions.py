"""A `torch.distributions` object, built inside a model or returned by it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, distributions
from torch.distributions import Distribution

from ....errors import ExportError

_OF_CLASSES = (distributions.Categorical, distributions.OneHotCategorical, distributions.Bernoulli)


@contextmanager
def unchecked_arguments() -> Iterator[None]:
    """A distribution checks its arguments by reading their values, which no trace can follow.

    The property also overrules a `validate_args=True` of the model's own.
    """
    before = Distribution._validate_args
    Distribution._validate_args = property(lambda _: False, lambda *_: None)  # type: ignore[assignment]
    try:
        yield
    finally:
        Distribution._validate_args = before


def as_tensors(law: Distribution) -> tuple[Tensor, Tensor | None]:
    """Its mean and variance or, for a distribution of classes, its logits alone."""
    while isinstance(law, distributions.Independent):
        law = law.base_dist
    if isinstance(law, _OF_CLASSES):
        return law.logits, None
    try:
        return law.mean, law.variance
    except NotImplementedError:
        raise ExportError(
            f"The model returns a {type(law).__name__}, for which torch knows no mean and "
            "variance. Return its parameters instead."
        ) from None
