"""The models of public bug reports, where their folder lies beside the checkout."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import assert_same_moments, exported

from dropserve import StochasticModelError

CASES = sorted(Path(__file__).parents[3].glob("shared/cases/*.py"))


def named(result):
    return result if isinstance(result, dict) else {"output": result}


@pytest.mark.parametrize("path", CASES, ids=[path.stem for path in CASES])
def test_a_reported_case_is_refused_or_exported_and_sampled(path, tmp_path):
    case = runpy.run_path(str(path))
    if case["RANDOM_IN_EVAL"]:
        with pytest.raises(StochasticModelError, match=rf"{path.name}:\d+"):
            exported(case["build"](), case["example"](1), tmp_path)
        assert not list(tmp_path.iterdir())
        return

    bundle = exported(case["build"](), case["example"](1), tmp_path)
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        for inputs in map(case["example"], (1, 2, 5)):
            for name, expected in named(case["build"]().eval()(*inputs)).items():
                np.testing.assert_allclose(bundle.predict(inputs)[name], expected, 1e-4, 1e-5)
        model, inputs = case["build"](), case["example"](2)
        draws = [named(case["sample"](model, *inputs)) for _ in range(1500)]
    for name, estimate in bundle.uncertainty(inputs, samples=2048).items():
        assert_same_moments(estimate, torch.stack([draw[name] for draw in draws]))
