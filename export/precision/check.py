"""Hold a bundle of lower precision to the fp32 bundle, through the runtime that will serve it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ...errors import ExportError
from ...runtime.answers.options import Options
from ...runtime.bundle.manifest import Check, Precision
from ...runtime.model import Model
from ...runtime.rows import Arrays, count_rows, take_rows
from .agreement import Change, prediction_changes, uncertainty_changes
from .examples import Examples, varied_ensemble

# The share of the bound by which a row alone may differ from the same row in a batch.
ALONE = 0.1
_BATCHES_SPLIT = 4
# Uncertainty is compared on as many rows as fit this many elements at the sites, or on the fewest.
_SAMPLED_WIDTH = 1 << 24
_FEWEST_SAMPLED = 32


class Judge:
    """Keeps fp32's answers on the judged batches, and on `others`, which are made up."""

    def __init__(
        self,
        fp32: Model,
        examples: Examples,
        others: Sequence[Arrays],
        precision: Precision,
        bound: float,
    ) -> None:
        self._manifest, self._precision, self._bound = fp32.manifest, precision, bound
        self._judged, self._others = examples.judged, list(others)
        self._kind = "held-out rows" if examples.held_out else "rows of the example"
        self._answers = [fp32.run(batch) for batch in (*self._judged, *others)]
        if sampler := self._manifest.sampler:
            self._options = Options(varied_ensemble(sampler.sites, 32, seed=0).samples)
            most = max(_FEWEST_SAMPLED, _SAMPLED_WIDTH // sum(s.width for s in sampler.sites))
            totals = accumulate(self._rows([batch]) for batch in self._judged)
            self._sampled = self._judged[: sum(total <= most for total in totals)]
            self._estimates = [fp32.sample(batch, self._options) for batch in self._sampled]

    def require_agreement(self, model: Model) -> list[Check]:
        outputs, bound = self._manifest.outputs, self._bound
        answers = [model.run(batch) for batch in (*self._judged, *self._others)]
        rows = f"{self._rows(self._judged)} {self._kind}"
        rows += f" and {self._rows(self._others)} made-up rows" if self._others else ""
        changes = prediction_changes(answers, self._answers, outputs, bound)
        checks = [self._check("predictions agree with fp32", rows, changes)]
        if self._manifest.sampler:
            found = [model.sample(batch, self._options) for batch in self._sampled]
            sampled = self._manifest.sampled_outputs
            changes = uncertainty_changes(found, self._estimates, sampled, bound)
            rows = f"{self._rows(self._sampled)} {self._kind}, {self._options.samples} samples"
            checks.append(self._check("uncertainty agrees with fp32", rows, changes))
        if self._manifest.batchable:
            checks.append(self._check_rows_alone(model, answers))
        return checks

    def _check_rows_alone(self, model: Model, answers: list[Arrays]) -> Check:
        """Fixed ranges couple no rows, but a kernel chosen by batch size can flip a rounding."""
        inputs, outputs = self._manifest.inputs, self._manifest.outputs
        alone, together = [], []
        batches = (*self._judged[:_BATCHES_SPLIT], *self._others)
        batched = (*answers[: len(self._judged)][:_BATCHES_SPLIT], *answers[len(self._judged) :])
        for batch, answer in zip(batches, batched, strict=True):
            for row in np.arange(self._rows([batch]))[:, None]:
                alone.append(model.run(take_rows(batch, inputs, row)))
                together.append(take_rows(answer, outputs, row))
        changes = prediction_changes(alone, together, outputs, ALONE * self._bound)
        return self._check("rows agree alone and in a batch", f"{len(alone)} rows", changes)

    def _check(self, claim: str, rows: str, changes: list[Change]) -> Check:
        name = f"{self._precision} {claim}"
        if all(change.acceptable for change in changes):
            return Check(name=name, status="passed", detail="\n".join(map(str, [rows, *changes])))
        lines = [f"  {'ok' if one.acceptable else 'over':<6}{one}" for one in changes]
        advice = (
            "Pass more rows with --example, or export with --precision fp16"
            if self._precision == "int8"
            else "Export in fp32"
        )
        raise ExportError(
            f"This check failed on {rows}: {name}.\n" + "\n".join(lines) + f"\n{advice}. "
            f"If such a change is acceptable, raise --max-change above {self._bound:g}."
        )

    def _rows(self, batches: Sequence[Arrays]) -> int:
        return sum(count_rows(batch, self._manifest.inputs) for batch in batches)
