"""Every kind of graph gives the CPU's answers on a GPU, through every interface."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import assert_matches_torch, rows
from serving import serving
from torch.nn import functional as F

import dropserve
from dropserve.cli.main import main
from dropserve.export import export_model
from dropserve.models import MLP
from dropserve.runtime.engine import replay
from dropserve.runtime.engine.backends import choose_device, webgpu
from dropserve.runtime.uncertainty import sampling

KINDS = ["masks", "gates", "attention", "pixels"]
OPTIONS = [
    {},
    {"samples": 70, "seed": 3, "return_samples": True},
    {"samples": 96, "tolerance": 0.012},
]


def assert_alike(model, reference, x, options=OPTIONS, atol=1e-4):
    for name, expected in reference.predict(x).items():
        np.testing.assert_allclose(model.predict(x)[name], expected, atol=atol)
    for given in options:
        (actual,), (expected,) = (m.uncertainty(x, **given).values() for m in (model, reference))
        assert actual.arrays().keys() == expected.arrays().keys()
        for name, array in expected.arrays().items():
            np.testing.assert_allclose(actual.arrays()[name], array, atol=atol, err_msg=name)


@pytest.mark.parametrize("exported", KINDS, indirect=True)
def test_python_gets_the_cpus_answers(gpu, exported):
    bundle, x = exported
    model = dropserve.load(bundle, gpu)
    assert model.device.startswith(gpu)
    assert_alike(model, dropserve.load(bundle, "cpu"), x)


def test_fp16_is_within_its_rounding(gpu, network):
    bundle, x = network("fp16")
    assert_alike(dropserve.load(bundle, gpu), dropserve.load(bundle, "cpu"), x, OPTIONS[:2], 3e-3)


def test_bundles_of_released_formats_run(gpu):
    formats = Path(__file__).parents[1] / "runtime/formats"
    table = {"b": [0, 0.3], "a": [0, 0.25], "shop": [2, 1]}
    for name, x in ("1", np.ones((3, 4, 3))), ("2", table):
        assert_alike(*(dropserve.load(formats / name, d) for d in (gpu, "cpu")), x, [{}])


class Indexes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop = torch.nn.Parameter(rows(5, 5)), torch.nn.Dropout(0.3)

    def forward(self, ids):
        first, second, third = (ids * 2 // 2).split(1, dim=1)
        counts = torch.zeros(len(ids), 5).scatter_add(1, first, torch.ones(len(ids), 1))
        return self.drop(counts + F.one_hot(second[:, 0], 5) + self.table[third[:, 0]])


def test_an_index_that_torch_refuses_is_refused(gpu, tmp_path):
    export_model(Indexes(), ids := torch.tensor([[0, 4, 1], [4, 1, 4], [2, 0, 0]]), tmp_path / "b")
    model = dropserve.load(tmp_path / "b", gpu)
    # Plain indexing counts a negative index from the end.
    for good in ids, [[0, 0, -5]]:
        assert_alike(model, dropserve.load(tmp_path / "b", "cpu"), good, [{}])
    for bad in [5, 0, 0], [-1, 0, 0], [0, 5, 0], [0, -1, 0], [0, 0, 5], [0, 0, -6]:
        for ask in model.predict, model.uncertainty:
            with pytest.raises(dropserve.InputError, match="cannot run on this input"):
                ask([[1, 1, 1], bad])


def test_threads_may_share_the_device(gpu, network):
    cases = [
        (dropserve.load(b, gpu), dropserve.load(b, "cpu"), x) for b, x in map(network, KINDS[:2])
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda case: assert_alike(*case, [{"samples": 8}]), cases * 10))


def test_the_server_gives_the_cpus_answers(gpu, network):
    bundle, x = network("gates")
    reference = dropserve.load(bundle, "cpu")
    with serving(bundle, "--device", gpu) as server:
        plain, sampled = (
            server.outputs(p, inputs=x.tolist()) for p in ("/predict", "/uncertainty")
        )
        assert f"on {gpu}" in server.log.read_text()
    np.testing.assert_allclose(plain["output"], reference.predict(x)["output"], atol=1e-4)
    for name, found in sampled["output"].items():
        expected = getattr(reference.uncertainty(x)["output"], name)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_score_gives_the_cpus_answers(gpu, network, tmp_path):
    np.save(data := tmp_path / "x.npy", rows(300, 64).numpy())
    for device in gpu, "cpu":
        files = network("masks")[0], data, "-o", tmp_path / f"{device}.npz"
        assert main(["score", *map(str, files), "--samples", "32", "--device", device, "-q"]) == 0
    with np.load(tmp_path / f"{gpu}.npz") as actual, np.load(tmp_path / "cpu.npz") as expected:
        assert "output.variance" in actual
        for name in (name for name in expected if expected[name].dtype.kind == "f"):
            np.testing.assert_allclose(actual[name], expected[name], atol=1e-4)


def test_a_gpu_that_samples_wrongly_is_refused_at_load(gpu, network, monkeypatch):
    def shuffled(chunk, pad=sampling.padded_paths):
        """Only a GPU's paths are padded."""
        chunk = pad(chunk)
        chunk.feeds.update({n: np.ones_like(a) for n, a in chunk.feeds.items() if "value" in n})
        return chunk

    monkeypatch.setattr(sampling, "padded_paths", shuffled)
    with pytest.raises(dropserve.DeviceError, match="does not compute the exported sampler"):
        dropserve.load(network("masks")[0], gpu)


@pytest.mark.parametrize("exported", KINDS[:2], indirect=True)
def test_captured_graphs_give_the_same_answers(gpu, exported, monkeypatch):
    (bundle, x), replayed, run = exported, [], replay.Replay.run
    model = dropserve.load(bundle, gpu, capture_graphs=True)
    monkeypatch.setattr(replay.Replay, "run", lambda *a: replayed.append(a[0]) or run(*a))
    for some in x[:1], x[1:2], x[2:], x:
        replayed.clear()
        assert_alike(model, dropserve.load(bundle, "cpu"), some, [{}])
        assert len(set(replayed)) == 2, "the plain graph and the sampler"
    assert_alike(model, dropserve.load(bundle, "cpu"), np.concatenate([x, x]), OPTIONS[:2])


def test_a_replay_that_ignores_its_input_is_not_used(gpu, network, monkeypatch, caplog):
    (bundle, x), run = network("masks"), replay.Replay.run
    monkeypatch.setattr(
        replay.Replay, "run", lambda self, feeds: run(self, {n: 0 * a for n, a in feeds.items()})
    )
    with caplog.at_level(logging.WARNING):
        model = dropserve.load(bundle, gpu, capture_graphs=True)
    assert "its replay was off" in caplog.text
    assert_alike(model, dropserve.load(bundle, "cpu"), x[:2], [{}])


def test_auto_takes_hardware_alone(gpu):
    software = webgpu._vulkan_kinds() == [4]
    assert (str(choose_device("auto")) == "cpu") == (gpu == "webgpu" and software)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA card.")
def test_a_model_on_a_card_exports_and_stays_there(tmp_path):
    model, x = MLP().cuda(), rows(5, 64)
    export_model(model, x.cuda(), tmp_path / "bundle")
    assert next(model.parameters()).is_cuda
    assert_matches_torch(dropserve.load(tmp_path / "bundle"), model.cpu(), x)
