"""Requests that are small to send and large to answer, under the default limits."""

import io
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from PIL import Image
from serving import assert_close, eventually, serving
from torch import nn

import dropserve
from dropserve.export import export_model
from dropserve.runtime.answers.options import Options
from dropserve.runtime.bundle.manifest import ImagePreprocessing
from dropserve.service.errors import Refusal
from dropserve.service.serving.admission import Admission
from dropserve.service.settings import Limits, Settings


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("costly")
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 8, 8, batch_first=True)
    export_model(
        layer, torch.rand(2, 5, 8), folder / "attention", inputs=["src:float32[batch,n,8]"]
    )
    export_model(
        nn.Sequential(nn.Dropout2d(0.2), nn.Conv2d(3, 21, 1)),
        torch.rand(2, 3, 32, 32),
        folder / "map",
        inputs=["input:float32[batch,3,height,width]"],
        task="classification",
        class_axis=1,
        preprocessing=ImagePreprocessing(
            input="input",
            fit="shorter",
            size=(520, 520),
            interpolation="bilinear",
            mean=[0] * 3,
            std=[1] * 3,
        ),
    )
    return folder


@pytest.fixture(scope="module")
def costly(folder):
    with serving(folder / "attention", folder / "map") as server:
        yield server


def png(width, height):
    Image.new("RGB", (width, height), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def blank(*shape):
    return {"input": np.broadcast_to(np.float32(0), shape)}


@pytest.mark.parametrize("path", ["/predict", "/uncertainty"])
def test_a_row_past_the_memory_is_refused_by_its_length(costly, path):
    reply = costly.post(path, model="attention", inputs=np.ones((1, 6000, 8)).tolist())
    assert reply.status_code == 413
    assert "n = 6,000" in reply.json()["error"]
    assert "--max-run-mib" in reply.json()["error"]


def test_a_large_row_within_the_memory_is_answered(costly, folder):
    x = np.random.default_rng(0).normal(size=(2, 1200, 8)).astype(np.float32)
    found = costly.outputs("/predict", model="attention", inputs=x.tolist())["output"]
    assert_close(found, dropserve.load(folder / "attention", "cpu", 1).predict(x)["output"])


@pytest.mark.parametrize("count", [1, 512])
def test_slivers_are_refused_from_their_headers(costly, count):
    # Cut short, so that decoding any of them would end in a 400.
    files = [("inputs", png(59, 1)[:45])] * count
    assert costly.http.post("/predict?model=map", files=files).status_code == 413


def test_a_reply_is_counted_by_what_it_holds(folder):
    model = dropserve.load(folder / "map", "cpu", 1)
    admit, large = Admission(model, Settings(), blank(1, 3, 8, 8)), blank(1, 3, 1280, 1280)
    admit(large, Options(fields=["entropy", "mutual_information"]))
    admit(large, None, top=1)
    for options in None, Options(fields=["mean"]):
        with pytest.raises(Refusal, match="34,406,400 numbers"):
            admit(large, options)


def test_no_model_is_too_large_for_its_smallest_input(folder):
    model, smallest = dropserve.load(folder / "map", "cpu", 1), blank(1, 3, 200, 200)
    admit = Admission(model, Settings(limits=Limits(run_mib=1)), smallest)
    admit(smallest, Options())
    with pytest.raises(Refusal, match="height = 400"):
        admit(blank(1, 3, 400, 400), Options())


def test_unread_replies_count_as_held_and_are_dropped_in_time(folder):
    def status():
        connection = stack.enter_context(server.begin("/predict", inputs=x))
        return int(connection.recv(12)[-3:])

    # Each reply is about 15 MiB, which is more than a socket takes in.
    x = np.ones((1, 3, 250, 250)).tolist()
    limits = "--max-queue-mib=40", "--max-seconds=4"
    with serving(folder / "map", *limits) as server, ExitStack() as stack:
        assert status() == 200
        assert 503 in [status() for _ in range(3)]
        eventually(lambda: status() == 200)


class Stretch(nn.Module):
    def forward(self, x, steps):
        ramp = torch.arange(steps.max()).float().sin()
        return nn.functional.dropout(x, 0.1, self.training) + ramp.mean(), ramp


def test_sizes_that_follow_values_are_held_to_the_limits(folder, tmp_path):
    export_model(Stretch(), (torch.rand(2, 3), torch.tensor([4, 9])), tmp_path / "stretch")
    local = dropserve.load(tmp_path / "stretch")
    assert local.sizes_follow_values
    assert not dropserve.load(folder / "attention").sizes_follow_values
    with serving(tmp_path / "stretch", "--max-run-mib=256", "--max-reply-values=9999") as server:

        def ask(path, steps):
            return server.post(path, inputs={"x": [[1, 2, 3]], "steps": [steps]})

        for path in "/predict", "/uncertainty":
            for steps in 40_000_000, 10**12, 2**62:
                reply = ask(path, steps)
                assert reply.status_code == 413
                assert "--max-run-mib" in reply.json()["error"]
        assert "--max-reply-values" in ask("/predict", 10_000).json()["error"]
        for name, expected in local.predict({"x": [[1, 2, 3]], "steps": [5]}).items():
            assert_close(ask("/predict", 5).json()["outputs"][name], expected)
