"""Real model families: each is exported, checked, compared with torch and sampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from sourcing import load, picture
from torch import nn

import dropserve
from dropserve.export import export_model

pytestmark = pytest.mark.slow(seconds=60)


@dataclass(frozen=True)
class Family:
    source: str
    arguments: dict = field(default_factory=dict)
    # Random weights stand in where the tests cannot count on a download.
    pretrained: bool = False
    inputs: tuple = ()
    strip: tuple = ()
    # Sizes of the dynamic axes that the export has not seen.
    sizes: dict = field(default_factory=dict)


SMALL = ("x:float32[batch,3,64,64]",)
ANY_IMAGE = {"height": 97, "width": 131}
FAMILIES = {
    "timm-resnet": Family("timm:resnet50.a1_in1k", {"drop_path_rate": 0.05}, pretrained=True),
    "timm-efficientnet": Family(
        "timm:efficientnet_b0", {"drop_path_rate": 0.2, "drop_rate": 0.2}, inputs=SMALL
    ),
    "timm-convnext": Family(
        "timm:convnext_atto", {"drop_path_rate": 0.1, "ls_init_value": 0.5}, inputs=SMALL
    ),
    "timm-vit": Family(
        "timm:vit_tiny_patch16_224", {"drop_path_rate": 0.1, "img_size": 64, "depth": 4}
    ),
    "timm-swin": Family(
        "timm:swin_tiny_patch4_window7_224",
        {"drop_path_rate": 0.2, "attn_drop_rate": 0.1, "embed_dim": 24, "depths": (2, 2, 2, 2)},
    ),
    "torchvision-swin": Family("torchvision:swin_t"),
    "torchvision-mobilenet": Family("torchvision:mobilenet_v3_small"),
    "torchvision-deeplab": Family(
        "torchvision:deeplabv3_mobilenet_v3_large", {"aux_loss": True}, sizes=ANY_IMAGE
    ),
    "hf-distilbert": Family(
        "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        pretrained=True,
        sizes={"sequence": 37},
    ),
    "hf-vit": Family("hf:google/vit-base-patch16-224", {"hidden_dropout_prob": 0.1}, True),
    "hf-detr": Family("hf:facebook/detr-resnet-50", pretrained=True, sizes=ANY_IMAGE),
    "hf-wav2vec2": Family(
        "hf:facebook/wav2vec2-base-960h",
        pretrained=True,
        # SpecAugment and LayerDrop.
        strip=("wav2vec2", "wav2vec2.encoder"),
        sizes={"time": 12345},
    ),
    "monai-unet": Family(
        "monai.networks.nets:UNet",
        {"spatial_dims": 3, "in_channels": 1, "out_channels": 2, "dropout": 0.1}
        | {"channels": (4, 8, 16), "strides": (2, 2), "num_res_units": 2},
        inputs=("x:float32[batch,1,16,16,16]",),
    ),
}


def inputs_for(source, batch, sizes):
    generator = torch.Generator().manual_seed(batch)
    inputs = {}
    for spec in source.inputs:
        shape = [{"batch": batch, **sizes}.get(size, size) for size in spec.shape]
        if spec.name.endswith("mask"):
            inputs[spec.name] = torch.ones(shape, dtype=torch.int64)
            inputs[spec.name][1:, ..., -shape[-1] // 3 :] = 0
        elif spec.dtype == "int64":
            inputs[spec.name] = torch.randint(1000, 9000, shape, generator=generator)
        else:
            inputs[spec.name] = torch.randn(shape, generator=generator)
    return inputs


def settle_normalisation(source, sizes):
    """With its initial statistics, a deep untrained network all but ignores its input."""
    for module in source.model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.constant_(module.weight, 0.5)
    with torch.no_grad():
        source.model.train()(**inputs_for(source, 8, sizes))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_exports_matches_torch_and_samples(name, tmp_path):
    family = FAMILIES[name]
    source = load(
        family.source,
        arguments=family.arguments,
        random_weights=not family.pretrained,
        inputs=family.inputs,
    )
    if not family.pretrained:
        settle_normalisation(source, family.sizes)
    bundle = tmp_path / "bundle"
    export_model(source.model, source.example, bundle, strip=family.strip, **source.options())
    assert dropserve.check(bundle).clean
    model = dropserve.load(bundle, device="cpu")

    for batch in (1, 3):
        inputs = inputs_for(source, batch, family.sizes)
        with torch.no_grad():
            expected = source.model.eval()(**inputs)
        expected = expected if isinstance(expected, Mapping) else {"output": expected}
        arrays = {key: value.numpy() for key, value in inputs.items()}
        predicted = model.predict(arrays)
        assert predicted.keys() == expected.keys()
        for output in model.manifest.outputs:
            sizes = zip(output.shape, predicted[output.name].shape, strict=True)
            assert all(isinstance(stated, str) or stated == size for stated, size in sizes)
        for key, value in expected.items():
            np.testing.assert_allclose(predicted[key], value, rtol=0, atol=1e-3 * value.std())

    together = model.uncertainty(arrays, samples=8)
    alone = model.uncertainty({key: value[-1:] for key, value in arrays.items()}, samples=8)
    for key, estimate in together.items():
        assert estimate.variance.max() > 0
        scale = np.abs(estimate.mean).max()
        np.testing.assert_allclose(alone[key].mean[0], estimate.mean[-1], rtol=0, atol=1e-3 * scale)

    if model.preprocessor:
        item = "A fine film." if model.preprocessor.kind == "text" else picture(150, 140)
        assert all(np.isfinite(value).all() for value in model.predict(item).values())
