"""timm, torchvision and transformers, from files saved here as those libraries save them."""

import argparse
from pathlib import PurePosixPath

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sourcing import encoded, letter_tokenizer, load, picture, preprocessor_of, save_bert

from dropserve import ExportError, InputError


def assert_prepares_like(source, reference, mode="RGB"):
    prepare = preprocessor_of(source)

    @settings(derandomize=True, max_examples=25, deadline=None)
    @given(st.integers(20, 130), st.integers(20, 130))
    def compare(width, height):
        image = picture(width, height, mode)
        ours = prepare(encoded(image))[source.inputs[0].name][0]
        np.testing.assert_allclose(ours, reference(image), rtol=0, atol=1e-5)

    compare()


def timm_checkpoint(path, name="test_resnet", built=None, **options):
    """What timm's train.py saves."""
    model = timm.create_model(name, num_classes=3, **built or {})
    defaults = {"model": name, "num_classes": 3, "drop": 0.0, "drop_path": None}
    args = argparse.Namespace(**defaults | options)
    optimizer = torch.optim.SGD(model.parameters())
    saver = timm.utils.CheckpointSaver(model, optimizer, args=args, checkpoint_dir=str(path))
    saver.save_checkpoint(0, metric=0.5)
    return path / "last.pth.tar"


def test_a_timm_checkpoint_brings_its_rates_and_classes(tmp_path):
    weights = timm_checkpoint(tmp_path, drop=0.2, drop_path=0.1, model_kwargs={"act_layer": "gelu"})
    source = load("timm:test_resnet", weights=weights)
    model = source.model
    assert (model.drop_rate, model.layer4[0].drop_path.drop_prob) == (0.2, pytest.approx(0.1))
    assert isinstance(model.act1, timm.layers.GELU)
    assert (model.num_classes, source.task, source.labels) == (3, "classification", None)
    with pytest.raises(ExportError, match="contradicts"):
        load("timm:test_resnet", weights=weights, arguments={"drop_path_rate": 0.3})
    with pytest.raises(ExportError, match="trained as test_resnet"):
        load("timm:resnet18", weights=weights)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(3, 33, 33), (3, 32, 49)])
def test_images_are_prepared_as_timm_does(tmp_path, crop_mode, size):
    options = {"input_size": size, "crop_pct": 0.9, "crop_mode": crop_mode}
    options |= {"interpolation": "bicubic", "mean": (0.4, 0.5, 0.6), "std": (0.3, 0.2, 0.1)}
    source = load("timm:test_resnet", weights=timm_checkpoint(tmp_path, **options))
    assert source.inputs[0].shape == ("batch", *size)
    assert_prepares_like(source, timm.data.create_transform(**options))


def test_another_name_and_size_keep_timms_preprocessing():
    source = load("timm:test_resnet", random_weights=True, inputs=("image:float32[1,3,40,48]",))
    assert source.example["image"].shape[1:] == (3, 40, 48)
    assert preprocessor_of(source)(picture(90, 70))["image"].shape == (1, 3, 40, 48)


def test_a_timm_model_of_fixed_size_is_built_at_the_size_it_was_trained_at(tmp_path):
    weights = timm_checkpoint(tmp_path, "test_vit", {"img_size": 48}, img_size=48)
    assert load("timm:test_vit", weights=weights).inputs[0].shape == ("batch", 3, 48, 48)


def test_a_timm_model_of_many_channels_stores_no_preprocessing():
    source = load("timm:test_resnet", random_weights=True, arguments={"in_chans": 5})
    assert (source.inputs[0].shape[1], source.preprocessing) == (5, None)


def test_a_grey_timm_model_takes_images():
    source = load("timm:test_vit", random_weights=True, arguments={"in_chans": 1, "img_size": 32})
    assert source.inputs[0].shape == ("batch", 1, 32, 32)
    config = timm.data.resolve_input_data_config(source.model, {"img_size": 32})
    assert_prepares_like(source, timm.data.create_transform(**config), "L")


