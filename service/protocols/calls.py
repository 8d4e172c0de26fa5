"""A request for inference, whichever protocol carried it."""

import binascii
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import InputError
from ...runtime.answers.estimate import Estimate
from ...runtime.answers.finite import require_finite
from ...runtime.answers.labels import require_classes, top_labels
from ...runtime.answers.options import Options, options_for
from ...runtime.inputs.preprocessing import is_raw
from ...runtime.inputs.raw_sizes import foresee, foresee_records, most_records
from ...runtime.rows import Arrays
from ..errors import too_large
from ..serving.merging import Answer
from ..serving.served import Served
from ..settings import Limits

# Records that encode to less are not worth a thread.
INLINE_ENCODED_BYTES = 1 << 20
PLAIN_OPTIONS = ("top", "truncate")
ENSEMBLE_OPTIONS = tuple(field.name for field in dataclasses.fields(Options))


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    content_type: bytes = b"application/json"
    headers: list[tuple[bytes, bytes]] | tuple[()] = ()


@dataclass(slots=True)
class InferenceRequest:
    served: Served
    inputs: Any
    options: Options | None
    top: int | None
    truncate: bool
    encode: Callable[[InferenceRequest, Answer], Reply]

    @property
    def raw(self) -> bool:
        """Whether preparing the inputs may take far more than the request's size suggests."""
        if encoder := self.served.model.encoder:
            return encoder.memory(most_records(self.inputs)) > INLINE_ENCODED_BYTES
        return self.served.model.preprocessor is not None and is_raw(self.inputs)

    def admit_items(self, limits: Limits) -> int:
        """Refuse raw inputs undecoded, or give the bytes that preparing them will take."""
        record, admit = self.served.manifest.preprocessing, self.served.admit
        if encoder := self.served.model.encoder:
            foreseen = foresee_records(encoder, self.inputs)
        else:
            items = self.inputs if isinstance(self.inputs, list) else [self.inputs]
            if len(items) > limits.items:
                raise too_large(f"The request has {len(items):,} items", limits.items, "items")
            assert record is not None
            self.inputs = list(map(_image if record.kind == "image" else _text, items))
            foreseen = foresee(record, self.inputs)
        if foreseen.arrays:
            admit(foreseen.arrays, self.options, self.top)
        admit.require(
            foreseen.memory, f"Preparing the {'records' if encoder else 'images or texts'}"
        )
        return foreseen.memory

    def prepare(self, abandoned: Callable[[], bool]) -> Arrays:
        """Validated arrays. The parsed JSON, many times their size, is let go."""
        slow = self.served.model.preprocessor and self.raw
        inputs = _Interruptible(self.inputs, abandoned) if slow else self.inputs
        self.inputs = None
        return self.served.model.prepare(inputs, truncate=self.truncate)

    def results(self, answer: Answer) -> dict[str, Any]:
        """By output name: an array, or a dict of arrays by field."""
        # Only here is the answer one request's own, so that those merged with it do not fail.
        require_finite(answer, self.served.manifest)
        results = {n: v.arrays() if isinstance(v, Estimate) else v for n, v in answer.items()}
        if self.top is not None:
            results |= top_labels(answer, self.served.manifest, self.top)
        return results

    def ensemble(self) -> dict[str, int]:
        return self.options.ensemble if self.options else {}


def make_call(
    served: Served,
    inputs: Any,
    given: Mapping[str, Any],
    encode: Callable[[InferenceRequest, Answer], Reply],
    *,
    sampled: bool,
) -> InferenceRequest:
    """Check the options, before any work is done on the inputs. A null option is one left out."""
    options = None
    if sampled:
        chosen = {name: given[name] for name in ENSEMBLE_OPTIONS if name in given}
        # Forms and the Open Inference Protocol have no lists.
        if isinstance(chosen.get("fields"), str):
            chosen["fields"] = [name.strip() for name in chosen["fields"].split(",")]
        options = options_for(served.manifest, **chosen)
        served.require_uncertainty(options)
    top = given.get("top")
    if top is not None:
        require_classes(served.manifest, top, options)
    return InferenceRequest(served, inputs, options, top, flag(given, "truncate"), encode)


def flag(given: Mapping[str, Any], name: str, default: bool = False) -> bool:
    value = given.get(name)
    if value is not None and not isinstance(value, bool):
        raise InputError(f"{name} must be true or false.")
    return default if value is None else value


def _image(item: Any) -> Any:
    if not isinstance(item, str):
        return item
    encoded = item.partition(",")[2] if item.startswith("data:") else item
    try:
        return binascii.a2b_base64("".join(encoded.split()), strict_mode=True)
    except ValueError:
        raise InputError(
            "This model takes images: upload the file, or send its bytes in base64. A string is "
            "never read as a URL or a path."
        ) from None


def _text(item: Any) -> Any:
    if isinstance(item, list) and len(item) == 2:
        return [part if isinstance(part, list) else _text(part) for part in item]
    try:
        return item.decode("utf-8-sig") if isinstance(item, bytes) else item
    except UnicodeDecodeError:
        raise InputError("This model takes text, and what was sent is not UTF-8.") from None


class _Interruptible(list[Any]):
    """One image can take a second to decode, so a loop over them ends once the caller has gone."""

    def __init__(self, items: list[Any], abandoned: Callable[[], bool]) -> None:
        super().__init__(items)
        self._abandoned = abandoned

    def __iter__(self) -> Iterator[Any]:
        for item in super().__iter__():
            if self._abandoned():
                raise TimeoutError
            yield item
