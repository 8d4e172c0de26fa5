"""A network that predicts its own variance: where it lies, and what the estimates make of it."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from nets import exported, rows
from torch import nn
from torch.nn import functional as F

from dropserve import ExportError, InputError
from dropserve.export import export_model
from dropserve.runtime.answers.own_variance import split_answer
from dropserve.runtime.uncertainty import statistics

X = rows(5, 8).numpy()


class Heads(nn.Module):
    """`finish` makes the outputs of two heads, which have three values each."""

    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.mean, self.spread = nn.Linear(8, 16), nn.Linear(16, 3), nn.Linear(16, 3)
        self.finish = finish

    def forward(self, x):
        h = F.dropout(self.stem(x).relu(), 0.3, self.training)
        return self.finish(self.mean(h), self.spread(h))


def every_kind(mean, log):
    maps = mean[:, :, None] * torch.arange(1.0, 6), log[:, :, None] * torch.arange(1.0, 6) / 5
    return {
        **{"a": mean, "log_variance": log, "b": mean + 1, "variance": log.exp()},
        **{"c": mean + 2, "log_std": log / 2, "d": mean + 3, "std": (log / 2).exp()},
        "halves": torch.cat([mean * 1e4, log], 1),
        **{"e": mean + 4, "by_row": log[:, 0], "f": mean[:, 1], "column": log[:, 1:2]},
        **{"map": maps[0], "by_step": maps[1][:, :1], "channels": torch.cat(maps, 1)},
    }


CHOICES = [
    *("a=log_variance:log_variance", "b=variance:variance", "c=log_std:log_std", "d=std:std"),
    *("halves=second_half:log_variance", "e=by_row:log_variance", "f=column:log_variance"),
    *("map=by_step:log_variance", "channels=second_half:log_variance"),
]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variances")
    return exported(Heads(every_kind), X, folder, variance=CHOICES, class_axis=1)


def expected_noises(log):
    """From the log-variances of the head, [samples, rows, 3]."""
    steps = np.exp(log[..., None] * np.arange(1, 6) / 5).mean(0)
    noise = np.exp(log).mean(0)
    shared = {"e": noise[:, :1].repeat(3, 1), "map": steps[:, :1].repeat(3, 1)}
    return (
        dict.fromkeys([*"abcd", "halves"], noise) | shared | {"f": noise[:, 1], "channels": steps}
    )


@pytest.mark.parametrize("piece", [statistics.PIECE_VALUES, 4], ids=["whole", "in pieces"])
def test_the_noise_is_the_mean_of_each_sub_networks_variance(bundle, monkeypatch, piece):
    monkeypatch.setattr(statistics, "PIECE_VALUES", piece)
    found = bundle.uncertainty(X, samples=200, return_samples=True)
    for name, noise in expected_noises(found["log_variance"].samples).items():
        estimate = found[name]
        np.testing.assert_allclose(estimate.noise_variance, noise, rtol=1e-4, err_msg=name)
        np.testing.assert_allclose(estimate.variance, estimate.samples.var(0), rtol=1e-3)
        np.testing.assert_allclose(estimate.predictive_variance, estimate.variance + noise, 1e-4)
    np.testing.assert_allclose(found["halves"].mean, found["a"].mean * 1e4, rtol=1e-4)
    assert found["log_variance"].noise_variance is None


def test_predict_returns_what_the_network_returns(bundle):
    answer = bundle.predict(X)
    with torch.no_grad():
        for name, value in Heads(every_kind).eval()(torch.tensor(X)).items():
            np.testing.assert_allclose(answer[name], value, rtol=1e-4, atol=1e-5)
    noises = expected_noises(answer["log_variance"][None])
    for output in bundle.manifest.outputs:
        assert output.task == ("regression" if output.name in noises else None)
        if output.name in noises:
            np.testing.assert_allclose(split_answer(answer, output)[1], noises[output.name], 1e-4)


def test_a_row_has_the_same_noise_alone_and_with_any_fields(bundle):
    whole = bundle.uncertainty(X)["halves"]
    for field in ("noise_variance", "predictive_variance"):
        alone = bundle.uncertainty(X[2:3], fields=[field])["halves"].arrays()
        assert set(alone) == {"samples_used", field}
        np.testing.assert_allclose(alone[field], whole.arrays()[field][2:3], rtol=1e-4)


def test_a_variance_that_overflows_is_an_error_that_names_the_row(bundle):
    with pytest.raises(InputError, match="row 2 of 2 holds NaN or infinity"):
        bundle.uncertainty(np.stack([X[0], X[0] * 1e4]), samples=200)


def onnx_file(folder: Path) -> Path:
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[N,2] x) => (float[N,2] mean, float[N,2] spread, float[N,3] odd)
        <float p = {0.5}, int64[3] some = {0,1,0}> {
            mean = Dropout(x, p) spread = Neg(mean) odd = Gather <axis = 1> (x, some) }"""
    model = onnx.parser.parse_model(text)
    model.graph.output[1].name = model.graph.node[1].output[0] = "spread:0"
    onnx.save(model, folder / "theirs.onnx")
    return folder / "theirs.onnx"


def test_an_onnx_file_with_a_converters_names(tmp_path):
    bundle = exported(onnx_file(tmp_path), None, tmp_path, variance="mean=spread:0:log_std")
    estimate = bundle.uncertainty(X[:, :2])["mean"]
    np.testing.assert_allclose(estimate.noise_variance, (1 + np.exp(-4 * X[:, :2])) / 2, 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variance": "spread"}, "reads OUTPUT:FORM"),
        ({"variance": "odd:precision"}, "FORM is one of: variance, log_variance, std, log_std"),
        ({"variance": True}, "reads OUTPUT:FORM"),
        ({"variance": "output_1:std"}, "outputs are: mean, spread:0, odd"),
        ({"variance": "spread:0:log_std"}, "may be any of: mean, odd"),
        ({"variance": "mean=mean:log_std"}, "no output to be the mean"),
        ({"variance": "mean=spread:0:std"}, "negative values.*use spread:0:log_std"),
        ({"variance": "mean=odd:log_std"}, "cannot be the variance of mean"),
        ({"variance": "odd=second_half:log_std"}, "fixed and even size"),
        ({"variance": ["mean=spread:0:log_std", "mean=second_half:std"]}, "cannot have"),
        ({"variance": "mean=spread:0:log_std", "task": "multilabel"}, "only a regression"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused(options, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        export_model(onnx_file(tmp_path), None, tmp_path / "bundle", **options)


def test_the_noise_is_refused_where_the_network_predicts_none(tmp_path):
    with pytest.raises(InputError, match="exported with --variance"):
        exported(onnx_file(tmp_path), None, tmp_path).uncertainty(X[:, :2], fields="noise_variance")
