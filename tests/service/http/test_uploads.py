"""Images and texts, beside the source libraries' own preprocessing."""

import base64
import io
import socket
import subprocess
from contextlib import closing

import bentoml
import httpx
import numpy as np
import pytest
import timm
from PIL import Image, ImageOps
from serving import assert_close, run_examples, serving
from sourcing import encoded, letter_tokenizer, picture
from tritonclient.http import InferenceServerClient, InferInput

from dropserve.service.protocols.calls import make_call
from dropserve.service.serving.served import Served
from dropserve.service.settings import Settings

TURNED = Image.Exif()
TURNED[0x0112] = 6
FILES = {
    "jpeg": encoded(picture(200, 170), "JPEG"),
    "webp": encoded(picture(90, 120), "WEBP"),
    "grey": encoded(picture(200, 170, "L")),
    "alpha": encoded(picture(200, 170, "RGBA")),
    "cmyk": encoded(picture(200, 170, "CMYK"), "JPEG"),
    "rotated": encoded(picture(200, 170), "JPEG", exif=TURNED),
}
TEXTS = ["A cat.", "Two much longer dogs!"]


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle("image"), bundle("text"), "--max-items", "8") as server:
        yield server


def as_timm_does(*files):
    config = timm.data.resolve_model_data_config(timm.create_model("test_resnet"))
    transform = timm.data.create_transform(**config)
    images = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
    return np.stack([transform(image.convert("RGB")) for image in images])


def upload(server, files, route="/predict", **fields):
    parts = [("inputs", ("upload", file)) for file in files]
    return server.http.post(route, files=parts, data={"model": "image", **fields})


def test_uploads_match_timm_over_http_and_in_python(server, model):
    expected = model("image").predict(as_timm_does(*FILES.values()))["output"]
    assert_close(upload(server, FILES.values()).json()["outputs"]["output"], expected)
    assert_close(model("image").predict(list(FILES.values()))["output"], expected)


def test_curl_gets_the_top_labels_with_their_uncertainty(server, model, tmp_path):
    (path := tmp_path / "cat.jpg").write_bytes(FILES["jpeg"])
    form = [f"-F{field}" for field in (f"image=@{path}", "model=image", "top=2", "samples=16")]
    reply = subprocess.check_output(
        ["curl", "-s", "--noproxy", "*", *form, f"{server.url}/uncertainty"]
    )
    top = httpx.Response(200, content=reply).json()["outputs"]["output"]
    expected = model("image").top(path, 2, samples=16)["output"]
    assert top["label"] == expected["label"].tolist()
    for field in ("probability", "variance", "entropy"):
        assert_close(top[field], expected[field])


def test_an_image_may_be_the_body_or_base64(server, model):
    file = FILES["jpeg"]
    expected, text = model("image").predict(file)["output"], base64.b64encode(file).decode()
    headers = {"Content-Type": "image/jpeg"}
    reply = server.http.post("/predict?model=image", content=file, headers=headers)
    assert_close(reply.json()["outputs"]["output"], expected)
    for inputs in (text, [f"data:image/jpeg;base64,{text}"]):
        assert_close(server.outputs("/predict", model="image", inputs=inputs)["output"], expected)


def test_a_url_is_never_fetched_nor_a_path_read(server, tmp_path):
    (path := tmp_path / "cat.jpg").write_bytes(FILES["jpeg"])
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for text in (f"http://127.0.0.1:{bait.getsockname()[1]}/cat.jpg", str(path)):
            assert server.post("/predict", model="image", inputs=text).status_code == 400
            form = {"inputs": (None, text), "model": (None, "image")}
            assert server.http.post("/predict", files=form).status_code == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_bad_uploads_are_refused_with_their_cause(server):
    huge = encoded(Image.new("1", (10_000, 10_000)))
    for files, status, cause in [
        ([b"not an image"], 400, "not a JPEG"),
        ([b""], 400, "not a JPEG"),
        ([FILES["jpeg"], FILES["jpeg"][:900]], 400, "Image 2 of 2 is damaged"),
        ([huge], 400, "pixels"),
        ([b"x"] * 9, 413, "limit is 8"),
        ([b"x"] * 99, 413, "limit is 8"),
    ]:
        reply = upload(server, files)
        assert (reply.status_code, cause in reply.json()["error"]) == (status, True)


def test_a_form_cut_short_loses_no_file_in_silence(server):
    parts = [("inputs", FILES["webp"])] * 2
    whole = server.http.build_request("POST", "/predict?model=image", files=parts)
    headers = {"Content-Type": whole.headers["Content-Type"]}
    reply = server.http.post(whole.url, content=whole.read()[:-200], headers=headers)
    assert "cut short" in reply.json()["error"]


def test_decoding_stops_once_the_caller_has_gone(model):
    served = Served("image", model("image"), Settings())
    call = make_call(served, [FILES["jpeg"], b"never read"], {}, None, sampled=False)
    with pytest.raises(TimeoutError):
        call.prepare(iter([False, True]).__next__)


def test_text_matches_its_tokenizer_in_every_form(server, model):
    tokens = letter_tokenizer()(TEXTS, padding=True, return_tensors="np")
    inputs = {spec.name: tokens[spec.name] for spec in model("text").manifest.inputs}
    expected = model("text").predict(inputs)["logits"]
    assert_close(server.outputs("/predict", model="text", inputs=TEXTS)["logits"], expected)
    files = [TEXTS[0].encode("utf-8-sig"), TEXTS[1].encode()]
    assert_close(upload(server, files, model="text").json()["outputs"]["logits"], expected)
    with bentoml.SyncHTTPClient(server.url) as client:
        assert_close(client.predict(TEXTS, model="text")["outputs"]["logits"], expected)


def test_long_text_is_refused_unless_truncation_is_asked_for(server, model):
    long = "a b " * 40
    reply = server.post("/predict", model="text", inputs=long)
    assert (reply.status_code, "truncate" in reply.json()["error"]) == (400, True)
    cut = server.outputs("/predict", model="text", inputs=long, truncate=True)
    assert_close(cut["logits"], model("text").predict(long, truncate=True)["logits"])


@pytest.mark.parametrize(
    ("name", "items", "binary"),
    [("image", [FILES["jpeg"]], True), ("text", TEXTS, False), ("text", [TEXTS], True)],
)
def test_v2_takes_images_texts_and_pairs_as_bytes(server, model, name, items, binary):
    array = np.array(items, object)
    tensor = InferInput(name, list(array.shape), "BYTES").set_data_from_numpy(array, binary)
    with closing(InferenceServerClient(server.url.removeprefix("http://"))) as client:
        result = client.infer(name, [tensor])
    for output, expected in model(name).predict(items).items():
        assert_close(result.as_numpy(output), expected)


def test_swaggers_examples_run(server):
    assert run_examples(server) == 6
