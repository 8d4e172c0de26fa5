"""Hold the sampler to its reference, through the runtime that will serve it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ...errors import DropserveError, UncertaintyUnavailableError
from ...runtime.answers.options import Options
from ...runtime.bundle.folder import SAMPLER
from ...runtime.bundle.manifest import BATCH, Check, Manifest, Noise, Output, Sampler, Site
from ...runtime.bundle.onnx_file import read_graph
from ...runtime.rows import Arrays, take_rows
from ...runtime.uncertainty.noise import Ensemble
from ...runtime.uncertainty.sampling import MonteCarlo
from ...runtime.uncertainty.stages import Stages, open_stages
from ..reference.original import Marked, Plain
from ..reference.trials import Trial
from ..sampler.site_inputs import Placed
from .plain import comparison_for


def verify_sampler(
    files: Mapping[str, bytes],
    manifest: Manifest,
    plain: Plain,
    marked: Marked,
    placed: Sequence[Placed],
    reference: str,
) -> tuple[Sampler, list[Check]]:
    """The fastest mode in which the graph is right: the slowest is one row of one sample a run."""
    # Opening the graph takes one core, and releases the interpreter to the reference meanwhile.
    with ThreadPoolExecutor(1) as pool:
        stages = pool.submit(open_stages, read_graph(files, SAMPLER), manifest.inputs)
        return _verify(_Bench(stages, manifest, plain), marked, placed, reference)


def _verify(
    bench: _Bench, marked: Marked, placed: Sequence[Placed], reference: str
) -> tuple[Sampler, list[Check]]:
    manifest, plain = bench.manifest, bench.plain
    assert manifest.sampler is not None
    sites = [_eventful(one.site) for one in placed]
    example = plain.trials[0]
    cases = [(example.inputs, bench.replay(marked, placed, sites, example))]
    for trial in [t for t in plain.trials[3:] if min(t.sizes.values()) > 1][:2]:
        cases.append((trial.inputs, bench.replay(marked, placed, sites, trial, samples=2)))
    if manifest.batchable:
        first = np.array([0])
        alone = [take_rows(answer, bench.outputs, first) for answer in cases[0][1]]
        cases.append((take_rows(example.inputs, manifest.inputs, first), alone))

    modes = ["shared", "rows", "single"] if manifest.batchable else ["rows"]
    if any(one.row_axis is None for one in placed) and manifest.batchable:
        modes.remove("shared")
    for mode in modes:
        faults = (bench.mismatch(sites, mode, inputs, answers) for inputs, answers in cases)
        if not (fault := next(filter(None, faults), None)):
            break
    else:
        raise UncertaintyUnavailableError(
            f"The sampler does not match {reference} given the same noise: {fault}."
        )
    same_noise = Check(name=f"{SAMPLER} matches {reference} given the same noise", status="passed")
    neutral = _check_neutral(bench, marked, sites, mode, example)
    return manifest.sampler.model_copy(update={"mode": mode}), [same_noise, neutral]


def _eventful(site: Site) -> Site:
    """A site that drops in some of a few samples, and whose width splits no run."""
    noise = site.noise
    if noise.law == "bernoulli":
        rate = 0.5 if site.kind == "gate" else min(max(noise.rate, 0.1), 0.9)
        noise = noise.model_copy(update={"rate": rate})
    return site.model_copy(update={"noise": noise, "width": 1})


def _check_neutral(
    bench: _Bench, marked: Marked, sites: Sequence[Site], mode: str, trial: Trial
) -> Check:
    name = f"{SAMPLER} is the plain network given neutral noise"
    held = []
    for site in sites:
        if (value := marked.neutrals[site.name]) is None:
            return Check(name=name, status="not run", detail=f"{site.name} has no neutral noise")
        law = site.noise.law
        noise = Noise(law=law, a=value, b=0 if law == "normal" else value, rate=0.5)
        held.append(site.model_copy(update={"noise": noise}))
    answer = {output.name: trial.expected[output.name] for output in bench.outputs}
    if fault := bench.mismatch(held, mode, trial.inputs, [answer] * 2):
        raise UncertaintyUnavailableError(f"Given neutral noise the sampler is not plain: {fault}.")
    return Check(name=name, status="passed")


@dataclass(frozen=True)
class _Bench:
    stages: Future[Stages]
    manifest: Manifest
    plain: Plain

    @property
    def outputs(self) -> list[Output]:
        return self.manifest.sampled_outputs

    def mismatch(
        self, sites: Sequence[Site], mode: str, inputs: Arrays, answers: Sequence[Arrays]
    ) -> str | None:
        assert self.manifest.sampler is not None
        sampler = self.manifest.sampler.model_copy(update={"sites": tuple(sites), "mode": mode})
        manifest = self.manifest.as_raw().model_copy(update={"sampler": sampler})
        options = Options(len(answers), return_samples=True, fields=["mean"])
        try:
            estimates = MonteCarlo(manifest, self.stages.result(), 1).estimate(inputs, options)
        except (DropserveError, ValueError) as error:
            return str(error)
        comparison = comparison_for(self.plain).widened(answers)
        for sample, answer in enumerate(answers):
            actual = {name: one.arrays()["samples"][sample] for name, one in estimates.items()}
            if fault := comparison.mismatch(actual, answer):
                return fault
        return None

    def replay(
        self,
        marked: Marked,
        placed: Sequence[Placed],
        sites: Sequence[Site],
        trial: Trial,
        samples: int = 3,
    ) -> list[Arrays]:
        """The reference's answer for each sample. Rows go alone, so no layout is assumed."""
        ensemble = Ensemble(sites, samples, seed=0)
        numbers = {site.name: k for k, site in enumerate(sites)}
        rows = np.arange(trial.sizes[BATCH])
        groups = rows[:, None] if self.manifest.batchable else rows[None]

        def answer(sample: int, group: np.ndarray) -> Arrays:
            def given(name: str, shape: Sequence[int]) -> np.ndarray:
                k = numbers[name]
                return _noise(ensemble, k, sample, placed[k].row_axis, shape, len(group))

            return marked.replay(take_rows(trial.inputs, self.manifest.inputs, group), given)

        answers = []
        for sample in range(samples):
            parts = [answer(sample, group) for group in groups]
            answers.append({o.name: _joined([p[o.name] for p in parts], o) for o in self.outputs})
        return answers


def _joined(parts: list[np.ndarray], output: Output) -> np.ndarray:
    return np.concatenate(parts, output.batch_axis) if len(parts) > 1 else parts[0]


def _noise(
    ensemble: Ensemble, k: int, sample: int, axis: int | None, shape: Sequence[int], rows: int
) -> np.ndarray:
    """One sample's noise in the shape of torch's draw, the same for each of its rows."""
    fixed = ensemble.sites[k].shape
    own = [
        size or shape[index] // (rows if index == axis else 1) for index, size in enumerate(fixed)
    ]
    values = ensemble.values(k, sample, own)
    if axis is not None and values.size < np.prod(shape):
        values = np.concatenate([values] * rows, axis)
    return values.reshape(shape)
