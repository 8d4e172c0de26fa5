"""The models of public bug reports, where their folders lie beside the checkout."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import assert_same_moments, exported

from dropserve import ExportError, StochasticModelError

CASES = sorted(Path(__file__).parents[3].glob("shared/*cases/*.py"))


def named(result):
    if isinstance(result, tuple):
        return {f"output_{index}": one for index, one in enumerate(result)}
    return result if isinstance(result, dict) else {"output": result}


def exporter(case, folder):
    def export(**options):
        model, inputs = case["build"](), case.get("INPUTS", ())
        if "write" in case:
            case["write"](str(model := folder / "theirs.onnx"))
        return exported(
            model, case["example"](3 if inputs else 1), folder, inputs=inputs, **options
        )

    return export


def assert_plain(case, bundle):
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        for inputs in map(case["example"], (1, 2, 5)):
            for name, expected in named(case["build"]().eval()(*inputs)).items():
                np.testing.assert_allclose(bundle.predict(inputs)[name], expected, 1e-4, 1e-5)


def assert_sampled(case, bundle):
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        model, inputs = case["build"](), case["example"](2)
        draws = [named(case["sample"](model, *inputs)) for _ in range(1500)]
    for name, estimate in bundle.uncertainty(inputs, samples=2048).items():
        found = torch.stack([draw[name] for draw in draws])
        if found.ndim == 1:  # A penalty on the weights, which no draw moves.
            np.testing.assert_allclose([estimate.mean, estimate.variance], [found[0], 0], atol=1e-6)
        else:
            assert_same_moments(estimate, found)


@pytest.mark.slow(seconds=4)
@pytest.mark.parametrize("path", CASES, ids=[path.stem for path in CASES])
def test_a_reported_case_is_refused_or_exported_and_sampled(path, tmp_path):
    case = runpy.run_path(str(path))
    export = exporter(case, tmp_path)
    if case["RANDOM_IN_EVAL"]:
        place = "random_uniform|[Dd]rop" if "write" in case else rf"{path.name}:\d+"
        with pytest.raises(StochasticModelError, match=place):
            export()
        assert {one.name for one in tmp_path.iterdir()} <= {"theirs.onnx"}
        if case.get("ALWAYS_ON"):
            assert_sampled(case, export(always_on=["*"]))
    elif path.stem == "padded_encoder":
        with pytest.raises(ExportError, match="no_grad"):
            export()
    else:
        bundle = export()
        if path.stem == "training_mode_file":
            # Writing the file ran the model once in training mode, which moved its statistics.
            (twin := case["build"]())(*case["example"](4))
            case["build"] = lambda: twin
        assert_plain(case, bundle)
        assert_sampled(case, bundle)
