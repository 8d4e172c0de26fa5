"""From a saved scikit-learn transformer to answers on raw records: in Python, HTTP and files."""

import json
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import bentoml
import joblib
import numpy as np
import pandas as pd
import pytest
import torch
import tritonclient.http as triton
from nets import exported
from serving import assert_close, run_examples, serving
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from tabular import answers, dense, homes, network, records, usual_transformer
from torch import nn

import dropserve
from dropserve import ExportError, InputError
from dropserve.cli.main import main
from dropserve.export import export_model
from dropserve.export.sources.transformer_files import read_transformer

TRAIN, NEW = homes(200), homes(1500, seed=1)
NEW.loc[::5, "city"] = "Paris"
USED = NEW.drop(columns="id")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    transformer = usual_transformer().fit(TRAIN)
    model = network(width := transformer.transform(TRAIN).shape[1])
    joblib.dump(transformer, folder / "columns.joblib")
    torch.save(model.state_dict(), folder / "weights.pt")
    TRAIN.to_csv(folder / "train.csv", index=False)
    source = ["tabular:network", f"--arg=features={width}", f"--weights={folder}/weights.pt"]
    table = [f"--preprocessing={folder}/columns.joblib", f"--example={folder}/train.csv"]
    assert main(["export", *source, *table, "--task=regression", f"-o{folder}/homes"]) == 0
    return SimpleNamespace(
        bundle=folder / "homes",
        model=dropserve.load(folder / "homes", device="cpu", threads=1),
        encoded=dense(transformer.transform(NEW)),
        expected=answers(model, transformer, NEW),
    )


def test_python_takes_raw_records_or_encoded_rows(made):
    for form in (NEW, records(NEW), NEW.to_numpy(), {"input": NEW}, made.encoded):
        assert_close(made.model.predict(form)["output"], made.expected)
    raw, encoded = (made.model.uncertainty(x[:9])["output"] for x in (NEW, made.encoded))
    assert raw.variance.min() > 0
    assert_close(raw.variance, encoded.variance)
    with pytest.raises(InputError, match="these 8 values: id, area"):
        made.model.predict(USED.to_numpy())


