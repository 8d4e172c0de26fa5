"""Hold a request to the limits by the estimate of what it needs, before any of that is spent."""

from dataclasses import dataclass

from ...runtime.answers.options import Options, options_for
from ...runtime.model import Model
from ...runtime.rows import Arrays, count_rows
from ..errors import too_large
from ..settings import MIB, Settings

# Bytes for each number of an answer: in its slices and their join; as JSON, whose buffer doubles
# as it grows; and while its classes are ranked.
ANSWER_BYTES, JSON_BYTES, RANKING_BYTES = 8, 24, 20
# Each of the likeliest classes has a label and an index besides its numbers.
TOP_FIELDS = 3


@dataclass(slots=True)
class Ticket:
    rows: int
    # The work of the whole, and of its smallest slice.
    work: int
    step: int
    # Bytes: while it runs, of its answer, and while its reply is written.
    running: int
    answer: int
    encoding: int

    @property
    def touched(self) -> int:
        """Bytes over all of its slices."""
        return self.running * self.work // self.step + self.encoding


class Admission:
    def __init__(self, model: Model, settings: Settings, smallest: Arrays) -> None:
        self._model, self._limits = model, settings.limits
        outputs = model.manifest.outputs
        self._classes = min((o.class_count or 1 for o in outputs if o.activation), default=1)
        asked: list[Options | None] = [None]
        if settings.uncertainty and model.manifest.sampler:
            asked.append(options_for(model.manifest))
        # No model is too large for its own smallest input.
        needs = [model.needs(smallest, options) for options in asked]
        least = max(one.memory + ANSWER_BYTES * one.values for one in needs)
        self._most = max(self._limits.run_mib * MIB, least)

    def __call__(self, arrays: Arrays, options: Options | None, top: int | None = None) -> Ticket:
        """Only the arrays' shapes are read."""
        limits = self._limits
        rows = count_rows(arrays, self._model.manifest.inputs)
        if rows > limits.rows:
            raise too_large(f"The request has {rows:,} rows", limits.rows, "rows")
        needs = self._model.needs(arrays, options)
        shown, encoding = needs.values, 0
        if top:
            shown = needs.values * min(TOP_FIELDS * top, self._classes) // self._classes
            encoding = RANKING_BYTES * needs.values
        if shown > limits.reply_values:
            found = f"The reply would hold about {shown:,} numbers"
            raise too_large(found, limits.reply_values, "reply-values")
        running = needs.memory + ANSWER_BYTES * needs.values
        # What a GPU holds is not in the worker's own memory.
        if encoding > self._most or running > max(self._most, self._model.device_memory or 0):
            self.require(max(running, encoding), self._described(arrays))
        return Ticket(
            rows, needs.work, needs.step, running, 4 * needs.values, encoding + JSON_BYTES * shown
        )

    def require(self, memory: int, subject: str) -> None:
        if memory > self._most:
            found = f"{subject} would need about {memory // MIB:,} MiB at once"
            raise too_large(found, f"{self._most // MIB:,} MiB", "run-mib")

    def _described(self, arrays: Arrays) -> str:
        sizes = {
            axis: size
            for spec in self._model.manifest.inputs
            for axis, size in zip(spec.shape, arrays[spec.name].shape, strict=True)
            if isinstance(axis, str)
        }
        return f"The request, with {', '.join(f'{a} = {n:,}' for a, n in sizes.items())},"
