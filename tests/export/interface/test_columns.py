"""Tables are matched by name, for any number of inputs; outputs get the names they are given."""

import numpy as np
import pandas as pd
import pytest
import torch
from nets import exported
from scoring import run
from sklearn.preprocessing import StandardScaler
from torch import nn

import dropserve
from dropserve import ExportError, InputError
from dropserve.export import export_model
from dropserve.export.interface.outputs import label_names
from dropserve.offline.evaluate import evaluate

RANDOM = np.random.default_rng(0)
CATEGORIES, NUMBERS = ["plan", "region"], ["tenure", "monthly", "online"]
TABLE = pd.DataFrame(
    {name: RANDOM.integers(3, size=40) for name in CATEGORIES}
    | {name: RANDOM.normal(size=40) for name in NUMBERS[:2]}
    | {"online": RANDOM.random(40) < 0.5, "id": [f"c{k}" for k in range(40)]}
)


class Churn(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.plans, self.regions = nn.Embedding(3, 2), nn.Embedding(5, 2)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(7, 2))

    def forward(self, x_cat, x_num):
        parts = self.plans(x_cat[:, 0]), self.regions(x_cat[:, 1]), x_num
        return self.head(torch.cat(parts, 1)) * torch.tensor([1e5, 0.01])


ARRAYS = TABLE[CATEGORIES].to_numpy(), TABLE[NUMBERS].to_numpy(np.float32)
EXPECTED = Churn().eval()(*map(torch.tensor, ARRAYS)).detach().numpy()


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    folder, example = tmp_path_factory.mktemp("churn") / "b", (TABLE[CATEGORIES], TABLE[NUMBERS])
    export_model(Churn(), example, folder, task="regression", labels=["price", "rate"])
    return folder


BACKWARDS = TABLE[TABLE.columns[::-1]]
FORMS = {
    "one frame": BACKWARDS,
    "a frame each": (TABLE[CATEGORIES[::-1]], TABLE[NUMBERS[::-1]]),
    "frames by name": {"x_num": BACKWARDS, "x_cat": BACKWARDS},
    "a frame and an array": {"x_num": BACKWARDS, "x_cat": ARRAYS[0]},
    "frames without names": tuple(map(pd.DataFrame, ARRAYS)),
    "records": BACKWARDS.to_dict("records"),
    "columns": BACKWARDS.to_dict("list"),
    "rows of a frame": [row for _, row in BACKWARDS.iterrows()],
    "arrays": ARRAYS,
}


@pytest.mark.parametrize("inputs", FORMS.values(), ids=FORMS)
def test_columns_go_by_their_names_in_every_form(churn, inputs):
    np.testing.assert_allclose(dropserve.load(churn).predict(inputs)["output"], EXPECTED, 1e-4)


def test_one_row_of_a_frame_is_a_record(churn):
    found = dropserve.load(churn).predict(BACKWARDS.iloc[3])["output"]
    np.testing.assert_allclose(found, EXPECTED[3:4], 1e-4)


def test_a_frame_with_other_names_is_refused(churn):
    with pytest.raises(InputError, match="lacks or repeats: tenure"):
        dropserve.load(churn).predict((ARRAYS[0], TABLE[NUMBERS].rename(columns={"tenure": "t"})))


@pytest.mark.parametrize("options", [(), ("--columns", "online..plan")])
def test_a_flat_file_feeds_both_inputs_and_gets_named_targets(churn, tmp_path, options):
    BACKWARDS.to_csv(tmp_path / "in.csv")
    assert run("score", churn, tmp_path / "in.csv", "-o", tmp_path / "out.csv", *options) == 0
    found = pd.read_csv(tmp_path / "out.csv")[["output.price", "output.rate"]]
    np.testing.assert_allclose(found, EXPECTED, 1e-4)


def test_a_stray_category_in_a_file_is_named(churn, tmp_path, capsys):
    TABLE.assign(plan=[*TABLE.plan[:39], 3]).to_csv(tmp_path / "in.csv")
    assert run("score", churn, tmp_path / "in.csv", "-o", tmp_path / "out.csv") == 1
    assert (
        "row 40 (line 41): Input 'plan' holds an index outside 0 to 2: 3" in capsys.readouterr().err
    )


