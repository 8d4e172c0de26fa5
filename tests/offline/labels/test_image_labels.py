"""The labels of images: class folders, and masks in files of their own."""

import numpy as np
import pytest
from PIL import ExifTags, Image
from scoring import CLASSES, model, pictures, variant
from sourcing import picture

from dropserve import InputError
from dropserve.offline.evaluate import evaluate


def named(labels):
    def change(manifest):
        return {"outputs": tuple(o.model_copy(update={"labels": labels}) for o in manifest.outputs)}

    return variant(pictures(), f"named {labels}", change)


def report_on(folder, paths, bundle, head="whole"):
    for path in paths:
        (folder / "data" / path).mkdir(parents=True)
        picture(9, 9).save(folder / "data" / path / "a.png")
    return evaluate(bundle, folder / "data", folder / "report", head=head, threads=1)


@pytest.mark.parametrize(
    ("paths", "labels", "cause"),
    [
        (["a/cat", "b/dog", "c/eel"], CLASSES, "are not classes"),
        (["train/x", "val/x", "test/x"], None, "are not classes"),
        (["1", "2", "10"], None, "ImageFolder would put 10 before 2"),
    ],
)
def test_folders_whose_classes_are_in_doubt_are_refused(tmp_path, paths, labels, cause):
    with pytest.raises(InputError, match=cause):
        report_on(tmp_path, paths, named(labels))


def test_numbered_folders_go_by_the_bundles_names(tmp_path):
    report = report_on(tmp_path, ["2/a", "2/b", "10"], named(("1", "10", "2")))
    counts = {name: one["labelled"] for name, one in report["plain"]["classes"].items()}
    assert (counts["2"], counts["10"], counts.get("1", 0)) == (2, 1, 0)


def test_labels_of_a_single_class_are_remarked_on(tmp_path):
    assert "Every label is the class dog" in report_on(tmp_path, ["dog"], pictures())["notes"][0]


def test_folders_are_no_labels_for_pixels(tmp_path):
    with pytest.raises(InputError, match="paths of images and masks"):
        report_on(tmp_path, ["images", "masks"], pictures(), "pixels")


@pytest.mark.parametrize("form", ["L", "P", "RGB", "I;16", "0, 128 and 255", "turned"])
def test_masks_are_read_from_files_and_resized_with_their_images(tmp_path, form):
    image = picture(24, 16)
    truth = model(pictures()).predict(image)["pixels"][0].argmax(axis=0).astype(np.uint8)
    truth[0] = (truth[0] + 1) % 3
    large, bundle, exif = truth.repeat(2, 0).repeat(3, 1), pictures(), Image.Exif()
    if form == "0, 128 and 255":
        mask, bundle = Image.fromarray(np.uint8([0, 128, 255])[large]), named(("0", "128", "255"))
    elif form == "turned":
        mask, exif[ExifTags.Base.Orientation] = Image.fromarray(large[::-1, ::-1]), 3
    else:
        mask = Image.fromarray(large).convert(form)
    if form == "P":
        mask.putpalette([9, 0, 0, 0, 200, 0, 7, 7, 255])
    image.save(tmp_path / "image.png")
    mask.save(tmp_path / "mask.PNG", exif=exif)
    (tmp_path / "list.csv").write_text("image,label\nimage.png,mask.PNG\n")
    report = evaluate(bundle, tmp_path / "list.csv", tmp_path, head="pixels", threads=1)
    assert (report["positions"], report["plain"]["accuracy"]) == (64, 7 / 8)


def test_a_mask_in_colour_or_missing_is_named(tmp_path):
    picture(8, 8).save(tmp_path / "image.png")
    for mask, cause in ("image.png", "is in colour"), ("gone.png", "cannot be read"):
        (tmp_path / "list.csv").write_text(f"image,label\nimage.png,{mask}\n")
        with pytest.raises(InputError, match=rf"row 1 .*{mask} {cause}"):
            evaluate(pictures(), tmp_path / "list.csv", tmp_path, head="pixels", threads=1)
