"""What ONNX Runtime's real CUDA provider asks of a card, as a stand-in counts it."""

import os

import numpy as np
import pytest
from recording_cuda import counter, counting, on_card
from serving import eventually, serving

import dropserve
from dropserve import DeviceError, DeviceLostError
from dropserve.cli.main import main
from dropserve.runtime.bundle.folder import read_bundle
from dropserve.runtime.engine.backends import choose_device, cuda
from dropserve.runtime.model import open_bundle
from dropserve.runtime.uncertainty.sampling import MonteCarlo

GIB = 2**30


def using(*names):
    return pytest.mark.parametrize("exported", names, indirect=True)


def held():
    return counter("held_bytes").value


def images(count):
    return np.zeros((count, 3, 224, 224), np.float32)


@on_card(CARD_COUNT=2, CARD_MIB=8192, CUDA_VISIBLE_DEVICES="MIG-1f,GPU-2e")
def test_each_cards_memory_is_asked_of_cuda(card):
    assert str(choose_device("auto")) == "cuda:0"
    assert [choose_device(f"cuda:{index}").memory for index in (0, 1)] == [8 * GIB, 4 * GIB]
    with pytest.raises(DeviceError, match="2 NVIDIA GPUs are visible"):
        choose_device("cuda:2")


@on_card(CARD_COUNT=0)
def test_auto_takes_the_cpu_where_every_card_is_hidden(card):
    assert choose_device("auto").kind != "cuda"


@on_card(CARD_DRIVER_ERROR=803)
def test_a_card_without_a_working_driver_is_an_error_even_for_auto(card, tmp_path):
    cuda.PCI_DEVICES = tmp_path
    assert choose_device("auto").kind != "cuda"
    (tmp_path / "card").mkdir()
    (tmp_path / "card/vendor").write_text("0x10de\n")
    (tmp_path / "card/class").write_text("0x030200\n")
    with pytest.raises(DeviceError, match=r"No working NVIDIA GPU.*device cpu"):
        choose_device("auto")


@using("masks")
@on_card(CARD_CAPABILITY=70)
def test_a_card_that_the_wheel_has_no_code_for_is_named(card, exported):
    with pytest.raises(DeviceError, match=r"no code for the card Recording Card 70 .*7\.0"):
        dropserve.load(exported[0])


@using("gates", "fp16")
@on_card()
def test_only_fp16_may_use_tensor_cores(card, exported):
    model = dropserve.load(exported[0])
    with counting() as counts:
        model.predict(exported[1][:1])
        model.uncertainty(exported[1][:1])
    assert counts.convolutions == 20
    assert counts.tensor_core_convolutions == 20 * (model.manifest.precision == "fp16")


@using("masks", "gates", "attention", "pixels")
@on_card()
def test_a_sampler_run_waits_at_most_eight_times(card, exported):
    model = dropserve.load(exported[0])
    model.uncertainty(exported[1])
    with counting() as counts:
        model.uncertainty(exported[1])
    assert 0 < counts.synchronisations <= 8


@using("attention")
@on_card()
def test_each_table_of_noise_is_uploaded_once(card, exported):
    model = dropserve.load(exported[0])
    tabled = [site for site in model.manifest.sampler.sites if None in site.shape]
    assert len(tabled) > 5
    assert len({site.noise for site in tabled}) == 1
    with counting() as counts:
        model.uncertainty(exported[1])
    table = 4096 * 32 * 4
    assert table < counts.uploaded_bytes < 1.5 * table


@using("resnet50")
@on_card()
def test_memory_stays_small_returns_and_is_shared(card, exported):
    model = dropserve.load(exported[0])
    weights = held()
    assert weights < 0.3 * GIB
    for count in 1, 3, 8, 20, 64:
        model.predict(images(count))
        model.uncertainty(images(min(count, 8)))
        assert held() < 2.5 * GIB

    counter("peak_bytes").value = 0
    with counting() as counts:
        model.predict(images(515))
    assert counter("peak_bytes").value < 24 * GIB / 4
    assert held() < weights + 0.1 * GIB
    assert counts.plans == 0

    others = [dropserve.load(exported[0]) for _ in range(2)]
    model.predict(images(32))
    with counting() as counts:
        for other in others:
            other.predict(images(32))
    assert counts.held_bytes == 0


