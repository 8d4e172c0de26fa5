"""A row's answer is its own and is finite: in Python, over HTTP and in the file jobs."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from serving import assert_close, serving
from sourcing import encoded, letter_tokenizer, picture, save_bert
from torch import nn

import dropserve
from dropserve import InputError
from dropserve.cli.main import main
from dropserve.export import export_model
from dropserve.runtime.bundle.folder import write_manifest
from dropserve.runtime.bundle.manifest import ImagePreprocessing, TextPreprocessing
from dropserve.runtime.inputs.text import TOKENIZER

TEXTS = ["dull", "a longer text, by far", "Hi.", "fine"]
IMAGES = [encoded(picture(*size)) for size in ((16, 24), (32, 16), (16, 24))]
ROWS = np.array([[1, 2], [3.4e38, 3.4e38], [-1, 2]], np.float32)


class Bag(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.table = nn.Embedding(len(letter_tokenizer()), 8, padding_idx=0)
        self.drop, self.head, self.pool = nn.Dropout(0.3), nn.Linear(8, 2), pool

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None]
        return self.head(self.pool(self.drop(self.table(input_ids)), mask))


class Maskless(Bag):
    def forward(self, input_ids):
        return super().forward(input_ids, input_ids)


class Pixels(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        layers = [nn.Conv2d(c, 4, kernel, padding="same") for c in (3, 4)]
        self.body, self.drop = nn.Sequential(*layers), nn.Dropout(0.3)

    def forward(self, pixels, mask):
        return self.drop(
            (self.body(pixels) * mask[:, None]).sum((2, 3)) / mask.sum((1, 2))[:, None]
        )


class RulesOut(nn.Module):
    """Its last class is impossible where the first feature is below zero."""

    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.3)
        self.register_buffer("weights", torch.tensor([[1.0, -2, 0.1], [1, -2, 0.1]]))

    def forward(self, x):
        return (self.drop(x) @ self.weights).masked_fill(
            (x[:, :1] < 0) & (torch.arange(3) == 2), -torch.inf
        )


def masked_mean(h, mask):
    return (h * mask).sum(1) / mask.sum(1).clamp(min=1)


TEXT_MODELS = {
    "maskless": lambda: Maskless(lambda h, _: h.mean(1)),
    "ignores": lambda: Bag(lambda h, _: h.mean(1)),
    # It passes with the usual padding, whose embedding is zero, but not by its mask.
    "lucky": lambda: Bag(lambda h, _: h.relu().amax(1)),
    # Padding wins its maximum only where every real token is far below zero.
    "rarely": lambda: Bag(lambda h, mask: ((h + 2.6) * mask).amax(1)),
    "masked": lambda: Bag(masked_mean),
    "left": lambda: Bag(masked_mean),
}


def export(name, folder):
    torch.manual_seed(0)
    if name == "tagger":
        save_bert(source := folder.with_name("bert"), "BertForTokenClassification")
        assert main(["export", f"hf:{source}", "-o", str(folder)]) == 0
    elif name == "rules":
        export_model(RulesOut(), ROWS[::2], folder, task="classification", labels=[*"abc"])
    elif name in TEXT_MODELS:
        names = ["input_ids", "attention_mask"][: 1 if name == "maskless" else 2]
        side = "left" if name == "left" else "right"
        export_model(
            TEXT_MODELS[name](),
            {n: torch.ones(2, 5, dtype=torch.int64) for n in names},
            folder,
            task="classification",
            inputs=[f"{n}:int64[batch,tokens]" for n in names],
            preprocessing=TextPreprocessing(max_tokens=64, pad_id=0, padding_side=side),
            files={TOKENIZER: letter_tokenizer().backend_tokenizer.to_str().encode()},
        )
    else:
        fit = {"fit": "shorter", "size": (16, 16), "interpolation": "bilinear"}
        export_model(
            Pixels(3 if name == "wide" else 1),
            (torch.rand(2, 3, 16, 20), torch.ones(2, 16, 20, dtype=torch.int64)),
            folder,
            inputs=["pixels:float32[batch,3,h,w]", "mask:int64[batch,h,w]"],
            preprocessing=ImagePreprocessing(
                input="pixels", mask="mask", mean=(0.5,) * 3, std=(1,) * 3, **fit
            ),
        )


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    root = tmp_path_factory.mktemp("own")
    return cache(lambda name: export(name, root / name) or root / name)


@pytest.fixture(scope="module")
def model(bundle):
    return cache(lambda name: dropserve.load(bundle(name), threads=1))


@pytest.fixture(scope="module")
def server(bundle):
    with serving(*map(bundle, ("maskless", "tagger", "rules"))) as server:
        yield server
        assert [line for line in server.log.read_text().splitlines() if " INFO " not in line] == []


def only(answer):
    (value,) = answer.values()
    return value


@pytest.mark.parametrize("name", [*TEXT_MODELS, "tagger", "narrow", "wide"])
def test_a_row_among_others_gets_the_answer_that_it_gets_alone(model, name):
    loaded, items = model(name), IMAGES if name in ("narrow", "wide") else TEXTS
    assert loaded.manifest.paddable == (name in ("masked", "tagger", "narrow"))
    options = {"samples": 96, "tolerance": 0.02, "return_samples": True}
    plain, estimate = only(loaded.predict(items)), only(loaded.uncertainty(items, **options))
    for row, item in enumerate(items):
        assert_close(plain[row], only(loaded.predict([item]))[0])
        alone = only(loaded.uncertainty([item], **options)).arrays()
        samples = alone.pop("samples")[:, 0]
        assert_close(list(estimate.samples[: len(samples), row]), samples)
        for field, expected in alone.items():
            assert_close(getattr(estimate, field)[row], expected[0])


def test_a_bundle_without_a_proof_is_not_padded(bundle, model, tmp_path):
    (copy := bundle("masked").copy(tmp_path / "old") / "manifest.json").unlink()
    write_manifest(copy.parent, model("masked").manifest.model_copy(update={"paddable": False}))
    assert "paddable" not in copy.read_text()
    old = dropserve.load(copy.parent)
    groups = old.prepare(TEXTS).groups(old.manifest)
    assert [(r.tolist(), a["input_ids"].shape[1]) for r, a in groups] == [
        ([2], 5),
        ([0, 3], 6),
        ([1], 19),
    ]
    assert_close(only(old.predict(TEXTS)), only(model("masked").predict(TEXTS)))


@pytest.mark.parametrize("path", ["/predict", "/uncertainty"])
@pytest.mark.parametrize("name", ["maskless", "tagger"])
def test_over_http_labels_are_those_of_each_text_alone(server, name, path):
    together = only(server.outputs(path, model=name, inputs=TEXTS, top=1))
    for row, text in enumerate(TEXTS):
        alone = only(server.outputs(path, model=name, inputs=[text], top=1))
        assert together["label"][row] == alone.pop("label")[0]
        for field, expected in alone.items():
            assert_close(together[field][row], expected[0])


def test_v2_gives_tokens_end_to_end_with_each_row_s_shape(server, model):
    texts = {"name": "text", "shape": [4], "datatype": "BYTES", "data": TEXTS}
    values, shapes = server.outputs("/v2/models/tagger/infer", inputs=[texts])
    assert (shapes["name"], shapes["data"]) == ("logits.shapes", [6, 2, 19, 2, 5, 2, 6, 2])
    expected = np.concatenate([only(model("tagger").predict([text]))[0] for text in TEXTS])
    assert_close(np.reshape(values["data"], values["shape"]), expected)
    asked = {"samples": 8, "top": 1, "return_samples": True, "binary_data_output": True}
    assert server.post("/v2/models/tagger/infer", inputs=[texts], parameters=asked).is_success


def test_score_gives_each_text_the_answer_that_it_gets_alone(bundle, model, tmp_path):
    data, result = tmp_path / "texts.jsonl", tmp_path / "result.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    assert main(["score", str(bundle("maskless")), str(data), "-o", str(result)]) == 0
    for text, line in zip(TEXTS, result.read_text().splitlines(), strict=True):
        assert_close(json.loads(line)["output"], only(model("maskless").predict([text]))[0])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("method", ["predict", "uncertainty", "top"])
def test_an_overflow_is_its_row_s_error_and_a_ruled_out_class_is_none(model, method):
    ask = getattr(model("rules"), method)
    with pytest.raises(InputError, match="row 2 of 3 holds NaN or infinity"):
        ask(ROWS)
    # Minus infinity alone, beside finite logits that are huge.
    with pytest.raises(InputError, match="NaN or infinity"):
        model("rules").predict(np.float32([[1e38, 1e38]]))
    ask(ROWS[::2])
    assert only(model("rules").predict(ROWS[2:]))[0, 2] == -np.inf
    assert only(model("rules").uncertainty(ROWS[2:])).mean[0, 2] == 0


@pytest.mark.parametrize("path", ["/predict", "/uncertainty", "/v2/models/rules/infer"])
def test_over_http_an_overflow_is_a_400(server, path):
    tensor = {"name": "x", "shape": [3, 2], "datatype": "FP32", "data": ROWS.tolist()}
    body = {"inputs": [tensor]} if "v2" in path else {"inputs": ROWS.tolist(), "model": "rules"}
    reply = server.post(path, **body)
    assert reply.status_code == 400
    assert "row 2 of 3" in reply.json()["error"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_file_jobs_name_the_row_that_overflows(bundle, tmp_path, capsys):
    def run(job, *more):
        capsys.readouterr()
        return main([job, str(bundle("rules")), str(data), "-o", *map(str, more)])

    data, result = tmp_path / "rows.npz", tmp_path / "result.jsonl"
    x = np.random.default_rng(0).normal(size=(400, 2)).astype(np.float32)
    label = (x.sum(axis=1) < 0).astype(int)
    np.savez(data, x=x, label=label)
    assert run("calibrate", tmp_path / "good") == 0
    x[1] = ROWS[1]
    np.savez(data, x=x, label=label)
    run("score", result, "--keep-going", "--samples", "32")
    errors = [json.loads(line)["error"] for line in result.read_text().splitlines()]
    assert [row for row, error in enumerate(errors) if error] == [1]
    for job in ("evaluate", "calibrate"):
        assert run(job, tmp_path / job) == 1
        assert "row 2: The network's answer holds NaN" in capsys.readouterr().err


def test_of_merged_requests_only_the_one_that_overflows_fails(server):
    def status(row):
        return server.post("/uncertainty", model="rules", inputs=[row], samples=2048).status_code

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(status, ROWS.tolist() * 12)) == [200, 400, 200] * 12