def test_a_timm_folder_brings_its_labels_and_refuses_a_new_head(tmp_path):
    model = timm.create_model("test_resnet", num_classes=2)
    config = {"label_names": ["cat", "dog"]}
    timm.models._hub.save_for_hf(model, tmp_path, model_config=config, safe_serialization=True)
    assert load(f"timm:local-dir:{tmp_path}").labels == ("cat", "dog")
    with pytest.raises(ExportError, match="newly initialised"):
        load(f"timm:local-dir:{tmp_path}", arguments={"num_classes": 5})


def test_torchvisions_pretrained_weights_bring_their_labels_and_transform(tmp_path, monkeypatch):
    published = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    state = torchvision.models.squeezenet1_1().state_dict()
    cache = tmp_path / "hub" / "checkpoints"
    cache.mkdir(parents=True)
    torch.save(state, cache / PurePosixPath(published.url).name)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    source = load("torchvision:squeezenet1_1.IMAGENET1K_V1")
    torch.testing.assert_close(source.model.state_dict(), state)
    assert (source.task, source.labels[0]) == ("classification", "tench")
    assert_prepares_like(source, published.transforms())


def test_a_torchvision_segmenter_takes_any_size():
    source = load("torchvision:lraspp_mobilenet_v3_large", random_weights=True)
    assert (source.inputs[0].shape, source.class_axis) == (("batch", 3, "height", "width"), 1)
    published = torchvision.models.get_model_weights("lraspp_mobilenet_v3_large").DEFAULT
    image = picture(70, 45)
    ours = preprocessor_of(source)(image)["input"][0]
    np.testing.assert_allclose(ours, published.transforms()(image), rtol=0, atol=1e-5)


def test_preprocessing_that_no_longer_fits_the_input_is_dropped_with_a_note():
    inputs = ("x:float32[batch,3,64,64]",)
    source = load("torchvision:squeezenet1_1", random_weights=True, inputs=inputs)
    assert source.preprocessing is None
    assert source.notes[-1].startswith("Preprocessing: none")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("timm:resnet_50", "Similar names: resnet50"),
        ("torchvision:resnet_50", "Similar names: resnet50"),
        ("torchvision:resnet50.V9", "IMAGENET1K_V2"),
    ],
)
def test_a_misspelt_name_gets_suggestions(source, message):
    with pytest.raises(ExportError, match=message):
        load(source)


def save_resnet(folder, processor):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViT", {"size": {"height": 32, "width": 40}}),
        ("ConvNext", {"size": {"shortest_edge": 33}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("CLIP", {"size": {"shortest_edge": 36}, "crop_size": 33}),
        ("DeiT", {"size": {"height": 36, "width": 36}, "crop_size": 33}),
        ("Detr", {"size": {"shortest_edge": 40, "longest_edge": 67}}),
    ],
)
def test_images_are_prepared_as_transformers_does(tmp_path, name, options):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**options)
    save_resnet(tmp_path, processor)
    mode = "RGBA" if processor.do_convert_rgb else "RGB"
    source = load(f"hf:{tmp_path}")
    assert_prepares_like(source, lambda image: processor(image)["pixel_values"][0], mode)


@pytest.mark.parametrize("name", ["MobileViTImageProcessorPil", None])
def test_preprocessing_that_cannot_be_reproduced_is_not_stored(tmp_path, name):
    save_resnet(tmp_path, name and getattr(transformers, name)())
    source = load(f"hf:{tmp_path}")
    assert source.preprocessing is None
    assert source.notes[-1].startswith("Preprocessing: none")


@pytest.mark.parametrize(
    ("options", "task", "class_axis"),
    [
        ({"num_labels": 3}, "classification", None),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, "multilabel", None),
        ({"num_labels": 3, "problem_type": "regression"}, "regression", None),
        ({"num_labels": 1}, None, None),
        ({"head": "BertForTokenClassification"}, "classification", 2),
        ({"head": "BertModel"}, None, None),
    ],
)
def test_a_transformers_model_declares_its_task(tmp_path, options, task, class_axis):
    save_bert(tmp_path, **options)
    source = load(f"hf:{tmp_path}")
    assert (source.task, source.class_axis) == (task, class_axis)