@using("resnet50")
@on_card()
def test_a_cap_holds_for_any_number_of_rows(card, exported):
    model = dropserve.load(exported[0], gpu_memory=0.75)
    assert len(model.predict(images(300))["output"]) == 300
    assert len(model.uncertainty(images(9))["output"].mean) == 9
    with pytest.raises(DeviceError, match=r"ran out of memory.*--gpu-memory"):
        _ = [dropserve.load(exported[0], gpu_memory=0.75) for _ in range(4)]
    assert counter("peak_bytes").value < 0.76 * GIB
    with pytest.raises(DeviceError, match="holds for the whole process"):
        dropserve.load(exported[0], gpu_memory=2)


@using("resnet50")
@on_card()
def test_score_pads_no_batch_and_plans_no_shape(card, exported, tmp_path):
    np.save(data := tmp_path / "x.npy", images(64))
    with counting() as loading:
        open_bundle(read_bundle(exported[0]), "cuda", None, "")
    with counting() as counts:
        assert main(["score", str(exported[0]), str(data), "-o", f"{tmp_path}/y.npz", "-q"]) == 0
    assert counts.plans == loading.plans
    assert 0 < counts.uploaded_bytes - loading.uploaded_bytes < images(65).nbytes


@using("gates")
@on_card()
def test_a_small_batch_replays_with_one_launch(card, exported):
    bundle, x = exported
    model = dropserve.load(bundle, capture_graphs=True)
    for count in 1, 2, 3, 5:
        with counting() as counts:
            model.predict(x[:count])
        assert (counts.graph_launches, counts.launches) == (1, 0)
        model.uncertainty(x[:count] + 1)
        with counting() as counts:
            model.uncertainty(x[:count])
        assert (counts.graph_launches, counts.convolutions) == (1, 0)
        assert counts.synchronisations <= 8
    with counting() as counts:
        model.predict(np.concatenate([x, x]))
    assert (counts.graph_launches, counts.convolutions) == (0, 10)


@using("masks")
@on_card()
def test_a_failed_launch_is_the_devices_fault_and_passes(card, exported):
    model = dropserve.load(exported[0])
    for ask in model.predict, model.uncertainty:
        counter("failing_launches").value = 1
        with pytest.raises(DeviceError, match="too many resources") as caught:
            ask(exported[1])
        assert caught.type is DeviceError
        assert ask(exported[1])


@using("masks")
@on_card()
def test_warming_hides_no_failure(card, exported):
    def failing(self, row, warm=MonteCarlo.warm):
        counter("failing_launches").value = 1
        warm(self, row)

    MonteCarlo.warm = failing
    with pytest.raises(DeviceError, match="too many resources"):
        dropserve.load(exported[0])


@using("resnet50")
@on_card(CARD_MIB=64)
def test_a_card_too_small_for_the_weights_says_so(card, exported):
    with pytest.raises(DeviceError, match="ran out of memory"):
        dropserve.load(exported[0])


@using("masks")
@on_card()
def test_a_sticky_error_is_a_lost_device(card, exported, tmp_path):
    model = dropserve.load(exported[0])
    os.environ["CARD_FAULTS"] = str(tmp_path)
    (tmp_path / str(os.getpid())).touch()
    for ask in model.predict, model.uncertainty:
        with pytest.raises(DeviceLostError, match="illegal memory access"):
            ask(exported[1])


def test_a_worker_that_loses_its_card_answers_503_and_is_replaced(card, network, tmp_path):
    bundle, x = network("masks")
    with serving(bundle, env=card | {"CARD_FAULTS": str(tmp_path)}) as server:
        assert "on cuda:0" in server.log.read_text()
        (first,) = server.workers()
        server.outputs("/predict", inputs=x.tolist())
        (tmp_path / str(first.pid)).touch()
        assert server.post("/predict", inputs=x.tolist()).status_code == 503
        eventually(lambda: server.workers() not in ([], [first]))
        assert server.outputs("/uncertainty", inputs=x.tolist())
