"""Compare a bundle's plain and sampled answers on labelled data, and write the report."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from ..errors import InputError
from ..runtime.answers.finite import require_finite
from ..runtime.answers.options import Options
from ..runtime.answers.own_variance import split_answer
from ..runtime.bundle.folder import read_bundle
from ..runtime.bundle.manifest import Output
from ..runtime.model import Model, open_bundle
from ..runtime.rows import Arrays, take_rows
from ..runtime.uncertainty.calibration import fit_of
from .feed.batches import Dataset
from .feed.matching import listed
from .labels.labelled import EvaluationOptions, each_group, random_rows
from .metrics.agreement import Agreement
from .metrics.answers import Predictions, aligned, plain_answer, sampled_answer
from .metrics.convergence import add_probe, error_against_samples, rows_needed
from .metrics.measures import Reservoir, Tally, auroc
from .read.data import shown
from .report.maps import Map, least_certain
from .report.page import render
from .write.staging import staged_file

type Findings = dict[str, Any]
type PredictionsByKind = dict[str, Predictions]


def evaluate(
    bundle: str | os.PathLike[str],
    data: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    unfamiliar: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Findings:
    """Write `report.json` and `report.html`, and return the first. `options` are `Settings`."""
    settings, folder = EvaluationOptions(**options), Path(destination)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. A report is a folder: choose another path.")
    with staged_file(folder / "report.json") as facts, staged_file(folder / "report.html") as page:
        report, maps = _measure(bundle, data, unfamiliar, settings)
        text = orjson.dumps(report, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_INDENT_2)
        report = orjson.loads(text)
        facts.write_bytes(text + b"\n")
        page.write_text(render(report, maps), encoding="utf-8")
    return report


def _measure(
    path: str | os.PathLike[str],
    data: str | os.PathLike[str],
    unfamiliar: str | os.PathLike[str] | None,
    settings: EvaluationOptions,
) -> tuple[Findings, list[Map]]:
    bundle = read_bundle(path)
    manifest = bundle.manifest
    source = settings.open(data, manifest)
    target = settings.target(source, manifest)
    strange = settings.open(unfamiliar, manifest) if unfamiliar else None
    output, fit = target.output, fit_of(manifest, target.output)
    model = open_bundle(bundle, settings.device, settings.threads, path)
    ensemble = settings.ensemble(manifest) if manifest.sampler else None
    tallies = {"plain": Tally(output, None, target.names)}
    if ensemble:
        model.monte_carlo().check(ensemble)
        tallies["sampled"] = Tally(output, fit, target.names)

    def compute(arrays: Arrays, truth: np.ndarray) -> tuple[PredictionsByKind, np.ndarray]:
        answers = _answers(model, arrays, output, ensemble)
        return answers, aligned(truth, answers["plain"])

    total = source.data.rows
    probed = random_rows(total, rows_needed(total, source.plan.run_rows))
    familiar, agreement = Reservoir(), Agreement(target)
    probes: list[Arrays] = []
    maps: list[Map] = []
    for group in each_group("Evaluating", model, source, target, compute, settings):
        answers, truth = group.result
        for side, tally in tallies.items():
            tally.add(answers[side], truth)
        agreement.add(answers["plain"], truth)
        if strange and (doubts := _row_doubts(answers)):
            familiar.add(doubts)
        best = answers.get("sampled", answers["plain"])
        maps = least_certain(maps, group, best, truth, manifest, output)
        if (some := np.flatnonzero(probed[group.rows])).size:
            rows = take_rows(group.arrays, manifest.inputs, some)
            add_probe(probes, rows, manifest, source.plan.run_rows)
    if not tallies["plain"].positions:
        raise InputError(f"Every label of {data} is ignored, so there is nothing to measure.")
    agreement.require_the_models_order()

    notes = [*source.data.notes, *target.notes, *(strange.data.notes if strange else ())]
    report: Findings = {
        "bundle": shown(Path(path).resolve().name),
        "version": bundle.version,
        "data": shown(source.data.path.resolve().name),
        "output": output.name,
        "task": output.task,
        "rows": total,
        "positions": tallies["plain"].positions,
        "samples": ensemble and ensemble.samples,
        "seed": ensemble and ensemble.seed,
        "calibrated": fit is not None,
        "own_variance": output.own_variance is not None,
        "notes": notes,
        "sampled": None,
    } | {side: tally.measures() for side, tally in tallies.items()}
    notes += _class_notes((report["sampled"] or report["plain"]).get("classes", {}), output)
    notes += agreement.doubts()
    if strange and (ensemble or output.activation or output.own_variance):
        name = shown(strange.data.path.resolve().name)
        report["unfamiliar"] = {"data": name, "rows": strange.data.rows}
        found = _unfamiliar(model, strange, output, ensemble, familiar, settings)
        for key, value in found.items():
            side, _, doubt = key.partition(".")
            report[side].setdefault("unfamiliar_auroc", {})[doubt] = value
    if maps:
        report["least_certain"] = [{"row": one.row, "entropy": one.entropy} for one in maps]
    if ensemble is None:
        notes.append(f"Only the plain network was measured. {manifest.no_sampler_reason}")
        return report, maps
    if manifest.calibration:  # It answers for one ensemble alone.
        bare = replace(bundle, manifest=manifest.model_copy(update={"calibration": None}))
        model = open_bundle(bare, settings.device, settings.threads, path)
    curve = error_against_samples(model, probes, output, settings.progress)
    report["error_against_samples"] = {"rows": int(probed.sum()), **curve}
    return report, maps


def _class_notes(classes: dict[str, dict[str, int]], output: Output) -> Iterator[str]:
    occurring = [name for name, counts in classes.items() if counts["labelled"]]
    if len(occurring) == 1 and output.task == "classification":
        yield f"Every label is the class {occurring[0]}, so the measures say little."
    if missed := [name for name in occurring if not classes[name]["predicted"]]:
        yield f"In the labels, but never predicted: {listed(missed, 5)}."


def _answers(
    model: Model, arrays: Arrays, output: Output, ensemble: Options | None
) -> PredictionsByKind:
    plain = model.run(arrays)
    require_finite({output.name: plain[output.name]}, model.manifest)
    values, noise = split_answer(plain, output)
    answers = {"plain": plain_answer(values, output, noise)}
    if ensemble:
        estimate = model.sample(arrays, ensemble)[output.name]
        require_finite({output.name: estimate}, model.manifest)
        answers["sampled"] = sampled_answer(estimate, output)
    return answers


def _row_doubts(answers: PredictionsByKind) -> dict[str, np.ndarray]:
    return {
        f"{side}.{name}": doubt.mean(axis=1)
        for side, answer in answers.items()
        for name, doubt in answer.doubts.items()
    }


def _unfamiliar(
    model: Model,
    source: Dataset,
    output: Output,
    ensemble: Options | None,
    familiar: Reservoir,
    settings: EvaluationOptions,
) -> dict[str, float | None]:
    """How well each doubt tells the rows of `source` from the familiar ones."""

    def compute(arrays: Arrays, _: np.ndarray) -> dict[str, np.ndarray]:
        return _row_doubts(_answers(model, arrays, output, ensemble))

    strange = Reservoir()
    for group in each_group("Unfamiliar", model, source, None, compute, settings):
        strange.add(group.result)
    found, known = {}, familiar.columns()
    for key, doubt in strange.columns().items():
        both = np.concatenate([known[key], doubt])
        found[key] = auroc(np.arange(len(both)) >= len(known[key]), both)
    return found
