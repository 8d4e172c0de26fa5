"""Column names and scalers travel with a tabular model."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from nets import Net, exported, rows
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    PowerTransformer,
    QuantileTransformer,
    RobustScaler,
    StandardScaler,
)
from torch import nn
from torch.nn import functional as F

from dropserve import ExportError, InputError
from dropserve.export import export_model
from dropserve.export.interface.scalers import read_scaler

COLUMNS = list("abcdefgh")
RAW = rows(50, 8).numpy() * np.logspace(-2, 4, 8) + np.logspace(-2, 5, 8)
TARGETS = rows(50, 3).numpy() * [1, 100, 1e4] + [0, 5e3, 1e6]
MODEL = Net(lambda self, h: F.dropout(h.relu(), 0.3, self.training))


def test_a_table_is_matched_by_name_and_answered_in_the_targets_units(tmp_path):
    before, after = StandardScaler().fit(RAW), MinMaxScaler().fit(TARGETS)
    options = {"columns": COLUMNS, "input_scaler": before, "target_scaler": after}
    bundle = exported(MODEL, RAW[:2], tmp_path, task="regression", **options)
    scaled = before.transform(RAW).astype(np.float32)
    expected = after.inverse_transform(MODEL.eval()(torch.tensor(scaled)).detach().double())

    table = dict(zip(COLUMNS[::-1], RAW.T[::-1], strict=True)) | {"id": ["text"] * 50}
    for form in (table, pa.table(table), pa.table(table).to_pylist(), RAW):
        np.testing.assert_allclose(bundle.predict(form)["output"], expected, 1e-4, 1e-3)
    (tmp_path / "plain").mkdir()
    unscaled = exported(MODEL, scaled, tmp_path / "plain").uncertainty(scaled)["output"]
    variance = bundle.uncertainty(table)["output"].variance
    np.testing.assert_allclose(variance, unscaled.variance / after.scale_**2, 1e-3)
    del table["c"]
    with pytest.raises(InputError, match="lacks or repeats: c"):
        bundle.predict(table)


@pytest.mark.parametrize(
    "scaler",
    [
        RobustScaler(),
        MaxAbsScaler(),
        StandardScaler(with_mean=False),
        MinMaxScaler((-1, 1), clip=True),
        make_pipeline(StandardScaler(), MinMaxScaler()),
    ],
)
def test_a_scaler_is_applied_as_scikit_learn_applies_it(scaler):
    scaling = read_scaler(scaler.fit(RAW[:10]), "input_scaler")
    np.testing.assert_allclose(scaling.scale(torch.tensor(RAW)), scaler.transform(RAW), atol=1e-9)


@pytest.mark.parametrize(
    "scaler", [PowerTransformer(), QuantileTransformer(n_quantiles=9), Normalizer()]
)
def test_a_scaler_that_is_not_linear_is_refused(scaler):
    with pytest.raises(ExportError, match="does not just shift and scale"):
        read_scaler(scaler.fit(RAW), "input_scaler")


def test_columns_that_do_not_fit_the_model_are_refused(tmp_path):
    with pytest.raises(ExportError, match="7 columns"):
        export_model(MODEL, RAW, tmp_path / "bundle", columns=COLUMNS[1:])


def test_a_scaler_of_one_column_is_refused_for_a_mean_and_its_log_variance(tmp_path):
    scaler = StandardScaler().fit(TARGETS[:, :1])
    with pytest.raises(ExportError, match="one column, but the model returns several"):
        export_model(nn.Linear(8, 2), RAW, tmp_path / "bundle", target_scaler=scaler)


def test_a_scaler_of_one_column_covers_each_step_of_a_forecast(tmp_path):
    scaler = StandardScaler().fit(TARGETS[:, :1])
    model = nn.Sequential(nn.Linear(8, 4), nn.Unflatten(1, (4, 1)))
    steps = model(torch.tensor(RAW).float()).detach().double().reshape(-1, 1)
    answer = exported(model, RAW, tmp_path, target_scaler=scaler).predict(RAW)["output"]
    np.testing.assert_allclose(answer.reshape(-1, 1), scaler.inverse_transform(steps), 1e-3)