@pytest.mark.parametrize("label", [(), ["rate", "price"]])
def test_each_target_is_found_by_name_and_measured_alone(churn, tmp_path, label):
    errors = RANDOM.normal(size=(40, 2)) * [1e4, 1e-3]
    TABLE.assign(rate=(EXPECTED + errors)[:, 1], price=(EXPECTED + errors)[:, 0]).to_csv(
        tmp_path / "in.csv"
    )
    targets = evaluate(churn, tmp_path / "in.csv", tmp_path, label=label)["plain"]["targets"]
    found = [targets[name]["rmse"] for name in ("price", "rate")]
    np.testing.assert_allclose(found, np.sqrt(np.mean(errors**2, axis=0)), 1e-3)
    assert "rate: variance" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "columns", [CATEGORIES + NUMBERS, {"x_num": NUMBERS, "x_cat": CATEGORIES}], ids=["list", "dict"]
)
def test_columns_may_be_named_for_arrays(columns, tmp_path):
    bundle = exported(Churn(), ARRAYS, tmp_path, columns=columns, uncertainty=False)
    np.testing.assert_allclose(bundle.predict(BACKWARDS)["output"], EXPECTED, 1e-4)


def test_inputs_that_share_their_names_take_no_single_table(tmp_path):
    class Gap(nn.Module):
        def forward(self, left, right):
            return left - right

    left, right = TABLE[NUMBERS[:2]], 3 * TABLE[NUMBERS[:2]]
    bundle = exported(Gap(), (left, right), tmp_path)
    found = bundle.predict((left, right[NUMBERS[1::-1]]))["output"]
    np.testing.assert_allclose(found, -2 * left, 1e-5)
    with pytest.raises(InputError, match="1 given where 2 are needed"):
        bundle.predict(left)


@pytest.mark.parametrize("time", ["3", "time"])
def test_lagged_columns_fill_a_sequence(time, tmp_path):
    class Forecast(nn.Module):
        def forward(self, x):
            return x[:, -1] - x[:, 0]

    lags = pd.DataFrame({"lag_3": [1.0, 2], "lag_2": [0, 0], "lag_1": [11, 32]})
    lags.to_csv(tmp_path / "in.csv")
    named = {"columns": lags.columns} if time == "3" else {}
    options = () if named else ("--columns", "lag_3..lag_1")
    export_model(Forecast(), None, tmp_path / "b", inputs=f"x:float32[batch,{time},1]", **named)
    assert (
        run("score", tmp_path / "b", tmp_path / "in.csv", "-o", tmp_path / "o.csv", *options) == 0
    )
    assert pd.read_csv(tmp_path / "o.csv").output.tolist() == [10, 30]


def test_a_sequences_steps_and_targets_take_their_scalers_names(tmp_path):
    class Last(nn.Module):
        def forward(self, x):
            return x[:, -1]

    series = TABLE[NUMBERS[:2]]
    scaler = StandardScaler().fit(series)
    options = {"task": "regression", "input_scaler": scaler, "target_scaler": scaler}
    bundle = exported(Last(), series.to_numpy().reshape(10, 4, 2), tmp_path, **options)
    assert bundle.manifest.outputs[0].labels == ("tenure", "monthly")
    windows = [BACKWARDS[:4], BACKWARDS[4:8]]
    for inputs in windows, [one.to_dict("records") for one in windows], [series.to_numpy()[:4]]:
        np.testing.assert_allclose(bundle.predict(inputs)["output"][0], series.iloc[3], 1e-4)
    np.testing.assert_allclose(bundle.predict(windows[1])["output"], series[7:8], 1e-4)


def test_an_example_frame_with_text_names_the_column(tmp_path):
    with pytest.raises(ExportError, match="Leave out or encode: id"):
        export_model(nn.Identity(), TABLE, tmp_path / "b")


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ({"shirt": 2, "coat": 0, "hat": 1}, ("coat", "hat", "shirt")),
        ({1: "hat", 0: "coat"}, ("coat", "hat")),
        ({"1": "hat", "0": "coat"}, ("coat", "hat")),
        ({"2": 2, "10": 1, "1": 0}, ("1", "10", "2")),
        ({0: 3, 1: 5}, ("3", "5")),
        (map(str, range(2)), ("0", "1")),
        (np.array(["a", "b"]), ("a", "b")),
    ],
)
def test_labels_may_map_names_and_indices_either_way(labels, names):
    assert label_names(labels) == names


@pytest.mark.parametrize("labels", [{"a": 1, "b": 2}, {"a": 0, "b": 0}, {"a", "b"}, "ab"])
def test_labels_with_no_clear_order_are_refused(labels):
    with pytest.raises(ExportError, match="labels must"):
        label_names(labels)
