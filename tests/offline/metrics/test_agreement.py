"""Labels are never tied to the wrong classes, and nothing is calibrated on labels of chance."""

from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from scoring import heads, labelled, model, pictures, run, variant
from torch import nn

from dropserve import InputError
from dropserve.export import export_model
from dropserve.offline.calibrate import calibrate
from dropserve.offline.evaluate import evaluate

rows = cache(lambda: labelled(900, seed=4))


class Colour(nn.Module):
    """Its classes are red, green and blue."""

    def forward(self, x):
        return 9 * nn.functional.dropout(x, 0.1, self.training).mean((2, 3))


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    bundle, preparing = tmp_path_factory.mktemp("colours"), model(pictures()).manifest.preprocessing
    example = torch.ones(2, 3, 8, 8).cumsum(3).sin()
    export_model(Colour(), example, bundle, task="classification", preprocessing=preparing)
    return bundle


def folders(root, names):
    for channel, name in enumerate(names):
        (root / "data" / name).mkdir(parents=True)
        for k in range(12):
            colour = tuple(np.roll([200 + k, k, 9], channel).tolist())
            Image.new("RGB", (8, 8), colour).save(root / "data" / name / f"{k}.png")
    return root / "data"


@pytest.mark.parametrize("job", [evaluate, calibrate])
def test_folders_that_miss_the_bundles_names_are_not_taken_in_order(tmp_path, colours, job):
    def change(manifest):
        labels = {"labels": ("red", "green", "blue")}
        return {"outputs": (manifest.outputs[0].model_copy(update=labels),)}

    data = folders(tmp_path, ["reds", "greens", "blues"])
    with pytest.raises(InputError, match=r"'blues' is not one of the classes.*--classes"):
        job(variant(colours, "colours", change), data, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("job", [evaluate, calibrate])
@pytest.mark.parametrize("names", ["bca", "acb"])
def test_sorted_order_is_refused_where_the_answers_contradict_it(tmp_path, colours, job, names):
    with pytest.raises(InputError, match=r"do not confirm.*--classes"):
        job(colours, folders(tmp_path, names), tmp_path / "out")


def test_sorted_order_that_is_confirmed_and_any_that_is_given_are_used(tmp_path, colours):
    assert evaluate(colours, folders(tmp_path, "abc"), tmp_path)["plain"]["accuracy"] == 1
    data = folders(tmp_path / "other", "bca")
    assert evaluate(colours, data, tmp_path, classes=[*"bca"])["plain"]["accuracy"] == 1
    assert run("calibrate", colours, data, "-o", tmp_path / "new", "--classes", "b,c,a") == 0
    assert run("calibrate", colours, data, "-o", tmp_path / "new", "--classes", "b,c") == 1


@pytest.mark.parametrize("job", [evaluate, calibrate])
def test_labels_that_count_from_one_are_refused_though_all_are_in_range(tmp_path, job):
    kept, data = rows()["kind"] < 2, tmp_path / "data.npz"
    np.savez(data, x=rows()["x"][kept], label=rows()["kind"][kept] + 1)
    with pytest.raises(InputError, match="count from one"):
        job(heads(), data, tmp_path / "out", head="kind")
    job(heads(), data, tmp_path / "out", head="kind", classes=[1, 2, 3])


@pytest.mark.parametrize("head", ["kind", "yes", "tags", "size"])
def test_labels_of_other_rows_are_measured_but_not_calibrated_on(tmp_path, head):
    np.savez(tmp_path / "data.npz", x=rows()["x"], label=rows()[head][::-1])
    with pytest.raises(InputError, match="no better than chance"):
        calibrate(heads(), tmp_path / "data.npz", tmp_path / "new", head=head)
    assert not (tmp_path / "new").exists()
    assert evaluate(heads(), tmp_path / "data.npz", tmp_path, head=head)["rows"] == 900


def test_a_model_that_only_ranks_well_is_calibrated(tmp_path):
    logits = model(heads()).predict(rows()["x"])["yes"]
    rare = logits > np.quantile(logits, 0.97)
    assert ((logits > 0) == rare).mean() < 0.97
    np.savez(tmp_path / "data.npz", x=rows()["x"], label=rare)
    assert calibrate(heads(), tmp_path / "data.npz", tmp_path / "new", head="yes").fit.thresholds


@pytest.mark.parametrize("names", ["012", "021", "120"])
def test_numbered_folders_in_another_order_are_remarked_on(tmp_path, colours, names):
    def change(manifest):
        labels = {"labels": ("red", "green", "blue")}
        return {"outputs": (manifest.outputs[0].model_copy(update=labels),)}

    report = evaluate(variant(colours, "colours", change), folders(tmp_path, names), tmp_path)
    assert any("--classes" in note for note in report["notes"]) == (names != "012")