def test_a_bundle_holds_no_pickle_and_answers_without_scikit_learn(made):
    assert {path.suffix for path in made.bundle.iterdir()} <= {".onnx", ".json", ".npz"}
    script = (
        "import sys; sys.modules.update(sklearn=None, pandas=None, scipy=None, pyarrow=None)\n"
        f"import dropserve; model = dropserve.load({str(made.bundle)!r}, device='cpu')\n"
        f"print(model.predict({records(NEW)[1]!r})['output'].item())"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert_close(float(printed), made.expected[1, 0])


def save_arrays(frame, path):
    arrays = {name: np.array(frame[name].tolist()) for name in frame}
    np.savez(path, **arrays)


SAVED = {
    "plain.csv": lambda frame, path: frame.to_csv(path, index=False),
    "spreadsheet.csv": lambda frame, path: (
        frame.assign(garden=frame["garden"].astype(str).str.upper(), rooms=frame["rooms"] + 0.0)
        .rename(columns=str.title)
        .to_csv(path, sep=";", decimal=",", na_rep="N/A")
    ),
    "plain.parquet": pd.DataFrame.to_parquet,
    "coded.parquet": lambda frame, path: frame.astype({"city": "category"}).to_parquet(path),
    "plain.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "filled.npz": lambda frame, path: save_arrays(frame.fillna({"city": "Oslo"}), path),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_file_format_is_scored_alike(made, tmp_path, name):
    SAVED[name](NEW, tmp_path / name)
    assert main(["score", str(made.bundle), str(tmp_path / name), f"-o{tmp_path}/out.parquet"]) == 0
    scored = pd.read_parquet(tmp_path / "out.parquet").rename(columns=str.lower)
    assert_close(np.vstack(scored["output"]), made.expected)
    assert scored["zone"].tolist() == NEW["zone"].tolist()


def test_a_bad_row_of_a_file_fails_alone(made, tmp_path):
    frame = NEW[:300].copy()
    frame.loc[3, "grade"], frame.loc[250, "grade"] = "top", None
    frame.to_csv(data := tmp_path / "homes.csv", index=False)
    main(["score", str(made.bundle), str(data), "--keep-going", f"-o{tmp_path}/out.parquet"])
    errors = pd.read_parquet(tmp_path / "out.parquet")["error"].dropna()
    assert list(errors.index) == [3, 250]
    assert "'grade' holds the unknown category 'top'" in errors[3]
    assert "'grade' has no value" in errors[250]


def test_calibrate_and_evaluate_read_raw_files(made, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.5, len(NEW))
    NEW.assign(label=made.expected[:, 0] + noise).to_csv(data := tmp_path / "held.csv")
    assert main(["calibrate", str(made.bundle), str(data), f"-o{tmp_path}/fitted"]) == 0
    assert main(["evaluate", f"{tmp_path}/fitted", str(data), f"-o{tmp_path}/report"]) == 0
    assert json.loads((tmp_path / "report/report.json").read_text())["rows"] == len(NEW)
    estimate = dropserve.load(tmp_path / "fitted").uncertainty(NEW, coverage=0.9)["output"]
    truth = made.expected + noise[:, None]
    assert 0.86 < np.mean((estimate.lower <= truth) & (truth <= estimate.upper)) < 0.94


@pytest.fixture(scope="module")
def server(made):
    with serving(made.bundle) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def test_http_takes_records_and_columns(made, server):
    rows = records(NEW)
    by_column = {name: [row[name] for row in rows] for name in USED}
    for form, expected in (
        (rows * 8, np.tile(made.expected, (8, 1))),
        (by_column, made.expected),
        (rows[2], made.expected[2:3]),
    ):
        assert_close(server.outputs("/predict", inputs=form)["output"], expected)
    variance = server.outputs("/uncertainty", inputs=rows[:9])["output"]["variance"]
    assert_close(variance, made.model.uncertainty(NEW[:9])["output"].variance)
    with bentoml.SyncHTTPClient(server.url) as client:
        assert_close(client.predict(inputs=rows[:3])["outputs"]["output"], made.expected[:3])
    assert run_examples(server) == 3


@pytest.mark.parametrize("inputs", ["Oslo", [], {}, [[]], [1], 7, [{"area": 1}, 3], {"input": {}}])
def test_http_names_the_columns_for_what_is_no_table(server, inputs):
    reply = server.post("/predict", inputs=inputs)
    assert reply.status_code == 400
    assert "area, listed" in reply.json()["error"]


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_sends_the_tensors_that_the_metadata_lists(made, server, binary):
    client, tensors = triton.InferenceServerClient(server.url.removeprefix("http://")), []
    for listed in client.get_model_metadata("homes")["inputs"]:
        name, datatype = listed["name"], listed["datatype"]
        column = NEW[name].fillna("" if binary else "Oslo") if datatype == "BYTES" else NEW[name]
        values = column.to_numpy({"BYTES": object, "BOOL": bool, "FP64": float}[datatype])
        tensors.append(triton.InferInput(name, [len(NEW)], datatype))
        tensors[-1].set_data_from_numpy(values, binary_data=binary or datatype == "FP64")
    assert_close(client.infer("homes", tensors).as_numpy("output"), made.expected)


def test_a_null_in_a_tensor_is_a_missing_value(made, server):
    rows, kinds = (
        records(NEW[:9]),
        {"area": "FP32", "listed": "FP64", "rooms": "INT64", "garden": "BOOL"},
    )
    tensors = [
        {
            "name": n,
            "datatype": kinds.get(n, "BYTES"),
            "shape": [9, 1],
            "data": [r[n] for r in rows],
        }
        for n in NEW
    ]
    (output,) = server.outputs("/v2/models/homes/infer", inputs=tensors)
    assert_close(output["data"], made.expected[:9, 0])


def test_a_small_request_that_would_encode_to_gigabytes_is_refused(tmp_path):
    encoder = OneHotEncoder().fit(pd.DataFrame({"shop": range(5000)}))
    export_model(
        nn.Linear(5000, 1), None, tmp_path / "shops", preprocessing=encoder, uncertainty=False
    )
    with serving(tmp_path / "shops") as server:
        assert len(server.outputs("/predict", inputs={"shop": [4999] * 100})["output"]) == 100
        assert server.post("/predict", inputs={"shop": [1] * 500_000}).status_code == 413


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4, 3), nn.Linear(8, 1)

    def forward(self, numbers, codes):
        return self.head(torch.cat([numbers, self.table(codes).flatten(1)], 1))


def test_features_are_dealt_to_several_inputs_in_turn(tmp_path):
    parts = (StandardScaler(), ["listed", "rooms"]), (OrdinalEncoder(), ["zone", "grade"])
    transformer, model = make_column_transformer(*parts).fit(TRAIN), Embedded()
    specs = ["numbers:float32[batch,2]", "codes:int64[batch,2]"]
    bundle = exported(model, TRAIN, tmp_path, preprocessing=transformer, inputs=specs)
    x = torch.tensor(transformer.transform(NEW))
    example = x[:, :2].float(), x[:, 2:].long()
    assert_close(bundle.predict(NEW)["output"], model(*example).detach())
    swapped = make_column_transformer(*parts[::-1]).fit(TRAIN)
    with pytest.raises(ExportError, match="must be in one order"):
        exported(model, example, tmp_path, preprocessing=swapped)


def test_an_array_as_wide_as_the_table_is_raw(tmp_path):
    raw, model = NEW[["area", "rooms"]].to_numpy(), network(2)
    transformer = make_pipeline(SimpleImputer(), StandardScaler()).fit(raw)
    options = {"preprocessing": transformer, "columns": ["area", "rooms"], "uncertainty": False}
    bundle, expected = exported(model, raw, tmp_path, **options), answers(model, transformer, raw)
    for form in (raw, {"input": raw}, NEW):
        assert_close(bundle.predict(form)["output"], expected)
    np.save(tmp_path / "raw.npy", raw)
    assert main(["score", f"{tmp_path}/bundle", f"{tmp_path}/raw.npy", f"-o{tmp_path}/o.npz"]) == 0
    assert_close(np.load(tmp_path / "o.npz")["output"], expected)


class Marker:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("dump", [joblib.dump, lambda x, path: path.write_bytes(pickle.dumps(x))])
def test_a_transformers_file_runs_code_only_if_it_is_trusted(tmp_path, dump):
    transformer, path = usual_transformer().fit(TRAIN), tmp_path / "columns.pkl"
    dump(transformer, path)
    loaded, _ = read_transformer(path, trust_pickle=False)
    assert_close(dense(loaded.transform(NEW)), dense(transformer.transform(NEW)))
    transformer.extra_ = np.array([Marker(tmp_path / "ran")], object)
    dump(transformer, path)
    with pytest.raises(ExportError, match=r"mkdir.*--trust-pickle"):
        read_transformer(path, trust_pickle=False)
    assert not (tmp_path / "ran").exists()
    read_transformer(path, trust_pickle=True)
    assert (tmp_path / "ran").exists()


class Squeezed(nn.Module):
    def forward(self, x):
        return x.sum(1)


def test_the_command_takes_scalers_and_labels_a_squeezed_target(tmp_path):
    x = np.random.default_rng(0).normal(5, 3, (20, 2))
    before = StandardScaler().fit(x)
    after = StandardScaler().fit(pd.DataFrame({"price": [100.0, 300.0]}))
    joblib.dump(before, tmp_path / "x.joblib")
    joblib.dump(after, tmp_path / "y.joblib")
    source = [f"{__file__}:Squeezed", "--input=x:float32[batch,2]", "--task=regression"]
    scalers = [f"--input-scaler={tmp_path}/x.joblib", f"--target-scaler={tmp_path}/y.joblib"]
    assert main(["export", *source, *scalers, f"-o{tmp_path}/bundle"]) == 0
    model = dropserve.load(tmp_path / "bundle", device="cpu")
    expected = before.transform(x).sum(1) * 100 + 200
    np.testing.assert_allclose(model.predict(x)["output"], expected, atol=1e-3)
    assert model.manifest.outputs[0].labels == ("price",)