@pytest.mark.parametrize("given", ["", "tokenizer.json"])
def test_a_folder_without_its_tokenizer_can_be_given_one(tmp_path, given):
    save_bert(tmp_path / "model", tokenizer=False)
    letter_tokenizer().save_pretrained(tmp_path / "words")
    bare = load(f"hf:{tmp_path / 'model'}")
    assert bare.preprocessing is None
    assert "--tokenizer" in bare.notes[-1]

    source = load(f"hf:{tmp_path / 'model'}", tokenizer=str(tmp_path / "words" / given))
    pairs = [("Two texts", "one row."), ("a", "b")]
    ours = {name: array.tolist() for name, array in preprocessor_of(source)(pairs).items()}
    assert ours == dict(letter_tokenizer()(pairs, padding=True))
    assert source.limits == {"sequence": 48}


def test_a_tokenizer_of_another_model_is_refused(tmp_path):
    save_bert(tmp_path / "model", tokenizer=False)
    larger = letter_tokenizer()
    larger.add_tokens(["novel"])
    larger.save_pretrained(tmp_path / "words")
    with pytest.raises(ExportError, match="62 tokens, and the model knows 61"):
        load(f"hf:{tmp_path / 'model'}", tokenizer=str(tmp_path / "words"))


def test_a_real_example_keeps_the_sources_dynamic_axes_and_tokenizer(tmp_path):
    save_bert(tmp_path)
    np.savez(tmp_path / "real.npz", **letter_tokenizer()(["ab", "cd", "ef"], return_tensors="np"))
    source = load(f"hf:{tmp_path}", example=tmp_path / "real.npz")
    assert source.example["input_ids"].shape == (3, 4)
    assert {spec.shape for spec in source.inputs} == {("batch", "sequence")}
    assert (source.limits, source.preprocessing.max_tokens) == ({"sequence": 48}, 48)


def test_a_fixed_length_becomes_the_limit_on_text(tmp_path):
    save_bert(tmp_path)
    names = ("input_ids", "attention_mask", "token_type_ids")
    source = load(f"hf:{tmp_path}", inputs=tuple(f"{name}:int64[batch,8]" for name in names))
    with pytest.raises(InputError, match="the model takes 8"):
        preprocessor_of(source)("abcdefg")


@pytest.mark.parametrize(
    ("head", "arguments", "message"),
    [
        ("BertModel", {"architectures": "BertForSequenceClassification"}, "classifier.weight"),
        ("BertForSequenceClassification", {"num_labels": 5}, "classifier.weight"),
        ("BertForSequenceClassification", {"dropuot": 0.1}, "hidden_dropout_prob"),
    ],
)
def test_a_new_head_or_an_unknown_setting_is_refused(tmp_path, head, arguments, message):
    save_bert(tmp_path, head)
    with pytest.raises(ExportError, match=message):
        load(f"hf:{tmp_path}", arguments=arguments)


def test_a_model_that_generates_asks_for_its_decoders_input(tmp_path):
    config = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, d_kv=4, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    with pytest.raises(ExportError, match="--input 'decoder_input_ids"):
        load(f"hf:{tmp_path}")


def test_a_state_dict_loads_into_a_transformers_configuration(tmp_path):
    save_bert(tmp_path / "base", "BertModel")
    tuned = save_bert(tmp_path / "tuned", num_labels=3)
    torch.save(tuned.state_dict(), tmp_path / "tuned.pt")
    arguments = {"architectures": type(tuned).__name__, "num_labels": 3}
    source = load(f"hf:{tmp_path / 'base'}", weights=tmp_path / "tuned.pt", arguments=arguments)
    torch.testing.assert_close(source.model.state_dict(), tuned.state_dict())
