"""A model of the user's own takes image files, prepared as its torchvision transform does."""

from pathlib import Path

import numpy as np
import pytest
import torch
from nets import exported
from sourcing import picture
from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

import dropserve
from dropserve import ExportError, InputError
from dropserve.cli.main import main
from dropserve.export.interface.specs import parse_spec
from dropserve.export.interface.transforms import read_transform
from dropserve.runtime.bundle.manifest import ImagePreprocessing
from dropserve.runtime.inputs.images import ImagePreprocessor

NORMAL = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
BICUBIC = v1.InterpolationMode.BICUBIC
FLOATS = v2.ToDtype(torch.float32, scale=True)
SAME = {
    "stretched": [v1.Resize((20, 30)), v1.ToTensor(), v1.Normalize(*NORMAL)],
    "cropped": [v1.Resize(37, BICUBIC), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(0.5, 0.2)],
    "grey": [v1.Grayscale(), v1.Compose([v1.Resize((28, 28)), v1.ToTensor()])],
    "unscaled": [v1.Resize((8, 8), v1.InterpolationMode.NEAREST), v1.PILToTensor()],
    "version 2": [v2.Resize((16, 16)), v2.ToImage(), FLOATS, v2.Normalize(*NORMAL)],
    "proportions kept": [v1.Resize(24), v1.ToTensor()],
}


def spec_of(array):
    return [parse_spec(f"x:float32[batch,{len(array)},height,width]")]


@pytest.mark.parametrize("steps", SAME.values(), ids=SAME)
def test_an_image_is_prepared_as_the_transform_does(steps):
    transform, image = v1.Compose(steps), picture(90, 61)
    expected = transform(image)
    record = read_transform(transform, spec_of(expected))
    np.testing.assert_allclose(ImagePreprocessor(record)(image)["x"][0], expected, atol=1e-5)


def test_a_resize_of_the_tensor_agrees_to_a_step_of_a_pixel():
    transform, image = v1.Compose([v1.ToTensor(), v1.Resize((16, 16))]), picture(90, 61)
    record = read_transform(transform, spec_of("rgb"))
    np.testing.assert_allclose(ImagePreprocessor(record)(image)["x"][0], transform(image), 0, 0.006)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([v1.Resize(8), v1.RandomHorizontalFlip(), v1.ToTensor()], "step RandomHorizontalFlip"),
        ([v1.Resize(8), v1.ToTensor(), lambda x: 1 - x], "step <lambda>"),
        ([v1.CenterCrop(30), v1.Resize(30), v1.ToTensor()], "cannot be reproduced"),
        ([v1.Resize(8), v1.ToTensor(), *[v1.Normalize(*NORMAL)] * 2], "cannot be reproduced"),
        ([v1.Resize(8), v1.Grayscale(3), v1.ToTensor()], "cannot be reproduced"),
        ([v1.Resize(8), v1.Normalize(*NORMAL), v1.ToTensor()], "fails on an image"),
        ([v1.ToTensor()], "no Resize"),
    ],
)
def test_a_transform_that_would_come_out_otherwise_is_refused(steps, cause):
    with pytest.raises(ExportError, match=cause):
        read_transform(v1.Compose(steps), spec_of("rgb"))


def small_network():
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(3 * 8 * 6, 2)).eval()


def test_a_transform_with_no_resize_takes_the_models_own_size(tmp_path):
    model, image = small_network(), picture(6, 8)
    bundle = exported(model, torch.rand(2, 3, 8, 6), tmp_path, preprocessing=v1.ToTensor())
    expected = model(v1.ToTensor()(image)[None]).detach()
    np.testing.assert_allclose(bundle.predict(image)["output"], expected, atol=1e-5)
    with pytest.raises(InputError, match="raw pixels"):
        bundle.predict(v1.PILToTensor()(image)[None])


def test_preprocessing_that_does_not_fit_the_model_is_refused(tmp_path):
    size = {"fit": "stretch", "size": (9, 9), "interpolation": "bilinear"}
    record = ImagePreprocessing(input="input", mean=[0] * 3, std=[1] * 3, **size)
    for wrong in record, v1.Compose([v1.Resize((9, 9)), v1.ToTensor()]):
        with pytest.raises(ExportError, match=r"does not fit the model.*\[1, 3, 9, 9\]"):
            exported(small_network(), torch.rand(2, 3, 8, 6), tmp_path, preprocessing=wrong)


def test_a_bundle_without_preprocessing_says_how_to_get_it():
    model = dropserve.load(Path(__file__).parents[2] / "runtime/formats/1")
    for image in picture(3, 4), Path("cat.png"), b"\x89PNG":
        with pytest.raises(InputError, match=r"takes only numbers.*--transform"):
            model.predict(image)


@pytest.mark.parametrize("source", ["seen.py:net", "timm:test_resnet"])
def test_the_command_takes_the_input_from_the_transform(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = f"seen_{source[:4]}"
    Path(f"{name}.py").write_text(
        "from torch import nn\nfrom torchvision.transforms import *\n"
        "net = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2))\n"
        "prepare = Compose([Resize(36), CenterCrop(32), ToTensor(), Normalize(0.3, 0.1)])\n"
    )
    options = "--random-weights", "--transform", f"{name}.py:prepare", "-o", "b"
    assert main(["export", source.replace("seen", name), *options]) == 0
    (note,) = [line for line in capsys.readouterr().out.splitlines() if "Preprocessing" in line]
    assert "your transform" in note
    steps = v1.Resize(36), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(0.3, 0.1)
    (found,) = dropserve.load("b").prepare(picture(50, 70)).values()
    np.testing.assert_allclose(found[0], v1.Compose(steps)(picture(50, 70)), atol=1e-5)
